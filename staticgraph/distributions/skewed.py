"""Distributions of positive numbers that have a long right tail. Samples have gradients."""

from __future__ import annotations

import math

from staticgraph import functions as F
from staticgraph.core.distribution import register_kl
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.distributions.family import Family, within
from staticgraph.distributions.location_scale import Normal, normal_divergence
from staticgraph.ir import ops

__all__ = ["Exponential", "LogNormal", "Pareto"]


class Exponential(Family):
    """The waiting time for an event that happens at the rate `lam`."""

    parameter_names = ("lam",)
    support = "positive"

    def __init__(self, lam: VariableLike) -> None:
        (self.lam,) = self._parameters(lam)

    @property
    def mean(self) -> Variable:
        return 1 / self.lam

    @property
    def variance(self) -> Variable:
        return F.square(self.mean)

    @property
    def entropy(self) -> Variable:
        return 1 - F.log(self.lam)

    def log_prob(self, x: VariableLike) -> Variable:
        x = self._value(x)
        return within(ops.greater_equal(x, 0), F.log(self.lam) - self.lam * x)

    def cdf(self, x: VariableLike) -> Variable:
        return -F.expm1(-self.lam * F.clip(self._value(x), 0, None))

    def icdf(self, x: VariableLike) -> Variable:
        return -F.log1p(-self._value(x)) / self.lam

    def sample_n(self, n: int) -> Variable:
        return self._value(-F.log(self._uniform(n))) / self.lam


@register_kl(Exponential, Exponential)
def _exponential_divergence(p: Exponential, q: Exponential) -> Variable:
    ratio = q.lam / p.lam
    return ratio - F.log(ratio) - 1


class LogNormal(Family):
    """The distribution whose logarithm is normal, with mean `mu` and deviation `sigma`."""

    parameter_names = ("mu", "sigma")
    support = "positive"

    def __init__(self, mu: VariableLike, sigma: VariableLike) -> None:
        self.mu, self.sigma = self._parameters(mu, sigma)
        self._logarithm = Normal(self.mu, self.sigma)

    @property
    def mean(self) -> Variable:
        return F.exp(self.mu + F.square(self.sigma) * 0.5)

    @property
    def variance(self) -> Variable:
        return F.square(self.mean) * F.expm1(F.square(self.sigma))

    @property
    def entropy(self) -> Variable:
        return self._logarithm.entropy + self.mu

    def log_prob(self, x: VariableLike) -> Variable:
        x = self._value(x)
        outside = ops.less_equal(x, 0)
        log_x = F.log(ops.where(outside, 1, x))
        return within(ops.invert(outside), self._logarithm.log_prob(log_x) - log_x)

    def sample_n(self, n: int) -> Variable:
        return F.exp(self._logarithm.sample_n(n))


@register_kl(LogNormal, LogNormal)
def _log_normal_divergence(p: LogNormal, q: LogNormal) -> Variable:
    return normal_divergence(p._logarithm, q._logarithm)


class Pareto(Family):
    """A power law from `scale` up. The mean is infinite for `alpha` to 1, the variance to 2."""

    parameter_names = ("scale", "alpha")
    support = "[scale, inf]"

    def __init__(self, scale: VariableLike, alpha: VariableLike) -> None:
        self.scale, self.alpha = self._parameters(scale, alpha)

    def _alpha_above(self, order: int) -> tuple[Variable, Variable]:
        """Return where a moment is finite, and an `alpha` that is harmless elsewhere."""
        finite = ops.greater(self.alpha, order)
        return finite, ops.where(finite, self.alpha, order + 1)

    @property
    def mean(self) -> Variable:
        finite, alpha = self._alpha_above(1)
        return ops.where(finite, self.scale * alpha / (alpha - 1), math.inf)

    @property
    def variance(self) -> Variable:
        finite, alpha = self._alpha_above(2)
        return ops.where(finite, F.square(self.scale / (alpha - 1)) * alpha / (alpha - 2), math.inf)

    @property
    def entropy(self) -> Variable:
        return F.log(self.scale / self.alpha) + 1 / self.alpha + 1

    def log_prob(self, x: VariableLike) -> Variable:
        ratio = self._value(x) / self.scale
        decay = (self.alpha + 1) * F.log(F.clip(ratio, 1, None))
        return within(ops.greater_equal(ratio, 1), F.log(self.alpha / self.scale) - decay)

    def sample_n(self, n: int) -> Variable:
        return self.scale * F.exp(self._value(-F.log(self._uniform(n))) / self.alpha)


@register_kl(Pareto, Pareto)
def _pareto_divergence(p: Pareto, q: Pareto) -> Variable:
    ratio = q.alpha / p.alpha
    divergence = q.alpha * F.log(p.scale / q.scale) + ratio - F.log(ratio) - 1
    return ops.where(ops.less(p.scale, q.scale), math.inf, divergence)
