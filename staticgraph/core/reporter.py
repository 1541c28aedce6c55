"""Collects the values that a model reports."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from staticgraph.core.link import Link
from staticgraph.core.recording import slot
from staticgraph.core.variable import Variable, wrap
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import keep_python
from staticgraph.support.configuration import config

__all__ = ["Reporter", "get_current_reporter", "report", "report_scope"]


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


def _key_of(observer: Any) -> int:
    """A decorated link and its original are one observer, as they have one set of attributes."""
    return id(vars(observer) if isinstance(observer, Link) else observer)


class Reporter:
    """Writes reported values into `observation`, each under its observer's name."""

    def __init__(self) -> None:
        self._observer_names: dict[int, str] = {}
        self.observation: dict[str, Any] = {}

    def __enter__(self) -> None:
        keep_python(Obstacle.REPORTER)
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
        keep_python(Obstacle.REPORTER)
        self._observer_names[_key_of(observer)] = name

    def add_observers(self, prefix: str, observers: Iterable[tuple[str, Any]]) -> None:
        for name, observer in observers:
            self.add_observer(prefix + name, observer)

    def report(self, values: Mapping[str, Any], observer: Any = None) -> None:
        keep_python(Obstacle.REPORTER)
        self._write(_detached(values), observer)

    def _write(self, values: Mapping[str, Any], observer: Any) -> None:
        prefix = ""
        if observer is not None:
            if _key_of(observer) not in self._observer_names:
                raise KeyError(f"this {type(observer).__name__} is not a registered observer")
            prefix = self._observer_names[_key_of(observer)] + "/"
        for key, value in values.items():
            self.observation[prefix + key if prefix else key] = value
        if slot.recorder is not None:
            slot.recorder.note_container(self.observation)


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
    keep_python(Obstacle.REPORTER)
    if not _active.reporters:
        raise IndexError("no reporter is active; enter one with `with reporter:`")
    return _active.reporters[-1]


def report(values: Mapping[str, Any], observer: Any = None) -> None:
    """Give values to the current reporter, if there is one."""
    reporters = _active.reporters
    if slot.recorder is not None:
        slot.recorder.note_report(_detached(values), observer)
    if reporters:
        if type(reporters[-1]).report is Reporter.report:
            reporters[-1]._write(_detached(values), observer)
        else:
            reporters[-1].report(values, observer)


def can_report_later(*observers: Any) -> bool:
    """Tell whether reporting for these could neither fail nor run the user's code."""
    if not _active.reporters:
        return True
    reporter = _active.reporters[-1]
    is_plain = type(reporter).report is Reporter.report and type(reporter.observation) is dict
    return is_plain and all([_key_of(x) in reporter._observer_names for x in observers])


def current_observation() -> dict[str, Any] | None:
    """Return the dictionary to which a report would go."""
    return _active.reporters[-1].observation if _active.reporters else None


def report_later(values: Mapping[str, Any], observer: Any) -> None:
    """Make a report that a recorder was told of. Its values are already as they are to be kept."""
    if _active.reporters:
        _active.reporters[-1]._write(values, observer)


@contextlib.contextmanager
def report_scope(observation: dict[str, Any]) -> Iterator[None]:
    """Within this block, the current reporter writes to `observation`."""
    with get_current_reporter().scope(observation):
        yield
