"""The stopwatch behind the timer hooks of functions and links."""

from __future__ import annotations

import sys
import time
from typing import ClassVar, TextIO

import numpy as np

from staticgraph.devices.device import Device

_UNITS = {"sec": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


def _largest_unit(seconds: float) -> str:
    return next((unit for unit, size in _UNITS.items() if seconds >= size), "ns")


class Stopwatch:
    """Times calls, which may nest. `call_history` lists each one's name and seconds."""

    _heading: ClassVar[str]

    def __init__(self) -> None:
        self.call_history: list[tuple[str, float]] = []
        self._running: list[tuple[Device, float]] = []
        self._total = 0.0

    def _start(self, device: Device) -> None:
        self._running.append((device, _now(device)))

    def _stop(self, name: str) -> None:
        device, start = self._running.pop()
        elapsed = _now(device) - start
        self.call_history.append((name, elapsed))
        if not self._running:
            self._total += elapsed

    def total_time(self) -> float:
        """Return the seconds spent, counting nested calls once."""
        return self._total

    def summary(self) -> dict[str, dict[str, float]]:
        """Return the `elapsed_time` in seconds and the `occurrence` count for each name."""
        records: dict[str, dict[str, float]] = {}
        for name, elapsed in self.call_history:
            record = records.setdefault(name, {"elapsed_time": 0.0, "occurrence": 0})
            record["elapsed_time"] += elapsed
            record["occurrence"] += 1
        return records

    def print_report(self, unit: str = "auto", file: TextIO | None = None) -> None:
        """Print the summary in 'sec', 'ms', 'us', 'ns', 'auto' or, row by row, 'auto_foreach'."""
        if unit not in (*_UNITS, "auto", "auto_foreach"):
            raise ValueError(f"unit must be 'auto', 'auto_foreach' or one of {list(_UNITS)}")
        records = self.summary()
        if unit == "auto":
            unit = _largest_unit(max((r["elapsed_time"] for r in records.values()), default=0))
        rows = [(self._heading, "ElapsedTime", "Occurrence")]
        for name, record in records.items():
            seconds = record["elapsed_time"]
            shown = unit if unit in _UNITS else _largest_unit(seconds)
            rows.append((name, f"{seconds / _UNITS[shown]:.2f}{shown}", str(record["occurrence"])))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print(*map(str.rjust, row, widths), sep="  ", file=file or sys.stdout)


def _now(device: Device) -> float:
    if device.xp is not np:
        with device.create_context():
            device.xp.cuda.get_current_stream().synchronize()
    return time.perf_counter()
