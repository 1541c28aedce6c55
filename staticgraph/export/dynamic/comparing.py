"""Compares what a model does at one size with what it does at another."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from staticgraph.capture.export import Call, Foreign
from staticgraph.errors import Site
from staticgraph.export.frozen import Frozen, label_of
from staticgraph.ir import Array, Graph, Kind, Node, Shape, ops
from staticgraph.ir.boxes import Box
from staticgraph.ir.elementwise import Cast
from staticgraph.ir.loops import Loop, bound, unrolled, with_loops_changed
from staticgraph.ir.movement import Assemble, Broadcast, Reshape, Slice, Transpose
from staticgraph.ir.numbering import split_op
from staticgraph.ir.reductions import Contract, Reduction
from staticgraph.ir.scan import Result, Scan
from staticgraph.ir.sources import Constant, Iota


def with_computed_arrays(model: Frozen) -> Frozen:
    """Compute what NumPy's `full` and `arange` gave, so that its shape can follow a size."""
    graph, nodes, weights = model.graph, {}, {}  # type: ignore[var-annotated]
    state = {target for target, _ in graph.writes}
    for node in graph.nodes:
        site = node.site or next((user.site for user in graph.users[node]), None)
        is_made = node in model.weights and not label_of(node) and node not in state
        if is_made and (computed := _computed(model.weights[node], site)) is not None:
            nodes[node] = computed
            continue
        nodes[node] = Node(node.op, [nodes[source] for source in node.inputs], site, node.spec)
        if node in model.weights:
            weights[nodes[node]] = model.weights[node]
    new = graph.copied(nodes)
    pairs = zip(graph.inputs, new.inputs, strict=True)
    inputs = tuple([x for old, x in pairs if old not in model.weights or x in weights])
    return Frozen(Graph(inputs, new.outputs, new.writes, new.effects), weights, model.results)


def _computed(array: Array, site: Site | None) -> Node | None:
    flat = array.reshape(-1)
    bits = flat.view(f"u{array.itemsize}")
    if not array.size or bits.min() == bits.max():
        return Node(Constant.of(flat[0] if array.size else 0, array.dtype, array.shape), (), site)
    is_likely = array.dtype.kind != "b" and (flat[0], flat[1]) == (0, 1)
    if is_likely and np.array_equal(flat, np.arange(array.size).astype(array.dtype)):
        return ops.reshape(Node(Iota(array.size, array.dtype), (), site), array.shape)
    return None


class Comparison:
    """Gives equal keys to models that are alike. `identify` tells foreign calls apart."""

    def __init__(self, example: Frozen, identify: Callable[[Call], Hashable]) -> None:
        self._identify = identify
        self._weights = {id(x): (x, _digest(x)) for n, x in example.weights.items() if label_of(n)}

    def _origins(self, model: Frozen) -> dict[Node, Any]:
        """Return a key for each value that no built-in operation computes."""
        keys: dict[Node, Any] = {node: number for number, node in enumerate(model.arguments)}
        for node, array in model.weights.items():
            _, digest = self._weights.get(id(array)) or (array, _digest(array))
            keys[node] = label_of(node), node.spec, digest
        for node in model.graph.nodes:
            if isinstance(node.op, Foreign):
                keys[node] = self._identify(node.op.call), node.op.index, node.ndim, node.dtype
        return keys

    def structure(self, model: Frozen) -> tuple[Any, ...]:
        """Return an entry for each node, without its numbers, and one for the graph's roots."""
        graph, origins = model.graph, self._origins(model)
        places = {node: place for place, node in enumerate(graph.nodes)}
        entries = [
            (
                origins[node] if node in origins else split_op(node.op)[0],
                *map(places.get, node.inputs),
            )
            for node in graph.nodes
        ]
        ends = [*graph.roots, *[target for target, _ in graph.writes]]
        return (*entries, (repr(model.results), *map(places.get, ends)))

    def first_difference(self, a: Frozen, b: Frozen) -> tuple[Site | None, bool]:
        """Return the line at which they part, and whether an array's contents are the cause."""
        rows = itertools.zip_longest(*map(self.structure, (a, b)), a.graph.nodes, b.graph.nodes)
        differing = [(x, y) for ours, theirs, x, y in rows if ours != theirs]
        pairs = zip(a.graph.nodes, b.graph.nodes, strict=False)
        differing += [(x, y) for x, y in pairs if split_op(x.op)[1] != split_op(y.op)[1]]
        x, y = differing[0] if differing else (None, None)
        site = next((node.site for node in (x, y) if node and node.site), None)
        return site, any(n in m.weights and not label_of(n) for n, m in ((x, a), (y, b)) if n)

    def give_same_elements(self, a: Frozen, b: Frozen) -> bool:
        """Tell whether they differ only in steps that move nothing, as many do at a size of 1."""
        numbers: dict[Any, int] = {}

        def results(model: Frozen) -> Any:
            model = model.with_graph(with_loops_changed(model.graph, _unrolled_if_single))
            values = _Values(model.graph, self._origins(model), numbers)
            checks = {values[x] for x in model.graph.effects if x.op.kind is Kind.CHECK}
            writes = {(values[old], values[new]) for old, new in model.graph.writes}
            return [values[y] for y in model.graph.outputs], checks, writes, model.results

        return results(a) == results(b)


def _unrolled_if_single(node: Node, loop: Loop) -> tuple[list[Node], list[Node]]:
    """A single step is recorded as it is."""
    loop = loop.with_graph(with_loops_changed(loop.graph(), _unrolled_if_single))
    return unrolled(loop) if loop.length == 1 else bound(loop)


def _digest(array: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


class _Values(dict[Node, int]):
    """Value numbering: nodes of one number hold the same elements in C order, in any shape."""

    def __init__(self, graph: Graph, origins: dict[Node, Any], numbers: dict[Any, int]) -> None:
        self._fills: dict[Node, bytes] = {}
        self._numbers = numbers
        for node in graph.nodes:
            if (source := _same_elements(node)) is not None:
                self[node] = self[source]
                if source in self._fills:
                    self._fills[node] = self._fills[source]
            else:
                key = (node.dtype, node.size, self._key(node, origins) if node.size else None)
                self[node] = numbers.setdefault(key, len(numbers))

    def _key(self, node: Node, origins: dict[Node, Any]) -> Any:
        op, operands = node.op, [(self[x], x.shape) for x in node.inputs]
        if node in origins:
            return origins[node], *operands
        match op:
            case Constant(bits):
                return self._fills.setdefault(node, bits)
            case Scan(length, _, carries, sliced, reverse):
                body = op.graph(node.inputs)
                inputs = {
                    x: ("carry", i, self[outer])
                    if i < carries
                    else (i < carries + sliced, self[outer])
                    for i, (x, outer) in enumerate(zip(body.inputs, node.inputs, strict=True))
                }
                values = _Values(body, inputs, self._numbers)
                return Scan, length, reverse, carries, *[values[y] for y in body.outputs]
            case Result(index):
                return Result, index, self[node.inputs[0]]
            case Iota(1):
                return self._fills.setdefault(node, bytes(node.dtype.itemsize))
            case Broadcast() if node.inputs[0] in self._fills:
                return self._fills.setdefault(node, self._fills[node.inputs[0]])
            case Assemble(shape, boxes, fill):
                parts = zip(boxes, node.inputs, strict=True)
                return shape, repr(fill), *[(box, self[x]) for box, x in parts if x.size]
            case Reduction(axes):
                sizes = enumerate(node.inputs[0].shape)
                return type(op), self[node.inputs[0]], *[(n, i in axes) for i, n in sizes if n != 1]
            case Contract(left, right, result):
                shapes = node.inputs[0].shape + node.inputs[1].shape
                kept = {c: size for c, size in zip(left + right, shapes, strict=True) if size != 1}
                order = list(kept)
                letters = [
                    tuple([order.index(c) for c in s if c in kept]) for s in (left, right, result)
                ]
                return *letters, *kept.values(), *[self[x] for x in node.inputs]
        if op.kind is Kind.ELEMENTWISE:
            return op, *[self._fills.get(x) or (self[x], _spread(x, node)) for x in node.inputs]
        return op, *operands


def _spread(x: Node, result: Node) -> Shape:
    """Return an operand's size along each axis of the result that is longer than 1."""
    padded = (1,) * (result.ndim - x.ndim) + x.shape
    return tuple([size for size, whole in zip(padded, result.shape, strict=True) if whole != 1])


def _ascends(box: Box) -> bool:
    return all(indices.step > 0 or len(indices) == 1 for indices in box)


def _same_elements(node: Node) -> Node | None:
    """Return the operand whose elements a node only passes on, in their order."""
    x = next((x for x in node.inputs if x.size == node.size > 0), None)
    match node.op if x is not None else None:
        case Reshape() | Broadcast() | Reduction():
            return x
        case Cast(dtype) if dtype == node.inputs[0].dtype:
            return x
        case Slice(box) if _ascends(box):
            return x
        case Assemble(_, boxes) if all(map(_ascends, boxes)):
            return x
        case Transpose(axes):
            moved = [axis for axis in axes if node.inputs[0].shape[axis] != 1]
            return x if moved == sorted(moved) else None
    return None
