"""Proves that a step of a loop leaves Python as it found it, so that the next would do the same.

It is a replay's proof, with no guards and no effects: the lines of one step say what to walk before
the next, which must run no other line and change nothing that the walk has reached.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from staticgraph.capture.guards.builder import Walk
from staticgraph.capture.guards.bytecode import Coverage, GlobalUse
from staticgraph.capture.guards.codegen import Source
from staticgraph.capture.guards.purity import PROBES, Impure
from staticgraph.capture.guards.watcher import CoverageWatcher, Hook
from staticgraph.capture.origins import differs, is_constant
from staticgraph.capture.tracing.array_recorder import is_liftable
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.capture.tracing.tracer import Tracer, root_of
from staticgraph.ir.obstacles import Finding, Obstacle


class StepWalk(Walk):
    """Meets tracers that have no value yet, and needs no guards on arrays."""

    def __init__(self, coverage: Coverage) -> None:
        super().__init__(coverage)
        self.tracers: list[Tracer] = []

    def _resolve(self, reference: GlobalUse) -> Callable[[], None] | None:
        name = reference.names[0]
        is_spied = name in PROBES and type(reference.ran.globals.get(name)) is functools.partial
        return None if is_spied else super()._resolve(reference)

    def _visit_array(self, value: Any, source: Source, is_state: bool) -> None:
        if type(value) is Tracer:
            root = root_of(value)
            self.tracers.append(root)
            # A write to a real array through its tracer is in the trace. Any other is not.
            value, is_state = root._real, is_state or not root._shared
        if value is not None and not is_liftable(value):
            self.refuse(source, "is a special kind of array")
        if value is not None and not is_state:
            self.remember(source, lambda: [value.shape, value.tobytes()])

    def change(self) -> str | None:
        """Say what is not as it was, if anything."""
        for source, read, before, _ in self.snapshots:
            after = read()
            if not isinstance(before, list):
                before, after = ([*x.keys(), *x.values()] for x in (before, after))
            if len(before) != len(after) or not all(map(_is_same, before, after)):
                return f"it changes {source.label}"
        return None


def _is_same(before: Any, after: Any) -> bool:
    return before is after or (is_constant(before) and not differs(after, before))


class _Notes:
    """Stands for the recording and its vetter. What is found here is no obstacle to the call."""

    is_proving = False
    finding: Finding | None = None

    def __init__(self, recording: CallRecording) -> None:
        self._recording = recording

    def __getattr__(self, name: str) -> Any:
        return getattr(self._recording, name)

    def keep_python(self, obstacle: Obstacle, detail: str = "") -> None:
        self.finding = self.finding or Finding(obstacle, detail, None)

    def vet(self, *arguments: Any) -> None:
        """The call's own watcher does so, if it has to be done."""

    check_operands = expose = vet
    site = property(None, lambda self, site: setattr(self._recording, "site", site))


class StepWatcher(CoverageWatcher):
    """Notes the lines of one step. Whatever watches the call goes on doing so."""

    def __init__(self, recording: CallRecording, expected: Coverage) -> None:
        notes: Any = _Notes(recording)
        super().__init__(notes, expected)
        self._call, self.vetter, self.notes = recording, notes, notes
        self._outer: Any = sys.gettrace()
        self._was_watched, self._did_collect, self._is_on = recording.watched, gc.isenabled(), False

    def run(self, body: Callable[..., Any], *arguments: Any) -> Any:
        self._call.undo.append(self._end)  # An interrupt may come at any line.
        try:
            self._hook, self._is_on = self._on_any_call, True
            gc.disable()  # Finalizers would pass for the body's own code.
            self._call.watched = True
            sys.settrace(self._hook)
            return body(*arguments)
        finally:
            self.surprised |= sys.gettrace() is not self._hook
            self._end()
            self._take_outer_probes()

    def _end(self) -> None:
        """It may be called again, and before anything has been changed."""
        if self._hook is not None and sys.gettrace() in (self._hook, self._outer):
            sys.settrace(self._outer)
            self._call.watched = self._was_watched
        if self._is_on and self._did_collect:
            gc.enable()
        self._hook, self._is_on = None, False
        self.stop()

    def _on_any_call(self, frame: FrameType, event: str, argument: Any) -> Hook | None:
        theirs = self._outer and self._outer(frame, event, argument)
        ours = self._on_call(frame, event, argument)
        if not (theirs and ours):
            return theirs or ours

        def both(frame: FrameType, event: str, argument: Any) -> None:
            theirs(frame, event, argument)
            ours(frame, event, argument)

        return both

    def _take_outer_probes(self) -> None:
        """Only the first watcher to meet `getattr` sees its calls, so its notes have to do."""
        outer = getattr(self._outer, "__self__", None)
        while isinstance(outer, CoverageWatcher):
            self.coverage.probes |= outer.coverage.probes
            outer = getattr(getattr(outer, "_outer", None), "__self__", None)
        self.surprised |= not self.coverage.probes <= self.expected.probes


class StepProof:
    """Takes the steps of one loop, for as long as none has been proved."""

    def __init__(self, recording: CallRecording) -> None:
        self._recording = recording
        self._lines: Coverage | None = None
        self.walk: StepWalk | None = None
        """Set if the latest step was proved."""
        self.doubt: str | None = None
        """Otherwise, why it was not."""

    def __call__(self, body: Callable[..., Any], *arguments: Any) -> Any:
        recording, walk = self._recording, self._walked(body)
        watcher = StepWatcher(recording, walk.mentions.coverage if walk else Coverage())
        finding, walked_tape, reports = (
            recording.finding,
            recording.walked_tape,
            len(recording.reports),
        )
        try:
            recording.finding, recording.walked_tape = None, False
            result = watcher.run(body, *arguments)
            own = recording.finding or watcher.notes.finding
            effect = own or (recording.walked_tape and Obstacle.TAPE.value)
        finally:
            recording.finding = finding or recording.finding
            recording.walked_tape |= walked_tape
        self._lines = watcher.coverage
        if len(recording.reports) > reports or effect:
            self.doubt = str(effect or "it reports a value")
        elif walk is not None:
            ran = watcher.coverage.functions
            is_explored = all([key in walk.explored_code for key in ran if ran[key].is_users])
            is_known = is_explored and not watcher.surprised
            self.doubt = walk.change() if is_known else "it runs lines that were not foreseen"
        self.walk = None if self.doubt else walk
        return result

    def _walked(self, body: Callable[..., Any]) -> StepWalk | None:
        if self._lines is None:
            return None
        try:
            with self._recording.unwatched():
                walk = StepWalk(self._lines)
                walk.start(body, {}, {})
        except Impure as impure:
            self.doubt = str(impure)
            return None
        return walk
