"""The composites that ONNX has an operator for. A rule that declines leaves the expansion."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from staticgraph.export.onnx.builder import Builder, translates
from staticgraph.functions import activation, dense
from staticgraph.functions.conv import convolution_ops, pooling
from staticgraph.functions.normalization import standardizing
from staticgraph.ir import Node, ops
from staticgraph.ir.sizes import is_symbolic

_ACTIVATIONS: dict[Any, tuple[str, dict[str, str]]] = {
    activation.Relu: ("Relu", {}),
    activation.Sigmoid: ("Sigmoid", {}),
    activation.Softplus: ("Softplus", {}),
    activation.LeakyRelu: ("LeakyRelu", {"alpha": "slope"}),
    activation.Elu: ("Elu", {"alpha": "alpha"}),
    activation.Softmax: ("Softmax", {"axis": "axis"}),
    activation.LogSoftmax: ("LogSoftmax", {"axis": "axis"}),
}


@translates(*_ACTIVATIONS)
def _activation(b: Builder, node: Node, x: str) -> str:
    kind, fields = _ACTIVATIONS[type(node.op)]
    return b.emit(kind, x, **{key: getattr(node.op, field) for key, field in fields.items()})


@translates(activation.ClippedRelu)
def _clipped_relu(b: Builder, node: Any, x: str) -> str:
    return b.emit("Clip", x, b.literal(0, node.dtype), b.literal(node.op.ceiling, node.dtype))


@translates(dense.Linear)
def _linear(b: Builder, node: Node, *operands: str) -> str:
    return b.emit("Gemm", *operands, transB=1)


@translates(ops.ArgExtremum)
def _arg_extremum(b: Builder, node: Any, x: str) -> str | None:
    if node.inputs[0].dtype.kind != "f":
        return None
    return b.emit("ArgMax" if node.op.largest else "ArgMin", x, axis=node.op.axis, keepdims=0)


def _geometry(op: Any) -> dict[str, list[int]] | None:
    """Return the attributes for an operation's windows, unless they depend on a size."""
    before, after = map(list, zip(*op.pads, strict=True))
    if any(map(is_symbolic, (*op.window, *op.strides, *before))):
        return None
    for axis, covering in enumerate(op.derived("pads") or ()):
        if is_symbolic(op.size[axis]) and covering == op.pads[axis]:
            after[axis] = before[axis] + op.strides[axis] - 1  # It covers an image of any size.
    if any(map(is_symbolic, after)):
        return None
    sizes = {"kernel_shape": op.window, "strides": op.strides, "pads": before + after}
    return {key: list(map(int, values)) for key, values in sizes.items()}


@translates(convolution_ops.Convolution)
def _convolution(b: Builder, node: Any, *operands: str) -> str | None:
    if (geometry := _geometry(node.op)) is None:
        return None
    options = {"dilations": list(node.op.dilations), "group": node.op.groups}
    return b.emit("Conv", *operands, **geometry, **options)


@translates(convolution_ops.Deconvolution)
def _deconvolution(b: Builder, node: Any, *operands: str) -> str | None:
    op, geometry = node.op, _geometry(replace(node.op, cover_all=False))
    axes = zip(op.padded_size, op.positions, op.window, op.strides, op.dilations, strict=True)
    unreached = [size - ((count - 1) * s + (k - 1) * d + 1) for size, count, k, s, d in axes]
    if geometry is None or any(map(is_symbolic, unreached)):
        return None
    options = {"dilations": list(op.dilations), "group": op.groups, "output_padding": unreached}
    return b.emit("ConvTranspose", *operands, **geometry, **options)


@translates(pooling.MaxPooling, pooling.AveragePooling, pooling.UnpaddedAveragePooling)
def _pooling(b: Builder, node: Any, x: str) -> str | None:
    geometry, rank = _geometry(node.op), len(node.op.window)
    largest = isinstance(node.op, pooling.MaxPooling)
    if geometry is None:
        is_global = node.op.window == node.op.size == node.op.padded_size
        return b.emit("GlobalMaxPool" if largest else "GlobalAveragePool", x) if is_global else None
    counts_padding, pads = not isinstance(node.op, pooling.UnpaddedAveragePooling), geometry["pads"]
    pads_first = any(map(int.__ge__, pads, geometry["kernel_shape"] * 2))  # Runtimes reject those.
    if rank > 3 or (pads_first and not counts_padding):
        return None
    if pads_first:
        widths = b.literal([0, 0, *pads[:rank], 0, 0, *pads[rank:]])
        x = b.emit("Pad", x, widths, b.literal(-math.inf if largest else 0, node.dtype))
        geometry["pads"] = [0] * len(pads)
    if largest:
        return b.emit("MaxPool", x, **geometry)
    return b.emit("AveragePool", x, **geometry, count_include_pad=int(counts_padding))


@translates(standardizing.FixedBatchNormalization)
def _batch_normalization(b: Builder, node: Any, *operands: str) -> str | None:
    if node.ndim < 2 or node.op.axes != (0, *range(2, node.ndim)):
        return None
    return b.emit("BatchNormalization", *operands, epsilon=node.op.eps)


@translates(standardizing.LayerNormalization)
def _layer_normalization(b: Builder, node: Any, *operands: str) -> str | None:
    x, _, _, gamma, beta = operands
    first = node.ndim - len(node.op.axes)
    trailing = node.op.axes == tuple(range(first, node.ndim))
    if not trailing or any(p.shape != node.shape[first:] for p in node.inputs[3:]):
        return None
    return b.emit("LayerNormalization", x, gamma, beta, axis=first, epsilon=node.op.eps)


@translates(standardizing.LocalResponseNormalization)
def _local_response_normalization(b: Builder, node: Any, x: str) -> str | None:
    op, size = node.op, node.op.n // 2 * 2 + 1
    if node.ndim != 4 or min(op.alpha, op.beta, size) <= 0:
        return None
    return b.emit("LRN", x, size=size, alpha=op.alpha * size, beta=op.beta, bias=op.k)
