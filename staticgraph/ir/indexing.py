"""NumPy's indexing, in terms of slices and row lookups."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from staticgraph.ir import ops
from staticgraph.ir.boxes import cut, length, spaced
from staticgraph.ir.elementwise import add, multiply
from staticgraph.ir.movement import Slice
from staticgraph.ir.op import concrete
from staticgraph.ir.spec import Value, describe
from staticgraph.ir.traced_sizes import TracedSize
from staticgraph.support import unpatched
from staticgraph.support.arrays import array_module, working_on


class Selection(NamedTuple):
    """What a key selects: a view, and perhaps some of its rows along several of its axes."""

    view: Value
    rows: Value = None
    """Checked, and counted in C order along `axes`."""
    axes: tuple[int, ...] = ()
    rows_at: int = 0
    """How many of the view's other axes come before those of `rows`, in what is selected."""

    @property
    def order(self) -> tuple[int, ...]:
        """The transposition from the rows' axes and then the others, to NumPy's order."""
        rank, before = len(self.rows.shape), self.rows_at
        after = range(rank + before, rank + len(self.view.shape) - len(self.axes))
        return *range(rank, rank + before), *range(rank), *after


def as_chainer_reads(key: Any) -> Any:
    """Return a Variable's index. A list of more than numbers has an entry for each axis."""
    if type(key) is not list:
        return key
    are_numbers = [isinstance(x, int) or getattr(x, "shape", None) == () for x in key]
    return key if all(are_numbers) else tuple(key)


def get_item(x: Value, key: Any) -> Value:
    """Return `x[key]`. A boolean mask is read, since the result's shape depends on it."""
    selection = select(x, key)
    x, rows, axes, _ = selection
    if rows is None:
        return x
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = [math.prod(x.shape[axis] for axis in axes), *(x.shape[axis] for axis in others)]
    table = ops.reshape(ops.transpose(x, [*axes, *others]), shape)
    return ops.transpose(ops.take(table, rows), selection.order)


def select(x: Value, key: Any) -> Selection:
    if any(map(_is_lone_boolean, key if isinstance(key, tuple) else (key,))):
        x, key = _with_axes_for_booleans(x, key if isinstance(key, tuple) else (key,))
    box: list[range] = []
    shape: list[int] = []
    lookups: dict[int, Value] = {}  # Axis of the sliced array -> indices into it.
    items = _expand(key if isinstance(key, tuple) else (key,), x)
    advanced = any(hasattr(item, "shape") for item in items)
    positions = []
    for position, item in enumerate(items):
        if item is ...:
            continue
        if item is None:
            shape.append(1)
            continue
        size = x.shape[len(box)]
        axis = spaced(0, size)
        if isinstance(item, slice):
            box.append(cut(axis, item))
            shape.append(length(box[-1]))
            continue
        positions.append(position)
        if isinstance(item, int):
            if not -size <= item < size:
                raise IndexError(f"index {item} is outside axis {len(box)} of {describe(x)}")
            box.append(spaced(item + size if item < 0 else item, 1))
            if advanced:
                lookups[len(shape)] = None
                shape.append(1)
        else:
            lookups[len(shape)] = ops.wrap_indices(item, size)
            box.append(axis)
            shape.append(size)
    # A lookup in a whole parameter has a gradient that is only some rows.
    cuts = [item for item in items if isinstance(item, int | slice) and item != slice(None)]
    x = ops.reshape(Slice(tuple(box))(x) if cuts or not advanced else x, shape)
    rows = None
    for place, indices in lookups.items():
        if indices is not None:
            rows = indices if rows is None else add(multiply(rows, x.shape[place]), indices)
    if rows is None:
        return Selection(x)
    # NumPy puts the index axes where the indexed ones were, if those were side by side.
    are_adjacent = positions[-1] - positions[0] < len(positions)
    return Selection(x, rows, tuple(lookups), min(lookups) if are_adjacent else 0)


def _is_lone_boolean(item: Any) -> bool:
    return type(item) is bool or (getattr(item, "shape", None) == () and item.dtype.kind == "b")


def _with_axes_for_booleans(x: Value, key: tuple[Any, ...]) -> tuple[Value, tuple[Any, ...]]:
    """A lone boolean is a mask over a new axis of size 1."""
    opened: list[Any] = []
    masked: list[Any] = []
    for item in key:
        if _is_lone_boolean(item):
            opened.append(None)
            masked.append([0] if getattr(item, "stored_array", item) else [])
            continue
        is_mask = hasattr(item, "shape") and item.dtype.kind == "b"
        count = len(item.shape) if is_mask else 1
        opened += [item] if item is None or item is ... else [slice(None)] * count
        masked.append(slice(None) if item is None else item)
    return select(x, tuple(opened)).view, tuple(masked)


def _expand(key: tuple[Any, ...], x: Value) -> list[Any]:
    """Return one int, slice or integer array for each axis, among `None`s and one `...`."""
    items: list[Any] = []
    masks: list[tuple[int, tuple[int, ...]]] = []
    for item in key:
        if isinstance(item, list | tuple | range):
            listed = unpatched.asarray(item) if len(item) else unpatched.empty(0, np.int64)
            with working_on(x):
                item = array_module(getattr(x, "stored_array", x)).asarray(listed)
        if item is None or item is ... or type(item) in (slice, TracedSize):
            items.append(item)
        elif isinstance(item, np.generic) or not hasattr(item, "shape"):
            items.append(operator.index(item))
        elif item.dtype.kind == "b":
            masks.append((len(items), item.shape))
            with working_on(item):
                items += concrete(getattr(item, "stored_array", item)).nonzero()
        else:
            items.append(item)
    ellipses = [position for position, item in enumerate(items) if item is ...]
    missing = len(x.shape) - sum(item is not None and item is not ... for item in items)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for {describe(x)}")
    gap = ellipses[0] if ellipses else len(items)
    for position, shape in masks:
        axis = sum(item is not None and item is not ... for item in items[:position])
        axis += missing if position > gap else 0
        if x.shape[axis : axis + len(shape)] != shape and shape != (0,):
            raise IndexError(f"a mask of shape {shape} does not fit axis {axis} of {describe(x)}")
    items[gap:gap] = [slice(None)] * missing
    return items
