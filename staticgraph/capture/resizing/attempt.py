"""One attempt at a replay for any sizes: a dry run, held against the real call before it."""

from __future__ import annotations

import functools
import gc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from staticgraph.capture.backward.residuals import bundle
from staticgraph.capture.backward.segment import Segment, Tape
from staticgraph.capture.cache import Found
from staticgraph.capture.guards.builder import Walk
from staticgraph.capture.guards.bytecode import Coverage
from staticgraph.capture.guards.prover import only_watcher, unaliased
from staticgraph.capture.guards.purity import Impure
from staticgraph.capture.guards.replay import Replay, Run
from staticgraph.capture.guards.signals import has_onlookers
from staticgraph.capture.origins import differs
from staticgraph.capture.resizing.binding import Binder, tape_at
from staticgraph.capture.resizing.dry_run import DryRun, DryWatcher, array_in, holders_of_arrays
from staticgraph.capture.resizing.rollback import Rollback, refill_all
from staticgraph.capture.resizing.shadows import shadow_functions
from staticgraph.capture.resizing.writer import ResizingWriter
from staticgraph.capture.tracing import cupy_calls
from staticgraph.core import fields
from staticgraph.core.reporter import silenced
from staticgraph.core.variable import Variable
from staticgraph.ir.op import slot
from staticgraph.ir.traced_sizes import example_of
from staticgraph.support.arrays import Shape

_DIFFERS = "it records another graph on traced sizes"
_OPERATORS = {x for x in dir(int) if x.startswith("__")} - {"__init__", "__new__"}

_SUMS = {id(sum), id(getattr(math, "sumprod", sum))}  # The second came with Python 3.12.


class Proved(NamedTuple):
    """A call that has just been proved pure, on a family's schedule."""

    replay: Replay
    coverage: Coverage
    found: Found
    tape: Tape | None


class Attempt:
    """`end` must follow `run`, and may be repeated if it is itself interrupted."""

    def __init__(self, owner: Any, proved: Proved, shadows_captured: bool) -> None:
        self._owner, self._proved, self._dry = owner, proved, DryRun()
        self._shadows_captured = shadows_captured
        self.has_captured = False  # Whether the call reaches arrays that are not state.
        self._undo = self._dry.undo
        self._undo.append(self._dry.program.forget_results)
        self._undo += [self._dry.forget, functools.partial(refill_all, self._dry.given)]

    def end(self, keep: int = 0) -> None:
        while len(self._undo) > keep:
            self._undo[-1]()
            self._undo.pop()

    def run(self, arguments: dict[str, Any], kwargs: Any, examples: list[list[Shape]]) -> Replay:
        """`examples` are the shapes of the arguments' arrays in recent calls."""
        dry = self._dry
        if has_onlookers() or not only_watcher(self._undo):
            raise Impure("another thread could see traced sizes, or lose what it writes")
        arrays = [*map(array_in, holders_of_arrays((*arguments.values(), *kwargs.values())))]
        ranks = [array.ndim for array in arrays]
        examples = [shapes for shapes in examples if list(map(len, shapes)) == ranks]
        for array, *shapes in zip(arrays, *examples, strict=True):
            dry.resize(array, shapes)
        if not dry.resized:
            raise Impure("its arguments' shapes have too little in common")
        arguments = {name: dry.lift_argument(x, name) for name, x in arguments.items()}
        kwargs = {name: dry.lift_argument(x, name) for name, x in kwargs.items()}
        walk = Walk(self._proved.coverage, dry.resized)
        walk.start(self._owner.function, arguments, kwargs)
        if walk.mentions.tests_identity or walk.mentions.takes_classes:
            raise Impure("it tests identities or types")
        if not _OPERATORS.isdisjoint(walk.mentions.users_attributes):
            raise Impure("it calls an operator's method, which would decline a traced size")
        self._lift_state(walk, len(examples))
        result = self._call(walk, arguments, kwargs)
        if dry.program.may_round_otherwise and _may_sum(walk):
            raise Impure("it may give sizes to a sum, which rounds plain floats in its own way")
        return self._replay(walk, result)

    def _lift_state(self, walk: Walk, examples: int) -> None:
        dry, stored = self._dry, self._proved.replay.stored
        self._undo.append(rollback := Rollback(walk, dry, stored))
        dry.restorable = walk.variables
        dry.trusted, dry.meets_real_arrays = unaliased(walk), walk.meets_real_arrays
        variables = [walk.reached[key] for key in walk.variables]
        for variable, source in variables:
            # What the last call left, such as a classifier's scores, has that call's sizes.
            if not stored.get(source.field, True) and (array := variable.stored_array) is not None:
                dry.resize(array, [tuple([size + 1 for size in array.shape])] * examples)
        for variable, _ in variables:
            if id(variable.stored_array) in dry.resized:
                rollback.variables.add(id(variable))
                _give_traced_sizes(variable, dry)
        for link, name in walk.named_state:
            dry.lift_entries(vars(link), [name])
        dry.enter_arguments()

    def _call(self, walk: Walk, arguments: dict[str, Any], kwargs: dict[str, Any]) -> Any:
        dry, undo, kept = self._dry, self._undo, len(self._undo)
        watcher = DryWatcher(dry, self._proved.coverage)
        cupy_calls.take_tracers(undo)
        shadow_functions(self._proved.coverage, undo)
        dry.sized.shadow_makers(undo)
        self.has_captured = bool(walk.compared)
        if self._shadows_captured:
            dry.sized.shadow_captured(walk, undo)
        if gc.isenabled():  # Finalizers would pass for the call's own code.
            undo.append(gc.enable)
            gc.disable()
        undo += [watcher.stop, lambda: setattr(slot, "recorder", None)]
        with silenced():
            slot.recorder = dry
            watcher.start()
            result = self._owner.function(*arguments.values(), **kwargs)
            dry.sized.require_captured_in_place()
            self.end(kept)
        if watcher.surprised:
            dry.distrust()
        return result

    def _replay(self, walk: Walk, result: Any) -> Replay:
        dry, owner, (real, coverage, found, _) = self._dry, self._owner, self._proved
        dry.end_forgetting(owner.options.keep_graph)
        segment, make_tape = self._segment()
        trace, outputs = dry.finish()
        form, numbers = trace.split()
        given = tuple(map(example_of, numbers)), tuple(map(example_of, dry.scalars))
        if form != found.form or differs(given, (found.numbers, found.scalars)):
            raise Impure(_DIFFERS)
        assert real.schedule is not None
        binder = Binder(numbers, dry.scalars, owner.cache, found.structure, real.schedule)
        written = {id(tracer._real) for tracer in dry.written.values()}
        run = Run(real.schedule, dry.sources, (), written, outputs)
        writer = ResizingWriter(walk, dry, run, segment, binder, make_tape)
        replay = writer.write(coverage, result, owner.options.force_test_define_by_run)
        if differs(replay.constants, real.constants):
            raise Impure("it gives other values on traced sizes")
        binder.sizes = dry.program.function()
        return replay

    def _segment(self) -> tuple[Segment | None, Callable[..., Any] | None]:
        """Return the results' creator, and what makes its tape for other sizes."""
        dry, owner = self._dry, self._owner
        if (parts := bundle(dry, owner.options.keep_graph)) is None:
            if self._proved.tape is not None:
                raise Impure(_DIFFERS)
            return None, None
        make = functools.partial(tape_at, owner.tapes, parts.template, parts.scalars, dry.operands)
        tape, scalars, varying = make(example_of)
        if tape is not self._proved.tape:
            raise Impure(_DIFFERS)
        return Segment(tape, parts.inputs, parts.outputs, parts.saved, scalars, varying), make


def _may_sum(walk: Walk) -> bool:
    names = [use.names[0] for use in walk.mentions.references if use.ran.is_users]
    return "sum" in names or not _SUMS.isdisjoint(walk.reached)


def _give_traced_sizes(variable: Variable, dry: DryRun) -> None:
    """A Variable's shape is read from its array, with no recorder told."""
    state = vars(variable)
    state[fields.ARRAY] = tracer = dry.lift(variable.stored_array)
    if state[fields.NODE] is not None:
        state[fields.NODE].shape = tracer.shape
