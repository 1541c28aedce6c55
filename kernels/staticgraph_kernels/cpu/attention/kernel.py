"""Takes a block of queries through all its keys, in a workspace of one thread's own.

The queries lie in the vector lanes, so a softmax needs no sum across lanes, and any number of keys
or features has no edge. A block holds its whole rows of weights. So it computes the very formula
that eager mode does, and the gradient needs nothing saved.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from staticgraph_kernels import elementwise, transcendental
from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.cpu.attention.matrices import Matrices, Matrix, is_wild
from staticgraph_kernels.cpu.frame import PARTS, Frame, KernelText
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.description import Access, Attention, itemsize, open_numbers
from staticgraph_kernels.llvm import (
    Index,
    Vector,
    constant,
    constants,
    memory_dtype,
    module_text,
    vector_type,
)
from staticgraph_kernels.rows import GOLDEN_RATIO

_RUN = 128
"""Sums over keys go in runs of so many, which stay in the cache and do not drift."""

Span = tuple[Index, Index]
"""The first key of a range, and its end."""


def emit_attention(kernel: Attention, cpu: Cpu) -> KernelText:
    frame, grid = Frame(), [*kernel.batch, kernel.pieces]
    matrices = Matrices(frame, kernel.dtype, kernel.panel, cpu)
    parts = PARTS if open_numbers(kernel) else kernel.slots
    with frame.loop(*frame.share(frame.part, parts, frame.product(grid))) as task:
        head = frame.divide(task, kernel.pieces)[0]
        _Task(frame, kernel, matrices, head, frame.unflatten(task, grid)).emit()
    frame.finish()
    return KernelText(
        module_text(frame, *matrices.functions.values()),
        kernel.slots,
        subroutines=matrices.call.texts,
    )


class _Task:
    """One piece of one matrix of the batch."""

    def __init__(
        self, f: Frame, kernel: Attention, matrices: Matrices, head: Index, indices: list[Index]
    ) -> None:
        self.f, self.kernel, self.matrices = f, kernel, matrices
        self.head, self.indices = head, indices
        regions = kernel.regions()
        per_key, fixed = map(sum, zip(*regions.values(), strict=True))
        assert kernel.workspace is not None
        slot = f.product([f.part, f.affine([(kernel.keys, per_key)], fixed)])
        start = f.advance(f.operand(kernel.workspace.operand), kernel.dtype, slot)
        self._starts = {}
        for name, (per_key, fixed) in regions.items():
            self._starts[name] = start
            start = f.advance(start, kernel.dtype, f.affine([(kernel.keys, per_key)], fixed))

    def given(self, name: str) -> Matrix:
        """Return this task's part of an operand."""
        f, access = self.f, getattr(self.kernel, name)
        *outer, pitch, step = access.strides
        place = f.affine(zip(self.indices, outer, strict=False), access.offset)
        return Matrix(f.advance(f.operand(access.operand), access.dtype, place), pitch, step)

    def own(self, name: str, columns: Any = None) -> Matrix:
        """Return a region of the workspace. Without `columns`, a row is a block long."""
        pitch = self.kernel.block if columns is None else self.kernel.padded(columns)
        return Matrix(self._starts[name], pitch)

    def number(self, source: Access | bytes) -> Lanes:
        f, lanes = self.f, self.matrices.lanes
        if isinstance(source, bytes):
            dtype = f"f{len(source)}"
            return Lanes(f, constant(np.frombuffer(source, dtype).item(), dtype, lanes))
        start = f.advance(f.operand(source.operand), source.dtype, source.offset)
        return Lanes(f, f.splat(f.load(start, source.dtype, 1), lanes))

    def emit(self) -> None:
        f, kernel, matrices, keys = self.f, self.kernel, self.matrices, self.kernel.keys
        widths = {"key": kernel.depth, "key_again": kernel.depth, "value": kernel.features}
        wild = [is_wild(self.number(x)).any() for x in (kernel.scale, kernel.gain) if x]
        for name, width in widths.items():
            if getattr(kernel, name):
                wild.append(matrices.pack(self.given(name), keys, width, self.own(name, width)))
        widths = {"key_gradient": kernel.depth, "value_gradient": kernel.features}
        sums = {name: width for name, width in widths.items() if getattr(kernel, name)}
        for name, width in sums.items():
            matrices.zero(self.own(name, width), 0, keys)
        blocks = f.divide_up(kernel.queries, kernel.block)
        with f.loop(*f.share(self.indices[-1], kernel.pieces, blocks)) as turn:
            # From both ends by turns, so that under a causal mask all pieces cost the same.
            half, is_odd = f.divide(turn, 2)
            number = f.choose(
                f.compare("eq", is_odd, 0), half, f.affine([(half, -1), (blocks, 1)], -1)
            )
            _Block(self, f.product([number, kernel.block]), wild).emit()
        for name, width in sums.items():
            matrices.unpack(self.own(name, width), keys, width, self.given(name))


class _Block:
    """Its scores, weights and slopes are matrices with a row for each key."""

    def __init__(self, task: _Task, first: Index, wild: list[str]) -> None:
        self.task, self.first, self.wild = task, first, list(wild)
        self.f, self.kernel, self.matrices = f, kernel, _ = task.f, task.kernel, task.matrices
        self.dtype, self.lanes = kernel.dtype, task.matrices.lanes
        self.count = f.smaller(f.minus(kernel.queries, first), kernel.block)
        self.vectors = range(0, kernel.block, self.lanes)
        self.weights, self.spare = task.own("weights"), task.own("spare")
        self.masks: dict[str, Matrix] = {}

    def emit(self) -> None:
        kernel, task = self.kernel, self.task
        self._turn("query", kernel.depth)
        span, peaks = self._scores()
        span = self._trimmed(span, lambda key, v: self._is_felt(key, v, peaks[v]))
        totals = self._exponentials(span, peaks)
        if kernel.gradient:
            self._turn("gradient", kernel.features)
        if kernel.query_again:
            self._pack("query_again", kernel.depth, "query")
        if kernel.zeroes_empty_rows:
            totals = {v: total.equals(0).choose(1, total) for v, total in totals.items()}
        span = self._widened(span, totals)
        scales = {v: total.like(1) / total for v, total in totals.items()}
        if kernel.query_gradient or kernel.key_gradient:
            dropped = self._slopes(span, scales)
        else:
            dropped = self.weights
            self._normalize(span, scales)
        if kernel.result:
            self._mix(dropped, span, task.own("value", kernel.features), "result", kernel.features)
        if kernel.value_gradient:
            self._spread(dropped, span, "gradient", "value_gradient", kernel.features)
        if kernel.query_gradient:
            keys = task.own("key_again" if kernel.key_again else "key", kernel.depth)
            self._mix(self.spare, span, keys, "query_gradient", kernel.depth)
        if kernel.key_gradient:
            self._spread(self.spare, span, "query", "key_gradient", kernel.depth)

    # Products

    def _pack(self, name: str, width: int, region: str) -> Matrix:
        rows, source = self.task.own(region, width), self.task.given(name)
        source = self.matrices.at(source, self.first)
        self.wild.append(self.matrices.pack(source, self.count, width, rows))
        return rows

    def _turn(self, name: str, width: int) -> None:
        """Bring the block's rows of an operand into the workspace, and into "columns" too."""
        rows, columns = self._pack(name, width, name), self.task.own("columns")
        self.matrices.transpose(rows, self.count, width, columns, self.kernel.block)

    def _compare(self, name: str, width: int, span: Span, target: Matrix) -> None:
        """Multiply the keys' rows of an operand by the columns that were turned last."""
        at, count = self.matrices.at, self.f.minus(span[1], span[0])
        a, b = at(self.task.own(name, width), span[0]), self.task.own("columns")
        self.matrices.multiply(a, b, at(target, span[0]), count, self.kernel.block, width, False)

    def _mix(self, factors: Matrix, span: Span, rows: Matrix, name: str, width: int) -> None:
        """Store, for each query, a sum over the keys' rows."""
        f, matrices, block = self.f, self.matrices, self.kernel.block
        sums, turned = self.task.own("columns"), self.task.own("rows", width)
        matrices.zero(sums, 0, width)
        with f.loop(*span, _RUN) as key:
            a, b = matrices.at(rows, key).transposed, matrices.at(factors, key)
            matrices.multiply(
                a, b, sums, width, block, f.smaller(f.minus(span[1], key), _RUN), True
            )
        matrices.transpose(sums, width, block, turned, width)
        matrices.unpack(turned, self.count, width, matrices.at(self.task.given(name), self.first))

    def _spread(self, factors: Matrix, span: Span, rows: str, name: str, width: int) -> None:
        """Add, for each key, a sum over the queries' rows."""
        at, count = self.matrices.at, self.f.minus(span[1], span[0])
        b, sums = self.task.own(rows, width), at(self.task.own(name, width), span[0])
        self.matrices.multiply(at(factors, span[0]), b, sums, count, sums.pitch, self.count, True)

    # Sweeps over the keys

    def _scores(self) -> tuple[Span, dict[int, Lanes]]:
        """Return the keys outside which all scores are -inf, and each query's highest score."""
        f, kernel = self.f, self.kernel
        end = kernel.keys
        if kernel.is_causal:
            end = f.smaller(end, f.affine([(self.count, 1)], self.first))
        span: Span = (0, end)
        if kernel.allowed:
            self._fetch_mask("allowed", self.task.own("allowed"), end)
            if kernel.hidden == np.array(-np.inf, self.dtype).tobytes():
                span = self._trimmed(span, lambda key, v: self._mask("allowed", key, v).differs(0))
        if kernel.bias:
            self._fetch_mask("bias", self.spare, end)
        self._compare("key", kernel.depth, span, self.weights)
        lowest = float(np.finfo(self.dtype).min) if kernel.zeroes_empty_rows else -math.inf
        peaks = self._variables(lowest)
        scale, hidden = (x and self.task.number(x) for x in (kernel.scale, kernel.hidden))
        with f.loop(*span) as key:
            for v in self.vectors:
                score = self._load(self.weights, key, v)
                score = score * scale if scale else score
                score = score + self._mask("bias", key, v) if kernel.bias else score
                score = self._where_allowed(key, v, score, hidden)
                self._store(self.weights, key, v, score)
                # This passes over NaN, which reaches the whole row through the total.
                f.store(peaks[v], self._read(peaks[v]).at_least(score).vector)
        return span, {v: self._read(peak) for v, peak in peaks.items()}

    def _is_felt(self, key: Index, v: int, peak: Lanes) -> Lanes:
        shifted = self._load(self.weights, key, v) - peak
        return shifted.binary("fcmp uge", transcendental.vanishing_point(self.dtype), "b1")

    def _exponentials(self, span: Span, peaks: dict[int, Lanes]) -> dict[int, Lanes]:
        """Return their totals."""
        totals = self._variables(0)
        with self._summing(span, totals) as (key, add):
            for v in self.vectors:
                value = transcendental.exp_of_negative(self._load(self.weights, key, v) - peaks[v])
                self._store(self.weights, key, v, value)
                add(v, value)
        return {v: self._read(total) for v, total in totals.items()}

    def _widened(self, span: Span, totals: dict[int, Lanes]) -> Span:
        """Take back the skipped keys if a weight of 0 could turn into NaN there, or meet one."""
        f, keys = self.f, self.kernel.keys
        is_needed = self._any(lambda v: totals[v].binary("fcmp ule", 0, "b1"))
        for is_wild_there in self.wild:
            is_needed = f.let(f"or i1 {is_needed}, {is_wild_there}")
        with f.when(is_needed):
            self.matrices.zero(self.weights, 0, span[0])
            self.matrices.zero(self.weights, span[1], keys)
        return f.choose(is_needed, 0, span[0]), f.choose(is_needed, keys, span[1])

    def _normalize(self, span: Span, scales: dict[int, Lanes]) -> None:
        factors = self._dropout()
        with self.f.loop(*span) as key:
            for v in self.vectors:
                weight = self._load(self.weights, key, v) * scales[v]
                weight = weight * factors(key, v) if factors else weight
                self._store(self.weights, key, v, self._rounded(weight))

    def _rounded(self, x: Lanes) -> Lanes:
        if not self.kernel.rounds_to_bfloat16:
            return x
        return Lanes(self.f, elementwise.apply(self.f, "round_to_bfloat16", x.dtype, [x.vector]))

    def _slopes(self, span: Span, scales: dict[int, Lanes]) -> Matrix:
        """Leave the gradient of `query @ key.T` in `spare`. Return the weights after dropout."""
        kernel, factors, means = self.kernel, self._dropout(), self._variables(0)
        dropped = self.task.own("dropped") if factors else self.weights
        self._compare("value", kernel.features, span, self.spare)
        with self._summing(span, means) as (key, add):
            for v in self.vectors:
                weight = self._load(self.weights, key, v) * scales[v]
                slope = self._load(self.spare, key, v)
                self._store(self.weights, key, v, weight)
                if factors:
                    factor = factors(key, v)
                    self._store(dropped, key, v, weight * factor)
                    self._store(self.spare, key, v, slope := slope * factor)
                add(v, weight * slope)
        scale = kernel.scale and self.task.number(kernel.scale)
        with self.f.loop(*span) as key:
            for v in self.vectors:
                slope = self._load(self.spare, key, v) - self._read(means[v])
                slope = self._where_allowed(key, v, self._load(self.weights, key, v) * slope, 0)
                self._store(self.spare, key, v, self._rounded(slope * scale if scale else slope))
                if kernel.rounds_to_bfloat16:
                    self._store(dropped, key, v, self._rounded(self._load(dropped, key, v)))
        return dropped

    def _trimmed(self, span: Span, matters: Callable[[Index, int], Lanes]) -> Span:
        """Return the span without the keys at its two ends that matter to no query."""
        f, ends = self.f, list(span)
        for side, move in (1, -1), (0, 1):
            place = f.variable("i64")
            f.do(f"store i64 {ends[side]}, ptr {place}")
            with f.forever() as found:
                edge = f.let(f"load i64, ptr {place}")
                f.leave_if(f.compare("eq", edge, ends[1 - side]), found)
                key = f.minus(edge, side)
                f.leave_if(self._any(lambda v, key=key: matters(key, v)), found)  # type: ignore[misc]
                f.do(f"store i64 {f.affine([(edge, 1)], move)}, ptr {place}")
            ends[side] = edge
        return ends[0], ends[1]

    @contextlib.contextmanager
    def _summing(
        self, span: Span, totals: dict[int, str]
    ) -> Iterator[tuple[Index, Callable[[int, Lanes], None]]]:
        """Loop over the keys. Yield one, and the function that adds a term to a total."""
        f = self.f
        with f.loop(*span, _RUN) as first:
            sums = self._variables(0)
            with f.loop(first, f.smaller(span[1], f.affine([(first, 1)], _RUN))) as key:
                yield key, lambda v, term: f.store(sums[v], (self._read(sums[v]) + term).vector)
            for v, total in totals.items():
                f.store(total, (self._read(total) + self._read(sums[v])).vector)

    # Masks and dropout

    def _fetch_mask(self, name: str, target: Matrix, end: Index) -> None:
        """Transpose the block's rows of a mask, unless they are all the same."""
        matrices, dtype = self.matrices, getattr(self.kernel, name).dtype
        source = matrices.at(self.task.given(name), self.first, 0, dtype)
        if source.pitch == 0:
            self.masks[name] = source.transposed
            return
        if dtype != self.dtype or source.step != 1:
            rows = Matrix(self.weights.start, end)
            matrices.convert(source, dtype, self.count, end, rows)
            source = rows
        matrices.transpose(source, self.count, end, target, self.kernel.block)
        self.masks[name] = target

    def _mask(self, name: str, key: Index, v: int) -> Lanes:
        f, mask, dtype = self.f, self.masks[name], getattr(self.kernel, name).dtype
        if mask.step != 0:
            return self._load(mask, key, v)
        value = f.load(self.matrices.at(mask, key, 0, dtype).start, memory_dtype(dtype), 1)
        return Lanes(f, f.splat(elementwise.apply(f, "cast", self.dtype, [value]), self.lanes))

    def _where_allowed(self, key: Index, v: int, value: Lanes, otherwise: Any) -> Lanes:
        f, allowed = self.f, None
        if self.kernel.is_causal:
            lead = f.smaller(f.larger(f.minus(key, self.first), 0), self.kernel.block)
            allowed = self._repeated(lead) <= self._positions(v)
        if self.kernel.allowed:
            given = self._mask("allowed", key, v).differs(0)
            allowed = given & allowed if allowed else given
        return allowed.choose(value, otherwise) if allowed else value

    def _dropout(self) -> Callable[[Index, int], Lanes] | None:
        """Return the function that gives the factors. Their numbers are hashes of positions."""
        f, kernel = self.f, self.kernel
        if not (kernel.counter and kernel.ratio and kernel.gain):
            return None
        counter, ratio, gain = map(self.task.number, (kernel.counter, kernel.ratio, kernel.gain))
        first = self._repeated(f.affine([(self.task.head, kernel.queries)], self.first), "u8")
        keys = self._repeated(kernel.keys, "u8")
        starts = {
            v: (first + self._positions(v, "u8")) * keys * GOLDEN_RATIO + counter
            for v in self.vectors
        }

        def factors(key: Index, v: int) -> Lanes:
            state = starts[v] + self._repeated(f.let(f"mul i64 {key}, {GOLDEN_RATIO}"), "u8")
            number = Lanes(f, elementwise.apply(f, "uniform", "f4", [state.vector]))
            return elementwise.cast(ratio <= number, self.dtype) * gain

        return factors

    # Vectors of queries, each named by its first

    def _positions(self, v: int, dtype: str = "") -> Lanes:
        dtype = dtype or f"i{itemsize(self.dtype)}"
        return Lanes(self.f, constants(range(v, v + self.lanes), dtype))

    def _repeated(self, index: Index, dtype: str = "") -> Lanes:
        f, dtype = self.f, dtype or f"i{itemsize(self.dtype)}"
        one: Vector = elementwise.apply(f, "cast", dtype, [f.from_scalar(index, "i8")])
        return Lanes(f, f.splat(one, self.lanes))

    def _any(self, test: Callable[[int], Lanes]) -> str:
        """Return whether a test holds for any query that exists."""
        count = self._repeated(self.count)
        found, *others = [test(v) & (self._positions(v) < count) for v in self.vectors]
        for other in others:
            found |= other
        return found.any()

    def _variables(self, value: float) -> dict[int, str]:
        slots = {v: self.f.variable(vector_type(self.dtype, self.lanes)) for v in self.vectors}
        for slot in slots.values():
            self.f.store(slot, constant(value, self.dtype, self.lanes))
        return slots

    def _read(self, pointer: str) -> Lanes:
        return Lanes(self.f, self.f.load(pointer, self.dtype, self.lanes))

    def _load(self, matrix: Matrix, key: Index, v: int) -> Lanes:
        return self._read(self.matrices.at(matrix, key, v).start)

    def _store(self, matrix: Matrix, key: Index, v: int, value: Lanes) -> None:
        self.f.store(self.matrices.at(matrix, key, v).start, value.vector)
