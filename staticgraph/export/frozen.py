"""A frozen model: what every exporter reads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from staticgraph.errors import ShapeError
from staticgraph.ir import Array, Graph, Node, Spec, describe, interpret
from staticgraph.ir.families import instantiate
from staticgraph.ir.sizes import Size
from staticgraph.ir.sources import Input


class Axis(NamedTuple):
    """A size that the arguments give, from `low` to `high` inclusive."""

    name: str
    symbol: Size
    example: int
    low: int
    high: int

    def __str__(self) -> str:
        return f"{self.name} from {self.low} to {self.high}"


@dataclass(frozen=True, eq=False)
class Frozen:
    """A graph, with the contents of the inputs that its caller does not give."""

    graph: Graph
    weights: dict[Node, Array]
    results: Any
    """How the outputs are returned: their indices, nested in lists, tuples and dictionaries."""
    axes: tuple[Axis, ...] = ()
    """Each size of an argument is a number, or the symbol of one of these."""
    conditions: tuple[Size, ...] = ()
    """The graph is the model's only where none of these is negative."""

    @property
    def arguments(self) -> list[Node]:
        return [node for node in self.graph.inputs if node not in self.weights]

    @property
    def symbols(self) -> list[Size]:
        return [axis.symbol for axis in self.axes]

    def sizes_of(self, arrays: Sequence[Array]) -> tuple[int, ...]:
        """Return the size of each dynamic axis, or raise if the arrays are not of the types."""
        given = [getattr(x, "shape", None) is not None and Spec(x.shape, x.dtype) for x in arrays]
        wanted = [node.spec for node in self.arguments]
        sizes: dict[Any, int] = {}
        for ours, theirs in zip(wanted, given, strict=False) if self.axes else ():
            pairs = zip(ours.shape, theirs.shape if theirs else (), strict=False)
            sizes |= {size: actual for size, actual in pairs if type(size) is Size}
        if given != [Spec(tuple([sizes.get(n, n) for n in x.shape]), x.dtype) for x in wanted]:
            raise self.wrong_arguments(arrays)
        return tuple([sizes[axis.symbol] for axis in self.axes])

    def wrong_arguments(self, arrays: Sequence[Array], reason: str = "") -> ShapeError:
        has_shapes = [getattr(x, "shape", None) is not None for x in arrays]
        pairs = zip(arrays, has_shapes, strict=True)
        kinds = [describe(x) if has_shape else type(x).__name__ for x, has_shape in pairs]
        return ShapeError(
            f"this schedule takes ({', '.join(map(describe, self.arguments))}){self.ranges()}.",
            cause=f"it received ({', '.join(kinds)}){reason}.",
            fix="convert or pad the arrays, or save the model with an example like them.",
        )

    def ranges(self) -> str:
        return f" with {', '.join(map(str, self.axes))}" if self.axes else ""

    def at(self, sizes: Sequence[int]) -> Frozen:
        """Return the model for one size of each dynamic axis."""
        if not self.axes:
            return self
        graph = instantiate(self.graph, dict(zip(self.symbols, sizes, strict=True)))
        return self.with_graph(graph)

    def with_graph(self, graph: Graph) -> Frozen:
        """Return a model of another graph, whose inputs stand for this one's in order."""
        pairs = zip(self.graph.inputs, graph.inputs, strict=True)
        weights = {new: self.weights[old] for old, new in pairs if old in self.weights}
        return Frozen(graph, weights, self.results)

    def inputs(self, arguments: Iterable[Array]) -> list[Array]:
        """Return an array for each of the graph's inputs."""
        arrays = self.weights | dict(zip(self.arguments, arguments, strict=True))
        return [arrays[node] for node in self.graph.inputs]

    def evaluate(self, arguments: Iterable[Array]) -> list[Array]:
        """Return the outputs, and overwrite no state."""
        return interpret(Graph(self.graph.inputs, self.graph.outputs), self.inputs(arguments))


def label_of(node: Node) -> str:
    return node.op.label if isinstance(node.op, Input) else ""
