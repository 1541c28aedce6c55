"""Records a segment's backward pass, so that it can be compiled.

For double backprop the pass is a segment of its own. Its template is the piece of tape that eager
mode would have: the parent's steps, and then those that its gradients add. Places, inputs, values
and scalars all extend the parent's.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from staticgraph.capture.backward.tape_template import Place, Store, Stored, TapeTemplate
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.capture.tracing.trace import Trace
from staticgraph.capture.tracing.tracer import Tracer
from staticgraph.core.row_gradients import Lookups
from staticgraph.core.tape import VariableNode, backpropagate, nodes_between
from staticgraph.core.variable import wrap
from staticgraph.ir.op import Op, recording_with
from staticgraph.ir.spec import Spec
from staticgraph.support.arrays import Array


class Made(NamedTuple):
    """A gradient that a pass makes. It may be a view, as in eager mode."""

    base: int  # Among the given gradients, and then the pass's outputs.
    views: list[Op]
    requires_grad: bool


class Derivative(NamedTuple):
    """A backward pass as a segment. An array is given by its position among the pass's outputs."""

    template: TapeTemplate
    scalars: list[Any]
    inherited: int  # How many of the steps are the parent's.
    joined: list[int]  # The parent's outputs that are inputs, after its own and the gradients.
    results: list[Made]
    outputs: list[int]  # The results that have a creator.
    saved: list[int]  # The arrays to save, after the parent's.
    gradients: list[int | None]  # For each wanted input: among the given ones and then the results.


class Pass:
    """A backward pass from the `given` outputs to the `wanted` inputs.

    `given` has each output gradient's `requires_grad`, or None. `arrays` are the saved ones, the
    inputs that are read, the given gradients, and the scalars at the positions in `varying`.
    An input among `tables` gets a `RowGradient` if it is only looked up.
    """

    def __init__(
        self,
        template: TapeTemplate,
        scalars: Sequence[Any],
        varying: Sequence[int],
        arrays: Sequence[Array],
        given: Sequence[bool | None],
        wanted: Sequence[int],
        taped: bool,
        tables: Sequence[int] = (),
    ) -> None:
        self.recording = recording = CallRecording()
        self.template, self.count = template, len(arrays)
        recording.max_nodes = math.inf  # It is no more than a few times the parent.
        recording.checks_now = False  # The forward pass has checked the same indices.
        # New views, since later calls need not pass one array twice where this one does.
        tracers = [recording.lift(array[...], shared=False) for array in arrays]
        for tracer in tracers:
            recording.index_of(tracer)
        saved = len(template.stored(Store.SAVED))
        streams = {Store.SAVED: iter(tracers), Store.INPUT: iter(tracers[saved:])}
        numbers = dict(zip(varying, tracers[len(tracers) - len(varying) :], strict=True))
        self.scalars = [numbers.get(position, x) for position, x in enumerate(scalars)]
        found: dict[VariableNode, Any] = {}
        with recording_with(recording):
            self.values = template.evaluate(lambda x: next(streams[x.store]), self.scalars)
            self.nodes = nodes = template.rebuild({}, self.values, self.scalars, 0)
            seeds = {}
            for place, requires_grad in zip(template.outputs, given, strict=True):
                if requires_grad is not None:
                    seed = next(streams[Store.INPUT])
                    seeds[nodes[place]] = wrap(seed, requires_grad) if taped else seed
            self.seeds = list(seeds.values())
            targets = [nodes[template.inputs[position]] for position in wanted]
            relevant = nodes_between(list(seeds), targets, stepwise=False, taped=taped)
            lookups = Lookups({nodes[template.inputs[i]] for i in tables}.__contains__)
            backpropagate(seeds, taped, found.__setitem__, relevant, lookups=lookups)
            for node, rows in lookups.gradients():
                found[node] = found[node] + rows.dense() if node in found else rows
        self.gradients = [found.get(node) for node in targets]

    def finish(self, outputs: Iterable[Array]) -> tuple[Trace, list[Any], list[Array]]:
        """Return the trace, its scalars, and the tables that it takes after the arrays."""
        recording = self.recording
        trace = recording.trace([recording.copy(array) for array in outputs])
        tables = [source.array().copy() for source in recording.sources[self.count :]]
        scalars = recording.scalars
        recording.forget()
        return trace, scalars, tables


class Extension:
    """Adds the steps of a taped pass to its template."""

    def __init__(self, recorded: Pass) -> None:
        parent, seeds, values, nodes = (
            recorded.template,
            recorded.seeds,
            recorded.values,
            recorded.nodes,
        )
        self.recorded, self.recording, self.parent, self.seeds = (
            recorded,
            recorded.recording,
            parent,
            seeds,
        )
        self.places, self.values = list(parent.places), list(parent.values)
        self.scalars = list(recorded.scalars)
        self.place_of = {node: place for place, node in nodes.items()}
        self.value_of = {id(tracer): index for index, tracer in enumerate(values)}
        self.inputs = [*parent.inputs, *[self._place(seed.node) for seed in seeds]]
        self.positions = {id(x.stored_array): len(parent.inputs) + i for i, x in enumerate(seeds)}
        self.first_saved = len(parent.stored(Store.SAVED))
        self.saved: list[Tracer] = []
        for source in list(self.recording.copies_to_make):  # These follow no later write.
            self.recording.make_copies(source)

    def _place(self, node: VariableNode) -> int:
        if node not in self.place_of:
            self.place_of[node] = len(self.places)
            self.places.append(Place(Spec(node.shape, node.dtype), node.requires_grad, None))
        return self.place_of[node]

    def _value(self, array: Array) -> int:
        tracer = self.recording.lift(array)
        if id(tracer) not in self.value_of:
            if id(tracer) in self.positions:
                self.values.append(Stored(Store.INPUT, self.positions[id(tracer)]))
            elif tracer._base is not None:  # A view of a parameter has to follow its updates.
                self.values.append((tracer._signature, self._value(tracer._base)))
            else:
                self.values.append(Stored(Store.SAVED, self.first_saved + len(self.saved)))
                self.saved.append(tracer)
            self.value_of[id(tracer)] = len(self.values) - 1
        return self.value_of[id(tracer)]

    def _retain(self, node: VariableNode, array: Array) -> None:
        place = self._place(node)
        if self.places[place].value is None:
            self.places[place] = self.places[place]._replace(value=self._value(array))

    def _new_steps(self) -> list[Any]:
        steps = []
        for reference, signature in self.recording.steps:
            step = reference()
            if step is None or (output := step.outputs[0]()) is None:
                continue
            operands = []
            for operand in step.operands:
                if type(operand) is VariableNode:
                    operands.append(self._place(operand))
                else:
                    operands.append(~len(self.scalars))
                    self.scalars.append(operand)
            for node in step.inputs if signature.op.saves.inputs and output.requires_grad else ():
                self._retain(node, node.data)
            if step.result is not None:
                self._retain(output, step.result)
            steps.append((signature, self._place(output), tuple(operands)))
        return steps

    def finish(self, live: Sequence[bool]) -> tuple[Derivative, list[Tracer]]:
        found = self.recorded.gradients
        recording, parent, added = self.recording, self.parent, self._new_steps()
        variables = {id(x): x for x in [*self.seeds, *found] if x is not None}
        numbers = {key: number for number, key in enumerate(variables)}
        made = list(variables.values())[len(self.seeds) :]
        outputs = [number for number, x in enumerate(made) if x.creator_node is not None]
        ends = [self._place(made[number].node) for number in outputs]
        # An output that somebody holds has a node of its own, and gradients have to pass it.
        held = {place for place, is_live in zip(parent.outputs, live, strict=True) if is_live}
        reached = {*ends, *[place for _, _, operands in added for place in operands]}
        inherited = []
        for step in reversed(parent.steps):
            if step[1] in reached and step[1] not in held:
                inherited.append(step)
                reached.update(step[2])
        joined = [i for i, place in enumerate(parent.outputs) if place in held & reached]
        inputs = (*self.inputs, *[parent.outputs[position] for position in joined])
        steps = (*inherited[::-1], *added)
        viewed = [_base_and_views(recording.lift(x.stored_array)) for x in made]
        bases = [base for base, _ in viewed if id(base) not in self.positions]
        tracers = {id(x): x for x in [*bases, *self.saved]}
        slots = {key: index for index, key in enumerate(tracers)}
        arrays = {key: index for index, key in enumerate([*self.positions, *tracers])}
        results = [
            Made(arrays[id(base)], views, x.requires_grad)
            for x, (base, views) in zip(made, viewed, strict=True)
        ]
        derivative = Derivative(
            TapeTemplate(tuple(self.places), inputs, tuple(ends), steps, tuple(self.values)),
            self.scalars,
            len(inherited),
            joined,
            results,
            outputs,
            [slots[id(tracer)] for tracer in self.saved],
            [None if x is None else numbers[id(x)] for x in found],
        )
        return derivative, list(tracers.values())


def _base_and_views(tracer: Tracer) -> tuple[Tracer, list[Op]]:
    views = []
    while tracer._base is not None:
        views.append(tracer._signature.op)
        tracer = tracer._base
    return tracer, views[::-1]
