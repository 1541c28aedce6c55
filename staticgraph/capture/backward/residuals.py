"""Takes a call's steps off the tape and describes them, so that one segment can replace them.

Whatever the tape holds has to be an output of the schedule, so this decides what is saved.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from staticgraph.capture.backward.tape_template import (
    LONE_SPENT,
    Place,
    Store,
    Stored,
    TapeTemplate,
)
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.capture.tracing.trace import Entry, Signature
from staticgraph.capture.tracing.tracer import Tracer
from staticgraph.core.tape import Application, VariableNode
from staticgraph.ir.op import Kind
from staticgraph.ir.spec import Spec
from staticgraph.support.arrays import Shape

Steps = list[tuple[Application, Signature]]


class Bundle(NamedTuple):
    """The arguments for a segment."""

    template: TapeTemplate
    inputs: tuple[VariableNode, ...]
    outputs: list[VariableNode]
    saved: list[Tracer]
    scalars: list[Any]


class _Held(NamedTuple):
    """An array that the tape held: a chain of views of a root, which others may hold too."""

    views: tuple[Signature, ...]
    root: Any  # A weak reference while the value is pending, otherwise the tracer.
    entry: int
    copy: _Held | None = None  # The same, from the last of those views that copies in eager mode.


def bundle(recording: CallRecording, keep_graph: bool) -> Bundle | None:
    """Cut the live steps out of the tape. Return None if no segment has to take their place."""
    piece = _Piece(recording, keep_graph)
    outputs = piece.survivors()
    if not outputs:
        return None
    usable = piece.usable_steps(outputs)
    inputs = piece.inputs()
    if not usable and len(outputs) == 1 and all(x.creator_node is None for x in inputs.values()):
        (output,) = outputs.values()
        if output.requires_grad:
            output.set_creator_node(LONE_SPENT)
            return None
    values = _Values(recording, piece, inputs)
    steps: list[Any] = []
    reads: set[int] = set()
    for position, (signature, result, operands, _) in enumerate(piece.steps):
        if position not in usable:
            steps.append((None, result, tuple([i for i in operands if i >= 0])))
            continue
        numbered = [i if i >= 0 else values.scalar(piece.scalars[~i]) for i in operands]
        steps.append((signature, result, tuple(numbered)))
        saves = signature.op.saves
        reads.update([i for i in operands if i >= 0] if saves.inputs else ())
        reads.update([result] if saves.output else ())
    piece.make_copies(sorted(reads - inputs.keys()))
    found = values.of_places(sorted(reads))
    places = [
        Place(Spec(shape, dtype), requires_grad, found.get(place))
        for place, (shape, dtype, requires_grad) in enumerate(piece.kinds)
    ]
    template = TapeTemplate(
        tuple(places), tuple(inputs), tuple(outputs), tuple(steps), tuple(values.table)
    )
    return Bundle(
        template, tuple(inputs.values()), [*outputs.values()], values.saved, values.scalars
    )


class _Piece:
    """A description of the steps, made while they are taken apart."""

    def __init__(self, recording: CallRecording, keep_graph: bool) -> None:
        self.recording = recording
        self.kinds: list[tuple[Shape, Any, bool]] = []
        self.boundary: dict[int, VariableNode] = {}
        self.results: dict[int, weakref.ref[VariableNode]] = {}
        self.held: dict[int, _Held] = {}
        self.steps: list[tuple[Signature, int, list[int], bool]] = []
        self.scalars: list[Any] = []
        self._copies = {id(x()) for copies in recording.copies_to_make.values() for x in copies}
        steps = _separable(recording)
        places: dict[VariableNode, int] = {}
        self._keeps_values = keep_graph or not all([step.spent for step, _ in steps])
        for step, signature in steps:
            operands = []
            for node in step.operands:
                if type(node) is not VariableNode:
                    operands.append(~len(self.scalars))
                    self.scalars.append(node)
                    continue
                if node not in places:
                    places[node] = self._place(node, node.data)
                    self.boundary[places[node]] = node
                operands.append(places[node])
            output: Any = step.outputs[0]()
            places[output] = self._place(
                output, step.result if output.data is None else output.data
            )
            self.results[places[output]] = step.outputs[0]  # type: ignore[assignment]
            spent = step.spent and not keep_graph
            self.steps.append((signature, places[output], operands, spent))
        for place in self.results:
            node = self.results[place]()
            assert node is not None
            node.creator_node = node.data = None

    def _place(self, node: VariableNode, data: Any) -> int:
        place = len(self.kinds)
        self.kinds.append((node.shape, node.dtype, node.requires_grad))
        if data is not None and self._keeps_values:
            tracer, copy, views = self.recording.lift(data), None, list[Signature]()
            while tracer._base is not None:
                if copy is None and id(tracer) in self._copies:
                    copy = _Held(tuple(views[::-1]), weakref.ref(tracer), tracer._last_index)
                views.append(tracer._signature)
                tracer = tracer._base
            root = weakref.ref(tracer) if tracer._real is None else tracer
            self.held[place] = _Held(tuple(views[::-1]), root, tracer._index, copy)
        return place

    def make_copies(self, places: list[int]) -> None:
        """A reshape that copies cannot pass for a view if other code holds it or its source."""
        sources = []
        for place in places:
            _, root, _, copy = self.held[place]
            if copy and (source := root if type(root) is Tracer else root()) is not None:
                self.held[place] = copy
                sources.append(source)
        for source in sources:
            self.recording.make_copies(id(source))

    def survivors(self) -> dict[int, VariableNode]:
        nodes = ((place, reference()) for place, reference in self.results.items())
        return {place: node for place, node in nodes if node is not None}

    def inputs(self) -> dict[int, VariableNode]:
        """Return the nodes from outside that are more than a constant of this call."""
        serial, found = self.recording.serial, {}
        for place, node in self.boundary.items():
            variable = node.get_variable_or_none()
            if node.creator_node is not None or (
                variable is not None and (node.requires_grad or variable.made_in != serial)
            ):
                found[place] = node
        return found

    def usable_steps(self, outputs: dict[int, VariableNode]) -> set[int]:
        """Return the steps that a later backward pass can get to and through."""
        reached, usable = set(outputs), set()
        for position in reversed(range(len(self.steps))):
            _, result, operands, spent = self.steps[position]
            if result in reached and not spent and self.kinds[result][2]:
                usable.add(position)
                reached.update(operands)
        return usable


def _separable(recording: CallRecording) -> Steps:
    """Return the live steps, from a point after which no other creator lies between two."""
    if len(recording.tape_devices) > 1:  # A compiled backward pass has one device.
        return []
    for start in (0, recording.steps_before_read):
        steps: Steps = []
        for reference, signature in recording.steps[start:]:
            step = reference()
            output = None if step is None else step.outputs[0]()
            if step is not None and output is not None and output.creator_node is step:
                steps.append((step, signature))
        if _is_convex([step for step, _ in steps]):
            return steps
    return []


def _is_convex(steps: Sequence[Application]) -> bool:
    inside = set(steps)
    stack = [x.creator_node for step in steps for x in step.inputs if x.creator_node not in inside]
    seen = set()
    while stack:
        creator = stack.pop()
        if creator in inside:
            return False
        # Operations and segments that are not among the steps came before all of them.
        if creator is None or type(creator) is Application or creator.bundled or creator in seen:
            continue
        seen.add(creator)
        stack += [node.creator_node for node in creator.inputs]
    return True


class _Values:
    """Chooses, for each array that a gradient reads, between saving and recomputing it."""

    def __init__(self, recording: CallRecording, piece: _Piece, inputs: dict[int, Any]) -> None:
        self.recording, self.piece = recording, piece
        self.positions = {place: position for position, place in enumerate(inputs)}
        self.table: list[Stored | Entry] = []
        self.saved: list[Tracer] = []
        self.scalars: list[Any] = []
        self._of_tracer: dict[int, int] = {}
        self._of_entry: dict[int, int] = {}  # Only values that nothing else can change.

    def scalar(self, value: Any) -> int:
        self.scalars.append(value)
        return ~(len(self.scalars) - 1)

    def _add(self, description: Stored | Entry) -> int:
        self.table.append(description)
        return len(self.table) - 1

    def _save(self, tracer: Tracer) -> int:
        self.saved.append(tracer)
        return self._add(Stored(Store.SAVED, len(self.saved) - 1))

    def of_places(self, places: list[int]) -> dict[int, int]:
        held = {place: self.piece.held[place] for place in places if place not in self.positions}
        tracers = {place: self._shared(h) for place, h in held.items()}
        for index in sorted({h.entry for place, h in held.items() if tracers[place] is None}):
            self._private(index)
        found = {}
        for place in places:
            if place in self.positions:
                # Read when backward runs, as a parameter may have been updated by then.
                found[place] = self._add(Stored(Store.INPUT, self.positions[place]))
                continue
            tracer = tracers[place]
            if tracer is not None and id(tracer) not in self._of_tracer:
                self._of_tracer[id(tracer)] = self._save(tracer)
            value = (
                self._of_entry[held[place].entry] if tracer is None else self._of_tracer[id(tracer)]
            )
            for view in held[place].views:
                value = self._add((view, value))
            found[place] = value
        return found

    def _shared(self, held: _Held) -> Tracer | None:
        """Return the array, if other code may still change it. None sees one that is recomputed."""
        if type(held.root) is Tracer:
            return held.root
        return None if self._is_recomputed(held.entry) else held.root()

    def _is_recomputed(self, index: int) -> bool:
        signature, *operands = self.recording.entries[index]
        op = signature.op
        return op.is_recomputed and not op.is_worth_saving(signature.size, len(operands))

    def _private(self, index: int, is_operand: bool = False) -> int:
        """An operand of what is computed again shares the root of its views with other readers."""
        if index in self._of_entry:
            return self._of_entry[index]
        recording = self.recording
        signature, *operands = recording.entries[index]
        cheap = signature.op.kind is Kind.ELEMENTWISE and not signature.op.costly
        cheap = cheap and all(operand < 0 or operand in self._of_entry for operand in operands)
        if cheap or self._is_recomputed(index) or (is_operand and signature.is_view):
            scalars = recording.scalars
            parts = [
                self._private(i, True) if i >= 0 else self.scalar(scalars[~i]) for i in operands
            ]
            self._of_entry[index] = self._add((signature, *parts))
        else:
            self._of_entry[index] = self._save(recording.pending_tracer(index))
        return self._of_entry[index]
