"""Calls whose meaning PyTorch's exporter loses, in terms of calls whose meaning it keeps."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18
from torch.nn import functional

from staticgraph.support.tree import leaves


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


def _floor_divide(a: Any, b: Any) -> Any:
    """The exporter rounds towards zero, which spoils `-(-size // step)`."""
    return opset18.Div(opset18.Sub(a, opset18.Mod(a, b)), b)


REWRITTEN: dict[Any, Callable[..., Any]] = {
    functional.embedding: _embedding,
    torch.squeeze: _squeeze,
    torch.Tensor.squeeze: _squeeze,
}
TRANSLATED: dict[Any, Any] = {operator.floordiv: _floor_divide}
