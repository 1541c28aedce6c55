"""Gated recurrent units that advance one step a call."""

from __future__ import annotations

from typing import Any

from staticgraph import functions as F
from staticgraph.core.link import Chain
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.links.dense import Linear
from staticgraph.links.lstm import Stateful, zero_state

__all__ = ["GRU", "StatefulGRU", "StatefulMGU", "StatelessGRU", "StatelessMGU"]


class _Remembering(Stateful):
    _state_names = ("h",)
    h = None
    _step: Any

    def set_state(self, h: Variable) -> None:
        self.h = self._adopted(h)

    def forward(self, x: VariableLike) -> Variable:
        """Advance one step, and return the new state."""
        self.h = self._step(self.h, as_variable(x))
        return self.h


class _GRUWeights(Chain):
    def __init__(
        self,
        in_size: int | None,
        out_size: int,
        init: Any = None,
        inner_init: Any = None,
        bias_init: Any = 0,
    ) -> None:
        super().__init__()
        self.state_size = out_size
        with self.init_scope():
            self.W_r = Linear(in_size, out_size, False, init, bias_init)
            self.U_r = Linear(out_size, out_size, False, inner_init, bias_init)
            self.W_z = Linear(in_size, out_size, False, init, bias_init)
            self.U_z = Linear(out_size, out_size, False, inner_init, bias_init)
            self.W = Linear(in_size, out_size, False, init, bias_init)
            self.U = Linear(out_size, out_size, False, inner_init, bias_init)


class StatelessGRU(_GRUWeights):
    """A GRU layer whose caller keeps the state."""

    def forward(self, h: VariableLike, x: VariableLike) -> Variable:
        """Return the next state."""
        reset = F.sigmoid(self.W_r(x) + self.U_r(h))
        return _blend(self.W_z(x) + self.U_z(h), self.W(x) + self.U(reset * h), h)


def _blend(update: Variable, candidate: Variable, h: VariableLike) -> Variable:
    share = F.sigmoid(update)
    return share * F.tanh(candidate) + (1 - share) * h


class StatefulGRU(_Remembering, _GRUWeights):
    """A GRU layer that keeps its state `h`. The first step uses no `U`, nor their biases."""

    def _step(self, h: Variable | None, x: Variable) -> Variable:
        update, candidate = self.W_z(x), self.W(x)
        if h is None:
            return F.sigmoid(update) * F.tanh(candidate)
        reset = F.sigmoid(self.W_r(x) + self.U_r(h))
        return _blend(update + self.U_z(h), candidate + self.U(reset * h), h)


class GRU(StatefulGRU):
    """Another name for `StatefulGRU`."""


class _MGUWeights(Chain):
    def __init__(self, n_inputs: int, n_units: int) -> None:
        super().__init__()
        with self.init_scope():
            self.W_f = Linear(n_inputs + n_units, n_units)
            self.W_h = Linear(n_inputs + n_units, n_units)

    def _step(self, h: Any, x: Variable) -> Variable:
        h = zero_state(x, len(self.W_h.W)) if h is None else h
        forget = F.sigmoid(self.W_f(F.concat([h, x])))
        return forget * F.tanh(self.W_h(F.concat([forget * h, x]))) + (1 - forget) * h


class StatelessMGU(_MGUWeights):
    """A minimal gated unit, a GRU with one gate, whose caller keeps the state."""

    def forward(self, h: VariableLike, x: VariableLike) -> Variable:
        """Return the next state."""
        return self._step(h, as_variable(x))


class StatefulMGU(_Remembering, _MGUWeights):
    """A minimal gated unit, a GRU with one gate, that keeps its state `h`."""

    def __init__(self, in_size: int, out_size: int) -> None:
        super().__init__(in_size, out_size)
