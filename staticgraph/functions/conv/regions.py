"""Pooling over regions of interest. Results are (regions, channels, out_h, out_w).

A region is (y_min, x_min, y_max, x_max) unless a function says otherwise, is multiplied by
`spatial_scale` to give pixels, and gets no gradient.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from staticgraph.core.routine import library
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import as_labels, require, widened
from staticgraph.functions.array.joining import separate
from staticgraph.functions.conv.resampling import interpolate
from staticgraph.functions.conv.sliding import Sizes, as_images, per_axis
from staticgraph.functions.math.elementwise import clipped
from staticgraph.ir import Spec, Value, operation, ops
from staticgraph.ir.routines import Looped, OnHost, call
from staticgraph.ir.sources import Iota
from staticgraph.ir.spec import INDEX

__all__ = [
    "roi_average_align_2d", "roi_average_pooling_2d", "roi_max_align_2d", "roi_max_pooling_2d",
    "roi_pooling_2d",
]  # fmt: skip

_REAL = np.dtype(np.float64)
_LAST, _FIRST = (0, 2, 3, 1), (0, 3, 1, 2)  # Where they move the channels.
MAX_SAMPLES = 1024


class _Extent(NamedTuple):
    """Where the regions lie along one axis of `size` pixels, and how many bins each gets."""

    start: Value  # (regions, 1)
    stop: Value
    size: int
    bins: int

    def edges(self, inclusive: bool = False) -> tuple[Value, Value]:
        """Return each bin's first pixel and the one past its last, as (regions, bins)."""
        start, stop = ops.rint(self.start), ops.rint(self.stop)
        step = ops.maximum(stop - start + int(inclusive), 1) / self.bins
        index = Iota(self.bins, _REAL)(start)
        low, high = ops.floor(step * index), -ops.floor(-step * (index + 1))
        return clipped(start + low, 0, self.size), clipped(start + high, 0, self.size)

    def samples(self, count: int) -> tuple[Value, Value]:
        """Return evenly spaced points as (regions, bins, samples), and their weights in a mean."""
        step = ops.maximum(self.stop - self.start, 1) / self.bins
        start, step = (ops.reshape(v, (len(v), 1, 1)) for v in (self.start, step))
        index = ops.reshape(Iota(self.bins, _REAL)(start), (self.bins, 1))
        points = start + index * step + (Iota(count, _REAL)(start) + 0.5) * step / count
        weights = ops.cast(ops.equal(points, clipped(points, -1, self.size)), _REAL) / count
        return clipped(points, 0, self.size - 1), weights


def _regions(
    x: VariableLike, rois: VariableLike, indices: VariableLike, outsize: Sizes, scale: float
) -> tuple[Variable, Variable, _Extent, _Extent]:
    x, rois = as_images(x, "region pooling", 2), as_variable(rois)
    indices = as_labels("region pooling", indices)
    require(
        rois.shape[1:] == (4,) and indices.shape == rois.shape[:1],
        "each region has four coordinates and the index of its image.",
        "give rois the shape (regions, 4) and roi_indices the shape (regions,).",
        rois=rois,
        roi_indices=indices,
    )
    if not scale > 0:
        raise TypeError(f"spatial_scale must be a positive number, not {scale!r}")
    scaled = ops.cast(ops.stop_gradient(rois), _REAL) * float(scale)
    corners = [ops.slice_axis(scaled, 1, i, i + 1) for i in range(4)]
    rows, columns = map(
        _Extent, corners[:2], corners[2:], x.shape[2:], per_axis(outsize, 2, "outsize")
    )
    return x, ops.cast(ops.check_range(indices, 0, len(x), "roi index"), INDEX), rows, columns


@operation
class RegionArgmax(OnHost):
    """(x, images, top, bottom, left, right) -> each bin's first maximum in flat `x`, or else -1."""

    def infer(self, x: Any, images: Any, top: Any, bottom: Any, left: Any, right: Any) -> Spec:
        return Spec((top.shape[0], x.shape[1], top.shape[1], left.shape[1]), INDEX)

    def by_routines(self, x: Any, *bins: Any) -> Value:
        routine = library("images.region_argmax", "wrrrrr", 20)
        return call(routine, [widened(x), *bins], self.infer(x, *bins))[0]


@operation
class AlignWeights(OnHost):
    """(start, stop) -> (regions, bins, pixels), for bins that have about one point a pixel."""

    bins: int
    size: int
    sized = ("bins", "size")
    may_fail = True

    def infer(self, start: Any, stop: Any) -> Spec:
        return Spec((start.shape[0], self.bins, self.size), _REAL)

    def by_routines(self, *ends: Any) -> Value:
        return call(library("images.align_weights"), ends, self.infer(*ends), may_fail=True)[0]


@operation
class BestPoints(OnHost):
    """(x, images, corners) -> the row and column of each bin's largest point, or else -1."""

    bins: tuple[int, int]
    counts: tuple[int, int]
    """The points along each axis of a bin. 0 stands for about one a pixel."""
    may_fail = True

    def infer(self, x: Any, images: Any, corners: Any) -> Spec:
        return Spec((images.shape[0], x.shape[1], *self.bins, 2), _REAL)

    def by_routines(self, x: Any, *regions: Any) -> Value:
        operands = [widened(x), *regions, *[ops.full((), n, x, INDEX) for n in self.counts]]
        routine = library("images.best_points", "wrrww", 40)
        return call(routine, operands, self.infer(x, *regions), may_fail=True)[0]


@operation
class RegionSums(Looped):
    """(x, images, rows, columns) -> each bin's pixels, weighed by (regions, bins, pixels) twice."""

    def infer(self, x: Any, images: Any, rows: Any, columns: Any) -> Spec:
        return Spec((images.shape[0], x.shape[1], rows.shape[1], columns.shape[1]), x.dtype)

    def expand(self, x: Any, images: Any, rows: Any, columns: Any) -> Value:
        chosen = ops.equal(
            ops.reshape(images, (images.shape[0], 1, 1, 1)),
            ops.reshape(Iota(x.shape[0], INDEX)(x), (x.shape[0], 1)),
        )
        rows = ops.reshape(rows, (*rows.shape[:2], 1, rows.shape[2]))
        partial = ops.contract("rinh,nchw->ricw", ops.where(chosen, rows, 0), x)
        return ops.contract("ricw,rjw->rcij", partial, columns)

    def by_routines(self, x: Any, *bins: Any) -> Value:
        count, channels, *grid = self.infer(x, *bins).shape
        operands, result = [ops.transpose(x, _LAST), *bins], ((count, *grid, channels), x.dtype)
        (y,) = call(library("images.region_sums", "wrrr", 4), operands, result)
        return ops.transpose(y, _FIRST)

    def gradient_by_routines(self, wrt: int, gy: Any, x: Any, *bins: Any) -> Value:
        operands = [ops.transpose(gy, _LAST), *bins, Iota(x.shape[0], INDEX)(gy)]
        result = tuple([x.shape[axis] for axis in _LAST]), x.dtype
        (gx,) = call(library("images.region_spread", "wwwwr", 4), operands, result)
        return ops.transpose(gx, _FIRST)

    def vjp(self, wrt: int, gy: Any, y: Any, *operands: Any) -> Value | None:
        return None if wrt else super().vjp(wrt, gy, y, *operands)


def _max_pool(
    x: Variable, images: Value, rows: _Extent, columns: _Extent, inclusive: bool, empty: float
) -> Variable:
    edges = [
        ops.cast(edge, INDEX) for extent in (rows, columns) for edge in extent.edges(inclusive)
    ]
    found = RegionArgmax()(x, images, *edges)
    return ops.where(ops.less(found, 0), empty, ops.take(ops.reshape(x, (x.size,)), found))


def _weighted_sums(x: Variable, images: Value, rows: Value, columns: Value) -> Variable:
    """Weigh each bin's pixels by the product of two (regions, bins, pixels) arrays."""
    wide = widened(x)
    weights = [ops.cast(v, wide.dtype) for v in (rows, columns)]
    return ops.cast(RegionSums()(wide, images, *weights), x.dtype)


def roi_max_pooling_2d(
    x: VariableLike,
    rois: VariableLike,
    roi_indices: VariableLike,
    outsize: Sizes,
    spatial_scale: float,
) -> Variable:
    """Return the maximum of each bin of whole pixels, or -inf for a bin outside the image."""
    return _max_pool(*_regions(x, rois, roi_indices, outsize, spatial_scale), False, -math.inf)


def roi_pooling_2d(
    x: VariableLike, rois: VariableLike, outh: int, outw: int, spatial_scale: float
) -> Variable:
    """Max-pool regions of (image, x_min, y_min, x_max, y_max), ends included. Empty bins give 0."""
    rois = as_variable(rois)
    fix = "give rois the shape (regions, 5)."
    require(rois.shape[1:] == (5,), "a region is an index and four coordinates.", fix, rois=rois)
    images, left, top, right, bottom = separate(ops.stop_gradient(rois), 1)
    corners = ops.concat([ops.reshape(v, (len(v), 1)) for v in (top, left, bottom, right)], 1)
    regions = _regions(x, corners, ops.cast(images, INDEX), (outh, outw), spatial_scale)
    return _max_pool(*regions, True, 0)


def roi_average_pooling_2d(
    x: VariableLike,
    rois: VariableLike,
    roi_indices: VariableLike,
    outsize: Sizes,
    spatial_scale: float,
) -> Variable:
    """Return the mean of each bin of whole pixels, or 0 for a bin outside the image."""
    x, images, *extents = _regions(x, rois, roi_indices, outsize, spatial_scale)
    weights = []
    for extent in extents:
        low, high = (ops.reshape(edge, (*edge.shape, 1)) for edge in extent.edges())
        pixels = Iota(extent.size, _REAL)(x)
        inside = ops.bitwise_and(ops.less_equal(low, pixels), ops.less(pixels, high))
        weights.append(ops.where(inside, 1 / ops.maximum(high - low, 1), 0))
    return _weighted_sums(x, images, *weights)


def _sample_counts(ratio: Any) -> list[int]:
    """0 stands for about one point a pixel."""
    pair = ratio if isinstance(ratio, tuple | list) else (ratio, ratio)
    counts = [0 if count is None else per_axis(count, 1, "sampling_ratio")[0] for count in pair]
    if max(counts) > MAX_SAMPLES:
        raise ValueError(
            f"a bin would need {max(counts)} samples along an axis; the most is {MAX_SAMPLES}"
        )
    return counts


def roi_average_align_2d(
    x: VariableLike,
    rois: VariableLike,
    roi_indices: VariableLike,
    outsize: Sizes,
    spatial_scale: float,
    sampling_ratio: Any = None,
) -> Variable:
    """Return the mean of `sampling_ratio` interpolated points along each axis of each bin.

    By default there is about one point a pixel.
    """
    x, images, *extents = _regions(x, rois, roi_indices, outsize, spatial_scale)
    weights = []
    for extent, count in zip(extents, _sample_counts(sampling_ratio), strict=True):
        if not count:
            weights.append(AlignWeights(extent.bins, extent.size)(extent.start, extent.stop))
            continue
        points, shares = (ops.reshape(v, (*v.shape, 1)) for v in extent.samples(count))
        nearness = ops.maximum(1 - abs(points - Iota(extent.size, _REAL)(x)), 0)
        weights.append(ops.sum(nearness * shares, 2))
    return _weighted_sums(x, images, *weights)


def _at_best_points(
    x: Variable, images: Variable, extents: list[_Extent], counts: list[int]
) -> Variable:
    (top, bottom, _, tall), (left, right, _, wide) = extents
    corners = ops.concat([top, left, bottom, right], 1)
    points = BestPoints((tall, wide), (counts[0], counts[1]))(x, images, corners)
    rows, columns = separate(points, 4)
    planes = ops.reshape(images, (len(images), 1, 1, 1)) * x.shape[1] + ops.iota(rows, 1)
    apart = ops.reshape(x, (len(x) * x.shape[1], 1, *x.shape[2:]))
    values = ops.reshape(interpolate(apart, planes, rows, columns), rows.shape)
    return ops.where(ops.less(rows, 0), -math.inf, values)


def roi_max_align_2d(
    x: VariableLike,
    rois: VariableLike,
    roi_indices: VariableLike,
    outsize: Sizes,
    spatial_scale: float,
    sampling_ratio: Any = None,
) -> Variable:
    """Return the maximum over `roi_average_align_2d`'s points, or -inf if all lie outside."""
    x, images, *extents = _regions(x, rois, roi_indices, outsize, spatial_scale)
    if 0 in (counts := _sample_counts(sampling_ratio)):
        return _at_best_points(x, images, extents, counts)
    down, across = map(_Extent.samples, extents, counts)
    # The axes are (regions, bin row, bin column, sample row, sample column).
    rows, row_shares = (ops.reshape(v, (*v.shape[:2], 1, v.shape[2], 1)) for v in down)
    columns, column_shares = (
        ops.reshape(v, (len(v), 1, v.shape[1], 1, v.shape[2])) for v in across
    )
    values = interpolate(x, ops.reshape(images, (len(images), 1, 1, 1, 1)), rows, columns)
    used = ops.reshape(ops.less(0, row_shares * column_shares), (*values.shape[:5], 1))
    shape = (*values.shape[:3], math.prod(values.shape[3:5]), x.shape[1])
    values = ops.reshape(ops.where(used, values, -math.inf), shape)
    first = ops.reshape(ops.argmax(values, 3), (*shape[:3], 1, shape[4]))
    best = ops.sum(ops.where(ops.equal(ops.iota(values, 3), first), values, 0), 3)
    return ops.transpose(best, (0, 3, 1, 2))
