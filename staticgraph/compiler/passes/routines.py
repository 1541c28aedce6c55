"""Chooses, for a whole graph, between routines and what else there is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from staticgraph.ir import ops
from staticgraph.ir.body import Body
from staticgraph.ir.composite import Unexpanded
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Kind
from staticgraph.ir.routines import Call, Irregular, OneResult
from staticgraph.ir.scan import Result, Scan, nested_nodes


def _rebuilt(graph: Graph, change: Callable[[Node], Node | None]) -> Graph:
    """Offer `change` each node, those in loops too. It may use the node's operands."""
    copies = {node: node for node in graph.inputs}
    effects, lasting = list[Node](), set(graph.effects)
    for node in graph.nodes:
        if node in copies:
            continue
        op, operands = node.op, [copies[source] for source in node.inputs]
        if isinstance(op, Scan):
            op = replace(op, body=Body.of(_rebuilt(op.graph(operands), change)))
        plain = Node(op, operands, node.site, node.spec)
        copies[node] = made = change(plain) or plain
        new = [made] * (made is not plain)
        for each in new:  # It grows meanwhile.
            new += [x for x in each.inputs if x.serial > plain.serial and x not in new]
            each.site = node.site
        if node in lasting:
            stops = [x for x in new if isinstance(x.op, Call | OneResult) and x.op.may_fail]
            effects += stops if new else [made]
    changed = replace(graph, effects=()).with_roots(copies.__getitem__)
    return replace(changed, effects=tuple(effects))


def _irregular(node: Node) -> Irregular | None:
    op = node.op.composite if isinstance(node.op, Unexpanded) else node.op
    return op if isinstance(op, Irregular) else None


def with_routines(graph: Graph) -> Graph:
    """Compute irregular operations by routines, in place of references and long expansions."""

    def change(node: Node) -> Node | None:
        op = _irregular(node)
        made = None if op is None else op.by_routines(*node.inputs)
        return None if made is None else ops.reshape(made, node.shape)

    return _rebuilt(graph, change) if any(map(_irregular, nested_nodes(graph))) else graph


def without_routines(graph: Graph) -> Graph:
    """Leave each call to Python, once for each result that is used."""

    def change(node: Node) -> Node | None:
        if isinstance(node.op, Call):  # This stands for it among the effects.
            return Node(OneResult(node.op, 0), node.inputs)
        if isinstance(node.op, Result) and isinstance(first := node.inputs[0].op, OneResult):
            return Node(replace(first, index=node.op.index), node.inputs[0].inputs, spec=node.spec)
        return None

    has_calls = any(node.op.kind is Kind.ROUTINE for node in nested_nodes(graph))
    return _rebuilt(graph, change) if has_calls else graph
