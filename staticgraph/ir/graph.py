"""The graph: immutable nodes, and what a run of them reads, returns and overwrites."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from staticgraph.errors import Site
from staticgraph.ir.op import Kind, Op, Operand
from staticgraph.ir.operators import Arithmetic
from staticgraph.ir.sizes import is_symbolic
from staticgraph.ir.sources import Constant, Input, Scalar
from staticgraph.ir.spec import SCALAR_TYPES, Spec, Value, describe
from staticgraph.ir.traced_sizes import TracedSize
from staticgraph.support.arrays import Shape

_serials = itertools.count()


class Node(Operand, Arithmetic):
    """One operation applied to earlier nodes. Nodes are equal only to themselves."""

    __slots__ = ("dtype", "inputs", "op", "serial", "shape", "site")
    __match_args__ = ("op", "inputs")
    __array_ufunc__ = None

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Node] = (),
        site: Site | None = None,
        spec: Spec | None = None,
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.shape: Shape
        self.dtype: np.dtype[Any]
        self.shape, self.dtype = spec or op.infer(*inputs)
        self.site = site
        self.serial = next(_serials)  # Inputs are older, so age is a topological order.

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _bind(self, op: Op, operands: Sequence[Value]) -> Node:
        if op.kind is Kind.SOURCE:
            return Node(op, (), self.site)
        inputs = list(operands)
        for position, x in enumerate(operands):
            if (is_open := is_symbolic(x) or type(x) is TracedSize) or type(x) in SCALAR_TYPES:
                dtype = op.scalar_dtype([1 if is_symbolic(y) else y for y in operands])
                inputs[position] = Node((Scalar if is_open else Constant.of)(x, dtype))
        return Node(op, inputs, max(inputs, key=_age).site or self.site)

    def __repr__(self) -> str:
        return f"<{self.op.name} {describe(self)}>"


def _age(node: Node) -> int:
    return node.serial


def ancestry(roots: Iterable[Node]) -> list[Node]:
    """Return the roots and all that they depend on, oldest first."""
    stack = list(roots)
    seen = set(stack)
    while stack:
        for source in stack.pop().inputs:
            if source not in seen:
                seen.add(source)
                stack.append(source)
    return sorted(seen, key=_age)


@dataclass(frozen=True, eq=False)
class Graph:
    """A pure function of its inputs, whose `writes` then overwrite some of them in place."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    writes: tuple[tuple[Node, Node], ...] = ()
    """Pairs of an input and its new value. Every other use of that input sees the old one."""
    effects: tuple[Node, ...] = ()
    """Nodes that run even if nothing uses them, such as index checks."""

    @cached_property
    def roots(self) -> tuple[Node, ...]:
        return (*self.effects, *self.outputs, *(value for _, value in self.writes))

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestry((*self.inputs, *self.roots))

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in node.inputs:
                users[source].append(node)
        return users

    def with_roots(self, replacement: Callable[[Node], Node]) -> Graph:
        """Return this graph with each root replaced."""
        return Graph(
            self.inputs,
            tuple(map(replacement, self.outputs)),
            tuple((target, replacement(value)) for target, value in self.writes),
            tuple(map(replacement, self.effects)),
        )

    def copied(self, copies: Mapping[Node, Node]) -> Graph:
        """Return the graph that has `copies` in place of this one's nodes, inputs included."""
        inputs, outputs, effects = (
            tuple([copies[node] for node in nodes])
            for nodes in (self.inputs, self.outputs, self.effects)
        )
        return Graph(
            inputs, outputs, tuple([(copies[a], copies[b]) for a, b in self.writes]), effects
        )

    def __str__(self) -> str:
        from staticgraph.ir.printing import format_graph

        return format_graph(self)


def trace(function: Callable[..., Any], *specs: Spec) -> Graph:
    """Return the graph of a function that is written with `ops`."""
    inputs = tuple(Node(Input(Spec(spec.shape, np.dtype(spec.dtype)))) for spec in specs)
    result = function(*inputs)
    outputs = (result,) if isinstance(result, Node) else tuple(result)
    checks = tuple(node for node in ancestry(outputs) if node.op.kind is Kind.CHECK)
    return Graph(inputs, outputs, effects=checks)
