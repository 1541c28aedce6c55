"""A call whose Python runs. However it ends, it leaves no tracer and no changed process state."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from staticgraph.capture import cpython
from staticgraph.capture.backward.residuals import bundle
from staticgraph.capture.backward.segment import Segment, Tapes
from staticgraph.capture.budget import FREE_COMPILES, LONG_COMPILE, cost_of, loss_of_following
from staticgraph.capture.cache import Cache, Found, Request
from staticgraph.capture.guards.prover import Proof, Prover, Shapes
from staticgraph.capture.guards.replay import Replay, Run
from staticgraph.capture.loops import rolling
from staticgraph.capture.origins import rose_in_users_code
from staticgraph.capture.resizing.attempt import Proved
from staticgraph.capture.runners import Runner
from staticgraph.capture.tracing import cupy_calls
from staticgraph.capture.tracing.aliasing import any_overlap
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.capture.tracing.trace import Trace
from staticgraph.capture.tracing.tracer import array_of, final_value, real_of
from staticgraph.capture.tracing.untrace import Sweep
from staticgraph.compiler import Rejected
from staticgraph.core.stepping import Stepper
from staticgraph.core.variable import Variable
from staticgraph.errors import Site
from staticgraph.ir.interpreter import interpret
from staticgraph.ir.obstacles import SHARED_WRITES, Obstacle
from staticgraph.ir.op import Kind, slot
from staticgraph.support.arrays import Array, duplicate
from staticgraph.support.configuration import config

INTERRUPTS = (KeyboardInterrupt, MemoryError)
"""What may be raised at any line, those of a clean-up included."""
_OBJECTS_PER_COLLECTION = 100_000


class Owner(Protocol):
    """The decorated function, as a call sees it."""

    function: Callable[..., Any]
    options: Any
    shown: Any
    prover: Prover
    cache: Cache
    tapes: Tapes
    compiling_calls: int
    unrolled: dict[Site | None, str]


class Call(CallRecording):
    """A recording that runs its traces as schedules."""

    defers_gradients = True

    def __init__(self, owner: Owner, shapes: Shapes) -> None:
        super().__init__()
        self.owner, self.shapes = owner, shapes
        is_early = owner.compiling_calls < FREE_COMPILES
        self._is_urgent = owner.options.is_resumable and is_early and not shapes.are_passing
        self.loss = 0.0  # Against eager mode.
        self.is_futile = False  # Whether nothing of it was worth compiling.
        self.compiled = self.failing = self.finished = False
        self.proof: Proof | None = None
        self.fallback: str | None = None
        self.error: BaseException | None = None  # Of a run that must not be tried again.
        self.schedules_run = 0
        self.found: Found | None = None  # Of its last trace, if a family served that.
        self.has_waited = False  # Whether a trace was interpreted.
        self.run = Run(None, (), (), set())
        self._results: list[Array] = []
        self._has_run: list[None] = []
        # Arrays and their old contents, while graph breaks have run only a part of an update.
        self._overwritten: dict[int, tuple[Array, Array]] = {}

    def _run(self, trace: Trace, inputs: list[Array], graph_break: Obstacle | None) -> list[Array]:
        if self.error is not None:
            raise self.error
        is_proving = self.proof is not None and self.proof.holds
        self.provisional |= graph_break in SHARED_WRITES and not is_proving
        for tracer in self.written.values() if self.updating or self._overwritten else ():
            if id(array := tracer._real) not in self._overwritten:
                self._overwritten[id(array)] = array, duplicate(array)
        try:
            schedule = None if self.plain or self.failing else self._runner_for(trace, inputs)
            self.schedules_run += 1
            if schedule is not None:
                scalars = schedule.scalars.arrays(self.scalars)
                written = {id(tracer._real) for tracer in self.written.values()}
                self.run = Run(schedule, self.sources, scalars, written)
                for arrays in (inputs, _apart(inputs, written)):
                    try:
                        self._results = schedule.outputs()
                        schedule.run([*arrays, *scalars], self._results, self._has_run)
                        return self._results
                    except Rejected as refusal:
                        cause = str(refusal)
                self.fallback = f"the schedule refused its arrays: {cause}"
            return interpret(trace.graph(self.scalars), inputs)
        except BaseException as error:
            communicates = any([entry[0].op.kind is Kind.COLLECTIVE for entry in trace.entries])
            if communicates or isinstance(error, MemoryError):
                self.error = error
            raise

    def _runner_for(self, trace: Trace, inputs: list[Array]) -> Runner | None:
        # Sequences of uneven length seldom come twice, so a long compile waits until they have.
        is_doubtful = self.shapes.are_ragged and cost_of(trace.entries) > LONG_COMPILE
        request = Request(
            trace, self.scalars, inputs, self.labels, self.sites,
            self.shapes.sightings, self.shapes.are_passing or is_doubtful, self.provisional,
            not self.schedules_run, self._is_urgent,
        )  # fmt: skip
        runner = self.owner.cache.runner_for(request)
        self.compiled |= request.is_new
        self.found = request.found if runner is not None and runner.code.family else None
        self.has_waited |= runner is None
        options = self.owner.options
        if self.shapes.are_passing or options.never_replays or not options.is_resumable:
            self.loss += loss_of_following(trace.entries)
        if request.refusal is not None:
            self.fallback, self.is_futile = request.refusal, not self.run.schedule
        return runner

    def roll(self, stepper: Stepper, is_lean: bool) -> list[Variable] | None:
        return rolling.roll(self, stepper, is_lean, self.owner.unrolled)

    def distrust(self) -> None:
        if self.proof is not None:
            self.proof.walk = None  # It holds every array, which would all look shared.
        self.stop_proving()
        super().distrust()

    def _restart(self) -> None:
        if not self.updating:
            self._overwritten = {}
        self._has_run, self._results = [], []
        super()._restart()

    def finish(self) -> tuple[Run, Segment | None]:
        """Run the rest, and give the results that have a history their creator."""
        self.end_forgetting(self.owner.options.keep_graph or bool(self.plain))
        parts = None if self.plain else bundle(self, self.owner.options.keep_graph)
        outputs = self.flush(None)
        self.finished = True
        run = self.run._replace(outputs=outputs)
        if parts is None:
            return run, None
        template, inputs, nodes, saved, scalars = parts
        tape = self.owner.tapes.of(template, scalars)
        segment = Segment(tape, inputs, nodes, saved, scalars, tape.scalars.observe(scalars))
        segment.opaque = self.fallback is not None
        return run, segment

    def salvage(self, error: BaseException | None) -> None:
        """Compute what was recorded before an exception, as eager mode would have, if possible."""
        self.failing = True
        cuts_an_update = isinstance(error, INTERRUPTS) and (self.updating or self.error is error)
        if cuts_an_update or (
            isinstance(error, KeyboardInterrupt) and not rose_in_users_code(error)
        ):
            self._drop_writes()
        with contextlib.suppress(Exception):  # The values are lost, and `close` drops them.
            if self._has_run:
                self.deliver(self._results)
            else:
                self.flush(None)
        self.finished = True

    def _drop_writes(self) -> None:
        """Half an update is of no use to anybody."""
        self.written.clear()
        if self.updating or not self._has_run:
            for array, before in reversed(self._overwritten.values()):
                array[...] = before


class Transaction:
    """Runs one call. `end` must follow, and may be repeated if it is itself interrupted."""

    def __init__(
        self, owner: Owner, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Shapes
    ) -> None:
        self.owner, self.args, self.kwargs = owner, args, kwargs
        self.recording: Any = Call(owner, shapes)
        self.shapes = shapes
        self.results: list[Any] = []
        self.replay: Replay | None = None
        self.compiled = False
        self.fallback: str | None = None
        self.loss = 0.0
        self.is_resizable = False  # Whether a replay for other sizes could have stood for it.
        self.proved: Proved | None = None
        self.stays_plain = False  # Whether the next calls would most likely not be traced either.
        # Each undoes a change, is entered before that is made, and does no harm if it was not.
        self._undo: list[Callable[[], Any]] = self.recording.undo
        self._segment: Segment | None = None
        self._leftovers = weakref.ref(self.recording)
        self._sweep: Sweep | None = None

    def run(self) -> None:
        owner, recording, undo = self.owner, self.recording, self._undo
        self._collect_rarely()
        arguments, kwargs = owner.shown.named(self.args), self.kwargs
        watcher, recording.proof, arguments, kwargs = owner.prover.prepare(
            recording, arguments, kwargs, self.shapes, undo
        )
        recording.enter_arguments()
        cupy_calls.take_tracers(undo)
        backprop, error_state = vars(config).get("enable_backprop"), cpython.error_state()
        undo.append(lambda: _restore_modes(backprop, error_state))
        undo.append(lambda: setattr(slot, "recorder", None))
        slot.recorder = recording
        if watcher is not None:
            undo.append(watcher.stop)
            watcher.start()
        self.results.append(owner.function(*arguments.values(), **kwargs))
        self._undo_changes(keep=1)
        run, self._segment = recording.finish()
        if recording.plain:
            recording.fallback = str(recording.plain)
        self.stays_plain = bool(recording.plain) or recording.is_futile
        self.compiled, self.fallback = recording.compiled, recording.fallback
        self.loss = recording.loss
        self.replay = owner.prover.conclude(
            recording,
            recording.proof,
            None if self.fallback or recording.has_waited else run,
            self._segment,
            self.results[0],
        )
        if recording.found is not None and not (recording.finding or recording.fallback):
            self.is_resizable = True
            if self.replay is not None and self.shapes.stand_for_others:
                coverage, tape = (
                    recording.proof.watcher.coverage,
                    self._segment and self._segment.tape,
                )
                self.proved = Proved(self.replay, coverage, recording.found, tape)

    def _collect_rarely(self) -> None:
        """A trace is many objects that all stay alive, which the collector would scan in vain."""
        usual = gc.get_threshold()[0]

        def restore() -> None:
            if gc.get_threshold()[0] == _OBJECTS_PER_COLLECTION != usual:
                gc.set_threshold(usual)

        self._undo.append(restore)
        if 0 < usual < _OBJECTS_PER_COLLECTION:
            gc.set_threshold(_OBJECTS_PER_COLLECTION)

    def _undo_changes(self, keep: int = 0) -> None:
        while len(self._undo) > keep:
            self._undo[-1]()
            self._undo.pop()

    def end(self) -> None:
        error = None if self.results else sys.exception()
        self._undo_changes(keep=1)
        if self.recording is not None:
            self._close(self.recording)
            self.recording = None  # From here on, only its tracers keep it alive.
        assert self._sweep is not None
        owner, sweep = self.owner, self._sweep
        sweep.add(self.results)
        sweep.through_containers()
        sweep.add(*self._containers, self.results, error, self.args, self.kwargs, owner.function)
        sweep.add(vars(config))
        sweep.through_objects()
        if self._handed_out and self._leftovers() is not None:
            owner.prover.hands_out_tracers = False  # So that this is seldom needed again.
            sweep.through_referrers(self._leftovers)
        self._undo_changes()

    def _close(self, recording: Call) -> None:
        if self._sweep is None:
            if not recording.finished:
                recording.salvage(sys.exception())
            if (segment := self._segment) is not None:
                segment.saved = [array_of(x) if hasattr(x, "_real") else x for x in segment.saved]
                for node in segment.inputs:
                    node.data = real_of(node.data)
            recording.close()
            self._handed_out = not recording.began_exposed
            self._containers, leftovers = list(recording.containers.values()), self._leftovers
            self._sweep = Sweep(final_value, recording.originals, is_done=lambda: not leftovers())
        recording.forget()


def _apart(inputs: list[Array], written: set[int]) -> Iterator[Array]:
    """Yield the inputs, with copies of those that are only read and overlap one that is written."""
    targets = [x for x in inputs if id(x) in written]
    for x in inputs:
        yield duplicate(x) if id(x) not in written and any_overlap(targets, [x]) else x


def _restore_modes(backprop: bool | None, error_state: object) -> None:
    """An interrupt may have come between the framework's change of these and its `with` block."""
    if isinstance(sys.exception(), INTERRUPTS):
        vars(config).pop("enable_backprop", None)
        vars(config).update({} if backprop is None else {"enable_backprop": backprop})
        cpython.restore_error_state(error_state)
