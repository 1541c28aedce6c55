"""NumPy forgives more in what converts to an array than in an array, and a tracer converts.

A tracer has no `__buffer__`, which NumPy would use from Python 3.12 on, in place of `__array__`.
"""

from __future__ import annotations

import operator
import threading
from types import FrameType
from typing import Any

import numpy as np

from staticgraph.capture import cpython
from staticgraph.capture.tracing.subscripts import may_index_real_array
from staticgraph.errors import explained
from staticgraph.support.arrays import Array

_thread = threading.local()


def _use(tracer: Any, caller: FrameType) -> tuple[int, int, int]:
    return id(tracer), id(caller), caller.f_lasti


def as_index(tracer: Any, real: Any, caller: FrameType) -> int:
    """Answer `__index__`. NumPy tries an index as an integer, and only then as an array."""
    _thread.index = _use(tracer, caller)
    index = operator.index(real)
    if type(real) is np.ndarray and may_index_real_array(tracer, caller):
        raise TypeError(  # NumPy goes on to take it as an array, so only a list or a slice raises.
            explained(
                "a traced 0-d array cannot be taken for an integer here.",
                cause="it may index an array, of which an integer would give a view and no copy.",
                fix="index with int(array).",
            )
        )
    return index


def as_array(tracer: Any, real: Any, dtype: Any, copy: bool | None, caller: FrameType) -> Array:
    """Answer `__array__` for a tracer whose value is `real`."""
    if vars(_thread).pop("index", None) == _use(tracer, caller) and tracer.size == 0:
        _check_empty_index(real, caller)
    is_asked_by_name = "__array__" in (*caller.f_code.co_names, *caller.f_code.co_consts)
    if type(real) is np.ndarray and not is_asked_by_name and dtype != np.bool:  # As for `compress`.
        dtype = None  # NumPy then casts it, or refuses to, as `take` does with float indices.
    return np.array(real, dtype, copy=copy)


def as_int(real: Any, caller: FrameType) -> int:
    """Answer `__int__`, which NumPy asks for an item of an integer array."""
    try:
        return int(real)
    except TypeError as error:
        if cpython.stores_item(caller):
            raise ValueError("setting an array element with a sequence.") from error
        raise


def _check_empty_index(index: Array, caller: FrameType) -> None:
    """NumPy is about to take it for integers, as it does an empty list."""
    if index.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    if index.dtype.kind == "b" and index.ndim > 1 and not cpython.stores_item(caller):
        raise IndexError(
            explained(
                "an empty mask of several axes cannot select from this array in a static_graph.",
                cause="the mask is traced and the array is not, so NumPy would misread it.",
                fix="index with numpy.asarray(mask).",
            )
        )
