"""Records a built-in update rule's step without running it, since steps are half of a trace.

A step that meets the same operands at the same place in a trace appends the same entries. They are
remembered, and appended at once from then on, so the trace is the one that running would give.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from staticgraph.capture.guards.purity import Origin, is_constant, origin_of_class
from staticgraph.capture.tracing.array_recorder import Recorder, Source
from staticgraph.capture.tracing.trace import Entry
from staticgraph.capture.tracing.tracer import Duck
from staticgraph.core.scalars import Cell
from staticgraph.core.update_rule import Hyperparameter

MAX_STEPS = 4096


class _Step(NamedTuple):
    """What a step did to the recorder. Operands and cells go by their positions."""

    entries: list[Entry]
    scalars: list[Any]
    sources: list[tuple[int, int]]  # An operand that became an input, and its entry.
    writes: list[tuple[int, int]]  # An operand that was overwritten, and its new value.
    settings: list[tuple[int, Any]]  # A cell that Python looked at, and its value.


_steps: dict[tuple[Any, ...], _Step] = {}


def record_step(recorder: Recorder, pinned: list[Cell], rule: Any, data: Any, grad: Any) -> None:
    """Do what `rule._step(data, grad)` does. `pinned` is where cells note that they are read."""
    if (
        origin_of_class(type(rule)) is not Origin.FRAMEWORK
        or type(rule.hyperparam) is not Hyperparameter
    ):
        return rule._step(data, grad)
    state, cells, lifted = rule.state or {}, _cells_of(rule), recorder.lifted
    arrays = [data, grad, *state.values()]
    if recorder.on_gpu or recorder.initializing or not _are_plain(arrays, recorder):
        return rule._step(data, grad)
    for source in recorder.copies_to_make.keys() & map(id, arrays):
        recorder.make_copies(source)
    numbers = [rule._steps.array, *[cell.array for cell in cells.values()]]
    ducks: list[Any] = [*arrays, *[lifted.get(id(array)) for array in numbers]]
    places = [-1 if duck is None else duck._index for duck in ducks]
    key = (
        type(rule), len(recorder.entries), len(recorder.scalars), *state, *cells, *places,
        *[array is None for array in numbers], *[duck._type for duck in arrays],
    )  # fmt: skip
    values = list(cells.values())
    # A watcher has to see the rule's lines.
    step = None if recorder.watched else _steps.get(key)
    if step is None or not all([values[i].value is value for i, value in step.settings]):
        return _learn(key, recorder, pinned, rule, [*arrays, *numbers], places, values)
    recorder.entries += step.entries
    recorder.scalars += step.scalars
    for position, index in step.sources:
        duck = ducks[position]
        if duck is None:
            duck = ducks[position] = recorder.number(numbers[position - len(arrays)])
        duck._slot = duck._index = index
        duck._entry = Source(duck, index)
        recorder.sources.append(duck._entry)
    for position, index in step.writes:
        duck = ducks[position]
        duck._slot = duck._index = index
        if duck._real is not None:
            recorder.written[id(duck)] = duck
    return None


def _cells_of(rule: Any) -> dict[str, Cell]:
    """Return the rule's hyperparameters, and the cells that it holds itself."""
    cells = {f".{name}": value for name, value in vars(rule).items() if type(value) is Cell}
    owner = rule.hyperparam
    while owner is not None:
        cells, owner = owner._cells | cells, owner._parent
    return cells


def _are_plain(arrays: list[Any], recorder: Recorder) -> bool:
    """Tell whether these are different writable host arrays, which nothing else can see."""
    for duck in arrays:
        if type(duck) is not Duck or duck._recorder is not recorder:
            return False
        if duck._shared or duck._base is not None or duck._acts_as is not np.ndarray:
            return False
        if duck._real is not None and not duck._real.flags.writeable:
            return False
    return len(set(map(id, arrays))) == len(arrays)


def _learn(
    key: tuple[Any, ...],
    recorder: Recorder,
    pinned: list[Cell],
    rule: Any,
    operands: list[Any],
    places: list[int],
    cells: list[Cell],
) -> None:
    entries, obstacle = recorder.entries, recorder.obstacle
    start, scalars, sources, pins = map(len, (entries, recorder.scalars, recorder.sources, pinned))
    recorder.obstacle = None
    try:
        rule._step(*operands[:2])
    finally:
        is_pure = recorder.obstacle is None
        recorder.obstacle = obstacle or recorder.obstacle
    if not is_pure:
        return
    ducks = [x if type(x) is Duck else recorder.lifted.get(id(x)) for x in operands]
    positions = {id(duck): position for position, duck in enumerate(ducks)}
    added, inputs, read = entries[start:], recorder.sources[sources:], pinned[pins:]
    if not (
        all(not 0 <= i < start or i in places for entry in added for i in entry[1:])
        and not any(entry[0].is_effect for entry in added)
        and all(id(source.duck) in positions for source in inputs)
        and all(cell in cells and is_constant(cell.value) for cell in read)
    ):
        return
    entered = [(positions[id(source.duck)], source.index) for source in inputs]
    before = dict(enumerate(places)) | dict(entered)
    writes = [(i, x._index) for i, x in enumerate(ducks) if x is not None and x._index != before[i]]
    settings = [(cells.index(cell), cell.value) for cell in read]
    if len(_steps) >= MAX_STEPS:
        _steps.clear()
    _steps[key] = _Step(added, recorder.scalars[scalars:], entered, writes, settings)
