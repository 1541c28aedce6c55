"""Gathers steps that do not depend on each other into waves, each of which is one launch.

A small step takes a GPU less time than the gap between two launches, so a schedule costs about
as much as it has waves. They also keep the CUDA graph a straight line, the quickest to start.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from staticgraph.compiler.schedule.steps import Buffer, ReferenceCall, Repeat, Step
from staticgraph.compiler.targets.cuda.tasks import Task, tasks_for
from staticgraph_kernels.cuda.blas import Gemm
from staticgraph_kernels.cuda.launch import MAX_WORDS, assumed, block_count
from staticgraph_kernels.cuda.thread import Gpu
from staticgraph_kernels.description import (
    Attention,
    Check,
    Contract,
    Map,
    Reduce,
    is_open,
    itemsize,
)
from staticgraph_kernels.reach import reaches

Wave = list[Task]

_MOST_TERMS = 1500
_MOST_BLOCKS_PER_PROCESSOR = 32


class _Touch(NamedTuple):
    buffer: Buffer
    first: Any
    end: Any
    writes: bool

    def widened(self) -> _Touch:
        """An open end may lie anywhere."""
        first, end = (
            0 if is_open(self.first) else self.first,
            math.inf if is_open(self.end) else self.end,
        )
        return self._replace(first=first, end=end)


def _touches(step: Step) -> Iterator[_Touch]:
    kernel = step.work
    if isinstance(kernel, Repeat | Attention):
        yield from (_Touch(buffer, 0, math.inf, False) for buffer, _ in step.operands)
        yield from (_Touch(buffer, 0, math.inf, True) for buffer in step.results)
        return
    if not isinstance(kernel, Map | Reduce | Contract):
        for number, (buffer, _) in enumerate(step.operands):
            yield _Touch(buffer, 0, math.inf, number == 0 and bool(step.results))
        return
    for operand, first, end, *_ in reaches(kernel._replace(body=kernel.body._replace(stores=()))):
        buffer, offset = step.operands[operand]
        yield _Touch(buffer, offset + first, offset + end, False)
    for access, _ in kernel.body.stores:
        buffer, offset = step.operands[access.operand]
        first, end = (offset + n * itemsize(access.dtype) for n in access.span(kernel.shape))
        yield _Touch(buffer, first, end, True)


def _fill_of(step: Step) -> Any:
    """Return what a step fills memory with, if that is all that it does."""
    kernel = step.work
    is_fill = isinstance(kernel, Map) and all(t.op == "constant" for t in kernel.body.terms)
    return kernel.body.terms if is_fill else None


def writes_argument(step: Step) -> bool:
    return any(buffer.argument is not None for buffer in step.results)


def _prerequisites(steps: list[Step]) -> list[set[int]]:
    """Puts aside, only a fill is written over, and only an argument is written after a read."""
    writers: dict[Buffer, list[tuple[int, int, int]]] = defaultdict(list)
    readers: dict[Buffer, list[tuple[int, int, int]]] = defaultdict(list)
    stoppers: set[int] = set()
    fills, found = list(map(_fill_of, steps)), []
    for number, step in enumerate(steps):
        needs = set(stoppers) if writes_argument(step) else set()
        touches = {touch.widened() for touch in _touches(step)}
        for buffer, first, end, writes in touches:
            earlier = writers[buffer]
            if writes and not buffer.is_revised:
                earlier = [w for w in earlier if fills[w[0]] not in (None, fills[number])]
            if writes:
                earlier = earlier + readers[buffer]
            needs.update(other for other, low, high in earlier if low < end and first < high)
        for buffer, first, end, writes in touches:
            if writes or buffer.argument is not None or buffer.is_revised:
                (writers if writes else readers)[buffer].append((number, first, end))
        if isinstance(step.work, Check | ReferenceCall):
            # A reference runs between launches, once the host has seen every earlier check pass.
            needs |= stoppers if isinstance(step.work, ReferenceCall) else set()
            stoppers.add(number)
        found.append(needs)
    return found


def _levels(steps: list[Step]) -> list[int]:
    """Run each step as early as it can, except fills, whose memory should not wait."""
    prerequisites, levels = _prerequisites(steps), [0] * len(steps)
    for number, needs in enumerate(prerequisites):
        levels[number] = max([levels[other] + 1 for other in needs], default=0)
    latest: dict[int, int] = {}
    for number in reversed(range(len(steps))):
        if number in latest and _fill_of(steps[number]):
            levels[number] = latest[number]
        for other in prerequisites[number]:
            latest[other] = min(latest.get(other, levels[number]), levels[number] - 1)
    return levels


def _weight(task: Task) -> int:
    body = getattr(task.step.work, "body", None)
    return 100 * (task.tile is not None) + (len(body.terms) if body else 20)


def _runs_alone(task: Task, gpu: Gpu) -> bool:
    """A large kernel fills the GPU anyway, and should not have to share its registers."""
    work = task.step.work
    if isinstance(work, Attention | Gemm | ReferenceCall | Repeat):
        return True
    return block_count(assumed(work), task.tile, gpu) > _MOST_BLOCKS_PER_PROCESSOR * gpu.processors


def gather_waves(tasks: list[Task], gpu: Gpu) -> list[Wave]:
    by_level: dict[int, list[Task]] = defaultdict(list)
    for task, level in zip(tasks, _levels([task.step for task in tasks]), strict=True):
        by_level[level].append(task)
    waves: list[Wave] = []
    for _, members in sorted(by_level.items()):
        words = terms = MAX_WORDS
        # The slowest blocks start first.
        for task in sorted(members, key=lambda task: (_runs_alone(task, gpu), task.tile is None)):
            own_words = len(task.step.operands) + 1
            words, terms = words + own_words, terms + _weight(task)
            if words >= MAX_WORDS or terms > _MOST_TERMS or _runs_alone(task, gpu):
                waves.append([])
                words, terms = own_words, _weight(task)
            waves[-1].append(task)
    return waves


def waves_for(steps: list[Step], gpu: Gpu, tf32: bool, is_in_loop: bool = False) -> list[Wave]:
    tasks: list[Task] = []
    for step in steps:
        if isinstance(step.work, Repeat):
            waves = waves_for(step.work.steps, gpu, tf32, True)
            loop = replace(step.work, steps=[task.step for wave in waves for task in wave])
            tasks.append(Task(step._replace(work=loop), None, waves))
        else:
            tasks += tasks_for(step, gpu, tf32, is_in_loop)
    return gather_waves(tasks, gpu)


def stages_of(waves: Sequence[Wave]) -> Iterator[list[Step]]:
    """Yield the steps that run at once, with a loop both before and after its own."""
    for wave in waves:
        yield (steps := [task.step for task in wave])
        if isinstance(wave[0].step.work, Repeat):
            yield from stages_of(wave[0].waves)
            yield steps


def launch_count(waves: Sequence[Wave]) -> Any:
    return sum(
        first.step.work.length * launch_count(first.waves) if first.waves else 1
        for first, *_ in waves
    )
