"""Differentiable functions of arrays, under NumPy's and ChainerX's names."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from staticgraph import functions as F
from staticgraph.core.variable import as_array
from staticgraph.ir import elementwise, ops
from staticgraph.ir.movement import Broadcast, inverse_axes
from staticgraph.ir.spec import BOOL
from staticgraph.x.arrays import (
    Axes,
    as_ndarray,
    as_shape,
    first_array,
    matrix_product,
    ndarray,
    operands,
    promoted,
    promoted_arrays,
)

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


def _unary(function: Callable[..., Any], doc: str, floating: bool = True) -> Callable[..., ndarray]:
    def routine(x: Any) -> ndarray:
        return function(*promoted(x, floating=floating))

    routine.__doc__ = doc
    return routine


def _binary(function: Callable[..., Any], doc: str, floating: bool = False) -> Callable[..., Any]:
    def routine(x1: Any, x2: Any) -> ndarray:
        return function(*promoted(x1, x2, floating=floating))

    routine.__doc__ = doc
    return routine


def _reduction(method: Callable[..., ndarray]) -> Callable[..., ndarray]:
    def routine(a: Any, axis: Axes = None, keepdims: bool = False) -> ndarray:
        return method(as_ndarray(a), axis, keepdims)

    routine.__doc__ = method.__doc__
    return routine


def _of_axis(method: Callable[..., ndarray]) -> Callable[..., ndarray]:
    def routine(a: Any, axis: Axes = None) -> ndarray:
        return method(as_ndarray(a), axis)

    routine.__doc__ = method.__doc__
    return routine


exp = _unary(F.exp, "Return e to the power of each element.")
expm1 = _unary(F.expm1, "Return `exp(x) - 1`, accurately near 0.")
log = _unary(F.log, "Return the natural logarithm of each element.")
log1p = _unary(F.log1p, "Return `log(1 + x)`, accurately near 0.")
sqrt = _unary(F.sqrt, "Return the square root of each element.")
sin = _unary(F.sin, "Return the sine of each angle, given in radians.")
cos = _unary(F.cos, "Return the cosine of each angle, given in radians.")
tan = _unary(F.tan, "Return the tangent of each angle, given in radians.")
sinh = _unary(F.sinh, "Return the hyperbolic sine of each element.")
cosh = _unary(F.cosh, "Return the hyperbolic cosine of each element.")
tanh = _unary(F.tanh, "Return the hyperbolic tangent of each element.")
arcsin = _unary(F.arcsin, "Return the angle, in radians, whose sine each element is.")
arccos = _unary(F.arccos, "Return the angle, in radians, whose cosine each element is.")
arctan = _unary(F.arctan, "Return the angle, in radians, whose tangent each element is.")
erf = _unary(F.erf, "Return the error function of each element.")
floor = _unary(F.floor, "Round each element down. The result is a float, with no gradient.")
ceil = _unary(F.ceil, "Round each element up. The result is a float, with no gradient.")
relu = _unary(F.relu, "Return `maximum(x, 0)`, as floats.")
sigmoid = _unary(F.sigmoid, "Return `1 / (1 + exp(-x))`.")
negative = _unary(elementwise.negative, "Return `-x`.", False)
sign = _unary(ops.sign, "Return -1, 0 or 1 for each element, by its sign.", False)
abs = _unary(ops.absolute, "Return each element's distance from 0.", False)
absolute = _unary(ops.absolute, "Return each element's distance from 0, as `abs` does.", False)
square = _unary(lambda x: x * x, "Return `x * x`.", False)
isnan = _unary(lambda x: x != x, "Tell which elements are NaN.")
isinf = _unary(lambda x: absolute(x) == math.inf, "Tell which elements are infinite.")
add = _binary(elementwise.add, "Return `x1 + x2`.")
subtract = _binary(elementwise.subtract, "Return `x1 - x2`.")
multiply = _binary(elementwise.multiply, "Return `x1 * x2`.")
divide = _binary(elementwise.divide, "Return `x1 / x2`. Integers give float32.", floating=True)
power = _binary(ops.power, "Return `x1 ** x2`.")
maximum = _binary(ops.maximum, "Return the larger of each pair. In a tie, `x1` gets the gradient.")
minimum = _binary(ops.minimum, "Return the smaller of each pair. In a tie, `x1` gets the gradient.")
sum, mean, var = map(_reduction, (ndarray.sum, ndarray.mean, ndarray.var))
max, amax, min, amin = map(_reduction, (ndarray.max, ndarray.max, ndarray.min, ndarray.min))
argmax, argmin, squeeze = map(_of_axis, (ndarray.argmax, ndarray.argmin, ndarray.squeeze))

for _name in globals().keys() & __all__:  # So that help, tracebacks and pickle find them.
    globals()[_name].__name__ = globals()[_name].__qualname__ = _name


def dot(a: Any, b: Any) -> ndarray:
    """Sum products over the last axis of `a` and the second to last of `b`."""
    return ndarray.dot(*promoted_arrays(a, b))


def matmul(x1: Any, x2: Any) -> ndarray:
    """Return `x1 @ x2`: products of the matrices in the last two axes, broadcast over the rest."""
    return matrix_product(x1, x2)


def _beside(x: Any, *others: Any) -> ndarray:
    """Return `x` as an array, on the device of the others unless it has its own."""
    return as_ndarray(x, first_array(others))


def clip(a: Any, a_min: Any, a_max: Any) -> ndarray:
    """Return the elements limited to a range. A bound that is None does not limit."""
    return _beside(a, a_min, a_max).clip(a_min, a_max)


def where(condition: Any, x: Any, y: Any) -> ndarray:
    """Return `x` where `condition` is not zero, and `y` elsewhere."""
    condition = _beside(condition, x, y)
    return ops.where(ops.cast(condition, BOOL), *promoted(x, y, near=condition))


def reshape(a: Any, newshape: Any) -> ndarray:
    """Return another shape, on the same memory if possible. One size may be -1."""
    return as_ndarray(a).reshape(newshape)


def transpose(a: Any, axes: Sequence[int] | None = None) -> ndarray:
    """Return a view with the axes in the given order, by default reversed."""
    return as_ndarray(a).transpose(axes)


def broadcast_to(array: Any, shape: Any) -> ndarray:
    """Return a read-only view that repeats the array to fill `shape`."""
    return Broadcast(as_shape(shape))(as_ndarray(array))


def expand_dims(a: Any, axis: int | Sequence[int]) -> ndarray:
    """Return a view with a new axis of size 1 at each given position of the result."""
    a, given = as_ndarray(a), axis if isinstance(axis, list | tuple) else [axis]
    shape = list(a.shape)
    for position in ops.normalize_axes(given, a, len(given)):  # type: ignore[arg-type]
        shape.insert(position, 1)
    return a.reshape(shape)


def joinable(arrays: Sequence[Any]) -> list[ndarray]:
    parts = list(arrays)
    if not parts:
        raise ValueError("there are no arrays to join; give at least one")
    return promoted_arrays(*parts)


def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Any:
    """Join arrays along an axis that they have or, with None, after flattening them."""
    parts = joinable(arrays)
    return F.concat([part.ravel() for part in parts], 0) if axis is None else F.concat(parts, axis)


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays of one shape along a new axis."""
    return F.stack(joinable(arrays), axis)


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[ndarray]:
    """Return views of a number of equal pieces, or of the pieces between rising positions."""
    return list(F.split_axis(as_ndarray(ary), indices_or_sections, axis))


def take(a: Any, indices: Any, axis: int | None, mode: str | None = None) -> ndarray:
    """Return a copy of the entries at `indices` along `axis` or, with None, once flattened."""
    return _beside(a, indices).take(indices, axis, mode)


def logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """Return `log(sum(exp(x)))` along the axes. Large inputs do not overflow."""
    x = _floating(x)
    axes = ops.normalize_axes(axis, x)
    y = F.logsumexp(x, axes)
    return y.reshape([1 if i in axes else n for i, n in enumerate(x.shape)]) if keepdims else y


def _as_one_axis(function: Callable[..., Any], x: Any, axis: Axes) -> ndarray:
    x = _floating(x)
    axes = ops.normalize_axes(1 if axis is None else axis, x)
    if len(axes) == 1:
        return function(x, axes[0])
    others = [i for i in range(x.ndim) if i not in axes]
    moved = x.transpose([*others, *axes])
    rows = moved.reshape(*moved.shape[: len(others)], math.prod(moved.shape[len(others) :]))
    return function(rows, -1).reshape(moved.shape).transpose(inverse_axes((*others, *axes)))


def log_softmax(x: Any, axis: Axes = None) -> ndarray:
    """Return log-probabilities along `axis`, by default axis 1."""
    return _as_one_axis(F.log_softmax, x, axis)


def softmax(x: Any, axis: Axes = None) -> ndarray:
    """Return probabilities along `axis`, by default axis 1."""
    return _as_one_axis(F.softmax, x, axis)


def softmax_cross_entropy(x1: Any, x2: Any) -> Any:
    """Return one loss for each row of the scores `x1`, given the labels `x2`."""
    x1, x2 = operands(x1, x2)
    return F.softmax_cross_entropy(_floating(x1), as_ndarray(x2), reduce="no")


def _with_bias(x: Any, w: Any, b: Any) -> list[Any]:
    if b is None:
        return [*promoted_arrays(x, w, floating=True), None]
    return promoted_arrays(x, w, b, floating=True)


def linear(x: Any, w: Any, b: Any = None, n_batch_axes: int = 1) -> Any:
    """Return `x @ w.T + b`, after flattening the axes of `x` that follow its batch axes."""
    x, w, b = _with_bias(x, w, b)
    return F.linear(x, w, b, n_batch_axes)


def conv(
    x: Any, w: Any, b: Any = None, stride: Any = 1, pad: Any = 0, cover_all: bool = False
) -> Any:
    """Convolve `x` (batch, channels, *space) with the filters `w` (out, channels, *window)."""
    x, w, b = _with_bias(x, w, b)
    return F.convolution_nd(x, w, b, stride, pad, cover_all)


def max_pool(x: Any, ksize: Any, stride: Any = None, pad: Any = 0, cover_all: bool = False) -> Any:
    """Return the largest element of each window of `x` (batch, channels, *space)."""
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
    x, gamma, beta = map(_floating, operands(x, gamma, beta))
    axis = 0 if axis is None else axis
    return F.batch_normalization(x, gamma, beta, eps=eps, decay=decay, axis=axis, **averages)
