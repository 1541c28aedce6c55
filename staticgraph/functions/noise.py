"""Functions that draw random numbers. `staticgraph.seed` makes them repeat."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.core import random
from staticgraph.core.configuration import config
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import as_alike, as_float
from staticgraph.ir import Array, Shape, ops

__all__ = ["dropout", "gaussian"]


def keep_mask(shape: Shape, ratio: float, like: Variable) -> Array:
    """Return booleans that are each false with probability `ratio`."""
    if not 0 <= ratio < 1:
        raise ValueError(f"the ratio to drop must be at least 0 and below 1, not {ratio}")
    return ops.greater_equal(random.uniform(shape, np.float32, like), float(ratio))


def dropout(
    x: VariableLike, ratio: float = 0.5, *, mask: Array = None, return_mask: bool = False
) -> Any:
    """While `config.train`, zero each element with probability `ratio` and scale up the rest.

    `return_mask` also returns the array that `x` was multiplied by, and `mask` reuses one.
    """
    y = x = as_variable(x)
    if config.train:
        if mask is None:
            kept = keep_mask(x.shape, ratio, as_float("dropout", x))
            mask = ops.cast(kept, x.dtype) * (1 / (1 - float(ratio)))
        y = x * mask
    return (y, mask) if return_mask else y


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
    return (y, eps) if return_eps else y
