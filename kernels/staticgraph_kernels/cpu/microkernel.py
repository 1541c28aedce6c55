"""A contraction's microkernel: `sums (+)= a @ b` for a strip of tiles and one slab."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.description import ceil_div, itemsize
from staticgraph_kernels.elementwise import cast
from staticgraph_kernels.llvm import Function, Index, Vector, constant, vector_type

LINE = 64
UNROLLED_STEPS = 3
STREAM_WORDS = 3


class Level(NamedTuple):
    """One of the nested loops over the depth."""

    length: Index
    a_stride: Index
    b_stride: Index


class Ahead(NamedTuple):
    """How the address to prefetch from `next` moves, in bytes."""

    by_panel: Index
    by_stage: Index
    by_step: Index


class Microkernel(NamedTuple):
    """A subroutine of the pointers `a`, `b`, `sums`, and of `offsets`, `streams`, `next` if used.

    A tile's steps are cut into stages, one for each row. Before each, that row of every stream is
    prefetched, so that the epilogue's waits for memory are hidden behind the multiplying.
    """

    dtype: str
    b_dtype: str
    lanes: int
    rows: int
    columns: int
    panels: Index
    panel_pitch: Index
    sums_pitch: Index
    levels: tuple[Level, ...]
    row_stride: Index | None
    """None if each row's place is in `offsets`."""
    last_row: Index
    """Later rows repeat it."""
    resumed: Index
    """Whether to add to `sums`, as 0 or 1."""
    stage_length: Index | None
    """None if there is one stage."""
    streams: tuple[Index, Index] | None
    """How many are only read, and how many in all. Each is an address and its move for a row and
    for a panel."""
    ahead: Ahead | None
    runs_ahead: bool
    """Whether to prefetch the next tile's rows at each step, since hardware sees no stream."""
    pair_instruction: str
    """If there is one, each element of `a` and `b` holds two bfloat16 numbers."""

    def emit(self, function: Function) -> None:
        _Tiles(self, function).emit()


def prefetch(
    function: Function, pointer: str, offset: Index, to_write: bool = False, level: int = 1
) -> None:
    """Ask for a cache line. Any address will do: a prefetch reads nothing and cannot fault."""
    line = function.advance(pointer, "u1", offset)
    function.call(
        "void", "llvm.prefetch.p0", f"ptr {line}", f"i32 {to_write:d}", f"i32 {4 - level}", "i32 1"
    )


class _Tiles:
    def __init__(self, plan: Microkernel, f: Function) -> None:
        self.plan, self.f, self.dtype = plan, f, plan.dtype
        self.widths = [
            min(plan.lanes, plan.columns - at) for at in range(0, plan.columns, plan.lanes)
        ]
        self.totals = {
            (row, vector): f.variable(vector_type(plan.dtype, lanes))
            for row, (vector, lanes) in itertools.product(range(plan.rows), enumerate(self.widths))
        }
        self.rows = [f.advance("%a", self.dtype, self._offset(row)) for row in range(plan.rows)]
        self.next = f.variable("ptr")
        # Overlapping windows would keep their shared numbers in registers, and spill the sums.
        row, step = plan.row_stride, plan.levels[-1].a_stride
        self.unrolls = isinstance(step, int) and (
            not isinstance(row, int) or abs(row) >= UNROLLED_STEPS * abs(step)
        )

    def _offset(self, row: int) -> Index:
        f, plan = self.f, self.plan
        if plan.row_stride is None:
            return f.let(f"load i64, ptr {f.advance('%offsets', 'i8', row)}")
        return f.product([f.smaller(row, plan.last_row) if row else 0, plan.row_stride])

    def emit(self) -> None:
        f, plan, dtype = self.f, self.plan, self.dtype
        with f.loop(0, plan.panels) as panel:
            b = f.advance("%b", plan.b_dtype, f.product([panel, plan.panel_pitch]))
            for (_, vector), total in self.totals.items():
                f.store(total, constant(0, dtype, self.widths[vector]))
            length, each = plan.levels[0].length, plan.stage_length
            with f.loop(0, plan.rows if each else 1) as stage:
                self._start_stage(panel, stage)
                start = f.product([stage, each or 0])
                end = f.smaller(f.affine([(start, 1)], each), length) if each else length
                with f.loop(start, end) as index:
                    self._steps(0, index, 0, b)
            self._finish(f.advance("%sums", dtype, f.product([panel, plan.columns])))

    def _start_stage(self, panel: Index, stage: Index) -> None:
        f, plan = self.f, self.plan
        if plan.ahead:
            moved = f.affine([(panel, plan.ahead.by_panel), (stage, plan.ahead.by_stage)])
            f.do(f"store ptr {f.advance('%next', 'u1', moved)}, ptr {self.next}")
        for written, (first, end) in enumerate(itertools.pairwise((0, *(plan.streams or ())))):
            with f.loop(first, end) as stream:
                entry = f.advance("%streams", "i8", f.product([stream, STREAM_WORDS]))
                start = f.let(f"load ptr, ptr {entry}")
                moves = (f.let(f"load i64, ptr {f.advance(entry, 'i8', i)}") for i in (1, 2))
                start = f.advance(start, "u1", f.affine(zip((stage, panel), moves, strict=True)))
                for line in range(ceil_div(plan.columns * itemsize(self.dtype), LINE)):
                    prefetch(f, start, line * LINE, bool(written))

    def _finish(self, sums: str) -> None:
        f, plan, dtype = self.f, self.plan, self.dtype
        starts = [f.advance(sums, dtype, f.product([r, plan.sums_pitch])) for r in range(plan.rows)]
        cells = [
            (total, f.advance(starts[row], dtype, vector * plan.lanes), self.widths[vector])
            for (row, vector), total in self.totals.items()
        ]
        if plan.resumed:  # Each slab is summed from zero, since one long run would drift.
            with f.when(f.compare("ne", plan.resumed, 0)):
                for total, home, lanes in cells:
                    ours, earlier = (Lanes(f, f.load(p, dtype, lanes)) for p in (total, home))
                    f.store(total, (earlier + ours).vector)
        for total, home, lanes in cells:
            f.store(home, Lanes(f, f.load(total, dtype, lanes)).as_sum().vector)

    def _steps(self, number: int, index: Index, along_a: Index, b: str) -> None:
        f, level, inner = self.f, self.plan.levels[number], self.plan.levels[number + 1 :]
        along_a = f.affine([(index, level.a_stride)], along_a)
        b = f.advance(b, self.plan.b_dtype, f.product([index, level.b_stride]))
        if not inner:
            self._multiply(along_a, b)
        elif len(inner) == 1 and inner[0].length in range(UNROLLED_STEPS + 1) and self.unrolls:
            for unrolled in range(int(inner[0].length)):
                self._steps(number + 1, unrolled, along_a, b)
        else:
            with f.loop(0, inner[0].length) as index:
                self._steps(number + 1, index, along_a, b)

    def _multiply(self, along_a: Index, b: str) -> None:
        f, plan, dtype = self.f, self.plan, self.dtype
        if plan.ahead:
            prefetch(f, line := f.let(f"load ptr, ptr {self.next}"), 0, level=2)
            f.do(f"store ptr {f.advance(line, 'u1', plan.ahead.by_step)}, ptr {self.next}")
        if plan.runs_ahead:
            prefetch(f, f.advance("%a", dtype, along_a), plan.rows * itemsize(dtype) + LINE - 1)
        columns = [
            f.load(f.advance(b, plan.b_dtype, vector * plan.lanes), plan.b_dtype, width)
            for vector, width in enumerate(self.widths)
        ]
        columns = [cast(Lanes(f, column), dtype).vector for column in columns]
        for row, start in enumerate(self.rows):
            number = f.load(f.advance(start, dtype, along_a), dtype, 1)
            factor = f.splat(number, self.widths[0])
            for vector, column in enumerate(columns):
                if column.lanes < factor.lanes:
                    # Without the fence, LLVM broadcasts again instead of using the lower half.
                    fenced = Lanes(f, factor).intrinsic("arithmetic.fence").vector
                    factor = f.shuffle(fenced, None, range(column.lanes))
                total = self.totals[row, vector]
                f.store(total, self._added(f.load(total, dtype, column.lanes), factor, column))

    def _added(self, total: Vector, factor: Vector, column: Vector) -> Vector:
        f, instruction = self.f, self.plan.pair_instruction
        if not instruction:
            return Lanes(f, factor).fma(Lanes(f, column), Lanes(f, total)).vector
        halves = f"<{2 * total.lanes} x bfloat>"
        pairs = [f"{halves} {f.let(f'bitcast {x} to {halves}')}" for x in (factor, column)]
        return total._replace(text=f.call(total.type, instruction, total, *pairs))
