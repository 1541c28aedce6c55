"""A segment's backward pass as a segment of its own, so that double backprop is compiled too.

The derived layout is the piece of tape that eager mode would have: the parent's steps, and then
those that its gradients add. Places, inputs, values and scalars all extend the parent's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from staticgraph.capture.backward.tape_template import Layout, Place
from staticgraph.capture.tracing.call_recorder import Recording
from staticgraph.capture.tracing.tracer import Duck
from staticgraph.core.tape import VariableNode, backpropagate, nodes_between
from staticgraph.core.variable import Variable, wrap
from staticgraph.ir.graph import Graph
from staticgraph.ir.op import slot
from staticgraph.ir.spec import Spec
from staticgraph.support.arrays import Array


class Derivative(NamedTuple):
    """The graph takes the parent's arrays, the given gradients and `tables`."""

    graph: Graph
    tables: list[Array]
    layout: Layout
    scalars: list[Any]
    inherited: int  # How many of the steps are the parent's.
    joined: list[int]  # The parent's outputs that are inputs, after its own and the gradients.
    results: list[tuple[int, bool]]  # For each gradient that is made: its array, `requires_grad`.
    outputs: list[int]  # The results that have a creator.
    saved: list[int]  # The arrays to save, after the parent's.
    gradients: list[int | None]  # For each wanted input: among the given ones and then the results.


def derive(
    layout: Layout,
    scalars: Sequence[Any],
    arrays: Sequence[Array],
    given: Sequence[bool | None],
    live: Sequence[bool],
    wanted: Sequence[int],
) -> Derivative:
    """Record a taped backward pass. `given` has each output gradient's `requires_grad`, or None."""
    recording = slot.recorder = Recording()
    recording.max_nodes = math.inf  # It is no more than a few times the parent.
    try:
        # New views, since later calls need not pass one array twice where this one does.
        ducks = [recording.private(array[...]) for array in arrays]
        for duck in ducks:
            recording.index_of(duck)
        saved = sum(value[0] == "saved" for value in layout.values)
        streams = {"saved": iter(ducks), "input": iter(ducks[saved:])}
        values = layout.evaluate(lambda kind, *_: next(streams[kind]), lambda i, _: scalars[i])
        nodes = layout.rebuild({}, values, lambda i, _: scalars[i], 0)
        pairs = zip(layout.outputs, given, strict=True)
        seeds = {nodes[p]: wrap(next(streams["input"]), r) for p, r in pairs if r is not None}
        targets = [nodes[layout.inputs[position]] for position in wanted]
        found: dict[VariableNode, Variable] = {}
        relevant = nodes_between(list(seeds), targets, stepwise=False, taped=True)
        backpropagate(dict(seeds), True, found.__setitem__, relevant)
        extension = _Extension(recording, layout, scalars, values, nodes, list(seeds.values()))
        return extension.finish([found.get(node) for node in targets], live, len(ducks))
    finally:
        slot.recorder = None


class _Extension:
    """Adds what was recorded to a layout."""

    def __init__(
        self,
        recording: Recording,
        parent: Layout,
        scalars: Sequence[Any],
        values: list[Duck],
        nodes: dict[int, VariableNode],
        seeds: list[Variable],
    ) -> None:
        self.recording, self.parent, self.seeds = recording, parent, seeds
        self.places, self.values = list(parent.places), list(parent.values)
        self.scalars = list(scalars)
        self.place_of = {node: place for place, node in nodes.items()}
        self.value_of = {id(duck): index for index, duck in enumerate(values)}
        self.inputs = [*parent.inputs, *[self._place(seed.node) for seed in seeds]]
        self.positions = {id(x._data): len(parent.inputs) + i for i, x in enumerate(seeds)}
        self.first_saved = sum(value[0] == "saved" for value in parent.values)
        self.saved: list[Duck] = []

    def _place(self, node: VariableNode) -> int:
        if node not in self.place_of:
            self.place_of[node] = len(self.places)
            self.places.append(Place(Spec(node.shape, node.dtype), node.requires_grad, None))
        return self.place_of[node]

    def _value(self, array: Array) -> int:
        duck = self.recording.lift(array)
        if id(duck) not in self.value_of:
            spec = Spec(duck.shape, duck.dtype)
            if id(duck) in self.positions:
                self.values.append(("input", self.positions[id(duck)], spec))
            elif duck._base is not None:  # A view of a parameter has to follow its updates.
                self.values.append((duck._signature, self._value(duck._base)))
            else:
                self.values.append(("saved", self.first_saved + len(self.saved), spec))
                self.saved.append(duck)
            self.value_of[id(duck)] = len(self.values) - 1
        return self.value_of[id(duck)]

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
            for node in step.inputs if signature.op.saves._value_ & 1 else ():
                self._retain(node, node.data)
            if step.result is not None:
                self._retain(output, step.result)
            steps.append((signature, self._place(output), tuple(operands)))
        return steps

    def finish(self, found: list[Variable | None], live: Sequence[bool], count: int) -> Derivative:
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
        ducks = {id(x): x for x in [*[recording.lift(x._data) for x in made], *self.saved]}
        slots = {key: index for index, key in enumerate(ducks)}
        program = recording.program([recording.copy(duck) for duck in ducks.values()])
        return Derivative(
            program.graph(recording.scalars),
            [source.array().copy() for source in recording.sources[count:]],
            Layout(tuple(self.places), inputs, tuple(ends), steps, tuple(self.values)),
            self.scalars,
            len(inherited),
            joined,
            [(slots[id(recording.lift(x._data))], x._requires_grad) for x in made],
            outputs,
            [slots[id(duck)] for duck in self.saved],
            [None if x is None else numbers[id(x)] for x in found],
        )
