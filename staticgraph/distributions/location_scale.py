"""Distributions that shift and stretch a standard one. Samples have gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import ClassVar

from staticgraph import functions as F
from staticgraph.core import random
from staticgraph.core.debugging import warn
from staticgraph.core.distribution import register_kl
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.distributions.family import EULER, Family, require_one, within
from staticgraph.ir import ops

__all__ = ["Cauchy", "Gumbel", "Laplace", "Normal", "Uniform"]


class LocationScale(Family):
    """`loc + scale * z`. A subclass describes the standard variable `z`."""

    parameter_names: ClassVar[tuple[str, ...]] = ("loc", "scale")
    support = "real"
    _z_mean = 0.0
    _z_variance: float
    _z_entropy: float
    _z_log_prob: Callable[..., Variable]
    _z_cdf: Callable[..., Variable]
    _z_icdf: Callable[..., Variable]

    def __init__(self, loc: VariableLike, scale: VariableLike) -> None:
        self.loc, self.scale = self._parameters(loc, scale)

    def _z_sample(self, n: int) -> Variable:
        return self._value(self._z_icdf(self._uniform(n)))

    def _standardized(self, x: VariableLike) -> Variable:
        return (self._value(x) - self.loc) / self.scale

    @property
    def log_scale(self) -> Variable:
        return F.log(self.scale)

    @property
    def mean(self) -> Variable:
        return self.loc + self.scale * self._z_mean if self._z_mean else self.loc

    @property
    def mode(self) -> Variable:
        return self.loc

    @property
    def variance(self) -> Variable:
        return F.square(self.scale) * self._z_variance

    @property
    def stddev(self) -> Variable:
        return self.scale * math.sqrt(self._z_variance)

    @property
    def entropy(self) -> Variable:
        return self.log_scale + self._z_entropy

    def log_prob(self, x: VariableLike) -> Variable:
        return self._z_log_prob(self._standardized(x)) - self.log_scale

    def cdf(self, x: VariableLike) -> Variable:
        return self._z_cdf(self._standardized(x))

    def icdf(self, x: VariableLike) -> Variable:
        return self.loc + self.scale * self._z_icdf(self._value(x))

    def sample_n(self, n: int) -> Variable:
        return self.loc + self.scale * self._z_sample(n)


class Normal(LocationScale):
    """The normal distribution, with the standard deviation given as `scale` or its logarithm."""

    _z_variance = 1.0
    _z_entropy = math.log(2 * math.pi * math.e) / 2

    def __init__(
        self,
        loc: VariableLike,
        scale: VariableLike | None = None,
        *,
        log_scale: VariableLike | None = None,
    ) -> None:
        require_one(scale=scale, log_scale=log_scale)
        super().__init__(loc, F.exp(log_scale) if scale is None else scale)
        self._log_scale = None if log_scale is None else F.broadcast_to(log_scale, self.loc.shape)

    @property
    def log_scale(self) -> Variable:
        return F.log(self.scale) if self._log_scale is None else self._log_scale

    def _z_log_prob(self, z: Variable) -> Variable:
        return z * -0.5 * z - math.log(2 * math.pi) / 2

    def _z_cdf(self, z: Variable) -> Variable:
        return F.ndtr(z)

    def _z_icdf(self, p: Variable) -> Variable:
        return F.ndtri(p)

    def _z_sample(self, n: int) -> Variable:
        return self._value(random.normal((n, *self.loc.shape), self.loc.dtype, self.loc))

    def log_cdf(self, x: VariableLike) -> Variable:
        return F.log_ndtr(self._standardized(x))

    def survival_function(self, x: VariableLike) -> Variable:
        return F.ndtr(-self._standardized(x))

    def log_survival_function(self, x: VariableLike) -> Variable:
        return F.log_ndtr(-self._standardized(x))


@register_kl(Normal, Normal)
def normal_divergence(p: Normal, q: Normal) -> Variable:
    spread = F.square(p.scale / q.scale) + F.square((p.loc - q.loc) / q.scale)
    return q.log_scale - p.log_scale + (spread - 1) * 0.5


class Cauchy(LocationScale):
    """The Cauchy distribution. Its mean and variance do not exist, and are NaN."""

    _z_mean = _z_variance = math.nan
    _z_entropy = math.log(4 * math.pi)

    @property
    def mean(self) -> Variable:
        warn("a Cauchy distribution has no mean", RuntimeWarning)
        return super().mean

    @property
    def variance(self) -> Variable:
        warn("a Cauchy distribution has no variance", RuntimeWarning)
        return super().variance

    def _z_log_prob(self, z: Variable) -> Variable:
        # In the tails z * z would overflow, so it is taken out of the logarithm.
        is_far = ops.greater(abs(z), 1)
        far = ops.where(is_far, abs(z), 1)
        near = ops.where(is_far, 1 / far, z)
        return F.log(far) * -2 - F.log1p(near * near) - math.log(math.pi)

    def _z_cdf(self, z: Variable) -> Variable:
        return F.arctan(z) / math.pi + 0.5

    def _z_icdf(self, p: Variable) -> Variable:
        return F.tan((p - 0.5) * math.pi)


class Laplace(LocationScale):
    """The distribution whose density falls off as `exp(-|x - loc| / scale)`."""

    _z_variance = 2.0
    _z_entropy = 1 + math.log(2)

    def _z_log_prob(self, z: Variable) -> Variable:
        return -abs(z) - math.log(2)

    def _z_cdf(self, z: Variable) -> Variable:
        left = ops.less(z, 0)
        tail = F.exp(F.where(left, z, -z)) * 0.5
        return F.where(left, tail, 1 - tail)

    def _z_icdf(self, p: Variable) -> Variable:
        left = ops.less(p, 0.5)
        z = F.log(F.where(left, p, 1 - p) * 2)
        return F.where(left, z, -z)


@register_kl(Laplace, Laplace)
def _laplace_divergence(p: Laplace, q: Laplace) -> Variable:
    gap = abs(p.loc - q.loc)
    return q.log_scale - p.log_scale + (gap + p.scale * F.exp(-gap / p.scale)) / q.scale - 1


class Gumbel(LocationScale):
    """The distribution of the largest of many exponentially tailed values."""

    _z_mean = EULER
    _z_variance = math.pi**2 / 6
    _z_entropy = 1 + EULER

    def _z_log_prob(self, z: Variable) -> Variable:
        return -z - F.exp(-z)

    def _z_cdf(self, z: Variable) -> Variable:
        return F.exp(-F.exp(-z))

    def _z_icdf(self, p: Variable) -> Variable:
        return -F.log(-F.log(p))


@register_kl(Gumbel, Gumbel)
def _gumbel_divergence(p: Gumbel, q: Gumbel) -> Variable:
    ratio, shift = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return shift - F.log(ratio) + (ratio - 1) * EULER + F.expm1(F.lgamma(ratio + 1) - shift)


class Uniform(LocationScale):
    """Uniform from `low` to `high`, or from `loc` to `loc + scale`."""

    support = "[low, high]"
    _z_mean = 0.5
    _z_variance = 1 / 12
    _z_entropy = 0.0

    def __init__(
        self,
        *,
        low: VariableLike | None = None,
        high: VariableLike | None = None,
        loc: VariableLike | None = None,
        scale: VariableLike | None = None,
    ) -> None:
        given = [x is not None for x in (low, high, loc, scale)]
        self._by_bounds = given == [True, True, False, False]
        if self._by_bounds:
            self.low, self.high = self._parameters(low, high)
            super().__init__(self.low, self.high - self.low)
        elif given == [False, False, True, True]:
            super().__init__(loc, scale)
            self.low, self.high = self.loc, self.loc + self.scale
        else:
            raise ValueError("give either low and high, or loc and scale")

    @property
    def params(self) -> dict[str, Variable]:
        return {"low": self.low, "high": self.high} if self._by_bounds else super().params

    def log_prob(self, x: VariableLike) -> Variable:
        return within(self._covers(self._value(x), self._value(x)), -self.log_scale)

    def _covers(self, low: Variable, high: Variable) -> Variable:
        """Tell whether an interval lies within the support."""
        return ops.bitwise_and(ops.less_equal(self.low, low), ops.less_equal(high, self.high))

    def _z_cdf(self, z: Variable) -> Variable:
        return F.clip(z, 0, 1)

    def _z_icdf(self, p: Variable) -> Variable:
        return p


@register_kl(Uniform, Uniform)
def _uniform_divergence(p: Uniform, q: Uniform) -> Variable:
    return -within(q._covers(p.low, p.high), p.log_scale - q.log_scale)
