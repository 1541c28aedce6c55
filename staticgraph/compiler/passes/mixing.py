"""Finds the convolutions whose positions are all mixed anyway, while composites still show it.

One kind is seen only through batch normalization: each value that comes of it depends on every
position, and is NaN if any is not finite. The other is a gradient of such a convolution, whose
operand has been mixed in the same way, and so has no masked or exactly zero part.
"""

from __future__ import annotations

from staticgraph.compiler.passes.internal_ops import MixedContract
from staticgraph.ir import ops
from staticgraph.ir.composite import Composite, Mixing, expansion
from staticgraph.ir.elementwise import Subtract
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.movement import Window
from staticgraph.ir.reductions import Contract


def mark_mixed_convolutions(graph: Graph) -> dict[Node, Node]:
    candidates: dict[Node, None] = {}
    for node in filter(_mixes_positions, graph.nodes):
        if node.op.is_gradient:  # type: ignore[attr-defined]
            candidates.update(dict.fromkeys(graph.users[node]))
        elif _is_only_seen_mixed(node.inputs[0], graph):
            candidates[node.inputs[0]] = None
    return {node: marked for node in candidates if (marked := _marked(node))}


def _mixes_positions(node: Node) -> bool:
    return isinstance(node.op, Mixing) and node.op.axes == (0, *range(2, node.ndim))


def _is_only_seen_mixed(value: Node, graph: Graph) -> bool:
    def mixes(user: Node) -> bool:
        if isinstance(user.op, Subtract):
            other = user.inputs[1]
            return _mixes_positions(other) and other.inputs[0] is value
        return _mixes_positions(user)

    return value not in graph.roots and all(map(mixes, graph.users[value]))


def _marked(node: Node) -> Node | None:
    """Return a convolution's expansion, with its contractions marked."""
    if not isinstance(node.op, Composite):
        return None
    body = expansion(node.op, *(source.spec for source in node.inputs))
    copies, is_convolution = dict(zip(body.inputs, node.inputs, strict=True)), False
    for inner in body.nodes:
        op = inner.op
        if isinstance(op, Contract) and op.precision != "float32":
            return None  # Transformed operands would be rounded otherwise.
        if isinstance(op, Contract) and isinstance(inner.inputs[0].op, Window):
            op, is_convolution = MixedContract(op.left, op.right, op.result), True
        if inner not in copies:
            copies[inner] = Node(op, [copies[x] for x in inner.inputs], None, inner.spec)
    return ops.reshape(copies[body.outputs[0]], node.shape) if is_convolution else None
