"""Says how a new graph differs from the nearest earlier one."""

from __future__ import annotations

from collections.abc import Sequence

from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Kind
from staticgraph.ir.printing import format_op, node_names
from staticgraph.ir.sources import Constant
from staticgraph.ir.spec import describe


def difference(earlier: Sequence[Graph], graph: Graph) -> str:
    return min((_differences(old, graph) for old in reversed(earlier)), key=len)[0]


def _differences(old: Graph, new: Graph) -> list[str]:
    names = node_names(new)
    found = [
        f"{names[b]}: {describe(a)} -> {describe(b)}"
        for a, b in zip(old.inputs, new.inputs, strict=False)
        if a.spec != b.spec
    ]
    before, after = _operations(old), _operations(new)
    steps = [
        f"{_text(a)} -> {_text(b)}" + (f" at {b.site or a.site}" if b.site or a.site else "")
        for a, b in zip(before, after, strict=False)
        if _text(a) != _text(b)
    ]
    longer = max(before, after, key=len)
    for node in longer[min(len(before), len(after)) :]:
        verb = "adds" if longer is after else "drops"
        steps.append(f"it {verb} {_text(node)}" + (f" at {node.site}" if node.site else ""))
    # With other operations, inputs at the same position need not correspond.
    alike = [type(node.op) for node in before] == [type(node.op) for node in after]
    return (found + steps if alike else steps + found) or ["other values are kept or updated"]


def _operations(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op.kind is not Kind.SOURCE]


def _text(node: Node) -> str:
    operands = [
        str(x.op.value) if isinstance(x.op, Constant) and not x.shape else describe(x)
        for x in node.inputs
    ]
    return f"{format_op(node.op)}({', '.join(operands)})"
