"""One guard for every class that a call depends on."""

from __future__ import annotations

import abc
import array
from collections.abc import Iterable
from typing import Any

from staticgraph.capture import cpython
from staticgraph.capture.guards.codegen import Code
from staticgraph.capture.guards.internals import heir, look_for_patches
from staticgraph.capture.origins import is_mutable
from staticgraph.support import patches

_ABSENT = object()
_BOOKKEEPING = ("__annotations__", "__annotations_cache__", "__annotate_func__", "__slotnames__")


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__") and name not in _BOOKKEEPING


class ClassGuard:
    """Holds while the classes have the same bases and methods, and gain and lose no named member.

    The values of plain data have guards of their own.
    """

    def __init__(self, classes: Iterable[type], names: set[str]) -> None:
        classes = set(classes)
        bases = {base for cls in classes for base in cls.__mro__[1:]}
        self.classes, self.names = list(classes - bases), names  # A tag covers the bases too.
        self.classes.append(heir())
        self.tags = self._tags()
        self.before = [
            (cls, cls.__mro__, cls.__name__, type(cls), vars(cls).copy())
            for cls in classes | bases
            if is_mutable(cls)
        ]
        self._is_expired = False
        patches.dependents.add(self)

    def expire(self) -> None:
        """Fail from now on: no guard checks the functions that staticgraph's own code calls."""
        self._is_expired, self.tags = True, b""

    def _tags(self) -> bytes:
        """Return the tags end to end, or nothing if a class has none."""
        tags = [cpython.class_version(cls).value for cls in self.classes]
        return array.array("I", tags).tobytes() if all(tags) else b""

    def condition(self, code: Code) -> str:
        """Return the expression that is true if the guard fails."""
        views = [memoryview(cpython.class_version(cls)).cast("B") for cls in self.classes]
        tags = f"{code.constant(b''.join)}({code.constant(views)})"  # One call reads them all.
        return f"{tags} != {code.constant(self)}.tags and not {code.constant(self)}.holds()"

    def holds(self) -> bool:
        """Look at what has changed, which may be nothing that the call could see."""
        tags = self._tags()
        look_for_patches()
        if self._is_expired:
            return False
        for cls, order, name, kind, members in self.before:
            if (cls.__mro__, cls.__name__, type(cls)) != (order, name, kind):
                return False
            now = vars(cls).copy()
            for key in members.keys() | now.keys():
                old, new = members.get(key, _ABSENT), now.get(key, _ABSENT)
                if old is not new and (is_special(key) or self._matters(key, old, new)):
                    return False
        self.tags = tags
        return True

    def _matters(self, name: str, *members: Any) -> bool:
        return name in self.names and any(
            member is _ABSENT or hasattr(type(member), "__get__") for member in members
        )


def registrations(code: Code) -> str:
    """Return an expression that is true once any abstract base class has a new virtual subclass."""
    return f"{code.constant(abc.get_cache_token)}() != {abc.get_cache_token()}"
