"""A launch: kernels that do not depend on each other, side by side in one grid.

Its parameters are the address of the call block, then a word for each operand. The host fills
the call block for every run, so one recorded launch serves whichever arrays the run is given.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from staticgraph_kernels.cuda import library
from staticgraph_kernels.cuda.contract import emit_contract
from staticgraph_kernels.cuda.loops import choose_teams, emit_loops
from staticgraph_kernels.cuda.thread import Gpu, Thread
from staticgraph_kernels.cuda.tiling import Tile, as_matrices
from staticgraph_kernels.description import Check, Contract, Cumulative, Kernel, ScatterAdd

STOP, SERIAL, ADDRESSES = 0, 1, 16
"""Words of the call block. Kernels write only the first, which has a cache line to itself."""
MAX_WORDS = 4096 // 8
MAX_BLOCKS = 2**31 - 1
_OFFSET_BITS = 44


class Operand(NamedTuple):
    indirect: bool
    """Whether its word is from `argument_word`. Otherwise it is the address."""
    alignment: int


def argument_word(number: int, offset: int) -> int:
    return (ADDRESSES + number) << _OFFSET_BITS | offset


class Part(NamedTuple):
    kernel: Kernel
    operands: tuple[Operand, ...]
    tile: Tile | None = None
    gated: bool = False
    """Whether it does nothing once a check has failed."""


class Launch(NamedTuple):
    parts: tuple[Part, ...]
    words: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def block_count(kernel: Kernel, tile: Tile | None, gpu: Gpu) -> int:
    if isinstance(kernel, Contract):
        assert tile is not None
        return math.prod(tile.grid(as_matrices(kernel)))
    if isinstance(kernel, Cumulative):
        return library.cumulative_blocks(kernel)
    if isinstance(kernel, ScatterAdd):
        return library.scatter_blocks(kernel)
    return 1 if isinstance(kernel, Check) else choose_teams(kernel, gpu).blocks


def grid_size(parts: tuple[Part, ...], gpu: Gpu) -> int:
    blocks = sum(block_count(part.kernel, part.tile, gpu) for part in parts)
    if blocks > MAX_BLOCKS:
        raise ValueError(f"a kernel needs {blocks} blocks, and CUDA allows {MAX_BLOCKS}")
    return blocks


def word_count(parts: tuple[Part, ...]) -> int:
    return 1 + sum(len(part.operands) for part in parts)


def emit_launch(thread: Thread, parts: tuple[Part, ...], gpu: Gpu) -> None:
    call = thread.pointer(thread.word(0))
    first_block, first_word = 0, 1
    for part in parts:
        blocks = block_count(part.kernel, part.tile, gpu)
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
    if isinstance(kernel, Check):
        library.emit_check(thread, pointers, call, thread.advance(call, "i8", SERIAL))
    elif isinstance(kernel, Cumulative):
        thread.narrow = kernel.rows * kernel.width < 2**31
        library.emit_cumulative(thread, kernel, pointers)
    elif isinstance(kernel, ScatterAdd):
        thread.narrow = max(kernel.rows, kernel.updates) * kernel.width < 2**31
        library.emit_scatter_add(thread, kernel, pointers)
    elif isinstance(kernel, Contract):
        assert part.tile is not None
        thread.narrow = max(math.prod(kernel.shape), math.prod(kernel.depth)) < 2**31
        emit_contract(thread, kernel, part.tile, pointers)
    else:
        thread.narrow = math.prod(kernel.shape) < 2**31
        emit_loops(thread, kernel, choose_teams(kernel, gpu), pointers)
