"""The shape of a piece of tape, and how ordinary steps are made from it again."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from staticgraph.capture.tracing.trace import Entry, Signature
from staticgraph.core.tape import Application, Creator, VariableNode
from staticgraph.errors import explained
from staticgraph.ir.op import bind
from staticgraph.ir.spec import Spec, Value


class Place(NamedTuple):
    """A node of the tape."""

    spec: Spec
    requires_grad: bool
    value: int | None  # Where its array is among the template's values, if a gradient reads it.


class Store(enum.Enum):
    SAVED = enum.auto()  # Among the arrays that the forward pass left.
    INPUT = enum.auto()  # In an input's node, so that it is read as it is when backward runs.


class Stored(NamedTuple):
    store: Store
    position: int


class TapeTemplate(NamedTuple):
    """The shape of a piece of tape. An operand `~n` is the n-th scalar."""

    places: tuple[Place, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    steps: tuple[tuple[Signature | None, int, tuple[int, ...]], ...]
    """Each step's operation (None if its saved values are gone), result and operands."""
    values: tuple[Stored | Entry, ...]
    """What gradients read: stored arrays, and entries that recompute others from those."""

    def stored(self, store: Store) -> list[int]:
        return [x.position for x in self.values if type(x) is Stored and x.store is store]

    def evaluate(self, find: Callable[[Stored], Value], scalars: Sequence[Value]) -> list[Value]:
        """Return the values that gradients read."""
        values: list[Value] = []
        for value in self.values:
            if type(value) is Stored:
                values.append(find(value))
            else:
                entry: Entry = value
                signature, *operands = entry
                values.append(
                    bind(signature.op, *[values[i] if i >= 0 else scalars[~i] for i in operands])
                )
        return values

    def rebuild(
        self,
        known: dict[int, VariableNode],
        values: Sequence[Value],
        scalars: Sequence[Value],
        rank: int,
        start: int = 0,
    ) -> dict[int, VariableNode]:
        """Put the steps from `start` on between the `known` nodes, and return all by place."""
        nodes = {}
        for index, place in enumerate(self.places):
            node = known.get(index) or VariableNode.bare(place.spec, place.requires_grad)
            if place.value is not None and node.data is None:
                node.data = values[place.value]
            nodes[index] = node
        for signature, result, places in self.steps[start:]:
            inputs, output = [nodes[place] for place in places if place >= 0], nodes[result]
            step: Creator
            if signature is None:
                step = Spent(inputs, [output])
            else:
                operands = [nodes[i] if i >= 0 else scalars[~i] for i in places]
                step = Application(signature.op, operands, inputs, output)
                if signature.op.saves.output:
                    step.result = output.data
            step.rank = max(step.rank, rank)
            output.set_creator_node(step)
        return nodes


class Spent(Creator):
    """A step whose saved values went with the call in which `backward` ran."""

    __slots__ = ("inputs", "outputs", "rank")

    def __init__(self, inputs: Sequence[VariableNode], outputs: Sequence[VariableNode]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple([weakref.ref(node) for node in outputs])
        self.rank = max([node.rank for node in inputs], default=0)

    def input_gradients(self, wanted: list[int], gys: list[Value], taped: bool) -> list[Value]:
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
