"""Pooling and unpooling. The stride defaults to the window's size."""

from __future__ import annotations

import math
from operator import mul
from typing import Any

import numpy as np

from staticgraph.core.recording import handed_out
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.errors import ShapeError
from staticgraph.functions.arguments import widened, without_negative_zero
from staticgraph.functions.conv.phases import fold_by_phases
from staticgraph.functions.conv.sliding import (
    Fold,
    Sizes,
    Sliding,
    as_images,
    smallest_size,
    with_rank,
)
from staticgraph.ir import Array, Saves, Shape, Spec, Value, describe, operation, ops
from staticgraph.ir.composite import Blending
from staticgraph.ir.movement import Window
from staticgraph.ir.sizes import typical
from staticgraph.ir.sources import Iota
from staticgraph.support import unpatched

__all__ = [
    "average_pooling_1d", "average_pooling_2d", "average_pooling_3d", "average_pooling_nd",
    "max_pooling_1d", "max_pooling_2d", "max_pooling_3d", "max_pooling_nd",
    "spatial_pyramid_pooling_2d", "unpooling_1d", "unpooling_2d", "unpooling_3d", "unpooling_nd",
    "upsampling_2d",
]  # fmt: skip

_TAP = np.dtype(np.int32)
_FEWEST_CHANNELS = 8  # To fill a vector.


class Pooling(Sliding):
    """One value for each window."""

    def infer(self, x: Any) -> Spec:
        return Spec(x.shape[:2] + self.positions, x.dtype)

    def combine(self, ufunc: Any, x: Array, fill: float, dtype: Any = None) -> Array:
        """Reduce each window with `ufunc`. NumPy is slow to reduce many short axes."""
        padded = self.padded_array(x, fill)
        first, *others = (padded[met] for _, met in self.taps())
        result = first.astype(dtype or x.dtype, order="K")
        for other in others:
            ufunc(result, other, out=result)
        if result.dtype.kind == "f":
            result += 0  # Neither a sum nor an extremum is -0.
        return result

    @property
    def has_small_windows(self) -> bool:
        return math.prod(self.window) <= max(math.prod(self.positions), 9)


def _per_window(y: Value, op: Sliding) -> Value:
    """Give `y` axes of size 1, along which it broadcasts over each window."""
    return ops.reshape(y, y.shape + (1,) * len(op.window))


def _tap_numbers(like: Value, op: Sliding) -> Value:
    ramp = Iota(math.prod(op.window), _TAP)(like)
    return ops.reshape(ramp, op.window)


def _woven(y: Value) -> Value:
    """(n, c, h, w) -> (n, h, 1, w, 1, c, 1), where each window's taps follow its position."""
    last = ops.transpose(y, (0, *range(2, len(y.shape)), 1))
    return ops.reshape(last, (y.shape[0], *[n for size in last.shape[1:] for n in (size, 1)]))


def _fold_woven(windows: Value, op: Sliding) -> Value:
    """As `Fold`, with the channels last, where the convolutions around a pooling have them."""
    rank = len(op.window)
    batch, channels, pairs = windows.shape[0], windows.shape[-2], range(1, 2 * rank + 3)
    windows = ops.transpose(without_negative_zero(windows), (0, *pairs[::2], *pairs[1::2]))
    sliding = Window((*op.window, 1), (*op.strides, 1), (*op.dilations, 1))
    padded = Spec((batch, *op.padded_size, channels), windows.dtype)
    crops = [(-before, -after) for before, after in op.pads]
    image = ops.pad(sliding.vjp(0, windows, windows, padded), [*crops, (0, 0)])
    return ops.transpose(image, (0, rank + 1, *range(1, rank + 1)))


def _woven_taps(op: Sliding) -> Shape:
    return (1, *[n for size in op.window for n in (1, size)], 1, 1)


@operation
class MaxPooling(Pooling):
    saves = Saves.BOTH

    def expand(self, x: Any) -> Value:
        return without_negative_zero(ops.max(self.windows(x, -math.inf), self.tap_axes))

    def reference(self, x: Any) -> Array:
        return (
            self.combine(unpatched.maximum, x, -math.inf)
            if self.has_small_windows
            else self.expand(x)
        )

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return self.sibling(MaxUnpooling)(gy, self.sibling(MaxPoolingIndices)(x, y))


@operation
class MaxPoolingIndices(Pooling):
    """(x, its max pooling) -> where in each window the first maximum, or NaN, lies."""

    differentiable = False

    def infer(self, x: Any, y: Any) -> Spec:
        return Spec(y.shape, _TAP)

    def expand(self, x: Any, y: Any) -> Value:
        windows = self.windows(x, -math.inf)
        hit = ops.equal(windows, _per_window(y, self))
        hit = ops.bitwise_or(hit, ops.not_equal(windows, windows))
        return ops.min(ops.where(hit, _tap_numbers(x, self), math.prod(self.window)), self.tap_axes)

    def reference(self, x: Any, y: Any) -> Array:
        if not self.has_small_windows:
            return self.expand(x, y)
        padded, has_nan = self.padded_array(x, -math.inf), bool((y != y).any())
        missed, indices = unpatched.ones_like(y, bool), unpatched.zeros_like(y, _TAP)
        for _, met in self.taps():
            missed &= padded[met] != y
            if has_nan:
                missed &= padded[met] == padded[met]
            indices += missed
        return indices


@operation
class MaxUnpooling(Sliding):
    """(y, indices) -> an image with each value added at the indexed place of its window."""

    def infer(self, y: Any, indices: Any) -> Spec:
        return Spec(y.shape[:2] + self.size, y.dtype)

    def chosen(self, indices: Value) -> Value:
        return ops.equal(_per_window(indices, self), _tap_numbers(indices, self))

    def folded(self, y: Value, indices: Value) -> Value:
        return self.sibling(Fold)(ops.where(self.chosen(indices), _per_window(y, self), 0))

    def expand(self, y: Any, indices: Any) -> Value:
        if not self.tiles:

            def term(tap: int, y: Value, indices: Value) -> Value:
                return ops.where(ops.equal(indices, tap), y, 0)

            return fold_by_phases(self, term, y, indices)
        if typical(y.shape[1]) < _FEWEST_CHANNELS:
            return self.folded(y, indices)
        taps = ops.reshape(_tap_numbers(indices, self), _woven_taps(self))
        return _fold_woven(ops.where(ops.equal(_woven(indices), taps), _woven(y), 0), self)

    def reference(self, y: Any, indices: Any) -> Array:
        if math.prod(self.positions) == 1:
            return self.folded(y, indices)
        total = unpatched.zeros_like(y, shape=y.shape[:2] + self.padded_size)
        is_finite = bool(
            unpatched.isfinite(y).all()
        )  # Then a product selects, faster than `where`.
        for number, (_, met) in enumerate(self.taps()):
            chosen = indices == number
            total[met] += y * chosen if is_finite else unpatched.where(chosen, y, 0)
        return total[self.interior]

    def vjp(self, wrt: int, gx: Any, x: Any, y: Any, indices: Any) -> Value:
        return ops.sum(ops.where(self.chosen(indices), self.windows(gx), 0), self.tap_axes)


@operation
class AveragePooling(Pooling, Blending):
    """Padding counts as zeros."""

    saves = Saves.NOTHING

    def expand(self, x: Any) -> Value:
        return ops.mean(self.windows(x), self.tap_axes)

    def reference(self, x: Any) -> Array:
        if not self.has_small_windows:
            return self.expand(x)
        if x.dtype.itemsize < 8:
            return (self.combine(unpatched.add, x, 0, "d") / math.prod(self.window)).astype(x.dtype)
        total, *extremes = (
            self.combine(f, x, 0) for f in (unpatched.add, unpatched.minimum, unpatched.maximum)
        )
        return ops.ValueIfShared()(total / math.prod(self.window), *extremes)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return self.sibling(Unpooling)(ops.cast(widened(gy) / math.prod(self.window), gy.dtype))


@operation
class UnpaddedAveragePooling(Pooling):
    """Padding is left out of each mean."""

    saves = Saves.NOTHING

    def share_inside(self, like: Value) -> Value:
        return self.sibling(AveragePooling)(ops.full((1, 1, *self.size), 1, like))

    def expand(self, x: Any) -> Value:
        wide = ops.cast(x, np.float64)
        mean = ops.cast(self.sibling(AveragePooling)(wide) / self.share_inside(wide), x.dtype)
        largest = self.sibling(MaxPooling)
        return ops.ValueIfShared()(mean, -largest(-x), largest(x)) if wide is x else mean

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return self.sibling(AveragePooling).vjp(wrt, gy / self.share_inside(gy), y, x)


@operation
class Unpooling(Sliding, Blending):
    """An image with each value added all over its window."""

    saves = Saves.NOTHING

    def infer(self, y: Any) -> Spec:
        return Spec(y.shape[:2] + self.size, y.dtype)

    def expand(self, y: Any) -> Value:
        if not self.tiles:
            return fold_by_phases(self, lambda _, y: y, y)
        if typical(y.shape[1]) < _FEWEST_CHANNELS:
            return self.reference(y)
        y = _woven(y)
        return _fold_woven(ops.broadcast_to(y, tuple(map(mul, y.shape, _woven_taps(self)))), self)

    def reference(self, y: Any) -> Array:
        return self.sibling(Fold)(ops.broadcast_to(_per_window(y, self), y.shape + self.window))

    def vjp(self, wrt: int, gx: Any, x: Any, y: Any) -> Value:
        return self.sibling(AveragePooling)(gx) * math.prod(self.window)


def max_pooling_nd(
    x: VariableLike,
    ksize: Sizes,
    stride: Sizes | None = None,
    pad: Sizes = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """Return each window's maximum. Its gradient goes to the first of tied elements.

    With `cover_all`, the last window may overhang so that no pixel is left out. With
    `return_indices`, also return an array of each maximum's place within its flattened window.

    Args:
        x: (batch, channels, *spatial axes).
        ksize: The window: a number, or one for each spatial axis.
        stride: The step between windows. By default `ksize`.
        pad: The padding on each side, in the same form.
        cover_all: Whether to pad the end further, so that no pixel is left out.
        return_indices: Whether to return `(y, indices)`.

    Shape of the result:
        (batch, channels, *sizes), each `(size + 2 * pad - ksize) / stride + 1`, rounded up with
        `cover_all` and otherwise down.

    >>> F.max_pooling_2d(np.ones((2, 3, 5, 5), np.float32), 2).shape
    (2, 3, 3, 3)
    """
    x = as_images(x, "max pooling")
    pool = MaxPooling.over(x.shape[2:], ksize, stride, pad, cover_all)
    y = pool(x)
    if not return_indices:
        return y
    return y, handed_out(ops.cast(pool.sibling(MaxPoolingIndices)(x, y), np.int64).array)


def average_pooling_nd(
    x: VariableLike,
    ksize: Sizes,
    stride: Sizes | None = None,
    pad: Sizes = 0,
    pad_value: float | None = 0,
) -> Variable:
    """Return each window's mean. Padding counts as 0, or is left out if `pad_value` is None.

    Args:
        x: (batch, channels, *spatial axes).
        ksize: The window: a number, or one for each spatial axis.
        stride: The step between windows. By default `ksize`.
        pad: The padding on each side, in the same form.
        pad_value: 0 or None.

    Shape of the result:
        (batch, channels, *sizes), each `(size + 2 * pad - ksize) // stride + 1`.

    >>> F.average_pooling_2d(np.ones((2, 3, 5, 5), np.float32), 2).shape
    (2, 3, 2, 2)
    """
    if pad_value not in (0, None):
        raise ValueError(f"pad_value must be 0 or None, not {pad_value!r}")
    x = as_images(x, "average pooling")
    pool = AveragePooling.over(x.shape[2:], ksize, stride, pad)
    if pad_value is None and pool.padded_size != pool.size:
        return pool.sibling(UnpaddedAveragePooling)(x)
    return pool(x)


def unpooling_nd(
    x: VariableLike,
    ksize: Sizes,
    stride: Sizes | None = None,
    pad: Sizes = 0,
    outsize: Sizes | None = None,
    cover_all: bool = True,
) -> Variable:
    """Spread each value over its window; overlapping windows add up.

    The result is the smallest that pooling would shrink to `x`, so doubling a size with
    `ksize=2` takes `cover_all=False` or `outsize`.
    """
    x = as_images(x, "unpooling")
    size = smallest_size(x.shape[2:], ksize, stride, pad, cover_all)
    if outsize is None and min(size) == 0:
        return ops.full((*x.shape[:2], *size), 0, x)
    return Unpooling.reaching(x.shape[2:], outsize, ksize, stride, pad, cover_all)(x)


max_pooling_1d = with_rank(max_pooling_nd, 1)
max_pooling_2d = with_rank(max_pooling_nd, 2)
max_pooling_3d = with_rank(max_pooling_nd, 3)
average_pooling_1d = with_rank(average_pooling_nd, 1)
average_pooling_2d = with_rank(average_pooling_nd, 2)
average_pooling_3d = with_rank(average_pooling_nd, 3)
unpooling_1d = with_rank(unpooling_nd, 1)
unpooling_2d = with_rank(unpooling_nd, 2)
unpooling_3d = with_rank(unpooling_nd, 3)


def upsampling_2d(
    x: VariableLike,
    indexes: VariableLike,
    ksize: Sizes,
    stride: Sizes | None = None,
    pad: Sizes = 0,
    outsize: Sizes | None = None,
    cover_all: bool = True,
) -> Variable:
    """Put each value back where `max_pooling_2d(..., return_indices=True)` found its own."""
    x, indexes = as_images(x, "upsampling_2d", 2), as_variable(indexes)
    if indexes.shape != x.shape:
        raise ShapeError(
            "upsampling_2d takes one index for each value.",
            cause=f"x is {describe(x)} and indexes is {describe(indexes)}.",
            fix="pass the indices that max_pooling_2d returned for an output of this shape.",
        )
    unpool = MaxUnpooling.reaching(x.shape[2:], outsize, ksize, stride, pad, cover_all)
    return unpool(x, ops.cast(ops.check_range(indexes, 0, math.prod(unpool.window)), _TAP))


def spatial_pyramid_pooling_2d(
    x: VariableLike, pyramid_height: int, pooling: str | None = None
) -> Variable:
    """Max-pool into 1, 2x2, 4x4, ... bins, and return them all as (batch, features, 1, 1)."""
    if pooling != "max":
        raise ValueError(f"pooling must be 'max', not {pooling!r}")
    x = as_images(x, "spatial_pyramid_pooling_2d", 2)
    levels = []
    for level in range(pyramid_height):
        bins = 2**level
        window = [-(-size // bins) for size in x.shape[2:]]
        pad = [(k * bins - size) // 2 for k, size in zip(window, x.shape[2:], strict=True)]
        pooled = max_pooling_2d(x, window, pad=pad)
        levels.append(ops.reshape(pooled, (len(x), math.prod(pooled.shape[1:]), 1, 1)))
    return ops.concat(levels, 1)
