"""A block owns a tile's length of queries, or of keys, and visits all of the others.

A first visit finds each query's peak and total. So the second has eager mode's own weights, and no
product is left out that could carry a NaN.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from staticgraph_kernels import elementwise
from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.cuda.attention.tiles import Matrix, Span, Tiles, tile_side
from staticgraph_kernels.cuda.thread import Register, Thread
from staticgraph_kernels.description import Attention, ceil_div
from staticgraph_kernels.llvm import Index, constant
from staticgraph_kernels.rows import GOLDEN_RATIO
from staticgraph_kernels.transcendental import exp_of_negative

WIDEST = 128
"""A block's rows of its results stay in registers."""


def _owns_keys(kernel: Attention) -> bool:
    return bool(kernel.key_gradient or kernel.value_gradient)


def _owned(kernel: Attention) -> Any:
    return kernel.keys if _owns_keys(kernel) else kernel.queries


def block_count(kernel: Attention) -> int:
    return math.prod(kernel.batch) * ceil_div(_owned(kernel), tile_side(kernel.dtype))


def emit_attention(thread: Thread, kernel: Attention, pointers: list[str]) -> None:
    each = thread.divide_up(_owned(kernel), tile_side(kernel.dtype))
    with thread.blocks(thread.product([*kernel.batch, each])):
        head, number = thread.divide(thread.block, each)
        _Block(thread, kernel, pointers, head, number).emit()


class _Statistics(NamedTuple):
    peak: Lanes
    inverse: Lanes
    mean: Lanes


class _Block:
    """A tile's rows are those that the block owns."""

    def __init__(
        self, thread: Thread, kernel: Attention, pointers: list[str], head: Index, number: Index
    ) -> None:
        self.thread, self.kernel, self.pointers, self.head = thread, kernel, pointers, head
        self.indices = thread.unflatten(head, kernel.batch) if kernel.batch else []
        self.tiles = Tiles(thread, kernel.dtype)
        self.rows = Span(thread.product([number, self.tiles.side]), _owned(kernel))
        self.order = -1 if _owns_keys(kernel) else 1
        """Turns a pair for (queries, keys) into one for (rows, columns), and back."""
        self.has_slopes = bool(kernel.gradient and kernel.value)

    def emit(self) -> None:
        kernel, tiles = self.kernel, self.tiles
        wanted = {
            "result": ("value", kernel.features),
            "query_gradient": ("key_again" if kernel.key_again else "key", kernel.depth),
            "key_gradient": ("query_again" if kernel.query_again else "query", kernel.depth),
            "value_gradient": ("gradient", kernel.features),
        }
        wanted = {name: x for name, x in wanted.items() if getattr(kernel, name)}
        own = None if _owns_keys(kernel) else self._find_statistics()
        if not wanted:
            return
        sums = {name: tiles.sums_for(width) for name, (_, width) in wanted.items()}
        with self._visits() as tile:
            statistics = own or tile.read_statistics()
            weights = exp_of_negative(tile.scores() - statistics.peak) * statistics.inverse
            for name, (other, width) in wanted.items():
                if name in ("result", "value_gradient"):
                    factors = tile.dropped(weights)
                else:
                    factors = tile.slopes(weights, statistics.mean)
                factors = tile.exists.choose(self._rounded(factors), 0)
                tiles.mix(sums[name], factors, self.matrix(other), tile.columns, width)
        for name, (_, width) in wanted.items():
            strips = [self.get(strip).as_sum() for strip in sums[name]]
            tiles.store(self.matrix(name), self.rows, width, strips)

    @contextlib.contextmanager
    def _visits(self) -> Iterator[_Tile]:
        extent = (self.kernel.queries, self.kernel.keys)[:: self.order][1]
        with self.thread.loop(0, extent, self.tiles.side) as first:
            yield _Tile(self, Span(first, extent))

    def _find_statistics(self) -> _Statistics:
        """Each thread keeps running numbers for its own keys, and they are merged at the end."""
        thread, kernel, tiles = self.thread, self.kernel, self.tiles
        lowest = float(np.finfo(kernel.dtype).min)
        peaks, totals, means = (
            thread.register(constant(x, kernel.dtype, tiles.share)) for x in (lowest, 0, 0)
        )

        def row_sums(x: Lanes) -> Lanes:
            return functools.reduce(operator.add, tiles.columns(x))

        with self._visits() as tile:
            scores, before = tile.exists.choose(tile.scores(), -math.inf), self.get(peaks)
            # The peak passes over NaN, which reaches the whole row through the total.
            peak = functools.reduce(Lanes.at_least, tiles.columns(scores), before)
            powers = exp_of_negative(scores - tiles.spread(peak))
            earlier = self.get(totals) * exp_of_negative(before - peak)
            total = earlier + row_sums(powers)
            if self.has_slopes:  # A mean at every step overflows only where eager mode's does.
                inverse = total.like(1) / total.at_least(1)
                terms = powers * tiles.spread(inverse) * tile.weight_slopes(needs_hidden=True)
                added = row_sums(tile.exists.choose(terms, 0))
                means.set((self.get(means) * (earlier * inverse) + added).vector)
            peaks.set(peak.vector)
            totals.set(total.vector)
        peak = tiles.along_rows("maximum", self.get(peaks))
        part = self.get(totals) * exp_of_negative(self.get(peaks) - peak)
        total = tiles.along_rows("add", part)
        inverse = total.like(1) / (total.at_least(1) if kernel.zeroes_empty_rows else total)
        mean = self.get(means)
        mean = tiles.along_rows("add", mean * (part * inverse)) if self.has_slopes else mean
        for number, row in enumerate((peak, inverse, mean) if kernel.statistics else ()):
            tiles.store(self.statistic(number), self.rows, 1, [row])
        return _Statistics(*map(tiles.spread, (peak, inverse, mean)))

    def get(self, register: Register) -> Lanes:
        return Lanes(self.thread, register.get())

    def matrix(self, name: str) -> Matrix:
        thread, access = self.thread, getattr(self.kernel, name)
        *outer, pitch, step = access.strides
        place = thread.affine(zip(self.indices, outer, strict=False), access.offset)
        start = thread.advance(self.pointers[access.operand], access.dtype, place)
        return Matrix(start, access.dtype, pitch, step)

    def statistic(self, number: int) -> Matrix:
        """Return one of the three, as a matrix with a row for each query."""
        start, dtype, pitch, step = self.matrix("statistics")
        start = self.thread.advance(start, dtype, self.thread.product([number, pitch]))
        return Matrix(start, dtype, step, 0)

    def number(self, name: str) -> Lanes:
        thread, source, lanes = self.thread, getattr(self.kernel, name), len(self.tiles.cells)
        if isinstance(source, bytes):
            dtype = f"f{len(source)}"
            return Lanes(thread, constant(np.frombuffer(source, dtype).item(), dtype, lanes))
        start = thread.advance(self.pointers[source.operand], source.dtype, source.offset)
        return Lanes(thread, thread.splat(thread.load(start, source.dtype, 1), lanes))

    def _rounded(self, x: Lanes) -> Lanes:
        if not self.kernel.rounds_to_bfloat16:
            return x
        rounded = elementwise.apply(self.thread, "round_to_bfloat16", x.dtype, [x.vector])
        return Lanes(self.thread, rounded)


class _Tile:
    """A block's rows against one tile's length of the others."""

    def __init__(self, block: _Block, columns: Span) -> None:
        self.block, self.columns = block, columns
        self.kernel, self.tiles = kernel, tiles = block.kernel, block.tiles
        places = tiles.positions(block.rows, 0), tiles.positions(columns, 1)
        self.exists = places[1] < tiles.repeated(columns.extent)
        self.queries, self.keys = places[:: block.order]
        self.allowed = self.is_seen = None
        if kernel.is_causal:
            queries, keys = (block.rows, columns)[:: block.order]
            self.allowed = self.keys <= self.queries
            self.is_seen = block.thread.compare("sle", keys.first, queries.first)
        if kernel.allowed:
            given = self._load(block.matrix("allowed")).differs(0)
            self.allowed = given & self.allowed if self.allowed else given

    def _load(self, matrix: Matrix) -> Lanes:
        """Take a matrix that has a row for each query."""
        matrix = matrix if self.block.order == 1 else matrix.transposed
        return self.tiles.load(matrix, self.block.rows, self.columns)

    def _product(self, names: tuple[str, str], width: int, needs_hidden: bool = False) -> Lanes:
        block, sums = self.block, self.tiles.zeros()
        a, b = map(block.matrix, names[:: block.order])
        with block.thread.when(None if needs_hidden else self.is_seen):
            self.tiles.compare(sums, a, block.rows, b, self.columns, width)
        return block.get(sums)

    def _scaled(self, x: Lanes) -> Lanes:
        return x * self.block.number("scale") if self.kernel.scale else x

    def read_statistics(self) -> _Statistics:
        return _Statistics(*[self._load(self.block.statistic(number)) for number in range(3)])

    def scores(self) -> Lanes:
        scores = self._scaled(self._product(("query", "key"), self.kernel.depth))
        scores = scores + self._load(self.block.matrix("bias")) if self.kernel.bias else scores
        return self.allowed.choose(scores, self.block.number("hidden")) if self.allowed else scores

    def weight_slopes(self, needs_hidden: bool = False) -> Lanes:
        return self.dropped(
            self._product(("gradient", "value"), self.kernel.features, needs_hidden)
        )

    def slopes(self, weights: Lanes, mean: Lanes) -> Lanes:
        """Return the gradient of `query @ key.T`."""
        slopes = weights * (self.weight_slopes() - mean)
        return self._scaled(self.allowed.choose(slopes, 0) if self.allowed else slopes)

    def dropped(self, x: Lanes) -> Lanes:
        """The random numbers are hashes of positions, so none is stored."""
        block, kernel, thread = self.block, self.kernel, self.block.thread
        if not kernel.counter:
            return x
        rows = self.tiles.repeated(thread.product([block.head, kernel.queries])) + self.queries
        flat = elementwise.cast(rows * self.tiles.repeated(kernel.keys) + self.keys, "u8")
        state = flat * GOLDEN_RATIO + block.number("counter")
        numbers = Lanes(thread, elementwise.apply(thread, "uniform", "f4", [state.vector]))
        is_kept = elementwise.cast(block.number("ratio") <= numbers, kernel.dtype)
        return x * (is_kept * block.number("gain"))
