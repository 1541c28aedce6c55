"""Losses that sum over every way to label a sequence."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from staticgraph.core.recording import handed_out
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.activation import log_softmax
from staticgraph.functions.arguments import (
    as_labels,
    as_variables,
    checked_labels,
    reduced,
    require,
    widened,
)
from staticgraph.functions.array.joining import stack
from staticgraph.functions.array.padding import pad_sequence
from staticgraph.functions.loss.sequence_ops import (
    IMPOSSIBLE,
    BestPath,
    CrfPartition,
    CtcLoss,
    delayed,
)
from staticgraph.ir import Array, ops
from staticgraph.ir.elementwise import common_dtype
from staticgraph.ir.sources import Iota
from staticgraph.ir.spec import INDEX

__all__ = ["argmax_crf1d", "connectionist_temporal_classification", "crf1d"]


def _as_steps(function: str, cost: VariableLike, xs: Sequence[VariableLike]) -> list[Variable]:
    steps = as_variables(function, xs)
    for earlier, x in itertools.pairwise([steps[0], *steps]):
        require(
            x.ndim == 2 and cost.shape == (x.shape[1],) * 2 and len(x) <= len(earlier),
            f"{function} takes one (batch, labels) array a step, and batches that never grow.",
            "sort the sequences longest first, and apply F.transpose_sequence.",
            cost=cost,
            step=x,
        )
    return steps


def crf1d(
    cost: VariableLike, xs: Sequence[VariableLike], ys: Sequence[VariableLike], reduce: str = "mean"
) -> Variable:
    """Return the negative log-likelihood of labels under a linear-chain CRF.

    `cost[i, j]` scores label `i` followed by `j`. `xs` and `ys` hold each time step's scores and
    labels, for a batch of sequences sorted longest first.
    """
    steps, labels = _as_steps("crf1d", cost, xs), [as_labels("crf1d", y) for y in ys]
    if len(labels) != len(steps):
        raise ValueError(f"{len(steps)} steps of scores need as many of labels, not {len(labels)}")
    for x, y in zip(steps, labels, strict=True):
        summary, fix = "crf1d takes one label for each row.", "give each the shape (batch,)."
        require(y.shape == x.shape[:1], summary, fix, step=x, labels=y)
    chain = _chain(cost, steps)
    padded = ops.transpose(pad_sequence([ops.cast(y, INDEX) for y in labels]))
    losses = CrfPartition()(*chain) - _score(*chain, ops.wrap_indices(padded, len(cost)))
    return ops.cast(reduced(losses, reduce, "mean", "no"), cost.dtype)


def argmax_crf1d(cost: VariableLike, xs: Sequence[VariableLike]) -> tuple[Variable, list[Array]]:
    """Return each sequence's best score under `crf1d`, and its best labels step by step."""
    steps = _as_steps("argmax_crf1d", cost, xs)
    chain = _chain(cost, steps)
    path = BestPath()(*chain)
    labels = [ops.cast(path[: len(x), time], np.int32).array for time, x in enumerate(steps)]
    return ops.cast(_score(*chain, path), cost.dtype), list(map(handed_out, labels))


def _chain(cost: VariableLike, steps: list[Variable]) -> tuple[Variable, Variable, Variable]:
    """Return the cost, the scores as (batch, steps, labels), and each sequence's length."""
    cost, x = as_variable(cost), ops.transpose(pad_sequence(steps), (1, 0, 2))
    common_dtype("crf1d", (cost, x), "f")
    rows = Iota(len(x), INDEX)(x)
    first, *others = [ops.cast(ops.less(rows, len(step)), INDEX) for step in steps]
    return widened(cost), widened(x), sum(others, first)


def _score(cost: Variable, x: Variable, lengths: Variable, path: Variable) -> Variable:
    is_running, count = ops.less(ops.iota(path, 1), lengths[:, None]), len(cost)
    places = ops.iota(path, 0) * path.shape[1] + ops.iota(path, 1)
    own = ops.take(ops.reshape(x, (x.size,)), places * count + path)
    moves = ops.take(ops.reshape(cost, (cost.size,)), path[:, :-1] * count + path[:, 1:])
    return ops.sum(ops.where(is_running, own + ops.pad(moves, [(1, 0)]), 0), 1)


def connectionist_temporal_classification(
    x: Sequence[VariableLike],
    t: VariableLike,
    blank_symbol: int,
    input_length: VariableLike | None = None,
    label_length: VariableLike | None = None,
    reduce: str = "mean",
) -> Variable:
    """Return the negative log-likelihood of label sequences, over all their alignments.

    `x` holds each time step's (batch, symbols) scores before the softmax, and `t` is (batch,
    labels). The lengths default to the whole. Labels that cannot fit their input cost 1e10.
    """
    scores, t = stack(x), as_labels("CTC", t)
    require(
        scores.ndim == 3 and t.ndim == 2 and len(t) == scores.shape[1],
        "CTC takes a list of (batch, symbols) scores, and (batch, labels) integers.",
        "pad the labels to one length, and give label_length.",
        steps=scores,
        t=t,
    )
    if not 0 <= blank_symbol < scores.shape[2]:
        raise ValueError(f"blank_symbol {blank_symbol} is not one of {scores.shape[2]} symbols")
    input_length = _lengths("input_length", input_length, len(scores), t)
    label_length = _lengths("label_length", label_length, t.shape[1], t)
    t = ops.where(ops.less(ops.iota(t, 1, t.dtype), label_length), t, int(blank_symbol))
    t = checked_labels(t, scores.shape[2], None)
    # An alignment walks through blank, label, blank, ..., label, blank.
    spaced = ops.reshape(ops.pad(t[:, :, None], [(1, 0)], blank_symbol), (len(t), 2 * t.shape[1]))
    states = ops.pad(spaced, [(0, 1)], blank_symbol)
    may_skip = ops.not_equal(states, delayed(states, 2, blank_symbol))
    logarithms = log_softmax(ops.transpose(widened(scores), (1, 0, 2)), 2)
    ends = [ops.cast(x[:, 0], INDEX) for x in (input_length, label_length * 2)]
    loss = CtcLoss()(logarithms, ops.cast(states, INDEX), may_skip, *ends)
    loss = ops.where(ops.less(-0.99 * IMPOSSIBLE, loss), -IMPOSSIBLE, loss)
    return ops.cast(reduced(loss, reduce, "mean", "no"), scores.dtype)


def _lengths(name: str, given: VariableLike | None, longest: int, t: Variable) -> Variable:
    """Return checked lengths as a column."""
    if given is None:
        return ops.full((len(t), 1), longest, t)
    lengths = as_labels("CTC", given)
    summary, fix = f"CTC takes one {name} a sequence.", "give it the shape (batch,)."
    require(lengths.shape == t.shape[:1], summary, fix, t=t, **{name: lengths})
    return ops.cast(ops.check_range(lengths, 0, longest + 1, name), t.dtype)[:, None]
