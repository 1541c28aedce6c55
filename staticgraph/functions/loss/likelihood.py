"""Losses from Bernoulli and normal likelihoods."""

from __future__ import annotations

import math

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.activation import softplus
from staticgraph.functions.arguments import (
    as_float,
    as_labels,
    mean_over_batch,
    reduced,
    require,
    require_choice,
    widened,
)
from staticgraph.ir import ops

__all__ = ["bernoulli_nll", "gaussian_kl_divergence", "gaussian_nll", "sigmoid_cross_entropy"]


def sigmoid_cross_entropy(
    x: VariableLike, t: VariableLike, normalize: bool = True, reduce: str = "mean"
) -> Variable:
    """Return the cross entropy between `sigmoid(x)` and integer labels of 0 and 1.

    Labels of -1 are skipped. With `reduce="mean"` the sum is divided by the number of labels
    left, or by the batch size if `normalize` is false; `reduce="no"` returns each loss.

    Args:
        x: Scores of any shape.
        t: Integers of the same shape.
        normalize: Whether the mean is over the labels that count, and not over the batch.
        reduce: 'mean', or 'no' for each loss.

    Shape of the result:
        One number, or the shape of `x` with `reduce='no'`.

    >>> x, t = np.float32([-1, 0, 2]), np.array([0, -1, 1])
    >>> F.sigmoid_cross_entropy(x, t, reduce='no').array.round(2)
    array([0.31, 0.  , 0.13], dtype=float32)
    """
    require_choice("reduce", reduce, "mean", "no")
    x, t = as_float("sigmoid_cross_entropy", x), as_labels("sigmoid_cross_entropy", t)
    summary = "sigmoid_cross_entropy takes one label for each score."
    require(x.shape == t.shape, summary, "reshape t to the shape of x.", x=x, t=t)
    logit, counted = widened(x), ops.not_equal(t, -1)
    # For a label of 1, softplus(x) - x would cancel away the small loss of a confident score.
    flipped = ops.where(ops.equal(t, 0), logit, -logit)
    beyond_one = ops.cast(ops.where(ops.equal(t, 0), 0, t - 1), logit.dtype)
    extra = ops.where(ops.equal(beyond_one, 0), 0, logit) * beyond_one  # Never inf * 0.
    loss = ops.where(counted, softplus(flipped) - extra, 0)
    if reduce == "mean" and normalize:
        loss = ops.masked_mean(loss, counted)
    elif reduce == "mean":
        loss = mean_over_batch(loss)
    return ops.cast(loss, x.dtype)


def bernoulli_nll(x: VariableLike, y: VariableLike, reduce: str = "sum") -> Variable:
    """Return the negative log-likelihood of `x` under Bernoulli distributions with logits `y`."""
    y = as_variable(y)
    return reduced(softplus(y) - y * x, reduce, "sum", "mean", "no")


def gaussian_nll(
    x: VariableLike, mean: VariableLike, ln_var: VariableLike, reduce: str = "sum"
) -> Variable:
    """Return the negative log-likelihood of `x` under normal distributions."""
    ln_var, error = as_variable(ln_var), as_variable(mean) - x
    loss = (error * error * ops.exp(-ln_var) + ln_var + math.log(2 * math.pi)) * 0.5
    return reduced(loss, reduce, "sum", "mean", "no")


def gaussian_kl_divergence(
    mean: VariableLike, ln_var: VariableLike, reduce: str = "sum"
) -> Variable:
    """Return the KL divergence of normal distributions from the standard one."""
    mean, ln_var = as_variable(mean), as_variable(ln_var)
    loss = (mean * mean + ops.exp(ln_var) - ln_var - 1) * 0.5
    return reduced(loss, reduce, "sum", "mean", "no")
