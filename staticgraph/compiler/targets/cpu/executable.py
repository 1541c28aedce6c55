"""Runs a schedule on the host."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np

from staticgraph.compiler.executable import Executable, Rejected, require_apart
from staticgraph.compiler.passes.pipeline import FINAL, replacing
from staticgraph.compiler.passes.split_k import split_k
from staticgraph.compiler.schedule.build import make_schedule
from staticgraph.compiler.schedule.memory import canary_bytes
from staticgraph.compiler.schedule.steps import (
    Buffer,
    Layout,
    ReferenceCall,
    Schedule,
    final_error,
    may_stop_after_communicating,
)
from staticgraph.compiler.target import Target
from staticgraph.compiler.targets.cpu.transposes import share_transposed_operands
from staticgraph.compiler.targets.cpu.winograd import transform_convolutions
from staticgraph.ir.graph import Graph
from staticgraph.ir.spec import Spec
from staticgraph.support.arrays import Array
from staticgraph.support.settings import debugging
from staticgraph_kernels.cpu.host import converts_float16, current_cpu
from staticgraph_kernels.cpu.jit import text_of
from staticgraph_kernels.cpu.program import ARENA, CpuProgram, Launch, Parameter

_CANARY = 0xA5

observers: list[Callable[[Schedule, list[float]], None]] = []
"""Each is told how long every step of a run took, while the runtime is diverted."""


def _base(buffer: Buffer, offset: int = 0) -> tuple[int, int]:
    if buffer.argument is None:
        return ARENA, buffer.offset + offset
    return buffer.argument + 1, offset


class CpuTarget(Target):
    overlaps_collectives = True

    def __init__(self, threads: int | None = None) -> None:
        threads = threads or current_cpu().threads
        self.dtypes = Target.dtypes if converts_float16() else Target.dtypes - {"f2"}
        self.has_private_caches = threads > 1
        self.early_passes = {
            "winograd": replacing(transform_convolutions),
            "split-k": replacing(lambda graph: split_k(graph, threads)),
        }
        self.late_passes = {"share-transposes": replacing(share_transposed_operands, FINAL)}

    def compile(self, graph: Graph) -> Executable:
        return CpuExecutable(make_schedule(graph, self))


class CpuExecutable(Executable):
    """`run` is a native function, which comes back to Python only when something is unusual."""

    def __init__(self, schedule: Schedule) -> None:
        graph, cpu = schedule.graph, current_cpu()
        super().__init__(graph)
        self.schedule = schedule
        written = {target for target, _ in graph.writes}
        parameters = [Parameter(node.shape, node.dtype, node in written) for node in graph.inputs]
        parameters += [Parameter(node.shape, node.dtype, True) for node in graph.outputs]
        kernels = [step for step in schedule.steps if not isinstance(step.work, ReferenceCall)]
        launches = [Launch(s.work, [_base(*operand) for operand in s.operands]) for s in kernels]
        if debugging("source"):
            for kernel in dict.fromkeys(launch.kernel for launch in launches):
                print(text_of(kernel, cpu).text, file=sys.stderr)
        program = CpuProgram(launches, parameters, schedule.arena_bytes, cpu, canary_bytes())
        self.arena_bytes, self.code_bytes = program.arena_bytes, program.code_bytes
        # Nothing below refers back to this object, so dropping it frees the code at once.
        self._checked = _CheckedRun(schedule, parameters, program, bool(canary_bytes()))
        is_native = len(kernels) == len(schedule.steps) and not canary_bytes()
        is_native &= self._checked.can_repeat
        self.run = program.builtin(self._checked) if is_native else self._checked  # type: ignore[method-assign,assignment]

    def __str__(self) -> str:
        return str(self.schedule)


class _CheckedRun:
    """The general way to run: it converts arrays, finds an arena and calls references."""

    def __init__(
        self,
        schedule: Schedule,
        parameters: list[Parameter],
        program: CpuProgram,
        has_canaries: bool,
    ) -> None:
        self.schedule, self.parameters, self.program = schedule, parameters, program
        self.has_canaries = has_canaries
        self.can_repeat = not may_stop_after_communicating(schedule.steps)
        runs = itertools.groupby(schedule.steps, lambda step: isinstance(step.work, ReferenceCall))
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
            if self.has_canaries:
                dense = self._run_with_canaries(arena, dense)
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
        for number, (array, wanted) in enumerate(zip(arrays, self.parameters, strict=True)):
            if not isinstance(array, np.ndarray) or (array.shape, array.dtype) != wanted[:2]:
                raise Rejected(f"argument {number} is not a NumPy array of {Spec(*wanted[:2])}")
        require_apart(arrays, [parameter.written for parameter in self.parameters])

    def _run(self, bases: list[Array], seconds: list[float] | None = None) -> None:
        stamps = None if seconds is None else np.zeros((len(self.schedule.steps) + 1, 2), np.int64)
        first = 0
        for steps in self.stretches:
            if isinstance(steps[0].work, ReferenceCall):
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

    def _run_with_canaries(self, arena: Array, arrays: list[Array]) -> list[Array]:
        """Run step by step on copies, checking the bytes round each buffer that a step uses."""
        margin = canary_bytes() or 64
        fenced = [np.full(array.nbytes + 2 * margin, _CANARY, np.uint8) for array in arrays]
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
                fence[:] = _CANARY
            if isinstance(step.work, ReferenceCall):
                _run_reference(step.work, bases)
            else:
                self._walk(bases, number, number := number + 1)
            if (np.concatenate(fences) != _CANARY).any():
                raise AssertionError(f"a kernel wrote outside its buffers: {step}")
        return copies


def _view(layout: Layout, bases: list[Array]) -> Array:
    size = layout.dtype.itemsize
    base, offset = _base(layout.buffer, layout.offset * size)
    if 0 in layout.shape:
        return np.empty(layout.shape, layout.dtype)
    strides = [stride * size for stride in layout.strides]
    return np.ndarray(layout.shape, layout.dtype, bases[base], offset, strides)


def _run_reference(step: ReferenceCall, bases: list[Array]) -> float:
    """Return the seconds taken."""
    start = time.perf_counter()
    step.run(lambda layout: _view(layout, bases))
    return time.perf_counter() - start
