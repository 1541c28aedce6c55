"""Notices when a program replaces a method of an operation, or of a class of the runtime.

No watched line names these, and cached graphs have built them in.
"""

from __future__ import annotations

import functools
from typing import Any

from staticgraph.capture import cpython
from staticgraph.core.random import Generator
from staticgraph.core.reporter import Reporter
from staticgraph.core.scalars import Counter, Setting
from staticgraph.core.tape import Application, VariableNode
from staticgraph.ir.op import Op
from staticgraph.support import patches

_BESIDE_OPERATIONS = (Application, Generator, Reporter)
_WITH_SLOTS = (Counter, Setting, VariableNode)  # No class can inherit from two such.


class _Internals:
    def __init__(self, classes: int) -> None:
        """There is one for each number of `classes` that have been imported."""
        ours = [x for x in patches.classes if issubclass(x, (Op, *_BESIDE_OPERATIONS))]
        bases = {base for cls in ours for base in cls.__mro__[1:]}
        self.heir = type("Heir", tuple([x for x in ours if x not in bases]), {})
        """Its tag changes with any of its bases, so one guard does for all."""
        self._tagged = (self.heir, *_WITH_SLOTS)
        self._classes = {x for cls in self._tagged for x in cls.__mro__ if x in patches.classes}
        self._views: list[Any] = [memoryview(cpython.class_version(x)) for x in self._tagged]
        self._tags = b""

    def look(self) -> None:
        if b"".join(self._views) != self._tags:
            has_tags = all([cpython.class_version(cls).value for cls in self._tagged])
            tags = b"".join(self._views) if has_tags else b""
            patches.compare(self._classes)
            self._tags = tags


_internals = functools.cache(_Internals)


def heir() -> type:
    return _internals(len(patches.classes)).heir


def look_for_patches() -> None:
    """Bring `patches.inner` up to date."""
    if cpython.is_as_assumed():
        _internals(len(patches.classes)).look()
    else:
        patches.compare([x for x in patches.classes if issubclass(x, Op)])
