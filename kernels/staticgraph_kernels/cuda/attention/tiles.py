"""Products of square tiles, through two boards in shared memory.

The threads form a square too. Each holds a few adjacent rows and columns of a tile in one vector,
row by row.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from staticgraph_kernels import elementwise
from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.cuda.thread import ALIGNMENT, THREADS, Register, Thread, power_of_two
from staticgraph_kernels.description import ceil_div, itemsize
from staticgraph_kernels.llvm import Index, Vector, constant, constants, memory_dtype

_ACROSS = 16  # Threads on each side of the square.
_UNROLLED = 4
_TURNED_RUN = 8  # A warp that turns so many columns reads whole sectors, and hits each bank once.


def tile_side(dtype: str) -> int:
    """A thread's share of a side is the widest load."""
    return _ACROSS * ALIGNMENT // itemsize(dtype)


class Span(NamedTuple):
    """A tile's place along an axis, whose end it may pass."""

    first: Index
    extent: Index


class Matrix(NamedTuple):
    start: str
    dtype: str
    pitch: Index
    step: Index

    @property
    def transposed(self) -> Matrix:
        return self._replace(pitch=self.step, step=self.pitch)


class Tiles:
    def __init__(self, thread: Thread, dtype: str) -> None:
        self.thread, self.dtype, self.side = thread, dtype, tile_side(dtype)
        self.share = share = self.side // _ACROSS
        self.pitch = self.side + share
        self.left, self.right = (
            thread.shared(self.side * self.pitch * itemsize(dtype)) for _ in range(2)
        )
        self.down, self.across = thread.divide(thread.index, _ACROSS)
        self.cells = list(itertools.product(range(share), repeat=2))

    def zeros(self, columns: int = 0) -> Register:
        return self.thread.register(constant(0, self.dtype, self.share * (columns or self.share)))

    def sums_for(self, width: int) -> list[Register]:
        """Return zeros for a tile's rows of a matrix of this width, in strips."""
        columns = min(self.share, power_of_two(ceil_div(width, _ACROSS)))
        return [self.zeros(columns) for _ in range(0, width, _ACROSS * columns)]

    def compare(
        self, sums: Register, a: Matrix, rows: Span, b: Matrix, columns: Span, width: int
    ) -> None:
        """Add a tile of `a @ b.T`."""
        for first in range(0, width, self.side):
            steps = ceil_div(min(width - first, self.side), _TURNED_RUN) * _TURNED_RUN
            self._stage(self.left, a, rows, Span(first, width), steps, turned=True)
            self._stage(self.right, b, columns, Span(first, width), steps, turned=True)
            self._multiply(sums, steps)

    def mix(self, sums: list[Register], factors: Lanes, b: Matrix, rows: Span, width: int) -> None:
        """Add `factors @ b[rows]`. The factors must be 0 past the end of `rows`."""
        thread, share = self.thread, self.share
        corner = thread.affine([(self.across, share * self.pitch), (self.down, share)])
        for j, column in enumerate(self.columns(factors)):
            at = thread.affine([(corner, 1)], j * self.pitch)
            thread.store(thread.aligned(self.left, self.dtype, at, share), column.vector)
        for number, strip in enumerate(sums):
            count = _ACROSS * strip.lanes // share
            self._stage(self.right, b, rows, Span(number * count, width), count, turned=False)
            self._multiply(strip, self.side)

    def _stage(
        self, board: str, matrix: Matrix, rows: Span, columns: Span, count: int, turned: bool
    ) -> None:
        """Copy `count` columns to a board, with zeros past the matrix's edges."""
        thread, run = self.thread, _TURNED_RUN if turned else count
        line, place = thread.divide(thread.index, run)
        moves = (1, self.pitch) if turned else (self.pitch, 1)
        tops = range(0, self.side, THREADS // run)
        fetched = []
        for top, start in itertools.product(tops, range(0, count, run)):
            cell = thread.affine([(line, 1)], top), thread.affine([(place, 1)], start)
            (row, has_row), (column, has_column) = map(self._held, (rows, columns), cell)
            zero, value = constant(0, self.dtype, 1), self._load(matrix, row, column)
            fetched.append((cell, thread.select(thread.both(has_row, has_column), value, zero)))
        for cell, value in fetched:  # Every load is under way before the first store.
            at = thread.affine(zip(cell, moves, strict=True))
            thread.store(thread.advance(board, self.dtype, at), value)

    def _multiply(self, sums: Register, steps: int) -> None:
        """Add `left.T @ right`, and leave the boards free."""
        thread, share, columns = self.thread, self.share, sums.lanes // self.share
        cells = list(itertools.product(range(share), range(columns)))

        def fragment(board: str, step: Index, member: Index, count: int, side: int) -> Lanes:
            at = thread.affine([(step, self.pitch), (member, count)])
            own = thread.load(thread.aligned(board, self.dtype, at, count), self.dtype, count)
            return Lanes(thread, thread.shuffle(own, None, [cell[side] for cell in cells]))

        thread.barrier()
        with thread.loop(0, steps, _UNROLLED) as first:
            total = Lanes(thread, sums.get())
            for step in [thread.affine([(first, 1)], extra) for extra in range(_UNROLLED)]:
                a = fragment(self.left, step, self.down, share, 0)
                total = a.fma(fragment(self.right, step, self.across, columns, 1), total)
            sums.set(total.vector)
        thread.barrier()

    def _held(self, span: Span, place: Index) -> tuple[Index, str]:
        """Return an index that is held within its axis, and whether it was within it."""
        thread = self.thread
        index, last = thread.affine([(place, 1)], span.first), thread.minus(span.extent, 1)
        return thread.smaller(index, last), thread.compare("sle", index, last)

    def _own(self, span: Span, member: Index, count: int) -> list[tuple[Index, str]]:
        return [self._held(span, self.thread.affine([(member, count)], i)) for i in range(count)]

    def _address(self, matrix: Matrix, row: Index, column: Index) -> str:
        at = self.thread.affine([(row, matrix.pitch), (column, matrix.step)])
        return self.thread.advance(matrix.start, matrix.dtype, at)

    def _load(self, matrix: Matrix, row: Index, column: Index) -> Vector:
        value = self.thread.load(self._address(matrix, row, column), memory_dtype(matrix.dtype), 1)
        return elementwise.apply(self.thread, "cast", self.dtype, [value])

    def load(self, matrix: Matrix, rows: Span, columns: Span) -> Lanes:
        """Return this thread's share. Past an edge, the edge repeats."""
        places = self._own(rows, self.down, self.share), self._own(columns, self.across, self.share)
        values = [self._load(matrix, i, j) for (i, _), (j, _) in itertools.product(*places)]
        return Lanes(self.thread, self.thread.join(values))

    def store(self, matrix: Matrix, rows: Span, width: int, strips: Sequence[Lanes]) -> None:
        thread = self.thread
        for number, strip in enumerate(strips):
            count = strip.vector.lanes // self.share
            columns = self._own(Span(number * _ACROSS * count, width), self.across, count)
            cells = itertools.product(self._own(rows, self.down, self.share), columns)
            for lane, ((row, has_row), (column, has_column)) in enumerate(cells):
                with thread.when(thread.both(has_row, has_column)):
                    value = thread.shuffle(strip.vector, None, [lane])
                    thread.store(self._address(matrix, row, column), value)

    def positions(self, span: Span, side: int) -> Lanes:
        """Return each cell's row, or its column if `side` is 1."""
        first = self.thread.affine([((self.down, self.across)[side], self.share)], span.first)
        ramp = Lanes(self.thread, constants([cell[side] for cell in self.cells], "i8"))
        return self.repeated(first) + ramp

    def repeated(self, index: Index) -> Lanes:
        thread = self.thread
        return Lanes(thread, thread.splat(thread.from_scalar(index, "i8"), len(self.cells)))

    def spread(self, rows: Lanes) -> Lanes:
        """Give each cell its row's number."""
        return Lanes(
            self.thread, self.thread.shuffle(rows.vector, None, [i for i, _ in self.cells])
        )

    def columns(self, tile: Lanes) -> list[Lanes]:
        """Return this thread's columns, each with a lane for every row."""
        picks = [range(j, len(self.cells), self.share) for j in range(self.share)]
        return [Lanes(self.thread, self.thread.shuffle(tile.vector, None, x)) for x in picks]

    def along_rows(self, op: str, rows: Lanes) -> Lanes:
        """Combine the numbers of the threads that share each row."""
        thread = self.thread
        lanes = [thread.shuffle(rows.vector, None, [i]) for i in range(self.share)]
        return Lanes(thread, thread.join([thread.combine(op, x, 1, _ACROSS) for x in lanes]))
