"""Which dtypes an array may have, and which one a mixture of arrays and numbers takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.ir.spec import SCALAR_TYPES

_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2}
_DEFAULTS = (np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.float32))


def checked(dtype: Any) -> np.dtype[Any]:
    dtype = np.dtype(dtype)
    if dtype.kind not in _RANKS:
        raise TypeError(f"an array holds booleans, integers or floats, not {dtype}")
    return dtype


def rank(dtype: np.dtype[Any]) -> int:
    return _RANKS[checked(dtype).kind]


def is_number(value: Any) -> bool:
    """Tell whether this is a Python number, a NumPy scalar, or a tracer for either."""
    return value.__class__ in SCALAR_TYPES or isinstance(value, np.generic)


def of(value: Any) -> np.dtype[Any]:
    """Return the dtype of an array or a NumPy scalar; for a Python number, the kind's default."""
    kind = value.__class__
    return _DEFAULTS[(bool, int, float).index(kind)] if kind in SCALAR_TYPES else value.dtype


def common(values: Sequence[Any], floating: bool) -> np.dtype[Any]:
    """Return the widest dtype of the highest kind. Numbers count only by their kind."""
    highest = _RANKS["f"] if floating else max([rank(of(x)) for x in values])
    arrays = [x.dtype for x in values if not is_number(x) and rank(x.dtype) == highest]
    return np.result_type(*arrays) if arrays else _DEFAULTS[highest]


def lies_beyond(bound: Any, dtype: np.dtype[Any], end: str) -> bool:
    """Tell whether a bound is None, or an integer past the 'min' or 'max' of an integer dtype."""
    if type(bound) is not int or dtype.kind not in "iu":
        return bound is None
    return bound < np.iinfo(dtype).min if end == "min" else bound > np.iinfo(dtype).max


def for_comparing(dtype: np.dtype[Any], other: Any) -> np.dtype[Any]:
    """Return a dtype for comparing with `other`, since `common` would round or refuse integers."""
    if dtype.kind not in "iu":
        return dtype
    if of(other).kind == "f":
        return np.dtype(np.float64)
    outside = lies_beyond(other, dtype, "min") or lies_beyond(other, dtype, "max")
    is_wider = isinstance(other, np.generic) and not np.can_cast(other.dtype, dtype)
    return np.dtype(np.int64) if (outside or is_wider) and dtype.itemsize < 8 else dtype
