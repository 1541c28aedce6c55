"""Chooses the order in which nodes are computed, on each side of the last check."""

from __future__ import annotations

from staticgraph.compiler.passes.collectives import with_early_collectives
from staticgraph.compiler.passes.internal_ops import PutInPlace
from staticgraph.ir.graph import Graph, Node, ancestry
from staticgraph.ir.op import Kind
from staticgraph.ir.recomputing import recomputations_before


def ordered(graph: Graph, stops: list[Node]) -> tuple[list[Node], list[Node]]:
    """Return the nodes to compute before all of `stops` have passed, and then all nodes.

    All that reads one recomputation's values comes before the next, which takes over their memory.
    """
    early, nodes = ancestry(stops), with_early_collectives(graph)
    rounds = recomputations_before(graph)
    if not any(rounds.values()):
        return early, nodes
    last, free = max([rounds[node] for node in stops], default=0), set[Node]()
    for node in nodes:
        is_seen_outside = node.op.kind is Kind.COLLECTIVE or isinstance(node.op, PutInPlace)
        if rounds[node] < last and not is_seen_outside and free.issuperset(node.inputs):
            free.add(node)
    early = ancestry([*stops, *[node for node in nodes if node in free]])
    return sorted(early, key=rounds.__getitem__), sorted(nodes, key=rounds.__getitem__)
