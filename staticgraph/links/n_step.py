"""Stacked recurrent layers that run over whole sequences of any lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from staticgraph import functions as F
from staticgraph.core.link import ChainList, Link
from staticgraph.core.parameter import Parameter
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import as_variables, on_device_of, require
from staticgraph.functions.rnn import n_step
from staticgraph.initializers import as_initializer
from staticgraph.ir import ops
from staticgraph.ir.elementwise import Cast
from staticgraph.support import unpatched

__all__ = [
    "NStepBiGRU", "NStepBiLSTM", "NStepBiRNNReLU", "NStepBiRNNTanh", "NStepGRU", "NStepLSTM",
    "NStepRNNReLU", "NStepRNNTanh",
]  # fmt: skip


def _reordered(x: Variable, order: Any, axis: int = 0) -> Variable:
    swap = (1, 0, 2) if axis else range(x.ndim)
    return ops.transpose(ops.take(ops.transpose(x, swap), on_device_of(x, order)), swap)


class _Packing:
    """Turns sequences into steps, longest sequence first, and back. It knows only their lengths."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = np.array(lengths)
        self.order = unpatched.argsort(-self.lengths, kind="stable")
        running = np.arange(max(lengths))[:, None] < self.lengths[self.order]
        starts = self.lengths.cumsum() - self.lengths
        self.rows = (starts[self.order] + np.arange(max(lengths))[:, None])[running]
        self.batches, self.are_equal = running.sum(axis=1), min(lengths) == max(lengths)

    def sorted(self, state: Variable) -> Variable:
        """Always a copy, so that backward sees no later write to the state, compiled or not."""
        return Cast(state.dtype)(state) if self.are_equal else _reordered(state, self.order, 1)

    def unsorted(self, state: Variable) -> Variable:
        return state if self.are_equal else _reordered(state, unpatched.argsort(self.order), 1)

    def packed(self, sequences: Sequence[Variable]) -> Variable:
        """Return the rows of all the steps in turn."""
        if not self.are_equal:
            return _reordered(F.concat(sequences, 0), self.rows)
        steps = F.swapaxes(F.stack(sequences), 0, 1)
        return ops.reshape(steps, (len(self.rows), *steps.shape[2:]))

    def sequences(self, packed: Variable) -> Sequence[Variable]:
        if self.are_equal:
            steps = ops.reshape(packed, (len(self.batches), len(self.lengths), *packed.shape[1:]))
            return F.separate(steps, axis=1)
        return _cut(_reordered(packed, unpatched.argsort(self.rows)), self.lengths)


def _cut(rows: Variable, sizes: Any) -> Sequence[Variable]:
    return F.split_axis(rows, sizes.cumsum()[:-1].tolist(), 0)


class _NStep(ChainList):
    """Child `layer * directions + direction` has the weights `w0`, ... and the biases `b0`, ...."""

    n_weights: ClassVar[int] = 2
    n_cells: ClassVar[int] = 1
    use_bi_direction: ClassVar[bool] = False
    _functions: ClassVar[tuple[Any, Any]] = F.n_step_rnn, F.n_step_birnn  # One way, and both.
    _cell: ClassVar[n_step.Cell] = n_step.TANH
    _options: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        n_layers: int,
        in_size: int,
        out_size: int,
        dropout: float,
        *,
        initialW: Any = None,
        initial_bias: Any = None,
    ) -> None:
        super().__init__()
        self.n_layers, self.out_size, self.dropout = n_layers, out_size, dropout
        self.direction = 2 if self.use_bi_direction else 1
        weight = as_initializer(initialW)
        bias = as_initializer(0 if initial_bias is None else initial_bias)
        for index in range(n_layers * self.direction):
            below = in_size if index < self.direction else out_size * self.direction
            cell = Link()
            with cell.init_scope():
                for i in range(self.n_weights):
                    width = below if i < self.n_weights // 2 else out_size
                    setattr(cell, f"w{i}", Parameter(weight, (out_size, width)))
                    setattr(cell, f"b{i}", Parameter(bias, out_size))
            self.add_link(cell)

    @property
    def ws(self) -> list[list[Parameter]]:
        return [[getattr(cell, f"w{i}") for i in range(self.n_weights)] for cell in self]

    @property
    def bs(self) -> list[list[Parameter]]:
        return [[getattr(cell, f"b{i}") for i in range(self.n_weights)] for cell in self]

    def init_hx(self, xs: Sequence[VariableLike]) -> Variable:
        """Return a state of zeros for these sequences."""
        return ops.full((len(self), len(xs), self.out_size), 0, as_variable(xs[0]))

    def rnn(self, *args: Any) -> Any:
        """Apply this layer's n-step function."""
        return self._functions[self.use_bi_direction](*args, *self._options)

    def forward(self, hx: Any, xs: Sequence[VariableLike]) -> Any:
        """Return `(hy, ys)`: the last states, and the top layer's output for each sequence.

        `xs` lists arrays of (length, in_size). `hx` is (layers * directions, len(xs), out_size),
        or None for zeros.
        """
        return self._run([hx], xs)

    def _run(self, states: list[Any], xs: Sequence[VariableLike]) -> Any:
        if not isinstance(xs, list | tuple):
            raise TypeError(f"xs must be a list of sequences, not a {type(xs).__name__}")
        xs = as_variables(type(self).__name__, xs)
        for x in xs:
            require(len(x) > 0, "a sequence may not be empty.", "leave it out of the batch.", x=x)
        packing, shape = _Packing(list(map(len, xs))), (len(self), len(xs), self.out_size)
        initial = []
        for state in states:
            if state is None:
                initial.append(self.init_hx(xs))
                continue
            summary = "a state is (layers * directions, sequences, out_size)."
            require(state.shape == shape, summary, f"give it the shape {shape}.", state=state)
            initial.append(packing.sorted(as_variable(state)))
        rows, ws, bs = packing.packed(xs), self.ws, self.bs
        # A subclass may expect its `rnn` to be called.
        is_ours = getattr(self.rnn, "__func__", None) is _NStep.rnn
        if is_ours and n_step.fits_a_scan(self._cell, ws, bs, initial, rows):
            settings = self._cell, self.direction, self.dropout, ws, bs
            *final, rows = n_step.run_packed(*settings, rows, packing.batches.tolist(), initial)
        else:
            steps = _cut(rows, packing.batches)
            *final, ys = self.rnn(self.n_layers, self.dropout, *initial, ws, bs, steps)
            rows = F.concat(ys, 0)
        return (*map(packing.unsorted, final), list(packing.sequences(rows)))


class NStepLSTM(_NStep):
    """LSTM layers, with dropout between them.

    Args:
        n_layers: The number of layers.
        in_size: The features of the input.
        out_size: The features of the state.
        dropout: The share of the inputs of each layer but the first that is dropped in training.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.

    Shapes:
        Two states of (n_layers, batch, out_size) or None, and a list of sequences of (length,
        in_size), to the last states and a list of (length, out_size).

    >>> xs = [np.ones((5, 4), np.float32), np.ones((2, 4), np.float32)]
    >>> hy, cy, ys = L.NStepLSTM(2, 4, 3, dropout=0.1)(None, None, xs)
    >>> hy.shape, [y.shape for y in ys]
    ((2, 2, 3), [(5, 3), (2, 3)])
    """

    n_weights = 8
    n_cells = 2
    _functions = F.n_step_lstm, F.n_step_bilstm
    _cell = n_step.LSTM

    def forward(self, hx: Any, cx: Any, xs: Sequence[VariableLike]) -> Any:
        """Return `(hy, cy, ys)`: the last states, and the top layer's output for each sequence.

        `xs` lists arrays of (length, in_size). The states are (layers * directions, len(xs),
        out_size), or None for zeros.
        """
        return self._run([hx, cx], xs)


class NStepGRU(_NStep):
    """GRU layers, with dropout between them.

    Args:
        n_layers: The number of layers.
        in_size: The features of the input.
        out_size: The features of the state.
        dropout: The share of the inputs of each layer but the first that is dropped in training.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.

    Shapes:
        A state of (n_layers, batch, out_size) or None, and a list of sequences of (length,
        in_size), to the last state and a list of (length, out_size).

    >>> xs = [np.ones((5, 4), np.float32), np.ones((2, 4), np.float32)]
    >>> hy, ys = L.NStepGRU(2, 4, 3, dropout=0.1)(None, xs)
    >>> hy.shape, [y.shape for y in ys]
    ((2, 2, 3), [(5, 3), (2, 3)])
    """

    n_weights = 6
    _functions = F.n_step_gru, F.n_step_bigru
    _cell = n_step.GRU


class NStepRNNTanh(_NStep):
    """Plain recurrent layers with tanh, and dropout between them.

    Args:
        n_layers: The number of layers.
        in_size: The features of the input.
        out_size: The features of the state.
        dropout: The share of the inputs of each layer but the first that is dropped in training.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.

    Shapes:
        A state of (n_layers, batch, out_size) or None, and a list of sequences of (length,
        in_size), to the last state and a list of (length, out_size).

    >>> xs = [np.ones((5, 4), np.float32), np.ones((2, 4), np.float32)]
    >>> hy, ys = L.NStepRNNTanh(2, 4, 3, dropout=0.1)(None, xs)
    >>> hy.shape, [y.shape for y in ys]
    ((2, 2, 3), [(5, 3), (2, 3)])
    """

    _options = ("tanh",)


class NStepRNNReLU(_NStep):
    """Plain recurrent layers with ReLU, and dropout between them.

    Args:
        n_layers: The number of layers.
        in_size: The features of the input.
        out_size: The features of the state.
        dropout: The share of the inputs of each layer but the first that is dropped in training.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.

    Shapes:
        A state of (n_layers, batch, out_size) or None, and a list of sequences of (length,
        in_size), to the last state and a list of (length, out_size).

    >>> xs = [np.ones((5, 4), np.float32), np.ones((2, 4), np.float32)]
    >>> hy, ys = L.NStepRNNReLU(2, 4, 3, dropout=0.1)(None, xs)
    >>> hy.shape, [y.shape for y in ys]
    ((2, 2, 3), [(5, 3), (2, 3)])
    """

    _options = ("relu",)
    _cell = n_step.RELU


class NStepBiLSTM(NStepLSTM):
    """`NStepLSTM` in both directions; outputs are twice as wide.

    Args:
        n_layers: The number of layers.
        in_size: The features of the input.
        out_size: The features of the state. Each direction has its own.
        dropout: The share of the inputs of each layer but the first that is dropped in training.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.

    Shapes:
        Two states of (2 * n_layers, batch, out_size) or None, and a list of sequences of (length,
        in_size), to the last states and a list of (length, 2 * out_size).

    >>> xs = [np.ones((5, 4), np.float32), np.ones((2, 4), np.float32)]
    >>> hy, cy, ys = L.NStepBiLSTM(2, 4, 3, dropout=0.1)(None, None, xs)
    >>> hy.shape, [y.shape for y in ys]
    ((4, 2, 3), [(5, 6), (2, 6)])
    """

    use_bi_direction = True


class NStepBiGRU(NStepGRU):
    """`NStepGRU` in both directions; outputs are twice as wide.

    Args:
        n_layers: The number of layers.
        in_size: The features of the input.
        out_size: The features of the state. Each direction has its own.
        dropout: The share of the inputs of each layer but the first that is dropped in training.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.

    Shapes:
        A state of (2 * n_layers, batch, out_size) or None, and a list of sequences of (length,
        in_size), to the last state and a list of (length, 2 * out_size).

    >>> xs = [np.ones((5, 4), np.float32), np.ones((2, 4), np.float32)]
    >>> hy, ys = L.NStepBiGRU(2, 4, 3, dropout=0.1)(None, xs)
    >>> hy.shape, [y.shape for y in ys]
    ((4, 2, 3), [(5, 6), (2, 6)])
    """

    use_bi_direction = True


class NStepBiRNNTanh(NStepRNNTanh):
    """`NStepRNNTanh` in both directions; outputs are twice as wide.

    Args:
        n_layers: The number of layers.
        in_size: The features of the input.
        out_size: The features of the state. Each direction has its own.
        dropout: The share of the inputs of each layer but the first that is dropped in training.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.

    Shapes:
        A state of (2 * n_layers, batch, out_size) or None, and a list of sequences of (length,
        in_size), to the last state and a list of (length, 2 * out_size).

    >>> xs = [np.ones((5, 4), np.float32), np.ones((2, 4), np.float32)]
    >>> hy, ys = L.NStepBiRNNTanh(2, 4, 3, dropout=0.1)(None, xs)
    >>> hy.shape, [y.shape for y in ys]
    ((4, 2, 3), [(5, 6), (2, 6)])
    """

    use_bi_direction = True


class NStepBiRNNReLU(NStepRNNReLU):
    """`NStepRNNReLU` in both directions; outputs are twice as wide.

    Args:
        n_layers: The number of layers.
        in_size: The features of the input.
        out_size: The features of the state. Each direction has its own.
        dropout: The share of the inputs of each layer but the first that is dropped in training.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.

    Shapes:
        A state of (2 * n_layers, batch, out_size) or None, and a list of sequences of (length,
        in_size), to the last state and a list of (length, 2 * out_size).

    >>> xs = [np.ones((5, 4), np.float32), np.ones((2, 4), np.float32)]
    >>> hy, ys = L.NStepBiRNNReLU(2, 4, 3, dropout=0.1)(None, xs)
    >>> hy.shape, [y.shape for y in ys]
    ((4, 2, 3), [(5, 6), (2, 6)])
    """

    use_bi_direction = True
