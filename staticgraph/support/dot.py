"""Graphs as text in Graphviz's DOT language."""

from collections.abc import Iterable, Mapping
from typing import Any

Attributes = Mapping[str, Any]


def _quoted(text: Any) -> str:
    escaped = str(text).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"'


def _listed(attributes: Attributes) -> str:
    pairs = [f"{k if k.isidentifier() else _quoted(k)}={_quoted(v)}" for k, v in attributes.items()]
    return f" [{','.join(pairs)}]" if pairs else ""


def digraph(
    name: str,
    nodes: Mapping[Any, Attributes],
    edges: Iterable[tuple[Any, Any, Attributes]],
    rankdir: str = "TB",
) -> str:
    """Return a graph whose nodes are numbered in order. An edge is (from, to, attributes)."""
    numbers = {node: number for number, node in enumerate(nodes)}
    lines = [f"rankdir={rankdir}"]
    lines += [f"{numbers[node]}{_listed(attributes)}" for node, attributes in nodes.items()]
    lines += [f"{numbers[a]} -> {numbers[b]}{_listed(attributes)}" for a, b, attributes in edges]
    return f"digraph {name} {{\n" + "".join(f"  {line};\n" for line in lines) + "}\n"
