"""The gradient of a table that is only looked up, kept as rows until something needs it dense.

Which form a gradient has makes no difference beyond rounding, so nothing has to guard the choice.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from staticgraph.core.recording import slot
from staticgraph.ir import ops
from staticgraph.ir.boxes import whole_box
from staticgraph.ir.op import assign, concrete
from staticgraph.ir.puts import Put, last_equal
from staticgraph.ir.spec import INDEX, Value
from staticgraph.support.arrays import Array

if TYPE_CHECKING:
    from staticgraph.core.tape import Creator, VariableNode
    from staticgraph.core.variable import Variable

FEWEST_ROWS = 1024
"""A smaller table is updated whole. The number of lookups has no say, since it may change."""


class RowGradient(NamedTuple):
    """A table of zeros with each of `values` added to the row that its index names, clamped."""

    rows: int
    indices: Array
    values: Array

    @classmethod
    def of_lookup(cls, rows: int, indices: Array, gy: Array) -> RowGradient:
        count, row = math.prod(indices.shape), gy.shape[len(indices.shape) :]
        return cls(rows, ops.reshape(indices, (count,)), ops.reshape(gy, (count, *row)))

    def _clamped(self) -> Array:
        """`indices` stay those of the lookup, so that CSE finds the rows that it took."""
        return ops.minimum(ops.maximum(self.indices, 0), self.rows - 1)

    def dense(self) -> Array:
        return ops.scatter_add(self.values, self.indices, self.rows)

    def merged(self) -> RowGradient:
        """Return the same gradient, with all but the last of the values for a row zero."""
        sums = ops.scatter_add(self.values, last_equal(self._clamped()), self.indices.shape[0])
        return RowGradient(self.rows, self.indices, sums)

    def totals(self) -> Array:
        """Return what `dense()[indices]` is."""
        last = last_equal(self._clamped())
        return ops.take(ops.scatter_add(self.values, last, self.indices.shape[0]), last)

    def store(self, table: Array, values: Array) -> None:
        """Do `table[indices] = values`, where equal indices have equal values."""
        if slot.recorder is None or slot.recorder.plain:
            concrete(table)[concrete(self._clamped())] = concrete(values)
        else:
            assign(table, Put(whole_box(table.shape), (0,), True)(table, values, self.indices))


def held_gradient(variable: Variable) -> Array | RowGradient | None:
    """Return a gradient in the form that it has. Only the framework may be given it."""
    if slot.recorder is not None:
        return slot.recorder.grad_of(variable)
    return variable._grad if variable._grad_var is None else variable._grad_var._data


def nonzero_gradient(variable: Variable) -> Array:
    """Return an array with each element of `.grad` that is not zero, to be scaled in place."""
    if type(held := held_gradient(variable)) is not RowGradient:
        return variable.grad
    variable._set_grad(held := held.merged())
    return held.values


def is_updated_by_rows(node: VariableNode) -> bool:
    variable = node.get_variable_or_none()
    if variable is None or node.creator_node is not None:
        return False
    return getattr(type(vars(variable).get("update_rule")), "steps_by_rows", False)


class Lookups:
    """Gathers, in one backward pass, the gradients of the lookups in the tables that `suit`."""

    def __init__(self, suit: Callable[[VariableNode], bool]) -> None:
        self._suit = suit
        self._parts: dict[VariableNode, list[RowGradient]] = {}

    def gather(self, step: Creator, wanted: list[int], gys: list[Any]) -> Sequence[Value] | None:
        """Return the step's other gradients, or None if it looks up no such table."""
        if not (looked_up := step.looked_up_inputs):
            return None
        tables = [i for i in looked_up if i in wanted and self._suit(step.inputs[i])]
        if not tables:
            return None
        gradients = list(step.input_rows(wanted, gys, tables))
        for position, gradient in enumerate(gradients):
            if type(gradient) is RowGradient:
                self._parts.setdefault(step.inputs[wanted[position]], []).append(gradient)
                gradients[position] = None
        return gradients

    def gradients(self) -> Iterator[tuple[VariableNode, RowGradient]]:
        """Yield one gradient for each table, in arrays that nothing else holds."""
        for node, parts in self._parts.items():
            indices = ops.concat([ops.cast(part.indices, INDEX) for part in parts], 0)
            yield (
                node,
                RowGradient(parts[0].rows, indices, ops.concat([x.values for x in parts], 0)),
            )
