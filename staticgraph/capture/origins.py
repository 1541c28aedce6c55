"""Whose code is this, and which values are constants?"""

from __future__ import annotations

import enum
import functools
import importlib.util
import math
import operator
import os
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np

from staticgraph.errors import PACKAGE_FOLDER
from staticgraph.support.arrays import is_same_dtype


class Origin(enum.Enum):
    USER = enum.auto()
    FRAMEWORK = enum.auto()  # Watched like user code, but its functions are not expected to change.
    RUNTIME = enum.auto()  # Not watched: it tells the recorder what it reads and does.
    LIBRARY = enum.auto()  # Python's and NumPy's. Not watched: only listed callables are pure.


_RUNTIME = tuple(
    os.path.join(PACKAGE_FOLDER, *path.split("/"))
    for path in (
        "ir/", "capture/", "compiler/", "errors.py", "support/aligned.py", "support/arrays.py",
        "support/collector.py", "support/configuration.py", "support/settings.py",
        "devices/device.py", "core/backprop.py", "core/fields.py", "core/forgetting.py",
        "core/random.py", "core/coercion.py", "core/shallow_copies.py",
        "core/reporter.py", "core/scalars.py", "core/tape.py", "core/variable.py",
        "core/changes.py", "core/followed.py", "core/row_gradients.py", "core/stored_values.py",
        "core/kernel.py", "core/kernel_gradient.py", "core/routine.py",
        "importing/conditions.py",
        "importing/graph.py", "importing/operators/", "importing/program.py", "importing/sizes.py",
    )
)  # fmt: skip
_KERNELS = tuple(
    os.path.join(folder, "")
    for folder in importlib.util.find_spec("staticgraph_kernels").submodule_search_locations  # type: ignore[union-attr]
)
_TRACING = os.path.join(PACKAGE_FOLDER, "capture", "tracing", "")
_STANDARD_FOLDER = os.path.dirname(functools.__file__) + os.sep
_NUMPY_FOLDER = os.path.dirname(np.__file__) + os.sep


def _loaded_folders() -> list[str]:
    names = "cupy", "cupyx", "cupy_backends", "cuda.pathfinder", "numba", "llvmlite"
    modules = map(sys.modules.get, names)
    return [folder + os.sep for module in modules for folder in getattr(module, "__path__", ())]


@functools.lru_cache(maxsize=4096)
def origin_of_file(file: str) -> Origin:
    if file.startswith((*_RUNTIME, *_KERNELS, "<staticgraph")):
        return Origin.RUNTIME
    if file.startswith(PACKAGE_FOLDER):
        return Origin.FRAMEWORK
    standard = file.startswith(_STANDARD_FOLDER) and "-packages" not in file
    if standard or file.startswith((_NUMPY_FOLDER, "<frozen", *_loaded_folders())):
        return Origin.LIBRARY
    return Origin.USER


def called_by_user(frame: FrameType | None) -> bool:
    """Tell whether this is the user's code, or only passes its call on, as a library does."""
    while frame is not None:
        file = frame.f_code.co_filename
        origin = origin_of_file(file)
        passes_on = origin is Origin.RUNTIME and (
            file.startswith(_TRACING) or frame.f_code.co_name == "as_array"
        )
        if origin is not Origin.LIBRARY and not passes_on:
            return origin is Origin.USER
        frame = frame.f_back
    return True


def rose_in_users_code(error: BaseException) -> bool:
    """Tell whether an error rose in the user's code, or in a library that it called."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    origins = [x for x in map(origin_of_file, files) if x is not Origin.LIBRARY]
    return origins[-1:] == [Origin.USER]


def origin_of_module(name: Any) -> Origin:
    package = str(name).partition(".")[0]
    if package == "staticgraph":
        return Origin.FRAMEWORK
    if package in ("numpy", "cupy", "numba"):
        return Origin.LIBRARY
    if package not in sys.stdlib_module_names:
        return Origin.USER
    file = getattr(sys.modules.get(name), "__file__", None)
    # A user's own module may hide a standard one.
    hides = file is not None and file.endswith(".py") and origin_of_file(file) is Origin.USER
    return Origin.USER if hides else Origin.LIBRARY


_IMMUTABLE_TYPE = 1 << 8


def is_mutable(cls: type) -> bool:
    return not cls.__flags__ & _IMMUTABLE_TYPE


def origin_of_class(cls: type) -> Origin:
    written_in_c = cls.__flags__ & _IMMUTABLE_TYPE
    return Origin.LIBRARY if written_in_c else origin_of_module(cls.__module__)


_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}


def is_constant(value: Any) -> bool:
    """Tell whether a value is immutable all through, so that an equal one may stand for it."""
    kind = type(value)
    if kind in _ATOMS:
        return True
    if issubclass(kind, np.dtype):  # Fields can be renamed, and metadata can hold anything.
        return value.kind in "biufcSU" and value.metadata is None and value.fields is None
    if issubclass(kind, np.number | np.bool_ | np.str_):
        return origin_of_class(kind) is Origin.LIBRARY
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    return kind in (tuple, frozenset) and all(map(is_constant, value))


def equals_itself(constant: Any) -> bool:
    """A container finds a NaN only by identity, so no other NaN can stand for it."""
    if type(constant) is slice:
        return equals_itself((constant.start, constant.stop, constant.step))
    if type(constant) in (tuple, frozenset):
        return all(map(equals_itself, constant))
    return bool(operator.eq(constant, constant))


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
    if type(value) is frozenset:  # Equal sets may iterate in different orders.
        return differs(tuple(value), tuple(constant))
    if isinstance(value, np.generic):
        return value.tobytes() != constant.tobytes() or value.dtype != constant.dtype
    if isinstance(value, np.dtype):
        return not is_same_dtype(value, constant)
    return repr(value) != repr(constant)


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)
