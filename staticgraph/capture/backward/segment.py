"""Segments: the steps that one decorated call put on the tape, as one creator."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from staticgraph.capture.backward.derivative import derive
from staticgraph.capture.backward.tape_template import Layout
from staticgraph.capture.cache import Schedule, whereabouts
from staticgraph.capture.tracing.trace import Scalars, Signature, scalar_arrays
from staticgraph.core.tape import Creator, VariableNode, backpropagate
from staticgraph.core.variable import Variable, wrap
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.sources import Input
from staticgraph.ir.spec import Spec, Value
from staticgraph.support.arrays import Array

MAX_BACKWARDS = 16


class Tape:
    """One layout, and the backward passes that have been compiled for it."""

    def __init__(self, layout: Layout, scalars: Sequence[Any], inherited: int = 0) -> None:
        self.layout = layout
        self.inherited = inherited  # The number of steps that a derived tape shares.
        self.scalars = Scalars(scalars)
        self.backwards: dict[tuple[Any, ...], tuple[Schedule, Any]] = {}
        self.derived: list[Tape] = []
        ranks = [0] * len(layout.places)
        for _, result, operands in layout.steps:
            ranks[result] = 1 + max([ranks[operand] for operand in operands if operand >= 0])
        self.depths = [ranks[place] for place in layout.outputs]
        self.read_inputs = [value[1] for value in layout.values if value[0] == "input"]

    @property
    def nbytes(self) -> int:
        return sum(schedule.nbytes for schedule in self.schedules())

    def schedules(self) -> list[Schedule]:
        """Return the backward passes of every order."""
        own = [schedule for schedule, _ in list(self.backwards.values())]
        return own + [schedule for tape in list(self.derived) for schedule in tape.schedules()]

    def release(self) -> None:
        self.backwards.clear()
        self.derived.clear()

    def backward(self, key: tuple[Any, ...], make: Callable[[], Any]) -> tuple[Schedule, Any]:
        compiled = self.backwards.get(key)
        if compiled is None:
            if len(self.backwards) >= MAX_BACKWARDS:
                self.release()
            compiled = self.backwards[key] = make()
        return compiled

    def compile_derivative(self, arrays: list[Array], *case: Any) -> tuple[Schedule, Any]:
        """Compile a pass whose results have a tape too, and return that with its description."""
        derivative = derive(self.layout, self.scalars.first, arrays, *case)
        schedule = Schedule(derivative.graph, (), arrays + derivative.tables)
        tape = Tape(derivative.layout, derivative.scalars, derivative.inherited)
        self.derived.append(tape)
        return schedule, (derivative, tape)

    @cached_property
    def behind(self) -> list[set[int]]:
        """For each output, the places that it depends on, itself included."""
        found = [{place} for place in self.layout.outputs]
        for _, result, operands in reversed(self.layout.steps):
            for places in found:
                if result in places:
                    places.update(operands)
        return found

    def compile_backward(
        self,
        varying: tuple[int, ...],
        given: tuple[bool, ...],
        wanted: tuple[int, ...],
        like: list[Array],
    ) -> tuple[Schedule, list[bool]]:
        """Compile the pass from `given` outputs to `wanted` inputs, and say which it reaches."""
        layout = self.layout
        arrays: dict[str, list[Node]] = {"saved": [], "input": []}
        numbers: dict[int, Node] = {}

        def stored(kind: str, index: int, spec: Spec) -> Node:
            arrays[kind].append(Node(Input(spec, f"{kind}{index}")))
            return arrays[kind][-1]

        def scalar(position: int, signature: Signature) -> Value:
            if position not in varying:
                return self.scalars.first[position]
            number = Node(Input(Spec((), signature.scalar_dtype), "scalar"))
            return numbers.setdefault(position, number)

        nodes = layout.rebuild({}, layout.evaluate(stored, scalar), scalar, 0)
        for position, place in enumerate(layout.inputs):
            nodes[place].requires_grad = position in wanted
        seeds = {
            nodes[place]: Node(Input(layout.places[place].spec, f"gy{position}"))
            for position, place in enumerate(layout.outputs)
            if given[position]
        }
        inputs = (*arrays["saved"], *arrays["input"], *seeds.values(), *map(numbers.get, varying))
        found: dict[VariableNode, Node] = {}
        backpropagate(seeds, False, found.__setitem__)
        results = [found.get(nodes[layout.inputs[position]]) for position in wanted]
        graph = Graph(inputs, tuple([node for node in results if node is not None]))  # type: ignore[arg-type]
        return Schedule(graph, varying, like), [node is not None for node in results]


def _dense(array: Array) -> Array:
    """Gradients are often broadcasts, for which a schedule would take its slow way in."""
    if not array.shape:
        return array[...]
    return array if array.flags.c_contiguous else array.copy()


class Segment(Creator):
    """The creator of a decorated call's results. Its backward pass is compiled."""

    __slots__ = (
        "__weakref__", "children", "inputs", "opaque", "outputs", "parent", "rank", "saved",
        "scalars", "tape", "varying",
    )  # fmt: skip
    bundled = True

    def __init__(
        self,
        tape: Tape,
        inputs: tuple[VariableNode, ...],
        outputs: Sequence[VariableNode],
        saved: Sequence[Array],
        scalars: Sequence[Any],
        varying: tuple[int, ...],
    ) -> None:
        self.tape, self.inputs, self.saved = tape, inputs, saved
        self.scalars, self.varying, self.opaque = scalars, varying, False
        # Double backprop makes segments that share steps with this one.
        self.parent: Segment | None = None
        self.children: tuple[weakref.ref[Segment], ...] = ()
        self.outputs = tuple([weakref.ref(node) for node in outputs])
        self.rank = rank = max([node.rank for node in inputs], default=0)
        # Each output keeps the rank that it will have if the segment is expanded.
        for node, depth in zip(outputs, tape.depths, strict=True):
            node.creator_node, node.rank = self, rank + depth

    @property
    def label(self) -> str:
        return "static_graph"

    @property
    def tapes_gradients(self) -> bool:  # type: ignore[override]
        return not self.varying

    def _gradients(self, wanted: list[int], gys: list[Value], taped: bool) -> list[Value | None]:
        tape = self.tape
        arrays = [*self.saved, *[_dense(self.inputs[i].data) for i in tape.read_inputs]]
        if taped:
            return self._taped_gradients(wanted, gys, arrays)
        arrays += [_dense(gy) for gy in gys if gy is not None]
        case = (self.varying, tuple([gy is not None for gy in gys]), tuple(wanted))
        schedule, reached = tape.backward(
            (*case, whereabouts(arrays)), lambda: tape.compile_backward(*case, arrays)
        )
        if self.varying:
            arrays += scalar_arrays(schedule.graph, self.scalars, self.varying)
        results = iter(schedule(arrays))
        return [next(results) if is_reached else None for is_reached in reached]

    def _taped_gradients(
        self, wanted: list[int], gys: list[Variable | None], arrays: list[Array]
    ) -> list[Variable | None]:
        seeds, live = [gy for gy in gys if gy is not None], self._live_outputs()
        arrays += [_dense(gy._data) for gy in seeds]
        places = self.tape.layout.outputs
        case = (
            tuple([None if gy is None else gy._requires_grad for gy in gys]),
            tuple([place in live for place in places]),
            tuple(wanted),
        )
        schedule, (derivative, tape) = self.tape.backward(
            ("taped", *case, whereabouts(arrays)),
            lambda: self.tape.compile_derivative(arrays, *case),
        )
        computed = schedule(arrays + derivative.tables)
        made = [wrap(computed[index], requires_grad) for index, requires_grad in derivative.results]
        if derivative.outputs:
            joined = [live[places[position]] for position in derivative.joined]
            inputs = (*self.inputs, *[gy.node for gy in seeds], *joined)
            for position in tape.read_inputs[len(self.tape.read_inputs) :]:
                inputs[position].data = seeds[position - len(self.inputs)]._data
            outputs = [made[number].node for number in derivative.outputs]
            saved = [*self.saved, *[computed[index] for index in derivative.saved]]
            child = Segment(tape, inputs, outputs, saved, derivative.scalars, ())
            child.parent = self
            self.children = (*[x for x in self.children if x() is not None], weakref.ref(child))
        variables = seeds + made
        return [None if number is None else variables[number] for number in derivative.gradients]

    def _live_outputs(self) -> dict[int, VariableNode]:
        nodes = zip(
            self.tape.layout.outputs, [reference() for reference in self.outputs], strict=True
        )
        return {place: node for place, node in nodes if node and node.creator_node is self}

    def _shares_steps(self) -> bool:
        return self.parent is not None or any([child() for child in self.children])

    def expand(self) -> None:
        """Expand the segments that share steps with this one too, so that all see a later cut."""
        root = self
        while root.parent is not None:
            root = root.parent
        root._expand({})

    def _expand(self, shared: dict[int, VariableNode]) -> None:
        def stored(kind: str, index: int, spec: Spec) -> Array:
            return self.saved[index] if kind == "saved" else self.inputs[index].data

        def scalar(position: int, signature: Signature) -> Any:
            return self.scalars[position]

        layout, children = self.tape.layout, [child() for child in self.children]
        known = shared | dict(zip(layout.inputs, self.inputs, strict=True)) | self._live_outputs()
        values = layout.evaluate(stored, scalar)
        nodes = layout.rebuild(known, values, scalar, self.rank, self.tape.inherited)
        self.parent, self.children = None, ()
        for child in filter(None, children):
            child._expand(nodes)

    def unchain(self) -> None:
        if self._shares_steps():
            outputs = self._live_outputs()
            self.expand()
            for node in outputs.values():
                node.creator_node = None
        super().unchain()

    def cut_behind(self, node: VariableNode) -> Sequence[VariableNode]:
        layout, outputs = self.tape.layout, self._live_outputs()
        place = next(place for place, output in outputs.items() if output is node)
        behind = self.tape.behind[layout.outputs.index(place)]
        if not behind.issuperset(outputs) or self._shares_steps():
            self.expand()
            assert node.creator_node is not None
            return node.creator_node.cut_behind(node)
        pairs = zip(layout.inputs, self.inputs, strict=True)
        sources = [source for place, source in pairs if place in behind]
        self.unchain()
        return sources
