"""The driver that all local rewrites share. It also does CSE and drops dead code."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Kind, Op

Rule = Callable[[Node], Node | None]
"""Returns an equal value, built from the node's inputs, or None to leave the node alone."""
Rules = Mapping[Kind, Sequence[Rule]]
Pass = Callable[[Graph], Graph]


def rewrite(
    graph: Graph,
    rules: Rules,
    replacements: Mapping[Node, Node] | None = None,
    revisit: Container[Kind] = frozenset(Kind),
) -> Graph:
    """Apply `replacements` once, and `rules` from the inputs up until none applies.

    A replacement may be built from any nodes of `graph` that do not depend on the one replaced.
    Nodes whose kind is not in `revisit` are taken to be settled, unless an operand changes.
    """
    final: dict[Node, Node] = {node: node for node in graph.inputs}
    forwarded: dict[Node, Node] = dict(replacements or {})
    known: dict[tuple[Op, tuple[Node, ...]], Node] = {}
    checks: list[Node] = []
    own = set(graph.nodes)

    def settle(node: Node, origin: Node) -> Sequence[Node]:
        """Give `node` its final form, or return the nodes that need theirs first."""
        if node in forwarded:
            if forwarded[node] not in final:
                return [forwarded[node]]
            final[node] = final[forwarded[node]]
            return ()
        try:
            inputs = tuple([final[source] for source in node.inputs])
        except KeyError:
            return [source for source in reversed(node.inputs) if source not in final]
        key = node.op, inputs
        if (twin := known.get(key)) is not None:
            forwarded[node] = twin
            return [node]
        # Always a new node, so that age keeps following the program's order.
        fresh = known[key] = Node(node.op, inputs, origin.site or node.site, node.spec)
        settled = (
            node in own and node.op.kind not in revisit and forwarded.keys().isdisjoint(node.inputs)
        )
        for rule in () if settled else rules.get(node.op.kind, ()):
            if (better := rule(fresh)) is not None:
                assert better.spec == node.spec, f"{rule.__name__} changed the type of {node!r}"
                known[key] = forwarded[node] = better
                return [node]
        final[node] = final[fresh] = fresh
        if node.op.kind is Kind.CHECK:
            checks.append(fresh)
        return ()

    for root in graph.nodes:
        stack = [(root, root)] if root not in final and settle(root, root) else []
        while stack:
            node, origin = stack[-1]
            assert len(stack) < 4 * len(own) + 100_000, f"rules undo each other at {origin!r}"
            waiting = () if node in final else settle(node, origin)
            if not waiting:
                stack.pop()
            stack += [(n, n if n in own else origin) for n in waiting if n is not node]
    result = graph.with_roots(final.__getitem__)
    # A composite among the effects holds a check, which is found once it is inlined.
    lasting = (Kind.CHECK, Kind.COLLECTIVE, Kind.OPAQUE, Kind.COMPOSITE, Kind.LOOP, Kind.ROUTINE)
    effects = [node for node in result.effects if node.op.kind in lasting]
    return Graph(
        result.inputs, result.outputs, result.writes, tuple(dict.fromkeys(effects + checks))
    )
