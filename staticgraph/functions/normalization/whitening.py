"""Decorrelated batch normalization: ZCA whitening within groups of channels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staticgraph.core.variable import Variable, VariableLike
from staticgraph.functions.normalization.standardizing import (
    in_working_dtype,
    move_average,
    require_shape,
)
from staticgraph.ir import Array, Kind, Op, Saves, Spec, Value, describe, operation, ops
from staticgraph.support.arrays import array_module

__all__ = ["decorrelated_batch_normalization", "fixed_decorrelated_batch_normalization"]


class Spectral(Op):
    """Uses the eigenvectors of its first operand, a stack of positive definite matrices."""

    kind = Kind.OPAQUE
    saves = Saves.BOTH

    def infer(self, matrices: Any, *others: Any) -> Spec:
        return Spec(matrices.shape, matrices.dtype)


@operation
class InverseSquareRoot(Spectral):
    def reference(self, matrices: Any) -> Array:
        values, vectors = array_module(matrices).linalg.eigh(matrices)
        return vectors * values[:, None] ** -0.5 @ vectors.swapaxes(1, 2)

    def vjp(self, wrt: int, gy: Any, y: Any, matrices: Any) -> Value:
        inverse = ops.matmul(y, y)
        return -ops.matmul(ops.matmul(inverse, SolveLyapunov()(y, gy)), inverse)


@operation
class SolveLyapunov(Spectral):
    """(a, b) -> the x for which `a @ x + x @ a == b`."""

    def reference(self, a: Any, b: Any) -> Array:
        values, vectors = array_module(a).linalg.eigh(a)
        back = vectors.swapaxes(1, 2)
        return vectors @ (back @ b @ vectors / (values[:, None] + values[:, :, None])) @ back

    def vjp(self, wrt: int, gx: Any, x: Any, a: Any, b: Any) -> Value:
        gb = self(a, gx)
        return gb if wrt else -(ops.matmul(gb, x, transb=True) + ops.matmul(x, gb, transa=True))


def _swap_leading(x: Value) -> Value:
    return ops.transpose(x, (1, 0, *range(2, len(x.shape))))


def _grouped(x: Variable, groups: int, mean: Value, projection: Value) -> Variable:
    """Return `x` as (groups, channels of a group, samples), checked against the statistics."""
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(f"the channels of {describe(x)} do not split into {groups} equal groups")
    size = x.shape[1] // groups
    require_shape("decorrelated batch normalization", x, (groups, size), mean)
    require_shape("decorrelated batch normalization", x, (groups, size, size), projection)
    return ops.reshape(_swap_leading(x), (groups, size, len(x) * math.prod(x.shape[2:])))


def _projected(projection: Value, centered: Value, x: VariableLike) -> Variable:
    y = ops.reshape(ops.matmul(projection, centered), (x.shape[1], x.shape[0], *x.shape[2:]))
    return ops.cast(_swap_leading(y), x.dtype)


def decorrelated_batch_normalization(
    x: VariableLike,
    *,
    groups: int = 16,
    eps: float = 2e-5,
    running_mean: Array = None,
    running_projection: Array = None,
    decay: float = 0.9,
) -> Variable:
    """Give each group of channels zero mean and identity covariance over the batch.

    The arrays `running_mean`, (groups, size), and `running_projection`, (groups, size, size), are
    updated in place.
    """
    (wide,) = in_working_dtype("decorrelated_batch_normalization", x)
    samples = _grouped(wide, groups, running_mean, running_projection)
    count, mean = samples.shape[2], ops.mean(samples, 2, keepdims=True)
    centered = samples - mean
    covariance = ops.matmul(centered, centered, transb=True) / count
    diagonal = ops.equal(ops.iota(covariance, 1), ops.iota(covariance, 2))
    # With few samples most eigenvalues are `eps`, and the gradient cancels too much for float32.
    covariance = ops.cast(covariance, np.float64)
    projection = InverseSquareRoot()(ops.where(diagonal, covariance + float(eps), covariance))
    projection = ops.cast(projection, wide.dtype)
    if running_mean is not None:
        move_average(running_mean, mean, decay)
    if running_projection is not None:
        move_average(running_projection, projection, decay, count / max(count - 1, 1))
    return _projected(projection, centered, x)


def fixed_decorrelated_batch_normalization(
    x: VariableLike, mean: VariableLike, projection: VariableLike, groups: int = 16
) -> Variable:
    """Whiten with the given mean and projection of each group."""
    name = "fixed_decorrelated_batch_normalization"
    wide, mean, projection = in_working_dtype(name, x, mean, projection)
    centered = _grouped(wide, groups, mean, projection) - ops.reshape(mean, (*mean.shape, 1))
    return _projected(projection, centered, x)
