"""`RNN`, `GRU` and `LSTM`, each a scan for every direction."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from staticgraph import functions as F
from staticgraph.importing.operators.control import closing_over
from staticgraph.importing.operators.elementwise import hard_sigmoid
from staticgraph.importing.operators.layers import matmul
from staticgraph.importing.operators.table import operator
from staticgraph.ir import Value, ops

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "Sigmoid": F.sigmoid,
    "Tanh": F.tanh,
    "Relu": F.relu,
    "Softplus": F.softplus,
    "HardSigmoid": hard_sigmoid,
}
_CHOICES: dict[str, Any] = {
    "direction": ("forward", "reverse", "bidirectional"),
    "activations": _ACTIVATIONS,
    "activation_alpha": (),
    "activation_beta": (),
}


class _Direction(NamedTuple):
    """What a cell needs besides its state and its projected input."""

    number: int
    R: Value
    bias: Value
    activations: list[str]
    clip: float | None

    def activate(self, which: int, x: Value, clips: bool = True) -> Value:
        x = F.clip(x, -self.clip, self.clip) if self.clip and clips else x
        return _ACTIVATIONS[self.activations[which]](x)


def _recur(
    cell: Callable[[_Direction, list[Value], Value], list[Value]],
    usual: list[str],
    operands: list[Value],
    states: list[Value],
    *,
    activations: Any = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    peepholes: Value = None,
) -> tuple[Value, ...]:
    x, W, R, B, lengths = operands
    if layout:
        x, *states = (None if v is None else F.swapaxes(v, 0, 1) for v in (x, *states))
    (steps, batch, _), (count, gates, units) = x.shape, R.shape
    B = ops.full((count, 2 * gates), 0, x) if B is None else B
    states = [ops.full((count, batch, units), 0, x) if s is None else s for s in states]
    is_live = None
    if lengths is not None:
        lengths = ops.check_range(lengths, 0, steps + 1, "length")
        is_live = ops.less(ops.iota(x, 0, lengths.dtype), ops.reshape(lengths, (batch, 1)))
    results = []
    for d in range(count):
        names = (activations or usual * count)[d * len(usual) :]
        own = _Direction(d, R[d], B[d, gates:], names, clip)

        def step(state: list[Value], row: Any, own: _Direction = own) -> Any:
            new, live = cell(own, state, row[0]), row[1]
            if live is None:
                return new, new[0]
            kept = [ops.where(live, a, b) for a, b in zip(new, state, strict=True)]
            return kept, ops.where(live, new[0], 0)

        rows = matmul(x, W[d].T) + B[d, :gates], is_live
        is_reversed = d == 1 or direction == "reverse"
        body = closing_over(step, [own.R, own.bias, peepholes])
        last, ys = F.scan(body, [s[d] for s in states], rows, reverse=is_reversed)
        results.append([ops.full((0, batch, units), 0, x) if ys is None else ys, *last])
    ys, *lasts = zip(*results, strict=True)
    y = F.stack(ys, 1)
    return F.moveaxis(y, 2, 0) if layout else y, *[F.stack(last, layout) for last in lasts]


@operator("RNN", most_outputs=2, **_CHOICES)
def rnn(
    x: Value,
    W: Value,
    R: Value,
    B: Value = None,
    lengths: Value = None,
    h: Value = None,
    **how: Any,
) -> tuple[Value, ...]:
    def cell(own: _Direction, state: list[Value], row: Value) -> list[Value]:
        return [own.activate(0, row + F.linear(state[0], own.R, own.bias))]

    return _recur(cell, ["Tanh"], [x, W, R, B, lengths], [h], **how)


@operator("GRU", most_outputs=2, **_CHOICES)
def gru(
    x: Value,
    W: Value,
    R: Value,
    B: Value = None,
    lengths: Value = None,
    h: Value = None,
    *,
    linear_before_reset: int = 0,
    **how: Any,
) -> tuple[Value, ...]:
    def cell(own: _Direction, state: list[Value], row: Value) -> list[Value]:
        h, n = state[0], 2 * state[0].shape[1]
        gates = own.activate(0, row[:, :n] + F.linear(h, own.R[:n], own.bias[:n]))
        update, reset = F.split_axis(gates, 2, 1)
        if linear_before_reset:
            recalled = reset * F.linear(h, own.R[n:], own.bias[n:])
        else:
            recalled = F.linear(reset * h, own.R[n:], own.bias[n:])
        return [(1 - update) * own.activate(1, row[:, n:] + recalled) + update * h]

    return _recur(cell, ["Sigmoid", "Tanh"], [x, W, R, B, lengths], [h], **how)


@operator("LSTM", most_outputs=3, **_CHOICES)
def lstm(
    x: Value,
    W: Value,
    R: Value,
    B: Value = None,
    lengths: Value = None,
    h: Value = None,
    c: Value = None,
    P: Value = None,
    *,
    input_forget: int = 0,
    **how: Any,
) -> tuple[Value, ...]:
    def cell(own: _Direction, state: list[Value], row: Value) -> list[Value]:
        def gate(total: Value, peephole: int, c: Value) -> Value:
            if P is not None:
                total = total + F.split_axis(P[own.number], 3, 0)[peephole] * c
            return own.activate(0, total)

        h, c = state
        i, o, f, candidate = F.split_axis(row + F.linear(h, own.R, own.bias), 4, 1)
        i = gate(i, 0, c)
        c = (1 - i if input_forget else gate(f, 2, c)) * c + i * own.activate(1, candidate)
        return [gate(o, 1, c) * own.activate(2, c, clips=False), c]

    return _recur(
        cell, ["Sigmoid", "Tanh", "Tanh"], [x, W, R, B, lengths], [h, c], peepholes=P, **how
    )
