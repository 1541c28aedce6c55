"""Activation functions."""

from __future__ import annotations

import math
from typing import Any, Never

import numpy as np

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import (
    as_float,
    require,
    widened,
    without_negative_zero,
)
from staticgraph.ir import Array, Composite, Saves, Spec, Value, operation, ops
from staticgraph.ir.elementwise import common_dtype
from staticgraph.support import unpatched
from staticgraph.support.spellings import refuse_keywords

__all__ = [
    "clipped_relu", "crelu", "elu", "gelu", "hard_sigmoid", "leaky_relu", "log_softmax", "maxout",
    "prelu", "relu", "relu6", "selu", "sigmoid", "silu", "softmax", "softplus", "swish", "tanh",
]  # fmt: skip


class Activation(Composite):
    """Floats in, the same type out. Gradients read the output, which the next layer keeps too."""

    saves = Saves.OUTPUT

    def infer(self, x: Any) -> Spec:
        return Spec(x.shape, common_dtype(self.name, (x,), "f"))


def _is_positive(x: Value) -> Value:
    # Multiplying by this is several times faster in NumPy than `where`.
    return ops.cast(ops.greater(x, 0), x.dtype)


@operation
class Relu(Activation):
    def expand(self, x: Any) -> Value:
        return ops.maximum(x, 0)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy * _is_positive(y)


def relu(x: VariableLike) -> Variable:
    """Return `max(x, 0)`. The slope at 0 is 0.

    Args:
        x: Floats of any shape.

    Shape of the result:
        The shape of `x`.

    >>> relu(np.array([-1.0, 2.0])).array
    array([0., 2.])
    """
    return Relu()(as_variable(x))


@operation
class LeakyRelu(Activation):
    """For slopes in (0, 1], where the result is the larger branch and keeps the sign of x."""

    slope: float

    def expand(self, x: Any) -> Value:
        return ops.maximum(x, x * self.slope)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy * ops.maximum(_is_positive(y), self.slope)


def leaky_relu(x: VariableLike, slope: float = 0.2) -> Variable:
    """Return `x` where it is positive, and `slope * x` elsewhere.

    Args:
        x: Floats of any shape.
        slope: The slope below 0.

    Shape of the result:
        The shape of `x`.

    >>> F.leaky_relu(np.float32([-1, 0, 2])).array.round(2)
    array([-0.2,  0. ,  2. ], dtype=float32)
    """
    if 0 < slope <= 1:
        return LeakyRelu(float(slope))(as_variable(x))
    x = as_float("leaky_relu", x)
    return ops.where(ops.greater(x, 0), x, x * slope)


@operation
class Sigmoid(Activation):
    def expand(self, x: Any) -> Value:
        # An infinite exponential gives exactly 0, but float16's would be infinite from -11.
        return ops.cast(1 / (1 + ops.exp(-widened(x))), x.dtype)

    def reference(self, x: Any) -> Array:
        if x.dtype.char == "e":
            return self.reference(x.astype(np.float32)).astype(x.dtype)
        with np.errstate(over="ignore"):
            y = unpatched.exp(-x)
        y += 1
        return 1 / y

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy * y * (1 - y)


def sigmoid(x: VariableLike) -> Variable:
    """Return `1 / (1 + exp(-x))`.

    Args:
        x: Floats of any shape.

    Shape of the result:
        The shape of `x`.

    >>> F.sigmoid(np.float32([-1, 0, 2])).array.round(2)
    array([0.27, 0.5 , 0.88], dtype=float32)
    """
    return Sigmoid()(as_variable(x))


def tanh(x: VariableLike) -> Variable:
    """Return the hyperbolic tangent.

    Args:
        x: Floats of any shape.

    Shape of the result:
        The shape of `x`.

    >>> F.tanh(np.float32([-1, 0, 2])).array.round(2)
    array([-0.76,  0.  ,  0.96], dtype=float32)
    """
    return ops.tanh(as_variable(x))


def softmax_terms(x: Value, axis: int) -> tuple[Value, Value, Value]:
    """Return `x` less its maximum, the exponential of that, and the exponential's sum."""
    # The shift cancels out of every result, so it needs no gradient.
    shifted = x - ops.stop_gradient(ops.max(x, axis, keepdims=True))
    exponential = ops.exp(shifted)
    return shifted, exponential, ops.sum(exponential, axis, keepdims=True)


@operation
class Softmax(Activation):
    axis: int

    def expand(self, x: Any) -> Value:
        _, exponential, total = softmax_terms(x, self.axis)
        return exponential * (1 / total)

    def reference(self, x: Any) -> Array:
        y = x - x.max(self.axis, keepdims=True)
        unpatched.exp(y, out=y)
        y *= 1 / ops.sum(y, self.axis, keepdims=True)
        return y

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return y * (gy - ops.sum(y * gy, self.axis, keepdims=True))


def softmax(x: VariableLike, axis: int = 1, **unknown: Never) -> Variable:
    """Return probabilities along `axis`. Large inputs do not overflow.

    Args:
        x: Floats of any shape.
        axis: That of the classes.

    Shape of the result:
        The shape of `x`.

    >>> F.softmax(np.float32([[1, 2], [3, 5]])).array.round(2)
    array([[0.27, 0.73],
           [0.12, 0.88]], dtype=float32)
    """
    if unknown:
        refuse_keywords("softmax", unknown)
    x = as_variable(x)
    return ops.cast(Softmax(ops.normalize_axis(axis, x))(widened(x)), x.dtype)


@operation
class LogSoftmax(Activation):
    axis: int

    def expand(self, x: Any) -> Value:
        shifted, _, total = softmax_terms(x, self.axis)
        return shifted - ops.log(total)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy - ops.exp(y) * ops.sum(gy, self.axis, keepdims=True)


def log_softmax(x: VariableLike, axis: int = 1, **unknown: Never) -> Variable:
    """Return log-probabilities along `axis`. Large inputs do not overflow.

    Args:
        x: Floats of any shape.
        axis: That of the classes.

    Shape of the result:
        The shape of `x`.

    >>> log_softmax(np.array([[1000.0, 1000.0]])).array.round(3)
    array([[-0.693, -0.693]])
    """
    if unknown:
        refuse_keywords("log_softmax", unknown)
    x = as_variable(x)
    return ops.cast(LogSoftmax(ops.normalize_axis(axis, x))(widened(x)), x.dtype)


@operation
class Softplus(Activation):
    saves = Saves.INPUTS

    def expand(self, x: Any) -> Value:
        return ops.maximum(x, 0) + ops.log1p(ops.exp(-abs(x)))

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy * Sigmoid()(x)


def softplus(x: VariableLike, beta: float = 1.0) -> Variable:
    """Return `log(1 + exp(beta * x)) / beta`, a smooth `relu`."""
    x = as_variable(x)
    return Softplus()(x) if beta == 1 else Softplus()(x * beta) * (1 / beta)


@operation
class Elu(Activation):
    alpha: float

    def expand(self, x: Any) -> Value:
        return ops.where(ops.greater(x, 0), x, ops.expm1(ops.minimum(x, 0)) * self.alpha)


def elu(x: VariableLike, alpha: float = 1.0) -> Variable:
    """Return `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return Elu(float(alpha))(as_variable(x))


def selu(
    x: VariableLike, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805
) -> Variable:
    """Return `scale * elu(x, alpha)`. The defaults keep activations standardised."""
    return elu(x, alpha) * scale


@operation
class ClippedRelu(Activation):
    ceiling: float

    def expand(self, x: Any) -> Value:
        return ops.minimum(ops.maximum(x, 0), self.ceiling)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        inside = ops.bitwise_and(ops.greater(y, 0), ops.less(y, self.ceiling))
        return gy * ops.cast(inside, y.dtype)


def clipped_relu(x: VariableLike, z: float = 20.0) -> Variable:
    """Return `min(max(x, 0), z)`. The slope at both corners is 0."""
    if not z > 0:
        raise ValueError(f"clipped_relu's ceiling z must be positive, not {z}")
    return ClippedRelu(float(z))(as_variable(x))


def relu6(x: VariableLike) -> Variable:
    """Return `min(max(x, 0), 6)`."""
    return clipped_relu(x, 6.0)


def hard_sigmoid(x: VariableLike) -> Variable:
    """Return `0.2 * x + 0.5`, clipped to [0, 1]."""
    return clipped_relu(as_float("hard_sigmoid", x) * 0.2 + 0.5, 1.0)


def crelu(x: VariableLike, axis: int = 1) -> Variable:
    """Return `relu(x)` and `relu(-x)`, concatenated along `axis`."""
    x = as_variable(x)
    return ops.concat([relu(x), relu(-x)], axis)


def _per_channel(function: str, x: Variable, weight: VariableLike) -> Variable:
    """Return a weight that is shaped like the axes after the batch axis, ready to broadcast."""
    weight = as_variable(weight)
    require(
        x.ndim > weight.ndim and x.shape[1 : 1 + weight.ndim] == weight.shape,
        f"{function}'s parameter must match the axes of x that follow the batch axis.",
        "give it the shape () for one shared value, or (channels,) for one a channel.",
        x=x,
        parameter=weight,
    )
    return ops.reshape(weight, weight.shape + (1,) * (x.ndim - 1 - weight.ndim))


def prelu(x: VariableLike, W: VariableLike) -> Variable:
    """Return `x` where it is not negative, and `W * x` elsewhere. `W` starts at axis 1."""
    x = as_float("prelu", x)
    return ops.where(ops.less(x, 0), x * _per_channel("prelu", x, W), x)


def swish(x: VariableLike, beta: VariableLike) -> Variable:
    """Return `x * sigmoid(beta * x)`. `beta` starts at axis 1."""
    x = as_variable(x)
    return x * sigmoid(x * _per_channel("swish", x, beta))


def silu(x: VariableLike) -> Variable:
    """Return `x * sigmoid(x)`.

    Args:
        x: Floats of any shape.

    Shape of the result:
        The shape of `x`.

    >>> F.silu(np.float32([-1, 0, 2])).array.round(2)
    array([-0.27,  0.  ,  1.76], dtype=float32)
    """
    x = as_variable(x)
    return x * sigmoid(x)


def gelu(x: VariableLike, approximate: bool = False) -> Variable:
    """Return `x` times the standard normal distribution function at `x`.

    With `approximate`, that function is replaced by the tanh form that GPT-2 uses.

    Args:
        x: Floats of any shape.
        approximate: Whether to use the tanh form.

    Shape of the result:
        The shape of `x`.

    >>> F.gelu(np.float32([-1, 0, 2])).array.round(2)
    array([-0.16,  0.  ,  1.95], dtype=float32)
    """
    x = as_float("gelu", x)
    if approximate:
        z, scale = widened(x), math.sqrt(2 / math.pi)
        y = z * 0.5 * (ops.tanh(z * (z * z * (0.044715 * scale) + scale)) + 1)
        return ops.cast(y, x.dtype)
    return x * 0.5 * (ops.erf(x * math.sqrt(0.5)) + 1)


def maxout(x: VariableLike, pool_size: int, axis: int = 1) -> Variable:
    """Return the maximum of each `pool_size` neighbours along `axis`."""
    x = as_variable(x)
    axis = ops.normalize_axis(axis, x)
    summary, fix = f"pool_size {pool_size} does not divide axis {axis}.", "give a size that does."
    require(pool_size > 0 and x.shape[axis] % pool_size == 0, summary, fix, x=x)
    pools = (*x.shape[:axis], x.shape[axis] // pool_size, pool_size, *x.shape[axis + 1 :])
    return without_negative_zero(ops.max(ops.reshape(x, pools), axis + 1))
