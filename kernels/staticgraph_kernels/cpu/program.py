"""A list of kernel launches, linked into the tables that native code walks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.cpu.jit import Library, compile_kernels
from staticgraph_kernels.cpu.native import Argument, Header, Step
from staticgraph_kernels.cpu.runtime import runtime
from staticgraph_kernels.description import Kernel

ARENA = 0
"""The base that stands for the arena. Argument i is base i + 1."""


class Launch(NamedTuple):
    kernel: Kernel
    operands: Sequence[tuple[int, int]]  # A base and a byte offset each.


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    written: bool


def _table(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, list[int]]:
    """Return rows of any lengths in one array, and the address of each."""
    words = np.array([word for row in rows for word in row], np.int64)
    starts = np.cumsum([0, *map(len, rows)])[:-1]
    return words, (words.ctypes.data + 8 * starts).tolist()


class CpuProgram:
    """Scratch memory follows the `buffer_bytes` that the launches address in the arena."""

    def __init__(
        self,
        launches: Sequence[Launch],
        parameters: Sequence[Parameter],
        buffer_bytes: int,
        cpu: Cpu,
        margin: int = 0,
    ) -> None:
        self.runtime = runtime()
        kernels = compile_kernels((launch.kernel for launch in launches), cpu)
        self._library = Library(kernels.values())
        addresses = {code: self._library.address(code.symbol) for code in kernels.values()}
        codes = [kernels[launch.kernel] for launch in launches]
        self.parts = [code.parts for code in codes]
        self.code_bytes = sum(len(code.code) for code in addresses)
        scratch = max((code.parts * code.scratch_bytes for code in codes), default=0)
        self.arena_bytes = buffer_bytes + scratch + margin

        operands = [[*launch.operands, (ARENA, buffer_bytes)] for launch in launches]
        self._references, starts = _table([[w for pair in row for w in pair] for row in operands])
        self._steps = np.zeros((len(launches), Step.WORDS), np.int64)
        self._steps[:, Step.FUNCTION] = [addresses[code] for code in codes]
        self._steps[:, Step.PARTS] = self.parts
        self._steps[:, Step.REFERENCES] = starts

        self._shapes, starts = _table([parameter.shape for parameter in parameters])
        self._arguments = np.zeros((len(parameters), Argument.WORDS), np.int64)
        for row, (shape, dtype, written), start in zip(
            self._arguments, parameters, starts, strict=True
        ):
            nbytes = int(np.prod(shape)) * dtype.itemsize
            row[:-1] = ord(dtype.kind), dtype.itemsize, len(shape), start, nbytes, written

        self._header = header = np.zeros(Header.WORDS, np.int64)
        header[Header.ARGUMENTS], header[Header.STEP_COUNT] = len(parameters), len(launches)
        header[Header.DESCRIPTIONS] = self._arguments.ctypes.data
        header[Header.STEPS] = self._steps.ctypes.data
        header[Header.THREADED] = max(self.parts, default=1) > 1
        header[Header.ARENA_BYTES] = self.arena_bytes
        header[Header.SHARED] = self.runtime.shared.ctypes.data
        self.runtime.needs[self] = self.arena_bytes
        self.runtime.release_oversized_arenas()
        self.runtime.grow_team(max(self.parts, default=1))

    def builtin(self, otherwise: Callable[..., None]) -> Callable[..., None]:
        """Return a function of the arrays that runs every launch in one native call.

        It hands the call to `otherwise`, having written nothing, if an array is not exactly as
        compiled for, if no arena is free, or if an index check stops it.
        """
        return self.runtime.builtin(self._header, otherwise, self)

    def walk(
        self, bases: Sequence[np.ndarray], first: int, end: int, times: np.ndarray | None = None
    ) -> bool:
        """Run some launches on arrays that the caller has checked. False: an index is bad."""
        table = np.array([base.ctypes.data for base in bases], np.uint64)
        stamps = None if times is None else times.ctypes.data
        return not self.runtime.walk(
            self._header.ctypes.data, table.ctypes.data, first, end, stamps, False
        )
