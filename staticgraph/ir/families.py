"""One graph for all the traces that differ only in their numbers.

A trace is the truth. `generalize` guesses from a few examples how each number follows from the
sizes of the inputs, and `Family.match` holds every later trace to that guess, number by number.
So a wrong guess costs a refinement, and never a wrong result.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from staticgraph.errors import ShapeError
from staticgraph.ir.composite import Unexpanded
from staticgraph.ir.gradients import Gradient
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.guesses import Guesses, Solved
from staticgraph.ir.numbering import Numbers, map_op, split_op
from staticgraph.ir.op import Op
from staticgraph.ir.printing import node_names
from staticgraph.ir.scan import Scan
from staticgraph.ir.sizes import (
    Size,
    evaluator,
    is_symbolic,
    larger,
    substitute,
)
from staticgraph.ir.sources import Constant, Input, Scalar
from staticgraph.ir.spec import describe


class Unsupported(Exception):
    """These graphs cannot be one family, or the family cannot be compiled."""


def numbers_of(nodes: Graph | Sequence[Node]) -> Numbers:
    listed = nodes.nodes if isinstance(nodes, Graph) else nodes
    return tuple([number for node in listed for number in split_op(node.op)[1]])


def resolve(op: Op, evaluate: Callable[[Any], Any]) -> Op:
    """Return an operation with its symbolic numbers evaluated."""
    if isinstance(op, Scalar):
        return Constant.of(evaluate(op.value), op.dtype)
    if isinstance(op, Unexpanded):
        return resolve(op.composite, evaluate)
    if isinstance(op, Gradient):
        return Gradient(resolve(op.op, evaluate), op.wrt)
    if isinstance(op, Scan):
        body = op.body.with_ops(lambda inner: resolve(inner, evaluate))
        return replace(op, length=evaluate(op.length), body=body)
    return map_op(op, evaluate)


def instantiate(graph: Graph, values: Mapping[Size, int]) -> Graph:
    """Return a symbolic graph at these values of its symbols. Its operations check their types."""
    nodes: dict[Node, Node] = {}
    for node in graph.nodes:
        op = resolve(node.op, lambda number: substitute(number, values))
        nodes[node] = Node(op, [nodes[source] for source in node.inputs], node.site)
    return graph.copied(nodes)


class Family:
    """A symbolic graph, and what the numbers of a trace must be to belong to it."""

    def __init__(self, graph: Graph, guesses: Guesses) -> None:
        self.graph = graph
        self.symbols = tuple(s for s in guesses.symbols.values() if s not in guesses.solved)
        self.conditions = tuple(guesses.conditions)
        """Pairs of sizes that have been equal so far, and that the graph needs to be."""
        self.nonzero = tuple(guesses.nonzero)
        """Sizes that a composite would treat apart if they were 0."""
        self._count = len(guesses.columns)
        self._sources = [guesses.sources[size] for size in self.symbols]
        self._expected = expected = dict(sorted(guesses.expected.items()))
        self._owners = guesses.owners
        distinct = {number: i for i, number in enumerate(dict.fromkeys(expected.values()))}
        self._zeros = [a - b for a, b in self.conditions] + [larger(1 - n, 0) for n in self.nonzero]
        self._evaluate = evaluator(self.symbols, [*distinct, *self._zeros])
        self._distinct = len(distinct)
        self._spread = _picker([distinct[number] for number in expected.values()])
        self._pick = _picker(list(expected))

    def _read(self, numbers: Sequence[int]) -> Numbers:
        return tuple([numbers[position] - lowest for position, lowest in self._sources])

    def match(self, numbers: Sequence[int]) -> Numbers | None:
        """Return the symbols' values if this graph is then the trace, which has its structure."""
        if len(numbers) != self._count or min(sizes := self._read(numbers), default=0) < 0:
            return None
        try:
            values = self._evaluate(*sizes)
        except ArithmeticError:
            return None
        agrees = self._spread(values) == self._pick(numbers) and not any(values[self._distinct :])
        return sizes if agrees else None

    def mismatch(self, numbers: Sequence[int]) -> str:
        """Say why `match` refuses a trace."""
        values = dict(zip(self.symbols, self._read(numbers), strict=True))
        for position, expected in self._expected.items():
            try:
                agrees = substitute(expected, values) == numbers[position]
            except ArithmeticError:
                agrees = False
            if not agrees:
                op, site = self._owners[position]
                name = isinstance(op, Input) and op.label or op.name
                where = f"{name} at {site}" if site else name
                if isinstance(op, Constant):
                    return f"the value or shape of a {where} changed"
                return f"{where} has the size {numbers[position]}, which had always been {expected}"
        for a, b in self.conditions:
            if substitute(a - b, values):
                return f"the sizes {a} and {b} had always been equal"
        if not all(substitute(size, values) for size in self.nonzero):
            return "an array is empty"
        return "a setting is negative for the first time"

    def at(self, sizes: Sequence[int]) -> Graph:
        """Return the graph for these values of the symbols, or raise if there is none."""
        values = dict(zip(self.symbols, sizes, strict=True))
        if any(substitute(number, values) for number in self._zeros):
            raise ValueError(f"{self} does not hold for the sizes {values}")
        return instantiate(self.graph, values)

    def __str__(self) -> str:
        names = node_names(self.graph)
        varying = [node for node in self.graph.inputs if any(map(is_symbolic, node.shape))]
        return ", ".join(f"{names[node]}: {describe(node)}" for node in varying) or "no input"


def _picker(positions: Sequence[int]) -> Callable[[Sequence[int]], Any]:
    return operator.itemgetter(*positions) if positions else lambda numbers: ()


def generalize(
    graph: Graph,
    others: Iterable[Sequence[int]],
    nodes: Sequence[Node] | None = None,
    guesser: type[Guesses] = Guesses,
) -> Family:
    """Return a family of `graph` and of `others`, the numbers of traces with its structure.

    A trace's numbers are those of `nodes` in turn. Any other node is the same in every trace.
    """
    nodes = graph.nodes if nodes is None else nodes
    examples = [numbers_of(nodes), *map(tuple, others)]
    if len(set(map(len, examples))) > 1:
        raise Unsupported("the traces differ in structure")
    guesses = guesser(graph, nodes, examples)
    while True:
        try:
            family = Family(guesses.graph(), guesses)
        except Solved:
            continue
        except (ShapeError, TypeError, ValueError, IndexError, ArithmeticError) as error:
            raise Unsupported(f"{guesses.current} has no one form: {error}") from error
        assert all(family.match(numbers) is not None for numbers in examples)
        return family
