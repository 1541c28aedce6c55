"""Segments: the steps that one decorated call put on the tape, as one creator."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from staticgraph.capture.schedules import Schedule, whereabouts
from staticgraph.capture.trace import Scalars, Signature, scalar_arrays
from staticgraph.core.tape import Application, Creator, VariableNode, backpropagate
from staticgraph.ir.errors import explained
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import bind
from staticgraph.ir.sources import Input
from staticgraph.ir.spec import Array, Spec, Value

MAX_BACKWARDS = 16


class Place(NamedTuple):
    """A node of the tape."""

    spec: Spec
    requires_grad: bool
    value: int | None  # Where its array is among the layout's values, if a gradient reads it.


class Layout(NamedTuple):
    """The shape of a piece of tape. An operand `~n` is the n-th scalar."""

    places: tuple[Place, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    steps: tuple[tuple[Signature | None, int, tuple[int, ...]], ...]
    """Each step's operation (None if its saved values are gone), result and operands."""
    values: tuple[tuple[Any, ...], ...]
    """Each is `("saved", n, spec)`, `("input", n, spec)`, or a signature and earlier values."""


class Spent(Creator):
    """A step whose saved values went with the call in which `backward` ran."""

    __slots__ = ("inputs", "outputs", "rank")

    def __init__(self, inputs: Sequence[VariableNode], outputs: Sequence[VariableNode]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple([weakref.ref(node) for node in outputs])
        self.rank = max([node.rank for node in inputs], default=0)

    def _gradients(self, wanted: list[int], gys: list[Value], taped: bool) -> list[Value]:
        raise _spent_error()


class _LoneSpent(Creator):
    """The same, for a call's only result when all behind it are leaves. One serves all calls."""

    inputs, rank = (), 0

    @property
    def outputs(self) -> Any:  # type: ignore[override]
        raise _spent_error()

    hides_outputs = False

    def cut_behind(self, node: VariableNode) -> Sequence[VariableNode]:
        node.creator_node = None
        return ()


LONE_SPENT = _LoneSpent()


def _spent_error() -> RuntimeError:
    return RuntimeError(
        explained(
            "backward cannot pass through this result of a static_graph call again.",
            cause="backward ran inside that call, so the values that it needs were not kept.",
            fix="decorate with static_graph(keep_graph=True), or unchain the result.",
        )
    )


class Tape:
    """One layout, and the backward passes that have been compiled for it."""

    def __init__(self, layout: Layout, scalars: Sequence[Any]) -> None:
        self.layout = layout
        self.scalars = Scalars(scalars)
        self.backwards: dict[tuple[Any, ...], tuple[Schedule, list[bool]]] = {}
        ranks = [0] * len(layout.places)
        for _, result, operands in layout.steps:
            ranks[result] = 1 + max([ranks[operand] for operand in operands if operand >= 0])
        self.depths = [ranks[place] for place in layout.outputs]
        self.read_inputs = [value[1] for value in layout.values if value[0] == "input"]

    @property
    def nbytes(self) -> int:
        return sum(schedule.nbytes for schedule, _ in list(self.backwards.values()))

    def release(self) -> None:
        self.backwards.clear()

    @cached_property
    def behind(self) -> list[set[int]]:
        """For each output, the places that it depends on, itself included."""
        found = [{place} for place in self.layout.outputs]
        for _, result, operands in reversed(self.layout.steps):
            for places in found:
                if result in places:
                    places.update(operands)
        return found

    def rebuild(
        self,
        known: dict[int, VariableNode],
        stored: Callable[[str, int, Spec], Value],
        scalar: Callable[[int, Signature], Value],
        rank: int,
    ) -> dict[int, VariableNode]:
        """Put ordinary steps between the `known` nodes, and return all nodes by place."""
        layout = self.layout
        values: list[Value] = []
        for how, *parts in layout.values:
            if isinstance(how, str):
                values.append(stored(how, *parts))
            else:
                values.append(
                    bind(how.op, *[values[i] if i >= 0 else scalar(~i, how) for i in parts])
                )
        nodes = {}
        for index, place in enumerate(layout.places):
            node = known.get(index) or VariableNode.bare(place.spec, place.requires_grad)
            if place.value is not None and node.data is None:
                node.data = values[place.value]
            nodes[index] = node
        for signature, result, places in layout.steps:
            inputs, output = [nodes[place] for place in places if place >= 0], nodes[result]
            step: Creator
            if signature is None:
                step = Spent(inputs, [output])
            else:
                operands = [nodes[i] if i >= 0 else scalar(~i, signature) for i in places]
                step = Application(signature.op, operands, inputs, output)
                if signature.op.saves._value_ & 2:
                    step.result = output.data
            step.rank = max(step.rank, rank)
            output.set_creator_node(step)
        return nodes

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

        nodes = self.rebuild({}, stored, scalar, 0)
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


class Segment(Creator):
    """The creator of a decorated call's results. Its backward pass is compiled."""

    __slots__ = ("inputs", "opaque", "outputs", "rank", "saved", "scalars", "tape", "varying")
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
        self.outputs = tuple([weakref.ref(node) for node in outputs])
        self.rank = rank = max([node.rank for node in inputs], default=0)
        # Each output keeps the rank that it will have if the segment is expanded.
        for node, depth in zip(outputs, tape.depths, strict=True):
            node.creator_node, node.rank = self, rank + depth

    @property
    def label(self) -> str:
        return "static_graph"

    def _gradients(self, wanted: list[int], gys: list[Value], taped: bool) -> list[Value | None]:
        tape = self.tape
        arrays = [*self.saved, *[self.inputs[position].data for position in tape.read_inputs]]
        arrays += [gy[...] if not gy.shape else gy for gy in gys if gy is not None]
        key = (
            self.varying,
            tuple([gy is not None for gy in gys]),
            tuple(wanted),
            whereabouts(arrays),
        )
        compiled = tape.backwards.get(key)
        if compiled is None:
            if len(tape.backwards) >= MAX_BACKWARDS:
                tape.release()
            compiled = tape.backwards[key] = tape.compile_backward(*key[:-1], arrays)
        schedule, reached = compiled
        if self.varying:
            arrays += scalar_arrays(schedule.graph, self.scalars, self.varying)
        results = iter(schedule(arrays))
        return [next(results) if is_reached else None for is_reached in reached]

    def _live_outputs(self) -> dict[int, VariableNode]:
        nodes = zip(
            self.tape.layout.outputs, [reference() for reference in self.outputs], strict=True
        )
        return {place: node for place, node in nodes if node and node.creator_node is self}

    def expand(self) -> None:
        def stored(kind: str, index: int, spec: Spec) -> Array:
            return self.saved[index] if kind == "saved" else self.inputs[index].data

        known = dict(zip(self.tape.layout.inputs, self.inputs, strict=True)) | self._live_outputs()
        self.tape.rebuild(known, stored, lambda position, _: self.scalars[position], self.rank)

    def cut_behind(self, node: VariableNode) -> Sequence[VariableNode]:
        layout, outputs = self.tape.layout, self._live_outputs()
        place = next(place for place, output in outputs.items() if output is node)
        behind = self.tape.behind[layout.outputs.index(place)]
        if not behind.issuperset(outputs):
            self.expand()
            assert node.creator_node is not None
            return node.creator_node.cut_behind(node)
        pairs = zip(layout.inputs, self.inputs, strict=True)
        sources = [source for place, source in pairs if place in behind]
        self.unchain()
        return sources
