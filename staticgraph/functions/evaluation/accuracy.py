"""The share of predictions that are right."""

from __future__ import annotations

from typing import Any

from staticgraph.core.variable import Variable, VariableLike
from staticgraph.functions.arguments import as_float, as_labels, require
from staticgraph.ir import ops

__all__ = ["accuracy", "binary_accuracy"]


def predicted_labels(function: str, y: Variable, t: Variable) -> Variable:
    """Return the best class along axis 1 for each label in `t`."""
    shape = y.shape[:1] + y.shape[2:]
    require(
        y.ndim > t.ndim > 0 and shape == t.shape + (1,) * (len(shape) - t.ndim),
        f"{function} takes scores with the classes on axis 1, and one label for each sample.",
        "give y the shape (batch, classes) and t the shape (batch,).",
        y=y,
        t=t,
    )
    return ops.cast(ops.reshape(ops.argmax(y, 1), t.shape), t.dtype)


def _share(correct: Variable, t: Variable, ignore_label: int | None, dtype: Any) -> Variable:
    hits = ops.cast(correct, dtype)
    if ignore_label is None:
        return ops.mean(hits)
    return ops.masked_mean(hits, ops.not_equal(t, int(ignore_label)))


def accuracy(y: VariableLike, t: VariableLike, ignore_label: int | None = None) -> Variable:
    """Return the share of samples whose highest score in `y` is at their label in `t`.

    Args:
        y: Scores, (batch, classes, ...).
        t: Integer labels, (batch, ...).
        ignore_label: A label that does not count.

    Shape of the result:
        One number, with no gradient.

    >>> F.accuracy(np.float32([[1, 2], [3, 5]]), np.array([0, 1]))
    variable(0.5)
    """
    y, t = as_float("accuracy", y), as_labels("accuracy", t)
    return _share(ops.equal(predicted_labels("accuracy", y, t), t), t, ignore_label, y.dtype)


def binary_accuracy(y: VariableLike, t: VariableLike) -> Variable:
    """Return how often `y >= 0` agrees with labels of 0 and 1. Labels of -1 are skipped."""
    y, t = as_float("binary_accuracy", y), as_labels("binary_accuracy", t)
    summary = "binary_accuracy takes one label for each score."
    require(y.shape == t.shape, summary, "reshape t to the shape of y.", y=y, t=t)
    return _share(ops.equal(ops.cast(ops.greater_equal(y, 0), t.dtype), t), t, -1, y.dtype)
