"""The gamma distribution, and those made from it. They need SciPy."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from staticgraph import functions as F
from staticgraph.core.distribution import register_kl
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.distributions.family import Family, safe_log, weighted, within
from staticgraph.functions.math.special import Special
from staticgraph.functions.noise import open_uniform
from staticgraph.ir import operation, ops

__all__ = ["Beta", "Chisquare", "Dirichlet", "Gamma"]


@operation
class _GammaQuantile(Special):
    name = "gammaincinv"
    differentiable = False


def _log_gamma_samples(k: Variable, n: int) -> Variable:
    """Return the logarithms of `n` standard gamma samples, which have no gradient.

    A sample for `k` is one for `k + 1` times `u ** (1 / k)`. For small `k` that underflows, and
    its logarithm does not.
    """
    wide, shape = ops.stop_gradient(F.cast(k, np.float64)), (n, *k.shape)
    raised = _GammaQuantile()(wide + 1, open_uniform(shape, wide))
    return F.cast(F.log(raised) + F.log(open_uniform(shape, wide)) / wide, k.dtype)


class Gamma(Family):
    """The gamma distribution of shape `k` and scale `theta`. Samples give `k` no gradient."""

    parameter_names: ClassVar[tuple[str, ...]] = ("k", "theta")
    support = "positive"

    def __init__(self, k: VariableLike, theta: VariableLike) -> None:
        self.k, self.theta = self._parameters(k, theta)

    @property
    def _shape(self) -> Variable:
        return self.k

    @property
    def mean(self) -> Variable:
        return self._shape * self.theta

    @property
    def variance(self) -> Variable:
        return self.mean * self.theta

    @property
    def entropy(self) -> Variable:
        k = self._shape
        return k + F.log(self.theta) + F.lgamma(k) + (1 - k) * F.digamma(k)

    def log_prob(self, x: VariableLike) -> Variable:
        k, x = self._shape, self._value(x)
        normalizer = F.lgamma(k) + k * F.log(self.theta)
        density = weighted(k - 1, safe_log(x)) - x / self.theta - normalizer
        return within(ops.greater_equal(x, 0), density)

    def sample_n(self, n: int) -> Variable:
        return self.theta * F.exp(_log_gamma_samples(self._shape, n))


@register_kl(Gamma, Gamma)
def _gamma_divergence(p: Gamma, q: Gamma) -> Variable:
    ratio, ours, theirs = p.theta / q.theta, p._shape, q._shape
    shapes = (ours - theirs) * F.digamma(ours) - F.lgamma(ours) + F.lgamma(theirs)
    return shapes - theirs * F.log(ratio) + ours * (ratio - 1)


class Chisquare(Gamma):
    """The sum of the squares of `k` standard normal numbers."""

    parameter_names = ("k",)

    def __init__(self, k: VariableLike) -> None:
        super().__init__(k, ops.full((), 2, k))

    @property
    def _shape(self) -> Variable:
        return self.k * 0.5


class Dirichlet(Family):
    """A distribution over probability vectors, with concentrations `alpha` on the last axis."""

    parameter_names = ("alpha",)
    event_axes = 1
    support = "[0, 1]"

    def __init__(self, alpha: VariableLike) -> None:
        (self.alpha,) = self._parameters(alpha)

    @property
    def alpha0(self) -> Variable:
        return F.sum(self.alpha, -1)

    @property
    def _log_normalizer(self) -> Variable:
        return F.sum(F.lgamma(self.alpha), -1) - F.lgamma(self.alpha0)

    @property
    def _mean_log(self) -> Variable:
        return F.digamma(self.alpha) - F.digamma(self.alpha0)[..., None]

    @property
    def mean(self) -> Variable:
        return self.alpha / self.alpha0[..., None]

    @property
    def variance(self) -> Variable:
        mean = self.mean
        return mean * (1 - mean) / (self.alpha0[..., None] + 1)

    @property
    def entropy(self) -> Variable:
        return self._log_normalizer - F.sum((self.alpha - 1) * self._mean_log, -1)

    def log_prob(self, x: VariableLike) -> Variable:
        x = self._value(x)
        terms = within(ops.greater_equal(x, 0), weighted(self.alpha - 1, safe_log(x)))
        return F.sum(terms, -1) - self._log_normalizer

    def sample_n(self, n: int) -> Variable:
        return F.softmax(_log_gamma_samples(self.alpha, n), -1)


@register_kl(Dirichlet, Dirichlet)
def _dirichlet_divergence(p: Dirichlet, q: Dirichlet) -> Variable:
    return q._log_normalizer - p._log_normalizer + F.sum((p.alpha - q.alpha) * p._mean_log, -1)


class Beta(Family):
    """The distribution on [0, 1] whose density is in proportion to `x**(a-1) * (1-x)**(b-1)`."""

    parameter_names = ("a", "b")
    support = "[0, 1]"

    def __init__(self, a: VariableLike, b: VariableLike) -> None:
        self.a, self.b = self._parameters(a, b)
        self._pair = Dirichlet(F.stack([self.a, self.b], -1))

    @property
    def mean(self) -> Variable:
        return self._pair.mean[..., 0]

    @property
    def variance(self) -> Variable:
        return self._pair.variance[..., 0]

    @property
    def entropy(self) -> Variable:
        return self._pair.entropy

    def log_prob(self, x: VariableLike) -> Variable:
        x = self._value(x)
        outside = ops.bitwise_or(ops.less(x, 0), ops.greater(x, 1))
        x = ops.where(outside, 0.5, x)
        return within(ops.invert(outside), self._pair.log_prob(F.stack([x, 1 - x], -1)))

    def sample_n(self, n: int) -> Variable:
        return self._pair.sample_n(n)[..., 0]


@register_kl(Beta, Beta)
def _beta_divergence(p: Beta, q: Beta) -> Variable:
    return _dirichlet_divergence(p._pair, q._pair)
