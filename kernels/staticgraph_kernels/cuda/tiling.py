"""Sees a contraction as a batch of matrix products, and cuts it into tiles for blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from staticgraph_kernels.cuda.thread import SHARED_BYTES, THREADS, Gpu, power_of_two
from staticgraph_kernels.description import LONGEST_RUN, Access, Contract, ceil_div, itemsize

QUAD = 4
"""Tiles are read from shared memory, and padded, in runs of this many elements."""

_WIDTHS = (4, 8, 16, 32, 64, 128)
_MOST_GROUPS = 64
_MOST_STAGED_BYTES = 32 << 10
_LONG_DEPTH = 256


class Side(NamedTuple):
    """An operand, as a matrix of its own axes by the depth."""

    access: Access
    axes: tuple[int, ...]
    extent: Any
    along_depth: bool
    """Whether neighbours in memory are neighbours in depth."""
    step: int
    """The stride between those neighbours."""
    in_quads: bool
    """Whether they come in runs of four that are aligned if the operand is."""


class Matrices(NamedTuple):
    batch_axes: tuple[int, ...]
    batch: Any
    rows: Side
    columns: Side
    depth: Any
    dtype: str
    """In which products are summed."""


def as_matrices(kernel: Contract) -> Matrices:
    shape, a, b = kernel.shape, kernel.a, kernel.b
    grid, last, depth = shape + kernel.depth, len(shape) - 1, math.prod(kernel.depth)
    rows = [axis for axis in range(last) if not b.strides[axis]]
    columns = [axis for axis in range(last + 1) if axis not in rows and not a.strides[axis]]
    batch = tuple(axis for axis in range(last) if axis not in rows + columns)
    rows.sort(key=lambda axis: -abs(a.strides[axis]))
    if depth >= _LONG_DEPTH:  # Reading the operand then matters more than writing the result.
        columns.sort(key=lambda axis: -abs(b.strides[axis]))

    def side(access: Access, axes: list[int]) -> Side:
        strides = access.strides
        inner = min([len(grid) - 1, *axes[-1:]], key=lambda axis: abs(strides[axis]) or math.inf)
        others = [access.offset, grid[inner], *strides[:inner], *strides[inner + 1 :]]
        in_quads = strides[inner] == 1 and math.gcd(*others) % QUAD == 0
        extent = math.prod(shape[axis] for axis in axes)
        return Side(access, tuple(axes), extent, inner > last, abs(strides[inner]), in_quads)

    count, dtype = math.prod(shape[axis] for axis in batch), "f8" if a.dtype == "f8" else "f4"
    return Matrices(batch, count, side(a, rows), side(b, columns), depth, dtype)


class Tile(NamedTuple):
    """A block's share. Its threads form groups, each of which sums part of every stage's depth."""

    rows: int
    columns: int
    depth: int
    """Of one stage in shared memory."""
    thread_rows: int
    """A thread's share is this many rows of one quad of columns."""
    splits: int
    """The depth is shared among this many blocks, whose sums a later kernel adds up."""

    @property
    def groups(self) -> int:
        return THREADS * self.thread_rows * QUAD // (self.rows * self.columns)

    def staged(self, side: Side, width: int) -> tuple[int, int]:
        """Return the lines and the pitch of an operand's stage. Padding spreads it over banks."""
        return (width, self.depth + QUAD) if side.along_depth else (self.depth, width + QUAD)

    def stages(self, matrices: Matrices) -> int:
        return ceil_div(matrices.depth, self.depth * self.splits)

    def grid(self, matrices: Matrices) -> list[int]:
        down = ceil_div(matrices.rows.extent, self.rows)
        return [self.splits, matrices.batch, down, ceil_div(matrices.columns.extent, self.columns)]


def possible_tiles(matrices: Matrices, gpu: Gpu) -> Iterator[Tile]:
    size, sides = itemsize(matrices.dtype), (matrices.rows, matrices.columns)
    widths = ([w for w in _WIDTHS if w <= max(8, power_of_two(s.extent))] for s in sides)
    for rows, columns, thread_rows in itertools.product(*widths, (QUAD, 2 * QUAD)):
        tile = Tile(rows, columns, 0, thread_rows, 1)
        if thread_rows > rows or not 1 <= tile.groups <= _MOST_GROUPS:
            continue
        if tile.groups * rows * (columns + QUAD) * size > SHARED_BYTES:
            continue
        blocks, least = math.prod(tile.grid(matrices)), max(16, QUAD * tile.groups)
        for depth in (16, 32, 64, 128, 256):
            tile = tile._replace(depth=depth)
            staged = sum(map(math.prod, map(tile.staged, sides, (rows, columns)))) * size
            if not least <= depth <= max(least, power_of_two(matrices.depth)):
                continue
            if (rows + columns) * depth * size > _MOST_STAGED_BYTES or staged > SHARED_BYTES:
                continue
            stages = ceil_div(matrices.depth, depth)
            fewest = ceil_div(matrices.depth, tile.groups * LONGEST_RUN)
            fills = {min(stages, max(fewest, n * gpu.processors // blocks)) for n in (0, 1, 2)}
            for splits in sorted({ceil_div(stages, ceil_div(stages, fill)) for fill in fills}):
                yield tile._replace(splits=splits)


def estimated_cycles(matrices: Matrices, tile: Tile, gpu: Gpu) -> float:
    """A rough model: each processor is limited by its throughput, or by waiting for memory."""
    size, area = itemsize(matrices.dtype), tile.rows * tile.columns
    arithmetic = area * tile.depth / (64 if tile.thread_rows == QUAD else 84) * size / 4
    loading = 0.0
    for side, width in ((matrices.rows, tile.rows), (matrices.columns, tile.columns)):
        run = size * (tile.depth if side.along_depth else width) if side.step == 1 else size
        loading += width * tile.depth * size / (64 if side.in_quads else 32) * max(1, 24 / run)
    stages, blocks = tile.stages(matrices), math.prod(tile.grid(matrices))
    finishing = tile.groups * area / 12 + area / 4
    each = ceil_div(blocks, gpu.processors)
    busy = each * (stages * (arithmetic + loading) + finishing)
    waiting = ceil_div(each, 2) * (600 + stages * max(100, 600 - arithmetic))
    return busy + waiting + (3000 + blocks * area / 200 if tile.splits > 1 else 0)


def choose_tile(kernel: Contract, gpu: Gpu) -> Tile:
    matrices = as_matrices(kernel)
    tiles = possible_tiles(matrices, gpu)
    return min(tiles, key=lambda tile: estimated_cycles(matrices, tile, gpu))
