"""Losses that sum over every way to label a sequence."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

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
from staticgraph.functions.array.joining import separate, stack
from staticgraph.functions.array.selection import select_item
from staticgraph.functions.math.reduction import argmax, logsumexp
from staticgraph.functions.rnn.recurrent import with_leading_rows
from staticgraph.ir import Array, ops

__all__ = ["argmax_crf1d", "connectionist_temporal_classification", "crf1d"]

_IMPOSSIBLE = -1e10  # The logarithm of 0, kept finite so that gradients stay numbers.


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
    cost = as_variable(cost)
    steps, labels = _as_steps("crf1d", cost, xs), [as_labels("crf1d", y) for y in ys]
    if len(labels) != len(steps):
        raise ValueError(f"{len(steps)} steps of scores need as many of labels, not {len(labels)}")
    every_path, true_path = steps[0], select_item(steps[0], labels[0])
    for x, previous, label in zip(steps[1:], labels, labels[1:], strict=False):
        running = len(x)
        extended = logsumexp(every_path[:running, :, None] + cost, 1) + x
        every_path = with_leading_rows(every_path, extended)
        gain = select_item(x, label) + cost[previous[:running], label]
        true_path = with_leading_rows(true_path, true_path[:running] + gain)
    return reduced(logsumexp(every_path, 1) - true_path, reduce, "mean", "no")


def argmax_crf1d(cost: VariableLike, xs: Sequence[VariableLike]) -> tuple[Variable, list[Array]]:
    """Return each sequence's best score under `crf1d`, and its best labels step by step."""
    cost = as_variable(cost)
    best, *steps = _as_steps("argmax_crf1d", cost, xs)
    predecessors = []
    for x in steps:
        scores = best[: len(x), :, None] + cost
        predecessors.append(argmax(scores, 1))
        best = with_leading_rows(best, ops.max(scores, 1) + x)
    label, path = argmax(best, 1), []
    for choices in reversed(predecessors):
        path.append(label[: len(choices)])
        label = with_leading_rows(label, select_item(choices, path[-1]))
    return ops.max(best, 1), [step.array for step in (label, *reversed(path))]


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
    state = ops.iota(states, 1, t.dtype)
    may_skip = ops.not_equal(states, _delayed(states, 2, blank_symbol))
    emissions = log_softmax(widened(scores), 2)[:, ops.iota(states, 0), states]
    reach = ops.where(ops.equal(state, 0), 0, ops.full(states.shape, _IMPOSSIBLE, emissions))
    for time, emission in enumerate(separate(emissions)):
        skip = ops.where(may_skip, _delayed(reach, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        advanced = logsumexp(stack([reach, _delayed(reach, 1, _IMPOSSIBLE), skip]), 0) + emission
        reach = ops.where(ops.greater(input_length, time), advanced, reach)
    last = label_length * 2
    is_end = ops.bitwise_or(ops.equal(state, last), ops.equal(state, last - 1))
    loss = -logsumexp(ops.where(is_end, reach, _IMPOSSIBLE), 1)
    return ops.cast(reduced(loss, reduce, "mean", "no"), scores.dtype)


def _delayed(x: Variable, states: int, fill: float) -> Variable:
    return ops.pad(x, [(states, 0)], fill)[:, : x.shape[1]]


def _lengths(name: str, given: VariableLike | None, longest: int, t: Variable) -> Variable:
    """Return checked lengths as a column."""
    if given is None:
        return ops.full((len(t), 1), longest, t)
    lengths = as_labels("CTC", given)
    summary, fix = f"CTC takes one {name} a sequence.", "give it the shape (batch,)."
    require(lengths.shape == t.shape[:1], summary, fix, t=t, **{name: lengths})
    return ops.cast(ops.check_range(lengths, 0, longest + 1, name), t.dtype)[:, None]
