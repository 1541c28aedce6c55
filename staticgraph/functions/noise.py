"""Functions that draw random numbers. `staticgraph.seed` makes them repeat."""

from __future__ import annotations

from typing import Any, Never

import numpy as np

from staticgraph.core import random
from staticgraph.core.recording import handed_out
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.activation import softmax
from staticgraph.functions.arguments import as_alike, as_float
from staticgraph.functions.dense import as_rows, linear
from staticgraph.ir import Array, Shape, ops
from staticgraph.ir.elementwise import add, multiply
from staticgraph.support.configuration import config
from staticgraph.support.spellings import refuse_keywords

__all__ = ["dropout", "gaussian", "gumbel_softmax", "rrelu", "simplified_dropconnect"]


def require_ratio(ratio: float, may_drop_all: bool = False) -> None:
    if not (0 <= ratio < 1 or (may_drop_all and ratio == 1)):
        limit = "at most" if may_drop_all else "below"
        raise ValueError(f"the ratio to drop must be at least 0 and {limit} 1, not {ratio}")


def keep_mask(shape: Shape, ratio: float, like: Variable, may_drop_all: bool = False) -> Array:
    """Return booleans that are each false with probability `ratio`."""
    require_ratio(ratio, may_drop_all)
    return ops.greater_equal(random.uniform(shape, np.float32, like), float(ratio))


def dropout(
    x: VariableLike,
    ratio: float = 0.5,
    *,
    mask: Array = None,
    return_mask: bool = False,
    **unknown: Never,
) -> Any:
    """While `config.train`, zero each element with probability `ratio` and scale up the rest.

    `return_mask` also returns the array that `x` was multiplied by, and `mask` reuses one.

    Args:
        x: Floats of any shape.
        ratio: From 0 to below 1.
        mask: Factors shaped like `x`, in place of new ones.
        return_mask: Whether to return `(y, mask)`.

    Shape of the result:
        The shape of `x`.

    >>> F.dropout(np.ones(1000, np.float32), 0.5).max()
    variable(2.)
    """
    if unknown:
        refuse_keywords("dropout", unknown)
    y = x = as_variable(x)
    if config.train:
        if mask is None:
            kept = keep_mask(x.shape, ratio, as_float("dropout", x))
            mask = multiply(ops.cast(kept, x.dtype), 1 / (1 - float(ratio)))
        y = x * mask
    return (y, handed_out(mask) if config.train else None) if return_mask else y


def gaussian(
    mean: VariableLike, ln_var: VariableLike, *, eps: Array = None, return_eps: bool = False
) -> Any:
    """Draw from normal distributions, differentiably in the mean and the log-variance.

    `return_eps` also returns the standard normal noise, and `eps` reuses some.
    """
    mean, ln_var = as_alike("gaussian", mean=mean, ln_var=ln_var)
    if eps is None:
        eps = random.normal(mean.shape, mean.dtype, mean)
    y = mean + ops.exp(ln_var * 0.5) * eps
    return (y, handed_out(eps)) if return_eps else y


def open_uniform(shape: Shape, like: Variable) -> Variable:
    """Return numbers strictly between 0 and 1, whose logarithms are finite."""
    dtype = np.promote_types(like.dtype, np.float32)
    return as_variable(
        ops.maximum(random.uniform(shape, dtype, like), float(np.finfo(dtype).eps / 4))
    )


def gumbel_noise(shape: Shape, like: Variable) -> Variable:
    return ops.cast(-ops.log(-ops.log(open_uniform(shape, like))), like.dtype)


def gumbel_softmax(log_pi: VariableLike, tau: float = 0.1, axis: int = 1) -> Variable:
    """Draw nearly one-hot samples of categories, differentiably. Lower `tau` is sharper."""
    log_pi = as_float("gumbel_softmax", log_pi)
    if not log_pi.shape:
        return ops.full((), 1, log_pi)
    return softmax((log_pi + gumbel_noise(log_pi.shape, log_pi)) / tau, axis)


def rrelu(
    x: VariableLike,
    l: float = 1 / 8,  # noqa: E741
    u: float = 1 / 3,
    *,
    r: Array = None,
    return_r: bool | None = None,
) -> Any:
    """A leaky relu whose slopes are uniform in [l, u) while `config.train`, and then their mean.

    `return_r` also returns the slopes, and `r` reuses some.
    """
    if not 0 <= l <= u < 1:
        raise ValueError(f"rrelu's slopes need 0 <= l <= u < 1, not l={l} and u={u}")
    x = as_float("rrelu", x)
    if not config.train:
        r = ops.full(x.shape, (l + u) / 2, x.array)
    elif r is None:
        r = add(multiply(random.uniform(x.shape, x.dtype, x), float(u - l)), float(l))
    y = ops.where(ops.less(x, 0), x * r, x)
    return (y, handed_out(r)) if return_r else y


def simplified_dropconnect(
    x: VariableLike,
    W: VariableLike,
    b: VariableLike | None = None,
    ratio: float = 0.5,
    train: bool = True,
    mask: VariableLike | None = None,
    use_batchwise_mask: bool = True,
) -> Variable:
    """`linear`, with each weight dropped with probability `ratio` if `train`.

    Each sample has a mask of its own, unless `use_batchwise_mask` is false.
    """
    x, W = as_rows(as_variable(x)), as_variable(W)
    if not train and mask is None:
        return linear(x, W, b)
    W = ops.cast(W, x.dtype) if W.dtype.kind == x.dtype.kind == "f" else W
    if mask is None:
        mask = keep_mask((len(x), *W.shape) if use_batchwise_mask else W.shape, ratio, W)
    kept = W * ops.cast(as_variable(mask), W.dtype) * (1 / (1 - ratio) if train else 1)
    if kept.ndim == 2:
        return linear(x, kept, b)
    y = ops.contract("mnk,mk->mn", kept, x)
    return y if b is None else y + b
