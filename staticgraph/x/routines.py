"""Differentiable functions of arrays, under NumPy's and ChainerX's names."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from staticgraph import functions as F
from staticgraph.core.variable import as_array
from staticgraph.ir import elementwise, ops
from staticgraph.ir.spec import BOOL
from staticgraph.x.arrays import Axes, as_ndarray, ndarray, promoted
from staticgraph.x.creation import as_shape

__all__ = [
    "abs", "absolute", "add", "amax", "amin", "arccos", "arcsin", "arctan", "argmax", "argmin",
    "average_pool", "batch_norm", "broadcast_to", "ceil", "clip", "concatenate", "conv", "cos",
    "cosh", "divide", "dot", "erf", "exp", "expand_dims", "expm1", "floor", "isinf", "isnan",
    "linear", "log", "log1p", "log_softmax", "logsumexp", "matmul", "max", "max_pool", "maximum",
    "mean", "min", "minimum", "multiply", "negative", "power", "relu", "reshape", "sigmoid", "sign",
    "sin", "sinh", "softmax", "softmax_cross_entropy", "split", "sqrt", "square", "squeeze",
    "stack", "subtract", "sum", "take", "tan", "tanh", "transpose", "var", "where",
]  # fmt: skip


def _floating(x: Any) -> ndarray:
    return promoted(x, floating=True)[0]


def _unary(function: Callable[[Any], Any], floating: bool = True) -> Callable[[Any], ndarray]:
    def routine(x: Any) -> ndarray:
        return function(*promoted(x, floating=floating))

    return routine


def _binary(function: Callable[..., Any], floating: bool = False) -> Callable[[Any, Any], ndarray]:
    def routine(x1: Any, x2: Any) -> ndarray:
        return function(*promoted(x1, x2, floating=floating))

    return routine


def _reduction(method: Callable[..., ndarray]) -> Callable[..., ndarray]:
    def routine(a: Any, axis: Axes = None, keepdims: bool = False) -> ndarray:
        return method(as_ndarray(a), axis, keepdims)

    return routine


exp, expm1, log, log1p, sqrt = map(_unary, (F.exp, F.expm1, F.log, F.log1p, F.sqrt))
sin, cos, tan, sinh, cosh, tanh = map(_unary, (F.sin, F.cos, F.tan, F.sinh, F.cosh, F.tanh))
arcsin, arccos, arctan, erf = map(_unary, (F.arcsin, F.arccos, F.arctan, F.erf))
floor, ceil, relu, sigmoid = map(_unary, (F.floor, F.ceil, F.relu, F.sigmoid))
negative, sign = _unary(elementwise.negative, False), _unary(ops.sign, False)
abs = absolute = _unary(ops.absolute, False)
square = _unary(lambda x: x * x, False)
isnan, isinf = _unary(lambda x: x != x), _unary(lambda x: absolute(x) == math.inf)
add, subtract = _binary(elementwise.add), _binary(elementwise.subtract)
multiply, divide = _binary(elementwise.multiply), _binary(elementwise.divide, floating=True)
maximum, minimum = _binary(ops.maximum), _binary(ops.minimum)
power, matmul = _binary(ops.power), _binary(ops.matmul)
sum, mean, var = map(_reduction, (ndarray.sum, ndarray.mean, ndarray.var))
max = amax = _reduction(ndarray.max)
min = amin = _reduction(ndarray.min)


def argmax(a: Any, axis: int | None = None) -> ndarray:
    return as_ndarray(a).argmax(axis)


def argmin(a: Any, axis: int | None = None) -> ndarray:
    return as_ndarray(a).argmin(axis)


def dot(a: Any, b: Any) -> ndarray:
    return as_ndarray(a).dot(b)


def clip(a: Any, a_min: Any, a_max: Any) -> ndarray:
    raised = as_ndarray(a) if a_min is None else maximum(a, a_min)
    return raised if a_max is None else minimum(raised, a_max)


def where(condition: Any, x: Any, y: Any) -> ndarray:
    return ops.where(ops.cast(as_ndarray(condition), BOOL), *promoted(x, y))


def reshape(a: Any, newshape: Any) -> Any:
    return as_ndarray(a).reshape(newshape)


def transpose(a: Any, axes: Sequence[int] | None = None) -> ndarray:
    return ops.transpose(as_ndarray(a), axes)


def broadcast_to(array: Any, shape: Any) -> ndarray:
    return ops.broadcast_to(as_ndarray(array), as_shape(shape))


def expand_dims(a: Any, axis: int) -> Any:
    return F.expand_dims(as_ndarray(a), axis)


def squeeze(a: Any, axis: Axes = None) -> Any:
    return F.squeeze(as_ndarray(a), axis)


def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Any:
    parts = promoted(*arrays)
    return F.concat([part.ravel() for part in parts], 0) if axis is None else F.concat(parts, axis)


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return F.stack(promoted(*arrays), axis)


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[ndarray]:
    return list(F.split_axis(as_ndarray(ary), indices_or_sections, axis))


def take(a: Any, indices: Any, axis: int | None) -> Any:
    a = as_ndarray(a)
    if axis is None:
        return a.ravel()[indices]
    return a[(*[slice(None)] * ops.normalize_axis(axis, a), indices)]


def logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    x = _floating(x)
    axes = ops.normalize_axes(axis, x)
    y = F.logsumexp(x, axes)
    return y.reshape([1 if i in axes else n for i, n in enumerate(x.shape)]) if keepdims else y


def log_softmax(x: Any, axis: Axes = None) -> ndarray:
    """Return log-probabilities along `axis`, by default axis 1."""
    x = _floating(x)
    return x - logsumexp(x, 1 if axis is None else axis, keepdims=True)


def softmax(x: Any, axis: Axes = None) -> ndarray:
    return exp(log_softmax(x, axis))


def softmax_cross_entropy(x1: Any, x2: Any) -> Any:
    """Return one loss for each row of the scores `x1`, given the labels `x2`."""
    return F.softmax_cross_entropy(_floating(x1), as_ndarray(x2), reduce="no")


def _with_bias(x: Any, w: Any, b: Any) -> list[Any]:
    return [*promoted(x, w, floating=True), None] if b is None else promoted(x, w, b, floating=True)


def linear(x: Any, w: Any, b: Any = None, n_batch_axes: int = 1) -> Any:
    x, w, b = _with_bias(x, w, b)
    return F.linear(x, w, b, n_batch_axes)


def conv(
    x: Any, w: Any, b: Any = None, stride: Any = 1, pad: Any = 0, cover_all: bool = False
) -> Any:
    x, w, b = _with_bias(x, w, b)
    return F.convolution_nd(x, w, b, stride, pad, cover_all)


def max_pool(x: Any, ksize: Any, stride: Any = None, pad: Any = 0, cover_all: bool = False) -> Any:
    return F.max_pooling_nd(_floating(x), ksize, stride, pad, cover_all)


def average_pool(
    x: Any, ksize: Any, stride: Any = None, pad: Any = 0, pad_mode: str = "ignore"
) -> Any:
    """Average over windows. Padding is left out ('ignore'), or counts as zeros ('zero')."""
    if pad_mode not in ("ignore", "zero"):
        raise ValueError(f"pad_mode must be 'ignore' or 'zero', not {pad_mode!r}")
    return F.average_pooling_nd(_floating(x), ksize, stride, pad, 0 if pad_mode == "zero" else None)


def batch_norm(
    x: Any,
    gamma: Any,
    beta: Any,
    running_mean: Any,
    running_var: Any,
    eps: float = 2e-5,
    decay: float = 0.9,
    axis: Axes = None,
) -> Any:
    """Normalize along `axis`, by default the first, and update the running arrays in place."""
    averages = {"running_mean": as_array(running_mean), "running_var": as_array(running_var)}
    x, gamma, beta = map(_floating, (x, gamma, beta))
    axis = 0 if axis is None else axis
    return F.batch_normalization(x, gamma, beta, eps=eps, decay=decay, axis=axis, **averages)
