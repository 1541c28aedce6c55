"""A frozen model: what every exporter reads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from staticgraph.errors import ShapeError
from staticgraph.ir import Array, Graph, Node, Spec, describe, interpret
from staticgraph.ir.sources import Input


@dataclass(frozen=True, eq=False)
class Frozen:
    """A graph, with the contents of the inputs that its caller does not give."""

    graph: Graph
    weights: dict[Node, Array]
    results: Any
    """How the outputs are returned: their indices, nested in lists, tuples and dictionaries."""

    @property
    def arguments(self) -> list[Node]:
        return [node for node in self.graph.inputs if node not in self.weights]

    def require_arguments(self, arrays: Sequence[Array]) -> None:
        given = [getattr(x, "shape", None) is not None and Spec(x.shape, x.dtype) for x in arrays]
        if given != [node.spec for node in self.arguments]:
            pairs = zip(given, arrays, strict=True)
            kinds = [str(spec) if spec else type(x).__name__ for spec, x in pairs]
            raise ShapeError(
                f"this schedule takes ({', '.join(map(describe, self.arguments))}).",
                cause=f"it received ({', '.join(kinds)}).",
                fix="convert or pad the arrays, or save the model with an example like them.",
            )

    def inputs(self, arguments: Iterable[Array]) -> list[Array]:
        """Return an array for each of the graph's inputs."""
        arrays = self.weights | dict(zip(self.arguments, arguments, strict=True))
        return [arrays[node] for node in self.graph.inputs]

    def evaluate(self, arguments: Iterable[Array]) -> list[Array]:
        """Return the outputs, and overwrite no state."""
        return interpret(Graph(self.graph.inputs, self.graph.outputs), self.inputs(arguments))


def label_of(node: Node) -> str:
    return node.op.label if isinstance(node.op, Input) else ""
