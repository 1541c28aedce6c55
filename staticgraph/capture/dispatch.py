"""One decorated function: how each of its calls is run, and what is kept between them."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from staticgraph.capture import cache, cpython
from staticgraph.capture.backward.segment import Tape
from staticgraph.capture.cache import CacheEntry, Compiled, Recent
from staticgraph.capture.differences import difference
from staticgraph.capture.guards.prover import Prover
from staticgraph.capture.guards.replay import Replay
from staticgraph.capture.origins import Origin, origin_of_class
from staticgraph.capture.tracing.array_recorder import Finding
from staticgraph.capture.tracing.trace import Trace
from staticgraph.capture.transaction import INTERRUPTS, Call, Transaction
from staticgraph.capture.wrappers import MISS
from staticgraph.core import fields
from staticgraph.core.recording import Decoration
from staticgraph.errors import Site, explained, user_site
from staticgraph.ir.graph import Graph
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import slot
from staticgraph.support.arrays import Array
from staticgraph.support.configuration import config
from staticgraph.support.forking import RenewedLock
from staticgraph.support.settings import debugging

MAX_REPLAYS = 32
FREE_COMPILES = 16
"""This many calls may compile a new graph at first sight; each 100 served calls allow another."""
_WARM_UP_CALLS = 4
_LONGEST_PAUSE = 512


class FallbackWarning(UserWarning):
    """A decorated call ran without compiled code. Its results are unaffected."""


class StaticGraphError(RuntimeError):
    """A function that is decorated with `strict=True` could not be replayed."""


@dataclass(frozen=True)
class Options:
    force_test_define_by_run: bool = False
    minimize_cache_size: bool = False
    verbosity_level: int = 0
    keep_graph: bool = False
    strict: bool = False
    quiet: bool = False  # For the framework's own use, where the user decorated nothing.


@dataclass
class Stats:
    """Counts of calls. Each call is a trace, a replay or a fallback."""

    traces: int = 0
    """Calls that met a new graph."""
    replays: int = 0
    """Calls that were served by schedules compiled earlier."""
    followed: int = 0
    """The replays in which the function's Python ran too."""
    fallbacks: int = 0
    """Calls that ran, in whole or in part, without compiled code."""


class Shown(NamedTuple):
    """What messages call a function and its parameters."""

    name: str
    parameters: tuple[str, ...]
    definition: Site | None

    @classmethod
    def of(cls, function: Any) -> Shown:
        name = getattr(function, "__qualname__", type(function).__name__).split(">.")[-1]
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is None:
            return cls(name, (), None)
        parameters = code.co_varnames[inspect.ismethod(function) : code.co_argcount]
        return cls(name, parameters, Site(code.co_filename, code.co_firstlineno))


def _no_replay(args: Any, kwargs: Any) -> Any:
    return MISS


class StaticFunction(Decoration):
    def __init__(self, function: Callable[..., Any], options: Options, shown: Shown) -> None:
        self.function, self.options, self.shown, self.name = function, options, shown, shown.name
        self.likeliest: Callable[..., Any] = _no_replay
        self.replays: list[Replay] = []
        self.entries: Recent[CacheEntry] = Recent(cache.MAX_STRUCTURES, CacheEntry.release)
        self.tapes: Recent[Tape] = Recent(cache.MAX_SCHEDULES)
        self.prover = Prover(function, options.force_test_define_by_run)
        self.recompiles: deque[str] = deque(maxlen=32)
        self.fallback_reasons: set[str] = set()
        self._counts = Stats()
        self._credit: float = FREE_COMPILES
        self._served = self._followed_in_a_row = self._hits_when_last_followed = 0
        # The plain function runs for a pause, which grows while tracing keeps proving useless.
        self._pause, self._next_pause, self._pause_reason = 0, 0, ""
        self._lock = RenewedLock()

    def applied_to(self, function: Callable[..., Any]) -> StaticFunction:
        return StaticFunction(function, self.options, self.shown)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles afresh, for its own copy of the function."""
        return StaticFunction, (self.function, self.options, self.shown)

    @property
    def stats(self) -> Stats:
        with self._lock.current:
            counts = Stats(**vars(self._counts))
            counts.replays += sum(replay.hits[0] for replay in self.replays)
        return counts

    def compile_updates(self, updates: Callable[[Any], None]) -> Callable[[Any], None]:
        return _Updates(updates, Options(quiet=True), Shown.of(updates))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a call that the likeliest replay has turned down."""
        as_written = self.options.force_test_define_by_run and not config.train
        # Debug mode looks at every intermediate value, which a schedule never stores.
        if slot.recorder is not None or not config.use_static_graph or as_written or config.debug:
            return self.function(*args, **kwargs)
        for replay in self.replays[1:]:
            result = replay.call(args, kwargs)
            if result is not MISS:
                self._promote(replay)
                return result
        if cpython.numpy_may_raise():
            return self._call_plainly(Obstacle.ERROR_STATE.value, args, kwargs)
        if self._pause > 0:
            self._pause -= 1
            return self._call_plainly(self._pause_reason, args, kwargs)
        transaction = Transaction(self, args, kwargs)
        try:
            try:
                transaction.run()
            finally:
                transaction.end()
        except INTERRUPTS:  # It may have come during the first attempt.
            transaction.end()
            raise
        if transaction.replay is not None:
            self._promote(transaction.replay)
        if transaction.stays_plain and transaction.fallback:
            self._pause, self._pause_reason = self._next_pause, transaction.fallback
            self._next_pause = min(2 * self._next_pause + 1, _LONGEST_PAUSE)
        else:
            self._next_pause = 0
        self._count(transaction.compiled, transaction.fallback)
        return transaction.results[0]

    def _call_plainly(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.function(*args, **kwargs)
        self._count(False, reason)
        return result

    def _promote(self, first: Replay | None = None) -> None:
        """Put a replay first, and drop those that are too many or have lost their schedule."""
        with self._lock.current:
            ranked = [*[first] * (first is not None), *[x for x in self.replays if x is not first]]
            kept = [x for x in ranked if x and not (x.schedule and x.schedule.evicted)][
                :MAX_REPLAYS
            ]
            for replay in ranked:
                if replay and not any(replay is x for x in kept):
                    self._counts.replays += replay.hits[0]
                    replay.hits[0] = 0
            self.replays, self.likeliest = kept, kept[0].call if kept else _no_replay

    def _count(self, compiled: bool, fallback: str | None) -> None:
        with self._lock.current:
            counts, hits = self._counts, self.stats.replays - self._counts.followed
            if compiled or hits != self._hits_when_last_followed:
                self._followed_in_a_row = 0
            self._hits_when_last_followed = hits
            if fallback:
                counts.fallbacks += 1
            elif compiled:
                counts.traces += 1
            else:
                counts.replays += 1
                counts.followed += 1
                self._followed_in_a_row += 1
            self._credit -= compiled and self._credit >= 1
        if fallback:
            self._report_fallback(fallback)
        elif self.options.strict and self._followed_in_a_row > _WARM_UP_CALLS:
            raise StaticGraphError(self.why_followed())

    def why_followed(self) -> str:
        finding = self.prover.finding or Finding.of("its calls keep taking other paths")
        return explained(
            f"{self.name} runs its Python on every call; results are unaffected.",
            cause=f"{finding}.",
            fix="move that out of the decorated function, or express it with arrays and functions.",
            site=finding.site or self.shown.definition,
        )

    def _report_fallback(self, reason: str) -> None:
        site = user_site()
        message = explained(
            f"{self.name} runs without compiled code; results are unaffected.",
            cause=f"{reason}.",
            fix="pad inputs to a few shapes, or decorate a smaller part; explain() tells more.",
            site=site,
        )
        if self.options.strict:
            raise StaticGraphError(message)
        if reason not in self.fallback_reasons and not self.options.quiet:
            file, line = site[:2] if site else ("<unknown>", 0)
            warnings.warn_explicit(message, FallbackWarning, file, line)
        self.fallback_reasons.add(reason)

    def schedule_for(self, call: Call, trace: Trace, inputs: list[Array]) -> Compiled | None:
        """Return the schedule for a trace, compiling it if that is likely to pay."""
        with self._lock.current:
            entry = self.entries.get(
                (trace, cache.whereabouts(inputs)), lambda: CacheEntry(call.scalars)
            )
            entry.sightings += 1
            varying = entry.scalars.observe(call.scalars)
            if entry.schedule is not None and entry.schedule.varying == varying:
                return entry.schedule
            served = self.stats.replays
            self._credit = min(self._credit + (served - self._served) / 100, FREE_COMPILES)
            self._served = served
            recurs = entry.sightings >= entry.sightings_needed
            if call.provisional and not recurs:
                call.compiled = True
            elif self._credit < 1 and not recurs:
                call.fallback = "its graph keeps changing, so only those that recur are compiled"
            elif entry.failure is None:
                call.compiled = True
                graph = trace.graph(call.scalars, varying, call.labels(), call.sites)
                return self._compile(call, entry, graph, varying, inputs)
            call.fallback = entry.failure or call.fallback
            return None

    def _compile(
        self,
        call: Call,
        entry: CacheEntry,
        graph: Graph,
        varying: tuple[int, ...],
        inputs: list[Array],
    ) -> Compiled | None:
        earlier = [other.schedule.graph for other in self.entries.values() if other.schedule]
        if earlier and not call.schedules_run:
            nearest = [entry.schedule.graph] if entry.schedule else earlier
            self.recompiles.append(difference(nearest, graph))
            if self.options.verbosity_level or debugging("retrace"):
                print(f"{self.name} recompiles: {self.recompiles[-1]}", file=sys.stderr)
        try:
            schedule = Compiled(graph, varying, inputs)
        except Exception as error:
            if debugging("verify"):
                raise
            call.fallback = entry.failure = f"the compiler failed with {error!r}"
            return None
        if reason := getattr(schedule.executable, "reason", None):
            call.fallback = entry.failure = reason
            return None
        if entry.schedule is not None:
            entry.schedule.evicted = True
        entry.schedule = schedule
        limit = 2 if self.options.minimize_cache_size else cache.MAX_SCHEDULES
        cache.trim([x for x in self.entries.values() if x.schedule], limit)
        cache.trim([tape for tape in self.tapes.values() if tape.backwards], limit)
        self._promote()
        return schedule


class _Updates(StaticFunction):
    """`optimizer.update()` for a decorated link. Users' own rules and hooks were not decorated."""

    def __call__(self, optimizer: Any) -> None:
        if self.likeliest((optimizer,), {}) is not MISS:
            return
        if all(origin_of_class(type(x)) is Origin.FRAMEWORK for x in fields.parts_of(optimizer)):
            self.call((optimizer,), {})
        else:
            self.function(optimizer)
