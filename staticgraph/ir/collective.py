"""The primitive that several processes run together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from staticgraph.ir.op import Kind, Op, bind
from staticgraph.ir.sizes import fixed
from staticgraph.ir.spec import Spec, Value, describe
from staticgraph.support.arrays import Array

MOST_ELEMENTS = 2**31 - 1
"""MPI counts with a C int."""


class DataSizeError(RuntimeError):
    """An array is too large for one message."""


class Sums:
    """How one group of processes adds arrays: in Python, and through a table for kernels."""

    def __init__(self, add: Callable[[Array], Array], handles: Array) -> None:
        self.add, self.handles = add, handles

    def __repr__(self) -> str:
        return "ranks"


class Allreduce(Op):
    """The sum of its first operand over all ranks. A third operand only says what runs before.

    Every rank must run the same ones in the same order, so none is ever shared, dropped or
    repeated. The second operand holds addresses of functions. The vocabulary of saved schedules
    must therefore never have a word for it.
    """

    name = "allreduce"
    kind = Kind.COLLECTIVE

    def __init__(self, sums: Sums) -> None:
        self.sums = sums

    def __call__(self, x: Value) -> Value:
        return bind(self, x, self.sums.handles) if 0 not in x.shape else x

    def infer(self, x: Any, *others: Any) -> Spec:
        spec = Spec(x.shape, x.dtype)
        if fixed(spec.size) > MOST_ELEMENTS:
            raise DataSizeError(f"{describe(x)} has over {MOST_ELEMENTS} elements; sum it in parts")
        if x.dtype.kind not in "fi" or x.dtype.itemsize not in (4, 8):
            raise TypeError(f"ranks add floats and integers of 32 or 64 bits, not {describe(x)}")
        return spec

    def reference(self, x: Any, *others: Any) -> Array:
        self.infer(x)
        return self.sums.add(x)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any, handles: Any) -> Value:
        return bind(self, gy, handles)
