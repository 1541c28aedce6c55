"""Makes Chainer's modules from the tables in `layout`, as they are imported."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from staticgraph.compat.layout import LEFT_OUT, MOVED, SUBMODULES, UNDOCUMENTED, VARIANTS

CHAINER_VERSION = "7.8.1"


def _join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _is_listed(path: str) -> bool:
    package, _, name = path.rpartition(".")
    return name in SUBMODULES.get(package, ())


def _real_module(path: str) -> ModuleType | None:
    """Import the module of staticgraph's own at `path`, if there is one."""
    name = _join("staticgraph", path)
    if name not in sys.modules:
        parent = _real_module(path.rpartition(".")[0])
        spec = importlib.util.find_spec(name) if hasattr(parent, "__path__") else None
        if spec is None or isinstance(spec.loader, Finder):
            return None
    module = importlib.import_module(name)
    return None if isinstance(module, Alias) else module


def _sources(path: str) -> list[ModuleType]:
    """Return the modules whose names `path` offers. An earlier one wins."""
    if path in MOVED:
        return [importlib.import_module(f"staticgraph.{source}") for source in MOVED[path]]
    package, real = path.rpartition(".")[0], _real_module(path)
    if real is None:
        return _sources(package)
    # Below the top, a file of ours need not hold all that Chainer's file of that name did.
    return [real, *_sources(package)] if package and _is_listed(path) else [real]


def _member(address: str) -> Any:
    module, _, name = address.partition(":")
    return getattr(importlib.import_module(f"staticgraph.{module}"), name)


def _absence(name: str, path: str) -> str | None:
    """Say what to use in place of a name that is left out on purpose."""
    package, _, last = path.rpartition(".")
    for owner in (package, *MOVED.get(package, ())):
        if advice := LEFT_OUT.get(_join(owner, last)):
            return f"staticgraph leaves out {name}: {advice}."
    return None


class Alias(ModuleType):
    """One of Chainer's modules. It has its own namespace, so its submodules hide nothing ours."""

    __slots__ = ("_path", "_sources")

    def fill(self, path: str) -> None:
        self._path, self._sources = path, _sources(path)
        names = vars(self)
        for source in reversed(self._sources):
            for name, value in vars(source).items():
                if not name.startswith("__") and name not in SUBMODULES.get(path, ()):
                    names[name] = value
        for variant, address in VARIANTS.items():
            if variant.rpartition(".")[0] == path:
                names[variant.rpartition(".")[2]] = _member(address)
        exported = getattr(self._sources[0], "__all__", None)
        if exported is not None:
            names["__all__"] = list(exported)
        if self.__name__.isidentifier():  # Libraries choose their code by Chainer's version.
            names["__version__"] = CHAINER_VERSION

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in Alias.__slots__:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        path = _join(self._path, name)
        if _is_listed(path):
            return importlib.import_module(f"{self.__name__}.{name}")
        if path in UNDOCUMENTED:
            return vars(self).setdefault(name, _member(UNDOCUMENTED[path]))
        try:
            return vars(self).setdefault(name, getattr(self._sources[0], name))
        except AttributeError:
            message = _absence(f"{self.__name__}.{name}", path) or (
                f"module {self.__name__!r} has no attribute {name!r}. staticgraph offers Chainer's "
                "documented names; for a function's class, call the function."
            )
            raise AttributeError(message) from None


class Finder:
    """Finds and loads aliases. `packages` maps top-level names to paths below staticgraph."""

    def __init__(self, packages: Mapping[str, str]) -> None:
        self.packages = packages

    def _path(self, name: str) -> str | None:
        top, _, rest = name.partition(".")
        return _join(self.packages[top], rest) if top in self.packages else None

    def find_spec(self, name: str, *unused: Any) -> ModuleSpec | None:
        path = self._path(name)
        if path is None:
            return None
        if absence := _absence(name, path):
            # `from package import name` comes here last, and would hide a ModuleNotFoundError.
            raise ImportError(absence, name=name)
        is_ours = name.startswith("staticgraph.")
        if _is_listed(path) or (not is_ours and _real_module(path) is not None):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Alias(spec.name)

    def exec_module(self, module: Alias) -> None:
        module.fill(self._path(module.__name__) or "")


# Last, so that it supplies only the paths at which staticgraph has no file.
sys.meta_path.append(Finder({"staticgraph": ""}))
