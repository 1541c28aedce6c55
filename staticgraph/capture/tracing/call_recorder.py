"""What a recorded call does besides arithmetic: to Variables, links, reports and the tape."""

from __future__ import annotations

import dataclasses
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from staticgraph.capture.guards.purity import Origin, origin_of_class
from staticgraph.capture.tracing.array_recorder import Recorder
from staticgraph.capture.tracing.rule_steps import record_step
from staticgraph.capture.tracing.trace import Signature
from staticgraph.capture.tracing.tracer import Duck, array_of, read, real_of
from staticgraph.core.link import Link
from staticgraph.core.parameter import Parameter
from staticgraph.core.scalars import Cell
from staticgraph.core.tape import Application, Creator
from staticgraph.core.variable import Variable
from staticgraph.devices.device import Device, device_of
from staticgraph.support.arrays import Array, is_array

MAX_ITEMS = 1024
"""Arrays inside an argument that has more items than this are not lifted."""

_LEAVES = frozenset({type(None), bool, int, float, str, set, np.ndarray, Parameter})
_serials = itertools.count(1)
_NOBODY = Variable.__new__(Variable)
_NOBODY._node = None


class Use:
    """What the call has done with a Variable that existed before it."""

    data_set = grad_set = grad_read = False

    def __init__(self, variable: Variable) -> None:
        self.variable = variable
        self.was_leaf = variable._node is None or variable._node.creator_node is None


class Recording(Recorder):
    """A recorder with the hooks that `core` calls."""

    def __init__(self) -> None:
        super().__init__()
        self.serial = next(_serials)
        self.made: list[weakref.ref[Variable]] = []
        self.uses: dict[int, Use] = {}
        self._unnoted = Use(_NOBODY)
        self.steps: list[tuple[weakref.ref[Application], Signature]] = []
        self.steps_before_read = 0
        self.tape_devices: set[Device] = set()  # Where the steps that need a gradient ran.
        self.walked_tape = False
        self.links: dict[int, Link] = {}
        self.retained: list[tuple[weakref.ref[Any], Array]] = []  # By `retain_data`.
        self.pinned: list[Cell] = []
        self.reports: list[tuple[dict[str, Any], Any]] = []
        self.containers: dict[int, Any] = {}  # Lists and dictionaries that ducks were put into.

    def adopt(self, variable: Variable) -> None:
        variable._call = self.serial
        self.made.append(weakref.ref(variable))

    def use_of(self, variable: Variable) -> Use:
        if variable._call == self.serial:
            return self._unnoted
        use = self.uses.get(id(variable))
        if use is None:
            use = self.uses[id(variable)] = Use(variable)
        return use

    def data_of(self, variable: Variable) -> Array:
        if variable._call != self.serial:
            self.use_of(variable)
        elif type(variable._data) is Duck and variable._data._recorder is self:
            return variable._data
        duck = self.lifted.get(id(variable._data))
        if duck is not None or variable._data is None:
            return duck
        node, state = variable._node, vars(variable)
        benign = (node is not None and node.data is state["_data"]) + (
            state.get("initializer") is state["_data"]
        )
        return self._lift_item(state, "_data", benign)

    def setting_data(self, variable: Variable) -> None:
        self.use_of(variable).data_set = True
        self.initializing |= variable._data is None

    def grad_of(self, variable: Variable) -> Array:
        use = self.use_of(variable)
        if not use.grad_set:
            use.grad_read = True
        if variable._grad_var is not None:
            return self.data_of(variable._grad_var)
        return None if variable._grad is None else self._lift_item(vars(variable), "_grad")

    def _lift_item(self, holder: dict[str, Any], key: str, benign: int = 0) -> Duck:
        """Lift `holder[key]`, as shared if it has more than `benign` other holders."""
        if type(holder[key]) is Duck:
            return self.lift(holder[key])
        # The holder and the argument of getrefcount make two.
        shared = sys.getrefcount(holder[key]) > 2 + benign or _base_is_shared(holder[key])
        return self.lift(holder[key], shared)

    def lift_entries(self, holder: dict[str, Any], keys: Iterable[str]) -> None:
        """Put ducks in place of the state arrays in a dictionary, until the call ends."""
        for key in keys:
            if is_liftable(holder.get(key)):
                holder[key] = self._lift_item(holder, key)
        self.containers[id(holder)] = holder

    def enter_link(self, link: Link) -> None:
        if id(link) not in self.links:
            self.links[id(link)] = link
            self.lift_entries(vars(link), vars(link).get("_persistent", ()))

    def lift_argument(self, value: Any, label: str, depth: int = 4) -> Any:
        """Return an argument with ducks for its arrays. Mutable containers change in place."""
        if type(value) is Duck and value._recorder is not self:
            value = read(value)
        if is_liftable(value):
            self.arguments.setdefault(id(value), label)
            return self.lift(value)
        if isinstance(value, Variable):
            self.arguments.setdefault(id(value._data), label)
        elif isinstance(value, Link):
            self.links.setdefault(~id(value), value)  # Under another key, as it is not entered yet.
        elif not depth or not _is_container(value) or len(value) > MAX_ITEMS:
            pass
        elif isinstance(value, tuple):
            items = [self.lift_argument(x, f"{label}[{i}]", depth - 1) for i, x in enumerate(value)]
            return _rebuilt(value, items)
        else:
            self.containers[id(value)] = value
            for key in list(value) if type(value) is dict else range(len(value)):
                value[key] = self.lift_argument(value[key], f"{label}[{key!r}]", depth - 1)
        return value

    def step_rule(self, rule: Any, data: Array, grad: Array) -> None:
        record_step(self, self.pinned, rule, data, grad)

    def note_step(self, step: Application, result: Duck) -> None:
        self.steps.append((weakref.ref(step), result._signature))
        if "cupy" in sys.modules and any([node.requires_grad for node in step.inputs]):
            self.tape_devices.add(device_of(result))

    def gradients_of(self, step: Creator, *arguments: Any) -> Any:
        """Record a step's gradients. A built-in `vjp` reads no state, so it need not be watched."""
        if type(step) is not Application or origin_of_class(type(step.op)) is not Origin.FRAMEWORK:
            return step._gradients(*arguments)
        watcher = sys.gettrace()
        try:
            sys.settrace(None)
            return step._gradients(*arguments)
        finally:
            sys.settrace(watcher)

    def spend(self, creator: Creator) -> None:
        if type(creator) is Application:
            creator.spent = True

    def concrete(self, array: Array) -> Array:
        self.steps_before_read = len(self.steps)
        return super().concrete(array)

    def labels(self) -> list[str]:
        """Name the trace's inputs, as far as the links and arguments tell."""
        names = dict(self.arguments)
        seen: set[int] = set()
        for root in self.links.values():
            for path, array in _named_arrays(root, "", seen):
                names.setdefault(id(array._real if type(array) is Duck else array), path)
        return [names.get(id(source.duck._real), "") for source in self.sources]

    def close(self, result: Any) -> Any:
        """Put real arrays in place of the ducks that the call left, and return its result."""
        self.closed = True
        variables = [use.variable for use in self.uses.values()]
        variables += [variable for made in self.made if (variable := made()) is not None]
        for variable in variables:
            if type(variable._data) is Duck:
                variable._data = array_of(variable._data)
            if type(variable._grad) is Duck:
                variable._grad = array_of(variable._grad)
            if variable._node is not None and type(variable._node.data) is Duck:
                variable._node.data = array_of(variable._node.data)
        for reference, _ in self.steps:
            if (step := reference()) is not None:
                step.result = real_of(step.result)
                for node in step.inputs:
                    node.data = real_of(node.data)
        for node_reference, data in self.retained:
            if (kept := node_reference()) is not None and kept.data is None:
                kept.data = real_of(data)
        self.containers.update({id(vars(link)): vars(link) for link in self.links.values()})
        for container in self.containers.values():
            _without_ducks(container, 3)
        result = _without_ducks(result, 8, in_objects=True)
        # A duck that survives elsewhere refers to this object, which should then hold nothing.
        vars(self).clear()
        return result


def _named_arrays(link: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield a link tree's arrays by path. It runs none of the user's code, and cannot fail."""
    if not isinstance(link, Link) or id(link) in seen:
        return
    seen.add(id(link))
    for name, value in list(vars(link).items()):
        if isinstance(value, Variable):
            yield prefix + name, value._data
            yield f"{prefix}{name}.grad", value._grad
            state = getattr(vars(value).get("update_rule"), "_state", None) or {}
            yield from ((f"{prefix}{name}.{key}", array) for key, array in state.items())
        elif name == "_children" and type(value) is list:
            for index, child in enumerate(value):
                yield from _named_arrays(child, f"{prefix}{index}/", seen)
        elif is_array(value):
            yield prefix + name, value
        else:
            yield from _named_arrays(value, f"{prefix}{name}/", seen)


def is_liftable(value: Any) -> bool:
    if type(value) is not np.ndarray and (isinstance(value, np.ndarray) or not is_array(value)):
        return False
    return type(value) is not Duck and value.dtype.kind in "fiub" and value.dtype.isnative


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


def _rebuilt(original: Any, items: list[Any]) -> Any:
    if all(new is old for new, old in zip(items, original, strict=True)):
        return original
    return tuple.__new__(type(original), items)


def _without_ducks(value: Any, depth: int, in_objects: bool = False) -> Any:
    if type(value) is Duck:
        return real_of(value) if value._recorder.closed else value
    if depth and is_record(value):
        return _rebuilt(value, [_without_ducks(item, depth - 1, in_objects) for item in value])
    if depth and isinstance(value, list | dict):
        # What a call adds to a long history is at its end.
        keys = reversed(value if isinstance(value, dict) else range(len(value)))
        for key in list(itertools.islice(keys, None if in_objects else MAX_ITEMS)):
            item = value[key]
            if type(item) in _LEAVES:
                continue
            if (real := _without_ducks(item, depth - 1, in_objects)) is not item:
                value[key] = real
    elif depth and in_objects and _is_data_object(value):
        _without_ducks(vars(value), depth, in_objects)
    return value


def _is_data_object(value: Any) -> bool:
    is_data = type(value) is SimpleNamespace or dataclasses.is_dataclass(type(value))
    return is_data and hasattr(value, "__dict__")
