"""Where a compiled call spends its time."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import statistics
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from staticgraph.compiler.schedule.binding import Binding
from staticgraph.compiler.schedule.build import Schedule
from staticgraph.compiler.schedule.steps import ReferenceCall, Repeat, Step
from staticgraph.support.files import write_text
from staticgraph_kernels.description import Attention, Contract, Map, Reduce
from staticgraph_kernels.reach import reaches

MAX_RUNS = 1000
_FREE_TERMS = ("load", "constant", "index", "lookup", "product")


class KernelTime(NamedTuple):
    """One kernel of one schedule. The figures are medians over its runs."""

    name: str
    line: str
    runs: int
    seconds: float
    flops: int
    bytes: int


def _kernels(steps: list[Step], passes: Any = 1) -> Iterator[tuple[Step, Any]]:
    """Yield the steps that are no loops, each with how often it runs."""
    for step in steps:
        if isinstance(loop := step.work, Repeat):
            yield from _kernels(loop.steps, passes * loop.length)
        else:
            yield step, passes


def _flops(step: Step) -> Any:
    """Count a multiply-add as two operations, and every other term, `exp` included, as one."""
    kernel = step.work
    if isinstance(kernel, Attention):
        return 2 * kernel.multiplications
    if not isinstance(kernel, Map | Reduce | Contract):
        return 0
    each = sum(term.op not in _FREE_TERMS for term in kernel.body.terms)
    depth = math.prod(kernel.depth) if isinstance(kernel, Contract) else 0
    return math.prod(kernel.shape) * (each + 2 * depth)


def _bytes(step: Step) -> Any:
    """Count the memory that each load and store spans, once."""
    if isinstance(step.work, ReferenceCall):
        return sum(buffer.spec.nbytes for buffer, _ in step.operands)
    return sum(reach.end - reach.first for reach in reaches(step.work))


class Profile:
    """The last 1,000 runs of CPU schedules in a `profile` block. Print it for a table."""

    def __init__(self) -> None:
        self._runs: deque[tuple[Schedule, Binding, list[float], float]] = deque(maxlen=MAX_RUNS)

    def _observe(self, schedule: Schedule, binding: Binding, seconds: list[float]) -> None:
        self._runs.append((schedule, binding, seconds, time.perf_counter() - sum(seconds)))

    @property
    def kernels(self) -> list[KernelTime]:
        """Every kernel that ran, in order."""
        timings: dict[Schedule, list[list[float]]] = {}
        bindings: dict[Schedule, list[Binding]] = {}
        for schedule, binding, seconds, _ in self._runs:
            timings.setdefault(schedule, []).append(seconds)
            bindings.setdefault(schedule, []).append(binding)

        @functools.cache
        def usual(schedule: Schedule, count: Any) -> int:
            return statistics.median_low([binding.value(count) for binding in bindings[schedule]])

        return [
            KernelTime(
                step.summary,
                str(step.site or ""),
                len(runs) * usual(schedule, passes),
                statistics.median(seconds) / max(usual(schedule, passes), 1),
                usual(schedule, _flops(step)),
                usual(schedule, _bytes(step)),
            )
            for schedule, runs in timings.items()
            for (step, passes), seconds in zip(
                _kernels(schedule.steps), zip(*runs, strict=True), strict=True
            )
        ]

    def table(self, limit: int | None = 30) -> str:
        """Return the `limit` costliest kernels. Equal kernels from one line share a row."""
        rows: dict[tuple[str, str, int, int], list[KernelTime]] = {}
        for kernel in self.kernels:
            rows.setdefault((kernel.name, kernel.line, kernel.flops, kernel.bytes), []).append(
                kernel
            )
        if not rows:
            return "no schedule ran on the CPU; call a @static_graph function inside the block"
        spent = {key: sum(k.seconds * k.runs for k in group) for key, group in rows.items()}
        total = sum(spent.values()) or 1e-9
        lines = [f"{'share':>6}{'calls':>7}{'µs each':>10}{'GFLOP/s':>9}{'GB/s':>7}  line: kernel"]
        for key in sorted(rows, key=lambda key: -spent[key])[:limit]:
            name, line, flops, size = key
            calls = sum(kernel.runs for kernel in rows[key])
            each = max(spent[key] / calls, 1e-9)
            lines.append(
                f"{spent[key] / total:6.1%}{calls:7}{each * 1e6:10.1f}{flops / each / 1e9:9.1f}"
                f"{size / each / 1e9:7.1f}  {line or '-'}: {name}"
            )
        lines.append(f"{total * 1e3:.4g} ms in kernels over {len(self._runs)} runs")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.table()

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file that Perfetto and chrome://tracing show as a timeline."""
        events = []
        for schedule, _, durations, clock in self._runs:
            for (step, _), seconds in zip(_kernels(schedule.steps), durations, strict=True):
                span = {"ts": (clock - self._runs[0][3]) * 1e6, "dur": seconds * 1e6}
                details = {"line": str(step.site or ""), "kernel": str(step)}
                events.append(
                    {"name": step.summary, "ph": "X", "pid": 0, "tid": 0, **span, "args": details}
                )
                clock += seconds
        write_text(path, json.dumps({"traceEvents": events}))


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Time every kernel that decorated calls run on the CPU within this block, on any thread."""
    from staticgraph.compiler.targets.cpu.executable import observers
    from staticgraph_kernels.cpu.runtime import runtime

    result = Profile()
    observers.append(result._observe)
    try:
        with runtime().diverted():
            yield result
    finally:
        observers.remove(result._observe)
