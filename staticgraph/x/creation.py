"""New arrays. Without a dtype, numbers give float32 or int32; lists give what NumPy gives."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.core.variable import Variable, wrap
from staticgraph.devices.device import CPU
from staticgraph.ir import ops
from staticgraph.support.arrays import Array, is_array
from staticgraph.x import dtypes
from staticgraph.x.arrays import adopted, as_ndarray, as_shape, holds_variables, ndarray
from staticgraph.x.devices import get_device

__all__ = [
    "arange", "array", "asarray", "ascontiguousarray", "copy", "empty", "empty_like", "eye", "full",
    "full_like", "identity", "linspace", "ones", "ones_like", "to_numpy", "zeros", "zeros_like",
]  # fmt: skip


def placed(values: Array, device: Any) -> ndarray:
    target = get_device(device)
    return adopted(as_ndarray(target.send(values)), target.name)


def asarray(a: Any, dtype: Any = None, device: Any = None) -> ndarray:
    """Return `a` as an array, on the same memory if its dtype and device allow that."""
    if holds_variables(a):
        stays = device is None and isinstance(a, Variable)
        result = as_ndarray(a) if stays else as_ndarray(a).to_device(get_device(device))
    elif is_array(a):
        result = as_ndarray(a) if device is None else placed(a, device)
    else:
        return placed(np.asarray(a, dtype), device)
    return result if dtype is None else result.astype(dtype, copy=False)


def array(object: Any, dtype: Any = None, copy: bool = True, device: Any = None) -> ndarray:
    """Return an array on `device`: by default the default device, or where `object` already is."""
    stays = device is None and isinstance(object, Variable)
    result = asarray(object, dtype, None if stays else get_device(device))
    return result.copy() if copy else result


def ascontiguousarray(a: Any, dtype: Any = None, device: Any = None) -> ndarray:
    """Return a copy in C order, with at least one axis."""
    result = asarray(a, dtype, device)
    return result.copy() if result.ndim else result.flatten()


def copy(a: Any) -> ndarray:
    """Return a copy on the same device, through which gradients pass."""
    return as_ndarray(a).copy()


def to_numpy(array: ndarray, copy: bool = True) -> Array:
    """Return a NumPy array. Without `copy`, one on a `native` device shares its memory."""
    values = CPU.send(as_ndarray(array).array)
    return values.copy() if copy else values


def full(shape: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> ndarray:
    """Return an array filled with a number, or with an array that broadcasts to `shape`."""
    target, shape = get_device(device), as_shape(shape)
    if not dtypes.is_number(fill_value):
        return ops.broadcast_to(asarray(fill_value, dtype, target), shape).copy()
    like = target.send(
        np.empty(0, dtypes.checked(dtypes.of(fill_value) if dtype is None else dtype))
    )
    return adopted(wrap(ops.full(shape, fill_value, like), False), target.name)


def zeros(shape: Any, dtype: Any = None, device: Any = None) -> ndarray:
    """Return an array of zeros, by default float32."""
    return full(shape, 0.0, dtype, device)


def ones(shape: Any, dtype: Any = None, device: Any = None) -> ndarray:
    """Return an array of ones, by default float32."""
    return full(shape, 1.0, dtype, device)


def empty(shape: Any, dtype: Any = None, device: Any = None) -> ndarray:
    """Return an array to be filled in later, by default float32."""
    # Zeros cost a schedule nothing, and make eager and compiled calls agree.
    return zeros(shape, dtype, device)


def full_like(a: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> ndarray:
    """Return an array of `fill_value` with the shape, and by default dtype and device, of `a`."""
    a = as_ndarray(a)
    dtype = a.dtype if dtype is None else dtype
    return full(a.shape, fill_value, dtype, a.device if device is None else device)


def zeros_like(a: Any, device: Any = None) -> ndarray:
    """Return zeros with the shape and dtype of `a`, by default on its device."""
    return full_like(a, 0, device=device)


def ones_like(a: Any, device: Any = None) -> ndarray:
    """Return ones with the shape and dtype of `a`, by default on its device."""
    return full_like(a, 1, device=device)


def empty_like(a: Any, device: Any = None) -> ndarray:
    """Return an array to be filled in later, with the shape and dtype of `a`."""
    return zeros_like(a, device)


def _plain(number: Any) -> Any:
    return number.item() if hasattr(number, "item") else number


def arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, device: Any = None
) -> ndarray:
    """Return evenly spaced numbers before `stop`, by default int32 or float32.

    One argument is the `stop`.
    """
    if stop is None:
        start, stop = None, start
    if stop is None:
        raise TypeError("arange needs a stop")
    bounds = [_plain(x) for x in (0 if start is None else start, stop, 1 if step is None else step)]
    values = np.arange(*bounds)
    if dtype is None:
        dtype = dtypes.common(bounds, floating=False)
        if dtype.kind == "i" and (values.astype(dtype) != values).any():
            raise OverflowError(f"int32 cannot hold all of range{tuple(bounds)}; give dtype=int64")
    return placed(values.astype(dtype), device)


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    device: Any = None,
) -> ndarray:
    """Return `num` evenly spaced numbers from `start` to `stop`, by default float32."""
    dtype = np.float32 if dtype is None else dtype
    start, stop = (np.asarray(x) if isinstance(x, ndarray) else x for x in (start, stop))
    return placed(np.linspace(start, stop, num, endpoint, dtype=dtype), device)


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: Any = np.float64, device: Any = None
) -> ndarray:
    """Return an `N` by `M` matrix with ones on the diagonal `k` places above the main one."""
    return placed(np.eye(N, M, k, dtype), device)


def identity(n: int, dtype: Any = None, device: Any = None) -> ndarray:
    """Return the `n` by `n` identity matrix, by default float32."""
    return eye(n, dtype=np.float32 if dtype is None else dtype, device=device)
