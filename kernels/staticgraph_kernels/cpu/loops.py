"""Map and reduce kernels. A map is a reduce with nothing to reduce."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from staticgraph_kernels import elementwise
from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.body import (
    BodyEmitter,
    Point,
    cycles_per_vector,
    narrowed,
    padded,
    padded_lanes,
)
from staticgraph_kernels.cpu.frame import PARTS, Frame, KernelText, parts_for
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.cpu.streams import in_streams, with_taps_jammed
from staticgraph_kernels.description import Map, Reduce, Store, is_open, itemsize, operand_count
from staticgraph_kernels.llvm import Index, Vector, constant, module_text, vector_type
from staticgraph_kernels.tabulating import open_numbers

_LONGEST_KEPT_ROW = 8192
_ASSUMED_EXTENT = 17  # Of an open axis: neither long, nor divisible among threads.


def emit_loops(kernel: Map | Reduce, cpu: Cpu) -> KernelText:
    if isinstance(kernel, Reduce):
        kernel = with_taps_jammed(in_streams(kernel))
    return _LoopNest(kernel, cpu).emit()


class _LoopNest:
    """Threads share out the kept axes. At each kept point, sweeps run over the reduced ones."""

    def __init__(self, kernel: Map | Reduce, cpu: Cpu) -> None:
        self.shape, self.body = kernel.shape, kernel.body
        self.reduced = list(kernel.reduced) if isinstance(kernel, Reduce) else []
        self.kept = [axis for axis in range(len(self.shape)) if axis not in self.reduced]
        self.last = len(self.shape) - 1
        self.frame = frame = Frame()
        pointers = [frame.operand(number) for number in range(operand_count(kernel))]
        self.emitter = BodyEmitter(frame, self.body, pointers, self.kept, len(self.shape))
        self.emitter.masks_are_free = cpu.has_free_masks
        self.roots = [store.term for store in self.body.stores]
        self.sweep_of = self.body.sweeps()

        wide = any(term.dtype == "f8" for term in self.body.terms if term.op == "load")
        native = self.native = cpu.lanes(8 if wide else 4)
        width = self.shape[-1] if self.shape else 1
        cycles = cycles_per_vector(self.body)
        self.lanes = self._choose_lanes(width, cycles, cpu.registers)
        self.is_open = bool(open_numbers(kernel))
        if self.is_open:
            self.parts = cpu.threads
            return
        vectors = math.prod(self.shape[:-1]) * -(-width // native)
        # A sparse kernel, such as a border's fill, should write where each thread will go on.
        spread = max(at.spread(self.shape) for at, _ in self.body.stores) / native
        self.parts = parts_for(max(vectors * cycles, spread), cpu)

    def _choose_lanes(self, width: Any, cycles: float, registers: int) -> int:
        """Vectors wider than the hardware's are how loops are unrolled: LLVM splits them."""
        native = self.native
        if is_open(width):
            return native * (2 if self.reduced and cycles < 12 else 1)
        if not self.reduced:
            return width if width <= 2 * native and cycles < 40 else native
        if self.last in self.reduced and width <= native * (
            4 if cycles > 10 else registers * 5 // 8
        ):
            return width  # The row, or what every row shares, stays in registers.
        # A short sweep waits for its own additions, however much work follows it.
        swept = sum(not axes.isdisjoint(self.reduced) for axes in self.emitter.varies)
        return min(width, native * (4 if cycles < 24 or swept <= 4 else 2 if cycles < 48 else 1))

    def emit(self) -> KernelText:
        frame, shape = self.frame, self.shape
        point = Point()
        loops = list(self.kept)
        if shape and not is_open(shape[-1]) and shape[-1] <= self.lanes:
            point = point.at({self.last: 0}, shape[-1])
            loops = [axis for axis in loops if axis != self.last]
        self.emitter.hoist(point, self.roots)
        self.emitter.carry(point)

        shared: list[int] = []
        count = 1
        while loops and loops[0] != self.last and count % self.parts and count < 16 * self.parts:
            if is_open(shape[loops[0]]) and len(loops) == 1 and count >= self.parts:
                break  # A task would be one vector, and cost a division.
            shared.append(loops.pop(0))
            count *= _ASSUMED_EXTENT if is_open(shape[shared[-1]]) else shape[shared[-1]]
        blocks = 0
        if self.last in loops:
            blocks = _ASSUMED_EXTENT if is_open(shape[-1]) else shape[-1] // self.lanes
        by_vectors = count % self.parts and count < 16 * self.parts and blocks > count
        sizes = [shape[axis] for axis in shared]
        if not any(map(is_open, shape[-1:] if by_vectors else sizes)):
            self.parts = min(self.parts, blocks if by_vectors else count)
        parts = PARTS if self.is_open and self.parts > 1 else self.parts
        if by_vectors:
            self._nest(point, shared + loops, self.roots, self._row, parts)
        else:
            with frame.loop(*frame.share(frame.part, parts, frame.product(sizes))) as task:
                indices = frame.unflatten(task, sizes)
                inner = point.at(dict(zip(shared, indices, strict=True)))
                self._nest(inner, loops, self.roots, self._row)
        frame.finish()
        return KernelText(module_text(frame), self.parts)

    def _nest(
        self,
        point: Point,
        axes: list[int],
        roots: list[int],
        emit: Callable[[Point], None],
        vector_parts: Index = 1,
    ) -> None:
        if not axes:
            emit(point)
            return
        frame, axis = self.frame, axes[0]
        self.emitter.hoist(point, roots)
        self.emitter.carry(point)
        if axis != self.last:
            with frame.loop(0, self.shape[axis]) as index:
                self._nest(point.at({axis: index}), axes[1:], roots, emit, vector_parts)
        elif vector_parts != 1:
            whole = frame.divide(self.shape[axis], self.lanes)[0]
            blocks = frame.share(frame.part, vector_parts, whole)
            is_last = frame.compare("eq", frame.part, frame.minus(vector_parts, 1))
            self.emitter.along_vectors(point, self.shape[axis], self.lanes, emit, blocks, is_last)
        else:
            self.emitter.along_vectors(point, self.shape[axis], self.lanes, emit)

    def _row(self, point: Point) -> None:
        stores = self.body.stores
        inner = [s for s in stores if any(s.access.strides[axis] for axis in self.reduced)]
        sweeps = max(self.sweep_of)
        # Stores wait for the last sweep, which may be the last to read what they overwrite.
        storing = max([sweeps - 1, *(self.sweep_of[store.term] for store in inner)])
        kept_rows: dict[int, str] = {}
        for sweep in range(storing + 1):
            self._sweep(point, sweep, inner if sweep == storing else [], kept_rows)
        self.emitter.store(point, [store for store in stores if store not in inner])

    def _sweep(
        self, row: Point, sweep: int, stores: list[Store], kept_rows: dict[int, str]
    ) -> None:
        frame, terms = self.frame, self.body.terms
        across = self.last in self.reduced
        lanes = self.lanes if across else row.lanes
        due = [
            n
            for n, term in enumerate(terms)
            if term.op == "reduce" and self.sweep_of[n] == sweep + 1
        ]
        loops = [axis for axis in self.reduced if axis not in row.indices]
        if not loops:
            for number in due:
                value = frame.splat(self.emitter.value(row, terms[number].args[0]), lanes)
                row.values[number] = self._finish(value, terms[number].detail, True)
            self.emitter.store(row, stores)
            return
        whole = padded_lanes(lanes)
        totals = {number: frame.variable(vector_type(terms[number].dtype, whole)) for number in due}
        for number, total in totals.items():
            start = elementwise.identity(terms[number].detail, terms[number].dtype)
            frame.do(f"store {constant(start, terms[number].dtype, whole)}, ptr {total}")
        earlier, width = dict(kept_rows), self.shape[-1]

        def visit(point: Point) -> None:
            for number, slot in earlier.items():
                at = frame.advance(slot, terms[number].dtype, point.indices[self.last])
                point.values[number] = frame.load(at, terms[number].dtype, point.lanes)
            for number, total in totals.items():
                value = self._add(point, number, total, lanes)
                if across and point.mask:
                    old = Lanes(frame, self._read(total, value.dtype, lanes))
                    value = Lanes(frame, point.mask).choose(Lanes(frame, value), old).vector
                frame.do(f"store {padded(frame, value)}, ptr {total}")
            if stores:
                self.emitter.store(point, stores)
            elif loops == [self.last] and not is_open(width) and width <= _LONGEST_KEPT_ROW:
                self._keep_long_terms(point, kept_rows, earlier)

        roots = [*(terms[number].args[0] for number in totals), *(s.term for s in stores)]
        self._nest(row, loops, roots, visit)
        for number, total in totals.items():
            value = self._read(total, terms[number].dtype, lanes)
            row.values[number] = self._finish(value, terms[number].detail, across)

    def _finish(self, value: Vector, op: str, across: bool) -> Vector:
        value = self._fold(value, op) if across else value
        return Lanes(self.frame, value).as_sum().vector if op == "add" else value

    def _keep_long_terms(self, point: Point, rows: dict[int, str], earlier: dict[int, str]) -> None:
        """Leave costly values on the stack for later sweeps."""
        for number, term in enumerate(self.body.terms):
            is_long = term.op in elementwise.LONG_OPERATIONS and number not in earlier
            if is_long and number in point.values and self.last in self.emitter.varies[number]:
                if number not in rows:
                    size = self.shape[-1] * itemsize(term.dtype)
                    rows[number] = self.frame.variable(f"[{size} x i8]")
                at = self.frame.advance(rows[number], term.dtype, point.indices[self.last])
                self.frame.store(at, point.values[number])

    def _read(self, slot: str, dtype: str, lanes: int) -> Vector:
        whole = padded_lanes(lanes)
        total = self.frame.let(f"load {vector_type(dtype, whole)}, ptr {slot}")
        return narrowed(self.frame, Vector(total, dtype, whole), lanes)

    def _add(self, point: Point, number: int, slot: str, lanes: int) -> Vector:
        frame, term = self.frame, self.body.terms[number]
        total, source = self._read(slot, term.dtype, lanes), self.body.terms[term.args[0]]
        is_dot = term.detail == "add" and source.op == "multiply" and term.dtype[0] == "f"
        if is_dot and point.lanes == lanes:
            a, b = (frame.splat(self.emitter.value(point, arg), lanes) for arg in source.args)
            return Lanes(frame, a).intrinsic("fmuladd", Lanes(frame, b), Lanes(frame, total)).vector
        value = frame.splat(self.emitter.value(point, term.args[0]), point.lanes)
        value = frame.widen(value, lanes, elementwise.identity(term.detail, term.dtype))
        return elementwise.apply(frame, term.detail, term.dtype, [total, value])

    def _fold(self, value: Vector, op: str) -> Vector:
        """Combine a vector's lanes: register by register, and then by halves."""
        frame, lanes = self.frame, min(self.native, 1 << (value.lanes - 1).bit_length())
        value = frame.widen(
            value, -(-value.lanes // lanes) * lanes, elementwise.identity(op, value.dtype)
        )
        pieces = [
            frame.shuffle(value, None, range(i, i + lanes)) for i in range(0, value.lanes, lanes)
        ]
        while len(pieces) > 1 or lanes > 1:
            if len(pieces) == 1:
                lanes //= 2
                pieces = [frame.shuffle(pieces[0], None, range(i, i + lanes)) for i in (0, lanes)]
            pieces = [*pieces[2:], elementwise.apply(frame, op, value.dtype, pieces[:2])]
        return pieces[0]
