"""Notices when a program replaces one of staticgraph's functions, at no cost to a replay."""

from __future__ import annotations

import importlib
import sys
import weakref
from collections.abc import Iterable
from types import ModuleType
from typing import Any

_COMPUTING = ("core", "distributions", "functions", "ir", "links", "optimizers", "x")

inner: dict[str, Any] = {}
"""The originals, by path, of what is patched inside a module. Cached graphs may still hold them.

A package's own names are not among these: only code that runs in every trace looks them up.
"""
dependents: weakref.WeakSet[Any] = weakref.WeakSet()
"""Each has `expire` called at the next patch, or when one is undone."""
classes: dict[type, dict[str, Any]] = {}
"""Those that the watched modules define, each with the members that it was imported with."""
_replaced: dict[str, Any] = {}  # The patches to classes, by path.


class WatchedModule(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        super().__setattr__(name, value)
        path = f"{self.__name__}.{name}"
        is_definition = callable(old) or (name.isupper() and old is not None)
        if old is value or not (is_definition or path in inner):
            return
        if "__path__" not in vars(self) and inner.setdefault(path, old) is value:
            del inner[path]
        expire()

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle knows a module only by its exact type."""
        return importlib.import_module, (self.__name__,)


MODULE_TYPES = (ModuleType, WatchedModule)
"""The types of modules that have no behaviour of their own."""


def expire() -> None:
    """End all replays, as something has changed that no guard checks."""
    for dependent in list(dependents):
        dependent.expire()


def compare(some: Iterable[type]) -> None:
    """Enter in `inner` the methods that these `classes` have had replaced or overridden."""
    found = {}
    for cls in some:
        before, now = classes[cls], vars(cls).copy()
        for name in before.keys() | now.keys():
            if (old := before.get(name)) is not (new := now.get(name)):
                old = old or getattr(super(cls, cls), name, None)
                if old is not new and hasattr(type(old), "__get__"):
                    found[f"{cls.__module__}.{cls.__name__}.{name}"] = old
    if found.keys() != _replaced.keys():
        inner.update(found)
        for path in _replaced.keys() - found.keys():
            inner.pop(path, None)
        _replaced.clear()
        _replaced.update(found)
        expire()


def watch() -> None:
    """Watch the modules that define what is computed, as far as they have been imported."""
    for name, module in list(sys.modules.items()):
        package, _, path = name.partition(".")
        is_ours = package == "staticgraph" and type(module) is ModuleType
        if is_ours and path.partition(".")[0] in _COMPUTING:
            module.__class__ = WatchedModule
            for value in vars(module).values():
                if isinstance(value, type) and value.__module__ == name:
                    classes[value] = vars(value).copy()
