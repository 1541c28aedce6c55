"""Host arrays that start on a cache line, so that no vector load straddles two."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.support.arrays import Array, Shape

CACHE_LINE = 64
_WORTH_ALIGNING = 2048


def aligned_empty(shape: Shape, dtype: Any) -> Array:
    """Return an uninitialised array. Its views refer to it, so its reference count sees them."""
    dtype = np.dtype(dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    raw = np.empty(nbytes + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    # NumPy points a view of a view at the owner, unless a non-array stands between them.
    span = _Span(raw, start, shape, dtype)
    array = np.asarray(span)
    del span.__array_interface__  # A second array on it would not show in the first one's count.
    return array


def allocator(shape: Shape, dtype: np.dtype[Any]) -> Callable[[], Array]:
    """Return `aligned_empty` for one type, without its cost for a small array."""
    is_small = math.prod(shape) * dtype.itemsize < _WORTH_ALIGNING
    return functools.partial(np.empty if is_small else aligned_empty, shape, dtype)


class _Span:
    def __init__(self, raw: Array, start: int, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.raw = raw
        self.__array_interface__ = {
            "data": (raw.ctypes.data + start, False),
            "shape": tuple(shape),
            "typestr": dtype.str,
            "version": 3,
        }

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise TypeError("this array's base only keeps its memory alive; use the array itself")
