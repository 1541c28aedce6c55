"""Distributions of integers and categories. Their samples have no gradient."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph import functions as F
from staticgraph.core.distribution import register_kl
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.devices.device import CPU
from staticgraph.distributions.family import Family, require_one, safe_log, weighted, within
from staticgraph.functions.arguments import as_labels, checked_labels
from staticgraph.functions.math.special import Special
from staticgraph.functions.noise import gumbel_noise, open_uniform
from staticgraph.ir import Array, operation, ops
from staticgraph.support import extras
from staticgraph.support.arrays import array_module

__all__ = ["Bernoulli", "Categorical", "Geometric", "OneHotCategorical", "Poisson"]


def _relative_entropy(p: Variable, log_p: Variable, log_q: Variable) -> Variable:
    return weighted(p, log_p) - weighted(p, log_q)


class Bernoulli(Family):
    """1 with probability `p`, or `sigmoid(logit)`, and otherwise 0.

    `log_prob` interpolates between the two outcomes, unless `binary_check` rules other values out.
    """

    parameter_names = ("logit",)
    support = "{0, 1}"

    def __init__(
        self,
        p: VariableLike | None = None,
        logit: VariableLike | None = None,
        binary_check: bool = False,
    ) -> None:
        require_one(p=p, logit=logit)
        self.binary_check, self._by_logit = binary_check, p is None
        self._parameters(logit if p is None else p)

    @property
    def p(self) -> Variable:
        return F.sigmoid(self._like) if self._by_logit else self._like

    @property
    def logit(self) -> Variable:
        return self._like if self._by_logit else self._log_one - self._log_zero

    @property
    def _log_one(self) -> Variable:
        return -F.softplus(-self._like) if self._by_logit else safe_log(self._like)

    @property
    def _log_zero(self) -> Variable:
        return -F.softplus(self._like) if self._by_logit else safe_log(1 - self._like)

    mean = p

    @property
    def variance(self) -> Variable:
        p = self.p
        return p * (1 - p)

    @property
    def entropy(self) -> Variable:
        return -self._mean_log_prob(self.p)

    def _mean_log_prob(self, ones: Variable) -> Variable:
        return weighted(ones, self._log_one) + weighted(1 - ones, self._log_zero)

    def log_prob(self, x: VariableLike) -> Variable:
        x = self._value(x)
        log_prob = self._mean_log_prob(x)
        return within(ops.equal(x * (1 - x), 0), log_prob) if self.binary_check else log_prob

    def prob(self, x: VariableLike) -> Variable:
        x, p = self._value(x), self.p
        prob = x * p + (1 - x) * (1 - p)
        return ops.where(ops.equal(x * (1 - x), 0), prob, 0) if self.binary_check else prob

    def sample_n(self, n: int) -> Variable:
        noise = self._uniform(n)
        return F.cast(ops.less(noise, F.cast(self.p, noise.dtype)), np.int64)


@register_kl(Bernoulli, Bernoulli)
def _bernoulli_divergence(p: Bernoulli, q: Bernoulli) -> Variable:
    return -p.entropy - q._mean_log_prob(p.p)


class Categorical(Family):
    """The number of a category, with probabilities `p` or `softmax(logit)` on the last axis."""

    parameter_names = ("p",)
    event_axes = 1
    event_shape = ()

    def __init__(self, p: VariableLike | None = None, *, logit: VariableLike | None = None) -> None:
        require_one(p=p, logit=logit)
        (given,) = self._parameters(logit if p is None else p)
        self.log_p = F.log_softmax(given, -1) if p is None else safe_log(given)
        self.p = F.exp(self.log_p) if p is None else given

    @property
    def entropy(self) -> Variable:
        return -F.sum(weighted(self.p, self.log_p), -1)

    def _chosen(self, categories: Variable) -> Variable:
        return ops.equal(categories[..., None], ops.iota(self.p, -1, categories.dtype))

    def log_prob(self, x: VariableLike) -> Variable:
        x = checked_labels(as_labels("Categorical", x), self.p.shape[-1], None, "category")
        return F.sum(ops.where(self._chosen(x), self.log_p, 0), -1)

    def sample_n(self, n: int) -> Variable:
        return ops.argmax(self.log_p + gumbel_noise((n, *self.p.shape), self.p), -1)


class OneHotCategorical(Family):
    """A vector with a single 1, placed with the probabilities `p` on the last axis."""

    parameter_names = ("p",)
    event_axes = 1

    def __init__(self, p: VariableLike) -> None:
        self._category = Categorical(*self._parameters(p))
        self.p, self.log_p = self._category.p, self._category.log_p

    @property
    def mean(self) -> Variable:
        return self.p

    @property
    def variance(self) -> Variable:
        return self.p * (1 - self.p)

    @property
    def entropy(self) -> Variable:
        return self._category.entropy

    def log_prob(self, x: VariableLike) -> Variable:
        return F.sum(weighted(self._value(x), self.log_p), -1)

    def sample_n(self, n: int) -> Variable:
        return self._value(self._category._chosen(self._category.sample_n(n)))


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _categorical_divergence(p: Any, q: Any) -> Variable:
    return F.sum(_relative_entropy(p.p, p.log_p, q.log_p), -1)


class Geometric(Family):
    """The number of trials up to and including the first success, each with probability `p`."""

    parameter_names = ("p",)
    support = "positive integer"

    def __init__(self, p: VariableLike) -> None:
        (self.p,) = self._parameters(p)

    @property
    def mean(self) -> Variable:
        return 1 / self.p

    @property
    def variance(self) -> Variable:
        return (1 - self.p) / F.square(self.p)

    @property
    def _log_failure(self) -> Variable:
        certain = ops.equal(self.p, 1)
        return within(ops.invert(certain), F.log1p(-ops.where(certain, 0, self.p)))

    def log_prob(self, x: VariableLike) -> Variable:
        return weighted(self._value(x) - 1, self._log_failure) + F.log(self.p)

    def sample_n(self, n: int) -> Variable:
        return F.floor(self._value(F.log(self._uniform(n))) / self._log_failure) + 1


@register_kl(Geometric, Geometric)
def _geometric_divergence(p: Geometric, q: Geometric) -> Variable:
    return _relative_entropy(p.mean - 1, p._log_failure, q._log_failure) + F.log(p.p / q.p)


@operation
class PoissonQuantile(Special):
    differentiable = False

    def reference(self, probability: Any, lam: Any) -> Array:
        xp = array_module(probability, lam)
        probability, lam = CPU.send((probability, lam))
        counts = extras.require("scipy.stats", "special").poisson.ppf(probability, lam)
        return xp.asarray(counts, lam.dtype)


class Poisson(Family):
    """The number of events that happen at the rate `lam` in unit time. It needs SciPy."""

    parameter_names = ("lam",)
    support = "non negative integer"

    def __init__(self, lam: VariableLike) -> None:
        (self.lam,) = self._parameters(lam)

    @property
    def mean(self) -> Variable:
        return self.lam

    variance = mean

    def log_prob(self, x: VariableLike) -> Variable:
        x = self._value(x)
        return weighted(x, safe_log(self.lam)) - self.lam - F.lgamma(x + 1)

    def sample_n(self, n: int) -> Variable:
        lam = F.cast(self.lam, np.float64)
        return self._value(PoissonQuantile()(open_uniform((n, *lam.shape), lam), lam))


@register_kl(Poisson, Poisson)
def _poisson_divergence(p: Poisson, q: Poisson) -> Variable:
    return _relative_entropy(p.lam, safe_log(p.lam), safe_log(q.lam)) - p.lam + q.lam
