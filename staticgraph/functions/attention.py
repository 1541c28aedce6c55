"""Attention and rotary positions, which Chainer does not have."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from staticgraph.core import random
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import as_float, as_labels, on_device_of, require, widened
from staticgraph.functions.noise import require_ratio
from staticgraph.ir import Array, Composite, ops
from staticgraph.ir.elementwise import common_dtype
from staticgraph.ir.op import Saves, operation
from staticgraph.ir.spec import Value
from staticgraph.support import unpatched
from staticgraph.support.configuration import config, matmul_precision_for

__all__ = ["rotary_embedding", "scaled_dot_product_attention"]

_MOST_SAVED_WEIGHTS = 1 << 19


@operation
class AttentionProducts(Composite):
    """(query, key) -> `query @ key.T`."""

    precision: str
    is_recomputed = True

    def expand(self, query: Any, key: Any) -> Value:
        return ops.matmul(query, key, transb=True, precision=self.precision)

    def vjp(self, wrt: int, gy: Any, y: Any, query: Any, key: Any) -> Value:
        return ops.matmul(gy, query if wrt else key, transa=bool(wrt), precision=self.precision)


@operation
class AttentionWeights(Composite):
    """(products, scale, *mask) -> the softmax of the scores, or zeros if they are all -inf."""

    is_causal: bool
    saves = Saves.BOTH
    is_recomputed = True

    def expand(self, products: Any, scale: Any, *mask: Any) -> Value:
        scores = self._scores(products, scale, *mask)
        exponential = ops.exp(scores - _peak(scores))
        return exponential * _normalizer(exponential)

    def reference(self, *arrays: Any) -> Array:
        y = self._scores(*arrays)
        y -= _peak(y)
        unpatched.exp(y, out=y)
        y *= _normalizer(y)
        return y

    def vjp(self, wrt: int, gy: Any, y: Any, products: Any, scale: Any, *mask: Any) -> Value:
        slopes = self._where_allowed(y * (gy - ops.sum(y * gy, -1, keepdims=True)), 0, *mask)
        return slopes if wrt == 2 else slopes * (products if wrt else scale)

    def is_worth_saving(self, size: int, operands: int) -> bool:
        # Under a mask it is quicker to compute them again, since the kernel skips hidden keys.
        return not self.is_causal and operands == 2 and size <= _MOST_SAVED_WEIGHTS

    def _scores(self, products: Value, scale: Value, *mask: Value) -> Value:
        scores = ops.multiply(products, scale)
        if mask and mask[0].dtype.kind == "f":
            scores = ops.add(scores, ops.broadcast_to(mask[0], scores.shape))
        return self._where_allowed(scores, -math.inf, *mask)

    def _where_allowed(self, x: Value, otherwise: float, *mask: Value) -> Value:
        tests = [ops.less_equal(ops.iota(x, -1), ops.iota(x, -2))] if self.is_causal else []
        tests += [ops.broadcast_to(given, x.shape) for given in mask if given.dtype.kind == "b"]
        return ops.where(functools.reduce(ops.bitwise_and, tests), x, otherwise) if tests else x


def _peak(scores: Value) -> Value:
    return ops.maximum(ops.max(scores, -1, keepdims=True), np.finfo(scores.dtype).min.item())


def _normalizer(exponential: Value) -> Value:
    """A row that is not all zeros holds exp(0)."""
    return 1 / ops.maximum(ops.sum(exponential, -1, keepdims=True), 1)


@operation
class DropoutFactors(Composite):
    """(counter, x) -> what `dropout` multiplies `x` by."""

    ratio: float
    differentiable = False
    is_recomputed = True

    def expand(self, counter: Any, x: Any) -> Value:
        kept = ops.greater_equal(random.uniform_from(counter, x.shape, np.float32, x), self.ratio)
        return ops.multiply(ops.cast(kept, x.dtype), 1 / (1 - self.ratio))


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
    to keys 0 to `i`. A query whose scores are all hidden or -inf gives zeros. A hidden value is
    still multiplied by its weight of 0, so it has to be finite.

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
    masks = [] if mask is None else [as_variable(mask)]
    if masks and masks[0].dtype.kind != "b":
        fix = "compare it first, as in `mask != 0`."
        require(masks[0].dtype.kind == "f", "a mask holds booleans or floats.", fix, mask=masks[0])
        masks = [ops.cast(masks[0], query.dtype)]
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if isinstance(scale, np.generic):
        scale = float(scale)
    elif not isinstance(scale, int | float):
        scale = ops.cast(as_variable(scale), query.dtype)
    precision = matmul_precision_for(dtype)
    weights = AttentionProducts(precision)(query, key)
    if key.shape[-2]:
        weights = AttentionWeights(bool(causal))(weights, scale, *masks)
    if dropout_ratio and config.train:
        require_ratio(ratio := float(dropout_ratio))
        weights = weights * random.drawn(DropoutFactors(ratio), weights)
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
