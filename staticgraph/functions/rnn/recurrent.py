"""The cells of LSTMs: what follows their linear layers."""

from __future__ import annotations

from collections.abc import Sequence

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.activation import sigmoid
from staticgraph.functions.arguments import as_alike, as_float, require
from staticgraph.functions.array.joining import separate, split_axis
from staticgraph.functions.noise import keep_mask
from staticgraph.ir import ops
from staticgraph.support.configuration import config

__all__ = ["lstm", "slstm", "tree_lstm", "zoneout"]


def leading_rows(state: Variable, count: int) -> Variable:
    """Return the state of the sequences that have not ended yet."""
    return state if len(state) == count else ops.slice_axis(state, 0, 0, count)


def with_leading_rows(state: Variable | None, rows: Variable) -> Variable:
    """Return `state` with its first rows replaced."""
    if state is None or len(state) == len(rows):
        return rows
    return ops.concat([rows, ops.slice_axis(state, 0, len(rows), None)], 0)


def interleaved_gates(x: Variable) -> Sequence[Variable]:
    """Return the cell input and the input, forget and output gates, which alternate on axis 1."""
    return separate(ops.reshape(x, (len(x), x.shape[1] // 4, 4, *x.shape[2:])), 2)


def _require_gates(name: str, c: Variable, x: Variable, count: int) -> None:
    require(
        c.ndim >= 2 and x.shape[1:] == (count * c.shape[1], *c.shape[2:]) and len(x) <= len(c),
        f"{name} takes {count} inputs for each unit of the cell state.",
        f"make axis 1 of x {count} times as long as that of c, and its batch no larger.",
        c=c,
        x=x,
    )


def lstm(c_prev: VariableLike, x: VariableLike) -> tuple[Variable, Variable]:
    """Return an LSTM's next cell state and its output.

    Along axis 1, `x` holds each unit's cell input, input gate, forget gate and output gate in
    turn. If its batch is the smaller, the other rows of the state stay as they are.
    """
    c_prev, x = as_float("lstm", c_prev), as_variable(x)
    _require_gates("lstm", c_prev, x, 4)
    a, i, f, o = interleaved_gates(x)
    c = ops.tanh(a) * sigmoid(i) + sigmoid(f) * leading_rows(c_prev, len(x))
    return with_leading_rows(c_prev, c), sigmoid(o) * ops.tanh(c)


def slstm(
    c_prev1: VariableLike, c_prev2: VariableLike, x1: VariableLike, x2: VariableLike
) -> tuple[Variable, Variable]:
    """Return the cell state and output of a node with two children, each with `lstm`'s gates."""
    states, inputs = (
        as_alike("slstm", c_prev1=c_prev1, c_prev2=c_prev2),
        as_alike("slstm", x1=x1, x2=x2),
    )
    _require_gates("slstm", states[0], inputs[0], 4)
    (a1, i1, f1, o1), (a2, i2, f2, o2) = map(interleaved_gates, inputs)
    written = ops.tanh(a1) * sigmoid(i1) + ops.tanh(a2) * sigmoid(i2)
    c = written + sigmoid(f1) * states[0] + sigmoid(f2) * states[1]
    return c, sigmoid(o1 + o2) * ops.tanh(c)


def tree_lstm(*inputs: VariableLike) -> tuple[Variable, Variable]:
    """Return a node's cell state and output, given its children's cell states and then `x`.

    Along axis 1, `x` holds in blocks the cell input, the input gate, the output gate, and a forget
    gate for each child.
    """
    *children, x = (as_float("tree_lstm", value) for value in inputs)
    for child in children:
        _require_gates("tree_lstm", child, x, 3 + len(children))
    a, i, o, *forgets = split_axis(x, 3 + len(children), 1)
    c = ops.tanh(a) * sigmoid(i)
    for f, child in zip(forgets, children, strict=True):
        c = c + sigmoid(f) * child
    return c, sigmoid(o) * ops.tanh(c)


def zoneout(h: VariableLike, x: VariableLike, ratio: float = 0.5) -> Variable:
    """Return `x`, in which while training each element is `h`'s with probability `ratio`."""
    h, x = as_alike("zoneout", h=h, x=x)
    return ops.where(keep_mask(x.shape, ratio, x, True), x, h) if config.train else x
