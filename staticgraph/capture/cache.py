"""Compiled schedules, found by a trace's structure and kept within bounds."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from staticgraph import compiler
from staticgraph.capture import cpython
from staticgraph.capture.tracing.trace import Scalars
from staticgraph.capture.verification import Verified
from staticgraph.ir.graph import Graph
from staticgraph.ir.interpreter import interpret
from staticgraph.support.arrays import Array, is_gpu_array, loaded_cupy
from staticgraph.support.forking import RenewedLock
from staticgraph.support.settings import debugging

MAX_SCHEDULES = 64
MAX_BYTES = 1 << 30
"""What one decorated function may keep, in arenas, spare outputs and machine code."""
MAX_STRUCTURES = 256
_SPARES = 2  # The caller often still holds the last result while the next is computed.

T = TypeVar("T")


def whereabouts(arrays: Sequence[Array]) -> tuple[tuple[int, int], ...]:
    """Return the position and the GPU of each array that is on one."""
    if not loaded_cupy():
        return ()
    return tuple([(i, x.device.id) for i, x in enumerate(arrays) if is_gpu_array(x)])


class Compiled:
    """A compiled graph, and output arrays that are used again once nobody else holds them."""

    def __init__(
        self, graph: Graph, varying: tuple[int, ...] = (), inputs: Sequence[Array] = ()
    ) -> None:
        self.graph, self.varying = graph, varying
        self.executable = compiler.compile_graph(graph, inputs)
        if debugging("verify"):
            self.executable = Verified(self.executable)
        self.recent: list[Array] = [None] * len(graph.outputs)
        self._older: list[Array] = [None] * len(graph.outputs)
        self._reuses = cpython.can_reuse_arrays() and not debugging("no-reuse")
        self.evicted = False

    @property
    def nbytes(self) -> int:
        outputs = sum(node.spec.nbytes for node in self.graph.outputs)
        return self.executable.arena_bytes + self.executable.code_bytes + _SPARES * outputs

    def outputs(self) -> list[Array]:
        """Return an array for each output. Holding it keeps other threads from taking it too."""
        return [self._unused(self.recent, i, self.spare) for i in range(len(self.recent))]

    def spare(self, index: int) -> Array:
        """Return an array for an output whose most recent one is still in use."""
        array = self._unused(self._older, index, self.executable.allocate)
        # CuPy can make an array from a bare pointer, which no reference count shows.
        if self._reuses and type(array) is np.ndarray:
            self._older[index], self.recent[index] = self.recent[index], array
        return array

    @staticmethod
    def _unused(arrays: list[Array], index: int, otherwise: Callable[[int], Array]) -> Array:
        taken = [arrays[index]]
        return (
            taken[0]
            if taken[0] is not None and cpython.holders(taken, 0) == 2
            else otherwise(index)
        )

    def forget_outputs(self) -> None:
        """Drop the spare arrays, in case one was reshaped or locked while it was handed out."""
        self.recent[:] = self._older[:] = [None] * len(self.recent)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], has_run: list[None]) -> None:
        """Run it, and add to `has_run` before an interrupt that came meanwhile is delivered."""
        try:
            has_run.extend(itertools.starmap(self.executable.run, [(*inputs, *outputs)]))
        except compiler.Rejected:
            self.forget_outputs()
            raise

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = self.outputs()
        try:
            self.run(inputs, outputs, [])
        except compiler.Rejected:
            return interpret(self.graph, inputs)
        return outputs


class CacheEntry:
    """What is known about one structure: how often it came, its scalars and its schedule."""

    def __init__(self, scalars: Sequence[Any]) -> None:
        self.scalars = Scalars(scalars)
        self.sightings, self.sightings_needed = 0, 4
        self.schedule: Compiled | None = None
        self.failure: str | None = None  # Why it could not be compiled.

    @property
    def nbytes(self) -> int:
        return 0 if self.schedule is None else self.schedule.nbytes

    def release(self) -> None:
        if self.schedule is not None:
            self.schedule.evicted = True
            self.sightings_needed *= 4  # More graphs recur than fit, so compiling pays less.
        self.schedule, self.sightings = None, 0


class Recent(Generic[T]):
    """A mapping that forgets its least recently used entries."""

    def __init__(self, limit: int, release: Callable[[T], None] = lambda value: None) -> None:
        self._limit, self._release = limit, release
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = RenewedLock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        hashed = _Hashed(key)
        with self._lock.current:
            value = self._entries.get(hashed)
            if value is not None:
                self._entries.move_to_end(hashed)
                return value
            value = self._entries[hashed] = make()
            if len(self._entries) > self._limit:
                self._release(self._entries.popitem(last=False)[1])
            return value

    def values(self) -> list[T]:
        """Return the values, least recently used first."""
        with self._lock.current:
            return list(self._entries.values())


class _Hashed:
    """A large key that is hashed once."""

    __slots__ = ("hash", "key")

    def __init__(self, key: Hashable) -> None:
        self.key, self.hash = key, hash(key)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: Any) -> bool:
        return self.key == other.key


def trim(holders: Sequence[Any], limit: int) -> None:
    """Release the first of `holders` until the rest fit. The last one always stays."""
    total = sum(holder.nbytes for holder in holders)
    for position, holder in enumerate(holders[:-1]):
        if total <= MAX_BYTES and len(holders) - position <= limit:
            break
        total -= holder.nbytes
        holder.release()
