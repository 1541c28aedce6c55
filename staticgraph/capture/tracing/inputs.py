"""The real arrays that a trace reads."""

from __future__ import annotations

import numpy as np

from staticgraph.capture.tracing.tracer import Tracer
from staticgraph.devices.device import device_of
from staticgraph.support.arrays import Array


class TraceInput:
    """A real array as an input of the trace.

    If code can write to it behind the recorder's back, this keeps what it held when it was used.
    """

    def __init__(self, tracer: Tracer, index: int) -> None:
        self.tracer, self.index = tracer, index
        self.content: bytes | None = None
        self.changed = False

    def keep_content(self) -> None:
        if self.tracer._shared and self.content is None:
            self.content = self.tracer._real.tobytes()

    def is_current(self) -> bool:
        """Tell whether the array still has the contents that were kept."""
        if self.content is not None and not self.changed:
            self.changed = not fits(self.tracer) or self.tracer._real.tobytes() != self.content
        return not self.changed

    def array(self) -> Array:
        """Return an array with the contents that the recorded operations saw."""
        tracer = self.tracer
        if self.content is None or self.is_current():
            return tracer._real
        kept = np.frombuffer(self.content, tracer.dtype).reshape(tracer.shape).copy()
        return device_of(tracer._real).send_array(kept)


def fits(tracer: Tracer) -> bool:
    """Code that holds an array may assign its shape or dtype."""
    return tracer.shape == tracer._real.shape and tracer.dtype == tracer._real.dtype
