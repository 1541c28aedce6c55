"""Named series of measurements."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from staticgraph.core.stored_values import serialize_values

KEPT_DURATIONS = 10_000


class Metrics(dict[str, list[float]]):
    """The values that were added under each name, in order."""

    def add_metric(self, name: str, value: float) -> None:
        self.setdefault(name, []).append(float(value))

    def add_duration(self, name: str, seconds: float) -> None:
        """Add to a series that grows with every step, and so keeps only its latest values."""
        self.add_metric(name, seconds)
        if len(self[name]) > KEPT_DURATIONS:
            del self[name][0]

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"there is no metric named {name!r}; there are {list(self)}")

    def serialize(self, serializer: Any) -> None:
        arrays = {name: np.array(series, np.float64) for name, series in self.items()}
        if (stored := serialize_values(serializer, arrays)) is not None:
            self.clear()
            self.update({name: series.tolist() for name, series in stored.items()})

    def mean(self, name: str) -> float:
        return float(np.mean(self[name]))

    def percentile(self, name: str, percent: float) -> float:
        """Return the value below which `percent` of the series lies, interpolating linearly."""
        return float(np.percentile(self[name], percent))
