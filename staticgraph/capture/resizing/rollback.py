"""Puts back all that a dry run may have changed, wherever it stopped."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable
from types import GetSetDescriptorType
from typing import Any

import numpy as np

from staticgraph.capture import cpython
from staticgraph.capture.guards.builder import Walk
from staticgraph.capture.guards.purity import Impure
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.capture.tracing.tracer import Tracer
from staticgraph.core import fields
from staticgraph.core.variable import Variable
from staticgraph.support.configuration import config

_NODE_FIELDS = ("creator_node", "data", "dtype", "rank", "shape")
_of_node = operator.attrgetter(*_NODE_FIELDS)
_ABSENT = object()
# Assigning these changes what no dictionary shows, and tells no recorder.
_UNSEEN_SETTERS = {
    name
    for cls in (np.ndarray, *Variable.__mro__)
    for name, member in vars(cls).items()
    if type(member) is GetSetDescriptorType or (type(member) is property and member.fset)
} - {"array", "data", "grad", "grad_var"}


class Rollback:
    """It touches only what the call's own lines can, since another thread may write the rest."""

    def __init__(self, walk: Walk, recording: CallRecording, stored: Iterable[str]) -> None:
        """Raises `Impure` if the call could not be stopped at any line and taken back."""
        _refuse_unless_stoppable(walk)
        self._recording = recording
        self._stored = {*stored, *walk.mentions.stored} - fields.RECORDED
        self._tables = [(holder, vars(holder).copy()) for holder, _ in walk.tables]
        self._members = [
            (holder, name, vars(holder).get(name, _ABSENT))
            for holder in _definitions(walk)
            for name in (self._stored if walk.mentions.assigned else ())
        ]
        variables = [holder for holder, _ in walk.tables if issubclass(type(holder), Variable)]
        nodes = [(x, vars(x)[fields.NODE]) for x in variables]
        self._nodes = {id(x): (node, _of_node(node)) for x, node in nodes if node is not None}
        self._dicts = {key: x.copy() for key, (x, _) in walk.reached.items() if type(x) is dict}
        self._containers = [(x, x.copy()) for x in _changeable_containers(walk)]
        written = walk.compared.values() if walk.mentions.writes_arrays else ()
        self._arrays = [(array, array.copy()) for array in written]
        self._config, self._error_state = vars(config).copy(), cpython.error_state()
        self.variables: set[int] = set()  # The ids of those that change with no recorder told.

    def __call__(self) -> None:
        """It may be repeated."""
        recording = self._recording
        used = self.variables | recording.uses.keys()
        for holder, before in self._tables:
            table = vars(holder)
            names = self._stored | {key for key, x in list(table.items()) if type(x) is Tracer}
            if (use := recording.uses.get(id(holder))) is not None:
                names |= {fields.NODE, fields.LOSS_SCALE}
                names |= {fields.ARRAY} if use.data_set else set()
                names |= {fields.GRAD, fields.GRAD_VAR} if use.grad_set else set()
            _restore(table, before, names)
        for holder, name, member in self._members:
            _restore_member(holder, name, member)
        for node, values in [self._nodes[key] for key in used & self._nodes.keys()]:
            for name, value in zip(_NODE_FIELDS, values, strict=True):
                setattr(node, name, value)
        states = recording.states.keys() & self._dicts.keys()
        refill_all([(recording.states[key], self._dicts[key]) for key in states])
        refill_all([*self._containers, (vars(config), self._config)])
        cpython.restore_error_state(self._error_state)
        for array, before in self._arrays:
            if array.tobytes() != before.tobytes():
                array[...] = before


def _restore(table: dict[str, Any], before: dict[str, Any], names: set[str]) -> None:
    for name in names.intersection(table).union(names.intersection(before)):
        if name in before:
            table[name] = before[name]
        else:
            del table[name]


def _restore_member(holder: Any, name: str, member: Any) -> None:
    """It runs no `__setattr__` of the user's."""
    if vars(holder).get(name, _ABSENT) is member:
        return
    if not issubclass(type(holder), type):
        _restore(vars(holder), {} if member is _ABSENT else {name: member}, {name})
    elif member is _ABSENT:
        type.__delattr__(holder, name)
    else:
        type.__setattr__(holder, name, member)


def _definitions(walk: Walk) -> list[Any]:
    """Return what takes attributes and is not among the tables, such as classes and modules."""
    tables = {id(holder) for holder, _ in walk.tables}
    others = [x for key, (x, _) in walk.reached.items() if key not in tables]
    classes = [base for cls in walk.classes for base in cls.__mro__]
    return [*{id(x): x for x in [*others, *classes] if type(x).__dictoffset__}.values()]


def refill_all(copies: list[tuple[Any, Any]]) -> None:
    """Give containers the contents of the first copy that was made of each."""
    for container, before in reversed(copies):
        if type(container) is list:
            container[:] = before
        elif type(container) is set:
            container ^= container ^ before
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
    # The framework's methods change these, as `add_hook` does.
    found += [
        value
        for value, source in walk.reached.values()
        if source.field.startswith("_") and source.field not in walk.mentions.users_attributes
    ]
    return [value for value in found if type(value) in (list, dict, set)]


def _refuse_unless_stoppable(walk: Walk) -> None:
    """What an exception runs on its way out would not be watched."""
    mentions = walk.mentions
    codes = [ran.code for ran in mentions.coverage.functions.values() if ran.is_users]
    has_hooks = any(code.co_name in ("__exit__", "__del__") for code in codes)
    has_hooks |= any(id(x) in walk.reached for x in (contextlib.suppress, contextlib.ExitStack))
    if has_hooks or any(map(cpython.has_handlers, codes)):
        raise Impure("it has code that runs after an exception")
    if "__enter__" in mentions.users_attributes:
        raise Impure("it enters a context that an exception would not leave")
    if names := mentions.assigned & _UNSEEN_SETTERS:
        raise Impure(f"it assigns to {min(names)}")
    if any(mentions.assigned_cells.intersection(code.co_freevars) for code in codes):
        raise Impure("it assigns to a variable of an enclosing function")
