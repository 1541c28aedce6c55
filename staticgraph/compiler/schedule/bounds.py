"""Proves that no kernel reaches outside its buffers: once, or else for each set of sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from staticgraph.compiler.schedule.steps import ReferenceCall, Repeat, Step, nested_steps
from staticgraph.ir.families import Unsupported
from staticgraph.ir.sizes import is_never_negative, is_symbolic
from staticgraph.ir.verifier import MalformedGraph
from staticgraph.support.arrays import Shape
from staticgraph_kernels.reach import Reach, reaches


class Bounds:
    """`margins` are the numbers that must not be negative, and that no proof covers."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.margins: dict[Any, dict[Shape, Step]] = {}
        """For each, the accesses that need it, by the extents that would make them empty."""
        reaches_of: dict[object, list[Reach]] = {}
        for step in nested_steps(steps):
            for buffer, _ in step.operands:
                self.require(buffer.spec.shape, (), step)
            if isinstance(step.work, ReferenceCall):
                continue  # NumPy checks its views.
            if isinstance(step.work, Repeat):
                self._require_rows(step.work, step)
                continue
            if step.work not in reaches_of:
                reaches_of[step.work] = list(reaches(step.work))
            for operand, first, end, extents, premises in reaches_of[step.work]:
                buffer, offset = step.operands[operand]
                room = offset + first, buffer.spec.nbytes - offset - end
                self.require(extents, (), step)
                self.require((*room, *premises), extents, step)

    def _require_rows(self, loop: Repeat, step: Step) -> None:
        """Its steps stay within its arguments, which have to stay within its operands."""
        self.require([loop.length], (), step)
        places = zip(step.operands, loop.arguments, loop.moves, strict=True)
        for (buffer, offset), argument, (start, stride) in places:
            size = argument.spec.nbytes
            for first in (offset + start, offset + start + (loop.length - 1) * stride):
                if size != 0 and loop.length != 0:
                    room = first, buffer.spec.nbytes - first - size
                    self.require(room, (loop.length, size), step)

    def require(self, margins: Iterable[Any], extents: Shape, step: Step) -> None:
        for margin in margins:
            if is_never_negative(margin) if is_symbolic(margin) else margin >= 0:
                continue
            if not any(map(is_symbolic, (margin, *extents))):
                raise MalformedGraph(f"a kernel would reach outside its buffers: {step}")
            self.margins.setdefault(margin, {})[extents] = step

    def check(self, values: list[int], evaluate: Callable[[Any], int]) -> None:
        """Take the values of the margins."""
        if min(values, default=0) >= 0:
            return
        for accesses, value in zip(self.margins.values(), values, strict=True):
            for extents, step in accesses.items() if value < 0 else ():
                if 0 not in map(evaluate, extents):
                    raise Unsupported(f"at these sizes a kernel would be out of bounds: {step}")
