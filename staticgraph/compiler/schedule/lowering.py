"""Describes each group of statements as a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from staticgraph.compiler.passes.internal_ops import (
    Contiguous,
    FusedAttention,
    PackedContract,
    PartialReduction,
    PutInPlace,
    RoundedContract,
)
from staticgraph.compiler.passes.legalize import contraction_of
from staticgraph.compiler.passes.simplify import squeezed
from staticgraph.compiler.schedule.fusion import Group, on_grid, result_axes
from staticgraph.compiler.schedule.library_steps import (
    attention_step,
    fill_step,
    last_equal_steps,
    put_step,
)
from staticgraph.compiler.schedule.materialize import Role, code
from staticgraph.compiler.schedule.repeating import loop_step
from staticgraph.compiler.schedule.statements import (
    Axes,
    Statement,
    Statements,
    operand_axes,
    own_axes,
)
from staticgraph.compiler.schedule.steps import (
    Buffer,
    Layout,
    ReferenceCall,
    Step,
    contiguous_strides,
    summarize,
)
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.indexed import Take
from staticgraph.ir.op import Kind
from staticgraph.ir.puts import LastEqual
from staticgraph.ir.reductions import Cumulative
from staticgraph.ir.routines import Call
from staticgraph.ir.sizes import Formula, is_symbolic
from staticgraph.ir.sources import Constant, Scalar
from staticgraph.support.arrays import Shape
from staticgraph_kernels import description, normalize
from staticgraph_kernels.description import Access, Body, Store, Term

_NO_OPERAND = -1


def lower(
    statements: Statements,
    groups: list[Group],
    overlaps_collectives: bool,
    plan: Callable[[Graph], tuple[list[Step], list[Buffer]]],
) -> list[Step]:
    """`plan` gives the steps and the arguments of a loop's body."""
    gaps = dict(statements.placement.gaps)
    # A value that only its own kernel reads never reaches memory.
    needed: set[Statement] = set()
    for group in groups:
        for statement in group.members:
            for node, _ in statement.reads:
                needed.update(p for p in statements.producers[node] if p not in group.members)
    for group in groups:
        needed.update(s for s in group.members if s.target and s.target.buffer.argument is not None)
        needed.update(s for s in group.members if not s.defines or s.kind is Kind.INDEXED)

    steps: list[Step] = []
    for group in groups:
        for statement in group.members:
            for target in statements.targets_of(statement):
                steps += (fill_step(*gap) for gap in gaps.pop(target.buffer, ()))
        if group.kind in (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.CONTRACTION):
            steps += _FusedKernel(statements, group, needed).steps()
        elif next(iter(group.members)).value in statements.roles.fused_scatters:
            steps.append(_scatter_step(statements, *group.members))
        elif group.kind is Kind.LOOP:
            steps.append(loop_step(statements, next(iter(group.members)), plan))
        elif group.kind is Kind.ROUTINE:
            steps += _routine_steps(statements, next(iter(group.members)))
        elif group.kind is Kind.COLLECTIVE:
            steps += _collective_step(statements, next(iter(group.members)), overlaps_collectives)
        else:
            steps += _lone_step(statements, *group.members)
    return steps


def _pointer(layout: Layout) -> tuple[Buffer, int]:
    return layout.buffer, layout.offset * layout.dtype.itemsize


def _lone_step(statements: Statements, statement: Statement) -> Iterator[Step]:
    node, target = statement.value, statement.target
    if node is None or target is None:
        return
    inputs = tuple(statements.operand_layout(node, i) for i in range(len(node.inputs)))
    work: Any
    if statement.kind is Kind.CHECK:
        yield Step(description.Check(), (_pointer(inputs[0]),), (), "check", node.site)
        return
    if isinstance(node.op, PutInPlace):
        yield put_step(node.op.put, target, inputs[1], inputs[2], node.site)
        return
    if isinstance(node.op, LastEqual):
        yield from last_equal_steps(target, inputs[0], node.site)
        return
    if statement.kind is Kind.INDEXED:
        rows, width, indices = node.shape[0], math.prod(node.shape[1:]), node.inputs[1]
        dtypes = code(node.dtype), code(indices.dtype)
        work, summary = description.ScatterAdd(rows, width, indices.size, *dtypes), ""
    elif isinstance(op := node.op, Cumulative):
        before, (length, *after) = node.shape[: op.axis], node.shape[op.axis :]
        dtypes = code(node.dtype), code(op.carried_in(node.dtype))
        sizes = math.prod(before), length, math.prod(after)
        work, summary = description.Cumulative(*sizes, op.combines_with, *dtypes), ""
    else:
        work, summary = ReferenceCall(node.op, inputs, target), " by its reference, with no kernel"
    operands = tuple(map(_pointer, (target, *inputs)))
    yield Step(work, operands, (target.buffer,), node.op.name + summary, node.site)


def _scatter_step(statements: Statements, statement: Statement) -> Step:
    assert statement.value is not None and statement.target is not None
    grid = Group(Kind.INDEXED, squeezed(statement.value.inputs[0].shape), 0)
    return _FusedKernel(statements, grid, set()).scatter(statement.value, statement.target)


def _routine_steps(statements: Statements, statement: Statement) -> Iterator[Step]:
    node = statement.value
    assert node is not None
    inputs = [statements.operand_layout(node, i) for i in range(len(node.inputs))]
    op, results = node.op, statements.results[node]
    if isinstance(op, FusedAttention):
        yield attention_step(op.kernel, inputs, results, node.site)
        return
    assert isinstance(op, Call)
    if op.failure == "flags":
        yield fill_step(results[-1], 0)
    else:
        results = [*results, statements.placement.layouts[node]]  # A flag that nothing reads.
    work, operands = op.routine.describe(inputs, op.outputs), map(_pointer, inputs + results)
    written = tuple(dict.fromkeys(layout.buffer for layout in results))
    yield Step(work, tuple(operands), written, f"{op.name} by numba", node.site)


def _collective_step(
    statements: Statements, statement: Statement, overlaps: bool
) -> Iterator[Step]:
    """A start and a wait if it `overlaps` other work. Otherwise the reference does both."""
    node, target, waits = statement.value, statement.target, statement.defines
    assert node is not None and target is not None
    inputs = statements.operand_layout(node, 0), statements.operand_layout(node, 1)
    operands = tuple(map(_pointer, (target, *inputs)))
    if overlaps:
        work = description.Allreduce(node.size, code(node.dtype), node.inputs[1].size, waits)
        operands += ((statements.requests[node], 0),)
        summary = f"{'wait for' if waits else 'start'} {node.op.name}"
        yield Step(work, operands, (target.buffer,), summary, node.site)
    elif not waits:
        whole = ReferenceCall(node.op, inputs, target)
        yield Step(whole, operands, (target.buffer,), node.op.name, node.site)


class _FusedKernel:
    def __init__(self, statements: Statements, group: Group, needed: set[Statement]) -> None:
        self.statements, self.group = statements, group
        self.layouts = statements.placement.layouts
        self.buffers: dict[Buffer, int] = {}
        self.terms: dict[Term, int] = {}
        self.known: dict[tuple[Node, Axes], int] = {}
        self.stores: list[Store] = []
        self.partial_stores: set[Access] = set()
        self.results: list[Buffer] = []
        for statement, placement in group.members.items():
            self._add(statement, placement, statement in needed)

    def _add(self, statement: Statement, placement: tuple[int, ...], is_stored: bool) -> None:
        node, target, axes = statement.value, statement.target, result_axes(statement, placement)
        assert node is not None and target is not None
        if statement.kind is Kind.REDUCTION:
            source = self._value(node.inputs[0], on_grid(own_axes(statement.shape), placement))
            combine = node.op.combines_with  # type: ignore[attr-defined]
            term = self._term(Term("reduce", code(node.dtype), (source,), detail=combine))
        elif statement.kind is Kind.CONTRACTION:
            term = self._term(Term("product", code(node.dtype)))
        else:
            term = self._compute(node, axes) if statement.defines else self._value(node, axes)
        if statement.defines:
            self.known[node, axes] = term
        if is_stored:
            self.stores.append(Store(self._access(target, axes), term))
            self.results.append(target.buffer)
            if statement.defines and isinstance(node.op, PartialReduction):
                self.partial_stores.add(self.stores[-1].access)

    def _term(self, term: Term) -> int:
        return self.terms.setdefault(term, len(self.terms))

    def _strides(self, strides: Shape, axes: Axes, rank: int | None = None) -> Shape:
        on_axis = dict(zip(axes, strides, strict=True))
        return tuple([on_axis.get(axis, 0) for axis in range(rank or len(self.group.grid))])

    def _access(self, layout: Layout, axes: Axes, rank: int | None = None) -> Access:
        operand = self.buffers.setdefault(layout.buffer, len(self.buffers))
        strides = self._strides(layout.strides, axes, rank)
        return Access(operand, code(layout.dtype), strides, layout.offset)

    def _value(self, node: Node, axes: Axes) -> int:
        if (node, axes) not in self.known:
            if self.statements.is_inlined(node):
                term = self._compute(node, axes)
            else:
                access = self._access(self.layouts[node], axes)
                term = self._term(Term("load", access.dtype, access=access))
            self.known[node, axes] = term
        return self.known[node, axes]

    def _compute(self, node: Node, axes: Axes) -> int:
        op, dtype, role = node.op, code(node.dtype), self.statements.roles.of[node]
        if isinstance(op, Constant):
            return self._term(Term("constant", dtype, detail=op.bits))
        if isinstance(op, Scalar):
            return self._term(Term("constant", dtype, detail=Formula(_word, op.value, op.dtype)))
        if role is Role.FORMULA:
            ramp = Access(_NO_OPERAND, "i8", self._strides(contiguous_strides(node.shape), axes))
            return self._term(Term("cast", dtype, (self._term(Term("index", "i8", access=ramp)),)))
        if isinstance(op, Take):
            table, indices = self.layouts[node.inputs[0]], node.inputs[1]
            row = self._value(indices, operand_axes(node, 1, axes))
            access = self._access(table, (None, *axes[indices.ndim :]))
            rows = table.shape[0], table.strides[0]
            return self._term(Term("lookup", dtype, (row,), access, rows))
        args = tuple(
            [self._value(x, operand_axes(node, i, axes)) for i, x in enumerate(node.inputs)]
        )
        if role is Role.AXIS_VIEW or isinstance(op, Contiguous):
            return args[0]
        return self._term(Term(op.name, dtype, args))

    def steps(self) -> Iterator[Step]:
        group, body = self.group, Body(tuple(self.terms), tuple(self.stores))
        if group.kind is Kind.CONTRACTION:
            yield self._contraction(body)
        elif group.chunk:
            yield from self._in_chunks(body)
        else:
            yield self._loops(group.grid, group.reduced, body)

    def _loops(self, grid: Shape, reduced: tuple[int, ...], body: Body) -> Step:
        starts = self._starts(list(body.accesses()))
        kernel = normalize.loops(grid, reduced, body.with_accesses(lambda a: _rebased(a, starts)))
        return self._step(kernel, starts)

    def _in_chunks(self, body: Body) -> Iterator[Step]:
        """Split the first reduced axis into (piece, place in the piece); the rest goes apart."""
        grid, chunk, axis = self.group.grid, self.group.chunk, self.group.reduced[0]
        pieces, rest = divmod(grid[axis], chunk)
        reduced = tuple(i + 1 for i in self.group.reduced)

        def split(access: Access, first_piece: int) -> Access:
            stride = access.strides[axis]
            pair = (stride, 0) if access in self.partial_stores else (stride * chunk, stride)
            strides = access.strides[:axis] + pair + access.strides[axis + 1 :]
            return access._replace(strides=strides, offset=access.offset + first_piece * pair[0])

        for first, sizes in ((0, (pieces, chunk)), (pieces, (1, rest))):
            if 0 not in sizes:
                part = body.with_accesses(lambda access, first=first: split(access, first))  # type: ignore[misc]
                yield self._loops(grid[:axis] + sizes + grid[axis + 1 :], reduced, part)

    def _contraction(self, body: Body) -> Step:
        node = next(iter(self.group.members)).value
        assert node is not None
        (op, sizes), (a, b) = contraction_of(node), node.inputs
        grid = [axis for axis in dict.fromkeys(op.result + op.left) if sizes[axis] != 1]
        operands, left, right, panels = [], self.layouts[a], self.layouts[b], None
        if isinstance(op, PackedContract):
            panels = description.Panels(right.shape[-1], right.strides[0])
            right = right._replace(strides=right.strides[1:])
        for layout, letters in ((left, op.left), (right, op.right)):
            axes = tuple(grid.index(axis) if axis in grid else None for axis in letters)
            operands.append(self._access(layout, axes, len(grid)))
        rank = len(self.group.grid)
        if grid[rank - 1] in op.left:
            operands.reverse()
        starts = self._starts([*operands, *body.accesses()])
        kernel = normalize.contraction(
            self.group.grid,
            tuple(sizes[axis] for axis in grid[rank:]),
            _rebased(operands[0], starts),
            _rebased(operands[1], starts),
            body.with_accesses(lambda access: _rebased(access, starts)),
        )
        precision = "bfloat16" if isinstance(op, RoundedContract) else "float32"
        return self._step(kernel._replace(precision=precision, panels=panels), starts)

    def scatter(self, node: Node, table: Layout) -> Step:
        updates, indices = node.inputs
        axes, leading = own_axes(updates.shape), len(squeezed(indices.shape))
        row = self._value(indices, axes[: indices.ndim])
        first_row = self._access(table, (None, *axes[indices.ndim :]))
        store = Store(first_row, self._value(updates, axes))
        body = Body(tuple(self.terms), (store,))
        starts = self._starts(list(body.accesses()))
        body = body.with_accesses(lambda access: _rebased(access, starts))
        self.results.append(table.buffer)
        kernel = normalize.scatter(self.group.grid, leading, node.shape[0], row, body)
        return self._step(kernel, starts)._replace(site=node.site)

    def _starts(self, accesses: list[Access]) -> dict[int, int]:
        """Move offsets into the pointers, so that kernels which differ only in them are equal."""
        starts: dict[int, int] = {}
        for operand, _, _, offset in accesses:
            if operand != _NO_OPERAND:
                start = 0 if is_symbolic(offset) else offset
                starts[operand] = min(start, starts.get(operand, start))
        return starts

    def _step(self, kernel: Any, starts: dict[int, int]) -> Step:
        operands = tuple((b, starts[n] * b.spec.dtype.itemsize) for b, n in self.buffers.items())
        sites = (s.value.site for s in self.group.members if s.value is not None)
        results = tuple(dict.fromkeys(self.results))
        return Step(kernel, operands, results, summarize(kernel), next(filter(None, sites), None))


def _word(value: Any, dtype: np.dtype[Any]) -> int:
    """Return a constant's bytes as a kernel finds them in its table."""
    return int.from_bytes(Constant.of(value, dtype).bits, "little", signed=True)


def _rebased(access: Access, starts: dict[int, int]) -> Access:
    return access._replace(offset=access.offset - starts.get(access.operand, 0))
