"""Quantized operators. Products are taken in float64, which holds their integers exactly."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph import functions as F
from staticgraph.importing.operators.layers import matmul
from staticgraph.importing.operators.table import DTYPES, along, operator
from staticgraph.importing.operators.windows import AUTO_PADS, convolution
from staticgraph.ir import Value, ops


def _spread(p: Value, x: Value, dtype: Any, axis: int, block_size: int = 0) -> Value:
    """Convert a scale or a zero point, and make it broadcast against `x`."""
    if block_size:
        p = ops.slice_axis(F.repeat(p, block_size, axis), axis, 0, x.shape[axis])
    elif p.size == 1:
        p = ops.reshape(p, ())
    elif p.ndim == 1:
        p = along(p, axis, x.ndim)
    return ops.cast(p, dtype)


def _centered(x: Value, zero: Value, axis: int, block_size: int = 0, dtype: Any = "d") -> Value:
    x = ops.cast(x, dtype)
    return x if zero is None else x - _spread(zero, x, dtype, axis, block_size)


@operator("QuantizeLinear", output_dtype=(0, 2, 3, 4, 5), precision=(0, 1, 10, 11))
def quantize(
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = DTYPES[output_dtype or 2] if zero is None else zero.dtype
    working = DTYPES[precision] if precision else np.promote_types(scale.dtype, np.float16)
    steps = ops.cast(x, working) / _spread(scale, x, working, axis, block_size)
    y = ops.cast(ops.rint(steps), np.float32)
    y = y if zero is None else y + _spread(zero, x, np.float32, axis, block_size)
    return ops.cast(ops.minimum(ops.maximum(y, np.iinfo(dtype).min), np.iinfo(dtype).max), dtype)


@operator("DequantizeLinear", output_dtype=(0, 1, 10))
def dequantize(
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    steps = _centered(x, zero, axis, block_size, np.float32)
    y = steps * _spread(scale, x, np.float32, axis, block_size)
    return ops.cast(y, DTYPES[output_dtype] if output_dtype else scale.dtype)


@operator("MatMulInteger")
def integer_matmul(a: Value, b: Value, a_zero: Value = None, b_zero: Value = None) -> Value:
    return ops.cast(matmul(_centered(a, a_zero, -2), _centered(b, b_zero, -1)), np.int32)


@operator("ConvInteger", auto_pad=AUTO_PADS)
def integer_convolution(
    x: Value, W: Value, x_zero: Value = None, W_zero: Value = None, **geometry: Any
) -> Value:
    y = convolution(_centered(x, x_zero, 1), _centered(W, W_zero, 0), **geometry)
    return ops.cast(y, np.int32)


def _requantized(total: Value, scales: list[tuple[Value, int]], scale: Value, zero: Value) -> Value:
    y = ops.cast(total, np.float64)
    for factor, axis in scales:
        y = y * _spread(factor, y, np.float64, axis)
    return quantize(y, ops.cast(scale, np.float64), zero, axis=-2)


@operator("QLinearMatMul")
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    total = integer_matmul(a, b, a_zero, b_zero)
    return _requantized(total, [(a_scale, -2), (b_scale, -1)], scale, zero)


@operator("QLinearConv", auto_pad=AUTO_PADS)
def quantized_convolution(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    W: Value,
    W_scale: Value,
    W_zero: Value,
    scale: Value,
    zero: Value,
    b: Value = None,
    **geometry: Any,
) -> Value:
    total = integer_convolution(x, W, x_zero, W_zero, **geometry)
    total = total if b is None else total + along(b, 1, x.ndim)
    return _requantized(total, [(x_scale, 1), (W_scale, 1)], scale, zero)
