"""Writes to part of an array: recorded as puts, or else made at once by NumPy.

As a rule in `numpy_rules` does, this gives up by raising, before it has changed anything.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from staticgraph.capture.tracing.aliasing import reshaping_copies
from staticgraph.capture.tracing.numpy_rules import _is_plain_array, _require, stored_as
from staticgraph.capture.tracing.regions import Region, region_of
from staticgraph.capture.tracing.trace import needed_by
from staticgraph.capture.tracing.tracer import State, Tracer, array_of, real_of, root_of, state_of
from staticgraph.ir import elementwise, indexing, ops
from staticgraph.ir.movement import inverse_axes
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import Kind
from staticgraph.ir.sources import Iota
from staticgraph.ir.spec import BOOL, INDEX
from staticgraph.support.arrays import Array, is_gpu_array

if TYPE_CHECKING:
    from staticgraph.capture.tracing.array_recorder import ArrayRecording


def write_to_view(recording: ArrayRecording, view: Tracer, value: Array) -> bool:
    """Do `view[...] = value` for a value of its type. False if no replay could."""
    root, region = root_of(view), region_of(view)
    if region is None or not _may_be_revised(recording, root, value):
        return False
    if _is_watched_by_others(recording, root):
        _write_now(recording, view, ..., value)
    elif region.whole is view:
        assert view._base is not None
        recording.assign(view._base, ops.reshape(recording.copy(value), view._base.shape))
    else:
        region.write(recording.lift(value))
    return True


def set_item(recording: ArrayRecording, array: Tracer, key: Any, value: Any) -> None:
    """Do `array[key] = value`."""
    recording.make_copies(id(root_of(array)))
    root, items = root_of(array), (given := key if type(key) is tuple else (key,))
    _require(region_of(array) is not None and _may_be_revised(recording, root, value))
    _require(all([_is_index(item, array) for item in items]))
    if _is_watched_by_others(recording, root):
        _write_now(recording, array, key, value)
    elif any([getattr(item, "dtype", None) == BOOL for item in items]):
        _set_masked(recording, array, items, stored_as(array, value))
    else:
        _require(all([_is_met_in_c_order(recording, item) for item in items]))
        # A scalar would be read, since a lookup by one gives a view.
        items = tuple([recording.copy(x) if type(x) is Tracer else x for x in items])
        selection = _select(recording, array, items)
        region = region_of(selection.view)
        if region is None:
            raise TypeError("it is an empty part of a new axis")
        if selection.rows is None:
            _set_box(recording, selection.view, region, stored_as(array, value))
        else:
            _require(not _aliases(root, *given))
            _set_rows(recording, selection, region, stored_as(array, value))


def _select(recording: ArrayRecording, array: Tracer, items: tuple[Any, ...]) -> indexing.Selection:
    """A slice between two tracers selects rows, for as long as its length stays the same."""
    windows = [position for position, item in enumerate(items) if _is_window(item)]
    if len(windows) != 1 or any([type(x) is list or hasattr(x, "shape") for x in items]):
        return indexing.select(array, items)
    before, (window, *after) = items[: windows[0]], items[windows[0] :]
    view = indexing.select(array, (*before, slice(None), *after)).view
    if any([item is ... for item in before]):
        axis = view.ndim - 1 - sum([type(item) is not int for item in after])
    else:
        axis = sum([type(item) is not int for item in before])
    start, stop = (ops.cast(recording.copy(x), INDEX) for x in (window.start, window.stop))
    difference = recording.index_of(elementwise.subtract(stop, start))
    behind = needed_by(recording.entries, [difference], recording.peeked)
    _require(all([recording.entries[index][0].op.kind is not Kind.COLLECTIVE for index in behind]))
    length = int(recording.peek(difference))
    _require(0 <= length <= view.shape[axis])
    ops.check_range(recording.pending_tracer(difference), length, length + 1)
    first = ops.check_range(start, 0, view.shape[axis] - length + 1)
    return indexing.Selection(
        view, elementwise.add(first, Iota(length, INDEX)(first)), (axis,), axis
    )


def _is_window(item: Any) -> bool:
    ends = (item.start, item.stop) if type(item) is slice and item.step is None else [None]
    return all([type(x) is Tracer and not x.shape and x.dtype.kind == "i" for x in ends])


def _may_be_revised(recording: ArrayRecording, root: Tracer, value: Any) -> bool:
    """A schedule would copy all of an array that is not in C order, there and back."""
    if recording._initializes(root, value):
        return False
    if recording.is_export and (
        not recording.keeps_state or _is_watched_by_others(recording, root)
    ):
        return False
    if (real := root._real) is None:
        return True
    recording.partly_used.add(id(real))
    return real.flags.c_contiguous and getattr(real.flags, "writeable", True)


def _is_watched_by_others(recording: ArrayRecording, root: Tracer) -> bool:
    return root._shared and id(root._real) not in recording.trusted


def _write_now(recording: ArrayRecording, array: Tracer, key: Any, value: Any) -> None:
    """Recording it would take a copy of the whole array, and end in a graph break anyway."""
    obstacle = Obstacle.SHARED_PARTIAL_WRITE

    def computed(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(computed, x))
        if type(x) is slice:
            return slice(*computed((x.start, x.stop, x.step)))
        if type(x) is Tracer:
            x._recorder.settle(x, obstacle, keeps=False)
        return real_of(x)

    recording.keep_python(obstacle)
    key, value = computed(key), computed(value)
    if state_of(root_of(array)) is not State.CONCRETE:
        recording.flush(obstacle)
    array_of(array)[key] = value


def _is_index(item: Any, array: Tracer) -> bool:
    if _is_plain_array(item):
        return is_gpu_array(array) or not is_gpu_array(item)
    if type(item) is list:
        return all([type(x) is int for x in item])
    is_integer = isinstance(item, np.integer) or item.__class__ is int
    return is_integer or item is None or item is ... or type(item) is slice


def _is_met_in_c_order(recording: ArrayRecording, item: Any) -> bool:
    """NumPy goes through an index as it lies in memory, which decides a repeated one's value."""
    if sum([size > 1 for size in getattr(item, "shape", ())]) < 2 or is_gpu_array(item):
        return True
    if not reshaping_copies(recording.lift(item), (item.size,), needs_contiguous=True):
        return True
    pairs = zip(item.shape, recording.strides_of(item), strict=True)
    steps = [abs(stride) for size, stride in pairs if size > 1 and stride]
    return steps == sorted(steps, reverse=True)


def _aliases(root: Tracer, *values: Any) -> bool:
    return any([type(x) is Tracer and root_of(x) is root for x in values])


def _spread(value: Array, shape: tuple[int, ...]) -> Array:
    """NumPy drops leading axes of size 1, but not all of them for a single element."""
    extra = value.ndim - len(shape)
    if extra > 0:
        _require(bool(shape) and math.prod(value.shape[:extra]) == 1)
        value = ops.reshape(value, value.shape[extra:])
    return ops.broadcast_to(value, shape)


def _require_no_overtaking(region: Region, value: Tracer) -> None:
    """NumPy does not always copy a value that lies in the same array, nor does CuPy."""
    if not _aliases(root_of(region.whole), value):
        return
    source = region_of(value)
    _require(source is not None and source.whole is region.whole and not is_gpu_array(value))
    assert source is not None
    _require(source.steps in ([], region.steps) or len(region.steps) > 1)


def _set_box(recording: ArrayRecording, view: Tracer, region: Region, value: Tracer) -> None:
    root, source = root_of(view), region_of(value)
    is_itself = source is not None and source.is_same(region) and value.shape == view.shape
    if is_itself and (root._real is None or id(root) in recording.written):
        return  # This ends `a[key] += x`, whose write is made already.
    _require_no_overtaking(region, value)
    region.write(_spread(value, view.shape))


def _set_rows(
    recording: ArrayRecording, selection: indexing.Selection, region: Region, value: Tracer
) -> None:
    rows, axes, shape = selection.rows, selection.axes, selection.view.shape
    if _aliases(root_of(region.whole), value):
        _require(not rows.shape)
        left = [None if i in axes else axis for i, axis in enumerate(region.axes)]
        _require_no_overtaking(region._replace(axes=tuple(left)), value)
    row = [size for axis, size in enumerate(shape) if axis not in axes]
    before = selection.rows_at
    value = _spread(value, (*row[:before], *rows.shape, *row[before:]))
    value = recording.copy(ops.transpose(value, inverse_axes(selection.order)))
    rows = ops.reshape(recording.copy(rows), (rows.size,))
    region.write(ops.reshape(value, (rows.size, *row)), axes, rows)


def _set_masked(
    recording: ArrayRecording, array: Tracer, items: tuple[Any, ...], value: Array
) -> None:
    """One number for all that a mask selects. How many that is need not be known."""
    *before, mask = items
    _require(not value.shape and _is_plain_array(mask) and mask.dtype == BOOL and mask.ndim > 0)
    is_last = len(before) == 1 and before[0] is ...
    _require(is_last or all([type(item) is slice and item == slice(None) for item in before]))
    first = array.ndim - mask.ndim if is_last else len(before)
    _require(first >= 0 and array.shape[first : first + mask.ndim] == mask.shape)
    _require(not _aliases(root_of(array), mask, value))
    mask = ops.reshape(recording.copy(mask), mask.shape + (1,) * (array.ndim - first - mask.ndim))
    recording.assign(array, ops.where(mask, value, array))
