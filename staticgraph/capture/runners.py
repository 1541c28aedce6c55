"""An executable with the arrays for its outputs, which are used again once nobody holds them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph import compiler
from staticgraph.capture import cpython
from staticgraph.capture.tracing.trace import ScalarInputs
from staticgraph.capture.verification import Verified
from staticgraph.ir.families import Numbers
from staticgraph.ir.interpreter import interpret
from staticgraph.support.arrays import Array
from staticgraph.support.settings import debugging


class Spares:
    """Two arrays for each output, as the caller often holds one while the next is computed."""

    def __init__(self, count: int) -> None:
        self.recent: list[Array] = [None] * count
        self.older: list[Array] = [None] * count
        self.are_kept = cpython.can_reuse_arrays() and not debugging("no-reuse")

    def forget(self) -> None:
        self.recent[:] = self.older[:] = [None] * len(self.recent)


class Runner:
    """A schedule at one set of sizes. Those of a family share their code and their `spares`."""

    def __init__(self, executable: compiler.Executable, numbers: Numbers, code: Any) -> None:
        self.executable = Verified(executable) if debugging("verify") else executable
        self.numbers, self.code = numbers, code
        self.scalars: ScalarInputs = code.scalars
        self.spares: Spares = code.spares
        self._shapes = [spec.shape for spec in executable.outputs]

    def outputs(self) -> list[Array]:
        """Return an array for each output. Holding it keeps other threads from taking it too."""
        recent, taken = self.spares.recent, []
        for index, shape in enumerate(self._shapes):
            taken.append(recent[index])
            if not _is_unused(taken, shape):
                taken[-1] = self.spare(index)
        return taken

    def spare(self, index: int) -> Array:
        """Return an array for an output whose most recent one is still in use."""
        spares, taken = self.spares, [self.spares.older[index]]
        array = (
            taken[0] if _is_unused(taken, self._shapes[index]) else self.executable.allocate(index)
        )
        # CuPy can make an array from a bare pointer, which no reference count shows.
        if spares.are_kept and type(array) is np.ndarray:
            spares.older[index], spares.recent[index] = spares.recent[index], array
        return array

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], has_run: list[None]) -> None:
        """Run it, and add to `has_run` before an interrupt that came meanwhile is delivered."""
        try:
            has_run.extend(itertools.starmap(self.executable.run, [(*inputs, *outputs)]))
        except compiler.Rejected:
            self.spares.forget()  # One may have been reshaped or locked while it was handed out.
            raise

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = self.outputs()
        try:
            self.run(inputs, outputs, [])
        except compiler.Rejected:
            return interpret(self.executable.graph, inputs)
        return outputs


def _is_unused(taken: list[Array], shape: tuple[int, ...]) -> bool:
    """Tell whether only the spares and this list hold its last array."""
    return taken[-1] is not None and cpython.holders(taken, -1) == 2 and taken[-1].shape == shape
