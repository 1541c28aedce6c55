"""The gradient of a scan, which is a scan in the other direction.

The tape takes operations with one result. So a scan runs with no gradient, and also stacks what its
gradient will read. A `Tie` of its operands and those stacks stands for it on the tape, and each
result is attached to that. The results' gradients meet there, and one scan gives the operands'.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from staticgraph.ir import autodiff, ops
from staticgraph.ir.body import Body
from staticgraph.ir.boxes import whole_box
from staticgraph.ir.composite import Composite
from staticgraph.ir.elementwise import Cast, add
from staticgraph.ir.graph import Graph, Node, ancestry
from staticgraph.ir.loops import Loop, copied, with_invariants_outside, without_dead_results
from staticgraph.ir.movement import Assemble, Slice, StopGradient
from staticgraph.ir.op import Kind, Saves, bind, operation
from staticgraph.ir.scan import Result, Scan
from staticgraph.ir.sources import Input
from staticgraph.ir.spec import BOOL, Spec, Value

_TOKEN = Spec((), np.dtype(np.float32))


def run(loop: Loop, has_gradient: bool = True) -> list[Value]:
    """Run or record a loop on Variables, nodes or arrays, and return its results."""
    if not has_gradient or not any(map(_needs_gradient, loop.operands.values())):
        return loop.bind()
    loop = with_invariants_outside(loop)  # So that they are saved once.
    operands = list(loop.operands.values())
    tie = Tie(loop.scan(), tuple(map(_needs_gradient, operands)))
    forward, count = tie.forward(operands), len(loop.nexts) + len(loop.ys)
    scan = replace(tie.scan, body=forward.body)
    whole = bind(scan, *operands)
    results = [Result(*pair)(whole) for pair in enumerate(scan.results(operands))]
    del whole
    # A step is computed again from what the operands hold now, whatever is written to them later.
    copies = [Cast(x.dtype)(x) for x in operands[scan.carries :] if scan.is_lean]
    token = tie(*operands, *results[count:], *copies)
    return [
        Attach(index)(token, result) if y in forward.needing else result
        for index, (y, result) in enumerate(zip(forward.graph.outputs, results[:count]))  # noqa: B905
    ]


def _needs_gradient(x: Value) -> bool:
    return x.dtype.kind == "f" and (type(x) is Node or getattr(x, "requires_grad", False))


def _by_value(gy: Value) -> Value:
    """Copy a gradient that is on the tape, so that no step sees a later write to it."""
    return Cast(gy.dtype)(gy) if hasattr(gy, "requires_grad") else gy


class Cotangents:
    """The gradient of a `Tie`: those of the results that have one, by index."""

    shape, dtype = (), BOOL

    def __init__(self, given: dict[int, Value]) -> None:
        self.given = given
        self.found: dict[int, Value] | None = None  # The operands', once one is asked for.

    @property
    def stored_array(self) -> Any:
        """An array on the device where the work is."""
        first = next(iter(self.given.values()))
        return getattr(first, "stored_array", first)

    def __add__(self, other: Cotangents) -> Cotangents:
        shared = self.given.keys() & other.given.keys()
        sums = {index: add(self.given[index], other.given[index]) for index in sorted(shared)}
        return Cotangents(self.given | other.given | sums)


@operation
class Attach(Composite):
    """(tie, result) -> that result, whose gradient goes to the tie."""

    index: int
    saves = Saves.NOTHING

    def expand(self, token: Any, result: Any) -> Value:
        return result

    def vjp(self, wrt: int, gy: Any, y: Any, *operands: Any) -> Value | None:
        return None if wrt else Cotangents({self.index: _by_value(gy)})


class Knot(Composite):
    """Stands on the tape for an operation with several results. Its value says nothing."""

    def infer(self, *operands: Any) -> Spec:
        return _TOKEN

    def expand(self, *operands: Any) -> Value:
        return ops.full((), 0, operands[0], _TOKEN.dtype)


@operation
class AttachAll(Composite):
    """(x, *others) -> a copy of `x`, with the others behind it on the tape.

    A compiled loop is one step of the tape. This makes the plain loop act as one too: no result
    lies on the way to another, and `unchain_backward` on any cuts them all.
    """

    saves = Saves.NOTHING

    def infer(self, x: Any, *others: Any) -> Spec:
        return Spec(x.shape, x.dtype)

    def expand(self, x: Any, *others: Any) -> Value:
        return Cast(x.dtype)(x)

    def vjp(self, wrt: int, gy: Any, y: Any, *operands: Any) -> Value | None:
        return None if wrt else _by_value(gy)


@operation
class Tie(Knot):
    """Takes a scan's operands, then what was saved for its gradient."""

    scan: Scan
    needs: tuple[bool, ...]
    """Which operands need a gradient."""
    sized = ("scan",)

    def expand(self, *operands: Any) -> Value:
        return ops.full((), 0, operands[self.needs.index(True)], _TOKEN.dtype)

    def forward(self, operands: Sequence[Value]) -> _Forward:
        scan = self.scan
        types = tuple(scan.step_types(operands[: len(self.needs)]))
        return _forward(scan.body, scan.carries, scan.is_lean, self.needs, types)

    def vjp(self, wrt: int, gy: Any, y: Any, *operands: Any) -> Value | None:
        if gy.found is None:
            gy.found = _Backward(self, operands, gy.given).gradients()
        return gy.found.get(wrt)


def untied(graph: Graph, is_body: bool = False) -> Graph:
    """Return a graph without all that its scans do for the sake of a gradient."""
    if not is_body and not any(isinstance(node.op, Scan | AttachAll) for node in graph.nodes):
        return graph
    copies = {node: node for node in graph.inputs}
    for node in graph.nodes:
        if isinstance(node.op, Attach) or (is_body and isinstance(node.op, StopGradient)):
            copies[node] = copies[node.inputs[-1]]
        elif isinstance(node.op, AttachAll):
            copies[node] = copies[node.inputs[0]]
        elif isinstance(node.op, Scan):
            body = Body.of(untied(node.op.graph(node.inputs), True))
            operands = [copies[x] for x in node.inputs]
            copies[node] = Node(replace(node.op, body=body), operands, node.site)
        else:
            copied([node], copies)
    return without_dead_results(graph.copied(copies))


class _Step(NamedTuple):
    """The gradient of one step. It reads the forward step's own nodes."""

    seeds: dict[int, Node]
    found: dict[int, Node]
    """By the positions of the inputs."""
    work: frozenset[Node]
    """The operations that it goes back through."""


class _Forward:
    """A step that also gives the values that its gradient reads, after its own results."""

    def __init__(
        self, body: Body, carries: int, is_lean: bool, needs: Sequence[bool], types: Sequence[Spec]
    ) -> None:
        self.carries, self._steps = carries, dict[frozenset[int], _Step]()
        self.graph = plain = autodiff.with_gradients_defined(body.graph(*types))
        self.needing = set(itertools.compress(plain.inputs, needs))
        while True:  # A carry needs a gradient once its next value does.
            self.needing = autodiff.needing_gradients(plain, self.needing)
            pairs = zip(plain.inputs[:carries], plain.outputs, strict=False)
            if not (more := {x for x, y in pairs if y in self.needing} - self.needing):
                break
            self.needing |= more
        self.saved: list[Node] = []
        # A second derivative starts from the saved values too, and may read others.
        while missing := self._missing(is_lean):
            self.saved += missing
            self.graph = replace(plain, outputs=(*plain.outputs, *self.saved))
        self.body = Body.of(self.graph)

    def step(self, seeded: frozenset[int]) -> _Step:
        """Return the gradient that starts from these outputs."""
        if seeded not in self._steps:
            graph = self.graph
            seeds = {index: Node(Input(graph.outputs[index].spec)) for index in sorted(seeded)}
            found = autodiff.gradients(graph, self.needing, seeds)
            self._steps[seeded] = _Step(
                seeds,
                {position: found[x] for position, x in enumerate(graph.inputs) if x in found},
                frozenset(node for node in found if node.inputs),
            )
        return self._steps[seeded]

    def reads(self, step: _Step) -> set[Node]:
        own = set(self.graph.nodes)
        nodes = [node for node in ancestry(step.found.values()) if node not in own]
        return {x for node in nodes for x in node.inputs if x in own}

    def _missing(self, is_lean: bool) -> list[Node]:
        """Return the values that have to be saved, and are not yet."""
        graph = self.graph
        reads = self.reads(self.step(frozenset(range(len(graph.outputs)))))
        if is_lean:
            behind = set(ancestry(reads))
            return [x for x in graph.inputs[: self.carries] if x in behind and x not in self.saved]
        # The operands are at hand, but may have been written to. So only views of them will do.
        viewed, exact = set(graph.inputs[self.carries :]), set(self.saved)
        for node in reversed(graph.nodes):
            is_view = node.op.kind is Kind.VIEW and not isinstance(node.op, Slice)
            if node in reads and (is_view or node.op.is_recomputed):
                reads.update(node.inputs)
        missing, inputs = [], set(graph.inputs)
        for node in graph.nodes:
            kind = node.op.kind
            is_cheap = kind in (Kind.VIEW, Kind.SOURCE) and node not in inputs
            is_cheap |= kind is Kind.ELEMENTWISE and not node.op.costly  # type: ignore[attr-defined]
            if node in viewed or (kind is Kind.VIEW and node.inputs[0] in viewed):
                viewed.add(node)
            elif (is_cheap or node.op.is_recomputed) and exact.issuperset(node.inputs):
                exact.add(node)
            elif node in reads and node not in exact:
                missing.append(node)
                exact.add(node)
        return missing


_forward = functools.lru_cache(maxsize=256)(_Forward)


class _Backward:
    """Goes back through all the steps, from the gradients that are `given`."""

    def __init__(self, tie: Tie, values: Sequence[Value], given: dict[int, Value]) -> None:
        self.scan, self.forward = scan, forward = tie.scan, tie.forward(values)
        self.needs, first, count = tie.needs, len(tie.needs), len(scan.body.outputs)
        end = first + len(forward.saved)
        self.operands, self.saved, self.copies = values[:first], values[first:end], values[end:]
        self.is_taped = any(type(x) is Node or hasattr(x, "requires_grad") for x in values)
        if self.is_taped:  # The gradient will have one too, which passes through what was saved.
            token = tie(*values)
            self.saved = [
                Attach(index)(token, stack) if node in forward.needing else stack
                for index, node, stack in zip(itertools.count(count), forward.saved, self.saved)
            ]
        self.flowing = {index: gy for index, gy in given.items() if index < scan.carries}
        self.stacks = {index: gy for index, gy in given.items() if index >= scan.carries}
        self.like = next(iter(given.values()))

    def _step(self, live: frozenset[int]) -> _Step:
        return self.forward.step(live.union(self.stacks))

    def _after(self, live: frozenset[int]) -> frozenset[int]:
        """Return the carries that have a gradient one step further back."""
        return frozenset(index for index in self._step(live).found if index < self.scan.carries)

    def gradients(self) -> dict[int, Value]:
        """Return the operands' gradients, by position. One that no step reaches is left out."""
        scan, history = self.scan, [frozenset(self.flowing)]
        while (live := self._after(history[-1])) not in history and len(history) <= scan.length:
            history.append(live)
        start = history.index(live) if live in history else len(history) - 1
        steady = frozenset[int]().union(*history[start:])
        # Zeros may stand for gradients only if they pass through no more operations, where they
        # could meet an infinity. Otherwise the last steps go one at a time.
        alone = min(start, scan.length)
        while alone and history[alone - 1] <= steady:
            if self._step(history[alone - 1]).work != self._step(steady).work:
                break
            alone -= 1
        pieces = [(history[done], done, done + 1) for done in range(alone)]
        pieces += [(steady, alone, scan.length)] * (alone < scan.length)
        parts: dict[int, list[tuple[range, Value]]] = {}
        for live, done, end in pieces:
            steps = (
                range(done, end) if scan.reverse else range(scan.length - end, scan.length - done)
            )
            for position, gradient in self._piece(live, steps).items():
                parts.setdefault(position, []).append((steps, gradient))
        cycle = history[start:]
        last = (
            history[scan.length]
            if scan.length < start
            else cycle[(scan.length - start) % len(cycle)]
        )
        found = {index: self.flowing[index] for index in last}
        return found | {position: self._joined(position, x) for position, x in parts.items()}

    def _joined(self, position: int, parts: list[tuple[range, Value]]) -> Value:
        shape, gradients = self.operands[position].shape, [gradient for _, gradient in parts]
        if position >= self.scan.carries + self.scan.sliced or gradients[0].shape == shape:
            return functools.reduce(add, gradients)
        boxes = tuple([(steps, *whole_box(shape[1:])) for steps, _ in parts])
        return Assemble(shape, boxes)(*gradients)

    def _piece(self, live: frozenset[int], steps: range) -> dict[int, Value]:
        """Go back through some steps. Return what they add to the gradients that do not flow."""
        scan, step = self.scan, self._step(live)
        loop = Loop(len(steps), not scan.reverse, scan.is_lean)
        first_whole, inputs = scan.carries + scan.sliced, self.forward.graph.inputs

        def operand(position: int, value: Value) -> Node:
            if position >= first_whole:
                return loop.add_whole(value)
            is_all = len(steps) == scan.length
            return loop.add_sliced(
                value if is_all else ops.slice_axis(value, 0, steps[0], steps.stop)
            )

        def zeros(node: Node) -> Value:
            return ops.full(node.shape, 0, self.like, node.dtype)

        flowing = sorted(live | self._after(live))
        known: dict[Node, Node] = {}
        for index in flowing:
            carry = loop.add_carry(
                self.flowing[index] if index in self.flowing else zeros(inputs[index])
            )
            known[step.seeds.get(index, carry)] = carry
        known |= {step.seeds[index]: operand(0, gy) for index, gy in sorted(self.stacks.items())}
        known |= self._forward_values(step, operand)
        own = set(self.forward.graph.nodes)
        copied([node for node in ancestry(step.found.values()) if node not in own], known)
        found = {position: known[gx] for position, gx in step.found.items()}
        loop.nexts = [found.get(index) or ops.zeros_like(inputs[index]) for index in flowing]
        summed = [position for position in found if position >= first_whole]
        stacked = [position for position in found if scan.carries <= position < first_whole]
        loop.nexts += [loop.add_carry(zeros(inputs[i])) + found[i] for i in summed]
        loop.ys = [found[position] for position in stacked]
        positions = [*flowing, *summed, *stacked]
        results = run(loop.replacing({}), self.is_taped) if positions else []
        gradients = dict(zip(positions, results, strict=True))
        reached = self._after(live)
        self.flowing = {index: gradients[index] for index in reached}
        return {position: gradients[position] for position in (*summed, *stacked)}

    def _forward_values(self, step: _Step, operand: Any) -> dict[Node, Node]:
        """Return what stands, in the gradient's step, for the forward values that it reads."""
        graph, carries = self.forward.graph, self.scan.carries
        saved = dict(zip(self.forward.saved, self.saved, strict=True))
        positions = {node: position for position, node in enumerate(graph.inputs)}

        def views(values: Sequence[Value]) -> dict[Node, Node]:
            made = {
                x: operand(positions[x], value)
                for x, value in zip(graph.inputs[carries:], values, strict=True)
            }
            for node in graph.nodes:
                if node.op.kind is Kind.VIEW and node.inputs[0] in made:
                    copied([node], made)
            return made

        present = views(self.operands[carries:])
        made = views(self.copies) if self.copies else dict(present)
        made |= {node: operand(0, stack) for node, stack in saved.items()}
        reads, needed = self.forward.reads(step), set[Node]()
        stack = list(reads - present.keys())
        while stack:
            if (node := stack.pop()) not in made and node not in needed:
                needed.add(node)
                stack += node.inputs
        copied([node for node in graph.nodes if node in needed], made)
        return made | present
