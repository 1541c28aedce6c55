"""Sorting and selection along an axis. Ties keep their order, and NaN is the largest value."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from staticgraph.core.routine import library
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import require, widened
from staticgraph.ir import Array, Spec, Value, operation, ops
from staticgraph.ir.elementwise import common_dtype
from staticgraph.ir.routines import OnHost, call
from staticgraph.ir.sizes import example
from staticgraph.ir.spec import BOOL, INDEX
from staticgraph.support.arrays import array_module

__all__ = ["argsort", "sort", "topk"]


@operation
class TopIndices(OnHost):
    """The positions of each row's `count` smallest or `largest` elements, in that order."""

    count: int
    largest: bool
    sized = ("count",)

    def infer(self, x: Any) -> Spec:
        common_dtype("sort", (x,))
        fits = len(x.shape) == 2 and 0 <= example(self.count) <= example(x.shape[1])
        summary = f"topk cannot take {self.count} elements."
        require(fits, summary, "give a k from 0 to the length of the axis.", rows=x)
        return Spec((x.shape[0], self.count), INDEX)

    def reference(self, x: Any) -> Array:
        if (xp := array_module(x)) is np:
            return self.by_routines(x)
        order = xp.argsort(x[:, ::-1] if self.largest else x, axis=1, kind="stable")
        # Reversed twice, ties are in their first order again.
        return (x.shape[1] - 1 - order[:, ::-1] if self.largest else order)[:, : self.count]

    def by_routines(self, x: Any) -> Value:
        operands, order = [widened(x), ops.full((), self.largest, x, BOOL)], self.infer(x)
        if self.count == x.shape[1]:
            return call(library("sorting.sorted_indices", "rw", 16), operands, order, order)[0]
        return call(library("sorting.top_indices", "rw", 4), operands, order)[0]


def _ordered(
    x: VariableLike, count: int | None, axis: int, largest: bool
) -> tuple[Variable, Variable]:
    x = as_variable(x)
    axis = ops.normalize_axis(axis, x)
    others = [i for i in range(x.ndim) if i != axis]
    leading, length = [x.shape[i] for i in others], x.shape[axis]
    rows = ops.reshape(ops.transpose(x, [*others, axis]), (math.prod(leading), length))
    indices = TopIndices(length if count is None else count, bool(largest))(rows)
    values = ops.take(ops.reshape(rows, (x.size,)), ops.iota(indices, 0) * length + indices)
    back = [*range(axis), len(others), *range(axis, len(others))]
    values, indices = (
        ops.transpose(ops.reshape(y, (*leading, y.shape[1])), back) for y in (values, indices)
    )
    return values, indices


def sort(x: VariableLike, axis: int = -1, descending: bool = False) -> tuple[Variable, Variable]:
    """Return the sorted values, and the int64 position along `axis` that each came from.

    >>> values, indices = sort(np.array([3.0, 1.0, 2.0]))
    >>> values.array, indices.array
    (array([1., 2., 3.]), array([1, 2, 0]))
    """
    return _ordered(x, None, axis, descending)


def argsort(x: VariableLike, axis: int = -1, descending: bool = False) -> Variable:
    """Return the indices of `sort`."""
    return _ordered(x, None, axis, descending)[1]


def topk(
    x: VariableLike, k: int, axis: int = -1, largest: bool = True
) -> tuple[Variable, Variable]:
    """Return the `k` largest or smallest values along `axis`, best first, and their positions."""
    return _ordered(x, operator.index(k), axis, largest)
