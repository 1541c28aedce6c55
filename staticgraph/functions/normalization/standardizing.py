"""Batch, layer, group, RMS and local response normalization."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.core.coercion import promoted
from staticgraph.core.debugging import warn
from staticgraph.core.recording import slot
from staticgraph.core.variable import Variable, VariableLike, as_array, as_variable
from staticgraph.errors import ShapeError, explained
from staticgraph.functions.arguments import as_float, require, widened
from staticgraph.functions.math.elementwise import clipped
from staticgraph.functions.recomputation import as_first_seen
from staticgraph.ir import (
    Array,
    Composite,
    Saves,
    Shape,
    Spec,
    Value,
    assign,
    describe,
    lift,
    operation,
    ops,
)
from staticgraph.ir.composite import Mixing
from staticgraph.ir.sizes import larger
from staticgraph.support.arrays import working_on
from staticgraph.support.configuration import config

__all__ = [
    "batch_normalization", "batch_renormalization", "fixed_batch_normalization",
    "fixed_batch_renormalization", "group_normalization", "layer_normalization",
    "local_response_normalization", "rms_norm",
]  # fmt: skip

Axes = int | Sequence[int] | None


@operation
class Standardization(Composite):
    """Its first operand, standardized along `axes`, then scaled by gamma and shifted by beta."""

    axes: tuple[int, ...]
    eps: float

    def infer(self, x: Any, *others: Any) -> Spec:
        return Spec(x.shape, x.dtype)

    def total(self, x: Value) -> Value:
        return ops.sum(x, self.axes, keepdims=True)

    def kept_shape(self, x: Value) -> Shape:
        return tuple([1 if axis in self.axes else size for axis, size in enumerate(x.shape)])

    def count(self, x: Value) -> int:
        return larger(math.prod([x.shape[axis] for axis in self.axes]), 1)


def _finite_or_nan(statistic: Value) -> Value:
    return ops.where(ops.less(abs(statistic), math.inf), statistic, math.nan)


@operation
class BatchMean(Mixing, ops.Mean):
    """A channel with an infinity has no variance, and is given no mean either."""

    def expand(self, x: Any) -> Value:
        return _finite_or_nan(ops.Mean(self.axes)(x))

    reference = expand


@operation
class BatchNormalization(Mixing, Standardization):
    """(x, mean, inv_std, gamma, beta), where `mean` and `inv_std` are those of `x`.

    The gradient for `x` includes what would flow through the statistics, so they get none. It is
    written in terms of them, and they are on the tape, so its own gradient is right too.
    """

    def expand(self, x: Any, mean: Any, inv_std: Any, gamma: Any, beta: Any) -> Value:
        gamma, beta = ops.reshape(gamma, mean.shape), ops.reshape(beta, mean.shape)
        return (x - mean) * (gamma * inv_std) + beta

    def vjp(
        self, wrt: int, gy: Any, y: Any, x: Any, mean: Any, inv_std: Any, gamma: Any, beta: Any
    ) -> Value | None:
        if wrt == 0:
            return BatchNormalizationGradient(self.axes, self.eps)(gy, x, mean, inv_std, gamma)
        if wrt == 3:
            return ops.reshape(self.total(gy * (x - mean)) * inv_std, gamma.shape)
        return ops.reshape(self.total(gy), beta.shape) if wrt == 4 else None


@operation
class BatchNormalizationGradient(Mixing, Standardization):
    """(gy, x, mean, inv_std, gamma) -> gx."""

    is_gradient = True

    def expand(self, gy: Any, x: Any, mean: Any, inv_std: Any, gamma: Any) -> Value:
        centered, scale = x - mean, ops.reshape(gamma, mean.shape) * inv_std
        ggamma, share = self.total(gy * centered) * inv_std, scale / self.count(x)
        slope, offset = ggamma * inv_std * share, self.total(gy) * share
        return gy * scale - (centered * _finite_or_nan(slope) + _finite_or_nan(offset))


@operation
class LayerNormalization(Standardization):
    """As `BatchNormalization`, but gamma and beta broadcast against `x` and vary along `axes`."""

    def expand(self, x: Any, mean: Any, inv_std: Any, gamma: Any, beta: Any) -> Value:
        return (x - mean) * inv_std * gamma + beta

    def vjp(
        self, wrt: int, gy: Any, y: Any, x: Any, mean: Any, inv_std: Any, gamma: Any, beta: Any
    ) -> Value | None:
        if wrt in (1, 2):
            return None
        if wrt == 4:
            return gy
        standard = (x - mean) * inv_std
        if wrt == 3:
            return gy * standard
        scaled, count = gy * gamma, self.count(x)
        along = standard * (self.total(scaled * standard) / count)
        return (scaled - (along + self.total(scaled) / count)) * inv_std


@operation
class GroupNormalization(Mixing, Standardization):
    """As `BatchNormalization`, but each sample's statistics are shared by a group of channels.

    Sums run over the positions, `axes`, first and over a group afterwards. So the large arrays keep
    their shape and their layout, and one pair of sums serves all three gradients.
    """

    groups: int

    def expand(self, x: Any, mean: Any, inv_std: Any, gamma: Any, beta: Any) -> Value:
        return (x - mean) * (gamma * inv_std) + beta

    def vjp(
        self, wrt: int, gy: Any, y: Any, x: Any, mean: Any, inv_std: Any, gamma: Any, beta: Any
    ) -> Value | None:
        if wrt == 0:
            gradient = GroupNormalizationGradient(self.axes, self.eps, self.groups)
            return gradient(gy, x, mean, inv_std, gamma)
        if wrt == 3:
            return self.total(gy * (x - mean)) * inv_std
        return self.total(gy) if wrt == 4 else None


@operation
class GroupNormalizationGradient(Mixing, Standardization):
    """(gy, x, mean, inv_std, gamma) -> gx."""

    groups: int
    is_gradient = True

    def expand(self, gy: Any, x: Any, mean: Any, inv_std: Any, gamma: Any) -> Value:
        centered, share = x - mean, inv_std / self.count(x)
        ggamma = self.total(gy * centered) * inv_std
        slope = _group_mean(ggamma * gamma, self.groups) * inv_std * share
        offset = _group_mean(self.total(gy) * gamma, self.groups) * share
        return gy * (gamma * inv_std) - (centered * _finite_or_nan(slope) + _finite_or_nan(offset))


@operation
class GroupMean(Mixing):
    """For each sample and channel, the mean of the channel's group along `axes`."""

    axes: tuple[int, ...]
    groups: int
    saves = Saves.NOTHING

    def expand(self, x: Any) -> Value:
        return _finite_or_nan(_group_mean(ops.Mean(self.axes)(x), self.groups))

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return ops.Mean(self.axes).vjp(wrt, _group_mean(gy, self.groups), y, x)


def _group_mean(x: Value, groups: int) -> Value:
    """Give each channel of (batch, channels, 1, ...) the mean of its group."""
    grouped = ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups))
    return ops.reshape(ops.broadcast_to(ops.Mean((2,))(grouped), grouped.shape), x.shape)


@operation
class FixedBatchNormalization(Standardization):
    """(x, gamma, beta, mean, var), with statistics that do not come from `x`."""

    def expand(self, x: Any, *parameters: Any) -> Value:
        gamma, beta, mean, var = (ops.reshape(p, self.kept_shape(x)) for p in parameters)
        return (x - mean) * (gamma * inverse_deviation(var, self.eps)) + beta

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any, *parameters: Any) -> Value:
        gamma, _, mean, var = (ops.reshape(p, self.kept_shape(x)) for p in parameters)
        inv_std = inverse_deviation(var, self.eps)
        if wrt == 0:
            return gy * (gamma * inv_std)
        if wrt in (2, 3):
            gradient = self.total(gy) if wrt == 2 else self.total(gy) * -(gamma * inv_std)
        else:
            ggamma = self.total(gy * (x - mean)) * inv_std
            gradient = ggamma if wrt == 1 else ggamma * gamma * inv_std * inv_std * -0.5
        return ops.reshape(gradient, parameters[0].shape)


def inverse_deviation(var: Value, eps: float) -> Value:
    return 1 / ops.sqrt(var + float(eps))


def moments(x: Value, average: ops.Mean) -> tuple[Value, Value]:
    """Return the mean and the biased variance, in two passes so that nothing cancels."""
    mean = average(x)
    centered = x - mean
    return mean, ops.sum(centered * centered, average.axes, keepdims=True) / average.count(x)


def in_working_dtype(name: str, *operands: VariableLike) -> list[Variable]:
    """Return the input and its parameters in one dtype, of at least single precision."""
    x, *parameters = variables = list(map(as_variable, operands))
    if len({p.dtype for p in parameters}) > 1 and not config.type_check:
        parameters = list(promoted(*parameters))
    dtype = parameters[0].dtype if parameters else x.dtype
    if x.dtype.kind != "f" or dtype.kind != "f" or any(p.dtype != dtype for p in parameters):
        raise ShapeError(
            f"{name} takes floating-point values, and parameters of one dtype.",
            cause=f"it received {', '.join(map(describe, variables))}.",
            fix="convert them with array.astype(numpy.float32).",
        )
    working = np.promote_types(np.promote_types(x.dtype, dtype), np.float32)
    return [ops.cast(variable, working) for variable in variables]


def require_shape(name: str, x: Value, shape: Shape, *parameters: Value) -> None:
    for parameter in parameters:
        if parameter is not None and parameter.shape != shape:
            raise ShapeError(
                f"{name} needs parameters and statistics of shape {shape}.",
                cause=f"x is {describe(x)}, and one of them is {describe(parameter)}.",
                fix="declare the layer with the input's number of channels.",
            )


def batch_axes(x: Value, axis: Axes, *parameters: Value) -> tuple[int, ...]:
    """Return the axes to average: by default, all but the parameters', which follow the batch."""
    if axis is None:
        axis = (0, *range(1 + len(parameters[0].shape), len(x.shape)))
    axes = ops.normalize_axes(axis, x)
    kept = tuple([size for i, size in enumerate(x.shape) if i not in axes])
    require_shape("batch normalization", x, kept, *parameters)
    return axes


def move_average(average: Array, value: Value, decay: float, weight: float = 1.0) -> None:
    """Move a running average towards `weight * value`, in place."""
    if config.in_recomputing:
        return
    value, decay = ops.reshape(as_array(value), average.shape), float(decay)
    with working_on(value):
        moved = ops.cast(lift(average), value.dtype) * decay + value * ((1 - decay) * weight)
    assign(average, ops.cast(moved, average.dtype))


def track_moments(
    running_mean: Array, running_var: Array, x: Value, mean: Value, var: Value, decay: float
) -> None:
    """Update the running mean and the running unbiased variance, if the caller keeps them."""
    if (running_mean is None) != (running_var is None):
        raise ValueError("give both running_mean and running_var, or neither")
    if running_mean is not None:
        count = x.size // max(mean.size, 1)
        move_average(running_mean, mean, decay)
        move_average(running_var, var, decay, count / max(count - 1, 1))


def _warn_of_lone_values(x: Variable) -> None:
    if slot.recorder is not None and slot.recorder.is_export:  # It tries sizes of its own.
        return
    summary = "batch normalization has one value for each channel, so its result is `beta`."
    fix = "use a larger batch, or set config.train to False."
    warn(explained(summary, f"x is {describe(x)}.", fix))


def batch_normalization(
    x: VariableLike,
    gamma: VariableLike,
    beta: VariableLike,
    *,
    eps: float = 2e-5,
    running_mean: Array = None,
    running_var: Array = None,
    decay: float = 0.9,
    axis: Axes = None,
) -> Variable:
    """Normalize with the batch's own mean and biased variance along `axis`.

    The arrays `running_mean` and `running_var` are updated in place, the latter with the
    unbiased variance.

    Args:
        x: (batch, channels, ...).
        gamma: The scale, (channels,).
        beta: The shift, (channels,).
        eps: Added to the variance.
        running_mean: An array of (channels,), or None.
        running_var: The same for the variance.
        decay: The share of the averages that each batch leaves in place.
        axis: The axes to average over. By default all but those of `gamma`.

    Shape of the result:
        The shape of `x`.

    >>> gamma, beta = np.ones(2, np.float32), np.zeros(2, np.float32)
    >>> F.batch_normalization(np.float32([[1, 2], [3, 5]]), gamma, beta).array.round(2)
    array([[-1., -1.],
           [ 1.,  1.]], dtype=float32)
    """
    wide, gamma, beta = in_working_dtype("batch_normalization", x, gamma, beta)
    axes = batch_axes(wide, axis, gamma, beta, running_mean, running_var)
    if all([wide.shape[i] == 1 for i in axes]):
        _warn_of_lone_values(wide)
    mean, var = moments(wide, BatchMean(axes))
    track_moments(running_mean, running_var, wide, mean, var, decay)
    y = BatchNormalization(axes, float(eps))(wide, mean, inverse_deviation(var, eps), gamma, beta)
    return ops.cast(y, x.dtype)


def fixed_batch_normalization(
    x: VariableLike,
    gamma: VariableLike,
    beta: VariableLike,
    mean: VariableLike,
    var: VariableLike,
    eps: float = 2e-5,
    axis: Axes = None,
) -> Variable:
    """Normalize with the given statistics, as batch normalization does at test time."""
    wide, *parameters = in_working_dtype("fixed_batch_normalization", x, gamma, beta, mean, var)
    axes = batch_axes(wide, axis, *parameters)
    return ops.cast(FixedBatchNormalization(axes, float(eps))(wide, *parameters), x.dtype)


def batch_renormalization(
    x: VariableLike,
    gamma: VariableLike,
    beta: VariableLike,
    rmax: float,
    dmax: float,
    eps: float = 2e-5,
    running_mean: Array = None,
    running_var: Array = None,
    decay: float = 0.9,
    update_statistics: bool = False,
) -> Variable:
    """Normalize by the batch, then correct towards the running statistics.

    The correction's scale stays within [1 / rmax, rmax] and its shift within [-dmax, dmax], and
    neither has a gradient.
    """
    if running_mean is None or running_var is None:
        raise TypeError("batch_renormalization needs the arrays running_mean and running_var")
    wide, gamma, beta = in_working_dtype("batch_renormalization", x, gamma, beta)
    axes = batch_axes(wide, None, gamma, beta, running_mean, running_var)
    mean, var = moments(wide, BatchMean(axes))
    seen_mean, seen_var = (ops.reshape(as_array(v), gamma.shape) for v in (mean, var))
    with working_on(wide):
        inv_running = inverse_deviation(ops.cast(as_first_seen(running_var), wide.dtype), eps)
        ratio = ops.sqrt(seen_var + float(eps)) * inv_running
        offset = (seen_mean - ops.cast(as_first_seen(running_mean), wide.dtype)) * inv_running
    ratio, offset = clipped(ratio, 1 / rmax, rmax), clipped(offset, -dmax, dmax)
    if update_statistics:
        track_moments(running_mean, running_var, wide, mean, var, decay)
    y = BatchNormalization(axes, float(eps))(
        wide, mean, inverse_deviation(var, eps), gamma * ratio, beta + gamma * offset
    )
    return ops.cast(y, x.dtype)


def fixed_batch_renormalization(
    x: VariableLike,
    gamma: VariableLike,
    beta: VariableLike,
    mean: VariableLike,
    var: VariableLike,
    eps: float = 2e-5,
) -> Variable:
    """Normalize with the given statistics; at test time there is nothing to correct."""
    return fixed_batch_normalization(x, gamma, beta, mean, var, eps)


def _normalize_samples(
    x: Value, axes: tuple[int, ...], gamma: Value, beta: Value, eps: float
) -> Value:
    mean, var = moments(x, ops.Mean(axes))
    return LayerNormalization(axes, float(eps))(x, mean, inverse_deviation(var, eps), gamma, beta)


def layer_normalization(
    x: VariableLike, gamma: VariableLike, beta: VariableLike, eps: float = 1e-5
) -> Variable:
    """Normalize the last axis of `x`, shaped (..., units), by its own mean and variance.

    Args:
        x: (..., units).
        gamma: The scale, (units,).
        beta: The shift, (units,).
        eps: Added to the variance.

    Shape of the result:
        The shape of `x`.

    >>> gamma, beta = np.ones(2, np.float32), np.zeros(2, np.float32)
    >>> F.layer_normalization(np.float32([[1, 2], [3, 5]]), gamma, beta).array.round(2)
    array([[-1.,  1.],
           [-1.,  1.]], dtype=float32)
    """
    wide, gamma, beta = in_working_dtype("layer_normalization", x, gamma, beta)
    last = ops.normalize_axis(-1, wide)
    require_shape("layer_normalization", x, x.shape[last:], gamma, beta)
    return ops.cast(_normalize_samples(wide, (last,), gamma, beta, eps), x.dtype)


def _normalize_images(x: Value, groups: int, gamma: Value, beta: Value, eps: float) -> Value:
    op = GroupNormalization(tuple(range(2, len(x.shape))), float(eps), groups)
    mean = GroupMean(op.axes, groups)(x)
    centered = x - mean
    var = _group_mean(op.total(centered * centered) / op.count(x), groups)
    gamma, beta = (ops.reshape(p, mean.shape[1:]) for p in (gamma, beta))
    return op(x, mean, inverse_deviation(var, eps), gamma, beta)


def group_normalization(
    x: VariableLike, groups: int, gamma: VariableLike, beta: VariableLike, eps: float = 1e-5
) -> Variable:
    """Normalize each sample's groups of channels. `gamma` and `beta` have one value a channel."""
    wide, gamma, beta = in_working_dtype("group_normalization", x, gamma, beta)
    groups = operator.index(groups)
    if wide.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(f"the channels of {describe(x)} do not split into {groups} equal groups")
    require_shape("group_normalization", x, x.shape[1:2], gamma, beta)
    if wide.ndim > 2 and 0 not in wide.shape:
        return ops.cast(_normalize_images(wide, groups, gamma, beta, eps), x.dtype)
    channels = (groups, x.shape[1] // groups)
    grouped = ops.reshape(wide, (x.shape[0], *channels, *x.shape[2:]))
    gamma, beta = (ops.reshape(p, channels + (1,) * (wide.ndim - 2)) for p in (gamma, beta))
    y = _normalize_samples(grouped, tuple(range(2, grouped.ndim)), gamma, beta, eps)
    return ops.cast(ops.reshape(y, x.shape), x.dtype)


@operation
class LocalResponseNormalization(Composite):
    """Each channel meets the `n // 2` on either side of it."""

    n: int
    k: float
    alpha: float
    beta: float

    def infer(self, x: Any) -> Spec:
        return Spec(x.shape, x.dtype)

    def expand(self, x: Any) -> Value:
        return x * self.divisor(x) ** -self.beta

    def divisor(self, x: Value) -> Value:
        return self.neighbourhood(x * x) * self.alpha + self.k

    def neighbourhood(self, x: Value) -> Value:
        channels = x.shape[1]
        reach = max(min(self.n // 2, channels - 1), 0)
        padded = ops.pad(x, [(reach, reach)] + [(0, 0)] * (len(x.shape) - 2))
        first, *others = (ops.slice_axis(padded, 1, i, i + channels) for i in range(2 * reach + 1))
        return sum(others, first)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        divisor = self.divisor(x)
        direct = gy * divisor**-self.beta
        return direct - x * self.neighbourhood(direct * x / divisor) * (2 * self.alpha * self.beta)


def local_response_normalization(
    x: VariableLike, n: int = 5, k: float = 2, alpha: float = 1e-4, beta: float = 0.75
) -> Variable:
    """Divide by `(k + alpha * sum of squares over n neighbouring channels) ** beta`."""
    (wide,) = in_working_dtype("local_response_normalization", x)
    ops.normalize_axis(1, wide)
    y = LocalResponseNormalization(int(n), float(k), float(alpha), float(beta))(wide)
    return ops.cast(y, x.dtype)


def rms_norm(x: VariableLike, gamma: VariableLike | None = None, eps: float = 1e-6) -> Variable:
    """Return `gamma * x / sqrt(mean(x**2) + eps)`, with the mean taken over the last axis.

    Args:
        x: (..., units).
        gamma: (units,), or None for no scale.
        eps: Added to the mean square.

    Shape of the result:
        The shape of `x`.

    >>> F.rms_norm(np.float32([3, 4])).array.round(2)
    array([0.85, 1.13], dtype=float32)
    """
    x = as_float("rms_norm", x)
    wide = widened(x)
    y = ops.cast(wide * (1 / ops.sqrt(ops.mean(wide * wide, -1, keepdims=True) + eps)), x.dtype)
    if gamma is None:
        return y
    gamma = as_variable(gamma)
    summary, fix = "rms_norm takes one gain for each feature.", f"give gamma shape {x.shape[-1:]}."
    require(gamma.shape == x.shape[-1:], summary, fix, x=x, gamma=gamma)
    return y * gamma
