"""Breaks a graph into statements: one store each, with its inlined terms."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from staticgraph.compiler.passes.internal_ops import PutInPlace
from staticgraph.compiler.schedule import strides
from staticgraph.compiler.schedule.materialize import Role, Roles, may_stop
from staticgraph.compiler.schedule.ordering import ordered
from staticgraph.compiler.schedule.placement import Placement
from staticgraph.compiler.schedule.steps import Buffer, Layout
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.indexed import Take
from staticgraph.ir.movement import Reshape, Transpose, inverse_axes
from staticgraph.ir.op import Kind
from staticgraph.ir.scan import Scan, Several
from staticgraph.ir.spec import INDEX, Spec
from staticgraph.support.arrays import Shape
from staticgraph_kernels.elementwise import LONG_OPERATIONS

Axes = tuple[int | None, ...]
"""For each axis of a value, the axis of a kernel's grid along which it runs; None for size 1."""


def own_axes(shape: Shape) -> Axes:
    """Place a value on the grid that is its own shape without the axes of size 1."""
    positions = iter(range(len(shape)))
    return tuple([None if size == 1 else next(positions) for size in shape])


def operand_axes(node: Node, position: int, axes: Axes) -> Axes:
    """Return how an inlined operand lies on the grid, given how its user does."""
    source, op = node.inputs[position], node.op
    if isinstance(op, Transpose):
        return tuple([axes[axis] for axis in inverse_axes(op.axes)])
    if isinstance(op, Reshape):
        moving = iter([axis for axis, size in zip(axes, node.shape, strict=True) if size != 1])
        return tuple([None if size == 1 else next(moving) for size in source.shape])
    shared = axes[: source.ndim] if isinstance(op, Take) else axes[len(axes) - source.ndim :]
    return tuple([None if size == 1 else a for size, a in zip(source.shape, shared, strict=True)])


class Read(NamedTuple):
    node: Node
    axes: Axes | None  # None if the elements read are not those of one grid point.


@dataclass(eq=False)
class Statement:
    value: Node | None
    """None marks the gate: what follows it runs only once every check has passed."""
    target: Layout | None = None
    defines: bool = False
    """Whether this computes a stored node, as against copying a value somewhere."""
    overwrites: bool = False
    kind: Kind = Kind.ELEMENTWISE
    shape: Shape = ()
    """Of the work: a reduction's is that of its operand."""
    operations: int = 0
    is_long: bool = False
    """Whether it holds an operation that takes tens of instructions."""
    number: int = field(default_factory=itertools.count().__next__)
    reads: list[Read] = field(default_factory=list)
    after: list[Statement] = field(default_factory=list)


class Statements:
    """In an order in which they could run, each with those that it must follow."""

    def __init__(self, graph: Graph, fuses_scatters: bool) -> None:
        self.roles = roles = Roles(graph, fuses_scatters)
        stops = list(filter(may_stop, graph.nodes))
        early, nodes = ordered(graph, stops)
        # A loop writes all its results, whichever of them a check needs.
        siblings = [x for node in early if isinstance(node.op, Several) for x in graph.users[node]]
        self.placement = placement = Placement(graph, roles, {*early, *siblings})
        self._users = graph.users
        self.results: dict[Node, list[Layout]] = {}
        """Where the results of each loop and routine lie."""
        self.ordered: list[Statement] = []
        self.producers: dict[Node, list[Statement]] = {}
        self._readers: dict[Buffer, list[Statement]] = {b: [] for b in placement.arguments}
        self._dense: dict[tuple[Node, int], Layout] = {}
        self.requests: dict[Node, Buffer] = {}
        """For each collective, where the library keeps track of it."""
        self._starts: dict[Node, Statement] = {}
        self._waits: list[Statement] = []  # Each is put off until something needs its result.
        self._gate: Statement | None = None

        for node in early:
            self._produce(node)
        stoppers = [statement for node in stops for statement in self.producers[node]]
        self._gate = Statement(None, kind=Kind.OPAQUE, after=stoppers)
        self._append(self._gate)
        for node in nodes:
            if node not in self.producers:
                self._produce(node)
        for value, target in placement.output_copies:
            self._add(value, target)
        for state, value in graph.writes:
            target = placement.layouts[state]
            readers = list(self._readers[target.buffer])
            write = self._add(value, target)
            write.overwrites = True
            write.after += readers
            self._append(self.ordered.pop())
        self.ordered += self._waits

    def operand_layout(self, node: Node, position: int) -> Layout:
        return self._dense.get((node, position)) or self.placement.layouts[node.inputs[position]]

    def targets_of(self, statement: Statement) -> list[Layout]:
        if statement.value in self.results:
            return self.results[statement.value]
        return [] if statement.target is None else [statement.target]

    def is_inlined(self, node: Node) -> bool:
        role = self.roles.of[node]
        if role is Role.TERM:
            return node not in self.roles.stored
        return role in (Role.FORMULA, Role.AXIS_VIEW)

    def _produce(self, node: Node) -> None:
        role, layouts = self.roles.of[node], self.placement.layouts
        copies = self.placement.copies.get(node, ())
        made = [self._add(value, target) for value, target in copies]
        if node.op.kind is Kind.COLLECTIVE:
            made = [self._communicate(node)]
        elif node.op.kind is Kind.LOOP:
            made = [self._repeat(node)]
        elif node.op.kind is Kind.ROUTINE:
            made = [self._call(node)]
        elif node.op.kind is Kind.RESULT:
            made = self.producers[node.inputs[0]]
        elif isinstance(node.op, PutInPlace):
            made = [self._put(node, node.op)]
        elif node in self.roles.stored and role is not Role.ASSEMBLY:
            made = [self._add(node, layouts[node], True)] if node.size != 0 or node.inputs else []
        elif role is Role.ASSEMBLY or (node.op.kind is Kind.VIEW and not made):
            made += [s for source in node.inputs for s in self.producers[source]]
        self.producers[node] = made

    def _add(self, value: Node, target: Layout, defines: bool = False) -> Statement:
        statement = Statement(value, target, defines, shape=value.shape)
        role = self.roles.of[value]
        if not defines or role in (Role.TERM, Role.FORMULA):
            statement.reads += self._reads(statement, value, own_axes(value.shape), defines)
        elif role is Role.KERNEL and value.op.kind is Kind.REDUCTION:
            (source,) = value.inputs
            statement.kind, statement.shape = Kind.REDUCTION, source.shape
            statement.reads += self._reads(statement, source, own_axes(source.shape))
        elif value in self.roles.fused_scatters:
            statement.kind = Kind.INDEXED
            for source in value.inputs:
                reads = self._reads(statement, source, own_axes(source.shape))
                statement.reads += [Read(node, None) for node, _ in reads]
        else:
            statement.kind = Kind.OPAQUE if role is Role.REFERENCE else value.op.kind
            statement.reads += [Read(source, None) for source in value.inputs]
            if statement.kind in (Kind.INDEXED, Kind.CUMULATIVE):
                statement.after += self._make_dense(value)
        for read in statement.reads:
            statement.after += self.producers[read.node]
            self._readers.get(self.placement.layouts[read.node].buffer, []).append(statement)
        if target.buffer.argument is not None and self._gate is not None:
            statement.after.append(self._gate)
        self._append(statement)
        return statement

    def _append(self, statement: Statement) -> None:
        for wait in [wait for wait in self._waits if wait in statement.after]:
            self._waits.remove(wait)
            self.ordered.append(wait)
        self.ordered.append(statement)

    def _put(self, node: Node, op: PutInPlace) -> Statement:
        """A put into a box is a copy, which fuses as any other does."""
        target, (memory, values, *rest) = self.placement.layouts[node], node.inputs
        assert target.buffer.argument is None or self._gate is not None
        if op.put.axes:
            dense = list(self._make_dense(node, [2]))
            statement = self._add(node, target, True)
            statement.after += dense
            return statement
        statement = self._add(values, strides.boxed(target, op.put.box))
        statement.overwrites = True
        statement.reads.append(Read(memory, None))
        statement.after += [s for source in (memory, *rest) for s in self.producers[source]]
        self._readers.get(target.buffer, []).append(statement)
        self._append(self.ordered.pop())
        return statement

    def _communicate(self, node: Node) -> Statement:
        """Start a collective, and return the statement that waits for it."""
        target, operands = self.placement.layouts[node], node.inputs[:2]
        start, wait = (
            Statement(node, target, ends, kind=Kind.COLLECTIVE, shape=node.shape)
            for ends in (False, True)
        )
        start.after += self._make_dense(node)
        start.after += [self._starts[earlier] for earlier in node.inputs[2:]]
        # A run that a check stops is repeated, so it must not have communicated.
        start.after += [] if self._gate is None else [self._gate]
        for source in operands:
            start.reads.append(Read(source, None))
            start.after += self.producers[source]
            self._readers.get(self.placement.layouts[source].buffer, []).append(wait)
        wait.after.append(start)
        self._append(start)
        self._starts[node], self.requests[node] = start, Buffer(Spec((1,), INDEX))
        self._waits.append(wait)
        return wait

    def _place_results(self, node: Node, op: Several) -> list[Layout]:
        layouts = self.placement.layouts
        picks = [user for user in self._users[node] if user.op.kind is Kind.RESULT]
        taken = {user.op.index: layouts[user] for user in picks}  # type: ignore[attr-defined]
        specs = enumerate(op.results(node.inputs))
        self.results[node] = [taken.get(i) or Layout.whole(Buffer(x)) for i, x in specs]
        return self.results[node]

    def _call(self, node: Node) -> Statement:
        assert isinstance(node.op, Several)
        results = self._place_results(node, node.op)
        call = Statement(node, None, True, kind=Kind.ROUTINE)
        call.after += () if node.op.takes_strides else self._make_dense(node)
        for source in node.inputs:
            call.reads.append(Read(source, None))
            call.after += self.producers[source]
            self._readers.get(self.placement.layouts[source].buffer, []).append(call)
        if self._gate is not None and any(x.buffer.argument is not None for x in results):
            call.after.append(self._gate)
        self._append(call)
        return call

    def _repeat(self, node: Node) -> Statement:
        """A loop updates each carry in place, in its result, which starts as a copy."""
        scan, layouts = node.op, self.placement.layouts
        assert isinstance(scan, Scan)
        results = self._place_results(node, scan)
        loop = Statement(node, None, True, kind=Kind.LOOP)
        for position, source in enumerate(node.inputs):
            if position < scan.carries:
                loop.after += [self._add(source, results[position])] if source.size != 0 else []
                continue
            layout = layouts[source]
            if position < scan.carries + scan.sliced:  # Its rows may lie at any distance.
                layout = Layout(layout.buffer, layout.shape[1:], layout.strides[1:])
            if source.size == 0 or strides.is_dense(layout):
                loop.reads.append(Read(source, None))
                loop.after += self.producers[source]
                self._readers.get(layout.buffer, []).append(loop)
            else:
                dense = self._dense[node, position] = Layout.whole(Buffer(source.spec))
                loop.after.append(self._add(source, dense))
        if self._gate is not None and any(x.buffer.argument is not None for x in results):
            loop.after.append(self._gate)
        self._append(loop)
        return loop

    def _make_dense(self, node: Node, positions: Iterable[int] = ()) -> Iterator[Statement]:
        """Copy the operands of a library kernel, or those at `positions`, if not in C order."""
        for position in positions or range(len(node.inputs)):
            source = node.inputs[position]
            if not strides.is_dense(self.placement.layouts[source]):
                dense = self._dense[node, position] = Layout.whole(Buffer(source.spec))
                yield self._add(source, dense)

    def _reads(
        self, statement: Statement, root: Node, axes: Axes, computed: bool = False
    ) -> Iterator[Read]:
        seen = {(root, axes)}
        stack = [(root, axes, computed)]
        while stack:
            node, axes, computed = stack.pop()
            if not (computed or self.is_inlined(node)):
                yield Read(node, axes)
                continue
            statement.operations += 1
            statement.is_long |= node.op.name in LONG_OPERATIONS
            for position, source in enumerate(
                node.inputs * (self.roles.of[node] is not Role.FORMULA)
            ):
                if self.roles.needs_memory(node, position):
                    yield Read(source, None)
                elif (key := (source, operand_axes(node, position, axes))) not in seen:
                    seen.add(key)
                    stack.append((*key, False))
