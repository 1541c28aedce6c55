"""A graph's device part, compiled: its waves, its call block and its recordings."""

from __future__ import annotations

import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.compiler.executable import Rejected
from staticgraph.compiler.passes.pipeline import replacing
from staticgraph.compiler.schedule.binding import Binder, Binding
from staticgraph.compiler.schedule.bounds import Bounds
from staticgraph.compiler.schedule.build import make_schedule
from staticgraph.compiler.schedule.memory import Arena, lifetimes
from staticgraph.compiler.schedule.steps import (
    Buffer,
    Layout,
    ReferenceCall,
    Repeat,
    Step,
    may_stop_after_communicating,
)
from staticgraph.compiler.target import Target
from staticgraph.compiler.targets.cuda.attention import fuse_attention
from staticgraph.compiler.targets.cuda.tasks import Task
from staticgraph.compiler.targets.cuda.waves import (
    Wave,
    launch_count,
    stages_of,
    waves_for,
    writes_argument,
)
from staticgraph.ir.graph import Graph
from staticgraph.ir.printing import format_bytes
from staticgraph.ir.sizes import Size
from staticgraph.support.aligned import CACHE_LINE
from staticgraph.support.arrays import Array
from staticgraph.support.settings import allows_tf32, debugging
from staticgraph_kernels.cuda import launch
from staticgraph_kernels.cuda.blas import Gemm, GemmCall
from staticgraph_kernels.cuda.device import Command, Device
from staticgraph_kernels.cuda.launch import GpuKernel
from staticgraph_kernels.cuda.ptx import ptx_of
from staticgraph_kernels.cuda.thread import ALIGNMENT
from staticgraph_kernels.description import Check, ceil_div
from staticgraph_kernels.tabulating import open_numbers, tabulated, with_numbers

_SPINS = 2000
_BLOCK_ALIGNMENT = 256
_MOST_LAUNCHES = 20_000

Places = Mapping[Buffer, tuple[Buffer, int]]
"""Where a loop's arguments lie in one pass."""
Stretch = tuple[Any, range]


class _Scheduling(Target):
    def __init__(self) -> None:
        self.early_passes = {"attention": replacing(fuse_attention)}


class _DrivenLoop(NamedTuple):
    step: Step
    stretches: list[Stretch]


class _LooseProduct(NamedTuple):
    """A call of cuBLAS whose sizes or addresses change, so that no recording can hold it."""

    step: Step
    multiply: Callable[[GemmCall], None]


class CudaProgram:
    """The graph's last `sent` inputs lie in the call block. Its other arguments are `bound`.

    With `symbols`, the call block also holds the open numbers and each buffer's address, so one
    recording serves all sizes.
    """

    def __init__(self, graph: Graph, sent: int, device: Device, symbols: Sequence[Size]) -> None:
        self.device, gpu, tf32 = device, device.gpu, allows_tf32()
        steps = make_schedule(graph, _Scheduling()).steps
        self.can_repeat = not may_stop_after_communicating(steps)
        self.waves = waves_for(steps, gpu, tf32)
        steps = [step for stage in stages_of(self.waves) for step in stage]
        # Buffers are placed again, now that a wave's are all in use at once.
        arena = Arena(lifetimes(stages_of(self.waves)))
        planned, movable = (0, list(arena.spans)) if symbols else (arena.plan.total, [])
        self._block_start = ceil_div(planned, _BLOCK_ALIGNMENT) * _BLOCK_ALIGNMENT
        self.checks = sum(isinstance(step.work, Check) for step in steps)
        self.has_references = any(isinstance(step.work, ReferenceCall) for step in steps)

        opened = [s for s in steps if isinstance(s.work, GpuKernel) and open_numbers(s.work)]
        bounds = Bounds(
            task.step for w in self.waves for task in w if type(task.step.work) is not Gemm
        )
        numbers: list[Any] = []
        self._tables: dict[GpuKernel, int] = {}
        for step in opened:
            bounds.require(
                [launch.MOST_OPEN_POINTS - n for n in launch.points_of(step.work)], (), step
            )
            if step.work not in self._tables:
                self._tables[step.work] = len(numbers)
                numbers += open_numbers(step.work)
        for step in steps:
            if type(gemm := step.work) is Gemm:  # cuBLAS refuses a pitch of 0.
                bounds.require([n - 1 for n in (gemm.batch, gemm.m, gemm.n, gemm.k)], (), step)
                numbers += [n for n in open_numbers(gemm) if n not in numbers]  # type: ignore[arg-type]
        self.binder = Binder(symbols, numbers, bounds, arena)

        nodes = (*graph.inputs, *graph.outputs)
        in_block = range(len(graph.inputs) - sent, len(graph.inputs))
        bound = [number for number in range(len(nodes)) if number not in in_block]
        self._slots = {number: slot for slot, number in enumerate(bound)}
        self._buffer_slots = {buffer: slot for slot, buffer in enumerate(movable, len(bound))}
        self._first_number = launch.ADDRESSES + len(bound) + len(movable)
        # A recording holds every pass of its loops, unless they are too many or may change.
        self._drives_loops = bool(symbols) or launch_count(self.waves) > _MOST_LAUNCHES
        loops = [s.work for s in steps if isinstance(s.work, Repeat) and self._drives_loops]
        moving = dict.fromkeys(argument for loop in loops for argument in loop.arguments)
        end = self._first_number + len(numbers)
        self._loop_slots = {b: slot for slot, b in enumerate(moving, end - launch.ADDRESSES)}
        table_end = size = 8 * (end + len(moving))
        self._offsets: dict[int, int] = {}
        for number in in_block:
            nbytes = nodes[number].spec.nbytes
            alignment = CACHE_LINE if nodes[number].size > 1 else nodes[number].dtype.itemsize
            self._offsets[number] = size = ceil_div(size, alignment) * alignment
            size += nbytes
        block = np.zeros(size, np.uint8)
        self._words = block[:table_end].view(np.int64).data
        self._per_size = block[:table_end].view(np.int64)[launch.ADDRESSES + len(bound) : end]
        self.addresses = self._words[launch.ADDRESSES :][: len(bound)]
        """Of the bound arguments, for the caller to set."""
        self.sent = [
            np.ndarray(nodes[number].shape, nodes[number].dtype, block, offset)
            for number, offset in self._offsets.items()
        ]
        self._queue = queue = device.queue(self._block_start, block, self.checks)
        self._verdicts, self._serial = queue.verdicts.data, 0
        self._memory = queue.arena
        self._checks_placed = 0
        self._hosted = (ReferenceCall, *[Repeat] * self._drives_loops, *[Gemm] * bool(symbols))
        self._stretches = self._record(self.waves)
        # A reference may read the call block, which only a submission sends.
        if self.has_references and isinstance(self._stretches[0][0], ReferenceCall):
            self._stretches.insert(0, (self._queue.record([]), range(0)))
        self.arena_bytes, self.code_bytes = self._block_start + size, queue.code_bytes

    def select(self, binding: Binding) -> None:
        """Take these sizes for the runs that follow, the first of which must upload."""
        self.binding, count = binding, len(self._buffer_slots)
        if count and (self._memory is self._queue.arena or self._memory.size < binding.plan.total):
            while not self._queue.is_idle():  # Earlier runs may still use the smaller one.
                time.sleep(0)
            self._memory = self._queue.replace_spare(binding.plan.total)
            self.arena_bytes = self._queue.arena.size + self._memory.size
        start = self.device.address(self._memory)
        self._per_size[:count] = [start + offset for offset in binding.plan.offsets[:count]]
        self._per_size[count:] = binding.values[: len(self._per_size) - count]

    def _record(self, all_waves: Sequence[Wave]) -> list[Stretch]:
        """Return what the host runs, and recordings with their checks."""
        stretches: list[Stretch] = []
        runs = itertools.groupby(
            all_waves, lambda wave: isinstance(wave[0].step.work, self._hosted)
        )
        for are_hosted, waves in runs:
            first = self._checks_placed
            if not are_hosted:
                recording = self._queue.record(list(self._commands(waves, {})))
                stretches.append((recording, range(first, self._checks_placed)))
                continue
            for ((step, _, inner),) in waves:
                work = step.work
                if isinstance(work, Repeat):
                    work = _DrivenLoop(step, self._record(inner))
                elif isinstance(work, Gemm):
                    work = _LooseProduct(step, self._queue.multiplier())
                stretches.append((work, range(0)))
        return stretches

    def _commands(self, waves: Iterable[Wave], places: Places) -> Iterator[Command]:
        for wave in waves:
            step, _, inner = wave[0]
            if not isinstance(loop := step.work, Repeat):
                yield self._command(wave, places)
                continue
            operands = [_placed(*operand, places) for operand in step.operands]
            for t in range(loop.length):
                rows = zip(operands, loop.moves, strict=True)
                moved = [(b, offset + start + t * stride) for (b, offset), (start, stride) in rows]
                yield from self._commands(inner, dict(zip(loop.arguments, moved, strict=True)))

    def _address(self, buffer: Buffer, offset: int) -> int:
        """Return where an operand lies in the present run."""
        slot, offset = self._slot(buffer), self.binding.value(offset)
        if slot is None:
            return self._word(buffer, offset)[1]
        return self._words[launch.ADDRESSES + slot] + offset

    def _slot(self, buffer: Buffer) -> int | None:
        """Return the place of a buffer's address in the call block, unless that never changes."""
        if buffer in self._loop_slots:
            return self._loop_slots[buffer]
        if buffer.argument is None:
            return self._buffer_slots.get(buffer)
        return self._slots.get(buffer.argument)

    def _in_arena(self, buffer: Buffer) -> int | None:
        if buffer.argument is None:
            return None if buffer in self._buffer_slots else buffer.offset
        offset = self._offsets.get(buffer.argument)
        return None if offset is None else self._block_start + offset

    def _word(self, buffer: Buffer, offset: int) -> tuple[launch.Operand, int]:
        if (slot := self._slot(buffer)) is not None:
            word = launch.argument_word(slot, offset)
        else:
            word = self.device.address(self._queue.arena) + (self._in_arena(buffer) or 0) + offset
        # Few distinct alignments keep kernels that differ only in an offset equal.
        aligned = buffer.spec.size != 1 and math.gcd(word, ALIGNMENT) == ALIGNMENT
        aligned &= buffer not in self._loop_slots
        alignment = ALIGNMENT if aligned else buffer.spec.dtype.itemsize
        return launch.Operand(slot is not None, alignment), word

    def _part(self, task: Task, words: list[int], places: Places) -> launch.Part:
        pairs = [self._word(*_placed(*operand, places)) for operand in task.step.operands]
        if isinstance(task.step.work, Check):
            verdict = self._queue.verdict_address + 8 * self._checks_placed
            pairs.append((launch.Operand(False, 8), verdict))
            self._checks_placed += 1
        kernel, likely = task.step.work, None
        if isinstance(kernel, GpuKernel) and kernel in self._tables:
            table = self._queue.call_address + 8 * (self._first_number + self._tables[kernel])
            pairs.append((launch.Operand(False, 8), table))
            kernel, likely = tabulated(kernel)[0], launch.assumed(kernel)
        words += [word for _, word in pairs]
        gated = bool(self.checks) and writes_argument(task.step)
        return launch.Part(kernel, tuple(o for o, _ in pairs), task.tile, gated, likely)

    def _command(self, wave: Wave, places: Places) -> Command:
        words = [self._queue.call_address]
        parts = tuple([self._part(task, words, places) for task in wave])
        if isinstance(gemm := wave[0].step.work, Gemm):
            return GemmCall(gemm, tuple(words[1:]))
        if debugging("source"):
            print(ptx_of(parts, self.device.gpu).decode(), file=sys.stderr)
        return launch.Launch(parts, tuple(words))

    def run(self, bound: Sequence[Array], upload: bool) -> None:
        """Start the schedule, and wait only until its checks have passed."""
        if self.checks:
            self._words[launch.SERIAL] = self._serial = self._serial + 1
            upload = True
        self._run(self._stretches, bound, upload)

    def _run(self, stretches: list[Stretch], bound: Sequence[Array], upload: bool) -> None:
        for work, checks in stretches:
            if type(work) is _DrivenLoop:
                self._drive(*work, bound)
                upload = True
                continue
            if type(work) is _LooseProduct:
                addresses = tuple([self._address(*operand) for operand in work.step.operands])
                work.multiply(GemmCall(with_numbers(work.step.work, self.binding.value), addresses))
                continue
            if type(work) is ReferenceCall:
                with self.device.current():
                    self.binding.reference(work).run(functools.partial(self._view, bound))
                continue
            self._queue.submit(work, upload)
            upload = False
            for check in checks:
                if self._verdict(check):
                    raise Rejected("an index is out of range")

    def _drive(self, step: Step, stretches: list[Stretch], bound: Sequence[Array]) -> None:
        """Submit each pass with its own addresses. The host does not wait for any."""
        loop, value = step.work, self.binding.value
        moves = [
            (
                launch.ADDRESSES + self._loop_slots[inner],
                self._address(*outer) + value(at),
                value(by),
            )
            for inner, outer, (at, by) in zip(
                loop.arguments, step.operands, loop.moves, strict=True
            )
        ]
        for t in range(value(loop.length)):
            for word, start, stride in moves:
                self._words[word] = start + t * stride
            self._run(stretches, bound, upload=True)

    def _verdict(self, check: int) -> int:
        verdicts, serial = self._verdicts, self._serial
        while True:
            for _ in range(_SPINS):
                if verdicts[check] >> 1 == serial:
                    return verdicts[check] & 1
            if self._queue.is_idle() and verdicts[check] >> 1 != serial:
                raise RuntimeError(
                    "a schedule's kernels did not run; is its stream being captured?"
                )
            time.sleep(0)

    def _view(self, bound: Sequence[Array], layout: Layout) -> Array:
        if 0 in layout.shape:
            return self.device.xp.empty(layout.shape, layout.dtype)
        size, start = layout.dtype.itemsize, self._in_arena(layout.buffer)
        memory = self._queue.arena
        if layout.buffer in self._buffer_slots:
            memory, start = self._memory, self.binding.offset(layout.buffer)
        elif start is None:
            memory, start = bound[self._slots[layout.buffer.argument]], 0  # type: ignore[index]
        strides = [stride * size for stride in layout.strides]
        offset = start + layout.offset * size
        return self.device.view(memory, layout.dtype, layout.shape, strides, offset)

    def __str__(self) -> str:
        count, arena = sum(map(len, self.waves)), format_bytes(self.arena_bytes)
        head = f"{count} kernels in {launch_count(self.waves)} launches, arena {arena}"
        return "\n".join([head, *_lines(self.waves)])


def _lines(waves: Sequence[Wave]) -> Iterator[str]:
    for number, wave in enumerate(waves, 1):
        for task in wave:
            label = number if task is wave[0] else ""
            yield f"  {label:>3} {task}    {task.step.site or ''}".rstrip()
            yield from (f"    {line}" for line in _lines(task.waves))


def _placed(buffer: Buffer, offset: int, places: Places) -> tuple[Buffer, int]:
    outer, start = places.get(buffer, (buffer, 0))
    return outer, start + offset
