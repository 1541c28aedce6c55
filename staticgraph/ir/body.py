"""A graph as a value, so that an operation can hold one among its settings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from staticgraph.errors import Site
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Op
from staticgraph.ir.sources import Input
from staticgraph.ir.spec import Spec


@dataclass(frozen=True)
class Body:
    """Values are numbered: the inputs, then the results of `ops`. Its user gives their types."""

    arity: int
    ops: tuple[Op, ...]
    operands: tuple[tuple[int, ...], ...]
    outputs: tuple[int, ...]
    effects: tuple[int, ...] = ()
    sites: Sequence[Site | None] = field(default=(), compare=False, repr=False)

    @classmethod
    def of(cls, graph: Graph) -> Body:
        numbers = {node: number for number, node in enumerate(graph.inputs)}
        inner = [node for node in graph.nodes if node not in numbers]
        numbers |= {node: number for number, node in enumerate(inner, len(graph.inputs))}

        def numbered(nodes: Sequence[Node]) -> tuple[int, ...]:
            return tuple([numbers[node] for node in nodes])

        return cls(
            len(graph.inputs),
            tuple([node.op for node in inner]),
            tuple([numbered(node.inputs) for node in inner]),
            numbered(graph.outputs),
            numbered(graph.effects),
            [node.site for node in inner],
        )

    @functools.cached_property
    def wiring(self) -> tuple[object, ...]:
        """All that it is, but for its operations."""
        return self.arity, self.operands, self.outputs, self.effects

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.ops, self.wiring))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"{len(self.ops)} operations"

    def with_ops(self, change: Callable[[Op], Op]) -> Body:
        return replace(self, ops=tuple(map(change, self.ops)))

    def values(self, *specs: Spec) -> list[Node]:
        """Return a node for each value. Later calls may return the same ones."""
        return _built(self, specs)[0]

    def graph(self, *specs: Spec) -> Graph:
        return _built(self, specs)[1]


@functools.lru_cache(maxsize=256)
def _built(body: Body, specs: tuple[Spec, ...]) -> tuple[list[Node], Graph]:
    if len(specs) != body.arity:
        raise ValueError(f"a body takes {body.arity} operands, not {len(specs)}")
    values = [Node(Input(spec)) for spec in specs]
    sites = body.sites or [None] * len(body.ops)
    for op, operands, site in zip(body.ops, body.operands, sites, strict=True):
        values.append(Node(op, [values[number] for number in operands], site))
    outputs, effects = (tuple([values[n] for n in part]) for part in (body.outputs, body.effects))
    return values, Graph(tuple(values[: body.arity]), outputs, effects=effects)
