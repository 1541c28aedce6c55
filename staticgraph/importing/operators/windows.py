"""Convolution and pooling, with ONNX's uneven padding."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.functions.arguments import require, widened
from staticgraph.functions.conv.convolution_ops import Convolution, Deconvolution
from staticgraph.functions.conv.pooling import AveragePooling, MaxPooling, MaxPoolingIndices
from staticgraph.functions.conv.sliding import as_images, per_axis
from staticgraph.importing.operators.reductions import root
from staticgraph.importing.operators.table import along, operator
from staticgraph.ir import Value, elementwise, ops
from staticgraph.ir.spec import INDEX
from staticgraph.support.arrays import Shape

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
Pads = tuple[tuple[int, int], ...]


class Geometry(NamedTuple):
    """The settings of a `Sliding` operation."""

    size: Shape
    window: Shape
    strides: Shape
    dilations: Shape
    pads: Pads

    @classmethod
    def of(cls, x: Value, window: Any, strides: Any, dilations: Any, pads: Any) -> Geometry:
        rank = as_images(x, "a sliding window").ndim - 2
        widths = per_axis(pads or 0, 2 * rank, "pads", least=0)
        return cls(
            x.shape[2:],
            per_axis(window, rank, "kernel_shape"),
            per_axis(strides or 1, rank, "strides"),
            per_axis(dilations or 1, rank, "dilations"),
            tuple(zip(widths[:rank], widths[rank:], strict=True)),
        )

    @property
    def axes(self) -> list[tuple[int, int, int, tuple[int, int]]]:
        """For each: its size, the pixels that a window spans, the stride and the padding."""
        spans = [(k - 1) * d + 1 for k, d in zip(self.window, self.dilations, strict=True)]
        return list(zip(self.size, spans, self.strides, self.pads, strict=True))

    def padded(self, auto_pad: str) -> Geometry:
        if not auto_pad.startswith("SAME"):
            return self
        totals = [max((n - 1) // s * s + span - n, 0) for n, span, s, _ in self.axes]
        return self._replace(pads=tuple([_halves(total, auto_pad) for total in totals]))

    def rounded_up(self, ceil_mode: int) -> Geometry:
        """Pad for one more window, if pixels are left over and it starts before the padding."""
        pads = []
        for n, span, s, (before, after) in self.axes:
            last = -((span - n - before - after) // s) * s
            is_added = ceil_mode and last < n + before
            pads.append((before, max(after, last + span - n - before) if is_added else after))
        return self._replace(pads=tuple(pads))

    def checked(self) -> Geometry:
        if any([n < 1 or n + sum(pad) < span for n, span, _, pad in self.axes]):
            summary = f"a window of {self.window} does not fit an image of size {self.size}."
            raise ShapeError(
                summary, cause=f"the padding is {self.pads}.", fix="enlarge the input."
            )
        return self


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def _require_fit(x: Value, W: Value, b: Value, inputs: int, outputs: int, group: int) -> None:
    fits = x.shape[1] == inputs and group > 0 and W.shape[0] % group == 0 and x.dtype == W.dtype
    fits = fits and (b is None or (b.shape, b.dtype) == ((outputs,), x.dtype))
    summary = f"a convolution in {group} groups does not fit its weights."
    require(fits, summary, f"give it {inputs} channels of {W.dtype}.", x=x, W=W)


@operator("Conv", auto_pad=AUTO_PADS)
def convolution(
    x: Value,
    W: Value,
    b: Value = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Value:
    geometry = Geometry.of(x, W.shape[2:], strides, dilations, pads).padded(auto_pad).checked()
    _require_fit(x, W, b, W.shape[1] * group, W.shape[0], group)
    return Convolution(*geometry, group)(x, W, *([] if b is None else [b]))


@operator("ConvTranspose", auto_pad=AUTO_PADS)
def deconvolution(
    x: Value,
    W: Value,
    b: Value = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Value:
    geometry, rank = Geometry.of(x, W.shape[2:], strides, dilations, pads), x.ndim - 2
    _require_fit(x, W, b, W.shape[0], W.shape[1] * group, group)
    extras, whole, crops = per_axis(output_padding or 0, rank, "output_padding", 0), [], []
    for axis, (n, span, s, crop) in enumerate(geometry.axes):
        whole.append((n - 1) * s + span)
        if output_shape or auto_pad.startswith("SAME"):
            total = (
                whole[-1] + extras[axis] - (output_shape[axis - rank] if output_shape else n * s)
            )
            crop = _halves(total, auto_pad) if total >= 0 else (0, total)
        crops.append((crop[0], crop[1] - extras[axis]))
    if min(map(min, crops)) >= 0:
        size = tuple([n - sum(crop) for n, crop in zip(whole, crops, strict=True)])
        geometry = geometry._replace(size=size, pads=tuple(crops)).checked()
        return Deconvolution(*geometry, group)(x, W, *([] if b is None else [b]))
    geometry = geometry._replace(size=tuple(whole), pads=((0, 0),) * rank).checked()
    y = Deconvolution(*geometry, group)(x, W)
    y = ops.pad(y, [(-before, -after) for before, after in crops])
    return y if b is None else y + along(b, 1, x.ndim)


@operator("MaxPool", most_outputs=2, auto_pad=AUTO_PADS)
def max_pool(
    x: Value,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
    outputs: int,
) -> Any:
    images = x if x.dtype.kind == "f" else ops.cast(x, np.float32)
    geometry = Geometry.of(images, kernel_shape, strides, dilations, pads).padded(auto_pad)
    pool = MaxPooling(*geometry.rounded_up(ceil_mode).checked())
    y = pool(images)
    if outputs == 1:
        return ops.cast(y, x.dtype)
    taps = ops.cast(pool.sibling(MaxPoolingIndices)(images, y), INDEX)
    places = (ops.iota(y, 0) * x.shape[1] + ops.iota(y, 1)) * math.prod(pool.size)
    for axis, (before, _) in enumerate(pool.pads):
        tap = elementwise.remainder(taps // math.prod(pool.window[axis + 1 :]), pool.window[axis])
        pixel = ops.iota(y, axis + 2) * pool.strides[axis] + tap * pool.dilations[axis] - before
        faster = pool.size[:axis] if storage_order else pool.size[axis + 1 :]
        places = places + pixel * math.prod(faster)
    return ops.cast(y, x.dtype), places


@operator("AveragePool", auto_pad=AUTO_PADS)
def average_pool(
    x: Value,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Value:
    declared = Geometry.of(x, kernel_shape, strides, dilations, pads).padded(auto_pad)
    geometry = declared.rounded_up(ceil_mode).checked()
    y = AveragePooling(*geometry)(x)
    counted = declared.pads if count_include_pad else ((0, 0),) * len(declared.pads)
    if counted == geometry.pads:
        return y
    ones = ops.pad(ops.full((1, 1, *geometry.size), 1, x), counted, 1.0)
    pairs = zip(geometry.pads, counted, strict=True)
    rest = tuple([(before - own[0], after - own[1]) for (before, after), own in pairs])
    return y / AveragePooling(*geometry._replace(size=ones.shape[2:], pads=rest))(ones)


@operator("LpPool", auto_pad=AUTO_PADS)
def lp_pool(
    x: Value,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    p: int = 2,
    pads: Any = None,
    strides: Any = None,
) -> Value:
    geometry = Geometry.of(x, kernel_shape, strides, dilations, pads).padded(auto_pad)
    mean = AveragePooling(*geometry.rounded_up(ceil_mode).checked())(abs(widened(x)) ** p)
    return ops.cast(root(mean * math.prod(geometry.window), p), x.dtype)
