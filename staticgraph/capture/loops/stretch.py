"""The stretch of a trace that one step of a loop has recorded."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from staticgraph.capture.loops.numbering import Numbering
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.capture.tracing.tracer import Tracer
from staticgraph.core.stepping import Stepper
from staticgraph.core.variable import Variable
from staticgraph.ir.sources import Input
from staticgraph.support.tree import leaves


class Stretch:
    """Takes a step. Its `inputs` and `outputs` are entries: the stepper's, and then the state's.

    State is what the step overwrites, such as the counter behind random numbers.
    """

    def __init__(
        self, recording: CallRecording, stepper: Stepper, call: Callable[..., Any]
    ) -> None:
        self.recording, entries = recording, recording.entries
        before = {key: tracer._last_index for key, tracer in recording.written.items()}
        computed: list[tuple[weakref.ref[Tracer], int]] = []

        def begin(body: Any, *arguments: Any) -> Any:
            self.inputs = [self.entry(x) for x in leaves(arguments) if x is not None]
            self.start, self._steps = len(recording.entries), len(recording.steps)
            computed.extend(
                [(x, tracer._index) for x in recording.pending if (tracer := x()) is not None]
            )
            return call(body, *arguments)

        self.taken = stepper.step(begin)
        self.is_whole = recording.entries is entries and not recording.plain
        """Whether no graph break has cut it, and it has left all computed arrays as they were."""
        if not self.is_whole:
            return
        self.is_whole = self.inputs == list(map(self.entry, self.taken.inputs))
        self.is_whole &= all([x._index == at for held, at in computed if (x := held()) is not None])
        self.outputs = list(map(self.entry, self.taken.outputs))
        self.end = len(entries)
        self.effects = [i for i in range(self.start, self.end) if entries[i][0].is_effect]
        self.tape = {made[0]() for made in recording.steps[self._steps :]} - {None}
        self.state: list[Tracer] = []
        for key, tracer in sorted(recording.written.items(), key=lambda x: x[1]._input.index):
            if (first := before.get(key, tracer._input.index)) != tracer._last_index:
                self.state.append(tracer)
                self.inputs.append(first)
                self.outputs.append(tracer._last_index)

    def entry(self, variable: Variable) -> int:
        return self.recording.index_of(self.recording.data_of(variable))

    def is_outside(self, index: int) -> bool:
        return index < self.start or type(self.recording.entries[index][0].op) is Input

    def repeats(self, earlier: Stretch) -> bool:
        """Tell whether this step does to its inputs just what an earlier one did to its own."""
        numbering, meanings = Numbering(self.recording), []
        for step in (self, earlier):
            numbers = numbering.of_step(step.start, step.inputs, step.outputs + step.effects)
            outputs, effects = numbers[: len(step.outputs)], set(numbers[len(step.outputs) :])
            meanings.append((outputs, effects, list(map(id, step.state)), len(set(step.inputs))))
        return meanings[0] == meanings[1] and len(set(self.inputs)) == len(self.inputs)
