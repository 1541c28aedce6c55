"""Runs a call that has just been proved pure once more, on traced sizes and with no arithmetic.

It gives up at the first thing that the proof did not cover, and leaves no trace of itself. So the
user's program never gets to see anything but plain ints.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np

from staticgraph.capture.guards.watcher import CoverageWatcher, Hook
from staticgraph.capture.resizing.sized_arrays import SizedArrays
from staticgraph.capture.tracing.call_recorder import MAX_ITEMS, CallRecording, is_record
from staticgraph.capture.tracing.trace import Signature, Trace, type_token
from staticgraph.capture.tracing.tracer import Tracer
from staticgraph.core.variable import Variable
from staticgraph.ir.obstacles import Finding, Obstacle
from staticgraph.ir.op import Kind, Op, slot
from staticgraph.ir.spec import SCALAR_TYPES, Spec
from staticgraph.ir.traced_sizes import Escaped, SizeProgram, TracedSize
from staticgraph.support.arrays import Array, Shape, is_array

_DEPTH = 4  # Arrays are lifted from so many containers within each other.
_EARLIER_HISTORY = "it goes back through the history of an earlier call"


def holders_of_arrays(values: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """Yield the arrays and Variables among a call's arguments. It runs none of the user's code."""
    for value in values:
        kind = type(value)
        if issubclass(kind, Variable):
            yield from [value] * (value.stored_array is not None)
        elif kind is list or kind is dict or (issubclass(kind, tuple) and is_record(value)):
            if depth and len(value) <= MAX_ITEMS:
                yield from holders_of_arrays(value.values() if kind is dict else value, depth - 1)
        elif is_array(value):
            yield value


def array_in(holder: Any) -> Array:
    return holder.stored_array if issubclass(type(holder), Variable) else holder


class DryRun(CallRecording):
    """Records a call in which some arrays have traced sizes."""

    defers_gradients = True

    def __init__(self) -> None:
        super().__init__()
        self.program = SizeProgram()
        self.sized = SizedArrays(self, self.program)
        self.fold = self.sized.fold
        self.resized: dict[int, Shape] = {}  # By the id of the real array.
        self.operands: dict[Signature, list[Any]] = {}  # Their types, to make it for other sizes.
        self.given: list[tuple[Any, Any]] = []  # Containers among the arguments, and their copies.
        self.restorable: Container[int] = ()  # The ids of the Variables that are rolled back.
        self.checks_now = False
        self.is_proving = self.keeps_layouts = self.locating = True

    def resize(self, array: Array, other_shapes: Sequence[Shape]) -> None:
        """Trace those of an array's sizes that differ in other calls."""
        examples = [array.shape, *other_shapes]
        if id(array) not in self.resized and len(set(examples)) > 1:
            self.resized[id(array)] = self.program.take_shape(examples)

    def _require_ordinary(self, shape: Shape) -> None:
        """Sizes of 0 and 1 are special to NumPy's layouts and much else, so Python sees those."""
        for size in shape:
            if type(size) is TracedSize and size < 2:
                self.program.refuse("a size is 0 or 1")

    def note_container(self, container: Any) -> None:
        self.given.append((container, container.copy()))

    def note_use(self, variable: Variable) -> None:
        """The real call may have left other Variables than it found, and with other histories."""
        super().note_use(variable)
        if variable.made_in != self.serial:
            if id(variable) not in self.restorable:
                self.program.refuse("it uses a Variable whose origin cannot be checked")
            if self.walked_tape and not self.uses[id(variable)].was_leaf:
                self.program.refuse(_EARLIER_HISTORY)

    def note_tape_walk(self) -> None:
        super().note_tape_walk()
        if not all([use.was_leaf for use in self.uses.values()]):
            self.program.refuse(_EARLIER_HISTORY)

    def note_new_array(self, variable: Variable) -> None:
        """A segment would be taken apart for it."""
        super().note_new_array(variable)
        if variable.made_in != self.serial and not self.uses[id(variable)].was_leaf:
            self.program.refuse(_EARLIER_HISTORY)

    def lift(self, array: Array, shared: bool = True) -> Tracer:
        """Comparing a tracer's shape with its array's would fix the sizes."""
        tracer = self.lifted.get(id(array)) if id(array) in self.resized else None
        return super().lift(array, shared) if tracer is None else tracer

    def of_real(self, array: Array, shared: bool) -> Tracer:
        tracer = super().of_real(array, shared)
        if (shape := self.resized.get(id(array))) is not None:
            tracer.shape, tracer._type = shape, type_token(shape, array.dtype)
        return tracer

    def record(self, op: Op, arrays: Sequence[Array]) -> Array:
        result = super().record(op, arrays)
        arrays = () if op.kind is Kind.SOURCE else arrays
        types = [x if type(x) in SCALAR_TYPES else Spec(x.shape, x.dtype) for x in arrays]
        for each in (*types, result):
            self._require_ordinary(getattr(each, "shape", ()))
        self.operands.setdefault(result._signature, types)
        return result

    def keep_python(self, obstacle: Obstacle, detail: str = "") -> None:
        self.program.escape = self.program.escape or str(Finding(obstacle, detail, None))
        if slot.recorder is self:  # Otherwise the call is over, and this is its clean-up.
            raise Escaped(self.program.escape)

    def strides_of(self, array: Array) -> tuple[int, ...]:
        self.program.refuse("it depends on an array's strides")

    def distrust(self) -> None:
        self.program.refuse("it runs other lines on traced sizes")

    def finish(self) -> tuple[Trace, list[Tracer]]:
        """Return the trace and its outputs, which are given stand-ins for their arrays."""
        outputs = [tracer for reference in self.pending if (tracer := reference()) is not None]
        trace = self.trace(outputs)
        for tracer in outputs:
            tracer._real = np.empty(0)
        return trace, outputs


class DryWatcher(CoverageWatcher):
    """Stops the call before a line that is not expected."""

    recording: DryRun

    def _hook_for(self, frame: FrameType) -> Hook:
        inner = super()._hook_for(frame)

        def hook(frame: FrameType, event: str, argument: Any) -> None:
            if event == "exception" and issubclass(argument[0], KeyboardInterrupt):
                self.stop()  # Its way out is not expected, and a stop would take its place.
            else:
                inner(frame, event, argument)

        return hook

    def _surprise(self, frame: FrameType) -> None:
        self.recording.distrust()
