"""What a CUDA kernel is written against: its place in the grid, barriers, shuffles, shared memory.

`ptx.py` gives these their meaning on a GPU, and `emulator.py` on the host.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from staticgraph_kernels import elementwise
from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.body import BodyEmitter, Point
from staticgraph_kernels.description import Access, ceil_div, is_open, itemsize
from staticgraph_kernels.llvm import Function, Index, Vector, memory_dtype, vector_type

THREADS = 256
"""In every block, so that any kernels can share a launch."""
WARP = 32
SHARED_BYTES = 48 << 10
ALIGNMENT = 16
"""Of the widest load, and so of every array that kernels are given."""


class Gpu(NamedTuple):
    """All that shapes a kernel's code, besides its description."""

    capability: int = 90
    processors: int = 132
    follows_cupy: bool = True
    """Whether eager mode is CuPy, with CUDA's rules at the edges. If emulated, it is NumPy."""

    @property
    def multiplies_bfloat16(self) -> bool:
        return self.capability >= 80

    @property
    def overlaps_launches(self) -> bool:
        """Tell whether a kernel can start up while the one before it still runs."""
        return self.capability >= 90


def power_of_two(count: int) -> int:
    """Return the lowest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


class Thread(Function):
    """One thread's code. All threads of a block must reach each barrier, shuffle and ballot."""

    index: Index
    """Within the block."""
    launch_block: Index
    shared_start: str

    def __init__(self, header: str, gpu: Gpu) -> None:
        super().__init__(header)
        self.gpu, self.follows_cupy = gpu, gpu.follows_cupy
        self.block: Index = 0
        """Among the blocks of the kernel that is being written."""
        self.launched = 1
        """How many of those there are."""
        self.narrow = False
        """Whether all its indices fit in 32 bits."""
        self.alignments: dict[str, int] = {}
        self.shared_bytes = self.shared_in_use = 0

    def word(self, number: int) -> str:
        """Return one of the launch's 64-bit parameters."""
        raise NotImplementedError

    def pointer(self, address: str) -> str:
        """Return the pointer to an address in global memory."""
        raise NotImplementedError

    def await_earlier_launches(self) -> None:
        """Nothing that a kernel writes may be touched before this."""

    def barrier(self) -> None:
        raise NotImplementedError

    def exchange(self, bits: str, mask: int) -> str:
        """Return the i32 that the thread `index ^ mask` of this warp passed."""
        raise NotImplementedError

    def ballot(self, condition: str) -> str:
        """Return an i32 with a bit for each thread of this warp whose condition holds."""
        raise NotImplementedError

    @contextlib.contextmanager
    def blocks(self, count: Index) -> Iterator[None]:
        """Run the body for each of `count` blocks. If that is open, those launched take turns."""
        if isinstance(count, int) and count == self.launched:
            yield
            return
        with self.loop(self.block, count, self.launched) as self.block:
            yield
            if self.shared_in_use:
                self.release_shared()

    def shared(self, size: int) -> str:
        """Return a new stretch of shared memory. When it runs out, earlier ones are given up."""
        assert size <= SHARED_BYTES
        if self.shared_in_use + size > SHARED_BYTES:
            self.release_shared()
        start = self.advance(self.shared_start, "u1", self.shared_in_use)
        self.shared_in_use += ceil_div(size, ALIGNMENT) * ALIGNMENT
        self.shared_bytes = max(self.shared_bytes, self.shared_in_use)
        return start

    def release_shared(self) -> None:
        self.barrier()
        self.shared_in_use = 0

    def divide(self, index: Index, divisor: Index) -> tuple[Index, Index]:
        if isinstance(index, int) or divisor == 1 or not self.narrow:
            return super().divide(index, divisor)
        short = self.let(f"trunc i64 {index} to i32")
        divisor = self.let(f"trunc i64 {divisor} to i32") if is_open(divisor) else divisor
        quotient, rest = (self.let(f"{op} i32 {short}, {divisor}") for op in ("udiv", "urem"))
        return self.let(f"zext i32 {quotient} to i64"), self.let(f"zext i32 {rest} to i64")

    def clamp(self, index: Index, last: Index, highest: Index) -> tuple[Index, str | None]:
        """Return an index limited to `last`, and whether it was within it (None: it must be)."""
        if isinstance(highest, int) and isinstance(last, int) and highest <= last:
            return index, None
        return self.smaller(index, last), self.compare("sle", index, last)

    def select(self, condition: str | None, value: Vector, otherwise: Vector) -> Vector:
        if condition is None:
            return value
        text = self.let(f"select i1 {condition}, {value}, {otherwise}")
        return Vector(text, value.dtype, value.lanes)

    def aligned(self, start: str, dtype: str, elements: Index, lanes: int) -> str:
        """Return the address of a vector that is known to lie on a multiple of its size."""
        pointer = self.advance(start, dtype, elements)
        self.alignments[pointer] = min(ALIGNMENT, lanes * itemsize(dtype))
        return pointer

    def load(self, pointer: str, dtype: str, lanes: int) -> Vector:
        alignment = self.alignments.get(pointer, itemsize(dtype))
        text = self.let(f"load {vector_type(dtype, lanes)}, ptr {pointer}, align {alignment}")
        return Vector(text, dtype, lanes)

    def store(self, pointer: str, value: Vector) -> None:
        alignment = self.alignments.get(pointer, itemsize(value.dtype))
        self.do(f"store {value}, ptr {pointer}, align {alignment}")

    def register(self, value: Vector) -> Register:
        register = Register(self, self.variable(value.type), value.dtype, value.lanes)
        register.set(value)
        return register

    def join(self, pieces: Sequence[Vector]) -> Vector:
        """Concatenate a power of two of equal vectors."""
        while len(pieces) > 1:
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [self.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
        return pieces[0]

    def fold(self, op: str, values: Sequence[Vector]) -> Vector:
        """Combine a power of two of values, in pairs."""
        while len(values) > 1:
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [elementwise.apply(self, op, pair[0].dtype, pair) for pair in pairs]
        return values[0]

    def combine(self, op: str, values: Vector, spacing: int, count: int) -> Vector:
        """Combine the values of `count` threads that lie `spacing` apart. Each gets the result."""
        while count > 1 and spacing < WARP:
            values = self.fold(op, [values, self._swapped(values, spacing)])
            spacing, count = 2 * spacing, count // 2
        if count == 1:
            return values
        dtype, lanes = memory_dtype(values.dtype), values.lanes
        board = self.shared(THREADS * lanes * itemsize(dtype))
        mine = self.aligned(board, dtype, self.affine([(self.index, lanes)]), lanes)
        self.store(mine, elementwise.apply(self, "cast", dtype, [values]))
        self.barrier()
        first = self.let(f"and i64 {self.index}, {~(spacing * (count - 1))}")
        places = [self.affine([(first, lanes)], i * spacing * lanes) for i in range(count)]
        found = [self.load(self.aligned(board, dtype, at, lanes), dtype, lanes) for at in places]
        return self.fold(op, [elementwise.apply(self, "cast", values.dtype, [x]) for x in found])

    def _swapped(self, value: Vector, mask: int) -> Vector:
        """Return the one-lane value of the thread `index ^ mask`."""
        whole = "b1" if value.dtype == "b1" else f"u{itemsize(value.dtype)}"
        bits = elementwise.cast(Lanes(self, value).convert("bitcast", whole), "u8")

        def swapped(half: Lanes) -> Lanes:
            other = self.exchange(self.lane(elementwise.cast(half, "u4").vector), mask)
            return elementwise.cast(Lanes(self, self.from_scalar(other, "u4")), "u8")

        result = swapped(bits) | (swapped(bits >> 32) << 32) if whole == "u8" else swapped(bits)
        return elementwise.cast(result, whole).convert("bitcast", value.dtype).vector


class Register(NamedTuple):
    """A value that loops and branches may change."""

    thread: Thread
    slot: str
    dtype: str
    lanes: int

    def get(self) -> Vector:
        text = self.thread.let(f"load {vector_type(self.dtype, self.lanes)}, ptr {self.slot}")
        return Vector(text, self.dtype, self.lanes)

    def set(self, value: Vector) -> None:
        self.thread.do(f"store {value}, ptr {self.slot}")


class AlignedEmitter(BodyEmitter):
    """Notes each address's alignment, without which a GPU splits a vector into single loads.

    A point's last index must be a multiple of its lanes.
    """

    function: Thread

    def address(self, point: Point, access: Access) -> str:
        size, alignments = itemsize(access.dtype), self.function.alignments
        offset, *strides = (1 if is_open(n) else n for n in (access.offset, *access.strides))
        moves = [offset, *strides[:-1], *(stride * point.lanes for stride in strides[-1:])]
        start = alignments.get(self.pointers[access.operand], size)
        pointer = super().address(point, access)
        alignments.setdefault(pointer, math.gcd(start, *(move * size for move in moves)))
        return pointer
