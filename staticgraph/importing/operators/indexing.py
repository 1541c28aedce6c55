"""Operators that pick elements, or replace them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staticgraph import functions as F
from staticgraph.importing.operators.table import beside, operator, read, single
from staticgraph.ir import Value, ops
from staticgraph.ir.boxes import cut, whole_box
from staticgraph.ir.movement import Slice
from staticgraph.ir.puts import Put
from staticgraph.ir.sources import Iota
from staticgraph.ir.spec import INDEX


@operator("Slice", settings="starts ends axes steps", on_sizes=True)
def slice_of(x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    box = list(whole_box(x.shape))
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards from before the first element, Python takes none, and ONNX the first.
        start = max(start, -x.shape[axis]) if step < 0 else start
        box[axis] = cut(box[axis], slice(start, end, step))
    return Slice(tuple(box))(x)


def take(x: Value, indices: Value, axis: int) -> Value:
    """`numpy.take`, for indices that are in range."""
    others, rank = [i for i in range(x.ndim) if i != axis], indices.ndim
    y = ops.take(ops.transpose(x, [axis, *others]), indices)
    return ops.transpose(y, [*range(rank, rank + axis), *range(rank), *range(rank + axis, y.ndim)])


@operator("Gather", as_given="indices", on_sizes=True)
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    if type(x) is np.ndarray:
        return x.take(indices, axis)
    axis = ops.normalize_axis(axis, x)
    if type(indices) is np.ndarray and not indices.shape:
        return x[(*[slice(None)] * axis, int(indices))]
    return take(x, ops.wrap_indices(beside(x, indices), x.shape[axis]), axis)


def _flat_places(x: Value, indices: Value, axis: int) -> Value:
    """Return the positions in the flattened `x` that indices along one axis name."""
    axis = ops.normalize_axis(axis, x)
    sizes = enumerate(zip(indices.shape, x.shape, strict=True))
    if any(given > size for other, (given, size) in sizes if other != axis):
        raise IndexError(f"indices of shape {indices.shape} reach outside the shape {x.shape}")
    places = ops.wrap_indices(indices, x.shape[axis]) * math.prod(x.shape[axis + 1 :])
    for other in range(x.ndim):
        if other != axis:
            places = places + ops.iota(indices, other) * math.prod(x.shape[other + 1 :])
    return places


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(ops.reshape(x, (x.size,)), _flat_places(x, indices, axis))


def _rows(x: Value, indices: Value, batch_axes: int = 0) -> tuple[Value, Value]:
    """Return `x` as a table, and the row that each tuple along the last axis names."""
    depth = batch_axes + indices.shape[-1]
    rows = ops.full(indices.shape[:-1], 0, x, INDEX)
    for axis in range(depth):
        size = x.shape[axis]
        if axis < batch_axes:
            rows = rows * size + (ops.iota(rows, axis) if size > 1 else 0)
        else:
            rows = rows * size + ops.wrap_indices(indices[..., axis - batch_axes], size)
    return ops.reshape(x, (math.prod(x.shape[:depth]), *x.shape[depth:])), rows


@operator("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return ops.take(*_rows(x, indices, batch_dims))


def _scattered(table: Value, rows: Value, updates: Value, reduction: str) -> Value:
    updates = ops.reshape(updates, (rows.size, *table.shape[1:]))
    rows, count = ops.reshape(rows, (rows.size,)), table.shape[0]
    if not rows.size:
        return table
    if reduction == "add":
        return table + ops.scatter_add(updates, rows, count)
    # A write has no gradient, so it only finds the update that each row ends with.
    nowhere = ops.full((count,), -1, table, INDEX)
    last = Put(whole_box((count,)), (0,))(nowhere, ops.iota(rows, 0), rows)
    is_kept = ops.reshape(ops.less(last, 0), (count, *[1] * (table.ndim - 1)))
    return ops.where(is_kept, table, ops.take(updates, ops.maximum(last, 0)))


@operator("ScatterElements", reduction=("none", "add"))
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    flat, places = ops.reshape(x, (x.size,)), _flat_places(x, indices, axis)
    return ops.reshape(_scattered(flat, places, updates, reduction), x.shape)


@operator("ScatterND", reduction=("none", "add"))
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return ops.reshape(_scattered(*_rows(x, indices), updates, reduction), x.shape)


@operator("OneHot", settings="depth")
def one_hot(indices: Value, depth: Any, values: Value, *, axis: int = -1) -> Value:
    depth, axis = int(single(depth)), ops.normalize_axis(axis, indices, extra=1)
    before, after = indices.shape[:axis], indices.shape[axis:]
    indices = ops.reshape(ops.cast(indices, INDEX), (*before, 1, *after))
    indices = ops.where(ops.less(indices, 0), indices + depth, indices)
    classes = ops.reshape(Iota(depth, INDEX)(indices), (depth, *[1] * len(after)))
    return ops.where(ops.equal(indices, classes), values[1], values[0])


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    shape = [size if axis == batch_axis else 1 for axis, size in enumerate(x.shape)]
    lengths = ops.check_range(lengths, 0, x.shape[time_axis] + 1, "length")
    lengths, time = ops.reshape(ops.cast(lengths, INDEX), shape), ops.iota(x, time_axis)
    return F.take_along_axis(x, ops.where(time < lengths, lengths - 1 - time, time), time_axis)


@operator("TopK", settings="k", most_outputs=2)
def top_k(x: Value, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    return F.topk(x, single(k), axis, bool(largest))


@operator("NonZero", as_given="x")
def nonzero(x: Value) -> Value:
    return np.argwhere(read(x)).T if x.size else np.empty((x.ndim, 0), INDEX)


@operator("Compress", settings="condition")
def compress(x: Value, condition: list[bool], *, axis: int | None = None) -> Value:
    x = ops.reshape(x, (x.size,)) if axis is None else x
    return gather(x, np.flatnonzero(condition), axis=axis or 0)


@operator("NonMaxSuppression", settings="boxes scores most overlap least", center_point_box=(0, 1))
def non_max_suppression(
    boxes: Any,
    scores: Any,
    most: Any = None,
    overlap: Any = None,
    least: Any = None,
    *,
    center_point_box: int = 0,
) -> Value:
    most, overlap, chosen = single(most) or 0, single(overlap) or 0, []
    for sample, listed in enumerate(boxes):
        a, b = np.split(np.array(listed, np.float32).reshape(-1, 4), 2, axis=1)
        corners = np.stack([a - b / 2, a + b / 2] if center_point_box else [a, b])
        low, high = corners.min(0), corners.max(0)
        areas = (high - low).prod(1)
        for label, own in enumerate(np.array(scores[sample])):
            left = np.argsort(-own, kind="stable")
            left = left if least is None else left[own[left] > single(least)]
            for _ in range(min(most, len(left))):
                if not len(left):
                    break
                best, left = left[0], left[1:]
                chosen.append((sample, label, best))
                sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
                shared = sides.clip(0).prod(1)
                union = areas[best] + areas[left] - shared
                left = left[shared / np.where(shared > 0, union, 1) <= overlap]
    return np.array(chosen, INDEX).reshape(-1, 3)
