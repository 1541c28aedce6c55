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
    """A GRU layer whose caller keeps the state.

    Args:
        in_size: The features of the input, or None to take them from the first call.
        out_size: The features of the result.
        init: The initializer of the weights on the input. By default `LeCunNormal`.
        inner_init: The same for the recurrent weights.
        bias_init: The initializer of the biases. By default 0.

    Shapes:
        `h` of (batch, out_size) and `x` of (batch, in_size) to the next `h`.

    >>> L.StatelessGRU(4, 3)(np.ones((2, 3), np.float32), np.ones((2, 4), np.float32)).shape
    (2, 3)
    """

    def forward(self, h: VariableLike, x: VariableLike) -> Variable:
        """Return the next state."""
        reset = F.sigmoid(self.W_r(x) + self.U_r(h))
        return _blend(self.W_z(x) + self.U_z(h), self.W(x) + self.U(reset * h), h)


def _blend(update: Variable, candidate: Variable, h: VariableLike) -> Variable:
    share = F.sigmoid(update)
    return share * F.tanh(candidate) + (1 - share) * h


class StatefulGRU(_Remembering, _GRUWeights):
    """A GRU layer that keeps its state `h`. The first step uses no `U`, nor their biases.

    Args:
        in_size: The features of the input, or None to take them from the first call.
        out_size: The features of the result.
        init: The initializer of the weights on the input. By default `LeCunNormal`.
        inner_init: The same for the recurrent weights.
        bias_init: The initializer of the biases. By default 0.

    Shapes:
        (batch, in_size) to (batch, out_size).

    >>> L.StatefulGRU(4, 3)(np.ones((2, 4), np.float32)).shape
    (2, 3)
    """

    def _step(self, h: Variable | None, x: Variable) -> Variable:
        update, candidate = self.W_z(x), self.W(x)
        if h is None:
            return F.sigmoid(update) * F.tanh(candidate)
        reset = F.sigmoid(self.W_r(x) + self.U_r(h))
        return _blend(update + self.U_z(h), candidate + self.U(reset * h), h)


class GRU(StatefulGRU):
    """Another name for `StatefulGRU`.

    Args:
        in_size: The features of the input, or None to take them from the first call.
        out_size: The features of the result.
        init: The initializer of the weights on the input. By default `LeCunNormal`.
        inner_init: The same for the recurrent weights.
        bias_init: The initializer of the biases. By default 0.

    Shapes:
        (batch, in_size) to (batch, out_size).

    >>> L.GRU(4, 3)(np.ones((2, 4), np.float32)).shape
    (2, 3)
    """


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
    """A minimal gated unit, a GRU with one gate, whose caller keeps the state.

    Args:
        n_inputs: The features of the input.
        n_units: Those of the state.

    Shapes:
        `h` of (batch, n_units) and `x` of (batch, n_inputs) to the next `h`.

    >>> L.StatelessMGU(4, 3)(np.ones((2, 3), np.float32), np.ones((2, 4), np.float32)).shape
    (2, 3)
    """

    def forward(self, h: VariableLike, x: VariableLike) -> Variable:
        """Return the next state."""
        return self._step(h, as_variable(x))


class StatefulMGU(_Remembering, _MGUWeights):
    """A minimal gated unit, a GRU with one gate, that keeps its state `h`.

    Args:
        in_size: The features of the input.
        out_size: The features of the result.

    Shapes:
        (batch, in_size) to (batch, out_size).

    >>> L.StatefulMGU(4, 3)(np.ones((2, 4), np.float32)).shape
    (2, 3)
    """

    def __init__(self, in_size: int, out_size: int) -> None:
        super().__init__(in_size, out_size)
