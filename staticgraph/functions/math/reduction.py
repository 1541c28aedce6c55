"""Functions that combine elements along axes."""

from __future__ import annotations

from typing import Any, Never

import numpy as np

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import as_float, require, widened, without_negative_zero
from staticgraph.functions.dense import as_rows
from staticgraph.functions.math.elementwise import safe_sqrt
from staticgraph.ir import Composite, Saves, Shape, Value, operation, ops
from staticgraph.ir.ops import Axes
from staticgraph.ir.reductions import Cumprod, Cumsum, multiply_parts
from staticgraph.support.spellings import refuse_keywords

__all__ = [
    "argmax", "argmin", "average", "batch_l2_norm_squared", "cumprod", "cumsum", "logsumexp", "max",
    "mean", "min", "normalize", "prod", "sum", "sum_to",
]  # fmt: skip


def sum(x: VariableLike, axis: Axes = None, keepdims: bool = False, **unknown: Never) -> Variable:
    """Return the sum over one axis, several, or all.

    Args:
        x: Numbers of any shape.
        axis: An axis, several, or None for all.
        keepdims: Whether those axes stay, with size 1.

    Shape of the result:
        The shape of `x` without those axes.

    >>> F.sum(np.float32([[1, 2], [3, 5]]), axis=0).array.round(2)
    array([4., 7.], dtype=float32)
    """
    if unknown:
        refuse_keywords("sum", unknown)
    return ops.sum(as_variable(x), axis, keepdims)


def prod(x: VariableLike, axis: Axes = None, keepdims: bool = False) -> Variable:
    """Return the product over one axis, several, or all."""
    return ops.prod(as_variable(x), axis, keepdims)


def max(x: VariableLike, axis: Axes = None, keepdims: bool = False, **unknown: Never) -> Variable:
    """Return the largest element. Every tied element receives the whole gradient.

    Args:
        x: Numbers of any shape.
        axis: An axis, several, or None for all.
        keepdims: Whether those axes stay, with size 1.

    Shape of the result:
        The shape of `x` without those axes.

    >>> F.max(np.float32([[1, 2], [3, 5]]), axis=1).array.round(2)
    array([2., 5.], dtype=float32)
    """
    if unknown:
        refuse_keywords("max", unknown)
    return without_negative_zero(ops.max(as_variable(x), axis, keepdims))


def min(x: VariableLike, axis: Axes = None, keepdims: bool = False, **unknown: Never) -> Variable:
    """Return the smallest element. Every tied element receives the whole gradient."""
    if unknown:
        refuse_keywords("min", unknown)
    return without_negative_zero(ops.min(as_variable(x), axis, keepdims))


def argmax(x: VariableLike, axis: int | None = None, **unknown: Never) -> Variable:
    """Return the first position of the largest element, as int32.

    Args:
        x: Numbers of any shape.
        axis: An axis, or None for the flattened array.

    Shape of the result:
        The shape of `x` without that axis.

    >>> F.argmax(np.float32([[1, 2], [3, 5]]), axis=1)
    variable([1, 1])
    """
    if unknown:
        refuse_keywords("argmax", unknown)
    return ops.cast(ops.argmax(as_variable(x), axis), np.int32)


def argmin(x: VariableLike, axis: int | None = None) -> Variable:
    """Return the first position of the smallest element, as int32."""
    return ops.cast(ops.argmin(as_variable(x), axis), np.int32)


def mean(
    x: VariableLike,
    axis: Axes = None,
    weights: VariableLike | None = None,
    keepdims: bool = False,
    **unknown: Never,
) -> Variable:
    """Return the mean. `weights` is a vector along the one `axis`, or shaped like `x` for all.

    Args:
        x: Floats of any shape.
        axis: An axis, several, or None for all.
        weights: None to count all alike.
        keepdims: Whether those axes stay, with size 1.

    Shape of the result:
        The shape of `x` without those axes.

    >>> F.mean(np.float32([[1, 2], [3, 5]]), axis=0).array.round(2)
    array([2. , 3.5], dtype=float32)
    """
    if unknown:
        refuse_keywords("mean", unknown)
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
    return ops.cast(log_sum_exp(widened(x), axis), x.dtype)


def log_sum_exp(x: Value, axis: Axes) -> Value:
    """`logsumexp` for any kind of value, with no checks."""
    largest = ops.stop_gradient(ops.max(x, axis, keepdims=True))
    shift = ops.where(ops.less(abs(largest), np.inf), largest, 0)  # inf - inf would be NaN.
    y = ops.log(ops.sum(ops.exp(x - shift), axis))
    return y + ops.reshape(shift, y.shape)


def batch_l2_norm_squared(x: VariableLike) -> Variable:
    """Return each sample's sum of squares."""
    rows = as_rows(as_variable(x))
    return ops.sum(rows * rows, 1)


@operation
class RunningProduct(Composite):
    axis: int
    saves = Saves.BOTH

    def expand(self, x: Any) -> Value:
        return ops.keeping_zeros(Cumprod(self.axis), x)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        # Each is the product before it times s[i] = gy[i] + x[i + 1] * s[i + 1]. That is found by
        # doubling the span that it covers, since dividing by x would fail at zeros.
        span, factors = 1, self.shifted(x, -1, 0)
        while span < x.shape[self.axis]:
            gy = gy + multiply_parts(factors, self.shifted(gy, -span, 0))
            factors = multiply_parts(factors, self.shifted(factors, -span, 0))
            span *= 2
        return multiply_parts(self.shifted(y, 1, 1), gy)

    def shifted(self, x: Value, by: int, fill: float) -> Value:
        unmoved = [(0, 0)] * (len(x.shape) - self.axis - 1)
        return ops.pad(x, [(by, -by), *unmoved], fill) if x.shape[self.axis] else x


def _along(x: VariableLike, axis: int | None) -> tuple[Variable, int]:
    x = as_variable(x)
    return (x.reshape(x.size), 0) if axis is None else (x, ops.normalize_axis(axis, x))


def cumsum(x: VariableLike, axis: int | None = None) -> Variable:
    """Return running sums along `axis`, or through the flattened array."""
    x, axis = _along(x, axis)
    return Cumsum(axis)(x)


def cumprod(x: VariableLike, axis: int | None = None) -> Variable:
    """Return running products along `axis`, or through the flattened array."""
    x, axis = _along(x, axis)
    return (RunningProduct if x.dtype.kind == "f" else Cumprod)(axis)(x)


def normalize(x: VariableLike, eps: float = 1e-5, axis: Axes = 1) -> Variable:
    """Return `x / (norm + eps)`, with the Euclidean norm taken along `axis`."""
    x = as_float("normalize", x)
    wide = widened(x)
    return ops.cast(wide / (safe_sqrt(ops.sum(wide * wide, axis, keepdims=True)) + eps), x.dtype)
