"""Runs one `Routine` on arrays, with the same code and threads that a schedule would use."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from staticgraph_kernels.cpu.frame import KERNEL, parts_for
from staticgraph_kernels.cpu.host import current_cpu
from staticgraph_kernels.cpu.jit import Library
from staticgraph_kernels.cpu.native import Header, Step
from staticgraph_kernels.cpu.runtime import runtime
from staticgraph_kernels.description import Routine
from staticgraph_kernels.numba.routines import DoesNotCompile, compile_routine, raise_failure
from staticgraph_kernels.tabulating import tabulated

__all__ = ["DoesNotCompile", "Launcher"]

_NO_BASE = (ctypes.c_int64 * 1)()  # So that each operand's offset is its address.


@functools.lru_cache(maxsize=256)
def _loaded(form: Routine) -> tuple[int, Library]:
    code = compile_routine(form, current_cpu())
    library = Library([code])
    return library.address(code.symbol), library


class Launcher:
    """Takes arrays that are aligned, in C order, and of the routine's types."""

    def __init__(self, routine: Routine) -> None:
        form, sizes = tabulated(routine)
        self._routine, (self._address, self._library) = routine, _loaded(form)
        self._function = KERNEL(self._address)
        self._parts = parts_for(routine.cycles, current_cpu())
        self._head = [*sizes[::-1], self._parts]
        self._table = ctypes.c_int64 * (len(self._head) + 2 * len(routine.operands) + 2)

    def __call__(self, arrays: list[np.ndarray]) -> None:
        words, failed = self._head.copy(), ctypes.c_bool()
        for array in arrays:
            words += 0, array.ctypes.data
        table = self._table(*words, 0, ctypes.addressof(failed))
        references = ctypes.addressof(table) + 8 * len(self._head)
        if self._parts == 1:
            self._function(_NO_BASE, references, 0)
        else:
            _share(self._address, references, self._parts)
        if failed.value:
            raise_failure(self._routine, arrays)
            raise IndexError("it fails on a block of rows, though not on all of them together")


def _share(function: int, references: int, parts: int) -> None:
    team = runtime()
    team.grow_team(parts)
    header: Any = (ctypes.c_int64 * (Header.WORDS + Step.WORDS))()
    header[Header.SHARED] = team.shared.ctypes.data
    header[Header.STEPS] = ctypes.addressof(header) + 8 * Header.WORDS
    step = {Step.FUNCTION: function, Step.PARTS: parts, Step.REFERENCES: references}
    for word, value in step.items():
        header[Header.WORDS + word] = value
    team.walk(ctypes.addressof(header), ctypes.addressof(_NO_BASE), 0, 1, None, False)
