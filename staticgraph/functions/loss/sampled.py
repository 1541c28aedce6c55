"""Losses that score a label against a few sampled ones, for large vocabularies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from staticgraph.core.recording import handed_out
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.activation import log_softmax, softplus
from staticgraph.functions.arguments import as_float, as_labels, checked_labels, reduced, require
from staticgraph.ir import Array, Shape, ops
from staticgraph.support.arrays import working_on

__all__ = ["black_out", "negative_sampling"]


def as_samples(function: str, x: VariableLike, t: VariableLike, W: VariableLike) -> list[Variable]:
    """Check a batch of vectors, their labels, and a table of vectors to score them with."""
    x, t, W = as_float(function, x), as_labels(function, t), as_variable(W)
    require(
        x.ndim == W.ndim == 2 and x.shape[1] == W.shape[1] and t.shape == x.shape[:1],
        f"{function} takes vectors as wide as the rows of W, and one label for each.",
        "give x the shape (batch, width) and t the shape (batch,).",
        x=x,
        t=t,
        W=W,
    )
    return [x, t, W]


def scores_of(x: Variable, W: Variable, rows: Variable) -> Variable:
    """Return each sample's products with its own rows of `W`."""
    return ops.contract("bsd,bd->bs", ops.take(W, rows), x)


def _label_first(t: Variable, others: Variable) -> Variable:
    return ops.concat([ops.reshape(t, (len(t), 1)), ops.cast(others, t.dtype)], 1)


def negative_sampling(
    x: VariableLike,
    t: VariableLike,
    W: VariableLike,
    sampler: Callable[[Shape], Array],
    sample_size: int,
    reduce: str = "sum",
    *,
    return_samples: bool = False,
) -> Any:
    """Return the logistic loss of telling each label from `sample_size` drawn ones.

    `sampler(shape)` draws labels. Labels of -1 in `t` are skipped. `return_samples` also returns
    the labels that were scored, each sample's true one first.
    """
    x, t, W = as_samples("negative_sampling", x, t, W)
    with working_on(t):
        drawn = as_labels("negative_sampling", sampler((len(t), sample_size + 1)))
    samples = _label_first(t, drawn[:, 1:])
    scores = scores_of(x, W, checked_labels(samples, len(W), -1))
    terms = softplus(ops.where(ops.equal(ops.iota(scores, 1), 0), -scores, scores))
    loss = reduced(ops.where(ops.equal(t, -1), 0, ops.sum(terms, 1)), reduce, "sum", "no")
    return (loss, handed_out(samples.array)) if return_samples else loss


def black_out(
    x: VariableLike, t: VariableLike, W: VariableLike, samples: VariableLike, reduce: str = "mean"
) -> Variable:
    """Return the BlackOut loss: a softmax over each label and its row of negative `samples`."""
    x, t, W = as_samples("black_out", x, t, W)
    labels = checked_labels(_label_first(t, as_labels("black_out", samples)), len(W), None)
    log_p = log_softmax(scores_of(x, W, labels))
    loss = -log_p[:, 0] - ops.sum(ops.log(-ops.expm1(log_p[:, 1:])), 1)
    return reduced(loss, reduce, "mean", "no")
