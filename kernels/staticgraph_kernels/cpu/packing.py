"""Copies a block of a contraction's `b` into panels that a tile reads front to back."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from staticgraph_kernels.body import load_strided
from staticgraph_kernels.cpu.frame import ATTRIBUTES, KernelText
from staticgraph_kernels.cpu.microkernel import Stream
from staticgraph_kernels.cpu.tiling import Tiling
from staticgraph_kernels.description import Contract, is_open, itemsize
from staticgraph_kernels.llvm import Function, Index, Vector, module_text


class Packer:
    """The layout is [panel][step][vectors * lanes], padded past the last column."""

    def __init__(self, function: Function, kernel: Contract, tiling: Tiling) -> None:
        self.function, self.tiling, self.dtype = function, tiling, kernel.b.dtype
        rank = len(kernel.shape)
        self.column_stride = kernel.b.strides[rank - 1]
        self.columns, self.sizes = kernel.shape[-1], tiling.slab
        self.strides = list(kernel.b.strides[rank + tiling.depth_axis :])
        self.width = tiling.vectors * tiling.lanes
        self.panel_size = tiling.steps * self.width

    def runs(self, columns: int) -> tuple[int, Stream]:
        """Return a block's source, roughly, as a number of runs of adjacent bytes."""
        size = itemsize(self.dtype)
        if self.column_stride == 1:
            return self.sizes[0], Stream(self.strides[0] * size, columns * size)
        return columns, Stream(self.column_stride * size, math.prod(self.sizes) * size)

    def pack(
        self,
        source: str,
        packed: str,
        lengths: list[Any],
        vectors: tuple[Index, Index],
        has_rest: str | None,
    ) -> None:
        """Pack a slab's whole `vectors`, and a narrower one after them if `has_rest`."""
        function, lanes = self.function, self.tiling.lanes
        # `b` alone may walk axes as one that `a` cannot.
        axes: list[tuple[Index, Index, Index]] = []
        for position, (count, stride) in enumerate(zip(lengths, self.strides, strict=True)):
            pitch = function.product([*lengths[position + 1 :], self.width])
            if axes and not is_open(count) and axes[-1][1] == function.product([stride, count]):
                count = function.product([axes.pop()[0], count])
            axes.append((count, stride, pitch))
        whole = function.minus(vectors[1], vectors[0])

        def across(emit: Callable[[str, str, Index], None], source: str, packed: str) -> None:
            if is_open(self.columns):
                left = function.affine([(vectors[0], -lanes)], self.columns)
                count = function.choose(has_rest, function.divide_up(left, lanes), whole)
                with function.loop(0, count) as vector:
                    columns = function.affine([(vector, -lanes)], left)
                    emit(*self._at_vector(source, packed, vector), columns)
                return
            with function.loop(0, whole) as vector:
                emit(*self._at_vector(source, packed, vector), lanes)
            if self.columns % lanes:
                with function.when(has_rest):
                    emit(*self._at_vector(source, packed, whole), self.columns % lanes)

        if self.column_stride == 1:
            self._along(axes, source, packed, lambda s, p: across(self._copy, s, p))
            return

        def down(source: str, packed: str, columns: Index) -> None:
            self._along(
                axes[:-1], source, packed, lambda s, p: self._turn(s, p, columns, *axes[-1][:2])
            )

        across(down, source, packed)

    def _at_vector(self, source: str, packed: str, vector: Index) -> tuple[str, str]:
        function, lanes = self.function, self.tiling.lanes
        panel, within = function.divide(vector, self.tiling.vectors)
        into = function.affine([(panel, self.panel_size), (within, lanes)])
        start = function.product([vector, lanes, self.column_stride])
        return self._moved(source, start), self._moved(packed, into)

    def _moved(self, pointer: str, elements: Index, factor: Index = 1) -> str:
        return self.function.advance(
            pointer, self.dtype, self.function.affine([(elements, factor)])
        )

    def _along(
        self,
        axes: list[tuple[Index, Index, Index]],
        source: str,
        packed: str,
        emit: Callable[[str, str], None],
    ) -> None:
        if not axes:
            emit(source, packed)
            return
        count, stride, pitch = axes[0]
        with self.function.loop(0, count) as step:
            source, packed = self._moved(source, step, stride), self._moved(packed, step, pitch)
            self._along(axes[1:], source, packed, emit)

    def _copy(self, source: str, packed: str, columns: Index) -> None:
        function, mask = self.function, None
        if isinstance(columns, str):
            mask, columns = function.first_lanes(columns, self.tiling.lanes), self.tiling.lanes
        value = load_strided(function, source, self.dtype, self.column_stride, columns, mask)
        function.store(packed, function.widen(function.splat(value, columns), self.tiling.lanes, 0))

    def _turn(self, source: str, packed: str, columns: Index, count: Index, stride: Index) -> None:
        """Pack columns that lie apart: by transposing squares where the steps are adjacent."""
        function, lanes = self.function, self.tiling.lanes
        if stride == 1 and (isinstance(count, str) or count >= lanes):
            routine = Transposition(self.dtype, lanes)
            numbers = (f"i64 {n}" for n in (columns, count, self.column_stride, self.width))
            function.call("void", routine.symbol, f"ptr {source}", f"ptr {packed}", *numbers)
            return
        with function.loop(0, count) as step:
            into = self._moved(packed, step, self.width)
            self._copy(self._moved(source, step, stride), into, columns)


class Transposition(NamedTuple):
    """Packs up to a vector of columns. It takes LLVM long, so all kernels call one copy."""

    dtype: str
    lanes: int

    @property
    def symbol(self) -> str:
        return f"staticgraph_transpose_{self.dtype}x{self.lanes}"

    def emit(self) -> KernelText:
        dtype, lanes = self
        numbers = "i64 %columns, i64 %count, i64 %stride, i64 %width"
        f = Function(
            f"void @{self.symbol}(ptr %source, ptr noalias %packed, {numbers}) {ATTRIBUTES}"
        )
        last = f.minus("%columns", 1)
        offsets = [f.product([f.smaller(column, last), "%stride"]) for column in range(lanes)]

        is_short = f.compare("slt", "%count", lanes)
        with f.loop(0, f.choose(is_short, "%count", 0)) as step:
            start, mask = f.advance("%source", dtype, step), f.first_lanes("%columns", lanes)
            value = load_strided(f, start, dtype, "%stride", lanes, mask)
            f.store(f.advance("%packed", dtype, f.product([step, "%width"])), value)
        with f.loop(0, f.choose(is_short, 0, "%count"), lanes) as first:
            step = f.smaller(first, f.minus("%count", lanes))  # The last square overlaps.
            start = f.advance("%source", dtype, step)
            square = [f.load(f.advance(start, dtype, at), dtype, lanes) for at in offsets]
            into = f.advance("%packed", dtype, f.product([step, "%width"]))
            for row in _transposed(f, square):
                f.store(into, row)
                into = f.advance(into, dtype, "%width")
        f.do("ret void")
        return KernelText(module_text(f))


def _transposed(function: Function, rows: list[Vector]) -> list[Vector]:
    """Transpose a square by riffling its halves together, log2(n) times."""
    lanes, half = len(rows), len(rows) // 2
    riffles = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [function.shuffle(a, b, riffle) for a, b in pairs for riffle in riffles]
    return rows
