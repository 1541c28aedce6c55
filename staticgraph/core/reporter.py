"""Collects the values that a model reports, and summarises them."""

from __future__ import annotations

import contextlib
import json
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from staticgraph.core.serializer import Deserializer
from staticgraph.core.variable import Variable, as_array, wrap
from staticgraph.ir.op import keep_python, slot
from staticgraph.support.arrays import working_on
from staticgraph.support.configuration import config

__all__ = ["DictSummary", "Reporter", "Summary", "get_current_reporter", "report", "report_scope"]


class _Active(threading.local):
    def __init__(self) -> None:
        self.reporters: list[Reporter] = []


_active = _Active()


def _detached(values: Mapping[str, Any]) -> Mapping[str, Any]:
    if config.keep_graph_on_report:
        return values
    return {
        key: wrap(value._data, value._requires_grad) if isinstance(value, Variable) else value
        for key, value in values.items()
    }


class Reporter:
    """Writes reported values into `observation`, each under its observer's name."""

    def __init__(self) -> None:
        self._observer_names: dict[int, str] = {}
        self.observation: dict[str, Any] = {}

    def __enter__(self) -> None:
        keep_python("it changes the current reporter")
        _active.reporters.append(self)

    def __exit__(self, *exception: object) -> None:
        _active.reporters.pop()

    @contextlib.contextmanager
    def scope(self, observation: dict[str, Any]) -> Iterator[None]:
        """Within this block, this is the current reporter and it writes to `observation`."""
        outer, self.observation = self.observation, observation
        try:
            with self:
                yield
        finally:
            self.observation = outer

    def add_observer(self, name: str, observer: Any) -> None:
        keep_python("it changes a reporter")
        self._observer_names[id(observer)] = name

    def add_observers(self, prefix: str, observers: Iterable[tuple[str, Any]]) -> None:
        for name, observer in observers:
            self.add_observer(prefix + name, observer)

    def report(self, values: Mapping[str, Any], observer: Any = None) -> None:
        keep_python("it writes to one particular reporter")
        self._write(values, observer)

    def _write(self, values: Mapping[str, Any], observer: Any) -> None:
        prefix = ""
        if observer is not None:
            if id(observer) not in self._observer_names:
                raise KeyError(f"this {type(observer).__name__} is not a registered observer")
            prefix = self._observer_names[id(observer)] + "/"
        for key, value in _detached(values).items():
            self.observation[prefix + key if prefix else key] = value
        if slot.recorder is not None:
            slot.recorder.containers[id(self.observation)] = self.observation


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Within this block, no reporter is current."""
    outer, _active.reporters = _active.reporters, []
    try:
        yield
    finally:
        _active.reporters = outer


def get_current_reporter() -> Reporter:
    """Return the reporter that this thread entered last."""
    keep_python("it uses the current reporter")
    if not _active.reporters:
        raise IndexError("no reporter is active; enter one with `with reporter:`")
    return _active.reporters[-1]


def report(values: Mapping[str, Any], observer: Any = None) -> None:
    """Give values to the current reporter, if there is one."""
    reporters = _active.reporters
    if slot.recorder is not None:
        slot.recorder.reports.append((dict(_detached(values)), observer))
    if reporters:
        if type(reporters[-1]).report is Reporter.report:
            reporters[-1]._write(values, observer)
        else:
            reporters[-1].report(values, observer)


@contextlib.contextmanager
def report_scope(observation: dict[str, Any]) -> Iterator[None]:
    """Within this block, the current reporter writes to `observation`."""
    with get_current_reporter().scope(observation):
        yield


class Summary:
    """The weighted mean and deviation of a stream of scalars."""

    def __init__(self) -> None:
        self._x: Any = 0.0
        self._x2: Any = 0.0
        self._n: Any = 0

    def add(self, value: Any, weight: Any = 1) -> None:
        # Python's floats sum in double precision, and ten times faster than NumPy's scalars.
        if (type(value) is np.ndarray and value.ndim == 0) or isinstance(value, np.generic):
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
                if not _is_scalar(weight):
                    raise ValueError(f"the weight of {key!r} is not a scalar")
            else:
                value, weight = as_array(entry), 1
            if _is_scalar(value):
                self._summaries[key].add(value, weight)

    def compute_mean(self) -> dict[str, Any]:
        return {key: summary.compute_mean() for key, summary in self._summaries.items()}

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
            return
        self._summaries = defaultdict(Summary, {key: self._summaries[key] for key in keys})
        for index, summary in enumerate(self._summaries.values()):
            summary.serialize(serializer["_summaries"][str(index)])


def _is_scalar(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0 or isinstance(value, int | float)
