"""Operators that combine the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph import functions as F
from staticgraph.functions.arguments import widened
from staticgraph.importing.operators.shapes import flatten
from staticgraph.importing.operators.table import operator, single
from staticgraph.ir import Value, ops
from staticgraph.ir.composite import Composite
from staticgraph.ir.op import Saves, operation

Reducer = Callable[[Value, tuple[int, ...]], Value]


def _total(x: Value, axes: Any) -> Value:
    return ops.sum(x, axes, keepdims=True)


def _as_float(x: Value) -> Value:
    return widened(x) if x.dtype.kind == "f" else ops.cast(x, np.float64)


@operation
class SharedExtremum(Composite):
    """Ties share the gradient. If each had all of it, a repeated row would count several times."""

    axes: tuple[int, ...]
    largest: bool
    saves = Saves.BOTH

    def expand(self, x: Any) -> Value:
        return (ops.max if self.largest else ops.min)(x, self.axes, keepdims=True)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        is_tied = ops.equal(x, y)
        count = ops.maximum(_total(ops.cast(is_tied, widened(gy).dtype), self.axes), 1)
        return ops.where(is_tied, ops.cast(widened(gy) / count, gy.dtype), 0)


def _extreme(largest: bool) -> Reducer:
    def reduce(x: Value, axes: tuple[int, ...]) -> Value:
        if all([x.shape[axis] for axis in axes]):
            return SharedExtremum(axes, largest)(x)
        limits: Any = (-math.inf, math.inf) if x.dtype.kind == "f" else (False, True)
        if x.dtype.kind in "iu":
            limits = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return ops.full(tuple(shape), limits[not largest], x)

    return reduce


def _log_sum_exp(x: Value, axes: tuple[int, ...]) -> Value:
    shape = tuple([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    if not x.size:
        return ops.full(shape, -math.inf, _as_float(x))
    return ops.reshape(F.logsumexp(_as_float(x), axes), shape)


_REDUCERS: dict[str, Reducer] = {
    "Sum": _total,
    "Mean": lambda x, axes: ops.mean(x if x.dtype.kind == "f" else _as_float(x), axes, True),
    "Prod": lambda x, axes: ops.prod(x, axes, keepdims=True),
    "Max": _extreme(largest=True),
    "Min": _extreme(largest=False),
    "L1": lambda x, axes: _total(ops.absolute(x), axes),
    "L2": lambda x, axes: _norm(_as_float(x), axes, 2),
    "SumSquare": lambda x, axes: _total(x * x, axes),
    "LogSum": lambda x, axes: ops.log(_total(_as_float(x), axes)),
    "LogSumExp": _log_sum_exp,
}


def _reduction(reducer: Reducer) -> Callable[..., Value]:
    def reduce(
        x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        if axes is None or axes == []:
            axes = () if noop_with_empty_axes else None
        axes = ops.normalize_axes(axes, x)
        y = ops.cast(reducer(x, axes), x.dtype)
        kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
        return y if keepdims else ops.reshape(y, kept)

    return reduce


for _name, _reducer in _REDUCERS.items():
    operator(f"Reduce{_name}", settings="axes", on_sizes=_name == "Prod")(_reduction(_reducer))


def _position(find: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def position(
        x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        axis = ops.normalize_axis(axis, x)
        if select_last_index:
            y = x.shape[axis] - 1 - find(ops.slice_axis(x, axis, None, None, -1), axis)
        else:
            y = find(x, axis)
        return ops.reshape(y, (*x.shape[:axis], 1, *x.shape[axis + 1 :])) if keepdims else y

    return position


operator("ArgMax")(_position(ops.argmax))
operator("ArgMin")(_position(ops.argmin))


def _running(accumulate: Callable[[Value, int], Value], start: int) -> Callable[..., Value]:
    def running(x: Value, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Value:
        axis = ops.normalize_axis(single(axis), x)
        x = ops.slice_axis(x, axis, None, None, -1) if reverse else x
        if exclusive and x.size:
            x = ops.pad(x, [(1, -1)] + [(0, 0)] * (x.ndim - axis - 1), start)
        y = accumulate(x, axis)
        return ops.slice_axis(y, axis, None, None, -1) if reverse else y

    return running


operator("CumSum", settings="axis")(_running(F.cumsum, 0))
operator("CumProd", settings="axis")(_running(F.cumprod, 1))


def _hardmax(x: Value, axis: int) -> Value:
    first = F.expand_dims(ops.argmax(x, axis), axis)
    return ops.cast(ops.equal(first, ops.iota(x, axis)), x.dtype)


def _log_softmax(x: Value, axis: int) -> Value:
    """Unlike `F.log_softmax`, it keeps the digits of a result near 0, as the standard asks."""
    wide = widened(x)
    shifted = wide - ops.stop_gradient(ops.max(wide, axis, keepdims=True))
    is_top = ops.equal(shifted, 0)
    others = _total(ops.exp(shifted) - ops.cast(is_top, wide.dtype), axis)
    ties = ops.cast(_total(ops.cast(is_top, np.int32), axis) - 1, wide.dtype)
    return ops.cast(shifted - ops.log1p(others + ties), x.dtype)


def _normalizing(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def normalize(x: Value, *, axis: int | None = None, opset: int) -> Value:
        """Before opset 13, all the axes from `axis` on count as one."""
        axis = ops.normalize_axis((1 if opset < 13 else -1) if axis is None else axis, x)
        if not x.size:
            return x
        if opset >= 13 or axis == x.ndim - 1:
            return function(x, axis)
        return ops.reshape(function(flatten(x, axis=axis), 1), x.shape)

    return normalize


softmax = operator("Softmax")(_normalizing(F.softmax))
operator("LogSoftmax")(_normalizing(_log_softmax))
operator("Hardmax")(_normalizing(_hardmax))


def root(total: Value, p: int) -> Value:
    """Return the `p`th root of a sum of powers, with a gradient of 0 at 0."""
    is_zero = ops.equal(total, 0)
    return ops.where(is_zero, 0, ops.where(is_zero, 1, total) ** (1 / p))


def _norm(x: Value, axes: Any, p: int) -> Value:
    return root(_total(ops.absolute(x) ** p, axes), p)


@operator("LpNormalization", p=(1, 2))
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = _norm(widened(x), axis, p)
    return ops.cast(widened(x) / ops.where(ops.equal(norm, 0), 1, norm), x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.mean(x, range(2, x.ndim), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return _REDUCERS["Max"](x, tuple(range(2, x.ndim)))


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return ops.cast(_norm(widened(x), range(2, x.ndim), p), x.dtype)
