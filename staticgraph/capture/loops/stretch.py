"""The stretch of a trace that one step of a loop has recorded."""

from __future__ import annotations

import marshal
from collections.abc import Callable
from typing import Any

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

        def begin(body: Any, *arguments: Any) -> Any:
            self.inputs = [self.entry(x) for x in leaves(arguments) if x is not None]
            self.start, self._steps = len(recording.entries), len(recording.steps)
            return call(body, *arguments)

        self.taken = stepper.step(begin)
        self.is_whole = recording.entries is entries and not recording.plain
        """Whether no graph break has cut it, and it has left its arguments as they were."""
        if not self.is_whole:
            return
        self.is_whole = self.inputs == list(map(self.entry, self.taken.inputs))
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
        entries, scalars = self.recording.entries, self.recording.scalars
        same_state = list(map(id, self.state)) == list(map(id, earlier.state))
        if not same_state or len(self.effects) != len(earlier.effects):
            return False
        twins = dict(zip(self.inputs, earlier.inputs, strict=True))
        if len(twins) < len(self.inputs):
            return False
        pairs = list(
            zip(self.outputs + self.effects, earlier.outputs + earlier.effects, strict=True)
        )
        while pairs:
            ours, theirs = pairs.pop()
            if ours < 0 or theirs < 0:  # Their bytes tell the zeros apart.
                both = max(ours, theirs) < 0 and {
                    marshal.dumps(scalars[~i], 2) for i in (ours, theirs)
                }
                if not both or len(both) > 1:
                    return False
            elif ours in twins:
                if twins[ours] != theirs:
                    return False
            elif self.is_outside(ours):
                twins[ours] = theirs
                if ours != theirs and not self._are_equal_arrays(ours, theirs):
                    return False
            else:
                twins[ours], (a, *sources), (b, *others) = theirs, entries[ours], entries[theirs]
                if a is not b:
                    return False
                pairs += zip(sources, others, strict=True)
        return True

    def _are_equal_arrays(self, *indices: int) -> bool:
        """Each step makes its own constants with NumPy."""
        arrays = [x.array() for x in self.recording.sources if x.index in indices]
        return len(arrays) == 2 and len({(x.shape, x.dtype, x.tobytes()) for x in arrays}) == 1
