"""A launch: kernels that do not depend on each other, side by side in one grid.

Its parameters are the address of the call block, then a word for each operand. The host fills
the call block for every run, so one recorded launch serves whichever arrays the run is given.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from staticgraph_kernels.cuda import attention, library
from staticgraph_kernels.cuda.contract import emit_contract
from staticgraph_kernels.cuda.loops import choose_teams, emit_loops
from staticgraph_kernels.cuda.thread import THREADS, Gpu, Thread, power_of_two
from staticgraph_kernels.cuda.tiling import Tile, as_matrices
from staticgraph_kernels.description import (
    Attention,
    Check,
    Contract,
    Cumulative,
    Hash,
    Kernel,
    Put,
    ScatterAdd,
    ceil_div,
    results_of,
)
from staticgraph_kernels.tabulating import AnyKernel, open_numbers, with_numbers

GpuKernel = Kernel | Attention

STOP, SERIAL, ADDRESSES = 0, 1, 16
"""Words of the call block. Kernels write only the first, which has a cache line to itself."""
MAX_WORDS = 4096 // 8
MAX_BLOCKS = 2**31 - 1
MOST_OPEN_POINTS = 2**30
"""Kernels with open numbers divide in 32 bits."""
_OFFSET_BITS = 44
_OPEN_BLOCKS = 16


class Operand(NamedTuple):
    indirect: bool
    """Whether its word is from `argument_word`. Otherwise it is the address."""
    alignment: int


def argument_word(number: int, offset: int) -> int:
    return (ADDRESSES + number) << _OFFSET_BITS | offset


class Part(NamedTuple):
    kernel: GpuKernel
    operands: tuple[Operand, ...]
    tile: Tile | None = None
    gated: bool = False
    """Whether it does nothing once a check has failed."""
    likely: GpuKernel | None = None
    """If the kernel has open numbers, `assumed` of it. Their table is then its last operand."""

    def blocks(self, gpu: Gpu) -> int:
        blocks = block_count(self.likely or self.kernel, self.tile, gpu)
        # A recording fixes the grid, so there are spare blocks for larger sizes.
        return min(4 * blocks, _OPEN_BLOCKS * gpu.processors) if self.likely else blocks


class Launch(NamedTuple):
    parts: tuple[Part, ...]
    words: tuple[int, ...]


def assumed(kernel: AnyKernel) -> AnyKernel:
    """Return a kernel with round guesses for its open numbers. They are odd: nothing is aligned."""
    return with_numbers(kernel, lambda n: power_of_two(abs(getattr(n, "typical", 2))) + 1)


@functools.lru_cache(maxsize=1024)
def block_count(kernel: GpuKernel, tile: Tile | None, gpu: Gpu) -> int:
    if isinstance(kernel, Contract):
        assert tile is not None
        return math.prod(tile.grid(as_matrices(kernel)))
    if isinstance(kernel, Attention):
        return attention.block_count(kernel)
    if isinstance(kernel, Cumulative):
        return library.cumulative_blocks(kernel)
    if isinstance(kernel, ScatterAdd):
        return library.scatter_blocks(kernel)
    if isinstance(kernel, Put | Hash):
        return ceil_div(math.prod(results_of(kernel)), THREADS)
    return 1 if isinstance(kernel, Check) else choose_teams(kernel, gpu).blocks


def grid_size(parts: tuple[Part, ...], gpu: Gpu) -> int:
    blocks = sum(part.blocks(gpu) for part in parts)
    if blocks > MAX_BLOCKS:
        raise ValueError(f"a kernel needs {blocks} blocks, and CUDA allows {MAX_BLOCKS}")
    return blocks


def word_count(parts: tuple[Part, ...]) -> int:
    return 1 + sum(len(part.operands) for part in parts)


def emit_launch(thread: Thread, parts: tuple[Part, ...], gpu: Gpu) -> None:
    call = thread.pointer(thread.word(0))
    first_block, first_word = 0, 1
    for part in parts:
        thread.launched = blocks = part.blocks(gpu)
        thread.block = thread.affine([(thread.launch_block, 1)], -first_block)
        with thread.when(thread.compare("ult", thread.block, blocks)):
            numbered = enumerate(part.operands, first_word)
            pointers = [_pointer(thread, call, thread.word(n), operand) for n, operand in numbered]
            thread.await_earlier_launches()
            passed = None
            if part.gated:
                stop = thread.let(f"load volatile i64, ptr {call}, align 8")
                passed = thread.compare("eq", stop, 0)
            with thread.when(passed):
                _emit_part(thread, part, pointers, call, gpu)
        first_block, first_word = first_block + blocks, first_word + len(part.operands)


def _pointer(thread: Thread, call: str, word: str, operand: Operand) -> str:
    if operand.indirect:
        entry = thread.advance(call, "i8", thread.let(f"lshr i64 {word}, {_OFFSET_BITS}"))
        start = thread.let(f"load i64, ptr {entry}, align 8")
        offset = thread.let(f"and i64 {word}, {2**_OFFSET_BITS - 1}")
        word = thread.let(f"add i64 {start}, {offset}")
    pointer = thread.pointer(word)
    thread.alignments[pointer] = operand.alignment
    return pointer


def _emit_part(thread: Thread, part: Part, pointers: list[str], call: str, gpu: Gpu) -> None:
    kernel, thread.shared_in_use = part.kernel, 0
    likely: Any = part.likely or kernel
    if part.likely:
        *pointers, table = pointers
        words = {
            name: thread.let(f"load i64, ptr {thread.advance(table, 'i8', number)}, align 8")
            for number, name in enumerate(open_numbers(kernel))
        }
        kernel = with_numbers(kernel, words.get)
    thread.narrow = bool(part.likely) or max(points_of(kernel), default=0) < 2**31
    if isinstance(kernel, Check):
        library.emit_check(thread, pointers, call, thread.advance(call, "i8", SERIAL))
    elif isinstance(kernel, Cumulative):
        library.emit_cumulative(thread, kernel, pointers)
    elif isinstance(kernel, ScatterAdd):
        library.emit_scatter_add(thread, kernel, likely, pointers)
    elif isinstance(kernel, Put):
        library.emit_put(thread, kernel, pointers)
    elif isinstance(kernel, Hash):
        library.emit_hash(thread, kernel, pointers)
    elif isinstance(kernel, Attention):
        attention.emit_attention(thread, kernel, pointers)
    elif isinstance(kernel, Contract):
        assert part.tile is not None
        emit_contract(thread, kernel, likely, part.tile, pointers)
    else:
        emit_loops(thread, kernel, choose_teams(likely, gpu), pointers)


def points_of(kernel: GpuKernel) -> list[Any]:
    """Return the counts that a kernel's flat indices run up to."""
    if isinstance(kernel, ScatterAdd):
        return [kernel.rows * kernel.width, kernel.updates * kernel.width]
    if isinstance(kernel, Cumulative):
        return [kernel.rows * kernel.width]
    if isinstance(kernel, Put):
        return [math.prod(results_of(kernel)), math.prod(kernel.rows)]
    if isinstance(kernel, Attention):
        return [math.prod(kernel.batch) * length for length in (kernel.queries, kernel.keys)]
    if isinstance(kernel, Hash):
        return [kernel.slots]
    depth = kernel.depth if isinstance(kernel, Contract) else ()
    return [] if isinstance(kernel, Check) else [math.prod(kernel.shape), math.prod(depth)]
