"""Writes to part of an array, as values: the compiler makes them in place where it can."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.boxes import Box, box_fits, box_shape, box_slices
from staticgraph.ir.indexed import clamped
from staticgraph.ir.op import Kind, Op, operation
from staticgraph.ir.spec import INDEX, Spec, describe
from staticgraph.support.arrays import Array, Shape, array_module


@operation
class Put(Op):
    """(x, values) -> `x` with `values` in a box of it.

    With `axes` it takes (x, values, rows). The box's rows are then its positions along those axes,
    counted in C order, and row `rows[i]` gets `values[i]`. Rows are clamped, and the last of
    several values for one row stays.
    """

    box: Box
    axes: tuple[int, ...] = ()
    repeats_agree: bool = False
    """Whether all values for one row are known to be equal."""
    sized = ("box",)
    kind = Kind.PUT
    differentiable = False

    @property
    def other_axes(self) -> list[int]:
        return [axis for axis in range(len(self.box)) if axis not in self.axes]

    def split(self, per_axis: Shape) -> tuple[Shape, Shape]:
        """Return the numbers that belong to `axes`, and those that belong to a row."""
        return tuple([per_axis[i] for i in self.axes]), tuple(
            [per_axis[i] for i in self.other_axes]
        )

    def infer(self, x: Any, values: Any, rows: Any = None) -> Spec:
        extents, row = self.split(box_shape(self.box))
        if self.axes and (len(rows.shape) != 1 or rows.dtype != INDEX):
            raise TypeError(f"rows are a vector of {INDEX}, and not {describe(rows)}")
        wanted = Spec((*rows.shape, *row) if self.axes else row, x.dtype)
        if not box_fits(self.box, x.shape) or (values.shape, values.dtype) != wanted:
            raise ShapeError(
                f"cannot put {describe(values)} into {describe(x)}.",
                cause=f"the place is {self.box}, and takes {wanted}.",
                fix="give values of that type, and a place within the array.",
            )
        if 0 in extents and 0 not in rows.shape:
            raise IndexError(f"{describe(x)} has no rows to write")
        return Spec(x.shape, x.dtype)

    def reference(self, x: Any, values: Any, rows: Any = None) -> Array:
        result = x.copy()
        part = result[box_slices(self.box)].transpose(*self.axes, *self.other_axes)
        if not self.axes:
            part[...] = values
        elif rows.size:
            xp, extents = array_module(x), part.shape[: len(self.axes)]
            rows = clamped(rows, math.prod(extents))
            # CuPy keeps any one of the values for a row.
            values = values if xp is np else values[last_equal.reference(rows)]
            part[xp.unravel_index(rows, extents)] = values
        return result


@operation
class LastEqual(Op):
    """For each integer in a vector, the position of the last one that equals it."""

    kind = Kind.INDEXED
    differentiable = False

    def infer(self, keys: Any) -> Spec:
        if len(keys.shape) != 1 or keys.dtype != INDEX:
            raise TypeError(f"keys are a vector of {INDEX}, and not {describe(keys)}")
        return Spec(keys.shape, INDEX)

    def reference(self, keys: Any) -> Array:
        xp = array_module(keys)
        order = xp.argsort(keys, kind="stable")
        return order[xp.searchsorted(keys[order], keys, "right") - 1].astype(INDEX, copy=False)


last_equal = LastEqual()
