"""Precision, recall and the coefficient of determination."""

from __future__ import annotations

import numpy as np

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import (
    as_alike,
    as_float,
    as_labels,
    checked_labels,
    require,
    require_choice,
    widened,
)
from staticgraph.functions.evaluation.accuracy import predicted_labels
from staticgraph.ir import ops
from staticgraph.ir.traced_sizes import as_index

__all__ = ["classification_summary", "f1_score", "precision", "r2_score", "recall"]

Scores = tuple[Variable, Variable]


def _ratio(part: Variable, whole: Variable, undefined: float) -> Variable:
    empty = ops.equal(whole, 0)
    return ops.where(empty, undefined, part / ops.where(empty, 1, whole))


def classification_summary(
    y: VariableLike,
    t: VariableLike,
    label_num: int | None = None,
    beta: float = 1.0,
    ignore_label: int = -1,
) -> tuple[Variable, Variable, Variable, Variable]:
    """Return each class's precision, recall, F-beta score and number of samples.

    A ratio of nothing is NaN. Without `label_num`, the classes end at the largest label, which a
    decorated call then has to read.
    """
    y, t = as_float("classification_summary", y), as_labels("classification_summary", t)
    predicted = predicted_labels("classification_summary", y, t)
    counted = ops.not_equal(t, ignore_label)
    if label_num is None:
        label_num = ops.max(ops.where(counted, t, 0)).item() + 1
    classes = as_index(label_num)
    labels = checked_labels(t, classes, ignore_label)

    def count(which: Variable, condition: Variable) -> Variable:
        return ops.scatter_add(
            ops.cast(ops.bitwise_and(counted, condition), np.float64), which, classes
        )

    support = count(labels, counted)
    hits = count(labels, ops.equal(predicted, labels))
    precision = _ratio(hits, count(predicted, ops.less(predicted, classes)), np.nan)
    recall = _ratio(hits, support, np.nan)
    score = _ratio(precision * recall * (1 + beta**2), precision * beta**2 + recall, np.nan)
    return precision, recall, score, ops.cast(support, np.int64)


def precision(
    y: VariableLike, t: VariableLike, label_num: int | None = None, ignore_label: int = -1
) -> Scores:
    """Return each class's precision and number of samples."""
    scores, _, _, support = classification_summary(y, t, label_num, 1.0, ignore_label)
    return scores, support


def recall(
    y: VariableLike, t: VariableLike, label_num: int | None = None, ignore_label: int = -1
) -> Scores:
    """Return each class's recall and number of samples."""
    _, scores, _, support = classification_summary(y, t, label_num, 1.0, ignore_label)
    return scores, support


def f1_score(
    y: VariableLike, t: VariableLike, label_num: int | None = None, ignore_label: int = -1
) -> Scores:
    """Return each class's F1 score and number of samples."""
    return classification_summary(y, t, label_num, 1.0, ignore_label)[2:]


def r2_score(
    pred: VariableLike,
    true: VariableLike,
    sample_weight: VariableLike | None = None,
    multioutput: str = "uniform_average",
) -> Variable:
    """Return the share of the variance of `true` along axis 0 that `pred` explains.

    An output that does not vary scores 0. `multioutput="raw_values"` returns each one's score.
    """
    require_choice("multioutput", multioutput, "uniform_average", "raw_values")
    pred, true = as_alike("r2_score", pred=pred, true=true)
    target = widened(true)
    weights = None
    if sample_weight is not None:
        weights = ops.cast(as_variable(sample_weight), target.dtype)
        summary, fix = "r2_score takes one weight a sample.", "give them the shape (batch,)."
        require(weights.shape == true.shape[:1], summary, fix, true=true, sample_weight=weights)
    error, spread = target - widened(pred), target - target.mean(0, weights=weights)
    unexplained, variance = ((x * x).mean(0, weights=weights) for x in (error, spread))
    scores = 1 - _ratio(unexplained, variance, 1)
    scores = scores if multioutput == "raw_values" else ops.mean(scores)
    return ops.stop_gradient(ops.cast(scores, pred.dtype))
