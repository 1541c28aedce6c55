"""Attention, which Chainer does not have."""

from __future__ import annotations

import math

import numpy as np

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.activation import softmax
from staticgraph.functions.arguments import as_float, require
from staticgraph.functions.noise import dropout
from staticgraph.ir import ops

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: VariableLike,
    key: VariableLike,
    value: VariableLike,
    mask: VariableLike | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout_ratio: float = 0.0,
) -> Variable:
    """Return `softmax(scale * query @ key.T) @ value`, for each of any leading axes.

    The shapes are (..., queries, depth), (..., keys, depth) and (..., keys, features), and `scale`
    defaults to `1 / sqrt(depth)`. `mask` broadcasts to (..., queries, keys): booleans are true
    where a query may attend, and floats are added to the scores. With `causal`, query `i` attends
    to keys 0 to `i`. A query that a boolean mask leaves without a key gives zeros.
    """
    query, key, value = (as_float("attention", x) for x in (query, key, value))
    require(
        min(query.ndim, key.ndim, value.ndim) >= 2
        and query.shape[-1] == key.shape[-1] > 0
        and key.shape[-2] == value.shape[-2],
        "attention takes queries and keys of one depth, and one value for each key.",
        "give (..., queries, depth), (..., keys, depth) and (..., keys, features).",
        query=query,
        key=key,
        value=value,
    )
    scores = ops.matmul(query, key, transb=True)
    scores = scores * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    allowed = ops.less_equal(ops.iota(scores, -1), ops.iota(scores, -2)) if causal else None
    may_hide_all = mask is not None and mask.dtype.kind == "b"
    if mask is not None:
        mask = ops.broadcast_to(as_variable(mask), scores.shape)
        if may_hide_all:
            allowed = mask if allowed is None else ops.bitwise_and(allowed, mask)
        else:
            fix = "compare it first, as in `mask != 0`."
            require(mask.dtype.kind == "f", "a mask holds booleans or floats.", fix, mask=mask)
            scores = scores + ops.cast(mask, scores.dtype)
    if allowed is not None:
        # A finite stand-in for -inf keeps a row that is wholly hidden free of NaN.
        hidden = float(np.finfo(scores.dtype).min) if may_hide_all else -math.inf
        scores = ops.where(allowed, scores, hidden)
    weights = softmax(scores, -1)
    if may_hide_all:
        weights = ops.where(allowed, weights, 0)
    return ops.matmul(dropout(weights, dropout_ratio) if dropout_ratio else weights, value)
