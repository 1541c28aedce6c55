"""Functions that read images at other places than their pixels."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from staticgraph.core.routine import library
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import on_device_of, require, require_choice, widened
from staticgraph.functions.array.joining import separate
from staticgraph.functions.conv.convolution import convolution_2d
from staticgraph.functions.conv.sliding import Sizes, Unfold, as_images, per_axis
from staticgraph.functions.math.elementwise import clipped
from staticgraph.ir import Composite, Saves, Shape, Spec, Value, operation, ops
from staticgraph.ir.routines import Looped, call
from staticgraph.ir.sizes import larger
from staticgraph.ir.sources import Iota
from staticgraph.ir.spec import INDEX

__all__ = [
    "deformable_convolution_2d_sampler", "resize_images", "shift", "spatial_transformer_grid",
    "spatial_transformer_sampler",
]  # fmt: skip


@operation
class ResizeImages(Composite):
    size: Shape
    mode: str
    align_corners: bool
    saves = Saves.NOTHING
    sized = ("size",)

    def infer(self, x: Any) -> Spec:
        return Spec(x.shape[:2] + self.size, x.dtype)

    def sources(self, old: int, new: int, like: Value) -> list[tuple[Value, Value]]:
        """Return the pixels that each new one reads along an axis, with their weights."""
        index = Iota(new, INDEX)(like)
        if self.mode == "nearest":
            nearest = ops.floor(ops.cast(index, np.float64) * (old / new))
            return [(ops.cast(nearest, INDEX), ops.full((new,), 1, like))]
        # Positions are fractions of integers, so that no rounding picks another pixel.
        if self.align_corners:
            position, unit = index * (old - 1), larger(new - 1, 1)
        else:
            position, unit = ops.maximum(index * (2 * old) + (old - new), 0), 2 * new
        low, rest = position // unit, ops.cast(position % unit, like.dtype) / unit
        return [(low, 1 - rest), (ops.minimum(low + 1, old - 1), rest)]

    def expand(self, x: Any) -> Value:
        y = ops.transpose(widened(x), (2, 3, 0, 1))
        for old, new in zip(x.shape[2:], self.size, strict=True):
            first, *others = (
                ops.take(y, pixels) * ops.reshape(weights, (new, 1, 1, 1))
                for pixels, weights in self.sources(old, new, y)
            )
            y = ops.transpose(sum(others, first), (1, 0, 2, 3))
        return ops.cast(ops.transpose(y, (2, 3, 0, 1)), x.dtype)

    def matrix(self, old: int, new: int, like: Value) -> Value:
        first, *others = (
            ops.where(ops.equal(ops.reshape(Iota(old, INDEX)(like), (old, 1)), pixels), weights, 0)
            for pixels, weights in self.sources(old, new, like)
        )
        return sum(others, first)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        # Two matrix products are faster than a scatter.
        gy = widened(gy)
        rows, columns = map(self.matrix, x.shape[2:], self.size, (gy, gy))
        gx = ops.contract("ncij,wj->nciw", gy, columns)
        return ops.cast(ops.contract("nciw,hi->nchw", gx, rows), x.dtype)


def resize_images(
    x: VariableLike, output_shape: Sizes, *, mode: str = "bilinear", align_corners: bool = True
) -> Variable:
    """Resize (batch, channels, height, width) images by 'bilinear' or 'nearest' interpolation.

    With `align_corners`, the centres of the corner pixels stay in place; otherwise the edges do.

    Args:
        x: (batch, channels, height, width).
        output_shape: The new height and width.
        mode: 'bilinear' or 'nearest'.
        align_corners: True by default, unlike PyTorch's.

    Shape of the result:
        (batch, channels, *output_shape).

    >>> F.resize_images(np.float32([[[[0, 3]]]]), (1, 4)).array.round(2)
    array([[[[0., 1., 2., 3.]]]], dtype=float32)
    """
    require_choice("mode", mode, "bilinear", "nearest")
    x = as_images(x, "resize_images", 2)
    require(0 not in x.shape[2:], "an image has no pixels.", "leave empty images out.", x=x)
    return ResizeImages(per_axis(output_shape, 2, "output_shape"), mode, bool(align_corners))(x)


def interpolate(x: Variable, images: Value, rows: Value, columns: Value) -> Variable:
    """Read `x[images, :, rows, columns]` between pixels, with channels last and zeros outside."""
    padded = ops.transpose(ops.pad(x, [(1, 2), (1, 2)]), (0, 2, 3, 1))
    count, height, width, channels = padded.shape
    table = ops.reshape(padded, (count * height * width, channels))
    neighbours = []
    for position, size in ((rows, x.shape[2]), (columns, x.shape[3])):
        position = clipped(position, -1, size)
        low = ops.floor(ops.stop_gradient(position))
        rest = ops.cast(ops.reshape(position - low, (*position.shape, 1)), x.dtype)
        low = ops.cast(low, INDEX)
        neighbours.append([(low + 1, 1 - rest), (low + 2, rest)])
    first, *others = (
        ops.take(table, (images * height + row) * width + column) * (down * across)
        for (row, down), (column, across) in itertools.product(*neighbours)
    )
    return sum(others, first)


@operation
class GridSample(Looped):
    """(x, rows, columns) -> (batch, channels, points), where each image has its own points."""

    def infer(self, x: Any, rows: Any, columns: Any) -> Spec:
        return Spec((*x.shape[:2], rows.shape[1]), x.dtype)

    def expand(self, x: Any, rows: Any, columns: Any) -> Value:
        return ops.transpose(interpolate(x, ops.iota(rows, 0), rows, columns), (0, 2, 1))

    def by_routines(self, x: Any, rows: Any, columns: Any) -> Value:
        operands = ops.transpose(x, (0, 2, 3, 1)), rows, columns
        result = (*rows.shape, x.shape[1]), x.dtype
        (y,) = call(library("images.grid_sample", "rrr", 4), operands, result)
        return ops.transpose(y, (0, 2, 1))

    def gradient_by_routines(self, wrt: int, gy: Any, x: Any, *points: Any) -> Value:
        operands = ops.transpose(gy, (0, 2, 1)), ops.transpose(x, (0, 2, 3, 1)), *points
        results = [(each.shape, each.dtype) for each in operands[1:]]
        gradients = call(library("images.grid_sample_backward", "rrrr", 4), operands, *results)
        return gradients[wrt] if wrt else ops.transpose(gradients[0], (0, 3, 1, 2))


def _sampled(x: Variable, rows: Variable, columns: Variable) -> Variable:
    """Read each image at its own array of points, to give (batch, channels, ...)."""
    points = [ops.reshape(v, (len(v), math.prod(v.shape[1:]))) for v in (rows, columns)]
    y = ops.cast(GridSample()(widened(x), *points), x.dtype)
    return ops.reshape(y, (*x.shape[:2], *rows.shape[1:]))


def spatial_transformer_grid(theta: VariableLike, output_shape: Sizes) -> Variable:
    """Map a grid over [-1, 1] by (batch, 2, 3) affine matrices, to (batch, 2, height, width)."""
    theta = as_variable(theta)
    fix = "reshape it to (batch, 2, 3)."
    require(theta.shape[1:] == (2, 3), "theta holds one affine matrix a sample.", fix, theta=theta)
    height, width = per_axis(output_shape, 2, "output_shape")
    xs, ys = np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height))
    points = on_device_of(theta, [xs, ys, np.ones_like(xs)], theta.dtype)
    return ops.contract("nck,khw->nchw", theta, points)


def spatial_transformer_sampler(x: VariableLike, grid: VariableLike) -> Variable:
    """Read `x` at the points of `grid`, (batch, 2, height, width), with zeros outside the image.

    Each point is (horizontal, vertical), where -1 and 1 are the centres of the outer pixels.
    """
    x, grid = (as_images(value, "spatial_transformer_sampler", 2) for value in (x, grid))
    fix = f"give grid the shape ({len(x)}, 2, height, width)."
    require(
        grid.shape[:2] == (len(x), 2), "each image needs a grid of points.", fix, x=x, grid=grid
    )
    across, down = separate(widened(grid) + 1, 1)
    rows, columns = down * ((x.shape[2] - 1) / 2), across * ((x.shape[3] - 1) / 2)
    return _sampled(x, rows, columns)


def deformable_convolution_2d_sampler(
    x: VariableLike,
    offset: VariableLike,
    W: VariableLike,
    b: VariableLike | None = None,
    stride: Sizes = 1,
    pad: Sizes = 0,
) -> Variable:
    """Convolve with each tap moved by its own offset, in pixels.

    `offset` is (batch, 2 * kh * kw, out_h, out_w): first every tap's horizontal offset, then its
    vertical one.
    """
    x, offset, W = (as_images(v, "deformable_convolution_2d_sampler", 2) for v in (x, offset, W))
    plain = Unfold.over(x.shape[2:], W.shape[2:], stride, pad)
    shape = (len(x), 2 * math.prod(plain.window), *plain.positions)
    fix = f"give offset the shape {shape}."
    require(
        offset.shape == shape, "each tap needs two offsets at each position.", fix, offset=offset
    )
    offsets = ops.reshape(widened(offset), (len(x), 2, *plain.window, *plain.positions))
    rows, columns = (
        moves
        + ops.cast(
            ops.iota(moves, 1 + axis) + ops.iota(moves, 3 + axis) * plain.strides[axis], moves.dtype
        )
        - plain.pads[axis][0]
        for axis, moves in enumerate(separate(offsets, 1)[::-1])
    )
    taps = _sampled(x, rows, columns)
    taps = ops.reshape(taps, (len(x), math.prod(taps.shape[1:4]), *plain.positions))
    return convolution_2d(taps, ops.reshape(W, (len(W), -1, 1, 1)), b)


def shift(x: VariableLike, ksize: Sizes = 3, dilate: Sizes = 1) -> Variable:
    """Move each of `kh * kw` groups of channels in its own direction. Leftover channels stay."""
    x = as_images(x, "shift", 2)
    window, dilations = per_axis(ksize, 2, "ksize"), per_axis(dilate, 2, "dilate")
    if any(k % 2 == 0 for k in window):
        raise ValueError(f"shift takes an odd ksize, not {ksize}")
    steps = [
        range(-(k // 2) * d, k // 2 * d + 1, d) for k, d in zip(window, dilations, strict=True)
    ]
    moves = list(itertools.product(*steps))
    group = x.shape[1] // len(moves)
    require(group > 0, "shift needs a channel for each direction.", "use a smaller ksize.", x=x)
    moves[len(moves) // 2], moves[-1] = moves[-1], (0, 0)
    bounds = itertools.pairwise([*range(0, group * len(moves), group), x.shape[1]])
    padded = ops.pad(x, [(step[-1], step[-1]) for step in steps])
    parts = []
    for (start, stop), move in zip(bounds, moves, strict=True):
        crop = [(m - step[-1], -m - step[-1]) for step, m in zip(steps, move, strict=True)]
        parts.append(ops.pad(ops.slice_axis(padded, 1, start, stop), crop))
    return ops.concat(parts, 1)
