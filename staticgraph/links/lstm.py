"""LSTM layers that advance one step a call."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Self

import numpy as np

from staticgraph import functions as F
from staticgraph.core.link import Chain
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.devices.device import overwrite
from staticgraph.errors import explained
from staticgraph.functions.rnn.recurrent import interleaved_gates, leading_rows, with_leading_rows
from staticgraph.initializers import as_initializer
from staticgraph.ir import describe, ops
from staticgraph.links.dense import Linear

__all__ = [
    "LSTM", "ChildSumTreeLSTM", "NaryTreeLSTM", "StatefulPeepholeLSTM", "StatefulZoneoutLSTM",
    "StatelessLSTM",
]  # fmt: skip


def zero_state(x: Variable, size: int) -> Variable:
    return ops.full((len(x), size), 0, x)


class Stateful(Chain):
    """A chain that carries Variables from call to call. They start as None, which means zeros."""

    _state_names: ClassVar[tuple[str, ...]] = ("c", "h")
    c: Any
    h: Any

    def reset_state(self) -> None:
        """Start a new sequence."""
        for name in self._state_names:
            setattr(self, name, None)

    def set_state(self, c: Variable, h: Variable) -> None:
        """Continue from this cell state and output."""
        self.c, self.h = self._adopted(c), self._adopted(h)

    def _adopted(self, state: Variable) -> Variable:
        if not isinstance(state, Variable):
            raise TypeError(f"a state must be a Variable, not a {type(state).__name__}")
        state.to_device(self.device)
        return state

    def to_device(self, device: Any) -> Self:
        super().to_device(device)
        for name in self._state_names:
            if (state := getattr(self, name)) is not None:
                state.to_device(device)
        return self


class _LSTMWeights(Chain):
    def __init__(
        self,
        in_size: int | None,
        out_size: Any = None,
        lateral_init: Any = None,
        upward_init: Any = None,
        bias_init: Any = None,
        forget_bias_init: Any = None,
    ) -> None:
        super().__init__()
        if out_size is None:
            in_size, out_size = None, in_size
        self.state_size = out_size
        self.lateral_init, self.upward_init = lateral_init, upward_init
        self.bias_init = 0 if bias_init is None else bias_init
        self.forget_bias_init = 1 if forget_bias_init is None else forget_bias_init
        with self.init_scope():
            self.upward = Linear(in_size, 4 * out_size, initialW=0)
            self.lateral = Linear(out_size, 4 * out_size, nobias=True, initialW=0)
        if in_size is not None:
            self._initialize_params()

    def _initialize_params(self) -> None:
        size, upward, lateral = self.state_size, self.upward, self.lateral
        assert upward.b is not None
        blocks = [
            np.empty((4, size, layer.W.shape[1]), layer.W.dtype) for layer in (lateral, upward)
        ]
        for lateral_block, upward_block in zip(*blocks, strict=True):
            as_initializer(self.lateral_init)(lateral_block)
            as_initializer(self.upward_init)(upward_block)
        bias = np.empty((1, size, 4, 1), upward.b.dtype)
        for gate in range(4):
            as_initializer(self.forget_bias_init if gate == 2 else self.bias_init)(bias[:, :, gate])
        for parameter, values in zip((lateral.W, upward.W, upward.b), (*blocks, bias), strict=True):
            overwrite(parameter.array, values.reshape(parameter.shape))

    def _finish_initializing(self) -> None:
        if self.upward.W.is_initialized:
            self._initialize_params()

    def _step(self, c: Any, h: Any, x: Variable) -> tuple[Variable, Variable]:
        if not self.upward.W.is_initialized:
            self.upward._initialize_params(math.prod(x.shape[1:]))
            self._initialize_params()
        gates = self.upward(x) if h is None else self.upward(x) + self.lateral(h)
        return F.lstm(zero_state(x, self.state_size) if c is None else c, gates)


class StatelessLSTM(_LSTMWeights):
    """An LSTM layer whose caller keeps the state. `StatelessLSTM(n)` infers the input size.

    Args:
        in_size: The features of the input, or None to take them from the first call.
        out_size: The features of the result.
        lateral_init: The initializer of each gate's recurrent weights. By default `LeCunNormal`.
        upward_init: The same for its weights on the input.
        bias_init: The initializer of the biases. By default 0.
        forget_bias_init: That of the forget gate's bias. By default 1.

    Shapes:
        `c` and `h` of (batch, out_size), and `x` of (batch, in_size), to the next `c` and `h`.

    >>> c, h = L.StatelessLSTM(4, 3)(None, None, np.ones((2, 4), np.float32))
    >>> h.shape
    (2, 3)
    """

    def forward(self, c: Any, h: Any, x: VariableLike) -> tuple[Variable, Variable]:
        """Return the next cell state and output. None stands for a state of zeros."""
        return self._step(c, h, as_variable(x))


class LSTM(Stateful, _LSTMWeights):
    """An LSTM layer that keeps its cell state `c` and output `h`. `LSTM(n)` infers the input size.

    A batch smaller than the state's advances only the leading rows.

    Args:
        in_size: The features of the input, or None to take them from the first call.
        out_size: The features of the result.
        lateral_init: The initializer of each gate's recurrent weights. By default `LeCunNormal`.
        upward_init: The same for its weights on the input.
        bias_init: The initializer of the biases. By default 0.
        forget_bias_init: That of the forget gate's bias. By default 1.

    Shapes:
        (batch, in_size) to (batch, out_size).

    >>> L.LSTM(4, 3)(np.ones((2, 4), np.float32)).shape
    (2, 3)
    """

    c = h = None

    def forward(self, x: VariableLike) -> Variable:
        """Advance one step, and return the output."""
        x, h = as_variable(x), self.h
        if h is not None and len(h) < len(x):
            raise TypeError(
                explained(
                    "an LSTM's batch may not grow within a sequence.",
                    cause=f"its state is {describe(h)} and x is {describe(x)}.",
                    fix="call reset_state() before a new sequence.",
                )
            )
        self.c, y = self._step(self.c, None if h is None else leading_rows(h, len(x)), x)
        self.h = with_leading_rows(h, y)
        return y


class _Variant(Stateful):
    def __init__(self, in_size: int | None, out_size: int) -> None:
        super().__init__()
        self.state_size = out_size
        self.reset_state()
        with self.init_scope():
            self.upward = Linear(in_size, 4 * out_size)
            self.lateral = Linear(out_size, 4 * out_size, nobias=True)

    def _gates(self, x: VariableLike) -> Any:
        """Return the gates, and make sure that there is a state."""
        gates = self.upward(x) if self.h is None else self.upward(x) + self.lateral(self.h)
        zeros = zero_state(gates, self.state_size)
        self.c, self.h = (zeros if state is None else state for state in (self.c, self.h))
        return interleaved_gates(gates)


class StatefulPeepholeLSTM(_Variant):
    """An LSTM layer whose gates also see the cell state.

    Args:
        in_size: The features of the input.
        out_size: The features of the result.

    Shapes:
        (batch, in_size) to (batch, out_size).

    >>> L.StatefulPeepholeLSTM(4, 3)(np.ones((2, 4), np.float32)).shape
    (2, 3)
    """

    def __init__(self, in_size: int | None, out_size: int) -> None:
        super().__init__(in_size, out_size)
        with self.init_scope():
            self.peep_i = Linear(out_size, out_size, nobias=True)
            self.peep_f = Linear(out_size, out_size, nobias=True)
            self.peep_o = Linear(out_size, out_size, nobias=True)

    def forward(self, x: VariableLike) -> Variable:
        a, i, f, o = self._gates(x)
        c = self.c
        self.c = F.tanh(a) * F.sigmoid(i + self.peep_i(c)) + F.sigmoid(f + self.peep_f(c)) * c
        self.h = F.sigmoid(o + self.peep_o(self.c)) * F.tanh(self.c)
        return self.h


class StatefulZoneoutLSTM(_Variant):
    """An LSTM layer in which, while training, each unit may keep its old state.

    Args:
        in_size: The features of the input.
        out_size: The features of the result.
        c_ratio: The chance that a unit keeps its cell state.
        h_ratio: The chance that it keeps its output.

    Shapes:
        (batch, in_size) to (batch, out_size).

    >>> L.StatefulZoneoutLSTM(4, 3)(np.ones((2, 4), np.float32)).shape
    (2, 3)
    """

    def __init__(
        self, in_size: int | None, out_size: int, c_ratio: float = 0.5, h_ratio: float = 0.5
    ) -> None:
        super().__init__(in_size, out_size)
        self.c_ratio, self.h_ratio = c_ratio, h_ratio

    def forward(self, x: VariableLike) -> Variable:
        a, i, f, o = self._gates(x)
        c = F.tanh(a) * F.sigmoid(i) + F.sigmoid(f) * self.c
        self.c = F.zoneout(self.c, c, self.c_ratio)
        self.h = F.zoneout(self.h, F.sigmoid(o) * F.tanh(c), self.h_ratio)
        return self.h


class _TreeLSTM(Chain):
    def __init__(self, in_size: int, out_size: int, gates: int) -> None:
        super().__init__()
        self.in_size, self.state_size = in_size, out_size
        with self.init_scope():
            self.W_x = Linear(in_size, gates * out_size)

    def _unpack(self, cshsx: tuple[Any, ...]) -> tuple[list[Variable], list[Variable], Variable]:
        """Return the children's cell states and outputs, and `W_x(x)`, with zeros for None."""
        given = [as_variable(value) for value in cshsx if value is not None]
        if len(cshsx) % 2 == 0 or not given:
            raise ValueError("give each child's c, then each child's h, then x, and not all None")
        *states, x = cshsx
        zeros = zero_state(given[0], self.state_size)
        states = [zeros if state is None else as_variable(state) for state in states]
        projected = self.W_x(zero_state(zeros, self.in_size) if x is None else x)
        return states[: len(states) // 2], states[len(states) // 2 :], projected


class ChildSumTreeLSTM(_TreeLSTM):
    """A tree LSTM node with any number of unordered children.

    Args:
        in_size: The features of the input.
        out_size: The features of the result.

    Shapes:
        Each child's `c` and `h` of (batch, out_size), and `x` of (batch, in_size), to one `c` and
        `h`.

    >>> x = np.ones((2, 4), np.float32)
    >>> c, h = L.ChildSumTreeLSTM(4, 4)(x, x, x, x, x)
    >>> h.shape
    (2, 4)
    """

    def __init__(self, in_size: int, out_size: int) -> None:
        super().__init__(in_size, out_size, 4)
        with self.init_scope():
            self.W_h_aio = Linear(out_size, 3 * out_size, nobias=True)
            self.W_h_f = Linear(out_size, out_size, nobias=True)

    def forward(self, *cshsx: Any) -> tuple[Variable, Variable]:
        """Return `(c, h)` from `(c1, ..., cn, h1, ..., hn, x)`. None stands for zeros."""
        cs, hs, projected = self._unpack(cshsx)
        shared, forget = F.split_axis(projected, [3 * self.state_size], 1)
        if hs:
            shared = shared + self.W_h_aio(sum(hs[1:], hs[0]))
        return F.tree_lstm(*cs, F.concat([shared, *(forget + self.W_h_f(h) for h in hs)]))


class NaryTreeLSTM(_TreeLSTM):
    """A tree LSTM node with `n_ary` ordered children.

    Args:
        in_size: The features of the input.
        out_size: The features of the result.
        n_ary: The number of children.

    Shapes:
        Each child's `c` and `h` of (batch, out_size), and `x` of (batch, in_size), to one `c` and
        `h`.

    >>> x = np.ones((2, 4), np.float32)
    >>> c, h = L.NaryTreeLSTM(4, 4, n_ary=2)(x, x, x, x, x)
    >>> h.shape
    (2, 4)
    """

    def __init__(self, in_size: int, out_size: int, n_ary: int = 2) -> None:
        super().__init__(in_size, out_size, 3 + n_ary)
        self.n_ary = n_ary
        for child in range(1, n_ary + 1):
            self.add_link(f"W_h{child}", Linear(out_size, (3 + n_ary) * out_size, nobias=True))

    def forward(self, *cshsx: Any) -> tuple[Variable, Variable]:
        """Return `(c, h)` from `(c1, ..., cn, h1, ..., hn, x)`. None stands for zeros."""
        cs, hs, gates = self._unpack(cshsx)
        if len(cs) != self.n_ary:
            raise ValueError(f"this node takes {self.n_ary} children, not {len(cs)}")
        for child, h in enumerate(hs, 1):
            gates = gates + self[f"W_h{child}"](h)
        return F.tree_lstm(*cs, gates)
