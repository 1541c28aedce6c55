"""NumPy's and CuPy's arrays. This is the one place that asks whether CuPy is in use.

CuPy computes on the current GPU, wherever its operands are; `working_on` makes that the right one.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
Array: TypeAlias = Any
"""A NumPy or CuPy array, or the tracer of one while a call is being recorded."""

_ANYWHERE = contextlib.nullcontext()


loaded_cupy: Callable[[], Any] = functools.partial(sys.modules.get, "cupy")
"""Return CuPy if it has been imported, and else None, in which case no array is on a GPU."""


class Sighting(weakref.ref[Any]):
    """A weak reference that serves only to know an array again, and so does not share it."""

    __slots__ = ()


def is_gpu_array(value: Any) -> bool:
    cupy = loaded_cupy()
    return cupy is not None and isinstance(value, getattr(cupy, "ndarray", ()))


def is_array(value: Any) -> bool:
    """Tell whether a Variable can hold `value`."""
    return isinstance(value, np.ndarray) or is_gpu_array(value)


def array_module(*arrays: Array) -> Any:
    """Return CuPy if any of the arrays is on a GPU, otherwise NumPy."""
    for array in arrays:
        if type(array) is not np.ndarray and type(array).__module__.startswith("cupy"):
            return loaded_cupy()
    return np


def working_on(value: Any) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the GPU of an array or a Variable, if it has one, is current."""
    array = getattr(value, "stored_array", value)
    return array.device if is_gpu_array(array) else _ANYWHERE


@contextlib.contextmanager
def going_between_gpus() -> Iterator[Callable[[Any], None]]:
    """Yield a function that does what `working_on` does, until its next call or the block's end."""
    current = None

    def turn_to(value: Any) -> None:
        nonlocal current
        if (device := working_on(value)) is not _ANYWHERE and device != current:
            entered.close()
            entered.enter_context(current := device)

    with contextlib.ExitStack() as entered:
        yield turn_to


def duplicate(array: Array) -> Array:
    """Return a copy on the same device. CuPy's own `copy` goes to the current one."""
    with working_on(array):
        return array.copy()


def one_sequence(arguments: tuple[Any, ...]) -> Any:
    """Read the sizes or axes in `f(2, 3)` and in `f((2, 3))` alike. A lone None stays None."""
    is_given_whole = len(arguments) == 1 and (arguments[0] is None or np.iterable(arguments[0]))
    return arguments[0] if is_given_whole else arguments


def is_same_dtype(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    """Unlike `==`, this tells `longlong` from `int64`, and sees metadata."""
    return a == b and a.char == b.char and a.metadata == b.metadata
