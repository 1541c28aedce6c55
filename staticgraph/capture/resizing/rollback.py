"""Puts back all that a dry run may have changed, wherever it stopped."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable
from typing import Any

from staticgraph.capture import cpython
from staticgraph.capture.guards.builder import Walk
from staticgraph.capture.guards.purity import Impure
from staticgraph.capture.guards.signals import has_onlookers
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.capture.tracing.tracer import Tracer
from staticgraph.core import fields
from staticgraph.core.variable import Variable
from staticgraph.support.configuration import config

_NODE_FIELDS = ("creator_node", "data", "dtype", "rank", "shape")
_of_node = operator.attrgetter(*_NODE_FIELDS)


class Rollback:
    """It touches only what the call's own lines can, since another thread may write the rest."""

    def __init__(self, walk: Walk, recording: CallRecording, stored: Iterable[str]) -> None:
        """Raises `Impure` if the call could not be stopped at any line and taken back."""
        _refuse_unless_stoppable(walk)
        self._recording = recording
        self._stored = {*stored, *walk.mentions.stored} - fields.RECORDED
        self._tables = [(holder, vars(holder).copy()) for holder, _ in walk.tables]
        variables = [holder for holder, _ in walk.tables if issubclass(type(holder), Variable)]
        nodes = [(x, vars(x)[fields.NODE]) for x in variables]
        self._nodes = {id(x): (node, _of_node(node)) for x, node in nodes if node is not None}
        self._dicts = {key: x.copy() for key, (x, _) in walk.reached.items() if type(x) is dict}
        self._containers = [(x, x.copy()) for x in _changeable_containers(walk)]
        written = walk.compared.values() if walk.mentions.writes_arrays else ()
        self._arrays = [(array, array.copy()) for array in written]
        self._config = vars(config).copy()
        self.variables: set[int] = set()  # The ids of those that change with no recorder told.
        if (self._containers or self._arrays) and has_onlookers():
            raise Impure("it may change what another thread is using")

    def __call__(self) -> None:
        """It may be repeated."""
        recording = self._recording
        used = self.variables | recording.uses.keys()
        for holder, before in self._tables:
            table = vars(holder)
            names = self._stored | {key for key, x in list(table.items()) if type(x) is Tracer}
            if id(holder) in used:
                names |= {*fields.RECORDED, fields.LOSS_SCALE}
            _restore(table, before, names)
        for node, values in [self._nodes[key] for key in used & self._nodes.keys()]:
            for name, value in zip(_NODE_FIELDS, values, strict=True):
                setattr(node, name, value)
        states = recording.states.keys() & self._dicts.keys()
        refill_all([(recording.states[key], self._dicts[key]) for key in states])
        refill_all([*self._containers, (vars(config), self._config)])
        for array, before in self._arrays:
            if array.tobytes() != before.tobytes():
                array[...] = before


def _restore(table: dict[str, Any], before: dict[str, Any], names: set[str]) -> None:
    for name in names.intersection(table).union(names.intersection(before)):
        if name in before:
            table[name] = before[name]
        else:
            del table[name]


def refill_all(copies: list[tuple[Any, Any]]) -> None:
    """Give lists and dictionaries the contents of the first copy that was made of each."""
    for container, before in reversed(copies):
        if type(container) is list:
            container[:] = before
        else:
            if len(container) != len(before) or any(map(operator.is_not, container, before)):
                container.clear()
            container.update(before)


def _changeable_containers(walk: Walk) -> list[Any]:
    names = {source.code for sources in walk.changeable.values() for source in sources}
    found = [value for value, source in walk.reached.values() if source.code in names]
    for value in found:
        has_slots = any(vars(base).get("__slots__") for base in type(value).__mro__)
        if has_slots or (isinstance(value, list | dict | set) and type(value) not in (list, dict)):
            raise Impure(f"it may change a {type(value).__name__}")
    return [value for value in found if type(value) in (list, dict)]


def _refuse_unless_stoppable(walk: Walk) -> None:
    """What an exception runs on its way out would not be watched."""
    mentions = walk.mentions
    codes = [ran.code for ran in mentions.coverage.functions.values() if ran.is_users]
    has_hooks = any(code.co_name in ("__exit__", "__del__") for code in codes)
    has_hooks |= any(id(x) in walk.reached for x in (contextlib.suppress, contextlib.ExitStack))
    if has_hooks or any(map(cpython.has_handlers, codes)):
        raise Impure("it has code that runs after an exception")
    if any(mentions.assigned_cells.intersection(code.co_freevars) for code in codes):
        raise Impure("it assigns to a variable of an enclosing function")
