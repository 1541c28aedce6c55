"""Copies a block of a contraction's `b` into panels that a tile reads front to back."""

from __future__ import annotations

import math
from collections.abc import Callable

from staticgraph_kernels.body import load_strided
from staticgraph_kernels.cpu.microkernel import Stream
from staticgraph_kernels.cpu.tiling import Tiling
from staticgraph_kernels.description import Contract, itemsize
from staticgraph_kernels.llvm import Function, Index, Vector, constant


class Packer:
    """The layout is [panel][step][vectors * lanes], with zeros past the last column."""

    def __init__(self, function: Function, kernel: Contract, tiling: Tiling) -> None:
        self.function, self.tiling, self.dtype = function, tiling, kernel.b.dtype
        rank = len(kernel.shape)
        self.column_stride = kernel.b.strides[rank - 1]
        self.rest = kernel.shape[-1] % tiling.lanes
        self.sizes = [tiling.slab, *kernel.depth[tiling.depth_axis + 1 :]]
        self.strides = list(kernel.b.strides[rank + tiling.depth_axis :])
        self.width = tiling.vectors * tiling.lanes
        self.panel_size = math.prod(self.sizes) * self.width

    def runs(self, columns: int) -> tuple[int, Stream]:
        """Return a block's source, roughly, as a number of runs of adjacent bytes."""
        size = itemsize(self.dtype)
        if self.column_stride == 1:
            return self.sizes[0], Stream(self.strides[0] * size, columns * size)
        return columns, Stream(self.column_stride * size, math.prod(self.sizes) * size)

    def pack(
        self, source: str, packed: str, length: Index, whole: Index, has_rest: str | None
    ) -> None:
        """Pack `length` of the slab's axis: `whole` vectors, and a narrower one if `has_rest`."""
        function = self.function
        # `b` alone may walk axes as one that `a` cannot.
        axes: list[tuple[Index, int, int]] = []
        for position, (size, stride) in enumerate(zip(self.sizes, self.strides, strict=True)):
            count = size if position else length
            pitch = math.prod(self.sizes[position + 1 :]) * self.width
            if axes and axes[-1][1] == stride * size:
                count = function.affine([(axes.pop()[0], size)])
            axes.append((count, stride, pitch))

        def across(emit: Callable[[str, str, int], None], source: str, packed: str) -> None:
            with function.loop(0, whole) as vector:
                emit(*self._at_vector(source, packed, vector), self.tiling.lanes)
            if self.rest:
                with function.when(has_rest):
                    emit(*self._at_vector(source, packed, whole), self.rest)

        if self.column_stride == 1:
            self._along(axes, source, packed, lambda s, p: across(self._copy, s, p))
            return

        def down(source: str, packed: str, columns: int) -> None:
            self._along(
                axes[:-1], source, packed, lambda s, p: self._turn(s, p, columns, *axes[-1][:2])
            )

        across(down, source, packed)

    def _at_vector(self, source: str, packed: str, vector: Index) -> tuple[str, str]:
        function, lanes = self.function, self.tiling.lanes
        panel, within = function.divide(vector, self.tiling.vectors)
        into = function.affine([(panel, self.panel_size), (within, lanes)])
        start = function.affine([(vector, lanes * self.column_stride)])
        return self._moved(source, start), self._moved(packed, into)

    def _moved(self, pointer: str, elements: Index, factor: int = 1) -> str:
        return self.function.advance(
            pointer, self.dtype, self.function.affine([(elements, factor)])
        )

    def _along(
        self,
        axes: list[tuple[Index, int, int]],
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

    def _copy(self, source: str, packed: str, columns: int) -> None:
        function = self.function
        value = load_strided(function, source, self.dtype, self.column_stride, columns)
        function.store(packed, function.widen(function.splat(value, columns), self.tiling.lanes, 0))

    def _turn(self, source: str, packed: str, columns: int, count: Index, stride: int) -> None:
        """Pack columns that lie apart: by transposing squares where the steps are adjacent."""
        function, lanes = self.function, self.tiling.lanes
        done: Index = 0
        if stride == 1 and not (isinstance(count, int) and count < lanes):
            done = count
            if isinstance(count, str):
                done = function.let(
                    f"select i1 {function.compare('slt', count, lanes)}, i64 0, i64 {count}"
                )
            with function.loop(0, done, lanes) as first:
                step = function.smaller(
                    first, function.affine([(count, 1)], -lanes)
                )  # The last overlaps.
                start, into = self._moved(source, step), self._moved(packed, step, self.width)
                square = [
                    function.load(self._moved(start, column, self.column_stride), self.dtype, lanes)
                    for column in range(columns)
                ]
                square += [constant(0, self.dtype, lanes)] * (lanes - columns)
                for number, row in enumerate(_transposed(function, square)):
                    function.store(self._moved(into, number, self.width), row)
        if done != count:
            with function.loop(done, count) as step:
                into = self._moved(packed, step, self.width)
                self._copy(self._moved(source, step, stride), into, columns)


def _transposed(function: Function, rows: list[Vector]) -> list[Vector]:
    """Transpose a square by riffling its halves together, log2(n) times."""
    lanes, half = len(rows), len(rows) // 2
    riffles = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [function.shuffle(a, b, riffle) for a, b in pairs for riffle in riffles]
    return rows
