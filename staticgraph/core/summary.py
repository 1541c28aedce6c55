"""Running means and deviations of reported values."""

from __future__ import annotations

import json
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from staticgraph.core.serializer import Deserializer
from staticgraph.core.variable import as_array
from staticgraph.support.arrays import working_on


class Summary:
    """The weighted mean and deviation of a stream of scalars."""

    def __init__(self) -> None:
        self._x: Any = 0.0
        self._x2: Any = 0.0
        self._n: Any = 0

    def add(self, value: Any, weight: Any = 1) -> None:
        # Python's floats sum in double precision, and ten times faster than NumPy's scalars.
        if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
            value = value.item()
        if type(value) is float:
            self._accumulate(value, weight)
        else:  # Reading a value from a GPU would wait for it.
            with working_on(value):
                self._accumulate(value, weight)

    def _accumulate(self, value: Any, weight: Any) -> None:
        self._x = self._x + weight * value
        self._x2 = self._x2 + weight * value * value
        self._n = self._n + weight

    def compute_mean(self) -> Any:
        with working_on(self._x):
            return self._x / self._n

    def make_statistics(self) -> tuple[Any, Any]:
        """Return the mean and the standard deviation."""
        mean = self.compute_mean()
        with working_on(mean):
            return mean, np.sqrt(np.maximum(self._x2 / self._n - mean * mean, 0))

    def serialize(self, serializer: Any) -> None:
        try:
            self._x = serializer("_x", self._x)
            self._x2 = serializer("_x2", self._x2)
            # A count may have become fractional through weights, which an int would drop.
            count = serializer("_n", 0.0 if isinstance(serializer, Deserializer) else self._n)
            self._n = int(count) if float(count).is_integer() else count
        except KeyError:
            warnings.warn("this snapshot holds no summary, so it starts empty", stacklevel=2)


class DictSummary:
    """A `Summary` for each key of a stream of dictionaries. Only scalars count."""

    def __init__(self) -> None:
        self._summaries: dict[str, Summary] = defaultdict(Summary)

    def add(self, d: Mapping[str, Any]) -> None:
        """Add scalars, or `(scalar, weight)` pairs."""
        for key, entry in d.items():
            if isinstance(entry, tuple):
                value, weight = map(as_array, entry)
                if not is_scalar(weight):
                    raise ValueError(f"the weight of {key!r} is not a scalar")
            else:
                value, weight = as_array(entry), 1
            if is_scalar(value):
                self._summaries[key].add(value, weight)

    def compute_mean(self) -> dict[str, Any]:
        return {key: summary.compute_mean() for key, summary in self._summaries.items()}

    def total_weights(self) -> dict[str, float]:
        return {key: float(summary._n) for key, summary in self._summaries.items()}

    def float_means(self) -> dict[str, float]:
        """Return the means as Python's numbers, which waits for a GPU."""
        return {key: float(mean) for key, mean in self.compute_mean().items()}

    def make_statistics(self) -> dict[str, Any]:
        """Return each mean under its key, and each deviation under the key plus '.std'."""
        statistics = {}
        for key, summary in self._summaries.items():
            statistics[key], statistics[f"{key}.std"] = summary.make_statistics()
        return statistics

    def serialize(self, serializer: Any) -> None:
        try:
            keys = json.loads(str(serializer("_names", json.dumps(list(self._summaries)))))
        except KeyError:
            warnings.warn("this snapshot holds no summaries, so they start empty", stacklevel=2)
            if isinstance(serializer, Deserializer):
                self._summaries = defaultdict(Summary)
            return
        self._summaries = defaultdict(Summary, {key: self._summaries[key] for key in keys})
        for index, summary in enumerate(self._summaries.values()):
            summary.serialize(serializer["_summaries"][str(index)])


def is_scalar(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0 or isinstance(value, int | float)
