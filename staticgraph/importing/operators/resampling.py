"""`Resize`, as lookups along one axis at a time, and `GridSample`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph import functions as F
from staticgraph.functions.arguments import widened
from staticgraph.importing.operators.indexing import take
from staticgraph.importing.operators.table import along, beside, operator
from staticgraph.ir import Array, Value, elementwise, ops
from staticgraph.ir.spec import INDEX

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_TRANSFORMS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip


def _sources(transform: str, old: int, new: int, scale: float, crop: Any) -> Array:
    """Return where along the old axis each new pixel lies."""
    at = np.arange(new, dtype=np.float64)
    if transform == "align_corners":
        return at * (old - 1) / max(new - 1, 1)
    if transform == "tf_crop_and_resize":
        shares = at / (new - 1) if new > 1 else at + 0.5
        return (crop[0] + shares * (crop[1] - crop[0])) * (old - 1)
    if transform == "asymmetric" or (transform == "pytorch_half_pixel" and new == 1):
        return at / scale
    offset = (old - new / scale) / 2 if transform == "half_pixel_symmetric" else 0
    return (at + 0.5) / scale + offset - (0 if transform == "tf_half_pixel_for_nn" else 0.5)


def _cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _nearest(x: Value, axis: int, pixels: Array) -> Value:
    times = len(pixels) // x.shape[axis]
    if np.array_equal(pixels, np.arange(x.shape[axis]).repeat(times)):
        return F.repeat(x, times, axis) if times != 1 else x
    return take(x, beside(x, pixels), axis)


def _blended(x: Value, axis: int, pixels: Array, weights: Array) -> Value:
    """Both tables have a row for each tap, and a column for each new pixel."""
    terms = [
        take(x, beside(x, row), axis) * along(beside(x, shares.astype(x.dtype)), axis, x.ndim)
        for row, shares in zip(pixels, weights, strict=True)
    ]
    return functools.reduce(elementwise.add, terms)


def _scales_and_sizes(old: list[int], scales: Any, sizes: Any, policy: str) -> tuple[Any, Any]:
    if not sizes:  # In float32, 0.7 times 10 is still 7.
        return scales, [
            int(np.float32(s) * np.float32(n)) for s, n in zip(scales, old, strict=True)
        ]
    scales = [1 if new == n else new / n for new, n in zip(sizes, old, strict=True)]
    if policy == "stretch":
        return scales, sizes
    scale = (min if policy == "not_larger" else max)(scales)
    return [scale] * len(old), [int(scale * n + 0.5) for n in old]


@operator(
    "Resize",
    settings="roi scales sizes",
    mode=("nearest", "linear", "cubic"),
    nearest_mode=_ROUNDINGS,
    coordinate_transformation_mode=_TRANSFORMS,
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def resize(
    x: Value,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    axes = [ops.normalize_axis(axis, x) for axis in axes or range(x.ndim)]
    olds = [x.shape[axis] for axis in axes]
    is_sized = bool(sizes)  # Otherwise the scales have float32's precision.
    scales, sizes = _scales_and_sizes(olds, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    roi = roi if crops and roi else [0] * len(axes) + [1] * len(axes)
    y = x if mode == "nearest" else ops.cast(x, np.promote_types(x.dtype, np.float32))
    for i, (axis, old, new, scale) in enumerate(zip(axes, olds, sizes, scales, strict=True)):
        crop = roi[i :: len(axes)]
        if scale == 1 and crop == [0, 1]:
            continue
        at = _sources(coordinate_transformation_mode, old, new, scale, crop)
        if mode == "nearest":
            # A scale such as 1.7 is rounded, which must not move a pixel off a whole or half place.
            exact, error = np.rint(2 * at) / 2, 1e-9 if is_sized else 6e-8 * (abs(at) + 1)
            pixels = _ROUNDINGS[nearest_mode](np.where(abs(at - exact) <= error, exact, at))
            y = _nearest(y, axis, pixels.clip(0, old - 1).astype(INDEX))
        else:
            squeeze = min(scale, 1) if antialias else 1
            reach = math.ceil((1 if mode == "linear" else 2) / squeeze)
            pixels = np.floor(at) + np.arange(1 - reach, reach + 1)[:, None]
            distance = abs(pixels - at) * squeeze
            weights = (
                (1 - distance).clip(0) if mode == "linear" else _cubic(distance, cubic_coeff_a)
            )
            weights *= (pixels >= 0) & (pixels < old) if exclude_outside else 1
            weights /= np.where(weights.any(0), weights.sum(0), 1)
            y = _blended(y, axis, pixels.clip(0, old - 1).astype(INDEX), weights)
        if crops:
            is_inside = along(beside(y, (at >= 0) & (at <= old - 1)), axis, y.ndim)
            y = ops.where(is_inside, y, ops.full((), extrapolation_value, y))
    if x.dtype.kind in "iu" and mode != "nearest":
        y = F.clip(ops.rint(y), float(np.iinfo(x.dtype).min), float(np.iinfo(x.dtype).max))
    return ops.cast(y, x.dtype)


def _taps(at: Value, size: int, mode: str, padding: str, aligned: int) -> list[tuple[Value, ...]]:
    """Return each pixel that a coordinate from -1 to 1 meets, its weight, and if it is inside."""
    low, span = (0, size - 1) if aligned else (-0.5, size)
    at = (at + 1) * (span / 2) + low
    if padding == "reflection" and span:
        at = low + span - abs(elementwise.remainder(at - low, 2 * span) - span)
    at = F.clip(at, *((-2.0, size + 1.0) if padding == "zeros" else (0.0, size - 1.0)))
    first = ops.rint(at) if mode == "nearest" else ops.floor(at)
    shares = [ops.full((), 1, at)] if mode == "nearest" else [1 - (at - first), at - first]
    taps = []
    for step, share in enumerate(shares):
        pixel = ops.cast(first, INDEX) + step
        inside = ops.minimum(ops.maximum(pixel, 0), size - 1)
        taps.append((inside, share, ops.equal(pixel, inside)))
    return taps


@operator(
    "GridSample",
    mode=("linear", "bilinear", "nearest"),
    padding_mode=("zeros", "border", "reflection"),
)
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    size, rank = x.shape[2:], x.ndim - 2
    wide = ops.cast(x, np.promote_types(x.dtype, np.float32))
    table = ops.reshape(F.moveaxis(wide, 1, -1), (x.shape[0] * math.prod(size), x.shape[1]))
    axes = [
        _taps(widened(grid)[..., rank - 1 - axis], n, mode, padding_mode, align_corners)
        for axis, n in enumerate(size)
    ]
    terms = []
    for corner in itertools.product(*axes):
        pixels, shares, are_inside = zip(*corner, strict=True)
        rows = ops.iota(pixels[0], 0)
        for pixel, n in zip(pixels, size, strict=True):
            rows = rows * n + pixel
        weight = functools.reduce(elementwise.multiply, shares)
        is_inside = functools.reduce(ops.bitwise_and, are_inside)[..., None]
        terms.append(
            ops.where(is_inside, ops.take(table, rows), 0) * ops.cast(weight, wide.dtype)[..., None]
        )
    return ops.cast(F.moveaxis(functools.reduce(elementwise.add, terms), -1, 1), x.dtype)
