"""What keeps the compiler from undoing a recomputation."""

from __future__ import annotations

from typing import Any

from staticgraph.ir import ops
from staticgraph.ir.composite import Composite
from staticgraph.ir.elementwise import Less
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.movement import Slice
from staticgraph.ir.op import operation
from staticgraph.ir.spec import Spec, Value
from staticgraph.support.arrays import Array


@operation
class Recomputed(Composite):
    """(x, gradient) -> x, as a value that is new, and that waits for the gradient.

    Work on it is then neither shared with the first time, nor done early. The gradient has
    at least one element.
    """

    differentiable = False

    def infer(self, x: Any, gradient: Any) -> Spec:
        return Spec(x.shape, x.dtype)

    def expand(self, x: Any, gradient: Any) -> Value:
        first = ops.reshape(Slice((range(1),) * len(gradient.shape))(gradient), ())
        return ops.where(ops.less(first, first), ops.zeros_like(x), x)

    def reference(self, x: Any, gradient: Any) -> Array:
        return x


def recomputations_before(graph: Graph) -> dict[Node, int]:
    """Count, for each node, the expansions of `Recomputed` that it waits for one after another."""
    counts: dict[Node, int] = {}
    for node in graph.nodes:
        waits = type(node.op) is Less and node.inputs[0] is node.inputs[1]
        counts[node] = max([counts[x] for x in node.inputs], default=0) + waits
    return counts
