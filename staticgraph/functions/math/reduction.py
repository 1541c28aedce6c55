"""Functions that combine elements along axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import as_float, require, widened
from staticgraph.functions.dense import as_rows
from staticgraph.functions.math.elementwise import safe_sqrt
from staticgraph.ir import Array, Composite, Saves, Shape, Spec, Value, operation, ops
from staticgraph.ir.elementwise import add, multiply
from staticgraph.ir.ops import Axes

__all__ = [
    "argmax", "argmin", "average", "batch_l2_norm_squared", "cumprod", "cumsum", "logsumexp", "max",
    "mean", "min", "normalize", "prod", "sum", "sum_to",
]  # fmt: skip


def sum(x: VariableLike, axis: Axes = None, keepdims: bool = False) -> Variable:
    """Return the sum over one axis, several, or all."""
    return ops.sum(as_variable(x), axis, keepdims)


def prod(x: VariableLike, axis: Axes = None, keepdims: bool = False) -> Variable:
    """Return the product over one axis, several, or all."""
    return ops.prod(as_variable(x), axis, keepdims)


def max(x: VariableLike, axis: Axes = None, keepdims: bool = False) -> Variable:
    """Return the largest element. Every tied element receives the whole gradient."""
    return ops.max(as_variable(x), axis, keepdims)


def min(x: VariableLike, axis: Axes = None, keepdims: bool = False) -> Variable:
    """Return the smallest element. Every tied element receives the whole gradient."""
    return ops.min(as_variable(x), axis, keepdims)


def argmax(x: VariableLike, axis: int | None = None) -> Variable:
    """Return the first position of the largest element, as int32."""
    return ops.cast(ops.argmax(as_variable(x), axis), np.int32)


def argmin(x: VariableLike, axis: int | None = None) -> Variable:
    """Return the first position of the smallest element, as int32."""
    return ops.cast(ops.argmin(as_variable(x), axis), np.int32)


def mean(
    x: VariableLike, axis: Axes = None, weights: VariableLike | None = None, keepdims: bool = False
) -> Variable:
    """Return the mean. `weights` is a vector along the one `axis`, or shaped like `x` for all."""
    x = as_float("mean", x)
    if weights is not None:
        weights = as_variable(weights)
        axes = ops.normalize_axes(axis, x)
        require(
            (axis is None or len(axes) == 1) and weights.shape == tuple(x.shape[i] for i in axes),
            "a weighted mean takes one weight for each element that it averages.",
            "give one axis and a vector of its length, or no axis and weights shaped like x.",
            x=x,
            weights=weights,
        )
        axis = None if axis is None else axes[0]
    return x.mean(axis, weights=weights, keepdims=keepdims)


average = mean


def sum_to(x: VariableLike, shape: Shape) -> Variable:
    """Undo a broadcast from `shape` by summing."""
    x, shape = as_variable(x), tuple(shape)
    pairs = zip(shape[::-1], x.shape[::-1], strict=False)
    require(
        len(shape) <= x.ndim and all(size in (1, full) for size, full in pairs),
        f"cannot sum to {shape}.",
        "give a shape that broadcasts to that of x.",
        x=x,
    )
    return ops.sum_to(x, shape)


def logsumexp(x: VariableLike, axis: Axes = None) -> Variable:
    """Return `log(sum(exp(x)))`. Large inputs do not overflow."""
    x = as_float("logsumexp", x)
    largest = ops.stop_gradient(ops.max(x, axis, keepdims=True))
    shift = ops.where(ops.less(abs(largest), np.inf), largest, 0)  # inf - inf would be NaN.
    y = ops.log(ops.sum(ops.exp(x - shift), axis))
    return y + ops.reshape(shift, y.shape)


def batch_l2_norm_squared(x: VariableLike) -> Variable:
    """Return each sample's sum of squares."""
    rows = as_rows(as_variable(x))
    return ops.sum(rows * rows, 1)


def _scan(combine: Callable[[Value, Value], Value], neutral: float, x: Value, axis: int) -> Value:
    """Return running results, by doubling the span that each element covers."""
    span, unmoved = 1, [(0, 0)] * (len(x.shape) - axis - 1)
    while span < x.shape[axis]:
        x = combine(x, ops.pad(x, [(span, -span), *unmoved], neutral))
        span *= 2
    return x


@operation
class Cumsum(Composite):
    axis: int
    saves = Saves.NOTHING

    def infer(self, x: Any) -> Spec:
        return Spec(x.shape, x.dtype)

    def expand(self, x: Any) -> Value:
        return _scan(add, 0, x, self.axis)

    def reference(self, x: Any) -> Array:
        return x.cumsum(self.axis, x.dtype)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        backwards = (self.axis, None, None, -1)
        return ops.slice_axis(self(ops.slice_axis(gy, *backwards)), *backwards)


def _along(x: VariableLike, axis: int | None) -> tuple[Variable, int]:
    x = as_variable(x)
    return (x.reshape(x.size), 0) if axis is None else (x, ops.normalize_axis(axis, x))


def cumsum(x: VariableLike, axis: int | None = None) -> Variable:
    """Return running sums along `axis`, or through the flattened array."""
    x, axis = _along(x, axis)
    return Cumsum(axis)(x)


def cumprod(x: VariableLike, axis: int | None = None) -> Variable:
    """Return running products along `axis`, or through the flattened array."""
    return _scan(multiply, 1, *_along(x, axis))


def normalize(x: VariableLike, eps: float = 1e-5, axis: Axes = 1) -> Variable:
    """Return `x / (norm + eps)`, with the Euclidean norm taken along `axis`."""
    x = as_float("normalize", x)
    wide = widened(x)
    return ops.cast(wide / (safe_sqrt(ops.sum(wide * wide, axis, keepdims=True)) + eps), x.dtype)
