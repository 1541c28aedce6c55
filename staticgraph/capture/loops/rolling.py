"""Turns a step that has been proved to repeat into the body of a scan."""

from __future__ import annotations

import sys
from typing import Any

from staticgraph.capture import cpython
from staticgraph.capture.guards.purity import Impure
from staticgraph.capture.loops.proving import StepProof, StepWalk
from staticgraph.capture.loops.stretch import Stretch
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.capture.tracing.trace import needed_by
from staticgraph.capture.tracing.tracer import Tracer, root_of
from staticgraph.core.stepping import Stepper
from staticgraph.core.tape import Application, VariableNode
from staticgraph.core.variable import Variable, wrap
from staticgraph.errors import Site, user_site
from staticgraph.ir import scan_gradient
from staticgraph.ir.elementwise import Cast
from staticgraph.ir.graph import Node
from staticgraph.ir.loops import Loop
from staticgraph.ir.movement import Reshape, stop_gradient
from staticgraph.ir.op import Kind
from staticgraph.ir.sources import Constant
from staticgraph.ir.spec import Spec
from staticgraph.support.configuration import config

_MOST_STEPS = 4
"""The first may initialize links, the next shows the lines, and `requires_grad` has to settle."""


_UNLIKE = "its steps record different operations"
_TANGLED = "its gradients go otherwise than its values do"


def roll(
    recording: CallRecording, stepper: Stepper, is_lean: bool, doubts: dict[Site | None, str]
) -> list[Variable] | None:
    """Take the first steps, and return the whole loop's results if it can be recorded as a scan.

    Those steps are then dead code. Otherwise they stand, the plain loop goes on from them, and
    `doubts` says why.
    """
    if stepper.length < 2 or recording.plain:
        return None
    is_traced_by_another = sys.gettrace() is not None and not recording.watched
    if is_traced_by_another or not cpython.is_as_assumed():
        doubts[user_site()] = "its lines cannot be watched"
        return None
    for x in (*stepper.init, *stepper.xs):
        recording.index_of(root_of(recording.data_of(x)))  # All of a large array will be read.
    proof, stretches = StepProof(recording), list[Stretch]()
    doubt, results = None, None
    while not (results is not None or doubt) and len(stretches) < min(stepper.length, _MOST_STEPS):
        stretches.append(last := Stretch(recording, stepper, proof))
        needs = [[x.requires_grad for x in side[: len(stepper.init)]] for side in last.taken]
        if not last.is_whole:
            doubt = proof.doubt or "it overwrites its arguments, or what the call has computed"
        elif len(stretches) > 1 and not last.repeats(stretches[-2]):
            doubt = proof.doubt or _UNLIKE
        elif any(x.requires_grad > need for x, need in zip(stepper.init, needs[0], strict=True)):
            doubt = _TANGLED
        elif proof.walk is not None and needs[0] == needs[1]:
            try:
                results = _Rolling(stepper, stretches, proof.walk, is_lean).results()
            except MemoryError:
                raise
            except Exception as error:  # An index out of range, for one, is to rise in its step.
                doubt = str(error) if type(error) is Impure else f"it raises {type(error).__name__}"
    if results is None and len(stretches) < stepper.length:
        doubts[user_site()] = doubt or proof.doubt or _UNLIKE
    return results


def _viewed(x: Variable) -> Variable:
    """Backward reads a Variable's latest array, but a view stays with the one that it had."""
    return Reshape(x.shape)(x)


class _Rolling:
    """The trace says what a step computes, and the tape says where its gradients go."""

    def __init__(
        self, stepper: Stepper, stretches: list[Stretch], walk: StepWalk, is_lean: bool
    ) -> None:
        self.stretch = stretch = stretches[-1]
        self.returned_before = [y for earlier in stretches[:-1] for y in earlier.taken.outputs]
        self.recording = recording = stretch.recording
        self.loop = loop = Loop(stepper.length, stepper.reverse, is_lean)
        self.walk, self.count = walk, len(stepper.init)
        firsts = stretches[0].inputs[len(stretch.taken.inputs) :]
        inputs = [
            *map(loop.add_carry, stepper.init),
            *map(loop.add_sliced, map(_viewed, stepper.xs)),
        ]
        inputs += [loop.add_carry(recording.pending_tracer(index)) for index in firsts]
        self.nodes = dict(zip(stretch.inputs, inputs, strict=True))
        self.arguments = {x.node: i for x, i in zip(stretch.taken.inputs, stretch.inputs)}  # noqa: B905
        self.closed_over: dict[VariableNode, Node] = {}
        self.views: dict[Node, Node] = {}  # Of those, for the operations that take a view.
        self.links: dict[int, Application] = {}  # By the entries that gradients go back through.

    def results(self) -> list[Variable]:
        stretch, recording, loop, count = self.stretch, self.recording, self.loop, self.count
        variables = stretch.taken.outputs
        if stretch.tape and not config.enable_backprop:
            raise Impure(_TANGLED)
        for x in variables:
            self._require_unwritten(x.stored_array)
        ends = [*[x.node for x in variables], *[None] * len(stretch.state)]
        self._follow_tape(list(zip(ends, stretch.outputs, strict=True)))
        self._build()
        outputs = list(map(self._operand, ends, stretch.outputs))
        loop.nexts = outputs[:count] + outputs[len(variables) :]
        loop.ys = outputs[count : len(variables)]
        loop.effects = [self.nodes[index] for index in stretch.effects]
        results = scan_gradient.run(loop.replacing({}), config.enable_backprop)
        arrays = [getattr(x, "stored_array", x) for x in results]
        for tracer, array in zip(stretch.state, arrays[count:], strict=False):
            recording.assign(tracer, array)
        del results[count : len(loop.nexts)], arrays[count : len(loop.nexts)]
        return [
            y if getattr(y, "requires_grad", None) is x.requires_grad else wrap(a, x.requires_grad)
            for x, y, a in zip(variables, results, arrays, strict=True)
        ]

    def _require_unwritten(self, array: Any) -> None:
        """What is read after the loop would hold the last step's state."""
        root = root_of(self.recording.lift(array))
        if any(root is tracer for tracer in self.stretch.state):
            raise Impure("it overwrites an array that is read after the step")

    def _follow_tape(self, ends: list[tuple[Any, int]]) -> None:
        entries = self.recording.entries
        while ends:
            node, index = ends.pop()
            if type(node) is not VariableNode or node in self.arguments:
                continue
            step = node.creator_node
            if not node.requires_grad:
                is_known = id(node.get_variable_or_none()) in self.walk.variables
                if is_known and self.stretch.is_outside(index) and index not in self.nodes:
                    self._close_over(node, index)
            elif step not in self.stretch.tape:
                self._close_over(node, index)
            elif index not in self.links:
                assert type(step) is Application
                signature, *operands = entries[index]
                if signature.op != step.op or self.stretch.is_outside(index):
                    raise Impure(_TANGLED)
                self.links[index] = step
                sources = list(zip(step.operands, operands, strict=True))
                saved = [(x.data, i) for x, i in sources if i >= 0 and step.op.saves.inputs]
                for array, at in saved + [(step.result, index)] * step.op.saves.output:
                    self._require_unwritten(array)
                    if self.recording.index_of(array) != at:
                        raise Impure(_TANGLED)
                ends += sources
            elif self.links[index] is not step:
                raise Impure(_TANGLED)

    def _close_over(self, node: VariableNode, index: int) -> None:
        variable = node.get_variable_or_none()
        if variable is not None and id(variable) in self.walk.variables:
            self._require_unwritten(variable.stored_array)
            if variable.node is not node or self.stretch.entry(variable) != index:
                raise Impure(_TANGLED)
            if node not in self.closed_over:
                self.closed_over[node] = self.loop.add_whole(variable)
            return
        is_returned = any(variable is y for y in self.stretch.taken.outputs)
        is_new = is_returned and not any(variable is y for y in self.returned_before)
        # A leaf that the step has made takes its gradient with it.
        if node.creator_node is not None or (variable is not None and not is_new):
            raise Impure(_TANGLED)

    def _operand(self, node: Any, index: int) -> Node:
        if node in self.closed_over:
            return self.closed_over[node]
        if node in self.arguments and self.arguments[node] != index:
            raise Impure(_TANGLED)
        is_linked = node in self.arguments or (
            index in self.links and node is not None and node.creator_node is self.links[index]
        )
        return self._value(index) if is_linked else stop_gradient(self._value(index))

    def _view_of(self, whole: Node) -> Node:
        if whole not in self.views:
            self.views[whole] = self.loop.add_whole(_viewed(self.loop.whole[whole]))
        return self.views[whole]

    def _value(self, index: int) -> Node:
        if index not in self.nodes:
            self.nodes[index] = self.loop.add_whole(self._tracer(index))
        return self.nodes[index]

    def _tracer(self, index: int) -> Tracer:
        """Return the array that holds an entry, so that a gradient sees later writes to it."""
        held = [source.tracer for source in self.recording.sources]
        held += self.walk.tracers
        found = (x for x in held if max(x._index, x._last_index) == index)
        tracer = next(found, None)
        is_current = tracer is not None and self.recording.index_of(tracer) == index
        return tracer if is_current else self.recording.pending_tracer(index)  # type: ignore[return-value]

    def _build(self) -> None:
        stretch, recording = self.stretch, self.recording
        outside = {*range(stretch.start), *self.nodes}
        for index in needed_by(recording.entries, stretch.outputs + stretch.effects, outside):
            if stretch.is_outside(index):
                continue
            signature, *operands = recording.entries[index]
            if signature.op.kind is Kind.COLLECTIVE:
                raise Impure("it communicates with other processes")
            step, sources = self.links.get(index), []
            for position, operand in enumerate(operands):
                if operand < 0:
                    scalar = recording.scalars[~operand]
                    sources.append(Node(Constant.of(scalar, signature.scalar_dtype)))
                elif step is None:
                    sources.append(self._value(operand))
                elif signature.is_view and step.operands[position] in self.closed_over:
                    sources.append(self._view_of(self.closed_over[step.operands[position]]))
                else:
                    sources.append(self._operand(step.operands[position], operand))
            site = recording.sites[index] if recording.locating else None
            spec = Spec(signature.shape, signature.dtype)
            node = Node(signature.op, sources, site, spec)
            if index in recording.copying_entries and self._is_view_of_an_operand(index):
                node = Node(Cast(spec.dtype), [node], site, spec)  # A view would see later writes.
            self.nodes[index] = node

    def _is_view_of_an_operand(self, index: int) -> bool:
        entries = self.recording.entries
        while entries[index][0].is_view and not self.stretch.is_outside(index):
            index = entries[index][1]
        return self.stretch.is_outside(index)
