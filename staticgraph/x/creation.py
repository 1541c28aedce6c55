"""New arrays. Without a dtype, numbers give float32 or int32; lists give what NumPy gives."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from staticgraph.core.device import CPU, is_array
from staticgraph.core.variable import Variable, wrap
from staticgraph.ir import ops
from staticgraph.ir.spec import Array, Shape
from staticgraph.x.arrays import adopted, as_ndarray, default_dtype, ndarray
from staticgraph.x.devices import get_device

__all__ = [
    "arange", "array", "asarray", "ascontiguousarray", "copy", "empty", "empty_like", "eye", "full",
    "full_like", "identity", "linspace", "ones", "ones_like", "to_numpy", "zeros", "zeros_like",
]  # fmt: skip


def placed(values: Array, device: Any) -> ndarray:
    target = get_device(device)
    return adopted(as_ndarray(target.send(values)), target.name)


def as_shape(shape: Any) -> Shape:
    sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    if min(sizes, default=0) < 0:
        raise ValueError(f"the shape {sizes} has a negative size")
    return sizes


def asarray(a: Any, dtype: Any = None, device: Any = None) -> ndarray:
    """Return `a` as an array, on the same memory if its dtype and device allow that."""
    if not (isinstance(a, Variable) or is_array(a)):
        return placed(np.asarray(a, dtype), device)
    result = as_ndarray(a) if device is None or isinstance(a, Variable) else placed(a, device)
    result = result if device is None else result.to_device(device)
    return result if dtype is None else ops.cast(result, np.dtype(dtype))


def array(object: Any, dtype: Any = None, copy: bool = True, device: Any = None) -> ndarray:
    """Return an array on `device`: by default the default device, or where `object` already is."""
    stays = device is None and isinstance(object, Variable)
    result = asarray(object, dtype, None if stays else get_device(device))
    return result.copy() if copy else result


def ascontiguousarray(a: Any, dtype: Any = None, device: Any = None) -> ndarray:
    """Return a copy in C order, with at least one axis."""
    result = asarray(a, dtype, device)
    return ops.concat([result if result.ndim else result.ravel()], 0)


def copy(a: Any) -> ndarray:
    return as_ndarray(a).copy()


def to_numpy(array: ndarray, copy: bool = True) -> Array:
    """Return a NumPy array. Without `copy`, one on a `native` device shares its memory."""
    values = CPU.send(as_ndarray(array).array)
    return values.copy() if copy else values


def full(shape: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> ndarray:
    target = get_device(device)
    dtype = default_dtype(fill_value) if dtype is None else np.dtype(dtype)
    like = target.send(np.empty(0, dtype))
    return adopted(wrap(ops.full(as_shape(shape), fill_value, like), False), target.name)


def zeros(shape: Any, dtype: Any = None, device: Any = None) -> ndarray:
    return full(shape, 0.0, dtype, device)


def ones(shape: Any, dtype: Any = None, device: Any = None) -> ndarray:
    return full(shape, 1.0, dtype, device)


def full_like(a: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> ndarray:
    a = as_ndarray(a)
    dtype = a.dtype if dtype is None else dtype
    return full(a.shape, fill_value, dtype, a.device if device is None else device)


def zeros_like(a: Any, device: Any = None) -> ndarray:
    return full_like(a, 0, device=device)


def ones_like(a: Any, device: Any = None) -> ndarray:
    return full_like(a, 1, device=device)


# Zeros cost a schedule nothing, and make eager and compiled calls agree.
empty, empty_like = zeros, zeros_like


def arange(*bounds: Any, dtype: Any = None, device: Any = None) -> ndarray:
    """Take `stop`, or `start, stop`, or `start, stop, step`."""
    if dtype is None:
        dtype = np.float32 if np.result_type(*bounds).kind == "f" else np.int32
    return placed(np.arange(*bounds).astype(dtype), device)


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    device: Any = None,
) -> ndarray:
    dtype = np.float32 if dtype is None else dtype
    return placed(np.linspace(start, stop, num, endpoint, dtype=dtype), device)


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: Any = np.float64, device: Any = None
) -> ndarray:
    return placed(np.eye(N, M, k, dtype), device)


def identity(n: int, dtype: Any = None, device: Any = None) -> ndarray:
    return eye(n, dtype=np.float32 if dtype is None else dtype, device=device)
