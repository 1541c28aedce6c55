"""Primitives whose addresses come from data."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.errors import ShapeError, also, explained
from staticgraph.ir.op import Kind, Op, operation
from staticgraph.ir.sizes import example
from staticgraph.ir.spec import Spec, Value, describe
from staticgraph.support import unpatched
from staticgraph.support.arrays import Array, array_module
from staticgraph.support.configuration import config


def _require_integers(indices: Any) -> None:
    if indices.dtype.kind not in "iu":
        raise ShapeError(
            "indices and labels must be integers.",
            cause=f"these are {describe(indices)}.",
            fix="convert them with array.astype(numpy.int32).",
        )


@operation
class CheckRange(Op):
    """Passes integers on if all lie in [low, high), and raises IndexError otherwise.

    A schedule runs its checks before it writes anything, even if their results are unused.
    """

    low: int
    high: int
    what: str = "index"
    sized = ("low", "high")
    kind = Kind.CHECK
    differentiable = False

    def infer(self, indices: Any) -> Spec:
        _require_integers(indices)
        return Spec(indices.shape, indices.dtype)

    def reference(self, indices: Any) -> Array:
        _require_integers(indices)
        for extreme in (int(indices.min()), int(indices.max())) if indices.size else ():
            if not self.low <= extreme < self.high:
                raise (also(IndexError, ValueError) if config.debug else IndexError)(
                    explained(
                        f"{self.what} {extreme} is out of range.",
                        cause=f"it must be at least {self.low} and below {self.high}.",
                        fix="correct the data, or enlarge the axis or layer that it indexes.",
                    )
                )
        return indices


@operation
class Take(Op):
    """Rows of a table: `table[indices]`. Indices are clamped, so check and wrap them first."""

    kind = Kind.INDEXED

    def infer(self, table: Any, indices: Any) -> Spec:
        _require_integers(indices)
        if not table.shape or (table.shape[0] == 0 and 0 not in indices.shape):
            raise IndexError(f"{describe(table)} has no rows to take")
        return Spec(indices.shape + table.shape[1:], table.dtype)

    def reference(self, table: Any, indices: Any) -> Array:
        rows = clamped(indices, len(table))
        # `take` is the quicker, but would copy all of a strided table.
        return table.take(rows, axis=0) if table.flags.c_contiguous else table[rows, ...].copy()

    def vjp(self, wrt: int, gy: Any, y: Any, table: Any, indices: Any) -> Value:
        return ScatterAdd(table.shape[0])(gy, indices)


@operation
class ScatterAdd(Op):
    """A table of zeros with each update added to the row that its index names, clamped."""

    rows: int
    sized = ("rows",)
    kind = Kind.INDEXED

    def infer(self, updates: Any, indices: Any) -> Spec:
        _require_integers(indices)
        rank = len(indices.shape)
        if updates.shape[:rank] != indices.shape:
            raise ShapeError(
                "each index needs one update.",
                cause=f"the indices are {describe(indices)}, the updates {describe(updates)}.",
                fix="give updates whose leading axes are those of the indices.",
            )
        if example(self.rows) < 0 or (self.rows == 0 and 0 not in indices.shape):
            raise IndexError("an empty table has no rows to add to")
        return Spec((self.rows, *updates.shape[rank:]), updates.dtype)

    def reference(self, updates: Any, indices: Any) -> Array:
        xp = array_module(updates)
        # CuPy adds few kinds of integer atomically. Sums of this kind wrap round to any of them.
        dtype = updates.dtype if xp is np or updates.dtype.kind == "f" else np.uint64
        dtype = np.float32 if dtype == np.float16 else dtype
        table = xp.zeros(self.infer(updates, indices).shape, dtype)
        xp.add.at(table, clamped(indices, self.rows), updates.astype(dtype, copy=False))
        return table.astype(updates.dtype, copy=False)

    def vjp(self, wrt: int, gy: Any, y: Any, updates: Any, indices: Any) -> Value:
        return take(gy, indices)


def clamped(indices: Any, rows: int) -> Array:
    return unpatched.minimum(unpatched.maximum(indices.astype(np.int64), 0), rows - 1)


take = Take()
