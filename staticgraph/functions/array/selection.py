"""Functions that pick elements by position, or add to them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.errors import InvalidType, also, explained
from staticgraph.functions.arguments import as_labels, on_device_of, require, wrapped_indices
from staticgraph.functions.array.shapes import as_tuple, flatten, materialized, moveaxis
from staticgraph.ir import Value, concrete, ops
from staticgraph.ir.op import strides_of
from staticgraph.support.configuration import config

__all__ = [
    "as_strided", "diagonal", "get_item", "permutate", "repeat", "scatter_add", "select_item",
]  # fmt: skip


def get_item(x: VariableLike, slices: Any) -> Variable:
    """Return `x[slices]`, by NumPy's rules. A boolean mask makes a decorated call read it."""
    return as_variable(x)[slices]


def select_item(x: VariableLike, t: VariableLike) -> Variable:
    """Return `x[i, t[i]]` for each row `i`."""
    x, t = as_variable(x), as_labels("select_item", t)
    require(
        x.ndim == 2 and t.shape == x.shape[:1],
        "select_item takes a matrix and one column number for each row.",
        "give x the shape (batch, items) and t the shape (batch,).",
        x=x,
        t=t,
    )
    return ops.take(flatten(x), ops.iota(t, 0) * x.shape[1] + wrapped_indices(t, x.shape[1]))


def scatter_add(a: VariableLike, slices: Any, b: VariableLike) -> Variable:
    """Return a copy of `a` with `b` added to `a[slices]`. Repeated indices add up."""
    a, b = as_variable(a), as_variable(b)
    if getattr(slices, "shape", ()) and slices.dtype.kind in "iu" and a.shape:
        table, positions = a, ops.wrap_indices(slices, len(a))  # Whole rows at a time.
    else:
        if (
            isinstance(slices, tuple)
            and sum(x is not None and x is not ... for x in slices) > a.ndim
        ):
            raise also(IndexError, InvalidType)(f"too many indices for the shape {a.shape}")
        table = flatten(a)
        positions = ops.reshape(ops.iota(table, 0), a.shape)[slices]
    shape = positions.shape + table.shape[1:]
    if b.shape != shape:
        raise ValueError(f"a[slices] has the shape {shape}, so b cannot have the shape {b.shape}")
    b = ops.cast(b, a.dtype) if a.dtype.kind == b.dtype.kind == "f" or b.dtype.kind == "b" else b
    return a + ops.reshape(ops.scatter_add(b, positions, len(table)), a.shape)


def take_along(x: Variable, indices: Value, axis: int) -> Variable:
    """Return the slices along `axis` that a vector of checked indices names."""
    return moveaxis(ops.take(moveaxis(x, axis, 0), indices), 0, axis)


def permutate(x: VariableLike, indices: VariableLike, axis: int = 0, inv: bool = False) -> Variable:
    """Reorder `axis` so that `y[i] = x[indices[i]]`, or with `inv`, `y[indices[i]] = x[i]`."""
    x, indices = as_variable(x), as_labels("permutate", indices)
    size = x.shape[ops.normalize_axis(axis, x)]
    summary = f"permutate takes one index for each position along axis {axis}."
    require(indices.shape == (size,), summary, "use F.get_item to select.", x=x, indices=indices)
    indices = wrapped_indices(indices, size)
    if config.debug and len(set(concrete(indices.array).tolist())) < size:
        raise ValueError("permutate takes each position once, and one of the indices is repeated")
    if not inv:
        return take_along(x, indices, axis)
    return moveaxis(ops.scatter_add(moveaxis(x, axis, 0), indices, size), 0, axis)


def repeat(x: VariableLike, repeats: int | Sequence[int], axis: int | None = None) -> Variable:
    """Repeat each element along `axis`, or of the flattened array. Counts may differ."""
    x, counts = as_variable(x), as_tuple(repeats)
    if min(counts, default=0) < 0:
        raise ValueError(f"repeats cannot be negative, as in {repeats}")
    if isinstance(axis, bool):
        raise TypeError(f"axis is an integer or None, not {axis}")
    if axis is None:
        x, axis = flatten(x), 0
    axis = ops.normalize_axis(axis, x)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if len(counts) == 1:
        spaced = ops.reshape(x, (*before, size, 1, *after))
        copies = ops.broadcast_to(spaced, (*before, size, *counts, *after))
        return materialized(ops.reshape(copies, (*before, size * counts[0], *after)))
    if len(counts) != size:
        raise ValueError(f"an axis of {size} needs one count or {size}, not {len(counts)}")
    return take_along(x, on_device_of(x, np.arange(size).repeat(counts)), axis)


def diagonal(x: VariableLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Variable:
    """Return a diagonal of two axes as the last axis. A positive `offset` is above the main one."""
    x = moveaxis(x, (axis1, axis2), (-2, -1))
    *others, rows, columns = x.shape
    top, left = max(-offset, 0), max(offset, 0)
    length = max(min(rows - top, columns - left), 0)
    start, step = top * columns + left, columns + 1
    flat = ops.reshape(x, (*others, rows * columns))
    return ops.slice_axis(flat, -1, start, start + length * step, step)


def _in_memory_order(x: Variable) -> tuple[Variable, int]:
    """Undo transpositions and reversals. Return the elements, and the place of the first of `x`."""
    strides = [stride // x.dtype.itemsize for stride in strides_of(x.array)]
    order = sorted(range(x.ndim), key=lambda axis: -abs(strides[axis]))
    first, spanned = 0, 1
    for axis in [axis for axis in reversed(order) if x.shape[axis] > 1 and x.size]:
        if abs(strides[axis]) != spanned:
            summary = "as_strided counts through memory, which this view does not fill."
            cause = f"its shape is {x.shape}, and its strides are {tuple(strides)}."
            raise ValueError(explained(summary, cause, "copy it first, with F.copy(x, x.device)."))
        if strides[axis] < 0:
            x, first = (
                ops.slice_axis(x, axis, None, None, -1),
                first + (x.shape[axis] - 1) * spanned,
            )
        spanned *= x.shape[axis]
    return flatten(ops.transpose(x, order)), first


def as_strided(
    x: VariableLike, shape: Sequence[int], strides: Sequence[int], storage_offset: int | None = None
) -> Variable:
    """Return the elements at `storage_offset + index @ strides`, counted in elements.

    Positions count through the memory of `x`, from its lowest address. `storage_offset` defaults
    to the position of its first element.
    """
    x, shape, strides = as_variable(x), as_tuple(shape), as_tuple(strides)
    if len(shape) != len(strides):
        raise ValueError(f"the shape {shape} needs one stride for each axis, not {strides}")
    x, offset = _in_memory_order(x)
    offset = offset if storage_offset is None else operator.index(storage_offset)
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    first = offset + sum(reach for reach in reaches if reach < 0)
    last = offset + sum(reach for reach in reaches if reach > 0)
    if 0 not in shape and not 0 <= first <= last < x.size:
        raise ValueError(f"positions {first} to {last} reach outside an array of size {x.size}")
    positions = ops.full(shape, offset, x, np.int64)
    for axis, stride in enumerate(strides):
        positions = positions + ops.iota(positions, axis) * stride
    return ops.take(x, positions)
