"""Finds, among primitives, what other formats have one operator for."""

import numpy as np

from staticgraph.ir import Node
from staticgraph.ir.movement import Assemble, Reshape
from staticgraph.ir.reductions import Sum
from staticgraph.ir.sources import Constant


def concatenation_axis(op: Assemble) -> int | None:
    """Return the axis along which several parts lie in order and without gaps, if there is one."""
    for axis in range(len(op.shape) if len(op.boxes) > 1 else 0):
        box, end = list(map(range, op.shape)), 0
        for actual in op.boxes:
            box[axis] = range(end, end := end + len(actual[axis]))
            if tuple(box) != actual:
                break
        else:
            if end == op.shape[axis]:
                return axis
    return None


def as_mean(product: Node) -> tuple[Node, tuple[int, ...], bool] | None:
    """Return the operand, the axes and `keepdims`, if a multiplication finishes a mean."""
    total, factor = product.inputs
    kept = not isinstance(total.op, Reshape)
    summed = total if kept else total.inputs[0]
    if not isinstance(summed.op, Sum) or not isinstance(factor.op, Constant) or factor.shape:
        return None
    (x,), axes = summed.inputs, summed.op.axes
    dropped = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    if not axes or not x.size or x.dtype.kind != "f" or not (kept or total.shape == dropped):
        return None
    is_mean = factor.op.value == np.array(summed.size / x.size, x.dtype)
    return (x, axes, kept) if is_mean else None
