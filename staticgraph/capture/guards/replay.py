"""Turns a watched call into a function that checks guards, runs it and repeats its effects."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from types import BuiltinFunctionType, CellType
from typing import Any, NamedTuple

import numpy as np

from staticgraph.capture import cpython
from staticgraph.capture.backward.segment import Segment
from staticgraph.capture.backward.tape_template import LONE_SPENT
from staticgraph.capture.guards.builder import Walk
from staticgraph.capture.guards.bytecode import Coverage
from staticgraph.capture.guards.codegen import Source, read_setting
from staticgraph.capture.guards.definitions import ABSENT, Snapshot
from staticgraph.capture.guards.kinds import is_rebuildable
from staticgraph.capture.guards.purity import Impure
from staticgraph.capture.guards.signals import has_onlookers
from staticgraph.capture.origins import Origin, differs, is_constant, origin_of_class
from staticgraph.capture.runners import Runner
from staticgraph.capture.tracing.aliasing import any_overlap, have_distinct_owners, share_an_owner
from staticgraph.capture.tracing.call_recorder import CallRecording, is_record
from staticgraph.capture.tracing.inputs import TraceInput
from staticgraph.capture.tracing.tracer import Tracer, root_of, view_of
from staticgraph.compiler import Rejected
from staticgraph.core import fields
from staticgraph.core.fields import ARRAY, CALL, GRAD, GRAD_VAR, LOSS_SCALE, NAME, NODE
from staticgraph.core.reporter import can_report_later, current_observation, report_later
from staticgraph.core.row_gradients import RowGradient
from staticgraph.core.tape import VariableNode
from staticgraph.core.variable import Variable
from staticgraph.errors import Site
from staticgraph.ir.op import Op, slot
from staticgraph.support.arrays import Array, duplicate, is_array, is_gpu_array, loaded_cupy
from staticgraph.support.configuration import LocalConfig, config
from staticgraph.support.tree import leaves

FIRST_PATIENCE = 256
_FEW_ARRAYS = 4  # For so many, comparing each pair in line is quicker than a call.
_RUNTIME = {
    "LONE_SPENT": LONE_SPENT, "Rejected": Rejected, "Segment": Segment, "Variable": Variable,
    "VariableNode": VariableNode, "config": config, **cpython.HOLDERS_NAMES,
    "gettrace": sys.gettrace, "new": object.__new__, "report": report_later, "slot": slot,
    "LocalConfig": LocalConfig, "error_state": cpython.error_state,
    "numpy_may_raise": cpython.numpy_may_raise,
}  # fmt: skip


class Run(NamedTuple):
    """How a call's one schedule was run."""

    schedule: Runner | None
    sources: Sequence[TraceInput]
    scalars: Sequence[Array]
    written: set[int]  # The ids of the arrays that it overwrote.
    outputs: Sequence[Tracer] = ()


class Replay(NamedTuple):
    call: Callable[[tuple[Any, ...], dict[str, Any]], Any]
    """Takes the arguments, and returns the result or `MISS`."""
    hits: list[int]
    schedule: Runner | None
    facts: dict[str, str]
    patience: list[float]
    """At so many hits it misses, so that a family's runner may give way to a better one."""
    stored: dict[str, bool]
    """The names of the attributes that it sets, and whether it computes with what they held."""
    constants: tuple[Any, ...]
    """The plain values that it returns, stores and reports."""


def _same(before: Any, after: Any) -> bool:
    before, after = (x._real if type(x) is Tracer else x for x in (before, after))
    return before is after or (is_constant(before) and not differs(after, before))


def _has_address(value: Any) -> bool:
    """Guards accept any object of the same build, which a default `repr` tells apart."""
    if type(value) in (list, tuple):
        return any(map(_has_address, value))
    return type(value) is str and " at 0x" in value


class Writer:
    """Writes the replay of a call that has run, while its tracers are still in place."""

    def __init__(
        self, walk: Walk, recording: CallRecording, run: Run, segment: Segment | None
    ) -> None:
        self.walk, self.recording, self.run, self.segment = walk, recording, run, segment
        self.code = walk.code
        self.built: dict[int, str] = {}  # Expressions for what the call made, by id.
        self.copied: list[Array] = []  # Constants of which each replay hands out a copy.
        self.views: set[int] = set()  # Saved views of captured arrays, which are kept as they are.
        self.made_on_gpu = False
        self.constants: list[Any] = []
        self._fetches: list[str] = []  # Lines that have to run before any effect.
        self.outputs = {id(tracer): f"o{index}" for index, tracer in enumerate(run.outputs)}

    def write(self, coverage: Coverage, result: Any, needs_training: bool) -> Replay:
        code, hits = self.code, [0]
        for key, ran in coverage.functions.items():
            if ran.is_users and key not in self.walk.explored_code:
                site = Site(ran.code.co_filename, ran.code.co_firstlineno)
                raise Impure(f"it reaches {ran.code.co_name} by a way that cannot be checked", site)
        stores = [store for before in self.walk.snapshots for store in self._stores(before)]
        self._refuse_signals(stores)
        self._guard_uses()
        self._guard_overwritten(stores)
        self._guard_memory()
        self._guard_saved_views()
        self._guard_distinctness({type(instance) for instance, _, _ in stores})
        self._guard_tables({key for _, key, _ in stores} | self.walk.mentions.assigned)
        inputs = self._inputs()
        patience = self._patience()
        if needs_training:
            code.miss_if("not config.train")
        guards = code.take(2)
        self._run(inputs)
        self._effects(stores)
        returned = self.value(result)
        self._segment()
        code.lines += ["hits[0] += 1", "if interrupt: raise interrupt", f"return {returned}"]
        work = code.take(1)
        self._guard_current_gpu()
        if self.walk.mentions.formats and any(map(_has_address, code.namespace.values())):
            raise Impure("it may format an object, whose text has its address")
        usual = code.constant(cpython.error_state())
        lines = [
            "def replay(args, kwargs):",
            "    overrides = config.__dict__",
            f"    if slot.recorder or gettrace() or {read_setting('debug')}: return MISS",
            f"    if not {read_setting('use_static_graph')}: return MISS",
            f"    if error_state() is not {usual} and numpy_may_raise(): return MISS",
            "    try:",
            *guards,
            *self._fetches,
            *code.take(2),
            "    except (AttributeError, LookupError, TypeError, ValueError): return MISS",
        ]
        code.namespace.update(_RUNTIME, hits=hits)
        call = code.define("replay", lines + work)
        before = {id(x.instance): x.before for x in self.walk.snapshots}
        stored = {key: id(before[id(x)].get(key)) in self.recording.uses for x, key, _ in stores}
        return Replay(
            call, hits, self.run.schedule, self.walk.facts, patience, stored, tuple(self.constants)
        )

    def _patience(self) -> list[float]:
        if self.run.schedule is None or self.run.schedule.code.family is None:
            return [math.inf]
        patience: list[float] = [FIRST_PATIENCE]
        self.code.miss_if(f"hits[0] >= {self.code.constant(patience)}[0]")
        return patience

    def _guard_current_gpu(self) -> None:
        """CuPy makes its arrays on the current GPU."""
        if self.made_on_gpu or any([is_gpu_array(used.tracer) for used in self.run.sources]):
            runtime = loaded_cupy().cuda.runtime
            if runtime.getDeviceCount() > 1:
                current = f"{self.code.constant(runtime.getDevice)}()"
                self.code.require_value(current, runtime.getDevice())

    def _stores(self, snapshot: Snapshot) -> list[tuple[Any, str, Any]]:
        """Return the attributes that the call set. Any other change makes it impure."""
        source, read, before, instance = snapshot
        after = read()
        if isinstance(before, list):
            if len(before) != len(after) or not all(map(_same, before, after)):
                self.walk.refuse(source, "is changed by the call")
            return []
        stores = []
        for key in before | after:
            value = after.get(key, ABSENT)
            if isinstance(instance, Variable) and key in fields.RECORDED:
                continue
            if not _same(before.get(key, ABSENT), value):
                # A number that changes in every call would never meet its guard again.
                counts = value is not None and is_constant(value)
                if instance is None or instance is config or value is ABSENT or counts:
                    self.walk.refuse(self.code.attribute(source, key), "is changed by the call")
                stores.append((instance, key, value))
        return stores

    def _refuse_signals(self, stores: list[tuple[Any, str, Any]]) -> None:
        """A change that is undone before the call ends may have been a request to a thread."""
        walk, lasting = self.walk, {key for _, key, _ in stores}
        is_passing = bool(walk.mentions.assigned - lasting - {"array", "data", "grad"}) or any(
            issubclass(kind, list | dict | set | CellType) for kind in walk.changeable
        )
        if is_passing and walk.mentions.loops and has_onlookers():
            raise Impure("it stores a value and loops, as if waiting for another thread's answer")

    def _name_of(self, value: Any) -> str:
        if id(value) not in self.walk.reached:
            raise Impure(f"it uses a {type(value).__name__} whose origin cannot be checked")
        return self.walk.reached[id(value)][1].code

    def _guard_uses(self) -> None:
        """Guard what the framework read on the call's behalf."""
        walk, code, recording = self.walk, self.code, self.recording
        for use in recording.uses.values():
            name, before = self._name_of(use.variable), walk.variables[id(use.variable)]
            if recording.walked_tape:
                if not use.was_leaf:
                    raise Impure("it goes back through the history of an earlier call")
                code.miss_if(
                    f"{name}.{NODE} is not None and {name}.{NODE}.creator_node is not None"
                )
            if use.data_set:  # A new array would reach its shallow copies too.
                code.require_value(
                    f"{name}.{fields.IS_SHARED}", before.get(fields.IS_SHARED, False)
                )
            if use.grad_read:
                if before.get(GRAD_VAR) is not None:
                    raise Impure("it reads a gradient that is held as a Variable")
                code.miss_if(f"{name}.{GRAD_VAR} is not None")
                self._guard_gradient(before.get(GRAD), f"{name}.{GRAD}")
            is_replaced = use.data_set and not _same(before[ARRAY], use.variable.stored_array)
            if (is_replaced or use.data_set_again) and not before.get(fields.IS_SHARED):
                code.miss_if(f"{name}.{fields.IS_SHARED}")  # A shallow copy would get it too.
            if use.grad_set and LOSS_SCALE not in walk.mentions.attributes:
                code.require_value(f"{name}.{LOSS_SCALE}", before.get(LOSS_SCALE))
        for setting in {id(setting): setting for setting in recording.pinned}.values():
            if not is_constant(setting.value):
                raise Impure(f"it reads a hyperparameter that is a {type(setting.value).__name__}")
            code.require_value(f"{self._name_of(setting)}.value", setting.value)
            walk.facts[f"the hyperparameter at {self._name_of(setting)}"] = repr(setting.value)
        if recording.reports:
            code.require_value("config.keep_graph_on_report", config.keep_graph_on_report)
            observers = {id(x): self._name_of(x) for _, x in recording.reports if x is not None}
            code.miss_if(f"not {code.constant(can_report_later)}({', '.join(observers.values())})")
            if any(type(key) is not str for values, _ in recording.reports for key in values):
                raise Impure("it reports under a key that is not a string")
            if any(vars(x) is current_observation() for x, _ in walk.tables):
                raise Impure("it reports into an object's attributes")
            keys = {key for values, x in recording.reports if x is None for key in values}
            tables = [*map(str, walk.users_dicts), *[name for _, name in self._tables_with(keys)]]
            if tables:  # The call may read a report back.
                observation = code.local(f"{code.constant(current_observation)}()")
                code.miss_if(" or ".join([f"{x} is {observation}" for x in tables]))

    def _tables_with(self, keys: set[str]) -> list[tuple[Any, str]]:
        """Return the objects that have one of these attributes, each with its `__dict__`."""
        holders = [(x, name) for x, name in self.walk.tables if not keys.isdisjoint(vars(x))]
        return [(x, f"{name}.__dict__") for x, name in holders]

    def _guard_tables(self, keys: set[str]) -> None:
        """An assignment shows in every object that has the same `__dict__`, or is that."""
        walk, holders = self.walk, self._tables_with(keys - fields.RECORDED)
        tables = [(vars(x), name) for x, name in holders]
        reached = [x for x in walk.reached.values() if x[1] in walk.users_dicts]
        found = [(x, name.code) for x, name in reached if not keys.isdisjoint(x)] if tables else []
        if not found and all(origin_of_class(type(x)) is Origin.FRAMEWORK for x, _ in holders):
            return
        first: dict[int, str] = {}
        for table, name in tables + found:
            if first.setdefault(id(table), name) != name:
                self.code.miss_if(f"{name} is not {first[id(table)]}")
        self._keep_apart(list(first.values()))

    def _guard_gradient(self, gradient: Any, found: str) -> None:
        parts = {found: gradient}
        if type(gradient) is RowGradient:
            self.code.require_identity(f"type({found})", RowGradient)
            parts = {f"{found}[{index}]": part for index, part in enumerate(gradient)}
        for expression, part in parts.items():
            self.walk.visit(part, Source(expression, "a gradient"), is_state=True)

    def _guard_overwritten(self, stores: list[tuple[Any, str, Any]]) -> None:
        """Storing the same object again leaves no sign, so it has to be there already."""
        counts = Counter([id(instance) for instance, _, _ in stores])
        for holder, key, before, expression in self.walk.overwritten:
            if counts[id(holder)] > 1:  # New attributes would come in the order of their stores.
                self.code.miss_if(
                    f"{self.code.constant(key)} not in {self._name_of(holder)}.__dict__"
                )
            if _same(before, vars(holder).get(key)) and id(before) in self.walk.reached:
                self.code.miss_if(f"{expression} is not {self._name_of(before)}")

    def _guard_memory(self) -> None:
        """Guard the layout and sharing that the call depended on, and the schedule cannot see."""
        walk, code, written = self.walk, self.code, ""
        for key in filter(walk.reached.__contains__, walk.state):
            array, name = walk.reached[key]
            if key in self.recording.reshaped:
                self._guard_layout(array, name)
            if key in self.recording.partly_used:  # The schedule would first copy all of it.
                code.miss_if(f"not {name}.flags.c_contiguous")
            written += f"{name}, " * (key in self.run.written)
        # What NumPy computed from these is a constant by now, and would miss a write.
        compared = "".join([f"{self._name_of(array)}, " for array in walk.compared.values()])
        if written and compared:
            code.miss_if(f"{code.constant(any_overlap)}(({written}), ({compared}))")
        # A write that the call undoes leaves no sign, and may show through another array.
        arrays = list(walk.compared.values())
        if not have_distinct_owners(*arrays):
            for array in arrays:
                code.require_identity(self._name_of(array), array)
        elif len(arrays) > 1:
            code.miss_if(f"not {code.constant(have_distinct_owners)}({compared})")
        if arrays and walk.mentions.writes_arrays:
            self._guard_owners(arrays)

    def _guard_layout(self, array: Array, name: Source) -> None:
        self.code.miss_if(f"{name}.strides != {self.code.constant(array.strides)}")

    def _guard_owners(self, compared: list[Array]) -> None:
        """Keep the arrays that the schedule only reads from being views of these."""
        walk, code = self.walk, self.code
        keys = [key for key in walk.state if key in walk.reached and key not in self.run.written]
        apart = [walk.state[x] for x in keys if not share_an_owner(compared, [walk.state[x]])]
        ours, others = ([*map(self._name_of, arrays)] for arrays in (compared, apart))
        if others and len(ours) > _FEW_ARRAYS:
            lists = ", ".join(f"[{', '.join(names)}]" for names in (ours, others))
            code.miss_if(f"{code.constant(share_an_owner)}({lists})")
        elif others:
            shares = code.constant(share_an_owner)
            for name in ours:  # Most arrays own their memory, which is quick to see.
                base = code.local(f"{name}.base")
                for x in others:
                    has_base = f"({base} is not None or {x}.base is not None)"
                    owner = f"({x} if {x}.base is None else {x}.base)"
                    hides = f"getattr({owner}, 'base', 0) is not None"
                    doubt = f"({base} is not None or {x}.base is {name} or {hides})"
                    code.miss_if(
                        f"{x} is {name} or {has_base} and {doubt} and {shares}([{name}], [{x}])"
                    )

    def _viewed_by(self, array: Array) -> list[Array]:
        captured = self.walk.compared.values()
        return [x for x in captured if type(x) is type(array) and np.may_share_memory(array, x)]

    def _guard_saved_views(self) -> None:
        """A backward pass sees what has been written to a captured array since the call."""
        for tracer in self.segment.saved if self.segment else ():
            array = root_of(tracer)._real
            for viewed in () if id(array) in self.walk.reached else self._viewed_by(array):
                self.code.require_identity(self._name_of(viewed), viewed)
                self.views.add(id(array))

    def _guard_distinctness(self, stored_on: set[type]) -> None:
        """Objects that were different must stay so, wherever the call could tell."""
        walk, recording = self.walk, self.recording
        changes_variables = (
            self.segment is not None
            or recording.walked_tape
            or any(x.grad_set or x.data_set or x.node_dropped for x in recording.uses.values())
        )
        is_key = walk.may_be_key
        groups = [
            names
            for kind, names in walk.instances.items()
            if (
                walk.mentions.compares_objects
                or is_key(kind)
                or kind in stored_on
                or (changes_variables and issubclass(kind, Variable))
            )
            and not self._overwrites_each(names)
        ]
        compares = walk.mentions.compares_objects
        groups += [names for kind, names in walk.containers.items() if compares or is_key(kind)]
        groups += [names for names in walk.changeable.values() if names not in groups]
        for names in groups:
            self._keep_apart(names)

    def _keep_apart(self, names: Sequence[Source | str]) -> None:
        if len(names) == 2:
            self.code.miss_if(f"{names[0]} is {names[1]}")
        elif len(names) > 2:
            identities = ", ".join(f"id({name})" for name in names)
            self.code.miss_if(f"len({{{identities}}}) != {len(names)}")

    def _overwrites_each(self, names: list[Source]) -> bool:
        """Tell whether these are Variables whose arrays the schedule itself keeps apart."""
        arrays = {
            self.walk.reached[key][1].code: state[ARRAY]
            for key, state in self.walk.variables.items()
        }
        keys = {
            id(x) for name in names if type(x := arrays.get(name.code)) is np.ndarray and x.size
        }
        return len(keys & self.run.written) == len(names)

    def _inputs(self) -> list[Source]:
        walk, code, inputs = self.walk, self.code, []
        for used in self.run.sources:
            array = used.tracer._real
            if id(array) in walk.reached and not used.changed:
                inputs.append(code.local(self._name_of(array)))
                if self.run.schedule is not None:
                    walk.unchecked.pop(id(array), None)
            elif id(array) in self.run.written:
                raise Impure("it updates an array whose origin cannot be checked")
            elif id(array) in walk.state and id(array) not in walk.compared:
                raise Impure("it writes to an array by way of another, and undoes that")
            else:  # The call made it from values that are all guarded.
                inputs.append(code.constant(duplicate(used.array())))
        for array in walk.unchecked.values():
            name = self._name_of(array)
            code.require_identity(f"type({name})", type(array))
            code.miss_if(f"{name}.shape != {code.constant(array.shape)}")
            code.require_value(f"{name}.dtype", array.dtype)
        return inputs + [code.constant(array) for array in self.run.scalars]

    def _run(self, inputs: list[Source]) -> None:
        schedule, code = self.run.schedule, self.code
        code.lines.append("interrupt = None")
        if schedule is None:
            return
        spares = {"recent": schedule.spares.recent, "older": schedule.spares.older}
        code.namespace.update(spares, run=schedule.executable.run, schedule=schedule)
        # The last gradient may be overwritten if only the Variable that is about to drop it has it.
        owners = {
            id(use.variable.stored_grad): self._name_of(use.variable)
            for use in self.recording.uses.values()
            if use.grad_set and not use.grad_read
        }
        is_exact = schedule.code.family is None
        if not is_exact:  # Its spares may have other shapes.
            code.lines.append(f"[{', '.join(self.outputs.values())}] = schedule.outputs()")
        for index, (key, name) in enumerate(self.outputs.items() if is_exact else ()):
            # The list, the name and the argument of the count make three.
            holders = f"3 + ({owners[key]}.{GRAD} is {name})" if key in owners else "3"
            for depth, spare in enumerate(f"{kept}[{index}]" for kept in spares):
                is_taken = f"{name} is None or {cpython.holders_code(spare)} != {holders}"
                code.lines += [" " * depth + x for x in (f"{name} = {spare}", f"if {is_taken}:")]
            code.lines.append(f"  {name} = schedule.spare({index})")
        code.lines += [
            f"try: run({', '.join([*map(str, inputs), *self.outputs.values()])})",
            "except Rejected: schedule.spares.forget(); return MISS",
        ]
        if type(schedule.executable.run) is BuiltinFunctionType:
            # It is delivered when the step is complete, so the step's effects still apply.
            code.lines.append("except KeyboardInterrupt as error: interrupt = error")

    def _effects(self, stores: list[tuple[Any, str, Any]]) -> None:
        code, uses = self.code, self.recording.uses.values()
        for use in uses:
            if use.node_dropped:
                code.lines.append(f"{self._name_of(use.variable)}.{NODE} = None")
            if use.grad_set:
                name, variable = self._name_of(use.variable), use.variable
                gradient, as_variable = (
                    self.value(variable.stored_grad),
                    self.value(variable.stored_grad_var),
                )
                code.lines.append(f"{name}.{GRAD} = {gradient}; {name}.{GRAD_VAR} = {as_variable}")
        for use in uses:
            before = self.walk.variables[id(use.variable)].get(ARRAY)
            if use.data_set and not _same(before, use.variable.stored_array):
                array = self.value(use.variable.stored_array)
                code.lines.append(f"{self._name_of(use.variable)}.array = {array}")
        for instance, key, value in stores:
            target = f"{self._name_of(instance)}.__dict__[{code.constant(key)}]"
            code.lines.append(f"{target} = {self.value(value)}")
        for values, observer in self.recording.reports:
            code.lines.append(f"report({self.value(values)}, {self.value(observer)})")

    def _segment(self) -> None:
        segment, code = self.segment, self.code
        if segment is None:
            return
        inputs = [self._node(node) for node in segment.inputs]
        for position in segment.tape.read_inputs:
            variable = self.value(segment.inputs[position].get_variable_or_none())
            code.lines.append(f"{inputs[position]}.data = {variable}.{ARRAY}")
        outputs = [self._node(reference()) for reference in segment.outputs]
        saved = [self.value(tracer, is_private=True) for tracer in segment.saved]
        tape, scalars, varying = self._tape(segment)
        groups = ", ".join(
            f"({''.join(f'{x}, ' for x in group)})" for group in (inputs, outputs, saved)
        )
        code.lines.append(f"Segment({tape}, {groups}, {scalars}, {varying})")

    def _tape(self, segment: Segment) -> list[Source]:
        return list(map(self.code.constant, (segment.tape, segment.scalars, segment.varying)))

    def _node(self, node: VariableNode | None) -> str:
        variable = None if node is None else node.get_variable_or_none()
        if variable is None or vars(variable)[NODE] is not node:
            raise Impure("it leaves a node of the tape without its Variable")
        name = self.value(variable)
        return self.code.local(f"{name}.{NODE} or {name}.node").code

    def value(self, value: Any, is_private: bool = False) -> str:
        """Return an expression for something that the call left behind."""
        if is_constant(value):
            self.constants += leaves(value)
            return self._constant(value)
        if id(value) in self.walk.reached:
            return self._name_of(value)
        if id(value) not in self.built:
            self.built[id(value)] = ""
            self.built[id(value)] = self.code.local(self._build(value, is_private)).code
        if not self.built[id(value)]:
            raise Impure("it makes a structure that contains itself")
        return self.built[id(value)]

    def _constant(self, value: Any) -> str:
        """An equal constant may stand for one that the call found, and is then what it leaves."""
        _, source = self.walk.constants.get(id(value), (None, None))
        if source is None or value is None or type(value) is bool:
            return self.code.constant(value).code
        self._fetches.append(f"        found{len(self._fetches)} = {source}")
        return f"found{len(self._fetches) - 1}"

    def _build(self, value: Any, is_private: bool) -> str:
        constant = self.code.constant
        if type(value) is Tracer:
            return self._tracer(value, is_private)
        if is_array(value):
            if is_private and id(value) in self.views:
                return constant(value).code
            if self._viewed_by(value):
                raise Impure("it hands out a view of an array that it did not make")
            if isinstance(value, np.ndarray) and (
                type(value) is not np.ndarray or not is_constant(value.dtype)
            ):
                raise Impure("it hands out a special kind of array")
            if isinstance(value, np.ndarray):
                shares = any(np.may_share_memory(value, x) for x in self.copied)
                if shares or not (is_private or (value.flags.writeable and value.base is None)):
                    raise Impure("it hands out a view of a constant array")
                self.copied += [] if is_private else [value]
            kept = constant(duplicate(value) if is_gpu_array(value) else value.copy("K")).code
            if is_gpu_array(value):
                self.made_on_gpu = True
                return kept if is_private else f"{constant(duplicate)}({kept})"
            return kept if is_private else f"{kept}.copy('K')"
        is_ours = isinstance(value, Variable) and origin_of_class(type(value)) is Origin.FRAMEWORK
        if is_ours and value.made_in == self.recording.serial:
            return self._variable(value)
        if type(value) is dict:
            pairs = [f"{self.value(key)}: {self.value(item)}" for key, item in value.items()]
            return f"{{{', '.join(pairs)}}}"
        if is_rebuildable(value):
            name = self.code.local(f"{constant(type(value).__new__)}({constant(type(value))})").code
            self.code.lines.append(f"{name}.__dict__.update({self.value(vars(value))})")
            return name
        if type(value) is not list and not is_record(value):
            raise Impure(f"it hands out a new {type(value).__name__}")
        items = "".join([f"{self.value(item)}, " for item in value])
        if type(value) in (list, tuple):
            return f"[{items}]" if type(value) is list else f"({items})"
        if getattr(value, "__dict__", None):
            raise Impure("it hands out a named tuple that has attributes")
        return f"tuple.__new__({constant(type(value))}, ({items}))"

    def _tracer(self, tracer: Tracer, is_private: bool) -> str:
        if tracer._base is not None:
            view = self._view(tracer._signature.op, is_gpu_array(tracer))
            return f"{view}({self.value(tracer._base, is_private)})"
        array = self.outputs.get(id(tracer)) or self.value(tracer._real, is_private)
        if is_private or not (
            tracer._acts_as in (int, float) or issubclass(tracer._acts_as, np.generic)
        ):
            return array
        return f"{array}.item()" if tracer._acts_as in (int, float) else f"{array}[()]"

    def _view(self, op: Op, is_on_gpu: bool) -> str:
        return self.code.constant(partial(view_of, op) if is_on_gpu else op.reference).code

    def _variable(self, variable: Variable) -> str:
        lines, name = (
            self.code.lines,
            self.code.local(f"new({self.code.constant(type(variable))})").code,
        )
        self.built[id(variable)] = name
        for key, value in vars(variable).items():
            if key not in (NODE, CALL):
                plain = key in (*fields.RECORDED, NAME, LOSS_SCALE, fields.REQUIRES_GRAD)
                target = f".{key}" if plain else f".__dict__[{self.code.constant(key)}]"
                lines.append(f"{name}{target} = {self.value(value)}")
        creator = variable.creator_node
        if creator is LONE_SPENT:
            lines.append(f"node = {name}.{NODE} = VariableNode({name}, {name}.{NAME})")
            lines.append("node.creator_node = LONE_SPENT; node.rank = 1")
        elif creator is not None and creator is not self.segment:
            raise Impure("it leaves a FunctionNode on the tape")
        else:
            lines.append(f"{name}.{NODE} = None")
        return name
