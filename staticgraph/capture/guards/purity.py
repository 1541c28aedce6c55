"""Which library functions have no effect, and which objects have no hidden state?"""

from __future__ import annotations

import argparse
import builtins
import collections
import contextlib
import functools
import operator
import sys
import threading
import types
import typing
from typing import Any

import numpy as np

from staticgraph.capture.origins import Origin, origin_of_class
from staticgraph.core import fields
from staticgraph.errors import Site
from staticgraph.support.arrays import loaded_cupy


class Impure(Exception):
    """Replaying the call cannot be shown to be safe. The message says why."""

    def __init__(self, reason: str, site: Site | None = None) -> None:
        super().__init__(reason)
        self.site = site


_PURE_BUILTINS = (
    "abs all any bin bool bytes callable chr complex dict divmod enumerate filter float format "
    "frozenset hex int isinstance issubclass iter len list map max min next object ord pow range "
    "repr reversed round set slice sorted str sum super tuple type zip"
)
_PURE = [
    *[getattr(builtins, name) for name in _PURE_BUILTINS.split()],
    collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque,
    contextlib.ExitStack, contextlib.nullcontext, functools.partial, functools.reduce,
    operator.itemgetter, types.SimpleNamespace, typing.cast,
]  # fmt: skip
_PURE_IDS = set(map(id, _PURE))
_PURE_MODULES = {"math", "cmath", "itertools", "_bisect", "numbers", "collections.abc"}
_PURE_ARRAY_MODULES = ("", "linalg", "fft", "lib.stride_tricks")
_ARRAY_FUNCTIONS_WITH_EFFECTS = (
    "load", "save", "from", "genfromtxt", "memmap", "set_", "seterr", "setbufsize", "get", "show",
    "info", "test", "datetime", "busday", "may_share", "shares", "printoptions",
)  # fmt: skip


def _numpys_twin(function: Any) -> Any:
    """CuPy's functions do as NumPy's do, but come from private modules."""
    name = str(getattr(function, "__name__", "")).removeprefix("cupy_")
    for numpys in (np, np.linalg, np.fft):
        cupys = sys.modules.get(numpys.__name__.replace("numpy", "cupy"))
        if name in vars(numpys) and getattr(cupys, name, None) is function:
            return vars(numpys)[name]
    return function


def is_pure(function: Any) -> bool:
    """Tell whether a library's callable depends on its arguments alone, and changes only them."""
    if loaded_cupy():
        function = _numpys_twin(function)
    name = getattr(function, "__name__", "")
    if id(function) in _PURE_IDS or isinstance(function, np.ufunc):
        return True
    if isinstance(function, type) and issubclass(function, BaseException):
        return True
    module = getattr(function, "__module__", None)
    if module == "_operator":
        return not isinstance(function, type)  # attrgetter and methodcaller hide names.
    package, _, submodule = str(module).partition(".")
    if package in ("numpy", "cupy"):
        plain = submodule in _PURE_ARRAY_MODULES and not isinstance(function, types.MethodType)
        # An instance without a name, such as a poly1d, has state.
        return plain and bool(name) and not name.startswith(_ARRAY_FUNCTIONS_WITH_EFFECTS)
    return module in _PURE_MODULES


_PLAIN_BASES = (
    object, dict, list, tuple, collections.OrderedDict, collections.defaultdict, typing.Generic,
    types.SimpleNamespace, argparse.Namespace, *argparse.Namespace.__bases__, threading.local,
)  # fmt: skip


def is_plain(cls: type) -> bool:
    """Tell whether all the state of an instance is in its attributes and items."""
    for base in cls.__mro__:
        if origin_of_class(base) is not Origin.LIBRARY:
            if "__getattribute__" in vars(base):
                return False
        elif base not in _PLAIN_BASES and base.__module__ not in ("abc", "collections.abc"):
            return False
    return True


OPAQUE_NAMES = frozenset({
    "__builtins__", "__closure__", "__code__", "__dict__", "__getattribute__", "__globals__",
    "__subclasses__", "ctypes", "dump", "setflags", "stored_array", "stored_grad",
    "stored_grad_var", "tofile", *fields.RECORDED,
})  # fmt: skip
"""Attributes through which user code could reach or change what is not guarded."""
