"""Spares many products the packing of one transposed operand."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container

from staticgraph.compiler.passes.internal_ops import Contiguous
from staticgraph.compiler.passes.legalize import (
    contraction_of,
    end_on_a_column,
    multiply_thin_products,
)
from staticgraph.compiler.passes.rewriting import rewrite
from staticgraph.ir import ops
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.loops import Loop, bound, with_invariants_outside, with_loops_changed
from staticgraph.ir.op import Kind
from staticgraph.ir.reductions import Contract

_SHARED_USES = 4


def share_transposed_operands(
    graph: Graph, repeated: Container[Node] | None = None
) -> dict[Node, Node]:
    """Transpose once an operand that many products, such as an RNN's steps, would each pack."""
    uses: dict[tuple[Node, int], list[tuple[Node, int]]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Contract) and (repeated is None or _is_tiled(node)):
            op, sizes = contraction_of(node)
            column = [axis for axis in op.result if sizes[axis] != 1][-1]
            side = int(column in op.right)
            axis = (op.left, op.right)[side].index(column)
            if math.prod(node.inputs[side].shape[axis + 1 :]) != 1:
                uses[node.inputs[side], axis].append((node, side))
    replacements = {}
    for (operand, axis), products in uses.items():
        if len(products) < _SHARED_USES and operand not in (repeated or ()):
            continue
        order = [*(i for i in range(operand.ndim) if i != axis), axis]
        turned = Contiguous()(ops.transpose(operand, order))
        for node, side in products:
            op, inputs = contraction_of(node)[0], list(node.inputs)
            letters = [op.left, op.right]
            letters[side], inputs[side] = "".join(letters[side][i] for i in order), turned
            replacements[node] = Node(Contract(letters[0], letters[1], op.result), inputs)
    return replacements


def transpose_before_loops(graph: Graph) -> Graph:
    """Do the same for an operand that each step of a loop would pack."""

    def change(node: Node, loop: Loop) -> tuple[list[Node], list[Node]]:
        step = rewrite(transpose_before_loops(loop.graph()), {Kind.CONTRACTION: (_oriented,)})
        loop = loop.with_graph(step)
        fixed = loop.depending_on(loop.whole) - loop.depending_on([*loop.carried, *loop.sliced])
        turned = share_transposed_operands(step, fixed)
        return bound(with_invariants_outside(loop.with_graph(rewrite(step, {}, turned))))

    return with_loops_changed(graph, change)


def _is_tiled(product: Node) -> bool:
    return multiply_thin_products(product) is None


def _oriented(product: Node) -> Node | None:
    return end_on_a_column(product) if _is_tiled(product) else None
