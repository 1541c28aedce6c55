"""Chooses how a contraction is cut up for registers, caches and threads.

A *tile* is `rows` x `vectors` accumulators. A *panel* is one tile's width of columns. A *task* is
a band of tiles by a block of panels; its block of `b` is packed to stay in the L2 cache.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from staticgraph_kernels.body import cycles_per_vector
from staticgraph_kernels.cpu.frame import parts_for
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.description import LONGEST_RUN, Contract, ceil_div, itemsize, reaches

_FMAS_IN_FLIGHT = 8
_L1_WAY_BYTES = 4096


class Tiling(NamedTuple):
    lanes: int
    rows: int
    vectors: int
    row_axis: int
    band_axes: list[int]  # Other axes along which `b` is constant.
    batch_axes: list[int]
    tiles: int
    panels: int
    bands: int
    blocks: int
    depth_axis: int  # The summed axis that is cut into slabs; earlier ones go one at a time.
    slab: int
    packs: bool
    prefetches: bool
    looks_ahead: bool  # Whether tiles prefetch the next block of `b`.
    parts: int


def _step_cycles(rows: int, vectors: int) -> float:
    """Estimate one step along the depth: the slowest of multiplying, loading and latency."""
    loads = rows + vectors
    return (
        max(rows * vectors, loads, _FMAS_IN_FLIGHT, 3 * vectors) + 0.5 + 0.1 * rows + 0.5 * vectors
    )


def _choose_tile(kernel: Contract, row_axes: list[int], cpu: Cpu) -> tuple[int, int, int]:
    size = itemsize(kernel.a.dtype)
    columns = ceil_div(kernel.shape[-1], cpu.lanes(size))
    choices = []
    for axis, vectors in itertools.product(row_axes, range(1, min(columns, 6) + 1)):
        height, pitch = kernel.shape[axis], kernel.a.strides[axis] * size
        most = min((cpu.registers - vectors - 1) // vectors, height, 16)
        if pitch and pitch % _L1_WAY_BYTES == 0:
            most = min(most, 6)  # All the rows fall into one set of the cache.
        whole, rest = divmod(columns, vectors)
        for rows in range(1, most + 1):
            across = whole * _step_cycles(rows, vectors) + (rest and _step_cycles(rows, rest))
            scattered = 1 + 0.03 * (axis != row_axes[-1]) + 0.01 * bool(rest)
            choices.append(
                (ceil_div(height, rows) * across * scattered / height, axis, rows, vectors)
            )
    return min(choices)[1:]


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


def choose_tiling(kernel: Contract, cpu: Cpu) -> Tiling:
    shape, b, size = kernel.shape, kernel.b, itemsize(kernel.a.dtype)
    lanes, budget = cpu.lanes(size), cpu.l2_bytes * 3 // 8
    outer = range(len(shape) - 1)
    row_axes = [axis for axis in outer if not b.strides[axis]]
    batch_axes = [axis for axis in outer if b.strides[axis]]
    row_axis, rows, vectors = _choose_tile(kernel, row_axes, cpu)
    band_axes = [axis for axis in row_axes if axis != row_axis]
    tiles = ceil_div(shape[row_axis], rows) * math.prod(shape[axis] for axis in band_axes)
    panels = ceil_div(shape[-1], lanes * vectors)
    batches = math.prod(shape[axis] for axis in batch_axes)

    panel_bytes = vectors * cpu.vector_bytes
    depth_axis, slab = _choose_slab(kernel, row_axis, panel_bytes, budget)
    steps, depth = slab * math.prod(kernel.depth[depth_axis + 1 :]), math.prod(kernel.depth)
    dense = b.strides[len(shape) - 1] == 1 and shape[-1] % lanes == 0
    compact = abs(b.strides[-1]) * size <= 2 * panel_bytes
    packs = not dense or not (compact or tiles <= 4)

    is_far = len(range(*b.span(shape + kernel.depth))) * size > cpu.l2_bytes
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
        return each * (width * (height * tile_cycles + pack_cycles) + reading_a + moved)

    cuts = []
    for blocks in range(fewest_blocks, min(panels, fewest_blocks + parts) + 1):
        # Between slabs, a task's accumulators wait in scratch memory.
        waiting = tiles * rows * ceil_div(panels, blocks) * panel_bytes * (steps < depth)
        fewest = min(tiles, max(1, ceil_div(waiting, 2 * cpu.l2_bytes)))
        cuts += [(bands, blocks) for bands in range(fewest, min(tiles, fewest + parts) + 1)]
    bands, blocks = min(cuts, key=makespan)
    # Small operands are in the cache already, from the kernels that made them.
    prefetches = sum(end - first for _, first, end in reaches(kernel)) > cpu.l2_bytes
    looks_ahead = packs and is_far
    return Tiling(
        lanes, rows, vectors, row_axis, band_axes, batch_axes, tiles, panels, bands, blocks,
        depth_axis, slab, packs, prefetches, looks_ahead, min(parts, batches * bands * blocks),
    )  # fmt: skip
