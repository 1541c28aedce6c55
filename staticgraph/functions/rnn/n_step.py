"""Stacked recurrent networks that run over whole sequences.

`xs[t]` holds step `t` of every sequence that is that long, so batch sizes never grow. States are
(layers * directions, batch, units), and `ws` and `bs` have one list for each of those cells: first
the weights that act on the input, then those that act on the state.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from staticgraph.core.variable import Variable, VariableLike
from staticgraph.functions.activation import Relu, Sigmoid
from staticgraph.functions.arguments import as_alike, as_variables, require, require_choice
from staticgraph.functions.array.joining import concat, separate, stack
from staticgraph.functions.dense import linear
from staticgraph.functions.noise import dropout
from staticgraph.functions.rnn.packed import can_scan, scan_packed
from staticgraph.functions.rnn.recurrent import leading_rows, with_leading_rows
from staticgraph.ir import Value, ops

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


class Cell(NamedTuple):
    gates: int
    advance: Callable[..., Sequence[Value]]
    """(projected input, projected h, *states) -> new states, of which h is the first."""


def _gates(x: Value, count: int) -> list[Value]:
    units = x.shape[1] // count
    return [ops.slice_axis(x, 1, i * units, (i + 1) * units) for i in range(count)]


def _advance_lstm(from_x: Value, from_h: Value, h: Value, c: Value) -> list[Value]:
    i, f, a, o = _gates(from_x + from_h, 4)
    c = ops.tanh(a) * _sigmoid(i) + _sigmoid(f) * c
    return [_sigmoid(o) * ops.tanh(c), c]


def _advance_gru(from_x: Value, from_h: Value, h: Value) -> list[Value]:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = _gates(from_x, 3), _gates(from_h, 3)
    keep = _sigmoid(x_keep + h_keep)
    return [(1 - keep) * ops.tanh(x_new + _sigmoid(x_reset + h_reset) * h_new) + keep * h]


_sigmoid = Sigmoid()
LSTM, GRU = Cell(4, _advance_lstm), Cell(3, _advance_gru)
TANH = Cell(1, lambda from_x, from_h, h: [ops.tanh(from_x + from_h)])
RELU = Cell(1, lambda from_x, from_h, h: [Relu()(from_x + from_h)])


def _plain(activation: str) -> Cell:
    require_choice("activation", activation, "tanh", "relu")
    return RELU if activation == "relu" else TANH


def _joined(cell: Cell, ws: Steps, bs: Steps) -> list[tuple[Variable, Variable]]:
    """Return the weight and the bias that act on the input, and those that act on the state."""
    if not len(ws) == len(bs) == 2 * cell.gates:
        raise ValueError(f"a cell takes {2 * cell.gates} weights and as many biases")
    halves = slice(cell.gates), slice(cell.gates, None)
    return [(concat(ws[half], 0), concat(bs[half], 0)) for half in halves]


def _step_by_step(
    cell: Cell, states: Sequence[Variable], ws: Steps, bs: Steps, xs: Sequence[Variable]
) -> tuple[Sequence[Variable], list[Variable]]:
    """Run one cell over the steps, and return its last states and all its outputs."""
    on_x, on_h = _joined(cell, ws, bs)
    ys = []
    for x in xs:
        active = [leading_rows(state, len(x)) for state in states]
        advanced = cell.advance(linear(x, *on_x), linear(active[0], *on_h), *active)
        states = list(map(with_leading_rows, states, advanced))
        ys.append(advanced[0])
    return states, ys


def fits_a_scan(cell: Cell, ws: Weights, bs: Weights, states: Steps, rows: Variable) -> bool:
    """Tell whether a call is recorded, and so regular that it need not go step by step."""
    if not can_scan() or any(len(each) != 2 * cell.gates for each in (*ws, *bs)):
        return False
    weights = [w for each in ws for w in each]
    dtypes = {x.dtype for x in (*weights, *[b for each in bs for b in each], *states, rows)}
    return len(dtypes) == 1 and all(w.shape[:1] == states[0].shape[2:] for w in weights)


def run_packed(
    cell: Cell,
    directions: int,
    ratio: float,
    ws: Weights,
    bs: Weights,
    rows: Variable,
    batches: Sequence[int],
    initial: Sequence[Variable],
) -> Any:
    """Do as the n-step functions do, with all the steps joined into `rows`, and likewise `ys`."""
    starts, ends = list(zip(*map(separate, initial), strict=True)), []
    for first in range(0, len(ws), directions):
        outputs = []
        for index in range(first, first + directions):
            on_x, on_h = _joined(cell, ws[index], bs[index])
            kept = dropout(rows, ratio) if first and ratio else rows
            projected, reverse = linear(kept, *on_x), index > first
            end, ys = scan_packed(cell.advance, starts[index], *on_h, projected, batches, reverse)
            ends.append(end)
            outputs.append(ys)
        rows = outputs[0] if directions == 1 else concat(outputs)
    return (*map(stack, zip(*ends, strict=True)), rows)


def _run(
    cell: Cell,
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
        outputs = []
        for index, order in enumerate((1, -1)[:directions], layer * directions):
            kept = [dropout(x, ratio) for x in steps] if layer and ratio else steps
            end, ys = _step_by_step(cell, starts[index], ws[index], bs[index], kept[::order])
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
    return _run(LSTM, 1, n_layers, dropout_ratio, ws, bs, xs, hx=hx, cx=cx)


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
    return _run(LSTM, 2, n_layers, dropout_ratio, ws, bs, xs, hx=hx, cx=cx)


def n_step_gru(
    n_layers: int, dropout_ratio: float, hx: VariableLike, ws: Weights, bs: Weights, xs: Steps
) -> Any:
    """Return `(hy, ys)`. A cell's weights come in the order reset, update, candidate."""
    return _run(GRU, 1, n_layers, dropout_ratio, ws, bs, xs, hx=hx)


def n_step_bigru(
    n_layers: int, dropout_ratio: float, hx: VariableLike, ws: Weights, bs: Weights, xs: Steps
) -> Any:
    """Run `n_step_gru` in both directions, joining the two outputs of each layer."""
    return _run(GRU, 2, n_layers, dropout_ratio, ws, bs, xs, hx=hx)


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
