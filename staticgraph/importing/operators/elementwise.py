"""Arithmetic, logic, casts and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from staticgraph import functions as F
from staticgraph.functions.arguments import widened
from staticgraph.importing.operators.table import DTYPES, beside, operator
from staticgraph.ir import Value, elementwise, ops


def _variadic(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda first, *others: functools.reduce(function, others, first)


def _on_floats(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x: function(x) if x.dtype.kind == "f" else x


_ON_SIZES: dict[str, Callable[..., Value]] = {
    "Abs": ops.absolute, "Neg": elementwise.negative, "Not": ops.invert, "Sqrt": ops.sqrt,
    "Add": elementwise.add, "Sub": elementwise.subtract, "Mul": elementwise.multiply,
    "And": ops.bitwise_and, "Or": ops.bitwise_or, "Xor": ops.bitwise_xor, "Equal": ops.equal,
    "Less": ops.less, "LessOrEqual": ops.less_equal, "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal, "Where": ops.where,
    "Max": _variadic(ops.maximum), "Min": _variadic(ops.minimum),
    "Floor": _on_floats(ops.floor), "Round": _on_floats(ops.rint),
    "Ceil": _on_floats(lambda x: -ops.floor(-x)),
    "Reciprocal": lambda x: elementwise.divide(1, x),
}  # fmt: skip
_OTHERS: dict[str, Callable[..., Value]] = {
    "Exp": ops.exp, "Expm1": ops.expm1, "Log": ops.log, "Log1p": ops.log1p, "Sign": ops.sign,
    "Sin": ops.sin, "Cos": ops.cos, "Tan": F.tan, "Asin": F.arcsin, "Acos": F.arccos,
    "Atan": F.arctan, "Sinh": F.sinh, "Cosh": F.cosh, "Tanh": F.tanh, "Atanh": F.arctanh,
    "Sigmoid": F.sigmoid, "Softplus": F.softplus, "BitwiseNot": ops.invert,
    "BitwiseAnd": ops.bitwise_and, "BitwiseOr": ops.bitwise_or, "BitwiseXor": ops.bitwise_xor,
    "Sum": _variadic(elementwise.add),
    "Softsign": lambda x: x / (1 + ops.absolute(x)),
    "ThresholdedRelu": lambda x, *, alpha=1.0: ops.where(ops.greater(x, alpha), x, 0),
    "Celu": lambda x, *, alpha=1.0: F.relu(x) + ops.expm1(ops.minimum(x, 0) / alpha) * alpha,
    "staticgraph.LogSigmoid": lambda x: -F.softplus(-x),
    "IsNaN": lambda x: ops.not_equal(x, x),
    "Erf": lambda x: ops.erf(x) if x.dtype.kind == "f" else ops.cast(ops.erf(_wide(x)), x.dtype),
    "Relu": lambda x: F.relu(x) if x.dtype.kind == "f" else ops.maximum(x, 0),
    "PRelu": lambda x, slope: ops.where(ops.less(x, 0), x * slope, x),
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "Elu": lambda x, *, alpha=1.0: F.elu(x, alpha),
    "Selu": lambda x, *, alpha=1.6732631921768188, gamma=1.0507010221481323: F.selu(
        x, alpha, gamma
    ),
}  # fmt: skip
for _name, _function in (_ON_SIZES | _OTHERS).items():
    operator(_name, on_sizes=_name in _ON_SIZES)(_function)


def _wide(x: Value) -> Value:
    return ops.cast(x, np.float64)


@operator("Mean")
def mean(*terms: Value) -> Value:
    total = functools.reduce(elementwise.add, map(widened, terms))
    return ops.cast(total / len(terms), terms[0].dtype)


@operator("Div", on_sizes=True)
def divide(a: Value, b: Value) -> Value:
    """Integers are rounded towards zero."""
    if a.dtype.kind == "f":
        return elementwise.divide(a, b)
    floored = elementwise.floor_divide(a, b)
    is_short = ops.bitwise_and(ops.less(floored, 0), ops.not_equal(elementwise.remainder(a, b), 0))
    return floored + ops.cast(is_short, a.dtype)


@operator("Mod", on_sizes=True, fmod=(0, 1))
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    if not fmod:
        return elementwise.remainder(a, b)
    if a.dtype.kind != "f":
        return a - divide(a, b) * b
    size = elementwise.remainder(ops.absolute(a), ops.absolute(b))
    return ops.where(ops.equal(a, 0), a + size * a, ops.where(ops.less(a, 0), -size, size))


@operator("Pow", as_given="exponent", on_sizes=True)
def power(x: Value, exponent: Value) -> Value:
    if x.dtype.kind == "f":
        is_number = type(exponent) is np.ndarray and not exponent.shape
        if is_number and exponent.astype(x.dtype).item() == exponent.item():
            return ops.power(x, float(exponent))
        wide = np.promote_types(x.dtype, exponent.dtype)  # Rounding may make an odd power even.
        return ops.cast(ops.power(ops.cast(x, wide), ops.cast(beside(x, exponent), wide)), x.dtype)
    exponent = beside(x, exponent)
    if exponent.dtype.kind == "f":
        return ops.cast(ops.power(_wide(x), _wide(exponent)), x.dtype)
    exponent = ops.cast(exponent, x.dtype)
    y = ops.power(x, ops.absolute(exponent))
    is_fraction = ops.bitwise_and(ops.less(exponent, 0), ops.not_equal(ops.absolute(x), 1))
    return ops.where(is_fraction, 0, y)


@operator("BitShift", direction=("LEFT", "RIGHT"))
def bit_shift(x: Value, by: Value, *, direction: str) -> Value:
    bits = 8 * x.dtype.itemsize
    by = ops.where(ops.less(by, 0), bits, ops.minimum(by, bits))
    half = elementwise.floor_divide(by, 2)
    apply = elementwise.multiply if direction == "LEFT" else elementwise.floor_divide
    # In two steps, since 2 ** bits does not fit the type.
    return apply(apply(x, ops.power(2, half)), ops.power(2, by - half))


@operator("Cast", on_sizes=True, to=DTYPES)
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """The other attributes concern 8-bit floats alone."""
    return ops.cast(x, DTYPES[to])


@operator("CastLike", as_given="x other", on_sizes=True)
def cast_like(x: Value, other: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x.astype(other.dtype) if type(x) is np.ndarray else ops.cast(x, other.dtype)


@operator("Clip", on_sizes=True)
def clip(x: Value, low: Value = None, high: Value = None) -> Value:
    x = x if low is None else ops.maximum(x, ops.reshape(low, ()))
    return x if high is None else ops.minimum(x, ops.reshape(high, ()))


@operator("IsInf")
def is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    # Nothing equals NaN.
    low = ops.equal(x, -math.inf if detect_negative else math.nan)
    return ops.bitwise_or(low, ops.equal(x, math.inf if detect_positive else math.nan))


def _far_or_near(size: Value, near: Callable[[Value], Value]) -> Value:
    """Both inverse hyperbolic functions tend to log(2x), where their squares would overflow."""
    is_far = ops.greater(size, 1e9)
    far = ops.log(ops.where(is_far, size, 1)) + math.log(2)
    return ops.where(is_far, far, near(ops.where(is_far, 2, size)))


@operator("Asinh")
def arcsinh(x: Value) -> Value:
    is_negative = ops.less(x, 0)
    size = widened(ops.where(is_negative, -x, x))
    y = _far_or_near(size, lambda t: ops.log1p(t + t * t / (1 + ops.sqrt(1 + t * t))))
    return ops.cast(ops.where(is_negative, -y, y), x.dtype)


@operator("Acosh")
def arccosh(x: Value) -> Value:
    y = _far_or_near(widened(x), lambda t: ops.log1p(t - 1 + ops.sqrt(t - 1) * ops.sqrt(t + 1)))
    return ops.cast(y, x.dtype)


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    y = x if x.dtype.kind == "f" else _wide(x)
    y = ops.where(ops.greater(abs(y), lambd), y - ops.sign(y) * bias, 0)
    return ops.cast(y, x.dtype)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return F.clip(x * alpha + beta, 0.0, 1.0)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Gelu", approximate=("none", "tanh"))
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return F.gelu(x, approximate == "tanh")
