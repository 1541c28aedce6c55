"""Losses for predicting real numbers. None of them broadcasts."""

from __future__ import annotations

from staticgraph.core.variable import Variable, VariableLike
from staticgraph.functions.arguments import as_alike, require_choice
from staticgraph.functions.math.elementwise import clipped
from staticgraph.ir import ops

__all__ = [
    "absolute_error", "huber_loss", "mean_absolute_error", "mean_squared_error",
    "squared_difference", "squared_error",
]  # fmt: skip


def _difference(function: str, x0: VariableLike, x1: VariableLike) -> Variable:
    x0, x1 = as_alike(function, x0=x0, x1=x1)
    return x0 - x1


def squared_error(x0: VariableLike, x1: VariableLike) -> Variable:
    """Return `(x0 - x1) ** 2`."""
    difference = _difference("squared_error", x0, x1)
    return difference * difference


def squared_difference(x1: VariableLike, x2: VariableLike) -> Variable:
    """Return `(x1 - x2) ** 2`."""
    return squared_error(x1, x2)


def mean_squared_error(x0: VariableLike, x1: VariableLike) -> Variable:
    """Return the mean of `(x0 - x1) ** 2` over all elements.

    Args:
        x0: Floats of any shape.
        x1: Floats of the same shape and dtype.

    Shape of the result:
        One number.

    >>> F.mean_squared_error(np.float32([1, 2]), np.float32([1, 5]))
    variable(4.5)
    """
    difference = _difference("mean_squared_error", x0, x1)
    return ops.mean(difference * difference)


def absolute_error(x0: VariableLike, x1: VariableLike) -> Variable:
    """Return `|x0 - x1|`."""
    return abs(_difference("absolute_error", x0, x1))


def mean_absolute_error(x0: VariableLike, x1: VariableLike) -> Variable:
    """Return the mean of `|x0 - x1|` over all elements.

    Args:
        x0: Floats of any shape.
        x1: Floats of the same shape and dtype.

    Shape of the result:
        One number.

    >>> F.mean_absolute_error(np.float32([1, 2]), np.float32([1, 5]))
    variable(1.5)
    """
    return ops.mean(abs(_difference("mean_absolute_error", x0, x1)))


def huber_loss(
    x: VariableLike, t: VariableLike, delta: float, reduce: str = "sum_along_second_axis"
) -> Variable:
    """Return a loss that is half the squared error up to `delta`, and linear beyond it.

    Args:
        x: (batch, features).
        t: The targets, of the same shape.
        delta: The error at which the loss turns linear.
        reduce: 'sum_along_second_axis', or 'no' for each loss.

    Shape of the result:
        (batch,), or the shape of `x` with `reduce='no'`.

    >>> F.huber_loss(np.float32([[1, 3]]), np.float32([[0, 0]]), delta=1).array.round(2)
    array([3.], dtype=float32)
    """
    require_choice("reduce", reduce, "sum_along_second_axis", "no")
    error = _difference("huber_loss", x, t)
    slope = clipped(error, -delta, delta)
    loss = slope * (error - slope * 0.5)
    return loss if reduce == "no" else ops.sum(loss, 1)
