"""Records a built-in update rule's step without running it, since steps are half of a trace.

A step that meets the same operands at the same place in a trace appends the same entries. They are
remembered, and appended at once from then on, so the trace is the one that running would give.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from staticgraph.capture.origins import Origin, is_constant, origin_of_class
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


_steps: dict[tuple[Any, ...], _Step] = {}


def record_step(
    recorder: Any, pinned: list[Setting], rule: Any, run: Any, data: Any, grad: Any
) -> None:
    """Do what `run(data, grad)`, a rule's step, does. Settings note reads in `pinned`."""
    is_built_in = origin_of_class(type(rule)) is Origin.FRAMEWORK
    if not is_built_in or type(rule.hyperparam) is not Hyperparameter:
        return run(data, grad)
    (state, count, settings), lifted = fields.state_of(rule), recorder.lifted
    recorder.lift_entries(state, state)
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
    places = [-1 if tracer is None else tracer._index for tracer in tracers]
    key = (
        type(rule), len(recorder.entries), len(recorder.scalars), *state, *settings, *places,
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
