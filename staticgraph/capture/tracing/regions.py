"""Where a view lies in what it is a view of, so that a write to it can be recorded as a `Put`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from staticgraph.ir import ops
from staticgraph.ir.boxes import Box, box_shape, whole_box
from staticgraph.ir.movement import Reshape, Slice, Transpose
from staticgraph.ir.puts import Put
from staticgraph.support.arrays import Array

if TYPE_CHECKING:
    from staticgraph.capture.tracing.tracer import Tracer


class Region(NamedTuple):
    """A box of an array, or of a reshape of one that merges or splits axes."""

    whole: Tracer
    box: Box
    axes: tuple[int | None, ...]
    """For each axis of the view, the one of `whole` that it runs along. None if it has size 1."""

    def is_same(self, other: Region) -> bool:
        return self.whole is other.whole and self[1:] == other[1:]

    @property
    def steps(self) -> list[Any]:
        """How the view moves through `whole`."""
        return [(axis, self.box[axis].step) for axis in self.axes if axis is not None]

    def write(self, values: Array, indexed: Sequence[int] = (), rows: Array = None) -> None:
        """Record `view[...] = values`, or a write to `rows` of the view's `indexed` axes.

        The axes of `values` are then one for the rows, and the view's others.
        """
        recorder, shape = self.whole._recorder, box_shape(self.box)
        # An axis of size 1 may stand for any other.
        spare = [axis for axis, size in enumerate(shape) if size == 1]
        axes = [spare.pop() if self.axes[i] is None and spare else self.axes[i] for i in indexed]
        if indexed and set(axes) == {None}:
            raise TypeError("only new axes are indexed")
        put = Put(self.box, tuple([axis for axis in axes if axis is not None]))
        others = [-1] * bool(indexed) + [a for i, a in enumerate(self.axes) if i not in indexed]
        moving = iter(sorted([axis for axis in others if axis is not None]))
        order = [i if axis is None else others.index(next(moving)) for i, axis in enumerate(others)]
        operands = [rows] * bool(indexed)
        sizes = (*[len(x) for x in operands], *put.split(shape)[1])
        # Copies cost nothing here, and spare the question of whether NumPy's reshape would copy.
        values = ops.reshape(recorder.copy(ops.transpose(values, order)), sizes)
        recorder.assign(self.whole, put(self.whole, values, *operands))


def region_of(view: Tracer) -> Region | None:
    """Return None if it repeats elements, or if no box describes it."""
    views, top = [], view
    while top._base is not None:
        if type(top._signature.op) not in (Reshape, Slice, Transpose):
            return None
        views.append(top)
        top = top._base
    region = _all_of(top)
    for each in reversed(views):
        whole, box, axes = region
        match each._signature.op:
            case Transpose(order):
                axes = tuple([axes[axis] for axis in order])
            case Slice(ranges):
                pairs = list(zip(axes, ranges, strict=True))
                if any([axis is None and not taken for axis, taken in pairs]):
                    return None
                cuts = dict(pairs)
                box = tuple([_within(r, cuts[i]) if i in cuts else r for i, r in enumerate(box)])
                axes = tuple([None if len(taken) == 1 else axis for axis, taken in pairs])
            case Reshape(shape):
                moving = [axis for axis in axes if axis is not None]
                if [len(box[axis]) for axis in moving] != [size for size in shape if size != 1]:
                    whole, box, axes = _all_of(each)
                else:
                    axes = tuple([None if size == 1 else moving.pop(0) for size in shape])
        region = Region(whole, box, axes)
    return region


def _all_of(array: Tracer) -> Region:
    axes = tuple([None if size == 1 else axis for axis, size in enumerate(array.shape)])
    return Region(array, whole_box(array.shape), axes)


def _within(outer: range, inner: range) -> range:
    start, step = outer.start + inner.start * outer.step, outer.step * inner.step
    return range(start, start + len(inner) * step, step)
