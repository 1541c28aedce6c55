"""The operations that run a library's routine, as far as ONNX can express them."""

from __future__ import annotations

import math
from typing import Any

from staticgraph.export.onnx.builder import Builder, translates
from staticgraph.functions.math import linalg, special
from staticgraph.ir import Node, Value, ops


@translates(special.Arctan2)
def _arctan2(b: Builder, node: Node, *xs: str) -> str:
    def by_quadrant(rise: Value, run: Value) -> Value:
        def is_negative(x: Value) -> Value:  # The reciprocal tells the two zeros apart.
            return ops.less(x + 1 / x, 0)

        angle = special.Arctan()(ops.where(ops.equal(rise, 0), run * 0, rise / run))
        turned = ops.where(is_negative(rise), angle - math.pi, angle + math.pi)
        return ops.where(is_negative(run), turned, angle)

    return b.formula(by_quadrant, node)


@translates(special.Erfc)
def _erfc(b: Builder, node: Node, x: str) -> str:
    return b.formula(lambda x: 1 - ops.erf(x), node)


@translates(linalg.Fourier)
def _fourier(b: Builder, node: Any, parts: str) -> str:
    *batch, length = node.shape[1:]
    signals = b.transpose(b.reshape(parts, (2, math.prod(batch), length)), (1, 2, 0))
    # The transformed axis is by default 1 before opset 20 and -2 from then on: the same one here.
    y = b.emit("DFT", signals, inverse=int(node.op.inverse))
    if node.op.inverse:
        y = b.emit("Mul", y, b.literal(length, node.dtype))
    return b.reshape(b.transpose(y, (2, 0, 1)), node.shape)
