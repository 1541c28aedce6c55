"""Rules that leave a row alone if its gradient is zero, and so need touch only the others."""

from __future__ import annotations

from typing import Any

from staticgraph.core.row_gradients import RowGradient, held_gradient
from staticgraph.core.update_rule import BuiltInRule
from staticgraph.core.variable import Variable
from staticgraph.ir import ops
from staticgraph.support.arrays import Array


class RowwiseRule(BuiltInRule):
    steps_by_rows = True  # `backward` then leaves the gradients of lookups as rows.

    def update_core_cpu(self, param: Variable) -> None:
        gradient: Any = held_gradient(param)
        is_rows = type(gradient) is RowGradient and param.shape[:1] == (gradient.rows,)
        if not is_rows or not self._spares_other_rows(param):
            super().update_core_cpu(param)
            return
        table, state = param.array, self.state
        rows = ops.take(table, gradient.indices)
        parts = {name: ops.take(array, gradient.indices) for name, array in state.items()}
        self._step(rows, gradient.totals(), parts)
        gradient.store(table, rows)
        for name, part in parts.items():
            gradient.store(state[name], part)

    update_core_gpu = update_core_cpu

    def _spares_other_rows(self, param: Variable) -> bool:
        return True

    def _step(self, data: Array, grad: Array, state: dict[str, Any] | None = None) -> None:
        """`state` has the same rows as `data`, if those are not all."""
        raise NotImplementedError
