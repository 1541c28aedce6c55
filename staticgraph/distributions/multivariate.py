"""Distributions of real vectors and arrays."""

from __future__ import annotations

import math
from typing import Any

from staticgraph import functions as F
from staticgraph.core import random
from staticgraph.core.distribution import Distribution, kl_divergence, register_kl
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.distributions.family import Family
from staticgraph.functions.arguments import as_float, require
from staticgraph.functions.math.linalg import Inv
from staticgraph.ir import Shape, ops

__all__ = ["Independent", "MultivariateNormal"]


def _times(matrices: Variable, vectors: Variable) -> Variable:
    return F.matmul(matrices, vectors[..., None])[..., 0]


class MultivariateNormal(Family):
    """Normal vectors whose covariance is `L @ L.T`, for the lower triangular `scale_tril`."""

    parameter_names = ("loc", "scale_tril")
    event_axes = 1
    support = "real"

    def __init__(self, loc: VariableLike, *, scale_tril: VariableLike | None = None) -> None:
        if scale_tril is None:
            raise ValueError("MultivariateNormal needs scale_tril, as in F.cholesky(covariance)")
        (self.loc,) = self._parameters(loc)
        self.scale_tril, self.d = as_float("MultivariateNormal", scale_tril), self.loc.shape[-1]
        require(
            self.scale_tril.shape == (*self.loc.shape, self.d),
            "MultivariateNormal takes one square matrix for each mean vector.",
            f"give scale_tril the shape {(*self.loc.shape, self.d)}.",
            loc=self.loc,
            scale_tril=self.scale_tril,
        )

    @property
    def _factor(self) -> Variable:
        """The lower triangle alone, so that training never fills the rest."""
        scale = self.scale_tril
        return ops.where(ops.less_equal(ops.iota(scale, -1), ops.iota(scale, -2)), scale, 0)

    @property
    def _log_volume(self) -> Variable:
        return F.sum(F.log(abs(F.diagonal(self.scale_tril, 0, -2, -1))), -1)

    @property
    def mean(self) -> Variable:
        return self.loc

    @property
    def variance(self) -> Variable:
        return F.sum(F.square(self._factor), -1)

    @property
    def covariance(self) -> Variable:
        factor = self._factor
        return F.matmul(factor, factor, transb=True)

    @property
    def entropy(self) -> Variable:
        return self._log_volume + math.log(2 * math.pi * math.e) * self.d / 2

    def log_prob(self, x: VariableLike) -> Variable:
        z = _times(Inv()(self._factor), self._value(x) - self.loc)
        return F.sum(z * z, -1) * -0.5 - self._log_volume - math.log(2 * math.pi) * self.d / 2

    def sample_n(self, n: int) -> Variable:
        noise = self._value(random.normal((n, *self.loc.shape), self.loc.dtype, self.loc))
        return self.loc + _times(self._factor, noise)


@register_kl(MultivariateNormal, MultivariateNormal)
def _normal_divergence(p: MultivariateNormal, q: MultivariateNormal) -> Variable:
    whiten = Inv()(q._factor)
    spread = F.sum(F.square(F.matmul(whiten, p._factor)), (-2, -1))
    shift = F.sum(F.square(_times(whiten, p.loc - q.loc)), -1)
    return q._log_volume - p._log_volume + (spread + shift - p.d) * 0.5


def _of_parts(name: str) -> Any:
    return property(lambda self: getattr(self.distribution, name))


class Independent(Distribution):
    """Treats the last batch axes of a distribution as one event: by default, all but the first."""

    params, support = _of_parts("params"), _of_parts("support")
    mean, mode, variance = _of_parts("mean"), _of_parts("mode"), _of_parts("variance")

    def __init__(
        self, distribution: Distribution, reinterpreted_batch_ndims: int | None = None
    ) -> None:
        rank = len(distribution.batch_shape)
        count = max(rank - 1, 0) if reinterpreted_batch_ndims is None else reinterpreted_batch_ndims
        if not 0 <= count <= rank:
            raise ValueError(f"cannot reinterpret {count} of a distribution's {rank} batch axes")
        self.distribution, self.reinterpreted_batch_ndims = distribution, count
        self._kept, self._axes = rank - count, tuple(range(-count, 0))

    @property
    def batch_shape(self) -> Shape:
        return self.distribution.batch_shape[: self._kept]

    @property
    def event_shape(self) -> Shape:
        return self.distribution.batch_shape[self._kept :] + self.distribution.event_shape

    @property
    def covariance(self) -> Variable:
        """The components' covariance matrices along a diagonal, for the flattened event."""
        blocks = self.distribution.covariance
        count = math.prod(self.distribution.batch_shape[self._kept :])
        size = math.prod(self.distribution.event_shape)
        blocks = F.reshape(blocks, (*self.batch_shape, count, size, 1, size))
        spread = F.broadcast_to(blocks, (*self.batch_shape, count, size, count, size))
        matrix = ops.where(ops.equal(ops.iota(spread, -4), ops.iota(spread, -2)), spread, 0)
        return F.reshape(matrix, (*self.batch_shape, count * size, count * size))

    @property
    def entropy(self) -> Variable:
        return F.sum(self.distribution.entropy, self._axes)

    def log_prob(self, x: VariableLike) -> Variable:
        return F.sum(self.distribution.log_prob(x), self._axes)

    def cdf(self, x: VariableLike) -> Variable:
        return F.prod(self.distribution.cdf(x), self._axes)

    def log_cdf(self, x: VariableLike) -> Variable:
        return F.sum(self.distribution.log_cdf(x), self._axes)

    def survival_function(self, x: VariableLike) -> Variable:
        return F.prod(self.distribution.survival_function(x), self._axes)

    def log_survival_function(self, x: VariableLike) -> Variable:
        return F.sum(self.distribution.log_survival_function(x), self._axes)

    def sample_n(self, n: int) -> Variable:
        return self.distribution.sample_n(n)


@register_kl(Independent, Independent)
def _independent_divergence(p: Independent, q: Independent) -> Variable:
    if p.event_shape != q.event_shape or p._axes != q._axes:
        raise ValueError(f"events of shapes {p.event_shape} and {q.event_shape} do not compare")
    return F.sum(kl_divergence(p.distribution, q.distribution), p._axes)
