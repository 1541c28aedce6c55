"""Attention and rotary positions, which Chainer does not have."""

from __future__ import annotations

import math

import numpy as np

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.activation import softmax
from staticgraph.functions.arguments import as_float, as_labels, on_device_of, require, widened
from staticgraph.functions.noise import dropout
from staticgraph.ir import ops
from staticgraph.ir.elementwise import common_dtype
from staticgraph.support.configuration import matmul_precision_for

__all__ = ["rotary_embedding", "scaled_dot_product_attention"]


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

    Args:
        query: (..., queries, depth).
        key: (..., keys, depth).
        value: (..., keys, features).
        mask: Booleans or floats, or None.
        causal: Whether a query sees no later key.
        scale: The factor on the scores.
        dropout_ratio: The share of the weights that is dropped while `config.train`.

    Shape of the result:
        (..., queries, features).

    >>> x = np.ones((2, 4, 16, 8), np.float32)
    >>> F.scaled_dot_product_attention(x, x, x, causal=True).shape
    (2, 4, 16, 8)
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
    dtype = common_dtype("attention", (query, key, value), "f")
    query, key, value = widened(query), widened(key), widened(value)  # Scores outgrow float16.
    precision = matmul_precision_for(dtype)
    scores = ops.matmul(query, key, transb=True, precision=precision)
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
    weights = dropout(weights, dropout_ratio) if dropout_ratio else weights
    return ops.cast(ops.matmul(weights, value, precision=precision), dtype)


def rotary_embedding(
    x: VariableLike,
    positions: VariableLike | None = None,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
) -> Variable:
    """Turn pairs of features by angles that grow with the position (RoPE).

    Args:
        x: Queries or keys, (..., length, depth), with an even depth.
        positions: Integers that broadcast to (..., length). By default 0, 1, 2 and so on.
        base: Pair `i` turns by `position * base ** (-2 * i / depth)`.
        interleaved: Whether pair `i` is features `2 * i` and `2 * i + 1`, as in GPT-J, and not
            `i` and `i + depth / 2`, as in Hugging Face's Llama.

    Returns:
        A Variable shaped like `x`.

    >>> rotary_embedding(np.float32([[1, 0], [1, 0]])).array.round(2)
    array([[1.  , 0.  ],
           [0.54, 0.84]], dtype=float32)
    """
    x = as_float("rotary_embedding", x)
    summary = "rotary_embedding takes (..., length, depth), with an even depth."
    require(x.ndim >= 2 and x.shape[-1] % 2 == 0, summary, "split the heads off first.", x=x)
    if not base > 0:
        raise ValueError(f"rotary_embedding's base must be positive, and is {base}")
    wide, half = widened(x), x.shape[-1] // 2
    if positions is None:
        places = ops.iota(wide, -2)
    else:
        places = as_labels("rotary_embedding", positions)
        sizes = zip(places.shape[::-1], x.shape[-2::-1], strict=False)
        fits = places.ndim < x.ndim and all([size in (1, full) for size, full in sizes])
        summary = "rotary_embedding takes positions that broadcast to all but the last axis of x."
        require(fits, summary, "give (length,), or (batch, 1, length).", x=x, positions=places)
        places = ops.reshape(places, (*places.shape, 1))
    speeds = on_device_of(x, [base ** (-i / half) for i in range(half)], wide.dtype)
    angles = ops.cast(places, wide.dtype) * speeds
    cos, sin = ops.cos(angles), ops.sin(angles)
    a, b = (
        (wide[..., ::2], wide[..., 1::2]) if interleaved else (wide[..., :half], wide[..., half:])
    )
    turned = [a * cos - b * sin, a * sin + b * cos]
    if interleaved:
        turned = [ops.reshape(part, (*part.shape, 1)) for part in turned]
    return ops.cast(ops.reshape(ops.concat(turned, -1), x.shape), x.dtype)
