"""Operators that read, change or fill shapes, and those on sequences, which are lists."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from staticgraph import functions as F
from staticgraph.importing.operators.table import DTYPES, beside, broadcast_shapes, operator, single
from staticgraph.ir import Value, ops
from staticgraph.ir.sources import Iota


@operator("Identity", as_given="x", on_sizes=True)
def identity(x: Value) -> Value:
    return x


@operator("staticgraph.Detach", as_given="x", on_sizes=True)
def detach(x: Value) -> Value:
    return x if type(x) in (np.ndarray, list) else ops.stop_gradient(x)


@operator("Shape", as_given="x", on_sizes=True)
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", as_given="x", on_sizes=True)
def size_of(x: Value) -> Value:
    return np.array(x.size, np.int64)


@operator("Reshape", settings="shape", on_sizes=True)
def reshape(x: Value, shape: list[int], *, allowzero: int = 0) -> Value:
    if not allowzero:
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    return ops.reshape(x, shape)


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", settings="axes", on_sizes=True)
def squeeze(x: Value, axes: Any = None) -> Value:
    if axes is None:
        return ops.reshape(x, [size for size in x.shape if size != 1])
    dropped = ops.normalize_axes(axes, x)
    if any([x.shape[axis] != 1 for axis in dropped]):
        raise ValueError(f"the axes {axes} of the shape {x.shape} do not all have the size 1")
    return ops.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze", settings="axes", on_sizes=True)
def unsqueeze(x: Value, axes: Any) -> Value:
    shape = list(x.shape)
    for axis in ops.normalize_axes(axes, x, len(axes) if type(axes) is list else 1):
        shape.insert(axis, 1)
    return ops.reshape(x, shape)


@operator("Transpose", on_sizes=True)
def transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    return ops.transpose(x, perm)


@operator("Concat", on_sizes=True)
def concat(*parts: Value, axis: int) -> Value:
    if type(parts[0]) is np.ndarray:
        return np.concatenate(parts, axis)
    return ops.concat(parts, axis) if len(parts) > 1 else parts[0]


def _pieces(x: Value, sizes: list[int], axis: int) -> list[Value]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"an axis of {x.shape[axis]} cannot be split into {sizes}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [ops.slice_axis(x, axis, start, stop) for start, stop in edges]


@operator("Split", settings="split", most_outputs=None)
def split_into(
    x: Value, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Value, ...]:
    if not split:
        size = x.shape[axis]
        each = -(-size // outputs)
        split = [max(min(each, size - i * each), 0) for i in range(outputs)]
    return tuple(_pieces(x, split, axis))


@operator("Expand", settings="shape")
def expand(x: Value, shape: list[int]) -> Value:
    return ops.broadcast_to(x, broadcast_shapes(x.shape, shape))


@operator("Tile", settings="repeats")
def tile(x: Value, repeats: list[int]) -> Value:
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = ops.reshape(x, [n for size in x.shape for n in (1, size)])
    copies = ops.broadcast_to(spaced, itertools.chain(*pairs))
    return ops.reshape(copies, map(math.prod, pairs))


@operator("ConstantOfShape", settings="shape")
def constant_of_shape(shape: list[int], *, value: Any = None, like: Value) -> Value:
    value = np.zeros((), np.float32) if value is None else value
    return ops.full(tuple(shape), value.item(), like, value.dtype)


@operator("Range", settings="start limit delta")
def arange(
    start: Any, limit: Any, delta: Any, *, dtype: Any, stash_type: int = 1, like: Value
) -> Value:
    start, limit, delta = single(start), single(limit), single(delta)
    if dtype.kind == "f":
        count = math.ceil(dtype.type(limit - start) / dtype.type(delta))
    else:
        count = -((start - limit) // delta)
    steps = Iota(max(count, 0), np.dtype(np.float64) if dtype.kind == "f" else dtype)(like)
    return ops.cast(steps if (start, delta) == (0, 1) else steps * delta + start, dtype)


@operator("EyeLike", dtype=DTYPES)
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    is_on = ops.equal(ops.iota(x, 1) - ops.iota(x, 0), k)
    return ops.cast(is_on, DTYPES[dtype] if dtype else x.dtype)


@operator("Trilu")
def triangle(x: Value, k: Value = None, *, upper: int = 1) -> Value:
    compare = ops.greater_equal if upper else ops.less_equal
    is_kept = compare(ops.iota(x, -1) - ops.iota(x, -2), 0 if k is None else ops.reshape(k, ()))
    return ops.where(is_kept, x, ops.full((), 0, x))


@operator(
    "Pad", settings="pads axes", as_given="fill", mode=("constant", "reflect", "edge", "wrap")
)
def pad(
    x: Value, pads: list[int], fill: Value = None, axes: Any = None, *, mode: str = "constant"
) -> Value:
    widths, half = [(0, 0)] * x.ndim, len(pads) // 2
    for axis, *width in zip(axes or range(x.ndim), pads[:half], pads[half:], strict=True):
        widths[axis] = (width[0], width[1])
    if mode != "constant":
        cropped = ops.pad(x, [(min(before, 0), min(after, 0)) for before, after in widths])
        return F.pad(cropped, [(max(before, 0), max(after, 0)) for before, after in widths], mode)
    if fill is None or not fill.size:
        return ops.pad(x, widths)
    if type(fill) is np.ndarray and float(fill.item()) == fill.item():
        return ops.pad(x, widths, float(fill.item()))
    is_inside = ops.pad(ops.full(x.shape, True, x, bool), widths)
    return ops.where(is_inside, ops.pad(x, widths), ops.reshape(beside(x, fill), ()))


@operator("DepthToSpace", mode=("DCR", "CRD"))
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    c //= b * b
    if mode == "DCR":
        x = ops.transpose(ops.reshape(x, (n, b, b, c, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        x = ops.transpose(ops.reshape(x, (n, c, b, b, h, w)), (0, 1, 4, 2, 5, 3))
    return ops.reshape(x, (n, c, h * b, w * b))


@operator("SpaceToDepth", mode=("DCR", "CRD"))
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    blocks = ops.reshape(x, (n, c, h // b, b, w // b, b))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return ops.reshape(ops.transpose(blocks, order), (n, c * b * b, h // b, w // b))


@operator("SequenceConstruct")
def sequence_of(*items: Value) -> list[Value]:
    return list(items)


@operator("SequenceEmpty", dtype=DTYPES)
def empty_sequence(*, dtype: int = 1) -> list[Value]:
    return []


@operator("SequenceLength")
def sequence_length(items: list[Value]) -> Value:
    return np.array(len(items), np.int64)


@operator("SequenceAt", settings="position")
def sequence_at(items: list[Value], position: Any) -> Value:
    return items[single(position)]


@operator("SequenceInsert", settings="position")
def sequence_insert(items: list[Value], item: Value, position: Any = None) -> list[Value]:
    at = len(items) if position is None else single(position)
    if abs(at) > len(items):
        raise IndexError(f"position {at} is outside a sequence of {len(items)}")
    return [*items[:at], item, *items[at:]]


@operator("SequenceErase", settings="position")
def sequence_erase(items: list[Value], position: Any = None) -> list[Value]:
    items = items.copy()
    del items[-1 if position is None else single(position)]
    return items


@operator("ConcatFromSequence")
def concat_sequence(items: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    return ops.concat([unsqueeze(x, axis) for x in items] if new_axis else items, axis)


@operator("SplitToSequence", settings="split")
def split_to_sequence(
    x: Value, split: Any = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    if type(split) is list:
        return _pieces(x, split, axis)
    size, each = x.shape[axis], split or 1
    pieces = _pieces(x, [min(each, size - start) for start in range(0, size, each)], axis)
    return pieces if keepdims or split else [squeeze(piece, axis) for piece in pieces]
