"""Captures what a callable computes as a pure graph, for exporters and saved models."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from staticgraph.capture.loops import rolling
from staticgraph.capture.tracing import cupy_calls
from staticgraph.capture.tracing.call_recorder import CallRecording, is_shared
from staticgraph.capture.tracing.trace import Signature
from staticgraph.capture.tracing.tracer import Tracer, final_value, real_of, root_of
from staticgraph.capture.tracing.untrace import Sweep
from staticgraph.core import fields, reporter
from staticgraph.core.link import Link
from staticgraph.core.stepping import Stepper
from staticgraph.core.variable import Variable, apply, as_array, wrap
from staticgraph.errors import explained
from staticgraph.ir.graph import Graph, Node, ancestry
from staticgraph.ir.movement import Slice
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import Kind, Op, operation, recording_with
from staticgraph.ir.scan_gradient import untied
from staticgraph.ir.spec import Spec
from staticgraph.support.arrays import Array, Shape, array_module, duplicate, is_array, working_on
from staticgraph.support.tree import map_leaves


class CaptureError(ValueError):
    """What a callable computes cannot be written as one graph."""


@dataclass(frozen=True)
class Captured:
    """A graph whose inputs are the arguments' arrays, in order, and then `arrays`."""

    graph: Graph
    arrays: list[Array]
    """Parameters, persistent values and constants. They are the model's own, not copies."""
    labels: list[str]
    """For each of `arrays`, its path in the model, such as `l1/W`, or "" if it has none."""
    structure: Any
    """The result, with each array or Variable replaced by its index among the outputs."""


@dataclass(eq=False)
class Call:
    """One call of a function that computes with real arrays, and what it gave for the example."""

    name: str
    function: Any
    operands: int
    results: list[Array]


@operation
class Foreign(Op):
    """One result of a `Call`. Only a translation that the user supplies can export it."""

    call: Call
    index: int
    shape: Shape
    sized = ("shape",)
    kind = Kind.OPAQUE
    may_fail = False

    def infer(self, *operands: Any) -> Spec:
        return Spec(self.shape, self.reference().dtype)

    def reference(self, *arrays: Any) -> Array:
        return self.call.results[self.index]


class ExportRun(CallRecording):
    """Runs nothing, and can undo what the call did to links and Variables."""

    is_export = True

    def __init__(self) -> None:
        super().__init__()
        self.locating = self.is_proving = True  # Either way, all of it has to be in the graph.
        self.keeps_layouts = True
        self.in_foreign_call = False
        self.earlier: list[tuple[Any, dict[str, Any]]] = []
        self._kept: Counter[int] = Counter()  # How often each value is in `earlier`, by its id.
        self._private: set[int] = set()  # The ids of the tracers that are shared only with that.

    def record(self, op: Op, arrays: Sequence[Array]) -> Array:
        result = super().record(op, arrays)
        if isinstance(
            op, Slice
        ):  # Empty ranges are all equal, so a shared one may start elsewhere.
            result._signature = Signature(op, arrays)
        if op.kind is Kind.VIEW:  # It would otherwise take the line of its first use.
            self.index_of(result)
        return result

    def settle(self, tracer: Tracer, obstacle: Obstacle, keeps: bool) -> None:
        if not self.closed and not (self.in_foreign_call and root_of(tracer)._real is not None):
            self._refuse(obstacle)

    def foreign(
        self, name: str, function: Any, operands: Sequence[Any], run: Callable[[list[Any]], Any]
    ) -> Any:
        """Record `run(operands)` as one step. It runs on the example, to give the result types."""
        arrays = [self._contents(as_array(x)) for x in operands]
        pairs = zip(operands, arrays, strict=True)
        with self.unwatched():
            self.in_foreign_call = True
            try:
                result = run([wrap(a, False) if isinstance(x, Variable) else a for x, a in pairs])
            finally:
                self.in_foreign_call = False
            call = Call(name, function, len(operands), [])
            _mapped(result, lambda y: call.results.append(as_array(y)))
        steps = (Foreign(call, index, y.shape) for index, y in enumerate(call.results))

        def recorded(y: Any) -> Any:
            if isinstance(y, Variable):
                return apply(next(steps), operands)
            return self.record(next(steps), list(map(as_array, operands)))

        return _mapped(result, recorded)

    def roll(self, stepper: Stepper, is_lean: bool) -> list[Variable] | None:
        return rolling.roll(self, stepper, is_lean, {})

    def _contents(self, array: Array) -> Array:
        return duplicate(self.peek(self.index_of(array)))

    def argument(self, array: Array) -> Array:
        """Return a copy, so that an array which is given twice still makes two inputs."""
        return duplicate(array)

    def flush(self, graph_break: Obstacle | None) -> list[Tracer]:
        # Only a write to a shared array gets here, and no write is carried out.
        is_private = self._private.issuperset([k for k, x in self.written.items() if x._shared])
        if graph_break is not None and (self.keeps_state or not is_private):
            self._refuse(graph_break)  # NumPy could go on to read the old contents unseen.
        return []

    def stop_tracing(self, obstacle: Obstacle, detail: str = "") -> None:
        if obstacle is not Obstacle.ERROR_STATE:  # An export computes nothing.
            self._refuse(obstacle, detail)

    def _write_through(self, tracer: Tracer, value: Array) -> None:
        if not self._initializes(tracer, value):
            self._refuse(Obstacle.PARTIAL_WRITE)
        tracer._real[...] = real_of(value)

    def _refuse(self, obstacle: Obstacle, detail: str = "") -> None:
        cause = obstacle.value.format(detail)
        if obstacle in (Obstacle.READ, Obstacle.READS_COUNT, Obstacle.PARTIAL_WRITE):
            cause += ", so other inputs could take it another way"
        raise CaptureError(
            explained(
                "this cannot be captured as one graph.",
                cause=f"{cause}.",
                fix="compute with staticgraph's functions, choosing with F.where if need be.",
            )
        )

    def _keep(self, holder: Any) -> None:
        self.earlier.append((holder, vars(holder).copy()))
        self._kept.update(map(id, vars(holder).values()))

    def enter_link(self, link: Link) -> None:
        if id(link) not in self.links:
            self._keep(link)
        super().enter_link(link)

    def _lift_item(self, holder: dict[str, Any], key: str, benign: int = 1) -> Tracer:
        """What is kept for `restore` is one more holder of a link's state, and no reader."""
        is_kept = self.keeps_state and bool(self.earlier) and vars(self.earlier[-1][0]) is holder
        is_new = type(holder[key]) is not Tracer and id(holder[key]) not in self.lifted
        is_private = is_new and not is_shared(holder, key, benign + self._kept[id(holder[key])])
        tracer = super()._lift_item(holder, key, benign + is_kept)
        self._private.update([id(tracer)] * is_private)
        return tracer

    def note_use(self, variable: Variable) -> None:
        if variable.made_in != self.serial and id(variable) not in self.uses:
            self._keep(variable)
        super().note_use(variable)

    def restore(self) -> None:
        """Restore attributes, except that what was uninitialized stays initialized."""
        for holder, before in reversed(self.earlier):
            state = vars(holder)
            lazy = (fields.ARRAY,) if isinstance(holder, Variable) else state[fields.PERSISTENT]
            made = {key: state.get(key) for key in lazy if before.get(key, 0) is None}
            state.clear()
            state.update(before)
            state.update({key: x._real if type(x) is Tracer else x for key, x in made.items()})
            if (node := state.get(fields.NODE)) is not None and node.data is not None:
                node.data = holder.stored_array
        sweep = Sweep(final_value, {})
        sweep.add(*self.containers.values(), *self.states.values())
        self.forget()
        sweep.through_containers()


class HollowRun(ExportRun):
    """Gives the arguments other shapes and no contents, so that its cost is the same for any."""

    is_hollow = True

    def __init__(self, shapes: Sequence[Shape]) -> None:
        super().__init__()
        self.checks_now = False
        self._shapes = iter(shapes)

    def argument(self, array: Array) -> Array:
        xp, shape = array_module(array), next(self._shapes)
        with working_on(array):
            return xp.lib.stride_tricks.as_strided(
                xp.zeros(1, array.dtype), shape, [0] * len(shape)
            )

    def _contents(self, array: Array) -> Array:
        return array_module(array).zeros(array.shape, array.dtype)

    def _lift_item(self, holder: dict[str, Any], key: str, benign: int = 1) -> Tracer:
        # The run on the example watches the weights for writes, which takes a copy of each.
        return super()._lift_item(holder, key, sys.maxsize)


def capture_graph(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Captured:
    """Record `function(*args, **kwargs)` under the current configuration, changing nothing.

    Each array or Variable in the arguments, through lists, tuples and dictionaries, becomes an
    input. Updates of state are left out unless the results depend on that state, and composites
    stay whole.
    """
    return _capture(ExportRun(), function, args, kwargs)


def capture_call(
    function: Callable[..., Any], args: Any, shapes: Sequence[Shape] | None, keeps_state: bool
) -> Captured:
    """Do as `capture_graph` does, as if the arguments' arrays had `shapes`, if there are any."""
    recording = ExportRun() if shapes is None else HollowRun(shapes)
    recording.keeps_state = keeps_state
    with np.errstate(all=None if shapes is None else "ignore"):
        return _capture(recording, function, args, {})


def _capture(
    recording: ExportRun, function: Callable[..., Any], args: Any, kwargs: Any
) -> Captured:
    owner = getattr(function, "__self__", function)
    given: list[Tracer] = []

    def as_input(value: Any) -> Any:
        array = value.stored_array if isinstance(value, Variable) else value
        given.append(recording.lift(recording.argument(array), shared=False))
        recording.index_of(given[-1])
        if not isinstance(value, Variable):
            return given[-1]
        return Variable(given[-1], name=value.name, requires_grad=value.requires_grad)

    def as_output(value: Any) -> int:
        outputs.append(recording.index_of(value.array if isinstance(value, Variable) else value))
        return len(outputs) - 1

    outputs: list[int] = []
    (undo := recording.undo).append(recording.restore)
    try:
        with recording_with(recording), reporter.silenced():
            cupy_calls.take_tracers(undo)
            if isinstance(owner, Link):
                for link in owner.links():
                    recording.enter_link(link)
            args, kwargs = _mapped((args, kwargs), as_input)
            structure = _mapped(function(*args, **kwargs), as_output)
        return _captured(recording, len(given), outputs, structure)
    finally:
        for each in reversed(undo):
            each()


def _captured(recording: ExportRun, count: int, outputs: list[int], structure: Any) -> Captured:
    labels = recording.labels()
    trace = recording.trace(())._replace(outputs=tuple(outputs))
    whole = untied(trace.graph(recording.scalars, (), labels, recording.sites))
    if recording.keeps_state and any([old in whole.inputs[:count] for old, _ in whole.writes]):
        raise CaptureError(
            explained(
                "a frozen model cannot write to its arguments.",
                cause="the model changes one in place, and its caller would not see that.",
                fix="compute a new array, as in `x = x / 255`, and keep state in a persistent.",
            )
        )
    used, state = set(ancestry(whole.outputs)), set(whole.inputs[count:])
    writes: dict[Node, Node] = {}
    while more := {old: new for old, new in whole.writes if old in state and old in used}:
        writes |= more
        state -= more.keys()
        used.update(ancestry(more.values()))
    # A check stays if its result is used, or if what it checks is.
    effects = tuple(
        [node for node in whole.effects if node in used or used.issuperset(node.inputs)]
    )
    kept = [index for index, node in enumerate(whole.inputs) if index >= count and node in used]
    inputs = (*whole.inputs[:count], *[whole.inputs[index] for index in kept])
    return Captured(
        Graph(inputs, whole.outputs, tuple(writes.items()), effects),
        [recording.sources[index].array() for index in kept],
        [labels[index] for index in kept],
        structure,
    )


def is_tensor(value: Any) -> bool:
    return type(value) is Tracer or isinstance(value, Variable) or is_array(value)


def _mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    return map_leaves(lambda leaf: function(leaf) if is_tensor(leaf) else leaf, tree)
