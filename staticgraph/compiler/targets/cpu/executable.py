"""Runs a schedule on the host."""

from __future__ import annotations

import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from staticgraph.compiler.executable import Compiled, Executable, Rejected, require_apart
from staticgraph.compiler.passes.pipeline import FINAL, replacing
from staticgraph.compiler.passes.rewriting import Pass
from staticgraph.compiler.passes.split_k import split_k, split_reductions
from staticgraph.compiler.passes.weights import Weights
from staticgraph.compiler.schedule.binding import Binder, Binding
from staticgraph.compiler.schedule.build import Schedule, make_schedule
from staticgraph.compiler.schedule.memory import Arena, canary_bytes
from staticgraph.compiler.schedule.steps import (
    Buffer,
    Layout,
    ReferenceCall,
    Repeat,
    Step,
    final_error,
    may_stop_after_communicating,
)
from staticgraph.compiler.target import Target
from staticgraph.compiler.targets.cpu.attention import fuse_attention
from staticgraph.compiler.targets.cpu.callbacks import ReferenceStep
from staticgraph.compiler.targets.cpu.pairing import pair_operands
from staticgraph.compiler.targets.cpu.panels import pack_for_single_rows, pack_weights
from staticgraph.compiler.targets.cpu.prepacking import pack_before_loops
from staticgraph.compiler.targets.cpu.transposes import share_transposed_operands
from staticgraph.compiler.targets.cpu.winograd import transform_convolutions
from staticgraph.ir.graph import Graph
from staticgraph.ir.sizes import Size, is_symbolic
from staticgraph.ir.spec import Spec
from staticgraph.support.arrays import Array, is_same_dtype
from staticgraph.support.settings import debugging
from staticgraph_kernels.cpu.host import converts_float16, current_cpu
from staticgraph_kernels.cpu.program import (
    ARENA,
    CpuProgram,
    Generator,
    Launch,
    Loop,
    Parameter,
    Table,
)
from staticgraph_kernels.description import Callback

_CANARY = 0xA5

observers: list[Callable[[Schedule, Binding, list[float]], None]] = []
"""Each is told how long every step of a run took, while the runtime is diverted."""


class CpuTarget(Target):
    overlaps_collectives = True
    runs_routines = True
    puts_in_order = True
    fuses_scatters = True

    def __init__(self, threads: int | None = None) -> None:
        threads = threads or current_cpu().threads
        self.dtypes = Target.dtypes if converts_float16() else Target.dtypes - {"f2"}
        self.has_private_caches = threads > 1
        self.early_passes = {
            "attention": replacing(lambda graph: fuse_attention(graph, threads)),
            "winograd": replacing(transform_convolutions),
            "split-k": replacing(lambda graph: split_k(graph, threads)),
        }
        pairing = {"pair-bfloat16": replacing(pair_operands)}
        self.late_passes = {
            "split-reductions": replacing(lambda graph: split_reductions(graph, threads)),
            **(pairing if current_cpu().pair_instruction else {}),
            "share-transposes": replacing(share_transposed_operands, FINAL),
            "prepack": lambda graph: pack_before_loops(graph, current_cpu().vector_bytes),
        }

    def own(self, weights: Weights) -> None:
        rows = functools.partial(pack_for_single_rows, cpu=current_cpu())
        split = self.early_passes["split-k"]
        # Threads can share out a packed weight's panels, so its sum stays whole.
        self.early_passes = {
            **self.early_passes,
            "split-k": lambda graph: graph if weights.are_inputs_of(graph) else split(graph),
            "pack-single-rows": weights.replacing(rows, {}),
        }
        self.late_passes = {
            k: run for k, run in self.late_passes.items() if k != "share-transposes"
        }
        super().own(weights)

    def weight_passes(self, weights: Weights) -> Mapping[str, Pass]:
        pack = functools.partial(pack_weights, cpu=current_cpu())
        return {"pack-weights": weights.replacing(pack, {})}

    def compile(self, graph: Graph, symbols: Sequence[Size] = ()) -> Compiled:
        return CpuCode(make_schedule(graph, self), symbols)


@dataclass(eq=False)
class _Caller:
    """Stands for the address of what runs a reference, which each binding has its own of."""

    call: ReferenceCall


class CpuCode(Compiled):
    def __init__(
        self, schedule: Schedule, symbols: Sequence[Size], generator: Generator | None = None
    ) -> None:
        generator = generator or Generator()
        graph, cpu, arena = schedule.graph, current_cpu(), schedule.arena
        self.schedule, self.margin = schedule, canary_bytes()
        written = {target for target, _ in graph.writes}
        self.parameters = [Parameter(*node.spec, node in written) for node in graph.inputs]
        self.parameters += [Parameter(*node.spec, True) for node in graph.outputs]
        runs = itertools.groupby(schedule.steps, lambda step: isinstance(step.work, ReferenceCall))
        self.stretches = [list(steps) for _, steps in runs]
        self._callers = callers = list[_Caller]()  # A closure that held `self` would be a cycle.
        self.can_repeat = not may_stop_after_communicating(schedule.steps)
        self.is_native = self.can_repeat and not self.margin

        def operand(buffer: Buffer, offset: int) -> tuple[int, Any, int]:
            argument = buffer.argument
            return (ARENA, buffer, offset) if argument is None else (argument + 1, 0, offset)

        def launch(step: Step) -> Launch:
            work, operands = step.work, list(itertools.starmap(operand, step.operands))
            if isinstance(work, Repeat):
                work = Loop(work.length, list(map(launch, work.steps)), work.moves)
            elif isinstance(work, ReferenceCall):
                callers.append(caller := _Caller(work))
                return Launch(Callback(caller), [])
            return Launch(work, operands)

        launches = list(map(launch, schedule.steps))
        if debugging("source"):
            for form in dict.fromkeys(form for form, _ in generator.forms(launches, cpu).values()):
                print(generator.text(form, cpu), file=sys.stderr)
        self.program = CpuProgram(launches, self.parameters, arena, cpu, self.margin, generator)
        self.code_bytes = self.program.code_bytes

        # An unknown is a size, or stands for a buffer's offset, the arena's size or a callback.
        placed = [*arena.spans, arena, *self._callers]
        sizes = [x for x in self.program.unknowns if not isinstance(x, Buffer | Arena | _Caller)]
        places = {unknown: place for place, unknown in enumerate([*placed, *sizes])}
        self._order = np.array([places[unknown] for unknown in self.program.unknowns])
        self._count, self._binder = len(sizes), Binder(symbols, sizes, schedule.bounds, arena)
        self._outputs = [node.spec for node in graph.outputs]
        self._open_outputs = [
            number for number, spec in enumerate(self._outputs) if any(map(is_symbolic, spec.shape))
        ]

    def bind(self, sizes: Sequence[int]) -> Executable:
        binding = self._binder(sizes)
        callbacks = [ReferenceStep(caller.call, binding) for caller in self._callers]
        known = [*binding.plan.offsets, binding.plan.total, *map(id, callbacks)]
        known += binding.values[: self._count]
        table = self.program.table(np.array(known, np.int64)[self._order])
        table.kept = callbacks
        self.arena_bytes = max(self.arena_bytes, table.arena_bytes)
        outputs = self._outputs.copy()
        for number in self._open_outputs:
            outputs[number] = Spec(binding.shape(outputs[number].shape), outputs[number].dtype)
        return CpuExecutable(self, binding, table, outputs)

    def __str__(self) -> str:
        return str(self.schedule)


class CpuExecutable(Executable):
    """`run` is a native function, which comes back to Python only when something is unusual."""

    def __init__(self, code: CpuCode, binding: Binding, table: Table, outputs: list[Spec]) -> None:
        super().__init__(code.schedule.graph, binding.symbols)
        self.schedule, self.outputs = code.schedule, outputs
        self.arena_bytes, self.code_bytes = table.arena_bytes, code.code_bytes
        # Nothing below refers back to this object, so dropping it frees the code at once.
        self._checked = checked = _CheckedRun(code, binding, table)
        self.run = table.builtin(checked) if code.is_native else checked  # type: ignore[method-assign,assignment]

    def __str__(self) -> str:
        return str(self.schedule)


def _of_kernels(steps: list[Step], own: Iterator[float], totals: Iterator[float]) -> list[float]:
    """Return the steps' times, with those of a loop's own steps in place of the loop's."""
    found = []
    for step in steps:
        seconds, work = next(own), step.work
        found += _of_kernels(work.steps, totals, totals) if isinstance(work, Repeat) else [seconds]
    return found


class _CheckedRun:
    """The general way to run: it converts arrays, finds an arena and calls references."""

    def __init__(self, code: CpuCode, binding: Binding, table: Table) -> None:
        self.code, self.binding, self.table = code, binding, table
        self.program, self.schedule = code.program, code.schedule
        self._references: dict[int, ReferenceCall] = {}

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        return [Parameter(self.binding.shape(p.shape), *p[1:]) for p in self.code.parameters]

    def __call__(self, *arrays: Array) -> None:
        self._check(arrays)
        try:
            self._run_on_dense(arrays)
        except Rejected as refusal:
            if self.code.can_repeat:
                raise
            raise final_error(refusal) from None

    def _run_on_dense(self, arrays: Sequence[Array]) -> None:
        dense = [np.require(np.asarray(array), requirements=["C", "A"]) for array in arrays]
        with self.program.runtime.arena(self.table.arena_bytes) as arena:
            if self.code.margin:
                dense = self._run_with_canaries(arena, dense)
            elif observers:
                seconds: list[float] = []
                self._run([arena, *dense], seconds)
                for observe in observers:
                    observe(self.schedule, self.binding, seconds)
            else:
                self._run([arena, *dense])
        for array, copy, parameter in zip(arrays, dense, self.parameters, strict=True):
            if parameter.written and copy is not array:
                array[...] = copy

    def _check(self, arrays: Sequence[Array]) -> None:
        if len(arrays) != len(self.parameters):
            raise TypeError(f"the schedule takes {len(self.parameters)} arrays, not {len(arrays)}")
        for number, (array, wanted) in enumerate(zip(arrays, self.parameters, strict=True)):
            fits = type(array) is np.ndarray and array.shape == wanted.shape
            if not fits or not is_same_dtype(array.dtype, wanted.dtype):
                raise Rejected(f"argument {number} is not a NumPy array of {Spec(*wanted[:2])}")
        if not all(array.flags.c_contiguous for array in arrays[len(self.schedule.graph.inputs) :]):
            raise Rejected("an output is not in C order")
        require_apart(arrays, [parameter.written for parameter in self.parameters])

    def _run(self, bases: list[Array], seconds: list[float] | None = None) -> None:
        stamps = None if seconds is None else np.zeros(self.program.time_words, np.int64)
        first = 0
        for steps in self.code.stretches:
            end = first + len(steps)
            if isinstance(steps[0].work, ReferenceCall):
                durations = [self._run_reference(step.work, bases) for step in steps]
            else:
                self._walk(bases, first, end, stamps)
                if stamps is not None:
                    durations = (np.diff(stamps[first : end + 1]) * 1e-9).tolist()
            first = end
            if seconds is not None:
                seconds += durations
        if seconds is not None and stamps is not None:
            totals = iter((stamps[first + 1 :] * 1e-9).tolist())
            seconds[:] = _of_kernels(self.schedule.steps, iter(seconds), totals)

    def _walk(self, bases: list[Array], first: int, end: int, stamps: Array = None) -> None:
        if not self.table.walk(bases, first, end, stamps):
            raise Rejected("an index is out of range")

    def _run_with_canaries(self, arena: Array, arrays: list[Array]) -> list[Array]:
        """Run step by step on copies, checking the bytes round each buffer that a step uses."""
        margin = self.code.margin
        fenced = [np.full(array.nbytes + 2 * margin, _CANARY, np.uint8) for array in arrays]
        copies = [
            np.ndarray(a.shape, a.dtype, f, margin) for a, f in zip(arrays, fenced, strict=True)
        ]
        for copy, array in zip(copies, arrays, strict=True):
            copy[...] = array
        # Whatever is read or returned before it is written is NaN.
        arena[: self.table.arena_bytes] = 0xFF
        for output in fenced[len(self.schedule.graph.inputs) :]:
            output[:] = 0xFF
        bases = [arena, *copies]
        for number, step in enumerate(self.schedule.steps):
            fences = [arena[self.table.arena_bytes - margin : self.table.arena_bytes]]
            for buffer, _ in step.operands:
                if buffer.argument is None:
                    memory, start = arena, self.binding.offset(buffer)
                else:
                    memory, start = fenced[buffer.argument], margin
                end = start + self.binding.value(buffer.spec.nbytes)
                fences += memory[start - margin : start], memory[end : end + margin]
            for fence in fences:
                fence[:] = _CANARY
            if isinstance(step.work, ReferenceCall):
                self._run_reference(step.work, bases)
            else:
                self._walk(bases, number, number + 1)
            if (np.concatenate(fences) != _CANARY).any():
                raise AssertionError(f"a kernel wrote outside its buffers: {step}")
        return copies

    def _view(self, bases: list[Array], layout: Layout) -> Array:
        if 0 in layout.shape:
            return np.empty(layout.shape, layout.dtype)
        size, argument = layout.dtype.itemsize, layout.buffer.argument
        start = self.binding.offset(layout.buffer) if argument is None else 0
        memory = bases[ARENA if argument is None else argument + 1]
        strides = [stride * size for stride in layout.strides]
        return np.ndarray(layout.shape, layout.dtype, memory, start + layout.offset * size, strides)

    def _run_reference(self, call: ReferenceCall, bases: list[Array]) -> float:
        """Return the seconds taken."""
        start = time.perf_counter()
        if id(call) not in self._references:
            self._references[id(call)] = self.binding.reference(call)
        self._references[id(call)].run(functools.partial(self._view, bases))
        return time.perf_counter() - start
