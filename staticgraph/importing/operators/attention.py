"""Attention that an exporter wrote in pieces. It gives what they give, NaN included."""

from __future__ import annotations

import math
from typing import Any, Literal

from staticgraph.functions.activation import Softmax
from staticgraph.functions.arguments import widened
from staticgraph.functions.attention import AttentionProducts, AttentionWeights
from staticgraph.importing.operators.reductions import softmax
from staticgraph.importing.operators.table import broadcast_shapes, operator
from staticgraph.ir import Array, Value, ops
from staticgraph.ir.op import operation
from staticgraph.support.configuration import matmul_precision_for

Zeroed = Literal["nothing", "NaN", "hidden rows"]
"""The weights that the pieces replace by 0. A hidden row is one whose mask is all -inf."""


@operation
class PlainAttentionWeights(AttentionWeights):
    """Scores that are all -inf give NaN, as in any other softmax."""

    def expand(self, products: Any, scale: Any, *mask: Any) -> Value:
        return Softmax(products.ndim - 1).expand(self._scores(products, scale, *mask))

    def reference(self, *arrays: Any) -> Array:
        return Softmax(arrays[0].ndim - 1).reference(self._scores(*arrays))


@operator("staticgraph.Attention")
def attention(
    query: Value,
    columns: Value,
    value: Value,
    mask: Value = None,
    *,
    scale: float,
    normalizing: dict[str, int],
    zeroed: Zeroed,
) -> Value:
    """`softmax(scale * query @ columns + mask) @ value`."""
    is_hidden = None
    if zeroed == "hidden rows":
        is_hidden = ops.equal(ops.max(ops.stop_gradient(mask), -1, keepdims=True), -math.inf)
        mask = ops.where(is_hidden, 0, mask)
    if not _is_attention(query, columns, value, mask, **normalizing):
        # The file may have scaled the operands first, to keep their product within float16.
        scores = ops.cast(ops.matmul(widened(query), widened(columns)) * scale, query.dtype)
        weights = softmax(scores if mask is None else scores + mask, **normalizing)
        is_zeroed = ops.not_equal(weights, weights) if zeroed == "NaN" else is_hidden
        return ops.matmul(weights if is_zeroed is None else ops.where(is_zeroed, 0, weights), value)
    precision, wide = matmul_precision_for(query.dtype), widened(value)
    key = ops.transpose(columns, (*range(columns.ndim - 2), columns.ndim - 1, columns.ndim - 2))
    products = AttentionProducts(precision)(widened(query), widened(key))
    # The kind that gives zeros keeps the gradient of a hidden row finite too, as PyTorch does.
    normalize = (AttentionWeights if zeroed == "NaN" else PlainAttentionWeights)(False)
    weights = normalize(products, scale, *([] if mask is None else [widened(mask)]))
    y = ops.matmul(weights, wide, precision=precision)
    if zeroed != "nothing":
        # The kernel keeps its weights to itself. Zeros times the values are 0, if those are finite.
        of_zeros = ops.sum(ops.stop_gradient(wide) * 0, -2, keepdims=True)
        y = ops.where(ops.not_equal(y, y) if zeroed == "NaN" else is_hidden, of_zeros, y)
    return ops.cast(y, query.dtype)


def _is_attention(
    query: Value, columns: Value, value: Value, mask: Value, opset: int, axis: int | None = None
) -> bool:
    if min(query.ndim, columns.ndim, value.ndim) < 2 or not (query.size and columns.size):
        return False
    leading = broadcast_shapes(query.shape[:-2], columns.shape[:-2])
    scores = (*leading, query.shape[-2], columns.shape[-1])
    axis = (1 if opset < 13 else -1) if axis is None else axis
    fits = mask is None or (mask.ndim and broadcast_shapes(mask.shape, scores) == scores)
    return bool(fits) and axis in (-1, len(scores) - 1)
