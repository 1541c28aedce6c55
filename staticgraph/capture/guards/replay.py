"""Turns a watched call into a function that checks guards, runs it and repeats its effects."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CellType
from typing import Any, NamedTuple

from staticgraph.capture import cpython
from staticgraph.capture.backward.segment import Segment
from staticgraph.capture.backward.tape_template import LONE_SPENT
from staticgraph.capture.guards.builder import Walk
from staticgraph.capture.guards.bytecode import Coverage
from staticgraph.capture.guards.codegen import Source, read_setting
from staticgraph.capture.guards.definitions import ABSENT, Snapshot
from staticgraph.capture.guards.purity import Impure
from staticgraph.capture.guards.rebuilding import Rebuilder
from staticgraph.capture.guards.sharing import SharingGuards, tables_with
from staticgraph.capture.guards.signals import has_onlookers
from staticgraph.capture.origins import differs, is_constant
from staticgraph.capture.runners import Runner
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.capture.tracing.inputs import TraceInput
from staticgraph.capture.tracing.tracer import Tracer, root_of
from staticgraph.compiler import Rejected
from staticgraph.core import fields
from staticgraph.core.fields import ARRAY, GRAD, GRAD_VAR, LOSS_SCALE, NODE
from staticgraph.core.reporter import can_report_later, current_observation, report_later
from staticgraph.core.row_gradients import RowGradient
from staticgraph.core.tape import VariableNode
from staticgraph.core.variable import Variable
from staticgraph.errors import Site
from staticgraph.ir.op import slot
from staticgraph.support.arrays import Array, duplicate, is_gpu_array, loaded_cupy
from staticgraph.support.configuration import LocalConfig, config

FIRST_PATIENCE = 256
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


class Writer(Rebuilder):
    """Writes the replay of a call that has run, while its tracers are still in place."""

    def __init__(
        self, walk: Walk, recording: CallRecording, run: Run, segment: Segment | None
    ) -> None:
        super().__init__(walk, recording, run.outputs, segment)
        self.run = run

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
        self._guard_layouts()
        sharing = SharingGuards(self.walk, self.recording, self.run.written)
        sharing.guard_memory()
        self._guard_saved_views()
        sharing.guard_distinctness({type(x) for x, _, _ in stores}, self.segment is not None)
        sharing.guard_tables({key for _, key, _ in stores} | self.walk.mentions.assigned)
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

    def _guard_uses(self) -> None:
        """Guard what the framework read on the call's behalf."""
        walk, code, recording = self.walk, self.code, self.recording
        for use in recording.uses.values():
            name, before = self.walk.name_of(use.variable), walk.variables[id(use.variable)]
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
            code.require_value(f"{self.walk.name_of(setting)}.value", setting.value)
            walk.facts[f"the hyperparameter at {self.walk.name_of(setting)}"] = repr(setting.value)
        if recording.reports:
            code.require_value("config.keep_graph_on_report", config.keep_graph_on_report)
            observers = {id(x): self.walk.name_of(x) for _, x in recording.reports if x is not None}
            code.miss_if(f"not {code.constant(can_report_later)}({', '.join(observers.values())})")
            if any(type(key) is not str for values, _ in recording.reports for key in values):
                raise Impure("it reports under a key that is not a string")
            if any(vars(x) is current_observation() for x, _ in walk.tables):
                raise Impure("it reports into an object's attributes")
            keys = {key for values, x in recording.reports if x is None for key in values}
            tables = [*map(str, walk.users_dicts), *[name for _, name in tables_with(walk, keys)]]
            if tables:  # The call may read a report back.
                observation = code.local(f"{code.constant(current_observation)}()")
                code.miss_if(" or ".join([f"{x} is {observation}" for x in tables]))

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
                    f"{self.code.constant(key)} not in {self.walk.name_of(holder)}.__dict__"
                )
            if _same(before, vars(holder).get(key)) and id(before) in self.walk.reached:
                self.code.miss_if(f"{expression} is not {self.walk.name_of(before)}")

    def _guard_layouts(self) -> None:
        for key in filter(self.walk.reached.__contains__, self.walk.state):
            array, name = self.walk.reached[key]
            if key in self.recording.reshaped:
                self._guard_layout(array, name)
            if key in self.recording.partly_used:  # The schedule would first copy all of it.
                self.code.miss_if(f"not {name}.flags.c_contiguous")

    def _guard_layout(self, array: Array, name: Source) -> None:
        self.code.miss_if(f"{name}.strides != {self.code.constant(array.strides)}")

    def _guard_saved_views(self) -> None:
        """A backward pass sees what has been written to a captured array since the call."""
        for tracer in self.segment.saved if self.segment else ():
            array = root_of(tracer)._real
            for viewed in () if id(array) in self.walk.reached else self._viewed_by(array):
                self.code.require_identity(self.walk.name_of(viewed), viewed)
                self.views.add(id(array))

    def _inputs(self) -> list[Source]:
        walk, code, inputs = self.walk, self.code, []
        for used in self.run.sources:
            array = used.tracer._real
            if id(array) in walk.reached and not used.changed:
                inputs.append(code.local(self.walk.name_of(array)))
                if self.run.schedule is not None:
                    walk.unchecked.pop(id(array), None)
            elif id(array) in self.run.written:
                raise Impure("it updates an array whose origin cannot be checked")
            elif id(array) in walk.state and id(array) not in walk.compared:
                raise Impure("it writes to an array by way of another, and undoes that")
            else:
                inputs.append(self._made_input(used))
        for array in walk.unchecked.values():
            name = self.walk.name_of(array)
            code.require_identity(f"type({name})", type(array))
            code.miss_if(f"{name}.shape != {code.constant(array.shape)}")
            code.require_value(f"{name}.dtype", array.dtype)
        return inputs + [code.constant(array) for array in self.run.scalars]

    def _made_input(self, used: TraceInput) -> Source:
        """The call made it from values that are all guarded."""
        return self.code.constant(duplicate(used.array()))

    def _run(self, inputs: list[Source]) -> None:
        schedule, code = self.run.schedule, self.code
        code.lines.append("interrupt = None")
        if schedule is None:
            return
        spares = {"recent": schedule.spares.recent, "older": schedule.spares.older}
        code.namespace.update(spares, run=schedule.executable.run, schedule=schedule)
        # The last gradient may be overwritten if only the Variable that is about to drop it has it.
        owners = {
            id(use.variable.stored_grad): self.walk.name_of(use.variable)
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
                code.lines.append(f"{self.walk.name_of(use.variable)}.{NODE} = None")
            if use.grad_set:
                name, variable = self.walk.name_of(use.variable), use.variable
                gradient, as_variable = (
                    self.value(variable.stored_grad),
                    self.value(variable.stored_grad_var),
                )
                code.lines.append(f"{name}.{GRAD} = {gradient}; {name}.{GRAD_VAR} = {as_variable}")
        for use in uses:
            before = self.walk.variables[id(use.variable)].get(ARRAY)
            if use.data_set and not _same(before, use.variable.stored_array):
                array = self.value(use.variable.stored_array)
                code.lines.append(f"{self.walk.name_of(use.variable)}.array = {array}")
        for instance, key, value in stores:
            target = f"{self.walk.name_of(instance)}.__dict__[{code.constant(key)}]"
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
