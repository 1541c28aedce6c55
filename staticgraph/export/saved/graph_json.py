"""A frozen model's graph as JSON values, and back. Nothing that is read is trusted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from staticgraph.capture.export import Foreign
from staticgraph.errors import InvalidType, refusal
from staticgraph.export.frozen import Frozen, label_of
from staticgraph.export.inlining import primitives_of
from staticgraph.export.saved import vocabulary
from staticgraph.export.saved.fields import MAX_TEXT, Malformed, check, fields, integer, items, text
from staticgraph.export.saved.limits import Limits, check_shape
from staticgraph.export.saved.sizes import (
    MAX_EXPRESSIONS,
    SizeReader,
    SizeWriter,
    check_product,
    check_size,
)
from staticgraph.ir import Array, Graph, Kind, Node, Spec
from staticgraph.ir.composite import Unexpanded
from staticgraph.ir.movement import Window
from staticgraph.ir.sizes import Undecided, example, is_symbolic
from staticgraph.ir.sources import Input

MAX_NODES = 200_000
MAX_NESTING = 8
_SEQUENCES = {"tuple": tuple, "list": list}


def encode(model: Frozen) -> dict[str, Any]:
    graph, size = primitives_of(model.graph), SizeWriter(model.axes)
    numbers = {node: number for number, node in enumerate(graph.inputs)}
    nodes: list[Any] = []
    for node in graph.nodes:
        if node not in numbers:
            numbers[node] = len(graph.inputs) + len(nodes)
            nodes.append(_encoded_node(node, [numbers[source] for source in node.inputs], size))
    inputs = [
        {
            "name": "".join(filter(str.isprintable, label_of(node)))[:MAX_TEXT],
            "dtype": node.dtype.name,
            "shape": list(map(size, node.shape)),
            "stored": node in model.weights,
        }
        for node in graph.inputs
    ]
    conditions = list(map(size, model.conditions))
    dynamic = {"axes": size.axes, "sizes": size.table, "conditions": conditions}
    return {
        **(dynamic if model.axes else {}),
        "inputs": inputs,
        "nodes": nodes,
        "outputs": [numbers[node] for node in graph.outputs],
        "writes": [[numbers[target], numbers[value]] for target, value in graph.writes],
        "results": _encoded_results(model.results),
    }


def _encoded_node(node: Node, operands: list[int], size: SizeWriter) -> list[Any]:
    op = node.op
    if isinstance(op, Unexpanded):
        raise refusal(
            f"{op.composite.name} cannot be saved with dynamic axes.",
            cause="the number of operations that it stands for depends on a size.",
            fix="give that axis a fixed size in input_shapes.",
            site=node.site,
        )
    if type(op) not in vocabulary.NAMES:
        raise refusal(
            f"{op.call.name if isinstance(op, Foreign) else op.name} cannot be saved.",
            cause="it runs Python code, and a saved schedule holds none.",
            fix="write it with staticgraph's other functions, or apply it outside the model.",
            site=node.site,
        )
    if isinstance(op, Window):  # A move past the end of an axis is never made.
        sizes = node.inputs[0].shape[-len(op.window) :]
        strides, dilations = (tuple(map(_at_most, x, sizes)) for x in (op.strides, op.dilations))
        op = replace(op, strides=strides, dilations=dilations)
    name = vocabulary.NAMES[type(op)]
    settings = vocabulary.WORDS[name].settings
    written = {key: kind.write(getattr(op, key), size) for key, kind in settings.items()}
    return [name, operands, written]


def _at_most(move: Any, size: Any) -> Any:
    return move if is_symbolic(move) or is_symbolic(size) else min(move, size)


def _encoded_results(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {"dict": [[key, _encoded_results(value)] for key, value in tree.items()]}
    if isinstance(tree, list | tuple):
        return {"list" if isinstance(tree, list) else "tuple": list(map(_encoded_results, tree))}
    return tree


def decode(header: Any, version: int, stored: Callable[[Spec], Array], max_bytes: float) -> Frozen:
    """Check and build a graph. `stored` gives the contents of each stored input in turn."""
    keys = ["inputs", "nodes", "outputs", "writes", "results"]
    keys += ["conditions", "axes", "sizes"] if version > 1 else []
    inputs, nodes, outputs, writes, results, *dynamic = fields(header, *keys)
    try:
        size = SizeReader(items(dynamic[1], MAX_NODES), dynamic[2]) if dynamic else SizeReader()
    except ArithmeticError as error:
        raise Malformed(f"a size is invalid: {error}") from None
    conditions = tuple(map(size, items(dynamic[0], MAX_EXPRESSIONS))) if dynamic else ()
    values: list[Node] = []
    kept: dict[Node, Array] = {}
    for entry in items(inputs, MAX_NODES):
        name, dtype, shape, is_stored = fields(entry, "name", "dtype", "shape", "stored")
        check(type(is_stored) is bool, "stored is true or false")
        spec = Spec(vocabulary.shape(shape, size), vocabulary.dtype(dtype))
        values.append(_bounded(Node(Input(spec, text(name)))))
        if is_stored:
            check(not any(map(is_symbolic, spec.shape)), "a stored input has fixed sizes")
            kept[values[-1]] = None
    given = {n for node in values for n in node.shape if is_symbolic(n)}
    check(given == {axis.symbol for axis in size.axes}, "the inputs have other axes than it lists")
    for entry in items(nodes, MAX_NODES):
        try:
            values.append(_bounded(_decoded_node(entry, values, size)))
        except (ValueError, IndexError, InvalidType, ArithmeticError, Undecided) as error:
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
    model = Frozen(graph, kept, structure, size.axes, tuple(filter(is_symbolic, conditions)))
    Limits(model, max_bytes).check([axis.example for axis in model.axes])
    return replace(model, weights={node: stored(node.spec) for node in kept})


def _decoded_node(entry: Any, values: list[Node], size: SizeReader) -> Node:
    name, numbers, settings = items(entry, 3, 3)
    check(text(name) in vocabulary.WORDS, f"there is no operation named {name!r}")
    word = vocabulary.WORDS[name]
    most, least = (MAX_NODES, 1) if word.operands is None else (word.operands,) * 2
    operands = [values[integer(n, 0, len(values) - 1)] for n in items(numbers, most, least)]
    given = zip(word.settings.items(), fields(settings, *word.settings), strict=True)
    op = word.operation(**{key: kind.read(value, size) for (key, kind), value in given})
    vocabulary.check_operands(op, operands)
    return Node(op, operands)


def _bounded(node: Node) -> Node:
    check_shape(tuple(map(example, node.shape)))
    check_product(node.shape)
    for size in filter(is_symbolic, node.shape):
        check_size(size)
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
