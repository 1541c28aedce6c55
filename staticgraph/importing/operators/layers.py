"""Products and normalization."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staticgraph import functions as F
from staticgraph.functions.arguments import widened
from staticgraph.importing.operators.table import operator
from staticgraph.ir import Value, ops


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    if a.ndim > 2 and b.ndim == 2:  # One tall product, as in a linear layer.
        rows = ops.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return ops.reshape(ops.matmul(rows, b), (*a.shape[:-1], b.shape[1]))
    return ops.matmul(a, b)


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = ops.matmul(a, b, bool(transA), bool(transB))
    if a.dtype.kind != "f" and (alpha, beta) != (1, 1):
        y, c = (None if x is None else ops.cast(x, np.float64) for x in (y, c))
    y = y if alpha == 1 else y * alpha
    if c is not None and beta:
        y = y + (c if beta == 1 else c * beta)
    return ops.cast(y, a.dtype)


@operator("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    dtype = operands[0].dtype
    return ops.cast(F.einsum(equation.replace(" ", ""), *operands), dtype)


@operator("Det")
def determinant(x: Value) -> Value:
    matrices = ops.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))
    return ops.reshape(F.batch_det(matrices), x.shape[:-2])


def _moments(x: Value, axes: Any) -> tuple[Value, Value]:
    mean = ops.mean(x, axes, keepdims=True)
    return mean, ops.mean((x - mean) * (x - mean), axes, keepdims=True)


@operator("BatchNormalization", most_outputs=3)
def batch_normalization(
    x: Value,
    gamma: Value,
    beta: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Any:
    dtype, batch = mean.dtype, x if x.ndim > 1 else ops.reshape(x, (x.size, 1))
    gamma, beta, mean, var = (ops.cast(p, widened(x).dtype) for p in (gamma, beta, mean, var))
    if not training_mode:
        y = F.fixed_batch_normalization(batch, gamma, beta, mean, var, epsilon)
        return ops.reshape(y, x.shape)
    seen = [ops.reshape(m, mean.shape) for m in _moments(widened(batch), (0, *range(2, x.ndim)))]
    y = F.fixed_batch_normalization(batch, gamma, beta, seen[0], seen[1], epsilon)
    pairs = zip((mean, var), seen, strict=True)
    moved = [ops.cast(old * momentum + new * (1 - momentum), dtype) for old, new in pairs]
    return ops.reshape(y, x.shape), *moved


@operator("MeanVarianceNormalization")
def standardized(x: Value, *, axes: Any = (0, 2, 3)) -> Value:
    """The body that defines it takes float32 alone."""
    mean, var = _moments(widened(x), axes)
    return ops.cast((widened(x) - mean) / (ops.sqrt(var) + 1e-9), x.dtype)


@operator("InstanceNormalization")
def instance_normalization(x: Value, gamma: Value, beta: Value, *, epsilon: float = 1e-5) -> Value:
    return F.group_normalization(x, x.shape[1], gamma, beta, epsilon)


@operator("GroupNormalization")
def group_normalization(
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Value:
    if opset < 21 and gamma.shape == beta.shape == (num_groups,):  # Later, one for each channel.
        gamma, beta = (F.repeat(p, x.shape[1] // num_groups) for p in (gamma, beta))
    return F.group_normalization(x, num_groups, gamma, beta, epsilon)


@operator("LayerNormalization", most_outputs=3, stash_type=(1,))
def layer_normalization(
    x: Value,
    gamma: Value,
    beta: Value = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Any:
    axes = tuple(range(ops.normalize_axis(axis, x), x.ndim))
    y = layer_norm_over(x, gamma, beta, axes=axes, epsilon=epsilon)
    if outputs == 1:
        return y
    mean, var = _moments(ops.cast(x, np.float32), axes)
    return y, mean, 1 / ops.sqrt(var + epsilon)


@operator("staticgraph.LayerNorm")
def layer_norm_over(x: Value, gamma: Value, beta: Value, *, axes: Any, epsilon: float) -> Value:
    """Standardize along any axes. Gamma and beta broadcast."""
    beta = ops.zeros_like(gamma) if beta is None else beta
    if ops.normalize_axes(axes, x) == (x.ndim - 1,) and gamma.shape == beta.shape == x.shape[-1:]:
        return F.layer_normalization(x, gamma, beta, epsilon)
    mean, var = _moments(widened(x), axes)
    return ops.cast((widened(x) - mean) / ops.sqrt(var + epsilon), x.dtype) * gamma + beta


@operator("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    if size % 2:
        return F.local_response_normalization(x, size, bias, alpha / size, beta)
    squares = ops.pad(x * x, [(size // 2 - 1, size // 2)] + [(0, 0)] * (x.ndim - 2))
    first, *others = (ops.slice_axis(squares, 1, i, i + x.shape[1]) for i in range(size))
    return x * (sum(others, first) * (alpha / size) + bias) ** -beta
