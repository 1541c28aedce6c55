"""What a recorded call does besides arithmetic: to Variables, links, reports and the tape."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from staticgraph.capture import cpython
from staticgraph.capture.origins import Origin, called_by_user, origin_of_file
from staticgraph.capture.tracing.array_recorder import ArrayRecording, is_liftable
from staticgraph.capture.tracing.gradients import deferred_gradients, has_our_vjp, is_built_in
from staticgraph.capture.tracing.memo import record_step
from staticgraph.capture.tracing.trace import Signature
from staticgraph.capture.tracing.tracer import Tracer, array_of, final_value, is_lost, read, root_of
from staticgraph.core import fields
from staticgraph.core.forgetting import Forget
from staticgraph.core.link import Link
from staticgraph.core.row_gradients import RowGradient
from staticgraph.core.scalars import Setting
from staticgraph.core.stepping import Stepper
from staticgraph.core.tape import Application, VariableNode
from staticgraph.core.update_rule import UpdateRule
from staticgraph.core.variable import Variable
from staticgraph.devices.device import Device, device_of
from staticgraph.ir.elementwise import add
from staticgraph.ir.obstacles import Obstacle
from staticgraph.support.arrays import Array, Sighting, is_array, loaded_cupy

MAX_ITEMS = 1024
"""Arrays inside an argument that has more items than this are not lifted."""

_serials = itertools.count(1)


class Use:
    """What the call has done with a Variable that existed before it."""

    data_set = data_set_again = grad_set = grad_read = node_dropped = False
    first_array: Array = None  # If the call has given it another.

    def __init__(self, variable: Variable) -> None:
        self.variable = variable
        self.was_leaf = variable.creator_node is None


class CallRecording(ArrayRecording):
    """The `Recorder` that `core` talks to."""

    updating = False  # Whether an optimizer is in the middle of its update.
    defers_gradients = False  # Whether its traces may hold `Gradient`s.

    def __init__(self) -> None:
        super().__init__()
        self._is_built_in_pass = False
        self.serial = next(_serials)
        # Called after an optimizer's update or the user's own write, which may still be pending.
        self.on_write: Callable[[], None] = lambda: None
        self.made: list[weakref.ref[Variable]] = []
        self.uses: dict[int, Use] = {}
        self.steps: list[tuple[weakref.ref[Application], Any]] = []
        self.steps_before_read = 0
        self.undo: list[Callable[[], Any]] = []  # Its owner runs these, last first, at the end.
        self.forgetting: list[weakref.ref[Forget]] = []
        self.tape_devices: set[Device] = set()  # Where the steps that need a gradient ran.
        self.walked_tape = False
        self.links: dict[int, Link] = {}
        self.retained: list[tuple[weakref.ref[Any], Array]] = []  # By `retain_data`.
        self.before: list[
            tuple[dict[str, Any], dict[str, Any]]
        ] = []  # Links' attributes, and a copy.
        self.originals: dict[
            int, tuple[Any, Any]
        ] = {}  # Tuples rebuilt with tracers, and the given.
        self.has_index_arguments = False
        self.meets_real_arrays = False  # Whether the user's code can reach one that is not lifted.
        self._frameworks_state: set[int] = set()  # Tracers that built-in links hold.
        self.states: dict[int, dict[str, Any]] = {}  # Of links and rules, with lifted entries.
        self._increment: Signature | None = None
        self.pinned: list[Setting] = []
        self.watched_rules: set[tuple[Any, ...]] = set()
        self.reports: list[tuple[dict[str, Any], Any]] = []
        self.containers: dict[int, Any] = {}  # Lists and dictionaries that tracers were put into.

    def _restart(self) -> None:
        self._entry_of_step: dict[int, int] = {}  # By the step's id.
        super()._restart()

    def note_new(self, variable: Variable) -> None:
        self.made.append(weakref.ref(variable))

    def note_use(self, variable: Variable) -> None:
        if variable.made_in != self.serial and id(variable) not in self.uses:
            self.uses[id(variable)] = Use(variable)

    def note_new_array(self, variable: Variable) -> None:
        self.note_use(variable)
        self.initializing |= variable.stored_array is None
        if (use := self.uses.get(id(variable))) and use.data_set:
            use.data_set_again = True
        elif use:
            use.data_set, use.first_array = True, variable.stored_array

    def note_new_node(self, variable: Variable) -> None:
        self.note_use(variable)
        if use := self.uses.get(id(variable)):
            use.node_dropped = True

    def note_new_grad(self, variable: Variable) -> None:
        self.note_use(variable)
        if use := self.uses.get(id(variable)):
            use.grad_set = True

    def note_retained(self, node: VariableNode, array: Array) -> None:
        self.retained.append((weakref.ref(node), array))

    def note_forgetting(self, step: Forget) -> None:
        self.forgetting.append(weakref.ref(step))
        self.steps += [(weakref.ref(stand_in), None) for stand_in in step.stand_ins]

    def end_forgetting(self, keep_graph: bool) -> None:
        """A step that a later backward pass may need holds Python code, and its arguments."""
        for reference in reversed(self.forgetting):
            if (step := reference()) is not None and (keep_graph or not step.give_way()):
                self.keep_python(Obstacle.REAL_ARRAYS, "F.forget")
                for node in step.inputs[:-1]:
                    self.note_retained(node, node.data)

    def note_tape_walk(self) -> None:
        self.walked_tape = True

    def note_backward(self, ends: Iterable[VariableNode]) -> None:
        self._is_built_in_pass = bool(self._entry_of_step) and is_built_in(ends)

    def note_update(self, is_under_way: bool) -> None:
        self.updating = is_under_way
        if not is_under_way:
            self.on_write()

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
        if variable.stored_array is None:
            return None
        tracer = self.lifted.get(id(variable.stored_array))
        if tracer is not None and not tracer._shared:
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
        if type(rows := variable.stored_grad) is RowGradient:
            return RowGradient(rows.rows, *[self.lift(x, shared=False) for x in rows[1:]])
        del rows  # It would count as a holder.
        return self._lift_item(vars(variable), fields.GRAD)

    def _lift_item(self, holder: dict[str, Any], key: str, benign: int = 1) -> Tracer:
        """Lift `holder[key]`, as shared if it has more than `benign` holders."""
        if type(holder[key]) is Tracer:
            return self.lift(holder[key])
        tracer = self.lifted.get(id(holder[key]))
        if tracer is None:
            shared = is_shared(holder, key, benign)
            return self.lift(holder[key], shared)
        if tracer._shared and not is_shared(holder, key, benign + 1):
            self.unshare(tracer)
        return self.lift(holder[key])

    def lift_entries(self, holder: dict[str, Any], keys: Iterable[str]) -> None:
        """Put tracers in place of the state arrays in a dictionary, until the call ends."""
        for key in keys:
            if type(holder.get(key)) is not Tracer and is_liftable(holder.get(key)):
                self.states[id(holder)] = holder
                holder[key] = self._lift_item(holder, key)

    def hand_out(self, array: Array, is_result: bool = False) -> Array:
        self.touched |= is_result
        if array is None or not (self.plain or is_result or self._is_for_user()):
            return array
        needs_real = self.exposed or _is_index(array)
        return self.concrete(array) if needs_real else array

    def hand_out_state(self, state: dict[str, Any]) -> None:
        self.states[id(state)] = state
        self.lift_entries(state, state)
        if (self.plain or self._is_for_user()) and self.exposed:
            state.update({key: read(x) for key, x in state.items() if type(x) is Tracer})

    def _is_for_user(self) -> bool:
        """Tell whether the user's code called the getter that called for this."""
        is_for_user = called_by_user(sys._getframe(3))
        self.touched |= is_for_user
        return is_for_user

    def exposure(self, tracer: Tracer) -> Any:
        """Return what the user's code is to hold in place of a tracer."""
        return tracer if id(tracer) in self._frameworks_state else read(tracer)

    def enter_link(self, link: Link) -> None:
        if id(link) in self.links:
            return
        self.links[id(link)], state = link, vars(link)
        names = state.get(fields.PERSISTENT, ())
        if names and _has_built_in_forward(type(link)):
            self.lift_entries(state, names)
            self._frameworks_state.update([id(state.get(name)) for name in names])
        else:
            self.lift_entries(state, () if self.exposed else names)
        self.before.append((state, state.copy()))

    def enter_arguments(self) -> None:
        """Enter the links whose methods may be called without `__call__`."""
        for link in list(self.links.values()):
            self.enter_link(link)

    def lift_argument(self, value: Any, label: str, depth: int = 4) -> Any:
        """Return an argument with tracers for its arrays. Mutable containers change in place.

        In an exposed call, this only labels them.
        """
        if type(value) is Tracer and value._recorder is not self:
            value = read(value)
        if is_liftable(value):
            self.arguments.setdefault(id(value), label)
            self.has_index_arguments |= _is_index(value)
            return value if self.exposed else self.lift(value)
        if isinstance(value, Variable):
            self.arguments.setdefault(id(value.stored_array), label)
        elif isinstance(value, Link):
            self.links.setdefault(~id(value), value)  # Under another key, as it is not entered yet.
        elif not depth or not _is_container(value) or len(value) > MAX_ITEMS:
            pass
        elif isinstance(value, tuple):
            items = [self.lift_argument(x, f"{label}[{i}]", depth - 1) for i, x in enumerate(value)]
            if (new := rebuilt(value, items)) is not value:
                self.originals[id(new)] = (new, value)
            return new
        else:
            self.note_container(value)
            for key in list(value) if type(value) is dict else range(len(value)):
                value[key] = self.lift_argument(value[key], f"{label}[{key!r}]", depth - 1)
        return value

    def advance(self, count: Array) -> None:
        """Add 1 to a count of updates. Each rule has one, so this is as short as it can be."""
        tracer, signature = self.number(count), self._increment
        if signature is None or self.plain or tracer._shared:
            result = self.record(add, (tracer, 1))
            self._increment = getattr(result, "_signature", None)
            self.assign(tracer, result)
            return
        self.scalars.append(1)
        self.overwrite(tracer, self.append((signature, self.index_of(tracer), -len(self.scalars))))

    def step_rule(self, rule: UpdateRule, step: Callable[..., None], *arrays: Array) -> None:
        record_step(self, self.pinned, rule, step, *arrays)

    def note_step(self, step: Application, result: Array) -> None:
        self.steps.append((weakref.ref(step), getattr(result, "_signature", None)))
        if self.defers_gradients and type(result) is Tracer and root_of(result)._real is None:
            self._entry_of_step[id(step)] = self.index_of(result)
        if loaded_cupy() and any([node.requires_grad for node in step.inputs]):
            self.tape_devices.add(device_of(result))

    def gradients_of(self, step: Any, wanted: list[int], gys: list[Any], taped: bool) -> Any:
        """Record a step's gradients. A built-in `vjp` reads no state, so it need not be watched."""
        op = step.op if self.watched and type(step) is Application else None
        if op is None or not has_our_vjp(type(op)):
            return self._gradients_of(step, wanted, gys, taped)
        return self.unseen(self._gradients_of, step, wanted, gys, taped)

    def unseen(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function of ours that is recorded, but has nothing to show the watcher."""
        if not self.watched:
            return function(*arguments)
        watcher = sys.gettrace()
        try:
            sys.settrace(None)
            self.watched, self.is_unseen = False, True
            return function(*arguments)
        finally:
            self.watched, self.is_unseen = True, False
            sys.settrace(watcher)

    def _gradients_of(self, step: Any, wanted: list[int], gys: list[Any], taped: bool) -> Any:
        entry = self._entry_of_step.get(id(step)) if self._is_built_in_pass else None
        if entry is not None and not taped and len(self.entries) < self.max_nodes:
            self.check_error_state()
            if not self.plain and (found := deferred_gradients(self, step, entry, wanted, gys[0])):
                return found
        is_built_in_pass = self._is_built_in_pass
        gxs = step.input_gradients(wanted, gys, taped)
        self._is_built_in_pass = is_built_in_pass  # It may have run a pass of its own.
        return gxs

    def foreign(self, name: str, function: Any, operands: Any, run: Callable[..., Any]) -> Any:
        return run(operands)

    def roll(self, stepper: Stepper, is_lean: bool) -> list[Variable] | None:
        return None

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

    def close(self) -> None:
        """Put real arrays in Variables and on the tape. It may be repeated, until `forget`."""
        self.closed = True
        for state, before in self.before if self.pending else ():  # The call has failed.
            for key, value in list(state.items()):
                array = value.stored_array if issubclass(type(value), Variable) else value
                if type(array) is Tracer and is_lost(array) and key in before:
                    state[key] = before[key]
        for state in self.states.values():
            for key, value in list(state.items()):
                if type(value) is Tracer and value._recorder is self:
                    state[key] = final_value(value)
        for use in self.uses.values():
            if use.data_set and type(x := use.variable.stored_array) is Tracer and is_lost(x):
                use.variable.array = use.first_array
        variables = [use.variable for use in self.uses.values()]
        for variable in variables + [x for made in self.made if (x := made()) is not None]:
            fields.replace_arrays(variable, Tracer, _final_array)
        for reference, _ in self.steps:
            if (step := reference()) is not None:
                step.result = _final_array(step.result)
                for node in step.inputs:
                    node.data = _final_array(node.data)
        for node_reference, data in self.retained:
            if (kept := node_reference()) is not None and kept.data is None:
                kept.data = _final_array(data)


def _final_array(value: Any) -> Array:
    if type(value) is not Tracer:
        return value
    return None if is_lost(value) else array_of(value)


def is_shared(holder: dict[str, Any], key: str, benign: int) -> bool:
    """Tell whether more than `benign` references lead to the memory of `holder[key]`."""
    if type(holder[key]) is not np.ndarray:
        benign += sum([type(x) is Sighting for x in weakref.getweakrefs(holder[key])])
    if cpython.holders(holder, key) > benign or not cpython.is_as_assumed():
        return True
    base = [holder[key].base]
    if base[0] is None:
        return False
    return not (is_array(base[0]) or hasattr(base[0], "raw")) or cpython.holders(base, 0) > 2


def _is_index(value: Any) -> bool:
    """NumPy takes the tracer of a 0-d integer array for an int, and gives a view for a copy."""
    return not value.shape and value.dtype.kind in "iu" and value.__class__ is np.ndarray


def is_record(value: Any) -> bool:
    """Tell whether `value` is a tuple or a named tuple, which can be rebuilt from its items."""
    return type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make"))


def _is_container(value: Any) -> bool:
    return type(value) in (list, dict) or is_record(value)


def rebuilt(original: Any, items: list[Any]) -> Any:
    if all(new is old for new, old in zip(items, original, strict=True)):
        return original
    new = tuple.__new__(type(original), items)
    if type(original).__dictoffset__:
        object.__setattr__(new, "__dict__", vars(original))
    return new


def _has_built_in_forward(cls: type) -> bool:
    code = getattr(getattr(cls, "forward", None), "__code__", None)
    return code is not None and origin_of_file(code.co_filename) is Origin.FRAMEWORK
