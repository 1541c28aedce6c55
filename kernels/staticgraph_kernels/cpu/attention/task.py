"""Where a task finds its operands and its workspace."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.cpu.attention.matrices import Matrices, Matrix
from staticgraph_kernels.cpu.frame import Frame
from staticgraph_kernels.description import Access, Attention
from staticgraph_kernels.llvm import (
    Index,
    constant,
)


class Task:
    """One piece of one matrix of the batch."""

    def __init__(
        self, f: Frame, kernel: Attention, matrices: Matrices, head: Index, indices: list[Index]
    ) -> None:
        self.f, self.kernel, self.matrices = f, kernel, matrices
        self.head, self.indices = head, indices
        regions = kernel.regions()
        per_key, fixed = map(sum, zip(*regions.values(), strict=True))
        assert kernel.workspace is not None
        slot = f.product([f.part, f.affine([(kernel.keys, per_key)], fixed)])
        start = f.advance(f.operand(kernel.workspace.operand), kernel.dtype, slot)
        names = ("scale", "hidden", "counter", "ratio", "gain")
        self.numbers = {x: self._number(given) for x in names if (given := getattr(kernel, x))}
        self._starts = {}
        for name, (per_key, fixed) in regions.items():
            self._starts[name] = start
            start = f.advance(start, kernel.dtype, f.affine([(kernel.keys, per_key)], fixed))

    def given(self, name: str) -> Matrix:
        """Return this task's part of an operand."""
        f, access = self.f, getattr(self.kernel, name)
        *outer, pitch, step = access.strides
        place = f.affine(zip(self.indices, outer, strict=False), access.offset)
        return Matrix(f.advance(f.operand(access.operand), access.dtype, place), pitch, step)

    def own(self, name: str, columns: Any = None) -> Matrix:
        """Return a region of the workspace. Without `columns`, a row is a block long."""
        pitch = self.kernel.block if columns is None else self.kernel.padded(columns)
        return Matrix(self._starts[name], pitch)

    def _number(self, source: Access | bytes) -> Lanes:
        f, lanes = self.f, self.matrices.lanes
        if isinstance(source, bytes):
            dtype = f"f{len(source)}"
            return Lanes(f, constant(np.frombuffer(source, dtype).item(), dtype, lanes))
        start = f.advance(f.operand(source.operand), source.dtype, source.offset)
        return Lanes(f, f.splat(f.load(start, source.dtype, 1), lanes))
