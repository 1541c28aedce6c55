"""Stacked recurrent networks that run over whole sequences.

`xs[t]` holds step `t` of every sequence that is that long, so batch sizes never grow. States are
(layers * directions, batch, units), and `ws` and `bs` have one list for each of those cells: first
the weights that act on the input, then those that act on the state.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from staticgraph.core.variable import Variable, VariableLike
from staticgraph.functions.activation import relu, sigmoid
from staticgraph.functions.arguments import as_alike, as_variables, require, require_choice
from staticgraph.functions.array.joining import concat, separate, split_axis, stack
from staticgraph.functions.dense import linear
from staticgraph.functions.noise import dropout
from staticgraph.functions.rnn.recurrent import leading_rows, with_leading_rows
from staticgraph.ir import ops

__all__ = [
    "n_step_bigru",
    "n_step_bilstm",
    "n_step_birnn",
    "n_step_gru",
    "n_step_lstm",
    "n_step_rnn",
]

Weights: TypeAlias = Sequence[Sequence[VariableLike]]
Steps: TypeAlias = Sequence[VariableLike]


class _Cell(NamedTuple):
    gates: int
    advance: Callable[..., Sequence[Variable]]
    """(projected input, projected h, *states) -> new states, of which h is the first."""


def _advance_lstm(from_x: Variable, from_h: Variable, h: Variable, c: Variable) -> list[Variable]:
    i, f, a, o = split_axis(from_x + from_h, 4, 1)
    c = ops.tanh(a) * sigmoid(i) + sigmoid(f) * c
    return [sigmoid(o) * ops.tanh(c), c]


def _advance_gru(from_x: Variable, from_h: Variable, h: Variable) -> list[Variable]:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (
        split_axis(v, 3, 1) for v in (from_x, from_h)
    )
    keep = sigmoid(x_keep + h_keep)
    return [(1 - keep) * ops.tanh(x_new + sigmoid(x_reset + h_reset) * h_new) + keep * h]


_LSTM, _GRU = _Cell(4, _advance_lstm), _Cell(3, _advance_gru)


def _plain(activation: str) -> _Cell:
    require_choice("activation", activation, "tanh", "relu")
    return _Cell(
        1, lambda from_x, from_h, h: [(relu if activation == "relu" else ops.tanh)(from_x + from_h)]
    )


def _scan(
    cell: _Cell, states: Sequence[Variable], ws: Steps, bs: Steps, xs: Sequence[Variable]
) -> tuple[Sequence[Variable], list[Variable]]:
    """Run one cell over the steps, and return its last states and all its outputs."""
    if not len(ws) == len(bs) == 2 * cell.gates:
        raise ValueError(f"a cell takes {2 * cell.gates} weights and as many biases")
    on_x, on_h = (
        functools.partial(linear, W=concat(ws[half], 0), b=concat(bs[half], 0))
        for half in (slice(cell.gates), slice(cell.gates, None))
    )
    ys = []
    for x in xs:
        active = [leading_rows(state, len(x)) for state in states]
        advanced = cell.advance(on_x(x), on_h(active[0]), *active)
        states = list(map(with_leading_rows, states, advanced))
        ys.append(advanced[0])
    return states, ys


def _run(
    cell: _Cell,
    directions: int,
    n_layers: int,
    ratio: float,
    ws: Weights,
    bs: Weights,
    xs: Steps,
    **states: VariableLike,
) -> Any:
    steps = as_variables("an n-step function", xs)
    initial = as_alike("an n-step function", **states)
    cells = n_layers * directions
    require(
        initial[0].ndim == 3 and initial[0].shape[:2] == (cells, len(steps[0])),
        "a state is (layers * directions, batch, units).",
        f"give it the shape ({cells}, {len(steps[0])}, units), and leave out empty sequences.",
        hx=initial[0],
    )
    for earlier, later in itertools.pairwise(steps):
        fix = "sort the sequences by falling length, then use F.transpose_sequence."
        require(len(later) <= len(earlier), "a batch may not grow.", fix, one=earlier, next=later)
    if not len(ws) == len(bs) == cells:
        raise ValueError(f"ws and bs need one list for each of the {cells} cells")
    starts, ends = list(zip(*map(separate, initial), strict=True)), []
    for layer in range(n_layers):
        if layer and ratio:
            steps = [dropout(x, ratio) for x in steps]
        outputs = []
        for index, order in enumerate((1, -1)[:directions], layer * directions):
            end, ys = _scan(cell, starts[index], ws[index], bs[index], steps[::order])
            ends.append(end)
            outputs.append(ys[::order])
        steps = outputs[0] if directions == 1 else list(map(concat, zip(*outputs, strict=True)))
    return (*map(stack, zip(*ends, strict=True)), tuple(steps))


def n_step_lstm(
    n_layers: int,
    dropout_ratio: float,
    hx: VariableLike,
    cx: VariableLike,
    ws: Weights,
    bs: Weights,
    xs: Steps,
) -> Any:
    """Return `(hy, cy, ys)`. A cell's weights come in the order input, forget, cell, output."""
    return _run(_LSTM, 1, n_layers, dropout_ratio, ws, bs, xs, hx=hx, cx=cx)


def n_step_bilstm(
    n_layers: int,
    dropout_ratio: float,
    hx: VariableLike,
    cx: VariableLike,
    ws: Weights,
    bs: Weights,
    xs: Steps,
) -> Any:
    """Run `n_step_lstm` in both directions, joining the two outputs of each layer."""
    return _run(_LSTM, 2, n_layers, dropout_ratio, ws, bs, xs, hx=hx, cx=cx)


def n_step_gru(
    n_layers: int, dropout_ratio: float, hx: VariableLike, ws: Weights, bs: Weights, xs: Steps
) -> Any:
    """Return `(hy, ys)`. A cell's weights come in the order reset, update, candidate."""
    return _run(_GRU, 1, n_layers, dropout_ratio, ws, bs, xs, hx=hx)


def n_step_bigru(
    n_layers: int, dropout_ratio: float, hx: VariableLike, ws: Weights, bs: Weights, xs: Steps
) -> Any:
    """Run `n_step_gru` in both directions, joining the two outputs of each layer."""
    return _run(_GRU, 2, n_layers, dropout_ratio, ws, bs, xs, hx=hx)


def n_step_rnn(
    n_layers: int,
    dropout_ratio: float,
    hx: VariableLike,
    ws: Weights,
    bs: Weights,
    xs: Steps,
    activation: str = "tanh",
) -> Any:
    """Return `(hy, ys)` for cells without gates. `activation` is 'tanh' or 'relu'."""
    return _run(_plain(activation), 1, n_layers, dropout_ratio, ws, bs, xs, hx=hx)


def n_step_birnn(
    n_layers: int,
    dropout_ratio: float,
    hx: VariableLike,
    ws: Weights,
    bs: Weights,
    xs: Steps,
    activation: str = "tanh",
) -> Any:
    """Run `n_step_rnn` in both directions, joining the two outputs of each layer."""
    return _run(_plain(activation), 2, n_layers, dropout_ratio, ws, bs, xs, hx=hx)
