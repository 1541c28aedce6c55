"""Sparse matrices as lists of coordinates."""

from __future__ import annotations

import math

import numpy as np

from staticgraph.core.variable import Variable, as_array
from staticgraph.ir import Array, Value, concrete, ops
from staticgraph.ir.elementwise import add, multiply
from staticgraph.support.arrays import array_module, working_on


class CooMatrix:
    """A matrix, or a batch of them, with `data[..., i]` at `(row[..., i], col[..., i])`.

    Entries whose row or column is -1 are padding. `order` is accepted and not needed.
    """

    def __init__(
        self,
        data: Array,
        row: Array,
        col: Array,
        shape: tuple[int, int],
        order: str | None = None,
        requires_grad: bool = False,
    ) -> None:
        if not (1 <= len(data.shape) <= 2 and data.shape == row.shape == col.shape):
            raise ValueError(
                "data, row and col must share the shape (entries,) or (batch, entries)"
            )
        if len(shape) != 2 or min(shape) <= 0:
            raise ValueError(f"a matrix has two positive sizes, not {shape}")
        if order not in ("C", "F", "other", None):
            raise ValueError(f"order is 'C', 'F', 'other' or None, not {order!r}")
        self.data = Variable(data, requires_grad=requires_grad)
        self.row, self.col, self.shape, self.order = row, col, tuple(shape), order

    def positions(self, transposed: bool = False) -> tuple[Value, Value, Value]:
        """Return checked rows and columns, counted on through the batch, and what is no padding."""
        present = ops.bitwise_and(ops.greater_equal(self.row, 0), ops.greater_equal(self.col, 0))
        counted = []
        for indices, size in zip((self.row, self.col), self.shape, strict=True):
            indices = ops.check_range(ops.where(present, indices, 0), 0, size, "coordinate")
            indices = ops.cast(indices, np.int64)
            if indices.ndim > 1:
                indices = add(indices, multiply(ops.iota(indices, 0), size))
            counted.append(indices)
        row, column = counted[::-1] if transposed else counted
        return row, column, present

    def to_dense(self) -> Array:
        """Return the matrix as an array."""
        (row, column, present), width = self.positions(), self.shape[1]
        shape = (*self.data.shape[:-1], *self.shape)
        values = ops.where(present, self.data.array, 0)
        with working_on(values):
            flat = ops.scatter_add(values, row * width + column % width, math.prod(shape))
        return ops.reshape(flat, shape)


def to_coo(x: Array, ldnz: int | None = None, requires_grad: bool = False) -> CooMatrix:
    """Return the nonzero entries of a matrix or a batch of them, padded to at least `ldnz`."""
    x = concrete(as_array(x))
    if x.ndim not in (2, 3):
        raise ValueError(f"to_coo takes a matrix or a batch of them, not the shape {x.shape}")
    with working_on(x):
        xp, matrices = array_module(x), x if x.ndim == 3 else x[None]
        found = [matrix.nonzero() for matrix in matrices]
        room = (len(matrices), max([ldnz or 0, *(len(rows) for rows, _ in found)]))
        data, row, col = xp.zeros(room, x.dtype), xp.full(room, -1, "i4"), xp.full(room, -1, "i4")
        for index, (rows, columns) in enumerate(found):
            used = index, slice(len(rows))
            data[used], row[used], col[used] = matrices[index][rows, columns], rows, columns
        if x.ndim == 2:
            data, row, col = data[0], row[0], col[0]
    return CooMatrix(data, row, col, x.shape[-2:], "C", requires_grad)
