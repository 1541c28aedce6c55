"""Arithmetic and elementary functions, element by element."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from staticgraph.core.variable import (
    Variable,
    VariableLike,
    as_variable,
    as_variable_like,
    distinct,
)
from staticgraph.functions.activation import Activation
from staticgraph.functions.arguments import (
    as_alike,
    as_float,
    as_operands,
    as_variables,
    require,
    widened,
)
from staticgraph.ir import Array, Saves, Value, operation, ops
from staticgraph.support import unpatched
from staticgraph.support.configuration import get_dtype

__all__ = [
    "absolute", "add", "bias", "cast", "ceil", "clip", "cos", "cosh", "exp", "expm1", "fix",
    "floor", "fmod", "linear_interpolate", "log", "log1p", "log2", "log10", "maximum", "minimum",
    "rsqrt", "scale", "sign", "sin", "sinh", "sqrt", "square", "tan", "where",
]  # fmt: skip


def absolute(self: VariableLike) -> Variable:  # Chainer names the argument so.
    """Return the magnitude. The slope at 0 is 0."""
    return abs(as_variable(self))


def add(*xs: VariableLike) -> Variable:
    """Return the sum of the arguments, broadcast together."""
    first, *others = xs
    if isinstance(first, int | float):
        first, *others = as_operands(*xs)
    return functools.reduce(operator.add, others, as_variable(first))


def _aligned(function: str, x: VariableLike, y: VariableLike, axis: int) -> list[Variable]:
    x, y = as_variables(function, (x, y))
    if not y.shape:
        return [x, y]
    axis = ops.normalize_axis(axis, x)
    sizes = x.shape[axis : axis + y.ndim]
    require(
        len(sizes) == y.ndim
        and all(n in (1, size) for n, size in zip(y.shape, sizes, strict=True)),
        f"{function} takes a y whose shape matches that of x from axis {axis} on.",
        "change the axis, or reshape y.",
        x=x,
        y=y,
    )
    return [x, ops.reshape(y, y.shape + (1,) * (x.ndim - axis - y.ndim))]


def bias(x: VariableLike, y: VariableLike, axis: int = 1) -> Variable:
    """Return `x + y`, with the first axis of `y` placed at `axis`."""
    return operator.add(*_aligned("bias", x, y, axis))


def scale(x: VariableLike, y: VariableLike, axis: int = 1) -> Variable:
    """Return `x * y`, with the first axis of `y` placed at `axis`."""
    return operator.mul(*_aligned("scale", x, y, axis))


def cast(x: VariableLike, typ: Any) -> Variable:
    """Convert to another dtype. Gradients pass between floating-point types.

    Args:
        x: Any shape and dtype.
        typ: The new dtype.

    Shape of the result:
        The shape of `x`.

    >>> F.cast(np.float32([-1, 0, 2]), np.int32)
    variable([-1,  0,  2])
    """
    x = as_variable(x)
    return distinct(ops.cast(x, typ), x)


def where(condition: VariableLike, x: VariableLike, y: VariableLike) -> Variable:
    """Return `x` where the boolean `condition` holds, and `y` elsewhere.

    Either may be a Python number. Two floats give `config.dtype`, and two integers int32.

    Args:
        condition: Booleans.
        x: An array or a number.
        y: Another, of the same dtype.

    Shape of the result:
        That to which the three broadcast.

    >>> x = sg.Variable(np.float32([-1, 0, 2]))
    >>> F.where(x > 0, x, 9)
    variable([9., 9., 2.])
    """
    condition = as_variable(condition)
    if isinstance(x, int | float) and isinstance(y, int | float):
        has_float = isinstance(x, float) or isinstance(y, float)
        are_flags = isinstance(x, bool) and isinstance(y, bool)
        dtype = get_dtype() if has_float else np.bool_ if are_flags else np.int32
        x = as_variable_like(x, ops.full((), 0, condition, dtype))
    return ops.where(condition, *as_operands(x, y))


def maximum(x1: VariableLike, x2: VariableLike) -> Variable:
    """Return the larger of each pair. In a tie the gradient goes to `x1`.

    Args:
        x1: An array or a number.
        x2: Another, of the same dtype.

    Shape of the result:
        That to which the two broadcast.

    >>> F.maximum(np.float32([-1, 0, 2]), 1)
    variable([1., 1., 2.])
    """
    return ops.maximum(*as_operands(x1, x2))


def minimum(x1: VariableLike, x2: VariableLike) -> Variable:
    """Return the smaller of each pair. In a tie the gradient goes to `x1`."""
    return ops.minimum(*as_operands(x1, x2))


def clip(x: VariableLike, x_min: float | None, x_max: float | None) -> Variable:
    """Limit `x` to an interval; a bound of None is open. The gradient passes at the bounds.

    Args:
        x: Floats of any shape.
        x_min: A number, or None.
        x_max: A number, or None.

    Shape of the result:
        The shape of `x`.

    >>> F.clip(np.float32([-1, 0, 2]), 0, 1)
    variable([0., 0., 1.])
    """
    if x_min is None and x_max is None:
        raise ValueError("clip needs x_min, x_max or both")
    if x_min is not None and x_max is not None and x_min > x_max:
        raise ValueError(f"clip's x_min, {x_min}, is above its x_max, {x_max}")
    y = as_float("clip", x)
    if x_min is not None:
        y = ops.maximum(y, float(x_min))
    return y if x_max is None else ops.minimum(y, float(x_max))


def linear_interpolate(p: VariableLike, x: VariableLike, y: VariableLike) -> Variable:
    """Return `p * x + (1 - p) * y`."""
    p, x, y = as_alike("linear_interpolate", p=p, x=x, y=y)
    return p * x + (1 - p) * y


def sign(x: VariableLike) -> Variable:
    """Return -1, 0 or 1, with no gradient."""
    return ops.stop_gradient(ops.sign(as_variable(x)))


def floor(x: VariableLike) -> Variable:
    """Round down, with no gradient."""
    return ops.stop_gradient(ops.floor(as_variable(x)))


def ceil(x: VariableLike) -> Variable:
    """Round up, with no gradient."""
    return -floor(-as_variable(x))


def fix(x: VariableLike) -> Variable:
    """Round towards zero, with no gradient."""
    return sign(x) * floor(absolute(x))


def fmod(x: VariableLike, divisor: VariableLike) -> Variable:
    """Return the remainder that has the sign of `x`."""
    x, divisor = as_operands(x, divisor)
    if x.dtype.kind == "u":
        return x % divisor
    # Unlike `abs`, this keeps a slope of 1 at zero.
    direction = ops.where(ops.less(x, 0), -1, ops.full((), 1, x))
    return (x * direction) % abs(divisor) * direction


def square(x: VariableLike) -> Variable:
    """Return `x * x`."""
    x = as_variable(x)
    return x * x


def sqrt(x: VariableLike) -> Variable:
    """Return the square root."""
    return ops.sqrt(as_variable(x))


def rsqrt(x: VariableLike) -> Variable:
    """Return `1 / sqrt(x)`."""
    return 1 / sqrt(x)


def exp(x: VariableLike) -> Variable:
    """Return the exponential."""
    return ops.exp(as_variable(x))


def expm1(x: VariableLike) -> Variable:
    """Return `exp(x) - 1`, accurately near 0."""
    return ops.expm1(as_variable(x))


def log(x: VariableLike) -> Variable:
    """Return the natural logarithm."""
    return ops.log(as_variable(x))


def log1p(x: VariableLike) -> Variable:
    """Return `log(1 + x)`, accurately near 0."""
    return ops.log1p(as_variable(x))


@operation
class Logarithm(Activation):
    """To base 2 or 10. It is a whole number at each power of the base."""

    base: int
    saves = Saves.INPUTS

    def expand(self, x: Any) -> Value:
        y = ops.log(ops.cast(x, np.float64)) / math.log(self.base)
        if x.dtype.itemsize < 8:  # Rounding hides the error of the division.
            return ops.cast(y, x.dtype)
        whole = ops.rint(y)
        return ops.where(ops.equal(ops.power(ops.full((), self.base, x), whole), x), whole, y)

    def reference(self, x: Any) -> Array:
        return (unpatched.log2 if self.base == 2 else unpatched.log10)(x)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy / math.log(self.base) / x


def log2(x: VariableLike) -> Variable:
    """Return the logarithm to base 2."""
    return Logarithm(2)(as_variable(x))


def log10(x: VariableLike) -> Variable:
    """Return the logarithm to base 10."""
    return Logarithm(10)(as_variable(x))


def sin(x: VariableLike) -> Variable:
    """Return the sine of angles in radians."""
    return ops.sin(as_variable(x))


def cos(x: VariableLike) -> Variable:
    """Return the cosine of angles in radians."""
    return ops.cos(as_variable(x))


def tan(x: VariableLike) -> Variable:
    """Return the tangent of angles in radians."""
    wide = widened(x := as_variable(x))
    return ops.cast(sin(wide) / cos(wide), x.dtype)


def _half_terms(x: Value) -> tuple[Value, Value]:
    """Return `expm1` of `x / 2` and of its negative: `exp(x)` overflows before `sinh(x)` does."""
    half = x * 0.5
    return ops.expm1(half), ops.expm1(-half)


class Hyperbolic(Activation):
    """Each is the NumPy ufunc of its name, and the derivative of the other."""

    saves = Saves.INPUTS

    def reference(self, x: Any) -> Array:
        return getattr(unpatched, self.name)(x)


@operation
class Sinh(Hyperbolic):
    def expand(self, x: Any) -> Value:
        up, down = _half_terms(x)
        return (up - down) * 0.5 * (up + down + 2)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy * Cosh()(x)


@operation
class Cosh(Hyperbolic):
    def expand(self, x: Any) -> Value:
        up, down = _half_terms(x)
        gap = up - down
        return gap * 0.5 * gap + 1

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy * Sinh()(x)


def sinh(x: VariableLike) -> Variable:
    """Return the hyperbolic sine."""
    return Sinh()(as_variable(x))


def cosh(x: VariableLike) -> Variable:
    """Return the hyperbolic cosine."""
    return Cosh()(as_variable(x))


def clipped(x: Value, low: float, high: float) -> Value:
    """`clip` for any kind of value, with no checks."""
    return ops.minimum(ops.maximum(x, float(low)), float(high))


def safe_sqrt(x: Variable) -> Variable:
    """A square root whose slope at 0 is 0, so that the norm of a zero vector gives no NaN."""
    zero = ops.equal(x, 0)
    return ops.where(zero, 0, ops.sqrt(ops.where(zero, 1, x)))
