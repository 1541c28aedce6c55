"""The copies and products of small matrices that attention is made of."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from staticgraph_kernels import elementwise
from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.body import load_strided
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.cpu.packing import Panels, transpose
from staticgraph_kernels.cpu.sharing import Arguments, Calls
from staticgraph_kernels.description import itemsize
from staticgraph_kernels.llvm import Function, Index, Vector, constant, memory_dtype, vector_type

_SHORT_TILE = 4
_MOST_UNROLLED = 8
_TAME = 2.0**32
"""Sums of products of three numbers below this do not overflow."""


def panel_width(dtype: str, cpu: Cpu) -> int:
    """Return the columns of a tile."""
    vectors = 4 if cpu.registers >= 32 and cpu.vector_bytes == 16 else 2
    return vectors * cpu.lanes(itemsize(dtype))


class Matrix(NamedTuple):
    """Element (i, j) lies `i * pitch + j * step` elements after `start`."""

    start: str
    pitch: Any
    step: Any = 1

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.start, self.step, self.pitch)


def is_wild(x: Lanes) -> Lanes:
    """Tell which lanes are NaN, infinite, or large enough to make a product so."""
    return abs(x).binary("fcmp uge", _TAME, "b1")


class Matrices:
    """Emits into `caller`. Its copies and products are subroutines, which kernels share."""

    def __init__(self, caller: Function, dtype: str, panel: int, cpu: Cpu) -> None:
        self.caller, self.dtype, self.panel, self.call = caller, dtype, panel, Calls(caller)
        self.lanes = cpu.lanes(itemsize(dtype))
        vectors = panel // self.lanes
        self.tall_tile = min((cpu.registers - vectors - 1) // vectors, 8)

    def at(self, matrix: Matrix, row: Index, column: Index = 0, dtype: str = "") -> Matrix:
        move = self.caller.affine([(row, matrix.pitch), (column, matrix.step)])
        return matrix._replace(start=self.caller.advance(matrix.start, dtype or self.dtype, move))

    def zero(self, matrix: Matrix, first: Index, end: Index) -> None:
        """Clear some rows of a matrix in the workspace."""
        f, start = self.caller, self.at(matrix, first).start
        size = f.product([f.minus(end, first), matrix.pitch * itemsize(self.dtype)])
        f.call("void", "llvm.memset.p0.i64", f"ptr {start}", "i8 0", f"i64 {size}", "i1 0")

    def transpose(
        self, source: Matrix, rows: Index, columns: Index, target: Matrix, to: int
    ) -> None:
        """Fill `to` columns of the target. Those past the source's `rows` repeat its last."""
        f, form = self.caller, Panels(self.dtype, self.lanes, target.pitch, 0)
        with f.loop(0, to, self.lanes) as lane:
            first = f.smaller(lane, f.minus(rows, 1))
            count = f.smaller(f.minus(rows, first), self.lanes)
            starts = self.at(source, first).start, self.at(target, 0, lane).start
            transpose(self.call, form, *starts, (count, source.pitch), columns)

    def pack(self, source: Matrix, rows: Index, columns: int, target: Matrix) -> str:
        """Copy rows into the workspace, padded with zeros. Return whether any element is wild."""
        flag = self.caller.variable("i1")
        given = Arguments(source=source.start, target=target.start, flag=flag)
        source = Matrix("%source", given.passed(source.pitch), given.built_in(source.step))
        target = target._replace(start="%target")
        self.call(
            _Copy(self.dtype, self.lanes, source, target, given.passed(rows), columns, True), given
        )
        return self.caller.let(f"load i1, ptr {flag}")

    def unpack(self, source: Matrix, rows: Index, columns: int, target: Matrix) -> None:
        """Copy rows of sums out of the workspace."""
        assert target.step == 1
        given = Arguments(source=source.start, target=target.start)
        source, target = (
            source._replace(start="%source"),
            Matrix("%target", given.passed(target.pitch)),
        )
        self.call(
            _Copy(self.dtype, self.lanes, source, target, given.passed(rows), columns, False), given
        )

    def convert(self, source: Matrix, dtype: str, rows: Index, columns: Index, to: Matrix) -> None:
        """Copy a matrix of any dtype and any number of columns into the workspace."""
        f, lanes, stored = self.caller, self.lanes, memory_dtype(dtype)
        whole = f.product([f.divide(columns, lanes)[0], lanes])
        with f.loop(0, rows) as row:
            for first, end, count in (0, whole, lanes), (whole, columns, 1):
                with f.loop(first, end, count) as column:
                    start = self.at(source, row, column, dtype).start
                    value = f.splat(load_strided(f, start, stored, source.step, count), count)
                    value = elementwise.apply(f, "cast", self.dtype, [value])
                    f.store(self.at(to, row, column).start, value)

    def multiply(
        self, a: Matrix, b: Matrix, c: Matrix, rows: Index, columns: int, depth: Index, adds: bool
    ) -> None:
        """`c (+)= a @ b`, within the workspace. The columns are whole panels."""
        given = Arguments(a=a.start, b=b.start, c=c.start)
        named = a._replace(start="%a"), b._replace(start="%b"), c._replace(start="%c")
        sizes = given.passed(rows), columns, given.passed(depth)
        tile = self.dtype, self.lanes, self.panel, self.tall_tile
        self.call(_Product(*tile, *named, *sizes, adds), given)


class _Copy(NamedTuple):
    dtype: str
    lanes: int
    source: Matrix
    target: Matrix
    rows: Index
    columns: int
    packs: bool
    """Whether to pad the rows, and to set `%flag` if any element is wild."""

    def emit(self, f: Function) -> None:
        dtype, lanes, source, target = self[:4]
        integer = f"i{itemsize(dtype)}"
        largest = f.variable(vector_type(integer, lanes))
        f.store(largest, constant(0, integer, lanes))
        with f.loop(0, self.rows) as row:
            for column, count in self._vectors(f, target.pitch if self.packs else self.columns):
                start, end = (
                    f.advance(x.start, dtype, f.affine([(row, x.pitch), (column, x.step)]))
                    for x in (source, target)
                )
                if not count:
                    f.store(end, constant(0, dtype, lanes))
                    continue
                value = f.splat(load_strided(f, start, dtype, source.step, count), count)
                if not self.packs:
                    f.store(end, Lanes(f, value).as_sum().vector)
                    continue
                f.store(end, value := f.widen(value, lanes, 0))
                size = abs(Lanes(f, value)).convert("bitcast", integer)  # Then NaN is the largest.
                f.store(largest, Lanes(f, f.load(largest, integer, lanes)).at_least(size).vector)
        if self.packs:
            size = Lanes(f, f.load(largest, integer, lanes)).convert("bitcast", dtype)
            f.do(f"store i1 {is_wild(size).any()}, ptr %flag")

    def _vectors(self, f: Function, end: int) -> Iterator[tuple[Index, int]]:
        """Yield the start of each vector up to `end`, and how many of its lanes are columns."""
        whole = self.columns // self.lanes
        looped = whole * self.lanes if whole > _MOST_UNROLLED else 0
        if looped:
            with f.loop(0, looped, self.lanes) as column:
                yield column, self.lanes
        for start in range(looped, end, self.lanes):
            yield start, max(min(self.columns - start, self.lanes), 0)


class _Product(NamedTuple):
    dtype: str
    lanes: int
    panel: int
    tall: int
    a: Matrix
    b: Matrix
    c: Matrix
    rows: Index
    columns: int
    depth: Index
    adds: bool

    def emit(self, f: Function) -> None:
        """Tall tiles go first. One or two short ones take the rest, if they waste less."""
        tall, short = self.tall, _SHORT_TILE
        count, rest = f.divide(self.rows, tall)
        ends_tall = f.let(f"zext i1 {f.compare('sgt', rest, short)} to i64")
        fits_two = f.both(f.compare("sgt", rest, 0), f.compare("sle", rest, 2 * short - tall))
        count = f.affine([(ends_tall, 1), (f.choose(fits_two, 1, 0), -1)], count)
        turn = f.product([f.larger(count, 0), tall])
        for first, end, height, fewest in (0, turn, tall, short + 1), (turn, self.rows, short, 1):
            with f.loop(first, end, height) as row, f.loop(0, self.columns, self.panel) as column:
                self._emit_tile(f, row, column, height, fewest)

    def _emit_tile(self, f: Function, row: Index, column: Index, height: int, fewest: int) -> None:
        """At least the `fewest` rows exist. The others repeat the last, and are not stored."""
        a, b, c, dtype, lanes = self.a, self.b, self.c, self.dtype, self.lanes
        last, across = f.affine([(row, -1), (self.rows, 1)], -1), range(0, self.panel, lanes)
        a_start = f.advance(a.start, dtype, f.product([row, a.pitch]))
        a_rows = [
            f.advance(a_start, dtype, f.product([i if i < fewest else f.smaller(i, last), a.pitch]))
            for i in range(height)
        ]
        sums = [[f.variable(vector_type(dtype, lanes)) for _ in across] for _ in a_rows]
        for total in (total for line in sums for total in line):
            f.store(total, constant(0, dtype, lanes))

        def read(pointer: str, offset: Index = 0, count: int = lanes) -> Vector:
            return f.load(f.advance(pointer, dtype, offset), dtype, count)

        with f.loop(0, self.depth) as step:
            b_row = f.advance(b.start, dtype, f.affine([(step, b.pitch)], column))
            vectors, move = [Lanes(f, read(b_row, at)) for at in across], f.product([step, a.step])
            for a_row, line in zip(a_rows, sums, strict=True):
                factor = Lanes(f, f.splat(read(a_row, move, 1), lanes))
                for vector, total in zip(vectors, line, strict=True):
                    f.store(total, factor.fma(vector, Lanes(f, read(total))).vector)
        corner = f.advance(c.start, dtype, f.affine([(row, c.pitch)], column))
        for i, line in enumerate(sums):
            with f.when(None if i < fewest else f.compare("sle", i, last)):
                for at, total in zip(across, line, strict=True):
                    home, value = f.advance(corner, dtype, i * c.pitch + at), Lanes(f, read(total))
                    f.store(home, (value + Lanes(f, read(home)) if self.adds else value).vector)
