"""Records a built-in update rule's step without running it, since steps are half of a trace.

A step that meets the same operands at the same place in a trace appends the same entries. They are
remembered, and appended at once from then on, so the trace is the one that running would give.
"""

from __future__ import annotations

import sys
from operator import attrgetter
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from staticgraph.capture.origins import Origin, is_constant, origin_of_class, origin_of_file
from staticgraph.capture.tracing.array_recorder import ArrayRecording
from staticgraph.capture.tracing.trace import Entry
from staticgraph.capture.tracing.tracer import Tracer
from staticgraph.core import fields
from staticgraph.core.scalars import Setting
from staticgraph.core.update_rule import Hyperparameter

MAX_STEPS = 4096


class _Step(NamedTuple):
    """What a step did to the recorder. Operands and settings go by their positions."""

    entries: list[Entry]
    scalars: list[Any]
    sources: list[tuple[int, int]]  # An operand that became an input, and its entry.
    writes: list[tuple[int, int]]  # An operand that was overwritten, and its new value.
    settings: list[tuple[int, Any]]  # A setting that Python looked at, and its value.


class _Definitions:
    """The functions that a class of rules runs. A program may patch any of them."""

    def __init__(self, kind: type, step: Any) -> None:
        module = sys.modules.get(step.__module__) if _is_ours(step) else None
        self._found: list[tuple[Any, Any, Any]] = []
        self.are_ours = module is not None
        for holder in (kind, Hyperparameter, module) if self.are_ours else ():
            members = {name: getattr(holder, name) for name in dir(holder) if name[:2] != "__"}
            code = {name: member for name, member in members.items() if _is_code(member)}
            self.are_ours &= all(map(_is_ours, code.values()))
            get = attrgetter("__name__", *code)
            self._found.append((get, holder, get(holder)))

    def are_current(self) -> bool:
        try:
            return all([get(holder) == found for get, holder, found in self._found])
        except AttributeError:
            return False


def _is_code(member: Any) -> bool:
    return isinstance(member, property) or (callable(member) and not isinstance(member, type))


def _is_ours(member: Any) -> bool:
    function = member.fget if type(member) is property else member
    if type(function) is not FunctionType:
        return type(function).__module__ == "typing"
    return origin_of_file(function.__code__.co_filename) in (Origin.FRAMEWORK, Origin.RUNTIME)


_steps: dict[tuple[Any, ...], _Step] = {}
_definitions: dict[type, _Definitions] = {}


def _unpatched_definitions(rule: Any, run: Any) -> _Definitions | None:
    """Return what a rule's step is made of, unless that may include the user's code."""
    kind = type(rule)
    if origin_of_class(kind) is not Origin.FRAMEWORK or type(rule.hyperparam) is not Hyperparameter:
        return None
    if any(map(callable, vars(rule).values())):
        return None
    definitions = _definitions.get(kind)
    if definitions is None or not definitions.are_ours or not definitions.are_current():
        definitions = _definitions[kind] = _Definitions(kind, getattr(run, "__func__", run))
    return definitions if definitions.are_ours else None


def record_step(
    recorder: Any, pinned: list[Setting], rule: Any, run: Any, data: Any, grad: Any
) -> None:
    """Do what `run(data, grad)`, a rule's step, does. Settings note reads in `pinned`."""
    if (definitions := _unpatched_definitions(rule, run)) is None:
        return run(data, grad)
    recorder.check_error_state()
    (state, count, settings), lifted = fields.state_of(rule), recorder.lifted
    recorder.lift_entries(state, state)
    if recorder.locating:
        # A proof has to see the lines, but only for one of the rules that agree in all they read.
        kind = (
            definitions,
            data.dtype,
            *state,
            *settings,
            *[id(x.value) for x in settings.values()],
        )
        if kind in recorder.watched_rules:
            return recorder.unseen(run, data, grad)
        recorder.watched_rules.add(kind)
    arrays = [data, grad, *state.values()]
    if (
        recorder.plain
        or recorder.on_gpu
        or recorder.initializing
        or not _are_plain(arrays, recorder)
    ):
        return run(data, grad)
    for source in recorder.copies_to_make.keys() & map(id, arrays):
        recorder.make_copies(source)
    numbers = [count.array, *[setting.array for setting in settings.values()]]
    tracers: list[Any] = [*arrays, *[lifted.get(id(array)) for array in numbers]]
    # A number that NumPy has been given has no fixed place in the trace.
    if any([tracer is not None and tracer._shared for tracer in tracers[len(arrays) :]]):
        return run(data, grad)
    places = [-1 if tracer is None else tracer._index for tracer in tracers]
    key = (
        definitions, len(recorder.entries), len(recorder.scalars), *state, *settings, *places,
        *[array is None for array in numbers], *[tracer._type for tracer in arrays],
    )  # fmt: skip
    values = list(settings.values())
    # A proof has to see the rule's lines.
    step = None if recorder.locating else _steps.get(key)
    if step is None or not all([values[i].value is value for i, value in step.settings]):
        return _learn(key, recorder, pinned, run, [*arrays, *numbers], places, values)
    recorder.entries += step.entries
    recorder.scalars += step.scalars
    for position, index in step.sources:
        tracer = tracers[position]
        if tracer is None:
            tracer = tracers[position] = recorder.number(numbers[position - len(arrays)])
        recorder.enter(tracer, index)
    for position, index in step.writes:
        recorder.overwrite(tracers[position], index)
    return None


def _are_plain(arrays: list[Any], recorder: ArrayRecording) -> bool:
    """Tell whether these are different writable host arrays, which nothing else can see."""
    for tracer in arrays:
        if type(tracer) is not Tracer or tracer._recorder is not recorder:
            return False
        if tracer._shared or tracer._base is not None or tracer._acts_as is not np.ndarray:
            return False
        if tracer._real is not None and not tracer._real.flags.writeable:
            return False
    return len(set(map(id, arrays))) == len(arrays)


def _learn(
    key: tuple[Any, ...],
    recorder: ArrayRecording,
    pinned: list[Setting],
    run: Any,
    operands: list[Any],
    places: list[int],
    settings: list[Setting],
) -> None:
    entries, finding = recorder.entries, recorder.finding
    start, scalars, sources, pins = map(len, (entries, recorder.scalars, recorder.sources, pinned))
    recorder.finding = None
    try:
        run(*operands[:2])
    finally:
        is_pure = recorder.finding is None
        recorder.finding = finding or recorder.finding
    if not is_pure:
        return
    tracers = [x if type(x) is Tracer else recorder.lifted.get(id(x)) for x in operands]
    positions = {id(tracer): position for position, tracer in enumerate(tracers)}
    added, inputs, read = entries[start:], recorder.sources[sources:], pinned[pins:]
    if not (
        all(not 0 <= i < start or i in places for entry in added for i in entry[1:])
        and not any(entry[0].is_effect for entry in added)
        and all(id(source.tracer) in positions for source in inputs)
        and all(setting in settings and is_constant(setting.value) for setting in read)
    ):
        return
    entered = [(positions[id(source.tracer)], source.index) for source in inputs]
    before = dict(enumerate(places)) | dict(entered)
    writes = [
        (i, x._index) for i, x in enumerate(tracers) if x is not None and x._index != before[i]
    ]
    seen = [(settings.index(setting), setting.value) for setting in read]
    if len(_steps) >= MAX_STEPS:
        _steps.clear()
    _steps[key] = _Step(added, recorder.scalars[scalars:], entered, writes, seen)
