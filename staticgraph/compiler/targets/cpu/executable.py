"""Runs a schedule on the host."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np

from staticgraph.compiler.executable import Executable, Rejected, run_reference
from staticgraph.compiler.passes.collectives import final_error, may_stop_after_communicating
from staticgraph.compiler.schedule.build import guard_margin
from staticgraph.compiler.schedule.steps import Buffer, Layout, Reference, Schedule, Step
from staticgraph.ir.spec import Spec
from staticgraph.support.arrays import Array
from staticgraph.support.settings import debugging
from staticgraph_kernels.cpu.host import current_target
from staticgraph_kernels.cpu.jit import source_of
from staticgraph_kernels.cpu.program import ARENA, Launch, Parameter, Program

_WATCHED_BYTE = 0xA5

observers: list[Callable[[Schedule, list[float]], None]] = []
"""Each is told how long every step of a run took, while the runtime is diverted."""


def _base(buffer: Buffer, offset: int = 0) -> tuple[int, int]:
    if buffer.argument is None:
        return ARENA, buffer.offset + offset
    return buffer.argument + 1, offset


class CpuExecutable(Executable):
    """`run` is a native function, which comes back to Python only when something is unusual."""

    def __init__(self, schedule: Schedule) -> None:
        graph, target = schedule.graph, current_target()
        super().__init__(graph)
        self.schedule = schedule
        written = {target for target, _ in graph.writes}
        parameters = [Parameter(node.shape, node.dtype, node in written) for node in graph.inputs]
        parameters += [Parameter(node.shape, node.dtype, True) for node in graph.outputs]
        kernels = [step for step in schedule.steps if not isinstance(step.work, Reference)]
        launches = [Launch(s.work, [_base(*operand) for operand in s.operands]) for s in kernels]
        if debugging("source"):
            for kernel in dict.fromkeys(launch.kernel for launch in launches):
                print(source_of(kernel, target).text, file=sys.stderr)
        program = Program(launches, parameters, schedule.arena_bytes, target, guard_margin())
        self.arena_bytes, self.code_bytes = program.arena_bytes, program.code_bytes
        # Nothing below refers back to this object, so dropping it frees the code at once.
        self._checked = _CheckedRun(schedule, parameters, program, bool(guard_margin()))
        is_native = len(kernels) == len(schedule.steps) and not guard_margin()
        is_native &= self._checked.can_repeat
        self.run = program.builtin(self._checked) if is_native else self._checked  # type: ignore[method-assign,assignment]

    def __str__(self) -> str:
        return str(self.schedule)


class _CheckedRun:
    """The general way to run: it converts arrays, finds an arena and calls references."""

    def __init__(
        self, schedule: Schedule, parameters: list[Parameter], program: Program, watches: bool
    ) -> None:
        self.schedule, self.parameters, self.program = schedule, parameters, program
        self.watches = watches
        self.can_repeat = not may_stop_after_communicating(schedule.steps)
        runs = itertools.groupby(schedule.steps, lambda step: isinstance(step.work, Reference))
        self.stretches = [list(steps) for _, steps in runs]

    def __call__(self, *arrays: Array) -> None:
        self._check(arrays)
        try:
            self._run_on_dense(arrays)
        except Rejected as refusal:
            if self.can_repeat:
                raise
            raise final_error(refusal) from None

    def _run_on_dense(self, arrays: Sequence[Array]) -> None:
        dense = [np.require(np.asarray(array), requirements=["C", "A"]) for array in arrays]
        with self.program.runtime.arena(self.program.arena_bytes) as arena:
            if self.watches:
                dense = self._run_watched(arena, dense)
            elif observers:
                seconds: list[float] = []
                self._run([arena, *dense], seconds)
                for observe in observers:
                    observe(self.schedule, seconds)
            else:
                self._run([arena, *dense])
        for array, copy, parameter in zip(arrays, dense, self.parameters, strict=True):
            if parameter.written and copy is not array:
                array[...] = copy

    def _check(self, arrays: Sequence[Array]) -> None:
        if len(arrays) != len(self.parameters):
            raise TypeError(f"the schedule takes {len(self.parameters)} arrays, not {len(arrays)}")
        extents = []
        for number, (array, (shape, dtype, written)) in enumerate(
            zip(arrays, self.parameters, strict=True)
        ):
            if not isinstance(array, np.ndarray) or (array.shape, array.dtype) != (shape, dtype):
                raise Rejected(f"argument {number} is not a NumPy array of {Spec(shape, dtype)}")
            if written and not array.flags.writeable:
                raise Rejected(f"argument {number} is read-only")
            if array.size:
                extents.append((*np.lib.array_utils.byte_bounds(array), number))
        extents.sort()
        for index, (_, end, low) in enumerate(extents):
            for start, _, high in itertools.islice(extents, index + 1, None):
                if start >= end:
                    break
                changes = self.parameters[low].written or self.parameters[high].written
                if changes and np.shares_memory(arrays[low], arrays[high]):
                    raise Rejected(f"arguments {low} and {high} share memory, and one is written")

    def _run(self, bases: list[Array], seconds: list[float] | None = None) -> None:
        stamps = None if seconds is None else np.zeros((len(self.schedule.steps) + 1, 2), np.int64)
        first = 0
        for steps in self.stretches:
            if isinstance(steps[0].work, Reference):
                durations = [_run_reference(step.work, bases) for step in steps]
            else:
                end = first + len(steps)
                self._walk(bases, first, end, stamps)
                if stamps is not None:
                    durations = (np.diff(stamps[first : end + 1], axis=0) @ (1, 1e-9)).tolist()
                first = end
            if seconds is not None:
                seconds += durations

    def _walk(self, bases: list[Array], first: int, end: int, stamps: Array = None) -> None:
        if not self.program.walk(bases, first, end, stamps):
            raise Rejected("an index is out of range")

    def _run_watched(self, arena: Array, arrays: list[Array]) -> list[Array]:
        """Run step by step on copies, checking the bytes round each buffer that a step uses."""
        margin = guard_margin() or 64
        fenced = [np.full(array.nbytes + 2 * margin, _WATCHED_BYTE, np.uint8) for array in arrays]
        copies = [
            np.ndarray(a.shape, a.dtype, f, margin) for a, f in zip(arrays, fenced, strict=True)
        ]
        for copy, array in zip(copies, arrays, strict=True):
            copy[...] = array
        arena[: self.program.arena_bytes] = 0xFF  # Whatever is read before it is written is NaN.
        bases, number = [arena, *copies], 0
        for step in self.schedule.steps:
            fences = [arena[self.program.arena_bytes - margin : self.program.arena_bytes]]
            for buffer, _ in step.operands:
                memory, start = arena, buffer.offset
                if buffer.argument is not None:
                    memory, start = fenced[buffer.argument], margin
                fences += (
                    memory[start - margin : start],
                    memory[start + buffer.spec.nbytes :][:margin],
                )
            for fence in fences:
                fence[:] = _WATCHED_BYTE
            if isinstance(step.work, Reference):
                _run_reference(step.work, bases)
            else:
                self._walk(bases, number, number := number + 1)
            _require_intact(fences, step)
        return copies


def _require_intact(fences: list[Array], step: Step) -> None:
    if (np.concatenate(fences) != _WATCHED_BYTE).any():
        raise AssertionError(f"a kernel wrote outside its buffers: {step}")


def _view(layout: Layout, bases: list[Array]) -> Array:
    size = layout.dtype.itemsize
    base, offset = _base(layout.buffer, layout.offset * size)
    if 0 in layout.shape:
        return np.empty(layout.shape, layout.dtype)
    strides = [stride * size for stride in layout.strides]
    return np.ndarray(layout.shape, layout.dtype, bases[base], offset, strides)


def _run_reference(step: Reference, bases: list[Array]) -> float:
    """Return the seconds taken."""
    start = time.perf_counter()
    run_reference(step, lambda layout: _view(layout, bases))
    return time.perf_counter() - start
