"""Decides when to try for a replay that takes new sizes. Like the budget, it goes by counts."""

from __future__ import annotations

import traceback
from collections import deque
from typing import Any

from staticgraph.capture.guards.purity import Impure
from staticgraph.capture.guards.replay import Replay
from staticgraph.capture.resizing.attempt import Attempt, Proved
from staticgraph.capture.resizing.dry_run import array_in, holders_of_arrays
from staticgraph.capture.resizing.held_signals import signals_held
from staticgraph.ir.traced_sizes import NEEDS_A_NUMBER, Escaped
from staticgraph.support.arrays import Shape
from staticgraph.support.settings import debugging

MAX_REPLAYS = 8
_EXAMPLES = 8
_FIRST_WAIT = 2
_WAIT_FOR_ANOTHER_GRAPH = 32  # NumPy's work on the arguments would join the graph, at a compile.
_PATIENCE = 16  # Calls in a row that may be watched, which is slow, without leading to a replay.
_PROOFS_IN_A_ROW = 3
_BACK_OFF = 8


class Resizing:
    """One function's replays for changing sizes, and the account of its attempts at more."""

    def __init__(self) -> None:
        self.replays: list[Replay] = []
        self.obstacle: str | None = None  # Why the last attempt failed.
        self._examples: deque[list[Shape]] = deque(maxlen=_EXAMPLES)
        self._followed, self._wait = 0, _FIRST_WAIT
        self._patience, self._shadows_captured = _PATIENCE, False

    @property
    def is_hopeful(self) -> bool:
        """Whether calls on new shapes should record the graph that a replay would have."""
        return self._patience > 0

    def note_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], hits: int) -> None:
        """Note a followed call, which comes after so many replays."""
        self._patience = _PATIENCE if hits and self.replays else self._patience - 1
        holders = holders_of_arrays((*args, *kwargs.values()))
        self._examples.append([array_in(holder).shape for holder in holders])

    def note_followed(self) -> None:
        """Count a call that ran one schedule of a family, and did nothing that a replay cannot."""
        self._followed += 1

    def is_due(self, computes_with_arguments: bool) -> bool:
        """Tell whether the next call is worth a proof, though its shapes may never come again."""
        needs_another_graph = computes_with_arguments and not self.is_hopeful
        wait = max(self._wait, _WAIT_FOR_ANOTHER_GRAPH * needs_another_graph)
        if self._followed >= wait + _PROOFS_IN_A_ROW:
            self._followed, self._wait = 0, _BACK_OFF * wait
        return self._followed >= wait

    def learn(self, owner: Any, proved: Proved, arguments: dict[str, Any], kwargs: Any) -> None:
        with signals_held():
            self._learn(owner, proved, arguments, kwargs)

    def _learn(self, owner: Any, proved: Proved, arguments: dict[str, Any], kwargs: Any) -> None:
        """A captured array can do more than its tracer, so it gets one only after a failure."""
        attempt = Attempt(owner, proved, self._shadows_captured)
        self._followed = 0
        try:
            try:
                replay = attempt.run(arguments, kwargs, list(self._examples))
            finally:
                attempt.end()
        except (KeyboardInterrupt, MemoryError):  # It may have come while the attempt was ending.
            attempt.end()
            raise
        except (Escaped, Exception) as error:
            if debugging("retrace"):
                traceback.print_exc()
            is_explained = isinstance(error, Escaped | Impure)
            self.obstacle = str(error) if is_explained else NEEDS_A_NUMBER
            needs_a_number = self.obstacle == NEEDS_A_NUMBER
            if needs_a_number and attempt.has_captured and not self._shadows_captured:
                self._shadows_captured = True
                return
            # What code does with a size is in its lines, and so will hardly change.
            self._wait *= _BACK_OFF ** (3 if needs_a_number else 1)
            self._patience = self._patience if self.replays else 0
        else:
            self.replays, self.obstacle = [replay, *self.replays][:MAX_REPLAYS], None
            self._wait *= _BACK_OFF // 2
