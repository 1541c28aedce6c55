"""Does an operation for all of a loop's steps at once, along a new first axis."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

from staticgraph.ir import ops
from staticgraph.ir.boxes import spaced
from staticgraph.ir.graph import Node
from staticgraph.ir.indexed import CheckRange, Take
from staticgraph.ir.loops import copied
from staticgraph.ir.movement import Assemble, Broadcast, Reshape, Slice, Transpose, Window
from staticgraph.ir.op import Kind
from staticgraph.ir.reductions import Contract, Cumulative, Reduction

_STACKABLE = (
    Assemble, Broadcast, CheckRange, Contract, Cumulative, Reduction, Reshape, Slice, Transpose,
    Window,
)  # fmt: skip


def can_stack(node: Node, varying: Container[Node]) -> bool:
    """`varying` are the nodes that differ from step to step."""
    if isinstance(node.op, Take):
        return node.inputs[0] not in varying
    return node.op.kind is Kind.ELEMENTWISE or isinstance(node.op, _STACKABLE)


def stacked(node: Node, operands: Sequence[Node], length: Any) -> Node:
    """An operand has the new axis if it varies. At least one does."""
    op, x, steps = node.op, operands[0], spaced(0, length)
    varies = [new.ndim > old.ndim for new, old in zip(operands, node.inputs, strict=True)]

    def spread(x: Node) -> Node:
        return ops.reshape(x, (length, *[1] * (node.ndim + 1 - x.ndim), *x.shape[1:]))

    match op:
        case Reshape(shape):
            return ops.reshape(x, (length, *shape))
        case Broadcast(shape):
            return ops.broadcast_to(spread(x), (length, *shape))
        case Transpose(axes):
            return Transpose((0, *[axis + 1 for axis in axes]))(x)
        case Slice(box):
            return Slice((steps, *box))(x)
        case Reduction(axes):
            return type(op)(tuple([axis + 1 for axis in axes]))(x)
        case Cumulative(axis):
            return type(op)(axis + 1)(x)
        case Contract(left, right, result):
            step = op.unused_letter
            letters = step * varies[0] + left, step * varies[1] + right, step + result
            return op.with_axes(*letters)(*operands)
        case Assemble(shape, boxes):
            pairs = zip(operands, node.inputs, strict=True)
            parts = [ops.broadcast_to(new, (length, *old.shape)) for new, old in pairs]
            boxes = tuple([(steps, *box) for box in boxes])
            return replace(op, shape=(length, *shape), boxes=boxes)(*parts)
        case Window() | Take() | CheckRange():
            return op(*operands)
    return op(*[spread(new) if varies[i] else new for i, new in enumerate(operands)])


def compute_outside(
    wanted: Iterable[Node], outside: dict[Node, Node], varying: set[Node], length: Any
) -> None:
    """Add to `outside` each step's value of these nodes, or their one value."""
    stack, needed = list(wanted), set()
    while stack:
        if (node := stack.pop()) not in outside and node not in needed:
            needed.add(node)
            stack += node.inputs
    for node in sorted(needed, key=lambda node: node.serial):
        if node in varying:
            outside[node] = stacked(node, [outside[x] for x in node.inputs], length)
            outside[node].site = node.site
        else:
            copied([node], outside)
