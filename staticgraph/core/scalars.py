"""Numbers that change between steps without changing the compiled step."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.core.recording import slot
from staticgraph.ir.obstacles import Obstacle


class Setting:
    """A hyperparameter. A number is mirrored in a 0-d host array, which schedules take as input."""

    __slots__ = ("array", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        is_number = isinstance(value, int | float | np.floating | np.integer)
        self.array = np.array(value, np.float64) if is_number else None

    def read(self) -> Any:
        """Return the value itself. A recorded call then replays only while it stays the same."""
        if slot.recorder is not None:
            slot.recorder.note_setting(self)
        return self.value

    def operand(self) -> Any:
        """Return the value as a float for NumPy arithmetic, or a tracer that acts as one."""
        if self.array is None:
            return self.read()
        recorder = slot.recorder
        return (
            float(self.value) if recorder is None or recorder.plain else recorder.number(self.array)
        )


class Counter:
    """A count of steps, in a 0-d host array that a schedule can advance."""

    __slots__ = ("__weakref__", "array")

    def __init__(self, value: int = 0) -> None:
        self.array = np.array(value, np.int64)

    def read(self) -> int:
        """Return the count itself. A recorded call then keeps running its Python."""
        if slot.recorder is not None:
            slot.recorder.settle(slot.recorder.number(self.array), Obstacle.READS_COUNT, False)
        return int(self.array)

    def __reduce__(self) -> tuple[Any, ...]:
        return Counter, (self.read(),)

    def operand(self) -> Any:
        """Return the count as an int for NumPy arithmetic, or a tracer that acts as one."""
        recorder = slot.recorder
        if recorder is None or recorder.plain:
            return self.read()
        return recorder.copy(recorder.number(self.array), int)  # An int stays as the count goes on.

    def advance(self) -> None:
        if slot.recorder is None:
            self.array[()] = int(self.array) + 1
        else:
            slot.recorder.advance(self.array)
