"""Whether compiling is likely to pay. It goes by counts and sizes, so that a run repeats."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from types import CodeType
from weakref import WeakKeyDictionary

from staticgraph.capture.tracing.trace import Entry

FREE_COMPILES = 16
"""So many graphs may be compiled before any has saved time."""
MAX_DEBT = 0.4
"""What compiles may cost, in rough seconds, before the graphs that they made have to recur."""
RECURRENCE = 4
_IN_A_ROW = 3  # Calls that compile whatever it costs, as a state or a switch may cause them.
_WAITS = 12
_ENTRIES_IN_A_WAIT = 1000  # A longer trace counts as several waits.
_OPTIMISM = 8  # A graph is expected to come this many times as often as it has.
_HOPE = 50  # A schedule that has run again is expected to run this often.
MAX_LOSS = 0.5
"""What following may lose against eager mode, in rough seconds, before the plain function runs."""
REPLAY_GAIN = 1e-4
"""The rough seconds that even the smallest replay gains, which make up for such losses."""
LONG_COMPILE = 0.5
"""A compile of so many rough seconds waits if its graph may well not come again."""
SHORT_COMPILE = 0.05
"""Above this, a first family waits for a third example, as sizes may agree in two by chance."""
_LONGEST_PAUSE = 512
_REDECORATIONS = 16


def cost_of(entries: Sequence[Entry]) -> float:
    """Estimate a compile's seconds."""
    return 0.005 + 4e-4 * len(entries)


def saving_of(entries: Sequence[Entry]) -> float:
    """Estimate the seconds that a schedule saves on each run: calls of NumPy, and their passes."""
    return 3e-6 * len(entries) + 5e-10 * _work_of(entries)


def loss_of_following(entries: Sequence[Entry]) -> float:
    """Estimate the seconds by which recording these and running their schedule is the slower."""
    return 6e-4 + 3e-6 * len(entries) - 1.5e-9 * _work_of(entries)


def _work_of(entries: Sequence[Entry]) -> int:
    return sum([entry[0].work for entry in entries])


class Budget:
    """One function's account."""

    def __init__(self) -> None:
        self._free, self._saved, self._debt = FREE_COMPILES, 0.0, 0.0
        self._spent = 0.0
        self._in_a_row = self._waits = 0

    def allows(self, entries: Sequence[Entry], sightings: int) -> bool:
        """Judge a graph that has come `sightings` times."""
        cost = cost_of(entries)
        is_affordable = self._free > 0 or self._spent < MAX_DEBT or self._saved >= cost
        if is_affordable and (self._debt < MAX_DEBT or self._in_a_row < _IN_A_ROW):
            return True
        return sightings >= RECURRENCE and _OPTIMISM * sightings * saving_of(entries) >= cost

    def allows_waiting(self, entries: Sequence[Entry]) -> bool:
        """Judge a new graph that would be interpreted, in the hope that it comes again."""
        self._waits += max(len(entries) // _ENTRIES_IN_A_WAIT, 1)
        if self._waits > _WAITS:
            self._in_a_row = max(self._in_a_row, _IN_A_ROW)
            self._debt = max(self._debt, MAX_DEBT)
        return self._waits <= _WAITS

    def spend(self, cost: float, is_first_of_its_call: bool) -> None:
        self._debt, self._in_a_row = self._debt + cost, self._in_a_row + is_first_of_its_call
        self._spent += cost
        if self._free > 0:
            self._free -= 1
        else:
            self._saved = max(self._saved - cost, 0)

    def earn(self, seconds: float) -> None:
        self._saved, self._debt = self._saved + seconds, max(self._debt - _HOPE * seconds, 0)
        self._in_a_row, self._waits = self._in_a_row if self._debt else 0, 0


class Pause:
    """The calls for which the plain function runs. They grow while tracing proves useless."""

    def __init__(self) -> None:
        self.calls, self.reason, self._next = 0, "", 0
        self._loss = 0.0

    def has_lost_enough(self, seconds: float) -> bool:
        """Add what following a call has cost. It is borne up to about the cost of a compile."""
        self._loss = min(max(self._loss + seconds, 0), MAX_LOSS)
        return self._loss == MAX_LOSS

    def lengthen(self, reason: str) -> None:
        self.calls, self.reason = self._next // 2, reason
        self._next = min(4 * self._next + 1, 2 * _LONGEST_PAUSE)

    def shorten(self) -> None:
        self._next //= 4


# For a function's code: its last graph, and for how many decorations in a row that was compiled.
_redecorated: WeakKeyDictionary[CodeType, tuple[Hashable, int]] = WeakKeyDictionary()


def note_first_graph(code: CodeType, graph: Hashable) -> None:
    last, count = _redecorated.get(code, (None, 0))
    _redecorated[code] = (graph, count + 1 if graph == last else 1)


def note_second_call(code: CodeType) -> None:
    _redecorated.pop(code, None)


def is_decorated_for_each_call(code: CodeType) -> bool:
    return _redecorated.get(code, (None, 0))[1] >= _REDECORATIONS
