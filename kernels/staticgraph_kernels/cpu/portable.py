"""Walks a program's table from Python, where the native routines cannot run."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from staticgraph_kernels import system
from staticgraph_kernels.cpu.frame import KERNEL
from staticgraph_kernels.cpu.host import MAX_THREADS
from staticgraph_kernels.cpu.native import Header, Moved, Repetition, Shared, Step


def _words(address: int) -> Any:
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))


class PortableRuntime:
    """Has `Runtime`'s interface. Kernels release the GIL, so Python's threads run their parts."""

    def __init__(self, allocate: Callable[[int], np.ndarray]) -> None:
        self.shared = np.zeros(Shared.WORDS, np.int64)
        self.needs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._allocate, self._idle = allocate, list[np.ndarray]()
        self._start_team()
        system.at_fork(after_in_child=self._start_team)

    def _start_team(self) -> None:
        self._team = ThreadPoolExecutor(MAX_THREADS, "staticgraph")

    def nanoseconds(self) -> int:
        return time.perf_counter_ns()

    def builtin(self, header: np.ndarray, otherwise: Callable[..., None], *kept: Any) -> Any:
        return otherwise

    def diverted(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def grow_team(self, size: int = 1) -> None:
        """The pool starts threads as they are needed."""

    def release_oversized_arenas(self) -> None:
        self._idle.clear()

    @contextlib.contextmanager
    def arena(self, size: int) -> Iterator[np.ndarray]:
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = self._allocate(size)
        memory = memory if memory.size >= size else self._allocate(size)
        yield memory
        self._idle.append(memory)

    def walk(
        self, header: int, bases: int, first: int, end: int, times: int | None, alone: bool
    ) -> int:
        steps = _words(header)[Header.STEPS]
        for number in range(first, end + 1):
            if times is not None:
                _words(times)[number] = self.nanoseconds()
            if number < end and (status := self._perform(steps, number, bases, times)):
                return status
        return 0

    def _perform(self, steps: int, number: int, bases: int, times: int | None) -> int:
        step = _words(steps + 8 * number * Step.WORDS)
        function, parts, references = step[Step.FUNCTION], step[Step.PARTS], step[Step.REFERENCES]
        if not function:
            self._repeat(references, _words(bases), times)
        if not function or not parts:
            return 0
        return self.share(functools.partial(KERNEL(function), bases, references), parts)

    def share(self, run: Callable[[int], int], parts: int) -> int:
        if parts == 1:
            return run(0)
        others = [self._team.submit(run, part) for part in range(1, parts)]
        try:
            return run(0)
        finally:
            _wait_for(others, run)

    def _repeat(self, address: int, outer: Any, times: int | None) -> None:
        loop, moves = _words(address), []
        for number in range(loop[Repetition.ARGUMENTS]):
            moved = _words(address + 8 * (Repetition.WORDS + number * Moved.WORDS))
            start = outer[moved[Moved.BASE]] + moved[Moved.OFFSET] + moved[Moved.START]
            moves.append((start, moved[Moved.STRIDE]))
        for t in range(loop[Repetition.LENGTH]):
            addresses = [outer[0], *[start + t * stride for start, stride in moves]]
            bases = (ctypes.c_int64 * len(addresses))(*addresses)
            for number in range(loop[Repetition.STEP_COUNT]):
                steps, start = loop[Repetition.STEPS], self.nanoseconds()
                self._perform(steps, number, ctypes.addressof(bases), times)
                if times is not None:
                    total = _words(steps)[number * Step.WORDS + Step.TOTAL]
                    _words(times)[total] += self.nanoseconds() - start


def _wait_for(others: list[Any], run: Callable[[int], int]) -> None:
    """Take back the parts that have not begun. The rest use our memory, so they must end."""
    taken = [part for part, other in enumerate(others, 1) if other.cancel()]
    try:
        for part in taken:
            run(part)
    finally:
        wait([other for other in others if not other.cancelled()])
