"""Finds, among primitives, what other formats have one operator for."""

from staticgraph.ir.boxes import length, spaced, whole_box
from staticgraph.ir.movement import Assemble


def concatenation_axis(op: Assemble) -> int | None:
    """Return the axis along which several parts lie in order and without gaps, if there is one."""
    for axis in range(len(op.shape) if len(op.boxes) > 1 else 0):
        box, end = list(whole_box(op.shape)), 0
        for actual in op.boxes:
            box[axis] = spaced(end, length(actual[axis]))
            end += length(actual[axis])
            if tuple(box) != actual:
                break
        else:
            if end == op.shape[axis]:
                return axis
    return None
