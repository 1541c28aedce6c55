"""The operations that run a library's routine, as far as ONNX can express them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from staticgraph.export.onnx.builder import Builder, Step, translates
from staticgraph.functions.array.sorting import TopIndices
from staticgraph.functions.math import linalg, special
from staticgraph.ir import Node, Value, elementwise, ops


@translates(elementwise.Arctan2)
def _arctan2(b: Builder, node: Node, *xs: str) -> str:
    def by_quadrant(rise: Value, run: Value) -> Value:
        def is_negative(x: Value) -> Value:  # The reciprocal tells the two zeros apart.
            return ops.less(x + 1 / x, 0)

        angle = elementwise.arctan(ops.where(ops.equal(rise, 0), run * 0, rise / run))
        turned = ops.where(is_negative(rise), angle - math.pi, angle + math.pi)
        return ops.where(is_negative(run), turned, angle)

    return b.formula(by_quadrant, node)


_ERFC_FITTED, _ERFC_ZERO, _ERFC_KNEE = 26.5, 28.0, 3.0
_ERFC_STRETCH = 2 * (_ERFC_FITTED + _ERFC_KNEE) / _ERFC_FITTED


@functools.cache
def _erfc_polynomial(degree: int) -> list[float]:
    """Fit `erfc(x) * exp(x * x) * (x + knee)`, with the range of x mapped to [-1, 1]."""

    def scaled(t: float) -> float:
        x = _ERFC_KNEE * (t + 1) / (_ERFC_STRETCH - t - 1)
        return math.erfc(x) * math.exp(x * x) * (x + _ERFC_KNEE)

    return chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(scaled), degree)).tolist()


@translates(special.Erfc)
def _erfc(b: Builder, node: Node, x: str) -> str:
    def with_its_tail(x: Value) -> Value:  # `1 - erf(x)` is 0 from about 4 on.
        size = abs(ops.cast(x, np.promote_types(node.dtype, np.float32)))
        size = ops.where(ops.less(_ERFC_ZERO, size), _ERFC_ZERO, size)
        t = size / (size + _ERFC_KNEE) * _ERFC_STRETCH - 1
        *lower, total = _erfc_polynomial(20 if node.dtype == np.float64 else 10)
        for coefficient in reversed(lower):
            total = t * total + coefficient
        y = total / (size + _ERFC_KNEE) * ops.exp(-size * size)
        return ops.cast(ops.where(ops.less(x, 0), 2 - y, y), node.dtype)

    return b.formula(with_its_tail, node)


@translates(linalg.Fourier)
def _fourier(b: Builder, node: Any, parts: str) -> str:
    *batch, length = node.shape[1:]
    signals = b.transpose(b.reshape(parts, (2, math.prod(batch), length)), (1, 2, 0))
    # The transformed axis is by default 1 before opset 20 and -2 from then on: the same one here.
    y = b.emit("DFT", signals, inverse=int(node.op.inverse))
    if node.op.inverse:
        y = b.emit("Mul", y, b.literal(length, node.dtype))
    return b.reshape(b.transpose(y, (2, 0, 1)), node.shape)


@translates(TopIndices)
def _top_indices(b: Builder, node: Any, x: str) -> str:
    dtype = node.inputs[0].dtype
    x = b.cast(x, dtype, np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.int64)
    values, indices = b.names.numbered("TopK"), b.names.numbered("TopK")
    settings = {"axis": 1, "largest": int(node.op.largest)}
    b.steps.append(Step("TopK", (x, b.literal([node.op.count])), (values, indices), settings))
    return indices
