"""Named series of measurements."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np


class Metrics(Mapping[str, list[float]]):
    """Every value that was added under each name, in order."""

    def __init__(self) -> None:
        self._series: dict[str, list[float]] = {}

    def add_metric(self, name: str, value: float) -> None:
        self._series.setdefault(name, []).append(float(value))

    def __getitem__(self, name: str) -> list[float]:
        if name not in self._series:
            raise KeyError(f"there is no metric named {name!r}; there are {list(self._series)}")
        return self._series[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

    def mean(self, name: str) -> float:
        return float(np.mean(self[name]))

    def percentile(self, name: str, percent: float) -> float:
        """Return the value below which `percent` of the series lies, interpolating linearly."""
        return float(np.percentile(self[name], percent))
