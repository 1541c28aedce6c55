"""Calls whose meaning PyTorch's exporter loses, in terms of calls whose meaning it keeps."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir, opset18
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention
from torch.nn import functional

from staticgraph.support.tree import leaves, map_leaves


def _embedding(ids: Any, weight: Any, padding_idx: int | None = None, **others: Any) -> Any:
    y = functional.embedding(ids, weight, **others)
    if padding_idx is None:
        return y
    return torch.where((ids == padding_idx % weight.shape[0])[..., None], y.detach(), y)


def _squeeze(input: Any, *dims: Any, **named: Any) -> Any:
    """ONNX raises for an axis whose size is not 1, which PyTorch leaves."""
    if not (listed := leaves((dims, named))) or not input.ndim:
        return input.squeeze()
    for dim in sorted({dim % input.ndim for dim in listed if input.shape[dim] == 1}, reverse=True):
        input = input.squeeze(dim)
    return input


def _with_fixed_width(recur: Callable[..., Any]) -> Callable[..., Any]:
    """The exporter fails on a first state whose last axis is still a symbol."""

    def fixed(h: Any) -> Any:
        if torch.is_tensor(h) and h.ndim == 3 and isinstance(h.shape[2], torch.SymInt):
            return h.index_select(2, torch.arange(int(h.shape[2]), device=h.device))
        return h

    return lambda x, *others: recur(x, *map_leaves(fixed, others))


def _floor_divide(a: Any, b: Any) -> Any:
    """The exporter rounds towards zero, which spoils `-(-size // step)`."""
    return opset18.Div(opset18.Sub(a, opset18.Mod(a, b)), b)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A query that sees no key gives zeros, and not the exporter's NaN or mean of the values."""
    settings = dropout_p, is_causal, scale, enable_gqa
    if attn_mask is None:
        return aten_scaled_dot_product_attention(query, key, value, None, *settings)
    zero, lowest = (opset18.Constant(value=ir.tensor(n, query.dtype)) for n in (0.0, -math.inf))
    if attn_mask.dtype == ir.DataType.BOOL:
        attn_mask = opset18.Where(attn_mask, zero, lowest)
    is_hidden = opset18.Equal(opset18.ReduceMax(attn_mask, [-1]), lowest)
    attn_mask = opset18.Where(is_hidden, zero, attn_mask)
    y = aten_scaled_dot_product_attention(query, key, value, attn_mask, *settings)
    return opset18.Where(is_hidden, zero, y)


REWRITTEN: dict[Any, Callable[..., Any]] = {
    functional.embedding: _embedding,
    torch.lstm: _with_fixed_width(torch.lstm),
    torch.gru: _with_fixed_width(torch.gru),
    torch.squeeze: _squeeze,
    torch.Tensor.squeeze: _squeeze,
}
TRANSLATED: dict[Any, Any] = {
    operator.floordiv: _floor_divide,
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
}
