"""Spares many products the packing of one transposed operand."""

from __future__ import annotations

import math
from collections import defaultdict

from staticgraph.compiler.passes.internal_ops import Contiguous
from staticgraph.compiler.passes.legalize import contraction_of
from staticgraph.ir import ops
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.reductions import Contract

_SHARED_USES = 4


def share_transposed_operands(graph: Graph) -> dict[Node, Node]:
    """Transpose once an operand that many products, such as an RNN's steps, would each pack."""
    uses: dict[tuple[Node, int], list[tuple[Node, int]]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Contract):
            op, sizes = contraction_of(node)
            column = [axis for axis in op.result if sizes[axis] != 1][-1]
            side = int(column in op.right)
            axis = (op.left, op.right)[side].index(column)
            if math.prod(node.inputs[side].shape[axis + 1 :]) != 1:
                uses[node.inputs[side], axis].append((node, side))
    replacements = {}
    for (operand, axis), products in uses.items():
        if len(products) < _SHARED_USES:
            continue
        order = [*(i for i in range(operand.ndim) if i != axis), axis]
        turned = Contiguous()(ops.transpose(operand, order))
        for node, side in products:
            op, inputs = contraction_of(node)[0], list(node.inputs)
            letters = [op.left, op.right]
            letters[side], inputs[side] = "".join(letters[side][i] for i in order), turned
            replacements[node] = Node(op.with_axes(letters[0], letters[1], op.result), inputs)
    return replacements
