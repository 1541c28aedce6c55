"""The calling convention that all CPU kernels share."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.llvm import Function, Index

ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
SYMBOL = "@@kernel@@"
"""Stands for the kernel's name until its digest is known."""
KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
PARTS = "%parts"
"""The number of parts of a kernel with open numbers, which is chosen for each launch."""

# Handing a part to another core, and the data that moves with it, costs about this many cycles.
_CYCLES_PER_PART = 6000


class KernelText(NamedTuple):
    """A kernel's LLVM IR, the most parts that it is cut into, and each part's scratch."""

    text: str
    parts: int = 1
    scratch_bytes: int = 0
    subroutines: Mapping[str, str] = {}
    """The IR of those that it calls, by symbol."""


class TableReader(Function):
    """Loads the words that it names. They lie before `%references`: ... %size1 %size0 %parts."""

    def text(self) -> str:
        head, entry, body = super().text().partition("entry:\n")
        for name, number in sorted(set(re.findall(r"(%parts|%size(\d+))", body))):
            place = f"{name}.at = getelementptr i64, ptr %references, i64 {-2 - int(number or -1)}"
            entry += f"{place}\n{name} = load i64, ptr {name}.at\n"
        return head + entry + body


class Frame(TableReader):
    """`i32 kernel(bases, references, part)`, which returns 0 to let the schedule go on.

    Operand i is `bases[references[2i]] + references[2i + 1]`. Scratch follows the last operand.
    """

    part: Index = "%part"

    def __init__(self) -> None:
        super().__init__(f"i32 @{SYMBOL}(ptr %bases, ptr %references, i64 %part) {ATTRIBUTES}")

    def finish(self) -> None:
        self.do("ret i32 0")

    def operand(self, number: int) -> str:
        base, offset = (
            self.let(f"load i64, ptr {self.advance('%references', 'i8', 2 * number + field)}")
            for field in (0, 1)
        )
        start = self.let(f"load ptr, ptr {self.advance('%bases', 'i8', base)}")
        return self.advance(start, "u1", offset)


def parts_for(cycles: float, cpu: Cpu) -> int:
    """Return how many threads are worth giving to work of about this many cycles."""
    return max(1, min(cpu.threads, int(cycles / _CYCLES_PER_PART)))


def parts_for_each(cycles: np.ndarray, most: np.ndarray) -> np.ndarray:
    return np.maximum(np.minimum(cycles // _CYCLES_PER_PART, most), 1)
