"""Guesses from a few traces how each of their numbers follows from the sizes of the inputs."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir import ops
from staticgraph.ir.body import Body
from staticgraph.ir.composite import Composite, Unexpanded
from staticgraph.ir.gradients import Gradient
from staticgraph.ir.graph import Graph, Node, trace
from staticgraph.ir.movement import Assemble, Broadcast, Reshape, Slice
from staticgraph.ir.numbering import Numbers, map_numbers, map_op, split_op
from staticgraph.ir.op import Op
from staticgraph.ir.puts import Put
from staticgraph.ir.scan import Result, Scan
from staticgraph.ir.scan_gradient import Knot
from staticgraph.ir.sizes import (
    Formula,
    Size,
    Undecided,
    exact_quotient,
    is_symbol,
    is_symbolic,
    noting_zero_tests,
    substitute,
    symbol,
    symbols_in,
)
from staticgraph.ir.sources import Constant, Input, Scalar
from staticgraph.ir.spec import Spec, describe
from staticgraph.support.arrays import Shape

Column = tuple[int, ...]
"""One number, as each of the examples has it."""

_LOWEST = -(1 << 40)  # Symbols are never negative, so a setting that is counts up from here.


class Solved(Exception):
    """A symbol has turned out to follow from others, so the graph must be built again."""


@functools.lru_cache(maxsize=1024)
def _taken_for_nonzero(op: Composite, *specs: Spec) -> list[Size]:
    """Return the sizes that a composite's expansion takes not to be 0."""
    with noting_zero_tests() as nonzero:
        body = trace(op.expand, *specs)
    for node in body.nodes:
        if isinstance(node.op, Composite):
            nonzero += _taken_for_nonzero(node.op, *(x.spec for x in node.inputs))
    return nonzero


def _from_bits(bits: int, dtype: np.dtype[Any]) -> Any:
    return np.frombuffer(bits.to_bytes(dtype.itemsize, "little"), dtype)[0]


def _to_bits(value: Any, dtype: np.dtype[Any]) -> int:
    return int.from_bytes(Constant.of(value, dtype).bits, "little")


class Guesses:
    """Gives each number an expression that has its value in every example."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], examples: list[Numbers]) -> None:
        self.concrete, self.columns = graph, list(zip(*examples, strict=True))
        self.count = len(examples)
        counts = [len(split_op(node.op)[1]) for node in nodes]
        self.starts = dict(zip(nodes, itertools.accumulate(counts, initial=0), strict=False))
        self.owners = [(n.op, n.site) for n, c in zip(nodes, counts, strict=True) for _ in range(c)]
        inputs = [p for node in graph.inputs for p in self.positions(node)]
        # The example with the largest inputs says the most about how kernels should be laid out.
        self.shown = max(range(self.count), key=lambda i: sum(examples[i][p] for p in inputs))
        self.symbols: dict[Column, Size] = {}
        self.sources: dict[Size, tuple[int, int]] = {}
        """For each symbol, the position of a number that gives it, and what that counts from."""
        self.solved: dict[Size, Any] = {}
        self.values: list[dict[Size, int]] = [{} for _ in examples]
        self._columns: dict[Any, Column] = {}
        self.current = ""
        """The operation that is being guessed at, for messages."""

    def positions(self, node: Node) -> range:
        start = self.starts.get(node)
        return range(0) if start is None else range(start, start + len(split_op(node.op)[1]))

    def graph(self) -> Graph:
        """Build the symbolic graph, and note what is `expected` at each position."""
        self.expected: dict[int, Any] = {}
        self.conditions: dict[tuple[Any, Any], None] = {}
        self.nonzero: dict[Size, None] = {}
        self.known: dict[Column, Any] = {}
        self.shapes: dict[tuple[Column, ...], Shape] = {}
        nodes: dict[Node, Node] = {}
        # Inputs come first, so that a setting may take the size of one that is used later.
        for node in dict.fromkeys([*self.concrete.inputs, *self.concrete.nodes]):
            self.current = f"{node.op.name} at {node.site}" if node.site else node.op.name
            nodes[node] = made = self.node(node, [nodes[source] for source in node.inputs])
            if tuple([self.column(size)[0] for size in made.shape]) != node.shape:
                raise ValueError(f"it gives {describe(made)}, and once gave {describe(node)}")
            self.learn(made.shape)
        for target, value in self.concrete.writes:
            self.agree(nodes[value].shape, nodes[target].shape)
        graph = self.concrete.copied(nodes)
        writes = [(target, ops.reshape(value, target.shape)) for target, value in graph.writes]
        return Graph(graph.inputs, graph.outputs, tuple(writes), graph.effects)

    def column(self, number: Any) -> Column:
        if not is_symbolic(number):
            return (number,) * self.count
        if number not in self._columns:
            self._columns[number] = tuple([substitute(number, values) for values in self.values])
        return self._columns[number]

    def varies(self, position: int) -> bool:
        return len(set(self.columns[position])) > 1

    def learn(self, shape: Shape) -> None:
        if any(map(is_symbolic, shape)):
            columns = tuple(map(self.column, shape))
            for start in range(len(shape)):
                self.shapes[columns[start:]] = shape[start:]
            for size in (*shape, math.prod(shape)):
                self.known.setdefault(self.column(size), size)

    def free(self, position: int) -> Any:
        """Return the symbol for a number that follows from no other."""
        column = self.columns[position]
        lowest = _LOWEST if min(column) < 0 else 0
        if column not in self.symbols:
            size = self.symbols[column] = symbol(
                f"n{len(self.symbols)}", column[self.shown] - lowest
            )
            self.sources[size] = position, lowest
            for values, number in zip(self.values, column, strict=True):
                values[size] = number - lowest
        return self.solved.get(self.symbols[column], self.symbols[column]) + lowest

    def guess(self, position: int, *candidates: Any, offsets_from: Sequence[Any] = ()) -> Any:
        """Return the first of the likely expressions that fits, or else a symbol."""
        column = self.columns[position]
        for candidate in candidates:
            if candidate is not None and self.column(candidate) == column:
                return candidate
        if not self.varies(position):
            return column[0]
        for size in offsets_from:
            if len(offsets := set(map(operator.sub, column, self.column(size)))) == 1:
                return size + offsets.pop()
        if column not in self.known:
            negated = self.known.get(tuple(map(operator.neg, column)))
            self.known[column] = self.free(position) if negated is None else -negated
        return self.known[column]

    def shape(self, positions: Sequence[int], operands: Sequence[Node]) -> list[Any]:
        """A whole shape that has been seen tells apart sizes that agree by chance."""
        columns = tuple([self.columns[position] for position in positions])
        endings = [x.shape[-len(columns) :] for x in operands if x.ndim >= len(columns)]
        for shape in (*endings, self.shapes.get(columns, ())):
            if tuple(map(self.column, shape)) == columns:
                return list(shape)
        own = [size for x in operands for size in x.shape if is_symbolic(size)]
        return [self.guess(p, *own * self.varies(p)) for p in positions]

    def node(self, node: Node, operands: list[Node]) -> Node:
        op, positions = node.op, self.positions(node)
        if type(op) is Gradient:
            return self.gradient(op.wrt, *operands[:2])
        if isinstance(op, Scan):
            return self.scan(node, op, operands)
        if isinstance(op, Result):
            op = Result.of(operands[0], op.index)
            self.expected.update(zip(positions, op.spec.shape, strict=True))
        elif isinstance(op, Knot):  # It is there for the tape, so its numbers do not matter.
            return Node(Constant.of(0, node.dtype))
        elif positions:
            numbers = self.numbers(op, positions, operands)
            self.expected.update(zip(positions, numbers, strict=True))
            if isinstance(op, Constant) and is_symbolic(numbers[0]):
                bits = numbers[0]
                value = bits.operands[0] if type(bits) is Formula else None
                value = Formula(_from_bits, bits, op.dtype) if value is None else value
                scalar = Node(Scalar(value, op.dtype), (), node.site)
                return ops.broadcast_to(scalar, numbers[1:])
            op = self.filled(op, iter(numbers))
        try:
            return self.typed(op, operands, node)
        except ShapeError:
            return self.typed(op, self.aligned(operands), node)

    def gradient(self, wrt: int, gy: Node, y: Node) -> Node:
        """Run a `vjp` on symbolic sizes, so that nothing about its numbers has to be guessed."""
        op = y.op.composite if isinstance(y.op, Unexpanded) else y.op
        self.agree(gy.shape, y.shape)
        given = [ops.reshape(gy, y.shape), y, *y.inputs]
        try:
            with noting_zero_tests() as nonzero:
                body = trace(Gradient(op, wrt).expand, *[x.spec for x in given])
        except Undecided:
            return Node(Unexpanded(Gradient(op, wrt)), given, y.site)
        self.take_for_nonzero(nonzero)
        nodes = dict(zip(body.inputs, given, strict=True))
        for node in body.nodes[len(given) :]:
            operands = [nodes[source] for source in node.inputs]
            nodes[node] = self.typed(node.op, operands, Node(node.op, (), y.site, node.spec))
        return nodes[body.outputs[0]]

    def scan(self, node: Node, op: Scan, operands: list[Node]) -> Node:
        """A body's numbers follow the length, and are guessed at like any others."""
        position, end = self.positions(node)[0], op.carries + op.sliced
        length = self.guess(position, *[x.shape[0] for x in operands[op.carries : end]])
        self.expected[position] = length
        for i, x in enumerate(operands[op.carries : end], op.carries):
            self.agree(x.shape[:1], [length])
            operands[i] = ops.reshape(x, (length, *x.shape[1:]))
        values = [Node(Input(spec)) for spec in op.step_types(operands)]
        concrete, position = op.body.values(*op.step_types(node.inputs)), position + 1
        for inner, sources in zip(concrete[len(values) :], op.body.operands, strict=True):
            self.starts[inner] = position
            position += len(self.positions(inner))
            values.append(self.node(inner, [values[source] for source in sources]))
            self.learn(values[-1].shape)
        outputs = [values[number] for number in op.body.outputs]
        for i, x in enumerate(operands[: op.carries]):
            self.agree(outputs[i].shape, x.shape)
            outputs[i] = ops.reshape(outputs[i], x.shape)
        effects = tuple([values[number] for number in op.body.effects])
        body = Body.of(Graph(tuple(values[: len(operands)]), tuple(outputs), effects=effects))
        return Node(replace(op, length=length, body=body), operands, node.site)

    def filled(self, op: Op, numbers: Iterator[Any]) -> Op:
        return map_op(op, lambda _: next(numbers))

    def typed(self, op: Op, operands: list[Node], node: Node) -> Node:
        specs = [x.spec for x in operands]
        if not any(map(is_symbolic, itertools.chain(split_op(op)[1], *(x.shape for x in specs)))):
            return Node(op, operands, node.site, node.spec if op == node.op else None)
        if not isinstance(op, Composite):
            return Node(op, operands, node.site)
        try:
            nonzero = _taken_for_nonzero(op, *specs)
        except Undecided:  # How many operations it stands for depends on a size.
            return Node(Unexpanded(op), operands, node.site)
        self.take_for_nonzero(nonzero)
        return Node(op, operands, node.site)

    def take_for_nonzero(self, sizes: Sequence[Size]) -> None:
        if any(0 in self.column(size) for size in sizes):
            raise ValueError("it takes another way for an empty array")
        self.nonzero.update(dict.fromkeys(sizes))

    def numbers(self, op: Op, positions: range, operands: list[Node]) -> list[Any]:
        if isinstance(op, Input):
            return [self.guess(position) for position in positions]
        if isinstance(op, Constant):
            return [self.bits(positions[0], op.dtype), *self.shape(positions[1:], ())]
        if isinstance(op, Reshape):
            return self.reshaped(positions, operands[0])
        if isinstance(op, Slice):
            return self.sliced(positions, op, operands[0])
        if isinstance(op, Assemble):
            return self.assembled(positions, len(op.shape), operands)
        if isinstance(op, Put):
            return self.put(positions, op, *operands[:2])
        if isinstance(op, Broadcast):
            given = (1,) * (len(positions) - operands[0].ndim) + operands[0].shape
            axes = zip(positions, given, self.shape(positions, ()), strict=True)
            return [self.guess(at, None if size == 1 else size, seen) for at, size, seen in axes]
        numbers: list[Any] = []
        for name in op.sized:
            listed: list[int] = []
            map_numbers(getattr(op, name), listed.append)
            own = positions[len(numbers) : len(numbers) + len(listed)]
            so_far = itertools.chain(numbers, split_op(op)[1][len(numbers) :])
            derived = self.filled(op, so_far).derived(name)
            varies = any(map(self.varies, own))
            if derived is not None:
                map_numbers(derived, (listed := []).append)
                numbers += map(self.guess, own, listed)
            elif isinstance(getattr(op, name), tuple) and (varies or not numbers):
                numbers += self.shape(own, operands)
            else:
                numbers += map(self.guess, own)
        return numbers

    def bits(self, position: int, dtype: np.dtype[Any]) -> Any:
        column = self.columns[position]
        if not self.varies(position):
            return column[0]
        for value in self.constants(column, dtype):
            try:
                if self.column(bits := Formula(_to_bits, value, dtype)) == column:
                    return bits
            except ArithmeticError:
                continue
        return self.free(position)

    def constants(self, column: Column, dtype: np.dtype[Any]) -> Iterator[Any]:
        """Yield what a constant that has had these bits may be: a size, or one over a size."""
        for size in filter(is_symbolic, self.known.values()):
            yield from (size, 1 / size) if dtype.kind == "f" else (size,)

    def reshaped(self, positions: range, x: Node) -> list[Any]:
        seen = self.shapes.get(tuple([self.columns[position] for position in positions]))
        if seen is not None and math.prod(seen) == x.size:
            return list(seen)
        # Each size is sought among the products of neighbours, from where the last was found.
        sizes: list[Any] = []
        axis = 0
        for position in positions:
            column, size = self.columns[position], None
            for start in (*range(axis, x.ndim), *range(axis)) if set(column) != {1} else ():
                products = itertools.accumulate(x.shape[start:], operator.mul)
                for end, product in enumerate(products, start + 1):
                    if size is None and self.column(product) == column:
                        size, axis = product, end
            sizes.append(column[0] if size is None and not self.varies(position) else size)
        missing = [i for i, size in enumerate(sizes) if size is None]
        for i in missing[:-1]:
            sizes[i] = self.guess(positions[i], seen and seen[i])
        for i in missing[-1:]:
            others = math.prod(sizes[:i] + sizes[i + 1 :])
            rounded = x.size // others if type(others) is int and others else None
            known = self.known.get(self.columns[positions[i]])
            sizes[i] = self.guess(positions[i], exact_quotient(x.size, others), known, rounded)
        return sizes

    def sliced(self, positions: range, op: Slice, x: Node) -> list[Any]:
        numbers: list[Any] = []
        for at, size, indices in zip(positions[::2], x.shape, op.box, strict=True):
            start = self.guess(at, offsets_from=[size])
            end = size if indices.step > 0 else -1
            to_the_end = -((start - end) // indices.step) if is_symbolic(size) else None
            if not self.varies(at + 1) and to_the_end != size:
                to_the_end = None
            numbers += start, self.guess(at + 1, to_the_end, offsets_from=[size - start])
            for number in numbers[-2:]:
                self.known.setdefault(self.column(number), number)
        return numbers

    def put(self, positions: range, op: Put, x: Node, values: Node) -> list[Any]:
        """The box has the sizes of the values, and tends to lie at one end of an axis."""
        lengths = dict(zip(op.other_axes[::-1], values.shape[::-1], strict=False))
        numbers: list[Any] = []
        for axis, (at, size) in enumerate(zip(positions[::2], x.shape, strict=True)):
            count = lengths[axis] if axis in lengths else self.guess(at + 1, offsets_from=[size])
            numbers += self.guess(at, offsets_from=[size, size - count]), count
        return numbers

    def assembled(self, positions: range, rank: int, parts: list[Node]) -> list[Any]:
        """Parts usually follow each other along one axis, and have their others in common."""
        parts[:] = self.aligned(parts) if len(parts) > 1 else parts
        boxes: list[Any] = []
        ends: list[Any] = [0] * rank
        for number, part in enumerate(parts):
            for axis, size in enumerate(part.shape):
                at = positions[rank + 2 * (number * rank + axis)]
                start = 0 if not any(self.columns[at]) else self.guess(at, ends[axis])
                boxes += start, size
                ends[axis] = start + size
                self.known.setdefault(self.column(start), start)
        seen = self.shapes.get(tuple([self.columns[at] for at in positions[:rank]]), [None] * rank)
        # The gradient of a slice has the shape of what was sliced, even if the slice took it all.
        likely = zip(*((seen, ends) if len(parts) == 1 else (ends, seen)), strict=True)
        axes = zip(positions, likely, ends, strict=False)
        return [*(self.guess(at, *pair, offsets_from=[end]) for at, pair, end in axes), *boxes]

    def aligned(self, operands: list[Node]) -> list[Node]:
        """Give one expression to the operands' sizes that have been equal in every example."""
        chosen: dict[Column, Any] = {(1,) * self.count: 1}
        sizes = [size for x in operands for size in x.shape]
        for size in sorted(sizes, key=lambda size: (is_symbolic(size), is_symbol(size))):
            chosen.setdefault(self.column(size), size)
        shapes = [tuple([chosen[self.column(size)] for size in x.shape]) for x in operands]
        for x, shape in zip(operands, shapes, strict=True):
            self.agree(x.shape, shape)
        return list(map(ops.reshape, operands, shapes))

    def agree(self, shape: Sequence[Any], wanted: Sequence[Any]) -> None:
        for size, other in zip(shape, wanted, strict=True):
            if size == other:
                continue
            if self.column(size) != self.column(other):
                raise ValueError(f"{size} and {other} differ")
            if is_symbol(size) and size not in symbols_in(other):
                solution = {size: other}
                self.solved = {s: substitute(e, solution) for s, e in self.solved.items()}
                self.solved |= solution
                raise Solved
            self.conditions[size, other] = None
