"""An ONNX graph as plain values. Names are unique, even across subgraphs, and "" is no value."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

MAX_FILE_BYTES = 2**31  # Protobuf's limit. External data has none.
OF_SHAPE_ALONE = ("Shape", "Size")


class Port(NamedTuple):
    """The type of an input or an output. A size that varies is a name, a range or None."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | range | None, ...] | None

    def __repr__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(map(_shown, self.shape))
        return f"{self.name}: {self.dtype}[{sizes}]"

    def takes(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None or len(self.shape) != len(shape):
            return self.shape is None
        pairs = zip(self.shape, shape, strict=True)
        return all([_allows(declared, size) for declared, size in pairs])


def _allows(declared: int | str | range | None, size: int) -> bool:
    if type(declared) is range:
        return declared.start <= size < declared.stop
    return type(declared) is not int or size == declared


def _shown(size: int | str | range | None) -> str:
    if type(size) is not range:
        return "?" if size is None else str(size)
    if len(size) == 1:
        return str(size.start)
    return f"{size.start} or more" if size.stop == sys.maxsize else f"{size.start} to {size[-1]}"


class Node(NamedTuple):
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    name: str = ""

    @property
    def subgraphs(self) -> dict[str, Graph]:
        return {key: x for key, x in self.attributes.items() if isinstance(x, Graph)}

    @property
    def reads(self) -> set[str]:
        """Its inputs, and all that its subgraphs name."""
        names = set(self.inputs)
        for graph in self.subgraphs.values():
            names.update(graph.outputs, *[node.reads for node in graph.nodes])
        return names - {""}


class Graph(NamedTuple):
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    output_ports: tuple[Port, ...]

    def all_nodes(self) -> Iterator[Node]:
        """Yield the nodes in order, each after those of its subgraphs."""
        for node in self.nodes:
            for graph in node.subgraphs.values():
                yield from graph.all_nodes()
            yield node

    def free_of_data(self, stored: Iterable[str]) -> set[str]:
        """Return the values that follow from shapes and the `stored` tensors alone."""
        found = {"", *stored}
        for node in self.all_nodes():
            if node.kind in OF_SHAPE_ALONE or (
                found.issuperset(node.inputs) and not node.subgraphs
            ):
                found.update(node.outputs)
        return found

    def pruned(self) -> Graph:
        """Return the graph without the nodes that no output needs."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                inner = {key: graph.pruned() for key, graph in node.subgraphs.items()}
                kept.append(node._replace(attributes=node.attributes | inner))
                needed |= kept[-1].reads
        return self._replace(nodes=tuple(reversed(kept)))
