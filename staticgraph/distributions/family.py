"""What the built-in distributions share."""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np

from staticgraph.core.distribution import Distribution
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import as_float, require
from staticgraph.functions.noise import open_uniform
from staticgraph.ir import Shape, ops
from staticgraph.ir.elementwise import broadcast_shape, common_dtype

EULER = 0.5772156649015329


class Family(Distribution):
    """A distribution whose parameters are the attributes that `parameter_names` lists."""

    parameter_names: ClassVar[tuple[str, ...]]
    event_axes: ClassVar[int] = 0
    _like: Variable  # A parameter of the shape `batch_shape + event_shape`.

    def _parameters(self, *given: VariableLike) -> tuple[Variable, ...]:
        """Check the arguments of the constructor, and broadcast them together."""
        name = type(self).__name__
        variables = [as_float(name, x) for x in given]
        common_dtype(name, variables)
        shape = broadcast_shape(name, variables)
        together = tuple([ops.broadcast_to(x, shape) for x in variables])
        self._like = together[0]
        summary, fix = f"{name} takes vectors.", "put the components along a last axis."
        require(self._like.ndim >= self.event_axes, summary, fix, parameter=self._like)
        return together

    def _value(self, x: VariableLike) -> Variable:
        if isinstance(x, np.generic):
            return ops.full((), 1, self._like) * x
        return ops.cast(as_variable(x), self._like.dtype)

    def _uniform(self, n: int) -> Variable:
        """Return noise for `n` samples, in float32 at least."""
        return open_uniform((n, *self._like.shape), self._like)

    @property
    def params(self) -> dict[str, Variable]:
        return {name: getattr(self, name) for name in self.parameter_names}

    @property
    def batch_shape(self) -> Shape:
        return self._like.shape[: self._like.ndim - self.event_axes]

    @property
    def event_shape(self) -> Shape:
        return self._like.shape[self._like.ndim - self.event_axes :]


def require_one(**alternatives: VariableLike | None) -> None:
    if sum(value is not None for value in alternatives.values()) != 1:
        raise ValueError(f"give exactly one of {' and '.join(alternatives)}")


def safe_log(x: Variable) -> Variable:
    """A logarithm that is -inf at 0 and below, with no warning and no NaN in the gradient."""
    outside = ops.less_equal(x, 0)
    return ops.where(outside, -math.inf, ops.log(ops.where(outside, 1, x)))


def weighted(weight: Variable, logarithm: Variable) -> Variable:
    """Return the product, taking `0 * log(0)` as 0."""
    undefined = ops.bitwise_and(ops.equal(weight, 0), ops.equal(logarithm, -math.inf))
    return weight * ops.where(undefined, 0, logarithm)


def within(inside: Variable, log_prob: Variable) -> Variable:
    return ops.where(inside, log_prob, -math.inf)
