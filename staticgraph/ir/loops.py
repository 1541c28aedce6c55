"""A scan taken apart, for the code that builds or changes one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from staticgraph.errors import Site
from staticgraph.ir import ops
from staticgraph.ir.body import Body
from staticgraph.ir.graph import Graph, Node, ancestry
from staticgraph.ir.op import Kind, bind
from staticgraph.ir.scan import Result, Scan, Several
from staticgraph.ir.sizes import fixed
from staticgraph.ir.sources import Input
from staticgraph.ir.spec import Spec, Value


@dataclass
class Loop:
    """Keys, `nexts`, `ys` and `effects` are nodes of one step. The rest are values outside it."""

    length: Any
    reverse: bool = False
    is_lean: bool = False
    carried: dict[Node, Value] = field(default_factory=dict)
    sliced: dict[Node, Value] = field(default_factory=dict)
    whole: dict[Node, Value] = field(default_factory=dict)
    nexts: list[Node] = field(default_factory=list)
    ys: list[Node] = field(default_factory=list)
    effects: list[Node] = field(default_factory=list)
    site: Site | None = None

    @classmethod
    def of(cls, scan: Scan, operands: Sequence[Value], site: Site | None = None) -> Loop:
        graph, carries, end = scan.graph(operands), scan.carries, scan.carries + scan.sliced
        pairs = list(zip(graph.inputs, operands, strict=True))
        return cls(
            scan.length, scan.reverse, scan.is_lean,
            dict(pairs[:carries]), dict(pairs[carries:end]), dict(pairs[end:]),
            [*graph.outputs[:carries]], [*graph.outputs[carries:]], [*graph.effects], site,
        )  # fmt: skip

    @property
    def operands(self) -> dict[Node, Value]:
        return self.carried | self.sliced | self.whole

    def graph(self) -> Graph:
        return Graph((*self.operands,), (*self.nexts, *self.ys), effects=(*self.effects,))

    def scan(self) -> Scan:
        counts = len(self.carried), len(self.sliced)
        return Scan(self.length, Body.of(self.graph()), *counts, self.reverse, self.is_lean)

    def add_carry(self, first: Value) -> Node:
        """The caller appends its next value to `nexts`."""
        self.carried[node := Node(Input(Spec(first.shape, first.dtype)))] = first
        return node

    def add_sliced(self, xs: Value) -> Node:
        self.sliced[node := Node(Input(Spec(xs.shape[1:], xs.dtype)))] = xs
        return node

    def add_whole(self, value: Value) -> Node:
        self.whole[node := Node(Input(Spec(value.shape, value.dtype)))] = value
        return node

    def with_graph(self, graph: Graph) -> Loop:
        """Return this loop with another step on the same inputs."""
        count = len(self.carried)
        nexts, ys = [*graph.outputs[:count]], [*graph.outputs[count:]]
        return replace(self, nexts=nexts, ys=ys, effects=[*graph.effects])

    def replacing(self, replacements: Mapping[Node, Node]) -> Loop:
        """Return this loop with some nodes replaced, and without operands that it does not read."""
        graph = self.graph()
        copies = copied(graph.nodes, {node: node for node in graph.inputs} | dict(replacements))
        graph = graph.with_roots(copies.__getitem__)
        loop, read = self.with_graph(graph), set(ancestry(graph.roots))
        loop.sliced = {node: x for node, x in self.sliced.items() if node in read}
        loop.whole = {node: x for node, x in self.whole.items() if node in read}
        return loop

    def depending_on(self, inputs: Iterable[Node]) -> set[Node]:
        found = set(inputs)
        for node in self.graph().nodes:
            if not found.isdisjoint(node.inputs):
                found.add(node)
        return found

    def bind(self) -> list[Value]:
        """Run or record it, with no gradient, and return its results."""
        scan, operands = self.scan(), list(self.operands.values())
        whole = bind(scan, *operands)
        return [Result(*pair)(whole) for pair in enumerate(scan.results(operands))]


def copied(nodes: Iterable[Node], copies: dict[Node, Node]) -> dict[Node, Node]:
    """Add to `copies` the nodes that it lacks, each on its operands' copies."""
    for node in nodes:
        if node not in copies:
            copies[node] = Node(node.op, [copies[x] for x in node.inputs], node.site, node.spec)
    return copies


def with_invariants_outside(loop: Loop) -> Loop:
    """Compute once, before the loop, what each step would compute from its whole operands."""
    graph = loop.graph()
    invariant = loop.depending_on(loop.whole) - loop.depending_on([*loop.carried, *loop.sliced])
    # Views cost nothing, and would have to be copied to be an operand.
    work = [n for n in graph.nodes if n in invariant and n.inputs and n.op.kind is not Kind.VIEW]
    if not work:
        return loop
    values, like = dict(loop.whole), next(iter(loop.whole.values()))
    for node in ancestry(work):
        if node not in values:
            values[node] = bind(node.op, *[values[x] for x in node.inputs] or [like])
    # An effect's node stays, since nothing outside would keep its copy alive.
    moved = [node for node in work if not isinstance(node.op, Several)]
    loop = replace(loop, whole=dict(loop.whole))
    lasting = set(loop.effects)
    replacements = {node: loop.add_whole(values[node]) for node in moved}
    kept = copied(ancestry(lasting & replacements.keys()), {node: node for node in graph.inputs})
    loop.effects = [kept.get(node, node) for node in loop.effects]
    return loop.replacing(replacements)


def unrolled(loop: Loop) -> tuple[list[Node], list[Node]]:
    """Return the results of a loop in a graph, and its effects, with each step written out."""
    graph, carries = loop.graph(), list(loop.carried.values())
    rows: list[list[Node]] = []
    effects: list[Node] = []
    for t in range(fixed(loop.length))[:: -1 if loop.reverse else 1]:
        given = dict(zip(loop.carried, carries, strict=True)) | loop.whole
        for node, xs in loop.sliced.items():
            given[node] = ops.reshape(ops.slice_axis(xs, 0, t, t + 1), node.shape)
        copies = copied(graph.nodes, given)
        carries = [copies[node] for node in loop.nexts]
        rows.append([ops.reshape(copies[y], (1, *y.shape)) for y in loop.ys])
        effects += [copies[node] for node in loop.effects]
    rows = rows[:: -1 if loop.reverse else 1]
    stacks = [
        ops.concat([row[i] for row in rows], 0) if rows else ops.full((0, *y.shape), 0, y)
        for i, y in enumerate(loop.ys)
    ]
    return carries + stacks, effects


Change = Callable[[Node, Loop], tuple[Mapping[int, Node] | Sequence[Node], Sequence[Node]]]
"""Takes a scan's node and its loop. Returns the values of its results, and its effects."""


def with_loops_changed(graph: Graph, change: Change) -> Graph:
    if not any(node.op.kind is Kind.LOOP for node in graph.nodes):
        return graph
    copies = {node: node for node in graph.inputs}
    results: dict[Node, Any] = {}
    effects: dict[Node, Sequence[Node]] = {}
    for node in graph.nodes:
        if isinstance(node.op, Scan):
            loop = Loop.of(node.op, [copies[x] for x in node.inputs], node.site)
            results[node], effects[node] = change(node, loop)
        elif isinstance(node.op, Result) and node.inputs[0] in results:
            copies[node] = results[node.inputs[0]][node.op.index]
        else:
            copied([node], copies)
    lasting = [copies[node] for node in graph.effects if node not in results]
    lasting += [node for made in effects.values() for node in made]
    changed = replace(graph, effects=()).with_roots(copies.__getitem__)
    return replace(changed, effects=tuple(lasting))


def bound(loop: Loop) -> tuple[list[Node], list[Node]]:
    """Return the results of a loop in a graph, and its node if that has effects."""
    operands = list(loop.operands.values())
    scan = Node(loop.scan(), operands, loop.site)
    count = len(loop.nexts) + len(loop.ys)
    return [Result.of(scan, index)(scan) for index in range(count)], [scan] * bool(loop.effects)


def pruned(loop: Loop, wanted: Collection[int]) -> tuple[Loop, list[int]]:
    """Return a loop with the results and effects that are wanted, and which results it has."""
    count, outputs = len(loop.carried), [*loop.nexts, *loop.ys]
    kept, read = set(wanted), set[Node]()
    while True:
        read.update(ancestry([*[outputs[index] for index in kept], *loop.effects]))
        more = {index for index, node in enumerate(loop.carried) if node in read} - kept
        if not more:
            break
        kept |= more
    carried = {node: x for index, (node, x) in enumerate(loop.carried.items()) if index in kept}
    order = sorted(kept)
    nexts, ys = ([outputs[i] for i in order if (i < count) == is_carry] for is_carry in (1, 0))
    return replace(loop, carried=carried, nexts=nexts, ys=ys).replacing({}), order


def without_dead_results(graph: Graph) -> Graph:
    """Drop what scans compute for nobody, such as the values for a gradient that is not taken."""
    if not any(node.op.kind is Kind.LOOP for node in graph.nodes):
        return graph
    live = set(graph.roots)
    wanted: dict[Node, set[int]] = {}
    for node in reversed(graph.nodes):
        if node not in live:
            continue
        if isinstance(node.op, Result):
            wanted.setdefault(node.inputs[0], set()).add(node.op.index)
        if isinstance(node.op, Scan):
            loop = _lean_inside(Loop.of(node.op, node.inputs), wanted.setdefault(node, set()))[0]
            live.update(loop.operands.values())
        else:
            live.update(node.inputs)

    def change(node: Node, loop: Loop) -> Any:
        # Dead nodes may still name a result that is dropped, and get the old one.
        results = dict(enumerate(bound(loop)[0]))
        if node not in live:
            return results, ()
        loop, kept = _lean_inside(loop, wanted[node])
        made, effects = bound(loop)
        return results | dict(zip(kept, made, strict=True)), effects

    return with_loops_changed(graph, change)


def _lean_inside(loop: Loop, wanted: Collection[int]) -> tuple[Loop, list[int]]:
    loop, kept = pruned(loop, wanted)
    return loop.with_graph(without_dead_results(loop.graph())).replacing({}), kept
