"""One decorated function: how each of its calls is run, and what is kept between them."""

from __future__ import annotations

import contextlib
import gc
import inspect
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from staticgraph.capture import cache
from staticgraph.capture.backward.residuals import bundle
from staticgraph.capture.backward.segment import Segment, Tape
from staticgraph.capture.cache import CacheEntry, Compiled, Recent
from staticgraph.capture.differences import difference
from staticgraph.capture.guards.codegen import MISS
from staticgraph.capture.guards.prover import Proof, Prover
from staticgraph.capture.guards.replay import Replay, Run
from staticgraph.capture.origins import Origin, origin_of_class
from staticgraph.capture.tracing.array_recorder import Finding
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.capture.tracing.cupy_calls import cupy_taking_tracers
from staticgraph.capture.tracing.trace import Trace, scalar_arrays
from staticgraph.capture.tracing.tracer import array_of, real_of
from staticgraph.capture.tracing.untrace import sweep
from staticgraph.core import fields
from staticgraph.core.recording import Decoration
from staticgraph.errors import Site, explained, user_site
from staticgraph.ir.graph import Graph
from staticgraph.ir.interpreter import interpret
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import Kind, recording_with, slot
from staticgraph.support.arrays import Array
from staticgraph.support.configuration import config
from staticgraph.support.forking import RenewedLock
from staticgraph.support.settings import debugging

MAX_REPLAYS = 32
FREE_COMPILES = 16
"""This many calls may compile a new graph at first sight; each 100 served calls allow another."""
_WARM_UP_CALLS = 4
_VAIN_SWEEPS = 32  # After so many in a row, the tracers that are left are out of reach.
_OBJECTS_PER_COLLECTION = 100_000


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
    """Calls that were interpreted."""


def _no_replay(args: Any, kwargs: Any) -> Any:
    return MISS


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """A trace is many objects that all stay alive, which the cycle collector would scan in vain."""
    usual = gc.get_threshold()[0]
    if not 0 < usual < _OBJECTS_PER_COLLECTION:
        yield
        return
    try:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        yield
    finally:
        if gc.get_threshold()[0] == _OBJECTS_PER_COLLECTION:
            gc.set_threshold(usual)


class StaticFunction(Decoration):
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.function, self.options = function, options
        self.name = getattr(function, "__qualname__", type(function).__name__).split(">.")[-1]
        self.likeliest: Callable[..., Any] = _no_replay
        self.replays: list[Replay] = []
        self.entries: Recent[CacheEntry] = Recent(cache.MAX_STRUCTURES, CacheEntry.release)
        self.tapes: Recent[Tape] = Recent(cache.MAX_SCHEDULES)
        self.prover = Prover(function)
        self.recompiles: deque[str] = deque(maxlen=32)
        self.fallback_reasons: set[str] = set()
        self._counts = Stats()
        self._credit: float = FREE_COMPILES
        self._served = self._followed_in_a_row = self._hits_when_last_followed = 0
        self._vain_sweeps = 0
        self._lock = RenewedLock()
        code = getattr(inspect.unwrap(function), "__code__", None)
        self._parameters = code.co_varnames[: code.co_argcount] if code else ()

    @property
    def stats(self) -> Stats:
        with self._lock:
            counts = Stats(**vars(self._counts))
            counts.replays += sum(replay.hits[0] for replay in self.replays)
        return counts

    def compile_updates(self, updates: Callable[[Any], None]) -> Callable[[Any], None]:
        return _Updates(updates, Options(quiet=True))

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
        recording = _Call(self)
        try:
            with _collecting_rarely():
                result = self._follow(recording, args, kwargs)
        except BaseException as error:
            sweep([*recording.abandon(error), error, args, kwargs, self.function], lambda: True)
            raise
        compiled, fallback = recording.compiled, recording.fallback
        self.prover.note(recording.finding)
        results, containers = [result], recording.close()
        leftovers = weakref.ref(recording)  # From here on, only its tracers keep it alive.
        del recording, result
        sweep([results], leftovers, whole=True)
        sweep(containers, leftovers)
        if leftovers() is not None and self._vain_sweeps < _VAIN_SWEEPS:
            sweep([results, args, kwargs, self.function, vars(config)], leftovers)
            self._vain_sweeps = 0 if leftovers() is None else self._vain_sweeps + 1
        self._count(compiled, fallback)
        return results[0]

    def _follow(self, recording: _Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names = [
            *self._parameters,
            *[f"args[{i}]" for i in range(len(self._parameters), len(args))],
        ]
        arguments = {n: recording.lift_argument(x, n) for n, x in zip(names, args, strict=False)}
        kwargs = {name: recording.lift_argument(x, name) for name, x in kwargs.items()}
        with self.prover.attempt(recording, arguments, kwargs) as proof:
            recording.proof = proof
            watcher = proof.watcher if proof else contextlib.nullcontext()
            with recording_with(recording), cupy_taking_tracers(), watcher:
                result = self.function(*arguments.values(), **kwargs)
        run, segment = recording.finish()
        if proof is not None and not recording.fallback:
            needs_training = self.options.force_test_define_by_run
            if replay := self.prover.conclude(proof, run, segment, result, needs_training):
                self._promote(replay)
        if segment is not None:
            segment.saved = [array_of(tracer) for tracer in segment.saved]
            for node in segment.inputs:
                node.data = real_of(node.data)
        return result

    def _promote(self, first: Replay | None = None) -> None:
        """Put a replay first, and drop those that are too many or have lost their schedule."""
        with self._lock:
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
        with self._lock:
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
            site=finding.site or self._definition(),
        )

    def _definition(self) -> Site | None:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return code and Site(code.co_filename, code.co_firstlineno)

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

    def schedule_for(self, call: _Call, trace: Trace, inputs: list[Array]) -> Compiled | None:
        """Return the schedule for a trace, compiling it if that is likely to pay."""
        with self._lock:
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
        call: _Call,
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


class _Call(CallRecording):
    """A call whose Python runs."""

    def __init__(self, owner: StaticFunction) -> None:
        super().__init__()
        self.owner = owner
        self.compiled = self.failing = False
        # Set by a graph break that a proof would remove, so the pieces are not compiled yet.
        self.provisional = False
        self.proof: Proof | None = None
        self.fallback: str | None = None
        self.final_error: BaseException | None = None  # Of a run that must not be tried again.
        self.schedules_run = 0
        self.run = Run(None, (), (), set())

    def _run(self, trace: Trace, inputs: list[Array], graph_break: Obstacle | None) -> list[Array]:
        if self.final_error is not None:
            raise self.final_error
        self.provisional |= graph_break is Obstacle.SHARED_WRITE and not (
            self.proof and self.proof.holds
        )
        if self.overflowed:
            self.fallback = self.fallback or Obstacle.TOO_LONG.value
        try:
            interprets = self.overflowed or self.failing
            schedule = None if interprets else self.owner.schedule_for(self, trace, inputs)
            self.schedules_run += 1
            if schedule is None:
                return interpret(trace.graph(self.scalars), inputs)
            scalars = scalar_arrays(schedule.graph, self.scalars, schedule.varying)
            written = {id(tracer._real) for tracer in self.written.values()}
            self.run = Run(schedule, self.sources, scalars, written)
            return schedule(inputs + scalars)
        except BaseException as error:
            if any([entry[0].op.kind is Kind.COLLECTIVE for entry in trace.entries]):
                self.final_error = error
            raise

    def finish(self) -> tuple[Run, Segment | None]:
        """Run the rest, and give the results that have a history their creator."""
        parts = bundle(self, self.owner.options.keep_graph)
        outputs = self.flush(None)
        run = self.run._replace(outputs=outputs)
        if parts is None:
            return run, None
        template, inputs, nodes, saved, scalars = parts
        tape = self.owner.tapes.get(template, lambda: Tape(template, scalars))
        segment = Segment(tape, inputs, nodes, saved, scalars, tape.scalars.observe(scalars))
        segment.opaque = self.fallback is not None
        return run, segment

    def abandon(self, error: BaseException) -> list[Any]:
        """Run what was recorded before an exception, as eager mode would have."""
        self.failing = True
        if isinstance(error, KeyboardInterrupt):
            self.written.clear()  # Half an update is of no use to anybody.
        self.flush(None)
        return self.close()
