"""A frozen model: what every exporter reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from staticgraph.errors import ShapeError, Site
from staticgraph.ir import Array, Composite, Graph, Kind, Node, Spec, describe
from staticgraph.ir.composite import expansion
from staticgraph.ir.movement import Assemble, Reshape
from staticgraph.ir.reductions import Sum
from staticgraph.ir.sources import Constant, Input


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


def label_of(node: Node) -> str:
    return node.op.label if isinstance(node.op, Input) else ""


def leaves(tree: Any) -> list[Any]:
    """Return what is nested in lists, tuples and dictionaries, in order."""
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def with_leaves(tree: Any, values: Iterator[Any]) -> Any:
    """Return new containers like those of `tree`, filled from `values`."""
    if isinstance(tree, dict):
        return {key: with_leaves(branch, values) for key, branch in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([with_leaves(branch, values) for branch in tree])
    return next(values)


class Names:
    """Hands out names, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()

    def numbered(self, stem: str) -> str:
        while (name := f"{stem}_{self._counts[stem]}") in self._taken:
            self._counts[stem] += 1
        self._taken.add(name)
        return name

    def like(self, name: str) -> str:
        if name in self._taken:
            return self.numbered(name)
        self._taken.add(name)
        return name


def primitives_of(graph: Graph) -> Graph:
    """Return `graph` with each composite replaced by what it stands for."""
    checks: list[Node] = []

    def copy(part: Graph, inputs: Iterable[Node], site: Site | None) -> dict[Node, Node]:
        made = dict(zip(part.inputs, inputs, strict=True))
        for node in part.nodes:
            if node in made:
                continue
            operands = [made[source] for source in node.inputs]
            if isinstance(node.op, Composite):
                inner = expansion(node.op, *[x.spec for x in operands])
                made[node] = copy(inner, operands, node.site or site)[inner.outputs[0]]
            else:
                made[node] = Node(node.op, operands, node.site or site, node.spec)
                if node.op.kind is Kind.CHECK:
                    checks.append(made[node])
        return made

    flat = graph.with_roots(copy(graph, graph.inputs, None).__getitem__)
    return Graph(flat.inputs, flat.outputs, flat.writes, tuple(checks))


def concatenation_axis(op: Assemble) -> int | None:
    """Return the axis along which several parts lie in order and without gaps, if there is one."""
    for axis in range(len(op.shape) if len(op.boxes) > 1 else 0):
        box, end = list(map(range, op.shape)), 0
        for actual in op.boxes:
            box[axis] = range(end, end := end + len(actual[axis]))
            if tuple(box) != actual:
                break
        else:
            if end == op.shape[axis]:
                return axis
    return None


def as_mean(product: Node) -> tuple[Node, tuple[int, ...], bool] | None:
    """Return the operand, the axes and `keepdims`, if a multiplication finishes a mean."""
    total, factor = product.inputs
    kept = not isinstance(total.op, Reshape)
    summed = total if kept else total.inputs[0]
    if not isinstance(summed.op, Sum) or not isinstance(factor.op, Constant) or factor.shape:
        return None
    (x,), axes = summed.inputs, summed.op.axes
    dropped = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    if not axes or not x.size or x.dtype.kind != "f" or not (kept or total.shape == dropped):
        return None
    is_mean = factor.op.value == np.array(summed.size / x.size, x.dtype)
    return (x, axes, kept) if is_mean else None
