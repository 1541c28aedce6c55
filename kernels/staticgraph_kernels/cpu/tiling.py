"""Chooses how a contraction is cut up for registers, caches and threads.

A *tile* is `rows` x `vectors` accumulators. A *panel* is one tile's width of columns. A *task* is
a band of tiles by a block of panels; its block of `b` is packed to stay in the L2 cache.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from staticgraph_kernels.body import cycles_per_vector
from staticgraph_kernels.cpu.frame import PARTS, parts_for
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.description import (
    LONGEST_RUN,
    Access,
    Body,
    Contract,
    ceil_div,
    is_open,
    itemsize,
)
from staticgraph_kernels.llvm import Function, Index
from staticgraph_kernels.reach import reaches
from staticgraph_kernels.tabulating import open_numbers, with_numbers

_FMAS_IN_FLIGHT = 8
_L1_WAY_BYTES = 4096
MOST_ROW_POINTERS = 8
_CYCLES_TO_PLACE_A_ROW = 16
_CYCLES_TO_MOVE_A_LINE = 50
# `a` is packed in runs of this many bytes, if its steps lie apart and enough vectors use them.
_PACKED_RUN_BYTES, _WIDE_STEP_BYTES, _FEWEST_VECTORS = 192, 256, 8
_OPEN_SLAB = 256
_ASSUMED = 168  # For an open number: large, and a whole number of tiles of 6, 7 or 8 rows.


class Tiling(NamedTuple):
    lanes: int
    rows: int
    vectors: int
    row_axes: list[int]  # A tile's rows count through these.
    band_axes: list[int]  # Other axes along which `b` is constant.
    batch_axes: list[int]
    tiles: Index
    panels: Index
    bands: Index = 1
    blocks: Index = 1
    widest: int = 1  # The most panels in a block.
    strips: int = 0  # The most tiles whose sums wait between slabs. 0 if there is one slab.
    depth_axis: int = 0  # The first summed axis of a slab; earlier ones go one at a time.
    slab: tuple[Any, ...] = ()  # Its length along that axis and each later one.
    steps: int = 0  # The most that those multiply to.
    packs: bool = False
    packed_tiles: int = 0  # How many tiles' rows of `a` are packed at once.
    prefetches: bool = False
    looks_ahead: bool = False  # Whether tiles prefetch the next block of `b`.
    parts: Index = 1


def _step_cycles(rows: int, vectors: int) -> float:
    """Estimate one step along the depth: the slowest of multiplying, loading and latency."""
    loads = rows + vectors
    return (
        max(rows * vectors, loads, _FMAS_IN_FLIGHT, 3 * vectors) + 0.5 + 0.1 * rows + 0.5 * vectors
    )


def _tile_choices(given: Contract, cpu: Cpu) -> Iterator[tuple[float, list[int], int, int]]:
    """Yield the cost of each tile, with the axes that its rows run through, and its size."""
    kernel = with_numbers(given, lambda _: _ASSUMED)
    size, free = itemsize(kernel.a.dtype), _free_axes(kernel)
    columns = ceil_div(kernel.shape[-1], cpu.lanes(size))
    if is_open(given.shape[-1]):
        columns = 2  # Then the last panel is whole, or one vector.
    counts = range(1, min(columns, 6) + 1)
    if kernel.panels:
        counts = range(count := kernel.panels.width // cpu.lanes(size), count + 1)
    # Rows that run on from one axis to the next leave no short tile at the end of each line.
    for axes, vectors in itertools.product(
        [[axis] for axis in free] + [free] * (len(free) > 1), counts
    ):
        height = math.prod(kernel.shape[axis] for axis in axes)
        is_unknown = any(is_open(given.shape[axis]) for axis in axes)
        pitch = kernel.a.strides[axes[-1]] * size
        most = min((cpu.registers - vectors - 1) // vectors, height, 16)
        if len(axes) > 1 or is_unknown or is_open(given.a.strides[axes[-1]]):
            most = min(most, MOST_ROW_POINTERS)
        if pitch and pitch % _L1_WAY_BYTES == 0:
            most = min(most, 6)  # All the rows fall into one set of the cache.
        whole, rest = divmod(columns, vectors)
        scattered = 1 + 0.03 * (axes[-1] != free[-1]) + 0.01 * bool(rest)
        if len(axes) > 1:
            scattered += 0.03 + _CYCLES_TO_PLACE_A_ROW / (math.prod(kernel.depth) * columns / 2)
        for rows in range(1, most + 1):
            across = whole * _step_cycles(rows, vectors) + (rest and _step_cycles(rows, rest))
            idle = 0.01 * rows * is_unknown  # The last tile may be nearly idle.
            yield ceil_div(height, rows) * across * (scattered + idle) / height, axes, rows, vectors


def _free_axes(kernel: Contract) -> list[int]:
    """Return the axes along which only `a` moves."""
    return [axis for axis in range(len(kernel.shape) - 1) if not kernel.b.strides[axis]]


def panel_width(rows: int, columns: int, dtype: str, cpu: Cpu) -> int:
    """Return how wide to make the panels of a weight that is packed ahead of time."""
    a, b = Access(0, dtype, (1, 0, 1)), Access(1, dtype, (0, 1, 1))
    product = Contract((rows, columns), (_ASSUMED,), a, b, Body((), ()))
    return min(_tile_choices(product, cpu))[-1] * cpu.lanes(itemsize(dtype))


def _packed_tiles(kernel: Contract, tiling: Tiling) -> int:
    """A transposed `a` has each step on a line of its own, and those crowd each other out."""
    (axis, *others), size = tiling.row_axes, itemsize(kernel.a.dtype)
    step = kernel.a.strides[-1]
    is_transposed = not others and kernel.a.strides[axis] == 1
    is_apart = is_open(step) or abs(step) * size >= _WIDE_STEP_BYTES
    if not (is_transposed and is_apart) or tiling.widest * tiling.vectors < _FEWEST_VECTORS:
        return 0
    return ceil_div(_PACKED_RUN_BYTES, tiling.rows * size) if tiling.steps >= 32 else 0


def _choose_slab(kernel: Contract, row_axis: int, panel_bytes: int, budget: int) -> tuple[int, int]:
    """Return the summed axis to cut, and the length of its pieces."""
    longest = min(budget // panel_bytes, LONGEST_RUN)
    # If each step reads a new line of `a`, those lines must stay cached from tile to tile.
    if abs(kernel.a.strides[-1]) > 32 >= abs(kernel.a.strides[row_axis]):
        longest = min(longest, 256)
    if math.prod(kernel.depth) <= longest:
        return 0, kernel.depth[0]
    longest = min(longest, 384)
    axis = next(i for i in range(len(kernel.depth)) if math.prod(kernel.depth[i + 1 :]) <= longest)
    size, most = kernel.depth[axis], longest // math.prod(kernel.depth[axis + 1 :])
    slab = ceil_div(size, ceil_div(size, most))
    return axis, min(size, ceil_div(slab, 16) * 16 if most >= 64 else slab)


def choose_tiling(kernel: Contract, cpu: Cpu, f: Function) -> Tiling:
    """What depends on open numbers is left to code that this adds to `f`."""
    shape, lanes = kernel.shape, cpu.lanes(itemsize(kernel.a.dtype))
    batch_axes = [axis for axis in range(len(shape) - 1) if kernel.b.strides[axis]]
    _, row_axes, rows, vectors = min(_tile_choices(kernel, cpu))
    band_axes = [axis for axis in _free_axes(kernel) if axis not in row_axes]
    height = f.product(shape[axis] for axis in row_axes)
    tiles = f.product([f.divide_up(height, rows), *(shape[axis] for axis in band_axes)])
    panels: Any = f.divide_up(shape[-1], lanes * vectors)
    batches: Any = f.product(shape[axis] for axis in batch_axes)
    grid = Tiling(lanes, rows, vectors, row_axes, band_axes, batch_axes, tiles, panels)
    if open_numbers(kernel):
        tiling = _open_tiling(kernel, cpu, f, grid, batches)
    else:
        tiling = _fixed_tiling(kernel, cpu, grid, batches)
    return tiling._replace(packed_tiles=_packed_tiles(kernel, tiling))


def _fixed_tiling(kernel: Contract, cpu: Cpu, grid: Tiling, batches: int) -> Tiling:
    shape, b, size = kernel.shape, kernel.b, itemsize(kernel.a.dtype)
    lanes, rows, vectors = grid.lanes, grid.rows, grid.vectors
    tiles, panels = int(grid.tiles), int(grid.panels)
    panel_bytes, budget = vectors * cpu.vector_bytes, cpu.l2_bytes * 3 // 8
    depth_axis, slab = _choose_slab(kernel, grid.row_axes[-1], panel_bytes, budget)
    steps, depth = slab * math.prod(kernel.depth[depth_axis + 1 :]), math.prod(kernel.depth)
    dense = b.strides[len(shape) - 1] == 1 and shape[-1] % lanes == 0
    compact = abs(b.strides[-1]) * size <= 2 * panel_bytes
    packs = not kernel.panels and not (dense and (compact or tiles <= 4))

    is_far = _is_far(kernel, cpu) or b.spread(shape + kernel.depth) * size > cpu.l2_bytes
    tile_cycles = rows * vectors * (depth + cycles_per_vector(kernel.body))
    pack_cycles = depth * vectors * ((1 if not packs else 4 if dense else 8) + 12 * is_far)
    parts = parts_for(batches * panels * (tiles * tile_cycles + pack_cycles), cpu)
    fewest_blocks = ceil_div(panels, max(1, budget // (steps * panel_bytes)))

    def makespan(cut: tuple[int, int]) -> float:
        bands, blocks = cut
        tasks = batches * bands * blocks
        each = ceil_div(tasks, parts)
        # One thread's uneven shares even out when it has several.
        height = ceil_div(tiles, bands) if each == 1 else tiles / bands + 0.1
        width = ceil_div(panels, blocks) if each == 1 else panels / blocks + 0.1
        reading_a = height * rows * depth / lanes * 3
        # Neighbouring kernels share out rows, so a thread that keeps to its rows finds them cached.
        moved = height * width * rows * vectors * 4 * (batches * bands < parts)
        # Where a cut falls inside a line of the result, two threads write that line.
        moved += (
            height * rows * _CYCLES_TO_MOVE_A_LINE * (blocks > 1 and shape[-1] * size % 64 != 0)
        )
        return each * (width * (height * tile_cycles + pack_cycles) + reading_a + moved)

    cuts = []
    for blocks in range(fewest_blocks, min(panels, fewest_blocks + parts) + 1):
        # Between slabs, a task's accumulators wait in scratch memory.
        waiting = tiles * rows * ceil_div(panels, blocks) * panel_bytes * (steps < depth)
        fewest = min(tiles, max(1, ceil_div(waiting, 2 * cpu.l2_bytes)))
        cuts += [(bands, blocks) for bands in range(fewest, min(tiles, fewest + parts) + 1)]
    bands, blocks = min(cuts, key=makespan)
    # Small operands are in the cache already, from the kernels that made them.
    prefetches = sum(reach.end - reach.first for reach in reaches(kernel)) > cpu.l2_bytes
    return grid._replace(
        bands=bands,
        blocks=blocks,
        widest=ceil_div(panels, blocks),
        strips=ceil_div(tiles, bands) * (steps < depth),
        depth_axis=depth_axis,
        slab=(slab, *kernel.depth[depth_axis + 1 :]),
        steps=steps,
        packs=packs,
        prefetches=prefetches,
        looks_ahead=is_far and (packs or bool(kernel.panels)),
        parts=min(parts, batches * bands * blocks),
    )


def _is_far(kernel: Contract, cpu: Cpu) -> bool:
    """Tell whether `b` is known to be too large for the L2 cache."""
    b = kernel.b
    extents = [
        n for n, stride in zip(kernel.shape + kernel.depth, b.strides, strict=True) if stride
    ]
    if any(map(is_open, (*extents, *b.strides, *kernel.depth))):
        return False
    return math.prod(extents) * itemsize(b.dtype) > cpu.l2_bytes


def _open_slab(kernel: Contract, f: Function, room: Index) -> tuple[Index, ...]:
    """From the innermost summed axis outwards, take as much of each as there is room for."""
    slab: list[Index] = []
    for size in reversed(kernel.depth[1:]):
        slab.append(f.larger(f.smaller(size, room), 1))
        room = f.divide(room, slab[-1])[0]
    return room, *reversed(slab)


def _open_tiling(kernel: Contract, cpu: Cpu, f: Function, grid: Tiling, batches: Index) -> Tiling:
    """Scratch memory is bounded, whatever the sizes turn out to be."""
    shape, b, size = kernel.shape, kernel.b, itemsize(kernel.a.dtype)
    lanes, rows, tiles, panels = grid.lanes, grid.rows, grid.tiles, grid.panels
    panel_bytes, budget = grid.vectors * cpu.vector_bytes, cpu.l2_bytes * 3 // 8
    assumed = with_numbers(kernel, lambda _: _ASSUMED)
    if any(map(is_open, kernel.depth)):
        depth_axis, steps, resumes = 0, _OPEN_SLAB, True
        slab = _open_slab(kernel, f, steps)
    else:
        depth_axis, length = _choose_slab(assumed, grid.row_axes[-1], panel_bytes, budget)
        slab = length, *kernel.depth[depth_axis + 1 :]
        steps = math.prod(slab)  # type: ignore[arg-type]
        resumes = steps < math.prod(kernel.depth)
    widest = min(max(1, budget // (steps * panel_bytes)), 16 if isinstance(panels, str) else panels)
    strips = max(1, cpu.l2_bytes // 2 // (rows * widest * panel_bytes))
    strips = min(strips, tiles) if isinstance(tiles, int) else strips

    # Threads share out the batch if that is even enough, or else the longer of rows and columns.
    parts = PARTS if cpu.threads > 1 else 1
    uneven = f.both(
        f.compare("ne", f.divide(batches, parts)[1], 0),
        f.compare("slt", batches, f.product([parts, 4])),
    )
    ways = f.choose(uneven, parts, 1)
    by_rows = f.compare("sge", tiles, f.smaller(panels, f.product([parts, 4])))

    def pieces(count: Index, most: Index, ways: Index) -> Index:
        return f.smaller(f.product([f.divide_up(f.divide_up(count, most), ways), ways]), count)

    dense = b.strides[len(shape) - 1] == 1 and not is_open(shape[-1]) and shape[-1] % lanes == 0
    packs = not dense or is_open(b.strides[-1]) or abs(b.strides[-1]) * size > 2 * panel_bytes
    packs, is_far = packs and not kernel.panels, _is_far(kernel, cpu)
    return grid._replace(
        bands=pieces(tiles, strips if resumes else tiles, f.choose(by_rows, ways, 1)),
        blocks=pieces(panels, widest, f.choose(by_rows, 1, ways)),
        widest=widest,
        strips=strips * resumes,
        depth_axis=depth_axis,
        slab=slab,
        steps=steps,
        packs=packs,
        prefetches=is_far,
        looks_ahead=is_far and (packs or bool(kernel.panels)),
        parts=parts,
    )
