"""Decides which calls to watch, and makes a replay from one that proves pure.

The walk has to see the state before the call, and needs to know which lines will run. So it goes
by the lines that earlier calls ran, and the proof holds if this call runs no others.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from staticgraph.capture.backward.segment import Segment
from staticgraph.capture.guards.builder import Walk
from staticgraph.capture.guards.bytecode import Coverage
from staticgraph.capture.guards.purity import Impure
from staticgraph.capture.guards.replay import Replay, Run, Writer
from staticgraph.capture.guards.watcher import Watcher
from staticgraph.capture.tracing.array_recorder import Finding
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.ir.obstacles import Obstacle
from staticgraph.support.arrays import is_array
from staticgraph.support.collector import without_collections

_FREE_ATTEMPTS = 8
_LONGEST_WAIT = 512
_OBSTRUCTED_CALLS = 2  # The first call often is, by initialization.

_watching = threading.Lock()  # A watcher shadows names in modules, which all threads share.


def _is_lasting(finding: Finding | None) -> bool:
    return finding is not None and finding.obstacle is not Obstacle.SHARED_WRITE


class Proof:
    """One attempt."""

    def __init__(self, recording: CallRecording, walk: Walk | None) -> None:
        self.recording, self.walk = recording, walk
        self.watcher = Watcher(recording, walk.mentions.coverage if walk else Coverage())

    @property
    def holds(self) -> bool:
        """Whether the walk has covered the call so far, so that a shared array really is."""
        is_covered = self.walk is not None and not self.watcher.surprised
        return is_covered and not _is_lasting(self.recording.finding)


class Prover:
    """Watches calls of one function, ever more rarely while that leads to nothing."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.finding: Finding | None = None
        self._guesses: list[Coverage] = []
        self._untested: Replay | None = None
        self._failures = self._wait = self._obstructed = 0

    def note(self, finding: Finding | None) -> None:
        """Take in what kept a call's Python running, such as a read, if anything did."""
        self.finding = finding or self.finding
        self._obstructed = self._obstructed + 1 if _is_lasting(finding) else 0

    def _is_due(self) -> bool:
        if sys.gettrace() is not None:
            self.finding = Finding(Obstacle.DEBUGGER, "", None)
            return False
        if self._untested is not None and self._untested.hits[0]:
            self._untested, self._failures, self._wait = None, 0, 0
        self._wait -= 1
        return self._wait < 0

    @contextlib.contextmanager
    def attempt(
        self, recording: CallRecording, arguments: dict[str, Any], kwargs: dict[str, Any]
    ) -> Iterator[Proof | None]:
        """Give a proof to carry out during the block, if one is due."""
        if not self._is_due() or not _watching.acquire(blocking=False):
            yield None
            return
        try:
            self._failures += 1
            excess = self._failures - _FREE_ATTEMPTS
            self._wait = min(2 ** min(excess, 20), _LONGEST_WAIT) if excess > 0 else 0
            # A walk holds every array, which makes them look shared and cuts the call to pieces.
            is_futile = self._obstructed >= _OBSTRUCTED_CALLS
            proof = Proof(recording, None if is_futile else self._walk(arguments, kwargs))
            if proof.walk is not None:
                recording.trusted = _unaliased(proof.walk)
                for link, name in proof.walk.named_state:
                    recording.lift_entries(vars(link), [name])
            recording.locating = recording.watched = True
            with without_collections():
                yield proof
            latest = proof.watcher.coverage
            self._guesses = [proof.watcher.expected | latest, latest] if proof.walk else [latest]
        finally:
            _watching.release()

    def _walk(self, arguments: dict[str, Any], kwargs: dict[str, Any]) -> Walk | None:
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
        self, proof: Proof, run: Run, segment: Segment | None, result: Any, needs_training: bool
    ) -> Replay | None:
        """Return the replay of a call that has ended, if it was pure."""
        if proof.walk is None or proof.watcher.surprised or proof.recording.finding:
            return None
        try:
            writer = Writer(proof.walk, proof.recording, run, segment)
            replay = writer.write(proof.watcher.coverage, result, needs_training)
        except Impure as impure:
            self.finding = Finding.of(str(impure), impure.site)
            return None
        self.finding = None
        if self._untested is not None:
            self.finding = self._change_since(self._untested, replay, proof.walk)
        self._untested = replay
        return replay

    def _change_since(self, old: Replay, new: Replay, walk: Walk) -> Finding | None:
        for path, fact in new.facts.items():
            if old.facts.get(path, fact) != fact:
                change = f"{path} keeps changing ({old.facts[path]}, then {fact})"
                return Finding.of(change, walk.site_of(path))
        return None


def _unaliased(walk: Walk) -> set[int]:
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
    # A view's base is the owner, unless something that is not an array stands between.
    loose = [a for a in walk.compared.values() if a.base is not None and not is_array(a.base)]
    return {key for key in found if not any(np.may_share_memory(walk.state[key], a) for a in loose)}
