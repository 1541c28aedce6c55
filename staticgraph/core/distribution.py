"""The interface of probability distributions, and divergences between them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np

from staticgraph.core.variable import Variable, VariableLike
from staticgraph.ir import Shape, ops
from staticgraph.support import patches


class Distribution:
    """A batch of distributions of one family, differentiable in their parameters.

    A sample has the shape `sample_shape + batch_shape + event_shape`. A subclass defines what it
    can; the methods here follow from those, or raise `NotImplementedError`.
    """

    def _lacks(self, name: str) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} has no {name}")

    @property
    def params(self) -> dict[str, Variable]:
        self._lacks("params")

    @property
    def batch_shape(self) -> Shape:
        self._lacks("batch_shape")

    @property
    def event_shape(self) -> Shape:
        self._lacks("event_shape")

    @property
    def support(self) -> str:
        self._lacks("support")

    @property
    def xp(self) -> Any:
        return next(iter(self.params.values())).xp

    @property
    def mean(self) -> Variable:
        self._lacks("mean")

    @property
    def mode(self) -> Variable:
        self._lacks("mode")

    @property
    def variance(self) -> Variable:
        self._lacks("variance")

    @property
    def stddev(self) -> Variable:
        return ops.sqrt(self.variance)

    @property
    def covariance(self) -> Variable:
        self._lacks("covariance")

    @property
    def entropy(self) -> Variable:
        self._lacks("entropy")

    def log_prob(self, x: VariableLike) -> Variable:
        """Return the logarithm of the density, or of the probability, at `x`."""
        self._lacks("log_prob")

    def prob(self, x: VariableLike) -> Variable:
        return ops.exp(self.log_prob(x))

    def perplexity(self, x: VariableLike) -> Variable:
        """Return `1 / prob(x)`."""
        return ops.exp(-self.log_prob(x))

    def cdf(self, x: VariableLike) -> Variable:
        """Return the probability of a value up to `x`."""
        self._lacks("cdf")

    def icdf(self, x: VariableLike) -> Variable:
        """Return the inverse of `cdf`."""
        self._lacks("icdf")

    def log_cdf(self, x: VariableLike) -> Variable:
        return ops.log(self.cdf(x))

    def survival_function(self, x: VariableLike) -> Variable:
        """Return the probability of a value above `x`."""
        return 1 - self.cdf(x)

    def log_survival_function(self, x: VariableLike) -> Variable:
        return ops.log(self.survival_function(x))

    def sample_n(self, n: int) -> Variable:
        """Return `n` samples along a new first axis."""
        self._lacks("sample_n")

    def sample(self, sample_shape: Any = ()) -> Variable:
        """Return samples, with `sample_shape` as their leading axes."""
        listed = sample_shape if np.iterable(sample_shape) else (sample_shape,)
        shape = tuple(map(operator.index, listed))
        samples = self.sample_n(math.prod(shape))
        return ops.reshape(samples, shape + samples.shape[1:])


Divergence = TypeVar("Divergence", bound=Callable[[Any, Any], Variable])
_DIVERGENCES: dict[tuple[type, type], Callable[[Any, Any], Variable]] = {}


def register_kl(Dist1: type, Dist2: type) -> Callable[[Divergence], Divergence]:
    """Decorate the function that gives `kl_divergence` for these classes and their subclasses."""

    def register(divergence: Divergence) -> Divergence:
        _DIVERGENCES[Dist1, Dist2] = divergence
        patches.expire()
        return divergence

    return register


def kl_divergence(dist1: Distribution, dist2: Distribution) -> Variable:
    """Return the mean of `log(dist1.prob(x) / dist2.prob(x))` over `x` drawn from `dist1`."""
    for first in type(dist1).__mro__:
        for second in type(dist2).__mro__:
            if (first, second) in _DIVERGENCES:
                return _DIVERGENCES[first, second](dist1, dist2)
    raise KeyError(
        f"no KL divergence of a {type(dist1).__name__} from a {type(dist2).__name__} is known; "
        "add one with register_kl"
    )


def cross_entropy(dist1: Distribution, dist2: Distribution) -> Variable:
    """Return the mean of `-dist2.log_prob(x)` over `x` drawn from `dist1`."""
    return dist1.entropy + kl_divergence(dist1, dist2)
