"""Special functions. Those that no primitive expresses run SciPy's routine as a step."""

from __future__ import annotations

import importlib
import math
from typing import Any

import numpy as np

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import as_float, as_labels, as_operands
from staticgraph.ir import Array, Kind, Op, Saves, Spec, Value, elementwise, operation, ops
from staticgraph.ir.elementwise import broadcast_shape, common_dtype
from staticgraph.support import extras
from staticgraph.support.arrays import array_module

__all__ = [
    "arccos", "arcsin", "arctan", "arctan2", "arctanh", "digamma", "erf", "erfc", "erfcinv",
    "erfcx", "erfinv", "lgamma", "log_ndtr", "ndtr", "ndtri", "polygamma", "zeta",
]  # fmt: skip

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Special(Op):
    """The elementwise routine of NumPy or `scipy.special` that has the operation's name."""

    kind = Kind.OPAQUE
    may_fail = False
    saves = Saves.BOTH

    def infer(self, *operands: Any) -> Spec:
        return Spec(broadcast_shape(self.name, operands), common_dtype(self.name, operands, "f"))

    def reference(self, *arrays: Any) -> Array:
        xp = array_module(*arrays)
        module = xp if hasattr(np, self.name) else self.library(xp)
        return xp.asarray(getattr(module, self.name)(*arrays), arrays[-1].dtype)

    @staticmethod
    def library(xp: Any) -> Any:
        if xp is np:
            return extras.require("scipy.special", "special")
        return importlib.import_module("cupyx.scipy.special")

    def slope(self, x: Value, y: Value) -> Value:
        """Return the derivative at `x`, where the value is `y`."""
        raise NotImplementedError(f"{self.name} has no gradient")

    def vjp(self, wrt: int, gy: Any, y: Any, *operands: Any) -> Value:
        return gy * self.slope(operands[0], y)


@operation
class Erfc(Special):
    def slope(self, x: Value, y: Value) -> Value:
        return ops.exp(-x * x) * -_ERF_SLOPE


@operation
class Erfcx(Special):
    def slope(self, x: Value, y: Value) -> Value:
        return x * y * 2 - _ERF_SLOPE


@operation
class Erfinv(Special):
    def slope(self, x: Value, y: Value) -> Value:
        return ops.exp(y * y) / _ERF_SLOPE


@operation
class Erfcinv(Special):
    def slope(self, x: Value, y: Value) -> Value:
        return -Erfinv().slope(x, y)


@operation
class Ndtri(Special):
    def slope(self, x: Value, y: Value) -> Value:
        return ops.exp(y * y * 0.5 + _LOG_ROOT_TWO_PI)


@operation
class LogNdtr(Special):
    def slope(self, x: Value, y: Value) -> Value:
        # Density over probability, in a form that neither underflows nor cancels in the left tail.
        return math.sqrt(2 / math.pi) / Erfcx()(x * -math.sqrt(0.5))


@operation
class Gammaln(Special):
    def slope(self, x: Value, y: Value) -> Value:
        return Digamma()(x)


@operation
class Digamma(Special):
    def slope(self, x: Value, y: Value) -> Value:
        return Polygamma()(ops.full((), 1, x, np.int32), x)


@operation
class Polygamma(Special):
    def infer(self, n: Any, x: Any) -> Spec:
        return Spec(broadcast_shape(self.name, (n, x)), x.dtype)

    def vjp(self, wrt: int, gy: Any, y: Any, n: Any, x: Any) -> Value:
        return gy * self(n + 1, x)


@operation
class Zeta(Special):
    def vjp(self, wrt: int, gy: Any, y: Any, x: Any, q: Any) -> Value:
        if wrt == 0:
            raise NotImplementedError("zeta has no gradient for x; give x as a plain array")
        return -gy * x * self(x + 1, q)


def arcsin(x: VariableLike) -> Variable:
    """Return the inverse sine."""
    return elementwise.arcsin(as_variable(x))


def arccos(x: VariableLike) -> Variable:
    """Return the inverse cosine."""
    return elementwise.arccos(as_variable(x))


def arctan(x: VariableLike) -> Variable:
    """Return the inverse tangent."""
    return elementwise.arctan(as_variable(x))


def arctan2(x1: VariableLike, x2: VariableLike) -> Variable:
    """Return the angle of the point whose height is `x1` and whose horizontal position is `x2`."""
    return elementwise.arctan2(*as_operands(x1, x2))


def arctanh(x: VariableLike) -> Variable:
    """Return the inverse hyperbolic tangent."""
    x = as_variable(x)
    return (ops.log1p(x) - ops.log1p(-x)) * 0.5


def erf(x: VariableLike) -> Variable:
    """Return the error function."""
    return ops.erf(as_variable(x))


def erfc(x: VariableLike) -> Variable:
    """Return `1 - erf(x)`, accurately for large `x`."""
    return Erfc()(as_variable(x))


def erfcx(x: VariableLike) -> Variable:
    """Return `exp(x**2) * erfc(x)`, without overflow for large `x`."""
    return Erfcx()(as_variable(x))


def erfinv(x: VariableLike) -> Variable:
    """Return the inverse of `erf`."""
    return Erfinv()(as_variable(x))


def erfcinv(x: VariableLike) -> Variable:
    """Return the inverse of `erfc`."""
    return Erfcinv()(as_variable(x))


def ndtr(x: VariableLike) -> Variable:
    """Return the standard normal distribution function."""
    return erfc(as_float("ndtr", x) * -math.sqrt(0.5)) * 0.5


def ndtri(x: VariableLike) -> Variable:
    """Return the inverse of `ndtr`."""
    return Ndtri()(as_variable(x))


def log_ndtr(x: VariableLike) -> Variable:
    """Return `log(ndtr(x))`, accurately far into the left tail."""
    return LogNdtr()(as_variable(x))


def lgamma(x: VariableLike) -> Variable:
    """Return the logarithm of the gamma function's magnitude."""
    return Gammaln()(as_variable(x))


def digamma(x: VariableLike) -> Variable:
    """Return the derivative of `lgamma`."""
    return Digamma()(as_variable(x))


def polygamma(n: VariableLike, x: VariableLike) -> Variable:
    """Return the `n`-th derivative of `digamma`, for an array of integers `n`."""
    return Polygamma()(as_labels("polygamma", n), as_float("polygamma", x))


def zeta(x: VariableLike | float, q: VariableLike) -> Variable:
    """Return the Hurwitz zeta function. Only `q` has a gradient."""
    q = as_variable(q)
    return Zeta()(ops.full((), x, q) if np.isscalar(x) else as_variable(x), q)
