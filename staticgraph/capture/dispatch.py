"""One decorated function: how each of its calls is run, and what is kept between them."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from staticgraph.capture import budget, cache, cpython
from staticgraph.capture.backward.segment import Tapes
from staticgraph.capture.cache import Cache
from staticgraph.capture.guards.internals import look_for_patches
from staticgraph.capture.guards.prover import Prover, Shapes
from staticgraph.capture.guards.replay import Replay
from staticgraph.capture.origins import Origin, origin_of_class
from staticgraph.capture.resizing.policy import Resizing
from staticgraph.capture.transaction import INTERRUPTS, Transaction
from staticgraph.capture.wrappers import MISS
from staticgraph.core import fields
from staticgraph.core.recording import Decoration
from staticgraph.core.variable import Variable
from staticgraph.errors import Site, explained, user_site
from staticgraph.ir.obstacles import Finding, Obstacle
from staticgraph.ir.op import slot
from staticgraph.support import patches
from staticgraph.support.arrays import is_gpu_array
from staticgraph.support.configuration import config
from staticgraph.support.forking import RenewedLock
from staticgraph.support.recent import Recent

MAX_REPLAYS = 16
"""For one set of argument shapes."""
MAX_SHAPES = 256
_MAX_ITEMS, _MAX_ITEMS_IN_ALL, _MAX_DEPTH = 256, 1024, 48  # Of containers among the arguments.
_WARM_UP_CALLS = 4
_TOO_SMALL = "its sizes keep changing, and its arrays are too small to pay for tracing each call"
_ALWAYS_TOO_SMALL = "its arrays are too small to pay for tracing each call"
_REDECORATED = "it is decorated anew for each call, so its compiled code is never used again"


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
    is_resumable: bool = False  # Then fixed shapes are compiled at once, so that a resume is exact.
    never_replays: bool = False  # Then following has to pay by itself, whatever the shapes.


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


_NO_CALLS = Stats()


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

    def named(self, args: tuple[Any, ...]) -> dict[str, Any]:
        others = [f"args[{i}]" for i in range(len(self.parameters), len(args))]
        return dict(zip([*self.parameters, *others], args, strict=False))


def _no_replay(args: Any, kwargs: Any) -> Any:
    return MISS


class StaticFunction(Decoration):
    is_replaying = False
    """Whether the latest call that has been counted ran none of its Python."""

    def __init__(self, function: Callable[..., Any], options: Options, shown: Shown) -> None:
        self.function, self.options, self.shown, self.name = function, options, shown, shown.name
        self.likeliest: Callable[..., Any] = _no_replay
        self.shapes: Recent[Shapes] = Recent(MAX_SHAPES, lambda x: self._retire(x.replays))
        limit, is_verbose = 2 if options.minimize_cache_size else None, options.verbosity_level > 0
        self.cache = Cache(self.name, limit, is_verbose)
        self.backward_cache = Cache(f"the backward pass of {self.name}", limit)
        self.tapes = Tapes(self.backward_cache, limit or cache.MAX_SCHEDULES)
        self.prover = Prover(function, options.force_test_define_by_run)
        self.resizing = Resizing()
        self.unrolled: dict[Site | None, str] = {}  # Why, for each scan that went step by step.
        self.fallback_reasons: set[str] = set()
        self.compiling_calls = 0
        self._counts = Stats()
        self._latest: Replay | None = None
        self._hits_counted = self._hits_in_a_row = self._shapes_seen = self._followed_in_a_row = 0
        self._pause = budget.Pause()  # For the shapes that have none of their own yet.
        self._code = getattr(function, "__code__", None)
        self._lock = RenewedLock()

    def applied_to(self, function: Callable[..., Any]) -> StaticFunction:
        return StaticFunction(function, self.options, self.shown)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles afresh, for its own copy of the function."""
        return StaticFunction, (self.function, self.options, self.shown)

    @property
    def stats(self) -> Stats:
        with self._lock.current:
            self._count_hits()
            return Stats(**vars(self._counts))

    def compile_updates(self, updates: Callable[[Any], None]) -> Callable[[Any], None]:
        return _Updates(updates, Options(quiet=True), Shown.of(updates))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a call that the likeliest replay has turned down."""
        as_written = self.options.force_test_define_by_run and not config.train
        # Debug mode looks at every intermediate value, which a schedule never stores.
        if slot.recorder is not None or not config.use_static_graph or as_written or config.debug:
            return self.function(*args, **kwargs)
        look_for_patches()
        if patches.inner:
            return self._call_plainly(f"{' and '.join(patches.inner)} is patched", args, kwargs)
        if self._code is not None:
            if self._counts != _NO_CALLS:
                budget.note_second_call(self._code)
                self._code = None
            elif budget.is_decorated_for_each_call(self._code):
                return self._call_plainly(_REDECORATED, args, kwargs)
        key = _shapes_of((*args, *kwargs.values()), [_MAX_ITEMS_IN_ALL])
        shapes = self.shapes.get(key, lambda: self._new_shapes(key))
        shapes.sightings += 1
        missed = self._latest
        for replay in shapes.replays:
            has_missed = replay is self._latest and replay.hits[0] < replay.patience[0]
            if not has_missed and self._is_still_best(replay):
                self._put_first(replay, shapes)
                if (result := replay.call(args, kwargs)) is not MISS:
                    return result
        for replay in self.resizing.replays:
            if replay is not missed:
                self._make_latest(replay)
                if (result := replay.call(args, kwargs)) is not MISS:
                    return result
        if cpython.numpy_may_raise():
            return self._call_plainly(Obstacle.ERROR_STATE.value, args, kwargs)
        pause = self._pause if shapes.are_passing else shapes.pause
        if pause.calls > 0:
            pause.calls -= 1
            shapes.note_plain_call()
            return self._call_plainly(pause.reason, args, kwargs)
        return self._follow(args, kwargs, shapes, pause)

    def _follow(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Shapes, pause: budget.Pause
    ) -> Any:
        with self._lock.current:
            self._count_hits()
            hits, self._hits_in_a_row = self._hits_in_a_row, 0
        resizing = self.resizing
        resizing.note_call(args, kwargs, hits)
        shapes.take_tracers = not shapes.are_passing or resizing.is_hopeful
        shapes.stand_for_others = shapes.are_passing and resizing.is_due(
            self.prover.hands_out_tracers
        )
        transaction = Transaction(self, args, kwargs, shapes)
        try:
            try:
                transaction.run()
            finally:
                transaction.end()
        except INTERRUPTS:  # It may have come during the first attempt.
            transaction.end()
            raise
        if transaction.replay is not None:
            self._put_first(transaction.replay, shapes)
        if transaction.proved is not None:
            resizing.learn(self, transaction.proved, self.shown.named(args), kwargs)
        elif transaction.is_resizable and shapes.are_passing:
            resizing.note_followed()
        if transaction.compiled:
            self.compiling_calls += 1
            self._retire_evicted()
        if transaction.stays_plain and transaction.fallback:
            pause.lengthen(transaction.fallback)
        elif pause.has_lost_enough(transaction.loss - hits * budget.REPLAY_GAIN):
            pause.lengthen(_TOO_SMALL if shapes.are_passing else _ALWAYS_TOO_SMALL)
        else:
            pause.shorten()
        if self._code is not None:
            budget.note_first_graph(self._code, self.cache.first_graph)
        self._count(transaction.compiled, transaction.fallback)
        return transaction.results[0]

    def _call_plainly(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.function(*args, **kwargs)
        self._count(False, reason)
        return result

    def _new_shapes(self, key: tuple[Any, ...] | None) -> Shapes:
        rank, self._shapes_seen = self._shapes_seen, self._shapes_seen + 1
        with self._lock.current:
            self._count_hits()
        return Shapes(
            rank, self._counts.traces + self._counts.replays, rank == 0 and _has_ragged_list(key)
        )

    def _is_still_best(self, replay: Replay) -> bool:
        """Review a replay on a family's code. If it takes most calls, its sizes get their own."""
        hits = replay.hits[0]
        if hits < replay.patience[0]:
            return True
        if 2 * hits < sum(vars(self.stats).values()) - self._counts.followed:
            replay.patience[0] = 2 * hits
            return True
        assert replay.schedule is not None
        self.cache.settle(replay.schedule)
        return False

    def _count_hits(self) -> None:
        """Only the latest replay can have been hit since this was last done."""
        replay = self._latest
        if replay is not None and (new := replay.hits[0] - self._hits_counted):
            self._hits_counted += new
            self._hits_in_a_row += new
            self._counts.replays += new
            self._followed_in_a_row, self.is_replaying = 0, True
            self.cache.budget.earn(new * replay.schedule.code.saving if replay.schedule else 0)

    def _put_first(self, replay: Replay, shapes: Shapes) -> None:
        shapes.replays = [replay, *[x for x in shapes.replays if x is not replay]][:MAX_REPLAYS]
        self._make_latest(replay)

    def _make_latest(self, replay: Replay) -> None:
        with self._lock.current:
            self._count_hits()
            self._latest, self._hits_counted, self.likeliest = replay, replay.hits[0], replay.call

    def _retire(self, replays: list[Replay]) -> None:
        with self._lock.current:
            if any(replay is self._latest for replay in replays):
                self._count_hits()
                self._latest, self.likeliest = None, _no_replay

    def _retire_evicted(self) -> None:
        for shapes in self.shapes.values():
            gone = [x for x in shapes.replays if x.schedule and x.schedule.code.evicted]
            shapes.replays = [x for x in shapes.replays if not any(x is each for each in gone)]
            self._retire(gone)

    def _count(self, compiled: bool, fallback: str | None) -> None:
        with self._lock.current:
            counts, self.is_replaying = self._counts, False
            if fallback:
                counts.fallbacks += 1
            elif compiled:
                counts.traces += 1
                self._followed_in_a_row = 0
            else:
                counts.replays += 1
                counts.followed += 1
                self._followed_in_a_row += 1
        if fallback and (self.options.strict or fallback not in self.fallback_reasons):
            self._report_fallback(fallback)
        elif self.options.strict and self._followed_in_a_row > _WARM_UP_CALLS:
            finding = self.prover.finding
            # A debugger is no fault of the code.
            if finding is None or finding.obstacle is not Obstacle.DEBUGGER:
                raise StaticGraphError(self.why_followed())

    def why_followed(self) -> str:
        finding = self.prover.finding or Finding.of("its shapes or its paths keep changing")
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
            fix="decorate, once, the part whose operations stay the same; explain() tells more.",
            site=site,
        )
        if self.options.strict:
            raise StaticGraphError(message)
        if not self.options.quiet:
            file, line = site[:2] if site else ("<unknown>", 0)
            warnings.warn_explicit(message, FallbackWarning, file, line)
        self.fallback_reasons.add(reason)


def _shapes_of(values: Any, room: list[int], depth: int = _MAX_DEPTH) -> tuple[Any, ...] | None:
    """Return a key that calls must share to share a replay. It runs none of the user's code."""
    found: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is np.ndarray:
            found.append(value.shape)
        elif kind is tuple or kind is list or kind is dict:
            if len(value) <= _MAX_ITEMS:
                items, room[0] = value.values() if kind is dict else value, room[0] - len(value)
                inner = _shapes_of(items, room, depth - 1) if depth and room[0] >= 0 else None
                if inner is None:  # A part of a large tree says nothing of the whole.
                    return None
                found.append(inner)
        elif issubclass(kind, Variable):
            found.append(getattr(value.stored_array, "shape", None))
        elif is_gpu_array(value):
            found.append(value.shape)
    return tuple(found)


def _has_ragged_list(key: tuple[Any, ...] | None) -> bool:
    """Tell whether a key of `_shapes_of` has a list of arrays of three lengths or more."""
    lists = [x for x in key or () if x and all(type(item) is tuple for item in x)]
    return any(len({shape[:1] for shape in x}) > 2 or _has_ragged_list(x) for x in lists)


class _Updates(StaticFunction):
    """`optimizer.update()` for a decorated link. Users' own rules and hooks were not decorated."""

    _lookups: Sequence[int] = ()

    def __call__(self, optimizer: Any) -> None:
        if self.likeliest((optimizer,), {}) is not MISS:
            return
        # With another number of lookups in each step, no replay would be used again.
        earlier, self._lookups = self._lookups, fields.lookup_counts(optimizer)
        is_steady = not (earlier and self._lookups) or earlier == self._lookups
        parts = fields.parts_of(optimizer)
        if is_steady and all(origin_of_class(type(x)) is Origin.FRAMEWORK for x in parts):
            self.call((optimizer,), {})
        else:
            self.function(optimizer)
