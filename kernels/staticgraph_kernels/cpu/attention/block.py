"""Takes a block of queries through all its keys, in a workspace of one thread's own.

The queries lie in the vector lanes, so a softmax needs no sum across lanes, and any number of keys
or features has no edge. A block holds its whole rows of weights. So it computes the very formula
that eager mode does, and the gradient needs nothing saved.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from staticgraph_kernels import elementwise, transcendental
from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.cpu.attention.matrices import Matrix
from staticgraph_kernels.cpu.attention.task import Task
from staticgraph_kernels.description import itemsize
from staticgraph_kernels.llvm import (
    Index,
    constant,
    constants,
    element_type,
    memory_dtype,
    vector_type,
)
from staticgraph_kernels.rows import GOLDEN_RATIO

_RUN = 120
"""Keys go in runs of so many, which stay in the L1 cache. Sums are by runs too, against drift."""

Span = tuple[Index, Index]
"""The first key of a range, and its end."""
Visit = Callable[[Index, Index], Any]
"""Takes a key, and the first query of a vector."""


class Block:
    """Its scores, weights and slopes are matrices with a row for each key."""

    def __init__(self, task: Task, first: Index, wild: list[str]) -> None:
        self.task, self.first, self.wild = task, first, list(wild)
        self.f, self.kernel, self.matrices = f, kernel, _ = task.f, task.kernel, task.matrices
        self.dtype, self.lanes = kernel.dtype, task.matrices.lanes
        self.count = f.smaller(f.minus(kernel.queries, first), kernel.block)
        self.weights, self.spare, self.columns = map(task.own, ("weights", "spare", "columns"))
        self.masks: dict[str, Matrix] = {}

    def emit(self) -> None:
        kernel = self.kernel
        self._turn("query", kernel.depth)
        lowest = float(np.finfo(self.dtype).min) if kernel.zeroes_empty_rows else -math.inf
        self.peaks, self.totals = self._row(lowest), self._row(0)
        span = self._trimmed(self._scores(), self._is_felt)
        if kernel.result:
            self._forward(span)
        else:
            self._backward(span)

    def _forward(self, span: Span) -> None:
        """Dividing the result, and not the weights, is the same if all numbers are moderate."""
        kernel, values = self.kernel, self.task.own("value", self.kernel.features)
        divides_last = not (kernel.counter or kernel.rounds_to_bfloat16)
        self.matrices.zero(self.columns, 0, kernel.features)
        with self._runs(span) as run:
            self._sweep(run, self._exponential, self.totals)
            if divides_last:
                self._mix(self.weights, run, values, kernel.features)
        is_irregular = self._invert_totals()
        with self.f.when(is_irregular if divides_last else None):
            self.matrices.zero(self.columns, 0, kernel.features)
            with self._runs(self._widened(span, is_irregular)) as run:
                self._sweep(run, self._normalize)
                self._mix(self.weights, run, values, kernel.features)
        if divides_last:
            with self.f.when(self.f.let(f"xor i1 {is_irregular}, true")):
                self._sweep((0, kernel.features), lambda row, v: self._divide(self.columns, row, v))
        self._give("result", kernel.features)

    def _backward(self, span: Span) -> None:
        kernel, own = self.kernel, self.task.own
        has_slopes = kernel.query_gradient or kernel.key_gradient
        with self._runs(span) as run:
            self._sweep(run, self._exponential, self.totals)
        self._turn("gradient", kernel.features)
        if kernel.query_again:
            self._pack("query_again", kernel.depth, "query")
        span = self._widened(span, self._invert_totals())
        self.dropped = own("dropped") if has_slopes and kernel.counter else self.weights
        if has_slopes:
            self.means = self._row(0)
            with self._runs(span) as run:
                self._compare("value", kernel.features, run, self.spare)
                self._sweep(run, self._weighted_slope, self.means)
        self.matrices.zero(self.columns, 0, kernel.depth)
        with self._runs(span) as run:
            if has_slopes:
                self._masked_sweep(run, self._slope)
            else:
                self._sweep(run, self._normalize)
            if kernel.value_gradient:
                self._spread(self.dropped, run, "gradient", "value_gradient", kernel.features)
            if kernel.query_gradient:
                keys = own("key_again" if kernel.key_again else "key", kernel.depth)
                self._mix(self.spare, run, keys, kernel.depth)
            if kernel.key_gradient:
                self._spread(self.spare, run, "query", "key_gradient", kernel.depth)
        if kernel.query_gradient:
            self._give("query_gradient", kernel.depth)

    def _scores(self) -> Span:
        """Find each query's peak too. Return the keys outside which all scores are -inf."""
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
        with self._runs(span) as run:
            self._compare("key", kernel.depth, run, self.weights)
            # The peak passes over NaN, which reaches the whole row through the total.
            self._masked_sweep(run, self._score, self.peaks, Lanes.at_least, -math.inf)
        return span

    def _invert_totals(self) -> str:
        """Return whether a weight of 0 could turn into NaN, or meet a number that makes it so."""
        is_irregular = self._any(self._has_no_total)
        for is_wild_there in self.wild:
            is_irregular = self.f.let(f"or i1 {is_irregular}, {is_wild_there}")
        with self.f.loop(0, self.kernel.block, self.lanes) as v:
            total = self._total(v)
            self._store(self.totals, 0, v, total.like(1) / total)
        return is_irregular

    def _total(self, v: Index) -> Lanes:
        total = self._load(self.totals, 0, v)
        return total.at_least(1) if self.kernel.zeroes_empty_rows else total

    def _has_no_total(self, v: Index) -> Lanes:
        return self._total(v).binary("fcmp ule", 0, "b1")

    def _widened(self, span: Span, is_needed: str) -> Span:
        """Take back the keys that were skipped, if need be."""
        f, keys = self.f, self.kernel.keys
        with f.when(is_needed):
            self.matrices.zero(self.weights, 0, span[0])
            self.matrices.zero(self.weights, span[1], keys)
        return f.choose(is_needed, 0, span[0]), f.choose(is_needed, keys, span[1])

    # Products

    def _pack(self, name: str, width: int, region: str) -> Matrix:
        rows, source = self.task.own(region, width), self.task.given(name)
        source = self.matrices.at(source, self.first)
        self.wild.append(self.matrices.pack(source, self.count, width, rows))
        return rows

    def _turn(self, name: str, width: int) -> None:
        """Bring the block's rows of an operand into the workspace, and into `columns` too."""
        rows = self._pack(name, width, name)
        self.matrices.transpose(rows, self.count, width, self.columns, self.kernel.block)

    def _give(self, name: str, width: int) -> None:
        """Store `columns` as the block's rows of a result."""
        matrices, rows = self.matrices, self.task.own("rows", width)
        matrices.transpose(self.columns, width, self.kernel.block, rows, width)
        matrices.unpack(rows, self.count, width, matrices.at(self.task.given(name), self.first))

    def _compare(self, name: str, width: int, run: Span, target: Matrix) -> None:
        """Multiply the keys' rows of an operand by `columns`."""
        at, count = self.matrices.at, self.f.minus(run[1], run[0])
        a, c = at(self.task.own(name, width), run[0]), at(target, run[0])
        self.matrices.multiply(a, self.columns, c, count, self.kernel.block, width, False)

    def _mix(self, factors: Matrix, run: Span, rows: Matrix, width: int) -> None:
        """Add to `columns`, for each query, a sum over the keys' rows."""
        at, count = self.matrices.at, self.f.minus(run[1], run[0])
        a, b = at(rows, run[0]).transposed, at(factors, run[0])
        self.matrices.multiply(a, b, self.columns, width, self.kernel.block, count, True)

    def _spread(self, factors: Matrix, run: Span, rows: str, name: str, width: int) -> None:
        """Add to a gradient, for each key, a sum over the queries' rows."""
        at, count = self.matrices.at, self.f.minus(run[1], run[0])
        b, sums = self.task.own(rows, width), at(self.task.own(name, width), run[0])
        self.matrices.multiply(at(factors, run[0]), b, sums, count, sums.pitch, self.count, True)

    # The work on one key and one vector of queries

    def _score(self, key: Index, v: Index, is_causal: bool) -> Lanes:
        kernel, score = self.kernel, self._scaled(self._load(self.weights, key, v))
        score = score + self._mask("bias", key, v) if kernel.bias else score
        if kernel.hidden:
            score = self._where_allowed(key, v, is_causal, score, self.task.numbers["hidden"])
        return self._store(self.weights, key, v, score)

    def _shifted(self, key: Index, v: Index) -> Lanes:
        return self._load(self.weights, key, v) - self._load(self.peaks, 0, v)

    def _is_felt(self, key: Index, v: Index) -> Lanes:
        lowest = transcendental.vanishing_point(self.dtype)
        return self._shifted(key, v).binary("fcmp uge", lowest, "b1")

    def _exponential(self, key: Index, v: Index) -> Lanes:
        value = transcendental.exp_of_negative(self._shifted(key, v))
        return self._store(self.weights, key, v, value)

    def _divide(self, matrix: Matrix, row: Index, v: Index) -> Lanes:
        return self._store(
            matrix, row, v, self._load(matrix, row, v) * self._load(self.totals, 0, v)
        )

    def _normalize(self, key: Index, v: Index) -> None:
        weight = self._divide(self.weights, key, v)
        weight = weight * self._dropout(key, v) if self.kernel.counter else weight
        self._store(self.weights, key, v, self._rounded(weight))

    def _weighted_slope(self, key: Index, v: Index) -> Lanes:
        """`spare` holds the gradient of the weights after dropout, and then before it."""
        weight, slope = self._divide(self.weights, key, v), self._load(self.spare, key, v)
        if self.kernel.counter:
            factor = self._dropout(key, v)
            self._store(self.dropped, key, v, weight * factor)
            slope = self._store(self.spare, key, v, slope * factor)
        return weight * slope

    def _slope(self, key: Index, v: Index, is_causal: bool) -> None:
        """Leave the gradient of `query @ key.T` in `spare`."""
        slope = self._load(self.spare, key, v) - self._load(self.means, 0, v)
        slope = self._where_allowed(key, v, is_causal, self._load(self.weights, key, v) * slope, 0)
        self._store(self.spare, key, v, self._rounded(self._scaled(slope)))
        if self.kernel.rounds_to_bfloat16:
            self._store(self.dropped, key, v, self._rounded(self._load(self.dropped, key, v)))

    def _scaled(self, x: Lanes) -> Lanes:
        return x * self.task.numbers["scale"] if self.kernel.scale else x

    def _rounded(self, x: Lanes) -> Lanes:
        if not self.kernel.rounds_to_bfloat16:
            return x
        return Lanes(self.f, elementwise.apply(self.f, "round_to_bfloat16", x.dtype, [x.vector]))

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

    def _mask(self, name: str, key: Index, v: Index) -> Lanes:
        f, mask, dtype = self.f, self.masks[name], getattr(self.kernel, name).dtype
        if mask.step != 0:
            return self._load(mask, key, v)
        value = f.load(self.matrices.at(mask, key, 0, dtype).start, memory_dtype(dtype), 1)
        return Lanes(f, f.splat(elementwise.apply(f, "cast", self.dtype, [value]), self.lanes))

    def _where_allowed(self, key: Index, v: Index, is_causal: bool, x: Lanes, other: Any) -> Lanes:
        f, allowed = self.f, None
        if is_causal:
            lead = f.smaller(f.larger(f.minus(key, self.first), 0), self.kernel.block)
            allowed = self._repeated(lead) <= self._positions(v)
        if self.kernel.allowed:
            given = self._mask("allowed", key, v).differs(0)
            allowed = given & allowed if allowed else given
        return allowed.choose(x, other) if allowed else x

    def _dropout(self, key: Index, v: Index) -> Lanes:
        """Return the factors. The random numbers are hashes of positions, so none is stored."""
        f, kernel = self.f, self.kernel
        counter, ratio, gain = (self.task.numbers[x] for x in ("counter", "ratio", "gain"))
        query = f.affine([(self.task.head, kernel.queries), (v, 1)], self.first)
        first = f.let(f"mul i64 {f.affine([(query, kernel.keys)], key)}, {GOLDEN_RATIO}")
        ramp = self._positions(0, "u8") * self._repeated(kernel.keys, "u8") * GOLDEN_RATIO
        state = ramp + counter + self._repeated(first, "u8")
        number = Lanes(f, elementwise.apply(f, "uniform", "f4", [state.vector]))
        return elementwise.cast(ratio <= number, self.dtype) * gain

    # Loops over keys and vectors

    @contextlib.contextmanager
    def _runs(self, span: Span) -> Iterator[Span]:
        with self.f.loop(*span, _RUN) as first:
            yield first, self.f.smaller(span[1], self.f.affine([(first, 1)], _RUN))

    def _sweep(
        self,
        run: Span,
        visit: Visit,
        into: Matrix | None = None,
        combine: Callable[[Lanes, Lanes], Lanes] = operator.add,
        start: float = 0,
    ) -> None:
        """Visit each vector of each key, and combine what that gives `into` a row, if any."""
        f, panel = self.f, self.kernel.panel
        with f.loop(0, self.kernel.block, panel) as first:
            vectors = [f.affine([(first, 1)], lane) for lane in range(0, panel, self.lanes)]
            slots = [f.variable(vector_type(self.dtype, self.lanes)) for _ in vectors]
            for slot in slots:
                f.store(slot, constant(start, self.dtype, self.lanes))
            with f.loop(*run) as key:
                for v, slot in zip(vectors, slots, strict=True):
                    term = visit(key, v)
                    if into:
                        f.store(slot, combine(self._read(slot), term).vector)
            for v, slot in zip(vectors, slots, strict=True):
                if into:
                    self._store(into, 0, v, combine(self._load(into, 0, v), self._read(slot)))

    def _masked_sweep(
        self, run: Span, visit: Callable[[Index, Index, bool], Any], *how: Any
    ) -> None:
        """Spare the causal test for keys that come before all the block's queries."""
        f, (first, end) = self.f, run
        if self.kernel.is_causal:
            turn = f.larger(first, f.smaller(end, self.first))
            self._sweep((turn, end), lambda key, v: visit(key, v, True), *how)
            end = turn
        self._sweep((first, end), lambda key, v: visit(key, v, False), *how)

    def _trimmed(self, span: Span, matters: Visit) -> Span:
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

    def _any(self, test: Callable[[Index], Lanes]) -> str:
        """Return whether a test holds for any query that exists."""
        count, vectors = self._repeated(self.count), range(0, self.kernel.block, self.lanes)
        return functools.reduce(
            operator.or_, [test(v) & (self._positions(v) < count) for v in vectors]
        ).any()

    def _positions(self, v: Index, dtype: str = "") -> Lanes:
        dtype = dtype or f"i{itemsize(self.dtype)}"
        return Lanes(self.f, constants(range(self.lanes), dtype)) + self._repeated(v, dtype)

    def _repeated(self, index: Index, dtype: str = "") -> Lanes:
        f, dtype = self.f, dtype or f"i{itemsize(self.dtype)}"
        one = elementwise.apply(f, "cast", dtype, [f.from_scalar(index, "i8")])
        return Lanes(f, f.splat(one, self.lanes))

    def _row(self, value: float) -> Matrix:
        """Return a number for each query, on the stack."""
        row = Matrix(self.f.variable(f"[{self.kernel.block} x {element_type(self.dtype)}]"), 0)
        self.f.store(row.start, constant(value, self.dtype, self.kernel.block))
        return row

    def _read(self, pointer: str) -> Lanes:
        return Lanes(self.f, self.f.load(pointer, self.dtype, self.lanes))

    def _load(self, matrix: Matrix, key: Index, v: Index) -> Lanes:
        return self._read(self.matrices.at(matrix, key, v).start)

    def _store(self, matrix: Matrix, key: Index, v: Index, value: Lanes) -> Lanes:
        self.f.store(self.matrices.at(matrix, key, v).start, value.vector)
        return value
