"""A scatter-add that computes its updates, so that they never reach memory."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from staticgraph_kernels import elementwise
from staticgraph_kernels.body import BodyEmitter, Point, clamped_row, cycles_per_vector
from staticgraph_kernels.cpu.frame import PARTS, Frame, KernelText, parts_for
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.description import (
    ScatterMap,
    is_open,
    itemsize,
    open_numbers,
    operand_count,
)
from staticgraph_kernels.llvm import Index, module_text

_BLOCK = 1024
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

    It lists its own updates a block at a time, which takes no branch that could be mispredicted,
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
        updates = frame.product(kernel.shape[: kernel.leading])
        with frame.loop(0, updates, _BLOCK) as start:
            stop = frame.smaller(frame.affine([(start, 1)], _BLOCK), updates)
            count = self._list_own(start, stop, first, end)
            with frame.loop(0, count) as place:
                ahead = frame.smaller(frame.affine([(place, 1)], _AHEAD), frame.minus(count, 1))
                self._prefetch(self._listed_point(ahead))
                self._add(self._listed_point(place))
        frame.finish()
        return KernelText(module_text(frame), most)

    def _point(self, number: Index) -> Point:
        sizes = self.kernel.shape[: self.kernel.leading]
        return Point(dict(enumerate(self.frame.unflatten(number, sizes))))

    def _listed_point(self, place: Index) -> Point:
        at = self.frame.advance(self.listed, "i8", place)
        return self._point(self.frame.let(f"load i64, ptr {at}"))

    def _row(self, point: Point, term: int, rows: Index) -> str:
        return self.frame.lane(
            clamped_row(self.frame, self.emitter.value(point, term), rows).vector
        )

    def _list_own(self, start: Index, stop: Index, first: Index, end: Index) -> Index:
        frame, tally = self.frame, self.frame.variable("i64")
        frame.do(f"store i64 0, ptr {tally}")
        with frame.loop(start, stop) as number:
            row = self._row(self._point(number), self.kernel.row, self.kernel.rows)
            count = frame.let(f"load i64, ptr {tally}")
            frame.do(f"store i64 {number}, ptr {frame.advance(self.listed, 'i8', count)}")
            is_own = frame.compare("ult", frame.minus(row, first), frame.minus(end, first))
            after = frame.affine([(count, 1), (frame.let(f"zext i1 {is_own} to i64"), 1)])
            frame.do(f"store i64 {after}, ptr {tally}")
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
