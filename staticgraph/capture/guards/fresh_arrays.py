"""Puts a tracer in place of an array that a function makes with NumPy, and fills from tracers.

NumPy tells nobody of `zeros[tracer] = 1`: it just reads the tracer. So a variable is noted when
that happens, and in later calls its array is replaced as soon as it is assigned.
"""

from __future__ import annotations

import functools
from types import CodeType, FrameType
from weakref import WeakKeyDictionary

import numpy as np

from staticgraph.capture import cpython
from staticgraph.capture.guards.vetting import interrupts_recording
from staticgraph.capture.tracing.array_recorder import is_liftable
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.ir.op import slot
from staticgraph.ir.sources import Constant
from staticgraph.support.arrays import Array

_VARIABLES = (cpython.Role.LOCAL, cpython.Role.CELL)
_filled: WeakKeyDictionary[CodeType, set[str]] = WeakKeyDictionary()


@functools.lru_cache(maxsize=2048)
def filled_on(code: CodeType) -> dict[int | None, set[str]]:
    """Return, by line, the variables whose items it may assign."""
    steps, found = list(cpython.instructions(code)), dict[int | None, set[str]]()
    for position, store in enumerate(steps):
        if store.opcode in ("STORE_SUBSCR", "STORE_SLICE"):
            loads = [x for x in steps[:position] if x.line == store.line and x.role in _VARIABLES]
            found.setdefault(store.line, set()).update([x.argument for x in loads])
    return found


class Filling:
    """Watches one function that assigns items, in one call."""

    def __init__(self, recording: CallRecording, code: CodeType) -> None:
        self.recording, self.lines = recording, filled_on(code)
        self.known, self.assigned = _filled.setdefault(code, set()), cpython.just_assigned(code)
        self._suspects: list[str] = []
        self._breaks, self._was_provisional = 0, False

    def observe(self, frame: FrameType, event: str) -> None:
        recording = self.recording
        if self._suspects and recording.breaks > self._breaks:
            self.known.update(self._suspects)
        elif self._suspects:
            recording.provisional = self._was_provisional
        self._suspects = []
        if event != "line" or recording.exposed or slot.recorder is not recording:
            return
        for name in self.known.intersection(self.assigned.get(frame.f_lasti, ())):
            if _is_fresh(frame, name) and not interrupts_recording():
                self._trace(frame, frame.f_locals[name])
        names = self.lines.get(frame.f_lineno, set()) - self.known
        self._suspects = [name for name in names if _is_fresh(frame, name)]
        if self._suspects:  # If the line breaks the graph, the next call's graph will be another.
            self._breaks, self._was_provisional = recording.breaks, recording.provisional
            recording.provisional = True

    def _trace(self, frame: FrameType, array: Array) -> None:
        recording = self.recording
        if type(array) is np.ndarray and array.size and _is_uniform(array):
            tracer = Constant(array.flat[0].tobytes(), array.dtype, array.shape)()
        else:
            tracer = recording.copy(recording.lift(array, shared=False))
        cpython.replace_locals(frame, lambda value: tracer if value is array else value)


def _is_fresh(frame: FrameType, name: str) -> bool:
    """Tell whether a variable holds an ordinary array, whose memory nothing else can reach."""
    if not is_liftable(frame.f_locals.get(name)) or not cpython.is_sole_holder(frame, name):
        return False
    array = frame.f_locals[name]
    is_writable = getattr(array.flags, "writeable", True)
    return array.base is None and array.flags.owndata and array.flags.c_contiguous and is_writable


def _is_uniform(array: Array) -> bool:
    bits = array.reshape(-1).view(f"u{array.itemsize}")
    return bool((bits == bits[0]).all())
