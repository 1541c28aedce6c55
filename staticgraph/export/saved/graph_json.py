"""A frozen model's graph as JSON values, and back. Nothing that is read is trusted."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from staticgraph.capture.export import Foreign
from staticgraph.errors import InvalidType, Site, refusal
from staticgraph.export.frozen import Frozen, label_of
from staticgraph.export.saved import vocabulary
from staticgraph.export.saved.vocabulary import Malformed, check, fields, integer, items, text
from staticgraph.ir import Array, Composite, Graph, Kind, Node, Spec
from staticgraph.ir.composite import expansion
from staticgraph.ir.movement import Assemble, Window
from staticgraph.ir.printing import format_bytes
from staticgraph.ir.sources import Input

MAX_NODES = 200_000
MAX_ELEMENTS = 2**40
MAX_NESTING = 8
_SEQUENCES = {"tuple": tuple, "list": list}


class TooLarge(Malformed):
    """Running a graph would take more memory than its reader allows."""


def _primitives_of(graph: Graph) -> Graph:
    """Return `graph` with each composite replaced by what it stands for."""
    checks: list[Node] = []

    def copy(part: Graph, inputs: Iterable[Node], site: Site | None) -> dict[Node, Node]:
        made = dict(zip(part.inputs, inputs, strict=True))
        for node in part.nodes:
            if node in made:
                continue
            operands = [made[source] for source in node.inputs]
            if isinstance(node.op, Composite):
                inner = expansion(node.op, *[x.spec for x in operands])
                made[node] = copy(inner, operands, node.site or site)[inner.outputs[0]]
            else:
                made[node] = Node(node.op, operands, node.site or site, node.spec)
                if node.op.kind is Kind.CHECK:
                    checks.append(made[node])
        return made

    flat = graph.with_roots(copy(graph, graph.inputs, None).__getitem__)
    return Graph(flat.inputs, flat.outputs, flat.writes, tuple(checks))


def encode(model: Frozen) -> dict[str, Any]:
    graph = _primitives_of(model.graph)
    numbers = {node: number for number, node in enumerate(graph.inputs)}
    nodes: list[Any] = []
    for node in graph.nodes:
        if node not in numbers:
            numbers[node] = len(graph.inputs) + len(nodes)
            nodes.append(_encoded_node(node, [numbers[source] for source in node.inputs]))
    inputs = [
        {
            "name": "".join(filter(str.isprintable, label_of(node)))[: vocabulary.MAX_TEXT],
            "dtype": node.dtype.name,
            "shape": list(map(int, node.shape)),
            "stored": node in model.weights,
        }
        for node in graph.inputs
    ]
    return {
        "inputs": inputs,
        "nodes": nodes,
        "outputs": [numbers[node] for node in graph.outputs],
        "writes": [[numbers[target], numbers[value]] for target, value in graph.writes],
        "results": _encoded_results(model.results),
    }


def _encoded_node(node: Node, operands: list[int]) -> list[Any]:
    op = node.op
    if type(op) not in vocabulary.NAMES:
        raise refusal(
            f"{op.call.name if isinstance(op, Foreign) else op.name} cannot be saved.",
            cause="it runs Python code, and a saved schedule holds none.",
            fix="write it with staticgraph's other functions, or apply it outside the model.",
            site=node.site,
        )
    if isinstance(op, Window):  # A move past the end of an axis is never made.
        sizes = node.inputs[0].shape[-len(op.window) :]
        strides, dilations = (tuple(map(min, x, sizes)) for x in (op.strides, op.dilations))
        op = replace(op, strides=strides, dilations=dilations)
    name = vocabulary.NAMES[type(op)]
    settings = vocabulary.WORDS[name].settings
    return [name, operands, {key: kind.write(getattr(op, key)) for key, kind in settings.items()}]


def _encoded_results(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {"dict": [[key, _encoded_results(value)] for key, value in tree.items()]}
    if isinstance(tree, list | tuple):
        return {"list" if isinstance(tree, list) else "tuple": list(map(_encoded_results, tree))}
    return tree


def decode(header: Any, stored: Callable[[Spec], Array], max_bytes: float) -> Frozen:
    """Check and build a graph. `stored` gives the contents of each stored input in turn."""
    inputs, nodes, outputs, writes, results = fields(
        header, "inputs", "nodes", "outputs", "writes", "results"
    )
    values: list[Node] = []
    kept = []
    for entry in items(inputs, MAX_NODES):
        name, dtype, shape, is_stored = fields(entry, "name", "dtype", "shape", "stored")
        check(type(is_stored) is bool, "stored is true or false")
        spec = Spec(vocabulary.sizes(shape), vocabulary.dtype(dtype))
        values.append(_bounded(Node(Input(spec, text(name)))))
        kept += values[-1:] if is_stored else []
    overlaps = vocabulary.Overlaps()
    for entry in items(nodes, MAX_NODES):
        try:
            values.append(_bounded(_decoded_node(entry, values, overlaps)))
        except (ValueError, IndexError, InvalidType) as error:
            reason = error.actual if isinstance(error, InvalidType) else error
            raise Malformed(f"value {len(values)} is invalid: {reason}") from None

    def value(number: Any, count: int = len(values)) -> Node:
        return values[integer(number, 0, count - 1)]

    pairs = (items(pair, 2, 2) for pair in items(writes, len(inputs)))
    graph = Graph(
        tuple(values[: len(inputs)]),
        tuple(map(value, items(outputs, MAX_NODES, 1))),
        tuple([(value(target, len(inputs)), value(new)) for target, new in pairs]),
        tuple([node for node in values if node.op.kind is Kind.CHECK]),
    )
    check(len(dict(graph.writes)) == len(graph.writes), "an input is overwritten twice")
    check(all(a.spec == b.spec for a, b in graph.writes), "a write changes an input's type")
    structure = _decoded_results(results, len(outputs), MAX_NESTING)
    if (needed := _peak_bytes(graph)) > max_bytes:
        raise TooLarge(f"its values take {format_bytes(needed)} at once")
    return Frozen(graph, {node: stored(node.spec) for node in kept}, structure)


def _decoded_node(entry: Any, values: list[Node], overlaps: vocabulary.Overlaps) -> Node:
    name, numbers, settings = items(entry, 3, 3)
    check(text(name) in vocabulary.WORDS, f"there is no operation named {name!r}")
    word = vocabulary.WORDS[name]
    most, least = (MAX_NODES, 1) if word.operands is None else (word.operands,) * 2
    operands = [values[integer(n, 0, len(values) - 1)] for n in items(numbers, most, least)]
    given = zip(word.settings.items(), fields(settings, *word.settings), strict=True)
    op = word.operation(**{key: kind.read(value) for (key, kind), value in given})
    vocabulary.check_operands(op, operands)
    node = Node(op, operands)
    if isinstance(op, Assemble):
        overlaps.check(op.boxes)
    return node


def _bounded(node: Node) -> Node:
    check(node.ndim <= vocabulary.MAX_RANK, f"a value has over {vocabulary.MAX_RANK} axes")
    # An empty axis must not hide others so long that a stride would overflow.
    count = math.prod(max(size, 1) for size in node.shape)
    check(count <= MAX_ELEMENTS, f"a value has over {MAX_ELEMENTS} elements")
    return node


def _decoded_results(tree: Any, count: int, depth: int) -> Any:
    if type(tree) is not dict:
        return None if tree is None else integer(tree, 0, count - 1)
    check(depth and len(tree) == 1, f"results are nested over {MAX_NESTING} deep, or malformed")
    ((kind, branches),) = tree.items()
    if kind in _SEQUENCES:
        parts = (_decoded_results(x, count, depth - 1) for x in items(branches, MAX_NODES))
        return _SEQUENCES[kind](parts)
    check(kind == "dict", "results are nested in tuples, lists and dictionaries")
    pairs = [items(pair, 2, 2) for pair in items(branches, MAX_NODES)]
    check(all(type(key) in (str, int) for key, _ in pairs), "a key is a string or an integer")
    return {key: _decoded_results(x, count, depth - 1) for key, x in pairs}


def _peak_bytes(graph: Graph) -> int:
    """Return the most memory in use if each value is stored from its birth to its last use.

    Windows that kernels read in place count as nothing, and their operands last as long.
    """
    order = {node: index for index, node in enumerate(graph.nodes)}
    lasting = {*graph.inputs, *graph.roots}
    ends: dict[Node, int] = {}
    changes = [0] * (len(order) + 2)
    for node in reversed(graph.nodes):
        uses = (ends[x] if isinstance(x.op, Window) else order[x] for x in graph.users[node])
        ends[node] = len(order) if node in lasting else max(uses)
        in_place = all(x.op.kind in (Kind.CONTRACTION, Kind.REDUCTION) for x in graph.users[node])
        if not (isinstance(node.op, Window) and in_place):
            changes[order[node]] += node.spec.nbytes
            changes[ends[node] + 1] -= node.spec.nbytes
    return max(itertools.accumulate(changes)) + sum(node.spec.nbytes for node in graph.outputs)
