"""Gives bfloat16 products to processors that multiply two pairs of them in each float32 lane.

Each operand becomes an array of pairs, half as long along one summed axis. A pair is as wide as a
float32, so tiles and packers move it like one. An element is paired with the one half the axis
further on, which needs no shuffle in any layout.
"""

from __future__ import annotations

import math

from staticgraph.compiler.passes.internal_ops import (
    PairedContract,
    PairInBfloat16,
    RoundedContract,
    RoundToBfloat16,
)
from staticgraph.compiler.passes.legalize import contraction_of
from staticgraph.ir import ops
from staticgraph.ir.boxes import spaced, whole_box
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.movement import Assemble, Reshape, Slice, Transpose, Window
from staticgraph.ir.sizes import typical

# Pairing is a pass over each operand, which fewer rows, columns or steps would not repay.
_FEWEST = 16


def pair_operands(graph: Graph) -> dict[Node, Node]:
    replacements = {}
    for node in graph.nodes:
        if type(node.op) is not RoundedContract:
            continue
        op, sizes = contraction_of(node)
        sides = list(zip(node.inputs, (op.left, op.right), strict=True))
        own = [math.prod(sizes[axis] for axis in sizes if axis not in other) for _, other in sides]
        summed = [
            axis
            for axis in sizes
            if axis not in op.result and all(_can_pair(x, at.index(axis)) for x, at in sides)
        ]
        axis = max(summed, key=lambda axis: typical(sizes[axis]), default="")
        if axis and min(map(typical, (*own, sizes[axis]))) >= _FEWEST:
            pairs = [_paired(x, letters.index(axis)) for x, letters in sides]
            replacements[node] = Node(PairedContract(op.left, op.right, op.result), pairs)
    return replacements


def _can_pair(x: Node, axis: int) -> bool:
    """Windows overlap, so pairing along them would copy each element many times."""
    match x.op:
        case Transpose(axes):
            return _can_pair(x.inputs[0], axes[axis])
        case Window(window):
            return axis < x.inputs[0].ndim - len(window)
    return True


def _paired(x: Node, axis: int) -> Node:
    match x.op:
        case Transpose(axes):
            return x.op(_paired(x.inputs[0], axes[axis]))
        case Window():
            return x.op(_paired(x.inputs[0], axis))
    x, whole, (half, odd) = _unrounded(x), whole_box(x.shape), divmod(x.shape[axis], 2)
    low, high, last = (
        Slice((*whole[:axis], spaced(start, count), *whole[axis + 1 :]))(x)
        for start, count in ((0, half), (half, half), (2 * half, odd))
    )
    pairs = PairInBfloat16()(low, high)
    return pairs if odd == 0 else ops.concat([pairs, PairInBfloat16()(last, 0)], axis)


def _unrounded(x: Node) -> Node:
    """Pairing rounds by itself."""
    if isinstance(x.op, Reshape | Transpose | Assemble):
        return Node(x.op, list(map(_unrounded, x.inputs)))
    return x.inputs[0] if isinstance(x.op, RoundToBfloat16) else x
