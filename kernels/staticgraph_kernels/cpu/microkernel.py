"""A contraction's microkernel: `sums (+)= a @ b` for one tile and one slab."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.cpu.frame import ATTRIBUTES, TableReader
from staticgraph_kernels.cpu.tiling import Tiling
from staticgraph_kernels.description import Contract, ceil_div, is_open, itemsize
from staticgraph_kernels.llvm import Function, Index, constant, vector_type

LINE = 64
_UNROLLED_STEPS = 3


class Stream(NamedTuple):
    """Memory that is needed soon: one short run of bytes for each row of the tile."""

    pitch: int
    length: int
    written: bool = False


class Call(NamedTuple):
    """What a microkernel is told besides pointers. It is made for those numbers that are ints."""

    lengths: list[Index]
    """Of the slab."""
    rows: Index
    """How many exist. The rest repeat the last."""
    resumed: str


def prefetch(
    function: Function, pointer: str, offset: Index, to_write: bool = False, level: int = 1
) -> None:
    """Ask for a cache line. Any address will do: a prefetch reads nothing and cannot fault."""
    line = function.advance(pointer, "u1", offset)
    function.call(
        "void", "llvm.prefetch.p0", f"ptr {line}", f"i32 {to_write:d}", f"i32 {4 - level}", "i32 1"
    )


class Microkernel(TableReader):
    """`tile(references, a, b, sums, next, *streams, *lengths, rows, resumed)`.

    The streams are prefetched a row at a time between the steps, so that the epilogue's
    waits for memory are hidden behind the multiplying. So is a share of the next block of `b`.
    """

    def __init__(
        self,
        kernel: Contract,
        tiling: Tiling,
        columns: int,
        pitch: int,
        call: Call,
        streams: list[Stream],
        next_runs: Stream,
    ) -> None:
        self.name = f"tile{columns}"
        pointers = "".join(f", ptr %stream{number}" for number in range(len(streams)))
        lengths = "".join(f", i64 %length{number}" for number in range(len(call.lengths)))
        arguments = "ptr %references, ptr %a, ptr %b, ptr noalias %sums, ptr %next"
        arguments += f"{pointers}{lengths}, i64 %rows, i1 %resumed"
        super().__init__(f"internal void @{self.name}({arguments}) noinline {ATTRIBUTES}")
        self.tiling, self.dtype = tiling, kernel.a.dtype
        self.widths = [min(tiling.lanes, columns - at) for at in range(0, columns, tiling.lanes)]
        self.row_stride = kernel.a.strides[tiling.row_axis]
        self.sizes: list[Any] = [
            f"%length{i}" if is_open(length) or not i else length
            for i, length in enumerate(call.lengths)
        ]
        last = self.minus("%rows", 1) if is_open(call.rows) else tiling.rows
        rows = [self.smaller(row, last) if row else 0 for row in range(tiling.rows)]
        self.row_offsets = [self.product([row, self.row_stride]) for row in rows]
        first = len(kernel.shape) + tiling.depth_axis
        width = tiling.vectors * tiling.lanes
        packed = tuple(self.product([*self.sizes[i + 1 :], width]) for i in range(len(self.sizes)))
        self.strides = (
            kernel.a.strides[first:],
            packed if tiling.packs else kernel.b.strides[first:],
        )
        self.runs_ahead = tiling.prefetches and self.row_stride == 1

        # Overlapping windows would keep their shared numbers in registers, and spill the sums.
        row, step = self.row_stride, kernel.a.strides[-1]
        self.unrolls = not is_open(step) and (
            is_open(row) or abs(row) >= _UNROLLED_STEPS * abs(step)
        )

        dtype, cells = self.dtype, []
        self.totals = {}
        for row, (vector, lanes) in itertools.product(range(tiling.rows), enumerate(self.widths)):
            total = self.totals[row, vector] = self.variable(vector_type(dtype, lanes))
            home = self.advance("%sums", dtype, row * pitch + vector * tiling.lanes)
            self.store(total, constant(0, dtype, lanes))
            cells.append((total, home, lanes))
        stages = tiling.rows if streams or tiling.looks_ahead else 1
        with self.loop(0, stages) as stage:
            for number, stream in enumerate(streams):
                for line in range(ceil_div(stream.length, LINE)):
                    offset = self.affine([(stage, stream.pitch)], line * LINE)
                    prefetch(self, f"%stream{number}", offset, stream.written)
            start, end = self._stage(stage, stages)
            with self.loop(start, end) as index:
                if tiling.looks_ahead:
                    pace = ceil_div(next_runs.length, ceil_div(tiling.slab[0], stages))
                    for line in range(0, min(pace, 2 * LINE * math.prod(tiling.slab[1:])), LINE):
                        moves = [(stage, next_runs.pitch), (index, pace), (start, -pace)]
                        prefetch(self, "%next", self.affine(moves, line), level=2)
                self._steps(0, index, "%a", "%b")
        if tiling.strips:  # Each slab is summed from zero, since one long run would drift.
            with self.when("%resumed"):
                for total, home, lanes in cells:
                    ours, earlier = (Lanes(self, self.load(p, dtype, lanes)) for p in (total, home))
                    self.store(total, (earlier + ours).vector)
        for total, home, lanes in cells:
            self.store(home, Lanes(self, self.load(total, dtype, lanes)).as_sum().vector)
        self.do("ret void")

    def _stage(self, stage: Index, stages: int) -> tuple[Index, Index]:
        if stages == 1:
            return 0, "%length0"
        each = self.divide_up(self.tiling.slab[0], stages)
        return self.affine([(stage, each)]), self.smaller(
            self.affine([(stage, each)], each), "%length0"
        )

    def _steps(self, level: int, index: Index, a: str, b: str) -> None:
        a_move, b_move = (self.affine([(index, strides[level])]) for strides in self.strides)
        a, b = self.advance(a, self.dtype, a_move), self.advance(b, self.dtype, b_move)
        inner = self.sizes[level + 1 :]
        if not inner:
            self._multiply(a, b)
        elif len(inner) == 1 and inner[0] in range(_UNROLLED_STEPS + 1) and self.unrolls:
            for unrolled in range(inner[0]):
                self._steps(level + 1, unrolled, a, b)
        else:
            with self.loop(0, inner[0]) as index:
                self._steps(level + 1, index, a, b)

    def _multiply(self, a: str, b: str) -> None:
        dtype, lanes = self.dtype, self.tiling.lanes
        if self.runs_ahead:  # Each step is on a line of its own, where hardware sees no stream.
            prefetch(self, a, self.tiling.rows * itemsize(dtype) + LINE - 1)
        columns = [
            self.load(self.advance(b, dtype, vector * lanes), dtype, width)
            for vector, width in enumerate(self.widths)
        ]
        for row, offset in enumerate(self.row_offsets):
            number = self.load(self.advance(a, dtype, offset), dtype, 1)
            factor = Lanes(self, self.splat(number, self.widths[0]))
            for vector, column in enumerate(columns):
                if column.lanes < factor.vector.lanes:
                    # Without the fence, LLVM broadcasts again instead of using the lower half.
                    factor = Lanes(
                        self,
                        self.shuffle(
                            factor.intrinsic("arithmetic.fence").vector, None, range(column.lanes)
                        ),
                    )
                total = self.totals[row, vector]
                so_far = Lanes(self, self.load(total, dtype, column.lanes))
                self.store(total, factor.fma(Lanes(self, column), so_far).vector)
