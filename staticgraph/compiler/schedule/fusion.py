"""Gathers statements into kernels, and puts the kernels in order.

Each statement joins the latest kernel that made or read one of its operands, if their grids
agree and whatever else it needs can run first.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from staticgraph.compiler.passes.internal_ops import PartialReduction
from staticgraph.compiler.passes.simplify import squeezed
from staticgraph.compiler.schedule.statements import Axes, Read, Statement, Statements, own_axes
from staticgraph.compiler.schedule.steps import Buffer
from staticgraph.ir.graph import Node
from staticgraph.ir.op import Kind
from staticgraph.ir.sizes import typical
from staticgraph.support.arrays import Shape

_MOST_OPERATIONS = 160
_MOST_CANDIDATES = 3
_MOST_MOVED = 64
_SIBLING_DISTANCE = 8


@dataclass(eq=False)
class Group:
    """The statements of one kernel."""

    kind: Kind
    grid: Shape
    position: float
    reduced: tuple[int, ...] = ()
    chunk: int = 0
    """If not 0, the first reduced axis is reduced in pieces of this length."""
    members: dict[Statement, tuple[int, ...]] = field(default_factory=dict)
    """For each, the axes of the grid that its own axes run along."""
    defined: dict[Node, Axes | None] = field(default_factory=dict)
    reads: list[Read] = field(default_factory=list)
    after: set[Group] = field(default_factory=set)
    operations: int = 0


def on_grid(axes: Axes, placement: tuple[int, ...]) -> Axes:
    return tuple([None if axis is None else placement[axis] for axis in axes])


def _placed(read: Read, placement: tuple[int, ...]) -> Read:
    return read if read.axes is None else Read(read.node, on_grid(read.axes, placement))


def _reduction_of(statement: Statement) -> tuple[tuple[int, ...], int]:
    assert statement.value is not None
    op, axes = statement.value.op, own_axes(statement.shape)
    reduced = tuple(axis for i in op.axes if (axis := axes[i]) is not None)  # type: ignore[attr-defined]
    return reduced, op.chunk if isinstance(op, PartialReduction) else 0


def result_axes(statement: Statement, placement: tuple[int, ...]) -> Axes:
    """Return how a statement's result lies on its kernel's grid."""
    assert statement.value is not None
    axes = zip(statement.value.shape, on_grid(own_axes(statement.shape), placement), strict=True)
    return tuple([None if size == 1 else axis for size, axis in axes])


def fuse(statements: Statements) -> list[Group]:
    fusion = _Fusion(statements)
    for statement in statements.ordered:
        fusion.add(statement)
    return sorted(fusion.groups, key=lambda group: group.position)


class _Fusion:
    def __init__(self, statements: Statements) -> None:
        self.producers, self.layouts = statements.producers, statements.placement.layouts
        self.groups: list[Group] = []
        self.group_of: dict[Statement, Group] = {}
        self.last_reader: dict[Buffer, Group] = {}

    def add(self, statement: Statement) -> None:
        needs = {self.group_of[earlier] for earlier in statement.after}
        for group in self._candidates(statement):
            placement = self._fit(statement, group)
            if placement is not None and self._run_first(needs - {group}, group):
                break
        else:
            grid = squeezed(statement.shape)
            group, placement = (
                Group(statement.kind, grid, len(self.groups)),
                tuple(range(len(grid))),
            )
            self.groups.append(group)
        if statement.kind is Kind.REDUCTION:
            group.kind = Kind.REDUCTION
            group.reduced, group.chunk = _reduction_of(statement)
        if statement.defines and statement.value is not None:
            unfinished = isinstance(statement.value.op, PartialReduction)
            group.defined[statement.value] = (
                None if unfinished else result_axes(statement, placement)
            )
        group.members[statement] = placement
        group.reads += [_placed(read, placement) for read in statement.reads]
        group.after |= needs - {group}
        group.operations += statement.operations
        self.group_of[statement] = group
        for buffer in self._large_buffers(statement):
            self.last_reader[buffer] = group

    def _large_buffers(self, statement: Statement) -> Iterator[Buffer]:
        size = math.prod(statement.shape)
        for node, axes in statement.reads:
            if axes is not None and node.size == size != 1:
                yield self.layouts[node].buffer

    def _candidates(self, statement: Statement) -> list[Group]:
        if statement.kind not in (Kind.ELEMENTWISE, Kind.REDUCTION):
            return []

        def latest(groups: Iterable[Group]) -> list[Group]:
            return sorted(dict.fromkeys(groups), key=lambda g: -g.position)[:_MOST_CANDIDATES]

        size = math.prod(statement.shape)
        made = (self.producers[node] for node, _ in statement.reads if node.size == size)
        smaller = (self.producers[n] for n, _ in statement.reads if typical(n.size) < typical(size))
        makers = latest(self.group_of[p[0]] for p in made if len(p) == 1)
        reducers = latest(self.group_of[p[0]] for p in smaller if len(p) == 1)
        readers = (self.last_reader.get(buffer) for buffer in self._large_buffers(statement))
        recent = len(self.groups) - _SIBLING_DISTANCE
        siblings = latest(g for g in readers if g is not None and g.position >= recent)
        return list(dict.fromkeys(makers + reducers + siblings))

    def _fit(self, statement: Statement, group: Group) -> tuple[int, ...] | None:
        """Return how the statement would lie on the group's grid, if it can."""
        grid, axes = squeezed(statement.shape), tuple(range(len(group.grid)))
        if group.operations + statement.operations > _MOST_OPERATIONS:
            return None
        if statement.kind is Kind.REDUCTION:
            same = (group.reduced, group.chunk) == _reduction_of(statement)
            if grid != group.grid or not (group.kind is Kind.ELEMENTWISE or same):
                return None
        elif group.kind not in (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.CONTRACTION):
            return None
        elif grid != group.grid:
            axes = tuple(axis for axis in axes if axis not in group.reduced)
            if group.chunk or grid != tuple(group.grid[axis] for axis in axes):
                return None
            # After a lone reduction of rows it would run one lane at a time, not a vector.
            across_rows = len(group.grid) - 1 in group.reduced and typical(math.prod(grid)) >= 32
            if statement.is_long and across_rows and len(group.members) == 1:
                return None
        reads = [_placed(read, axes) for read in statement.reads]
        for node, lying in reads:
            made_here = any([self.group_of[maker] is group for maker in self.producers[node]])
            if made_here and (lying is None or group.defined.get(node) != lying):
                return None
        if statement.overwrites and not self._may_overwrite(statement, group, axes):
            return None
        return axes

    def _may_overwrite(self, write: Statement, group: Group, placement: tuple[int, ...]) -> bool:
        """Each element may be read only at the grid point that then overwrites it."""
        assert write.target is not None
        lying = result_axes(write, placement)
        return all(
            self.layouts[node] == write.target and axes == lying
            for node, axes in group.reads
            if self.layouts[node].buffer is write.target.buffer
        )

    def _run_first(self, needs: set[Group], group: Group) -> bool:
        """Move `needs` ahead of `group`, unless one depends on it or too much would move."""
        moved = {need for need in needs if need.position >= group.position}
        stack = list(moved)
        floor = max([need.position for need in needs - moved], default=-1.0)
        while stack:
            for earlier in stack.pop().after:
                if earlier is group or len(moved) > _MOST_MOVED:
                    return False
                if earlier.position < group.position:
                    floor = max(floor, earlier.position)
                elif earlier not in moved:
                    moved.add(earlier)
                    stack.append(earlier)
        floor = max(floor, math.ceil(group.position) - 1)
        gap = (group.position - floor) / (len(moved) + 1)
        if moved and gap < 1e-8:
            return False
        order = sorted(moved, key=lambda g: (g.position, next(iter(g.members)).number))
        for rank, earlier in enumerate(order, 1):
            earlier.position = floor + rank * gap
        return True
