"""A scatter-add that computes its updates, so that they never reach memory."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from staticgraph_kernels import elementwise
from staticgraph_kernels.body import BodyEmitter, Point, clamped_row, cycles_per_vector
from staticgraph_kernels.cpu.frame import PARTS, Frame, KernelText, parts_for
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.description import ScatterMap, is_open, itemsize, operand_count
from staticgraph_kernels.llvm import Index, module_text
from staticgraph_kernels.tabulating import open_numbers

_BLOCK, _SCANNED = 1024, 32
_AHEAD = 4
_LINE_BYTES = 64
_MOST_LINES = 8  # Along a longer row the processor's own prefetcher takes over.


def scatter_cycles(kernel: ScatterMap, cpu: Cpu) -> Any:
    each = math.ceil(cycles_per_vector(kernel.body))
    return (kernel.rows + each * kernel.updates) * kernel.width // cpu.lanes(4)


def emit_scatter_map(kernel: ScatterMap, cpu: Cpu) -> KernelText:
    return _Scatter(kernel, cpu).emit()


class _Scatter:
    """Each thread owns a band of rows, so that the order of additions is fixed.

    It lists its own updates a block at a time, which spares a mispredicted branch for each update,
    and tells it which rows to prefetch.
    """

    def __init__(self, kernel: ScatterMap, cpu: Cpu) -> None:
        self.kernel, self.cpu, self.frame = kernel, cpu, Frame()
        pointers = [self.frame.operand(number) for number in range(operand_count(kernel))]
        rank = len(kernel.shape)
        self.emitter = BodyEmitter(self.frame, kernel.body, pointers, range(rank), rank)
        self.emitter.masks_are_free = cpu.has_free_masks
        ((self.table, self.update),) = kernel.body.stores
        self.width = self.frame.product(kernel.shape[kernel.leading :])
        self.listed = self.frame.variable(f"[{_BLOCK} x i64]")

    def emit(self) -> KernelText:
        kernel, frame, dtype = self.kernel, self.frame, self.table.dtype
        parts: Index
        if open_numbers(kernel):
            most, parts = self.cpu.threads, PARTS
        else:
            most = parts = min(kernel.rows, parts_for(scatter_cycles(kernel, self.cpu), self.cpu))
        first, end = frame.share(frame.part, parts, kernel.rows)
        table = self.emitter.pointers[self.table.operand]
        band = frame.advance(table, dtype, frame.product([first, self.width]))
        size = frame.product([frame.minus(end, first), self.width, itemsize(dtype)])
        frame.call("void", "llvm.memset.p0.i64", f"ptr {band}", "i8 0", f"i64 {size}", "i1 0")
        *outer, length = kernel.shape[: kernel.leading]
        with contextlib.ExitStack() as nest:
            point = Point(dict(enumerate([nest.enter_context(frame.loop(0, n)) for n in outer])))
            start = nest.enter_context(frame.loop(0, length, _BLOCK))
            size = frame.smaller(frame.minus(length, start), _BLOCK)
            count = self._list_own(point, start, size, first, end)
            with frame.loop(0, count) as place:
                ahead = frame.smaller(frame.affine([(place, 1)], _AHEAD), frame.minus(count, 1))
                self._prefetch(self._listed(point, ahead))
                self._add(self._listed(point, place))
        frame.finish()
        return KernelText(module_text(frame), most)

    def _listed(self, point: Point, place: Index) -> Point:
        at = self.frame.advance(self.listed, "i8", place)
        return point.at({self.kernel.leading - 1: self.frame.let(f"load i64, ptr {at}")})

    def _row(self, point: Point, term: int, rows: Index) -> str:
        row = clamped_row(self.frame, self.emitter.value(point, term), rows)
        return self.frame.lane(row.vector)

    def _list_own(self, point: Point, start: Index, size: Index, first: Index, end: Index) -> Index:
        """Every thread reads every row's number, so that goes a vector at a time."""
        kernel, frame, axis = self.kernel, self.frame, self.kernel.leading - 1
        body = kernel.body.with_accesses(lambda at: at._replace(strides=at.strides[: axis + 1]))
        scanner = BodyEmitter(frame, body, self.emitter.pointers, range(axis + 1), axis + 1)
        scanner.masks_are_free = self.cpu.has_free_masks
        tally, left = frame.variable("i64"), frame.variable("i64")
        frame.do(f"store i64 0, ptr {tally}")
        low, high = (frame.splat(frame.from_scalar(n, "i8"), _SCANNED) for n in (first, end))

        def scan(at: Point) -> None:
            number = frame.affine([(start, 1), (at.indices[axis], 1)])
            rows = frame.splat(scanner.value(at.at({axis: number}), kernel.row), _SCANNED)
            rows, bits = clamped_row(frame, rows, kernel.rows).vector, f"<{_SCANNED} x i1>"
            tests = [f"icmp sge {rows}, {low.text}", f"icmp slt {rows}, {high.text}"]
            own = frame.let(f"and {bits} {', '.join(map(frame.let, tests))}")
            own = frame.let(f"and {bits} {own}, {at.mask.text}") if at.mask else own
            own = frame.let(f"bitcast {bits} {own} to i{_SCANNED}")
            frame.do(f"store i64 {frame.let(f'zext i{_SCANNED} {own} to i64')}, ptr {left}")
            with frame.forever() as done:
                own, count = (frame.let(f"load i64, ptr {slot}") for slot in (left, tally))
                frame.leave_if(frame.compare("eq", own, 0), done)
                lane = frame.call("i64", "llvm.cttz.i64", f"i64 {own}", "i1 1")
                place = frame.advance(self.listed, "i8", count)
                frame.do(f"store i64 {frame.affine([(number, 1), (lane, 1)])}, ptr {place}")
                frame.do(f"store i64 {frame.affine([(count, 1)], 1)}, ptr {tally}")
                rest = frame.let(f"and i64 {own}, {frame.minus(own, 1)}")
                frame.do(f"store i64 {rest}, ptr {left}")

        as_open = frame.let(
            f"add i64 {size}, 0"
        )  # So that the last vector is masked, not narrower.
        scanner.along_vectors(point, as_open, _SCANNED, scan)
        return frame.let(f"load i64, ptr {tally}")

    def _prefetch(self, point: Point) -> None:
        kernel, frame = self.kernel, self.frame
        along = range(kernel.leading, len(kernel.shape))
        point, length = point.at(dict.fromkeys(along, 0)), kernel.shape[-1]
        sources = [(self.table, kernel.row, (kernel.rows, self.width))]
        for op, _, args, access, detail in kernel.body.terms:
            is_row = op == "lookup" and self.emitter.varies[args[0]].isdisjoint(along)
            if is_row and access is not None and access.strides[-1] == 1:
                sources.append((access, args[0], detail))
        for access, term, (rows, pitch) in sources:
            move = frame.product([self._row(point, term, rows), pitch])
            start = frame.advance(self.emitter.address(point, access), access.dtype, move)
            size = 1 if is_open(length) else length * itemsize(access.dtype)
            for offset in range(0, size, _LINE_BYTES)[:_MOST_LINES]:
                line = f"ptr {frame.advance(start, 'u1', offset)}"
                frame.call("void", "llvm.prefetch.p0", line, "i32 0", "i32 3", "i32 1")

    def _add(self, point: Point) -> None:
        kernel, frame, emitter, dtype = self.kernel, self.frame, self.emitter, self.table.dtype
        move = frame.product([self._row(point, kernel.row, kernel.rows), self.width])

        def add(at: Point) -> None:
            into = frame.advance(emitter.address(at, self.table), dtype, move)
            update = frame.splat(emitter.value(at, self.update), at.lanes)
            old = frame.load_where(at.mask, into, dtype, at.lanes)
            frame.store_where(at.mask, into, elementwise.apply(frame, "add", dtype, [old, update]))

        lanes, length = self.cpu.lanes(max(itemsize(dtype), 4)), kernel.shape[-1]
        if not is_open(length) and cycles_per_vector(kernel.body) < 40:
            lanes *= 4
        with contextlib.ExitStack() as nest:
            for axis in range(kernel.leading, len(kernel.shape) - 1):
                emitter.hoist(point, [self.update])
                point = point.at({axis: nest.enter_context(frame.loop(0, kernel.shape[axis]))})
            emitter.hoist(point, [self.update])
            emitter.along_vectors(point, length, lanes, add)
