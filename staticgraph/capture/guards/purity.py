"""Whose code is this, and which values and library functions can have no effect?"""

from __future__ import annotations

import argparse
import builtins
import collections
import contextlib
import enum
import functools
import math
import operator
import os
import sys
import threading
import types
import typing
from typing import Any

import numpy as np

from staticgraph.errors import PACKAGE_FOLDER, Site


class Impure(Exception):
    """Replaying the call cannot be shown to be safe. The message says why."""

    def __init__(self, reason: str, site: Site | None = None) -> None:
        super().__init__(reason)
        self.site = site


class Origin(enum.Enum):
    USER = enum.auto()
    FRAMEWORK = enum.auto()  # Watched like user code, but its functions are not expected to change.
    RUNTIME = enum.auto()  # Not watched: it tells the recorder what it reads and does.
    LIBRARY = enum.auto()  # Python's and NumPy's. Not watched: only listed callables are pure.


_RUNTIME = tuple(
    os.path.join(PACKAGE_FOLDER, *path.split("/"))
    for path in (
        "ir/", "capture/", "compiler/", "errors.py", "support/settings.py", "support/arrays.py",
        "support/collector.py",
        "support/aligned.py", "support/configuration.py", "devices/device.py", "core/backprop.py",
        "core/scalars.py", "core/random.py", "core/reporter.py", "core/tape.py", "core/variable.py",
    )
)  # fmt: skip
_STANDARD_FOLDER = os.path.dirname(functools.__file__) + os.sep
_NUMPY_FOLDER = os.path.dirname(np.__file__) + os.sep


def _cupy_folders() -> list[str]:
    modules = map(sys.modules.get, ("cupy", "cupyx", "cupy_backends", "cuda.pathfinder"))
    return [folder + os.sep for module in modules for folder in getattr(module, "__path__", ())]


@functools.lru_cache(maxsize=4096)
def origin_of_file(file: str) -> Origin:
    if file.startswith((*_RUNTIME, "<staticgraph")):
        return Origin.RUNTIME
    if file.startswith(PACKAGE_FOLDER):
        return Origin.FRAMEWORK
    standard = file.startswith(_STANDARD_FOLDER) and "-packages" not in file
    if standard or file.startswith((_NUMPY_FOLDER, "<frozen", *_cupy_folders())):
        return Origin.LIBRARY
    return Origin.USER


def origin_of_module(name: Any) -> Origin:
    package = str(name).partition(".")[0]
    if package == "staticgraph":
        return Origin.FRAMEWORK
    if package in ("numpy", "cupy"):
        return Origin.LIBRARY
    if package not in sys.stdlib_module_names:
        return Origin.USER
    file = getattr(sys.modules.get(name), "__file__", None)
    # A user's own module may hide a standard one.
    hides = file is not None and file.endswith(".py") and origin_of_file(file) is Origin.USER
    return Origin.USER if hides else Origin.LIBRARY


_IMMUTABLE_TYPE = 1 << 8


def origin_of_class(cls: type) -> Origin:
    written_in_c = cls.__flags__ & _IMMUTABLE_TYPE
    return Origin.LIBRARY if written_in_c else origin_of_module(cls.__module__)


_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}


def is_constant(value: Any) -> bool:
    """Tell whether a value is immutable all through, so that an equal one may stand for it."""
    kind = type(value)
    if kind in _ATOMS or issubclass(kind, np.dtype | np.number | np.bool_ | np.str_):
        return True
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    return kind in (tuple, frozenset) and all(map(is_constant, value))


def differs(value: Any, constant: Any) -> bool:
    """Tell whether a program could tell `value` from `constant`, as it can 1 from 1.0."""
    if type(value) is not type(constant):
        return True
    if type(value) is tuple:
        return len(value) != len(constant) or any(map(differs, value, constant))
    if type(value) in (int, str, bytes):
        return value != constant
    if type(value) is float and value:
        return value != constant and not (math.isnan(value) and math.isnan(constant))
    if isinstance(value, np.generic):
        return value.tobytes() != constant.tobytes()
    return repr(value) != repr(constant)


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
    if "cupy" in sys.modules:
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
    "__subclasses__", "_data", "_grad", "_grad_var", "_node", "ctypes", "dump", "setflags",
    "tofile",
})  # fmt: skip
"""Attributes through which user code could reach or change what is not guarded."""
