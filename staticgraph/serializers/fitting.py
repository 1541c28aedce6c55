"""Whether a stored value can take the place of an object's own."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.support.arrays import Array, is_array


def misfit(stored: Array, value: Any) -> str | None:
    """Return why `stored` cannot replace `value`, or None if it can."""
    found = f"the file has {stored.dtype} {stored.shape}"
    if is_array(value):
        if stored.shape != value.shape:
            return f"{found}, the object {value.dtype} {value.shape}."
        return loss_in(stored, value.dtype)
    if isinstance(value, int | float | complex | np.number | np.bool_):
        kinds = "biufc" if isinstance(value, complex | np.complexfloating) else "biuf"
        if stored.shape or stored.dtype.kind not in kinds:
            return f"{found}, the object a single number."
    elif isinstance(value, str) and (stored.shape or stored.dtype.kind not in "SU"):
        return f"{found}, the object a string."
    elif isinstance(value, list | tuple) and not stored.shape:
        return f"{found}, the object a {type(value).__name__}."
    return None


def loss_in(stored: Array, dtype: np.dtype[Any]) -> str | None:
    """Return what an array of `dtype` would lose of `stored`. Floats may be rounded."""
    if stored.dtype == dtype:
        return None
    if not np.can_cast(stored.dtype, dtype, "same_kind"):
        return f"the file has {stored.dtype} {stored.shape}, the object {dtype}."
    if (lost := _lost(stored, dtype)).any():
        return f"the file has the value {stored[lost][0]}, which the object's {dtype} cannot hold."
    return None


def _lost(stored: Array, dtype: np.dtype[Any]) -> Array:
    with np.errstate(all="ignore"):
        held = stored.astype(dtype)
        if stored.dtype.kind in "fc" and dtype.kind in "fc":
            return np.isfinite(stored) & ~np.isfinite(held)
        if stored.dtype.kind in "iu" and dtype.kind in "fc":
            return (held.real.astype(stored.dtype) != stored) | ~np.isfinite(held)
        return held != stored if dtype.kind in "biu" else held.astype(stored.dtype) != stored


def converted(stored: Array, value: Any) -> Any:
    """Return `stored` with the type of `value`, or with its own if that would change a number."""
    if value is None:
        return stored.copy()
    if isinstance(value, str):
        return type(value)(stored.item().decode() if stored.dtype.kind == "S" else stored.item())
    if isinstance(value, int | float | np.number | np.bool_) and stored.dtype.kind != "c":
        if isinstance(value, np.generic):
            return stored[()] if _lost(stored, value.dtype) else stored.astype(value.dtype)[()]
        number = stored.item()
        is_exact = np.isfinite(stored) and type(value)(number) == number
        return type(value)(number) if is_exact else number
    return type(value)(stored)
