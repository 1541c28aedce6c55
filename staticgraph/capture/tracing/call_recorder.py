"""What a recorded call does besides arithmetic: to Variables, links, reports and the tape."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from staticgraph.capture.origins import Origin, origin_of_class
from staticgraph.capture.tracing.array_recorder import ArrayRecording
from staticgraph.capture.tracing.memo import record_step
from staticgraph.capture.tracing.trace import Signature
from staticgraph.capture.tracing.tracer import Tracer, array_of, read, real_of
from staticgraph.core import fields
from staticgraph.core.link import Link
from staticgraph.core.scalars import Setting
from staticgraph.core.tape import Application, Creator, VariableNode
from staticgraph.core.update_rule import UpdateRule
from staticgraph.core.variable import Variable
from staticgraph.devices.device import Device, device_of
from staticgraph.support.arrays import Array, is_array, loaded_cupy

MAX_ITEMS = 1024
"""Arrays inside an argument that has more items than this are not lifted."""

_serials = itertools.count(1)


class Use:
    """What the call has done with a Variable that existed before it."""

    data_set = grad_set = grad_read = False

    def __init__(self, variable: Variable) -> None:
        self.variable = variable
        self.was_leaf = variable.creator_node is None


class CallRecording(ArrayRecording):
    """The `Recorder` that `core` talks to."""

    is_export = False

    def __init__(self) -> None:
        super().__init__()
        self.serial = next(_serials)
        self.made: list[weakref.ref[Variable]] = []
        self.uses: dict[int, Use] = {}
        self.steps: list[tuple[weakref.ref[Application], Signature]] = []
        self.steps_before_read = 0
        self.tape_devices: set[Device] = set()  # Where the steps that need a gradient ran.
        self.walked_tape = False
        self.links: dict[int, Link] = {}
        self.retained: list[tuple[weakref.ref[Any], Array]] = []  # By `retain_data`.
        self.pinned: list[Setting] = []
        self.reports: list[tuple[dict[str, Any], Any]] = []
        self.containers: dict[int, Any] = {}  # Lists and dictionaries that tracers were put into.

    def note_new(self, variable: Variable) -> None:
        self.made.append(weakref.ref(variable))

    def note_use(self, variable: Variable) -> None:
        if variable.made_in != self.serial and id(variable) not in self.uses:
            self.uses[id(variable)] = Use(variable)

    def note_new_array(self, variable: Variable) -> None:
        self.note_use(variable)
        self.initializing |= variable.stored_array is None
        if use := self.uses.get(id(variable)):
            use.data_set = True

    def note_new_grad(self, variable: Variable) -> None:
        self.note_use(variable)
        if use := self.uses.get(id(variable)):
            use.grad_set = True

    def note_retained(self, node: VariableNode, array: Array) -> None:
        self.retained.append((weakref.ref(node), array))

    def note_tape_walk(self) -> None:
        self.walked_tape = True

    def note_setting(self, setting: Setting) -> None:
        self.pinned.append(setting)

    def note_report(self, values: Mapping[str, Any], observer: Any) -> None:
        self.reports.append((dict(values), observer))

    def note_container(self, container: Any) -> None:
        self.containers[id(container)] = container

    def data_of(self, variable: Variable) -> Array:
        if variable.made_in != self.serial:
            self.note_use(variable)
        elif type(array := variable.stored_array) is Tracer and array._recorder is self:
            return array
        else:
            del array  # It would count as a holder.
        tracer = self.lifted.get(id(variable.stored_array))
        if tracer is not None or variable.stored_array is None:
            return tracer
        return self._lift_item(vars(variable), fields.ARRAY, fields.own_references(variable))

    def grad_of(self, variable: Variable) -> Array:
        self.note_use(variable)
        if (use := self.uses.get(id(variable))) and not use.grad_set:
            use.grad_read = True
        if variable.stored_grad_var is not None:
            return self.data_of(variable.stored_grad_var)
        if variable.stored_grad is None:
            return None
        return self._lift_item(vars(variable), fields.GRAD)

    def _lift_item(self, holder: dict[str, Any], key: str, benign: int = 1) -> Tracer:
        """Lift `holder[key]`, as shared if it has more than `benign` holders."""
        if type(holder[key]) is Tracer:
            return self.lift(holder[key])
        # The argument of getrefcount is one more.
        shared = sys.getrefcount(holder[key]) > 1 + benign or _base_is_shared(holder[key])
        return self.lift(holder[key], shared)

    def lift_entries(self, holder: dict[str, Any], keys: Iterable[str]) -> None:
        """Put tracers in place of the state arrays in a dictionary, until the call ends."""
        for key in keys:
            if is_liftable(holder.get(key)):
                holder[key] = self._lift_item(holder, key)
        self.note_container(holder)

    def enter_link(self, link: Link) -> None:
        if id(link) not in self.links:
            self.links[id(link)] = link
            self.lift_entries(vars(link), vars(link).get(fields.PERSISTENT, ()))

    def lift_argument(self, value: Any, label: str, depth: int = 4) -> Any:
        """Return an argument with tracers for its arrays. Mutable containers change in place."""
        if type(value) is Tracer and value._recorder is not self:
            value = read(value)
        if is_liftable(value):
            self.arguments.setdefault(id(value), label)
            return self.lift(value)
        if isinstance(value, Variable):
            self.arguments.setdefault(id(value.stored_array), label)
        elif isinstance(value, Link):
            self.links.setdefault(~id(value), value)  # Under another key, as it is not entered yet.
        elif not depth or not _is_container(value) or len(value) > MAX_ITEMS:
            pass
        elif isinstance(value, tuple):
            items = [self.lift_argument(x, f"{label}[{i}]", depth - 1) for i, x in enumerate(value)]
            return rebuilt(value, items)
        else:
            self.note_container(value)
            for key in list(value) if type(value) is dict else range(len(value)):
                value[key] = self.lift_argument(value[key], f"{label}[{key!r}]", depth - 1)
        return value

    def step_rule(self, rule: UpdateRule, step: Callable[..., None], *arrays: Array) -> None:
        record_step(self, self.pinned, rule, step, *arrays)

    def note_step(self, step: Application, result: Tracer) -> None:
        self.steps.append((weakref.ref(step), result._signature))
        if loaded_cupy() and any([node.requires_grad for node in step.inputs]):
            self.tape_devices.add(device_of(result))

    def gradients_of(self, step: Creator, *arguments: Any) -> Any:
        """Record a step's gradients. A built-in `vjp` reads no state, so it need not be watched."""
        op = step.op if self.watched and type(step) is Application else None
        if op is None or origin_of_class(type(op)) is not Origin.FRAMEWORK:
            return step.input_gradients(*arguments)
        watcher = sys.gettrace()
        try:
            sys.settrace(None)
            return step.input_gradients(*arguments)
        finally:
            sys.settrace(watcher)

    def foreign(self, name: str, function: Any, operands: Any, run: Callable[..., Any]) -> Any:
        return run(operands)

    def concrete(self, array: Array) -> Array:
        self.steps_before_read = len(self.steps)
        return super().concrete(array)

    def labels(self) -> list[str]:
        """Name the trace's inputs, as far as the links and arguments tell."""
        names = dict(self.arguments)
        seen: set[int] = set()
        for root in self.links.values():
            for path, array in fields.named_arrays(root, "", seen):
                names.setdefault(id(array._real if type(array) is Tracer else array), path)
        return [names.get(id(source.tracer._real), "") for source in self.sources]

    def close(self) -> list[Any]:
        """Put real arrays in Variables and on the tape. Return the containers that hold tracers."""
        self.closed = True
        variables = [use.variable for use in self.uses.values()]
        for variable in variables + [x for made in self.made if (x := made()) is not None]:
            fields.replace_arrays(variable, Tracer, array_of)
        for reference, _ in self.steps:
            if (step := reference()) is not None:
                step.result = real_of(step.result)
                for node in step.inputs:
                    node.data = real_of(node.data)
        for node_reference, data in self.retained:
            if (kept := node_reference()) is not None and kept.data is None:
                kept.data = real_of(data)
        containers = list(self.containers.values())
        self.forget()
        return containers


def is_liftable(value: Any) -> bool:
    if type(value) is not np.ndarray and (isinstance(value, np.ndarray) or not is_array(value)):
        return False
    return type(value) is not Tracer and value.dtype.kind in "fiub" and value.dtype.isnative


def _base_is_shared(array: Array) -> bool:
    """Tell whether the memory may be reached through the array that this one is a view of."""
    if array.base is None:
        return False
    return (
        not is_array(array.base)
        and not hasattr(array.base, "raw")
        or (sys.getrefcount(array.base) > 2)
    )


def is_record(value: Any) -> bool:
    """Tell whether `value` is a tuple or a named tuple, which can be rebuilt from its items."""
    return type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make"))


def _is_container(value: Any) -> bool:
    return type(value) in (list, dict) or is_record(value)


def rebuilt(original: Any, items: list[Any]) -> Any:
    if all(new is old for new, old in zip(items, original, strict=True)):
        return original
    return tuple.__new__(type(original), items)
