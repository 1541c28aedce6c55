"""An operation's `vjp` as one node, which is expanded only when its graph is compiled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from staticgraph.ir import ops
from staticgraph.ir.composite import Composite
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Op
from staticgraph.ir.spec import Spec, Value


@dataclass(frozen=True, repr=False, eq=False)
class Gradient(Composite):
    """(gy, y, *operands) -> the gradient of operand `wrt`, where `y` is `op` on the operands.

    It has no `sized` settings: those of `op` are the numbers of `y`'s own node.
    """

    op: Op
    wrt: int
    name = "gradient"

    def infer(self, gy: Any, y: Any, *operands: Any) -> Spec:
        return Spec(operands[self.wrt].shape, operands[self.wrt].dtype)

    def expand(self, gy: Any, y: Any, *operands: Any) -> Value:
        gx, shape = self.op.vjp(self.wrt, gy, y, *operands), operands[self.wrt].shape
        return gx if gx is None or gx.shape == shape else ops.sum_to(gx, shape)


def with_gradients_expanded(graph: Graph) -> Graph:
    if not any(type(node.op) is Gradient for node in graph.nodes):
        return graph
    nodes: dict[Node, Node] = {}
    for node in graph.nodes:
        operands = [nodes[source] for source in node.inputs]
        if type(node.op) is Gradient:
            nodes[node] = node.op.expand(*operands)
        else:
            nodes[node] = Node(node.op, operands, node.site, node.spec)
    return graph.copied(nodes)
