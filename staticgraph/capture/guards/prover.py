"""Decides which calls to watch, and makes a replay from one that proves pure.

The walk has to see the state before the call, and needs to know which lines will run. So it goes
by the lines that earlier calls ran, and the proof holds if this call runs no others.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.capture import cpython
from staticgraph.capture.backward.segment import Segment
from staticgraph.capture.budget import Pause
from staticgraph.capture.guards.builder import Walk
from staticgraph.capture.guards.bytecode import Coverage
from staticgraph.capture.guards.purity import Impure
from staticgraph.capture.guards.replay import Replay, Run, Writer
from staticgraph.capture.guards.watcher import CoverageWatcher, Watcher
from staticgraph.capture.tracing.aliasing import hides_its_owner
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.capture.tracing.tracer import real_of
from staticgraph.capture.tracing.untrace import Sweep
from staticgraph.ir.obstacles import SHARED_WRITES, Finding, Obstacle
from staticgraph_kernels import system

_FREE_ATTEMPTS = 8
_LONGEST_WAIT = 512
_SIGHTINGS_AMONG_PLAIN_CALLS = 64  # A compile and a proof cost about that many calls.
_OBSTRUCTED_CALLS = 2  # The first call often is, by initialization.

_watching: dict[None, object] = {}  # Its one owner shadows names in modules, which threads share.
system.at_fork(after_in_child=_watching.clear)

Arguments = dict[str, Any]


def only_watcher(undo: list[Callable[[], Any]]) -> bool:
    """Try to be the one call that may shadow names in modules, until `undo` has run."""
    token = object()
    undo.append(lambda: _watching.get(None) is token and _watching.pop(None))
    return _watching.setdefault(None, token) is token


class Shapes:
    """The calls whose arguments have one set of shapes."""

    def __init__(self, rank: int, calls: int, are_ragged: bool) -> None:
        """So many other sets of shapes, and so many calls, came before these."""
        self.sightings, self.are_ragged = 0, are_ragged
        self.replays: list[Replay] = []
        self.pause = Pause()
        self.stand_for_others = False  # Whether a proof for them may lead to one for any sizes.
        self.take_tracers = True  # Whether they are worth watching, so that code may get tracers.
        # Where shapes keep changing, a proof pays only for those that recur.
        is_usual = rank == 0 or (rank == 1 and calls > 1)
        self._sightings_needed = 1 if is_usual else 2 if rank < 4 else 8

    @property
    def are_passing(self) -> bool:
        return self.sightings < self._sightings_needed

    def note_plain_call(self) -> None:
        """Where most calls are not worth tracing, these have to come often to be."""
        if self.are_passing:
            self._sightings_needed = _SIGHTINGS_AMONG_PLAIN_CALLS


def _is_lasting(finding: Finding | None) -> bool:
    return finding is not None and finding.obstacle not in SHARED_WRITES


def _is_read(finding: Finding | None) -> bool:
    """NumPy's work that is read straight back, or written into an array, had better just run."""
    reads = Obstacle.READ, Obstacle.PARTIAL_WRITE, Obstacle.SHARED_PARTIAL_WRITE
    return finding is not None and finding.obstacle in reads


class Proof:
    """One attempt. Without a walk, it only learns the call's lines."""

    def __init__(self, recording: CallRecording, walk: Walk | None) -> None:
        self.recording, self.walk, self.had_walk = recording, walk, walk is not None
        expected = walk.mentions.coverage if walk else Coverage()
        self.watcher = CoverageWatcher(recording, expected)
        self.watcher.tests_identity = walk is not None and walk.mentions.tests_identity

    @property
    def holds(self) -> bool:
        """Whether the walk has covered the call so far, so that a shared array really is."""
        is_covered = self.walk is not None and not self.watcher.surprised
        return is_covered and not _is_lasting(self.recording.finding)


class Prover:
    """Watches calls of one function, ever more rarely while that leads to nothing."""

    def __init__(self, function: Any, needs_training: bool) -> None:
        self.function, self._needs_training = function, needs_training
        self.finding: Finding | None = None
        self.hands_out_tracers = True
        """Whether a call that no walk covers gives its code tracers, which it then has to watch.

        That pays only if the code computes with them, and can be trusted to.
        """
        self._guesses: list[Coverage] = []
        self._untested: Replay | None = None
        self._failures = self._wait = self._obstructed = 0
        self._met_threads = self._is_first_of_its_shapes = False

    def _can_watch(self) -> bool:
        if sys.gettrace() is not None:
            self.finding = Finding(Obstacle.DEBUGGER, "", None)
        elif not cpython.is_as_assumed():
            self.finding = Finding(Obstacle.UNKNOWN_PYTHON, "", None)
        else:
            return True
        return False

    def _is_due(self) -> bool:
        if self._untested is not None and self._untested.hits[0]:
            self._untested, self._failures, self._wait = None, 0, 0
        self._wait -= 1
        return self._wait < 0

    def prepare(
        self,
        recording: CallRecording,
        arguments: Arguments,
        kwargs: Arguments,
        shapes: Shapes,
        undo: list[Callable[[], Any]],
    ) -> tuple[Watcher | None, Proof | None, Arguments, Arguments]:
        """Choose how a call is watched, and return the arguments that it is to get."""
        can_watch, is_worth_it = (
            self._can_watch(),
            shapes.stand_for_others or not shapes.are_passing,
        )
        is_attempt = can_watch and is_worth_it and self._is_due() and only_watcher(undo)
        self._is_first_of_its_shapes = not shapes.replays
        hands_out = can_watch and self.hands_out_tracers and shapes.take_tracers
        recording.exposed = not (is_attempt or hands_out)
        arguments = {name: recording.lift_argument(x, name) for name, x in arguments.items()}
        kwargs = {name: recording.lift_argument(x, name) for name, x in kwargs.items()}
        walk = self._attempt(arguments, kwargs) if is_attempt else None
        if walk is not None and recording.has_index_arguments and walk.meets_real_arrays:
            # Indexed by the tracer, a real array would give a view where eager mode gets a copy.
            walk, hands_out, self.finding = None, False, Finding(Obstacle.SEES_TRACERS, "", None)
        if is_attempt and walk is None and not hands_out:
            recording.exposed, sweep = True, Sweep(real_of, recording.originals)
            sweep.add(arguments, kwargs)
            sweep.through_containers()
        recording.began_exposed = recording.exposed
        if not is_attempt:
            watches = can_watch and (self._met_threads or not recording.exposed)
            watcher = Watcher(recording)
            recording.on_write = functools.partial(watcher.watch_stores, can_watch)
            undo.append(watcher.stop)  # A write may start it.
            return watcher if watches else None, None, arguments, kwargs
        if walk is not None:
            recording.trusted, recording.is_proving = unaliased(walk), True
            recording.keeps_layouts = not walk.mentions.may_assign_layout
            recording.meets_real_arrays = walk.meets_real_arrays
            for link, name in walk.named_state:
                recording.lift_entries(vars(link), [name])
        recording.locating = True
        if gc.isenabled():  # Finalizers and callbacks would pass for the call's own code.
            undo.append(gc.enable)
            gc.disable()
        proof = Proof(recording, walk)
        recording.on_write = functools.partial(proof.watcher.watch_stores, can_watch)
        return proof.watcher, proof, arguments, kwargs

    def _attempt(self, arguments: Arguments, kwargs: Arguments) -> Walk | None:
        self._failures += 1
        excess = self._failures - _FREE_ATTEMPTS
        self._wait = min(2 ** min(excess, 20), _LONGEST_WAIT) if excess > 0 else 0
        if self._obstructed >= _OBSTRUCTED_CALLS and self._wait < _LONGEST_WAIT:
            return None
        for guess in self._guesses:
            try:
                walk = Walk(guess)
                walk.start(self.function, arguments, kwargs)
            except Impure as impure:
                self.finding = Finding.of(str(impure), impure.site)
            else:
                return walk
        return None

    def conclude(
        self,
        recording: CallRecording,
        proof: Proof | None,
        run: Run | None,
        segment: Segment | None,
        result: Any,
    ) -> Replay | None:
        """Learn from a call that has ended, and return its replay if it was compiled and pure."""
        finding, walk = recording.finding, proof and proof.had_walk
        self._met_threads |= (
            recording.plain is not None and recording.plain.obstacle is Obstacle.THREADS
        )
        if not recording.began_exposed:
            is_read = _is_read(finding) and not recording.initializing
            self.hands_out_tracers = recording.touched and not (recording.exposed or is_read)
        if walk or not recording.exposed:  # Otherwise any look at an array counts as a read.
            self.finding = finding or self.finding
            self._obstructed = self._obstructed + 1 if _is_lasting(finding) else 0
        elif not (self.hands_out_tracers and _is_read(finding)):
            self.finding = self.finding or finding
        if proof is None:
            return None
        latest = proof.watcher.coverage
        self._guesses = [proof.watcher.expected | latest, latest] if walk else [latest]
        if proof.walk is None or run is None or proof.watcher.surprised or finding:
            return None
        try:
            writer = Writer(proof.walk, recording, run, segment)
            replay = writer.write(latest, result, self._needs_training)
        except Impure as impure:
            self.finding = Finding.of(str(impure), impure.site)
            return None
        self.finding = None
        if self._is_first_of_its_shapes:  # No earlier replay has failed in its place.
            self._failures, self._wait = max(self._failures - 1, 0), 0
        elif self._untested is not None:
            self.finding = self._change_since(self._untested, replay, proof.walk)
        self._untested = replay
        return replay

    def _change_since(self, old: Replay, new: Replay, walk: Walk) -> Finding | None:
        for path, fact in new.facts.items():
            if old.facts.get(path, fact) != fact:
                change = f"{path} keeps changing ({old.facts[path]}, then {fact})"
                return Finding.of(change, walk.site_of(path))
        return None


def unaliased(walk: Walk) -> set[int]:
    """Return the ids of the state arrays whose memory the call can reach in no other way."""
    owners = defaultdict(list)
    for array in [*walk.state.values(), *walk.compared.values()]:
        owners[id(array if array.base is None else array.base)].append(array)
        if array.base is not None and id(array.base) in walk.reached:
            owners[id(array.base)].append(array.base)
    found = set(walk.state) - set(walk.compared)
    for arrays in owners.values():
        for index, a in enumerate(arrays):
            for b in arrays[:index]:
                if a is not b and (not isinstance(a, np.ndarray) or np.may_share_memory(a, b)):
                    found -= {id(a), id(b)}
    arrays = [*walk.state.values(), *walk.compared.values()]
    for a in filter(hides_its_owner, arrays):
        for b in arrays:
            if a is not b and type(a) is type(b) and np.may_share_memory(a, b):
                found -= {id(a), id(b)}
    return found
