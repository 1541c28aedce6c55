"""The tape behind some Variables, drawn in Graphviz's DOT language."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from staticgraph.core.tape import VariableNode
from staticgraph.core.variable import Variable
from staticgraph.support.dot import digraph

__all__ = ["ComputationalGraph", "build_computational_graph"]

_VARIABLE_STYLE = {"shape": "octagon", "fillcolor": "#E0E0E0", "style": "filled"}
_FUNCTION_STYLE = {"shape": "box", "fillcolor": "#6495ED", "style": "filled"}


def _style(style: Any, default: dict[str, str]) -> Mapping[str, Any]:
    return default if style == "default" else style or {}


class ComputationalGraph:
    """`nodes` are the nodes of Variables and their creators, and `edges` are (from, to) pairs.

    A style is a dictionary of DOT attributes. `remove_variable` joins functions directly.
    """

    def __init__(
        self,
        nodes: Iterable[Any],
        edges: Iterable[tuple[Any, Any]],
        variable_style: Any = "default",
        function_style: Any = "default",
        rankdir: str = "TB",
        remove_variable: bool = False,
        show_name: bool = True,
    ) -> None:
        if rankdir not in ("TB", "BT", "LR", "RL"):
            raise ValueError(f"rankdir must be 'TB', 'BT', 'LR' or 'RL', not {rankdir!r}")
        self.nodes, self.edges = list(nodes), list(edges)
        self.variable_style = _style(variable_style, _VARIABLE_STYLE)
        self.function_style = _style(function_style, _FUNCTION_STYLE)
        self.rankdir, self.remove_variable, self.show_name = rankdir, remove_variable, show_name

    def _attributes(self, node: Any) -> dict[str, Any]:
        if not isinstance(node, VariableNode):
            return {"label": node.label, **self.function_style}
        label = f"{node.shape}, {node.dtype}" if node.shape else str(node.dtype)
        named = self.show_name and node.name is not None
        return {"label": f"{node.name}: {label}" if named else label, **self.variable_style}

    def dump(self, format: str = "dot") -> str:
        """Return the graph as text. The same computation always gives the same text."""
        if format != "dot":
            raise NotImplementedError(f"the only format is 'dot', not {format!r}")
        nodes, edges = self.nodes, self.edges
        if self.remove_variable:
            nodes = [node for node in nodes if not isinstance(node, VariableNode)]
            edges = [(a.creator_node, b) for a, b in edges if isinstance(a, VariableNode)]
        drawn = {node: self._attributes(node) for node in nodes}
        arrows: Any = [(a, b, {}) for a, b in dict.fromkeys(edges) if a in drawn and b in drawn]
        return digraph("graphname", drawn, arrows, self.rankdir)


def build_computational_graph(
    outputs: Variable | Iterable[Any],
    remove_split: bool = True,
    variable_style: Any = "default",
    function_style: Any = "default",
    rankdir: str = "TB",
    remove_variable: bool = False,
    show_name: bool = True,
) -> ComputationalGraph:
    """Return all that `outputs` were computed from. `remove_split` has no effect, as in Chainer."""
    listed = [outputs] if isinstance(outputs, Variable) else outputs
    nodes = dict.fromkeys(y.node if isinstance(y, Variable) else y for y in listed)
    stack, edges = list(nodes), []
    while stack:
        node = stack.pop()
        sources = [node.creator_node] if isinstance(node, VariableNode) else node.inputs
        for source in dict.fromkeys(filter(None, sources)):
            edges.append((source, node))
            if source not in nodes:
                nodes[source] = None
                stack.append(source)
    styles = variable_style, function_style, rankdir, remove_variable, show_name
    return ComputationalGraph(nodes, edges, *styles)
