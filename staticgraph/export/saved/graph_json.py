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
from staticgraph.ir import Array, Graph, Kind, Node, Op, Spec
from staticgraph.ir.body import Body
from staticgraph.ir.composite import Unexpanded
from staticgraph.ir.movement import Window
from staticgraph.ir.scan import Result, Scan, nested_nodes
from staticgraph.ir.sizes import Undecided, example, is_symbolic
from staticgraph.ir.sources import Input

MAX_NODES = 200_000
MAX_NESTING = 8
MAX_SCAN_VALUES = 1024
_SCAN_SETTINGS = ("length", "carries", "sliced", "reverse", "nodes", "outputs")
_SEQUENCES = {"tuple": tuple, "list": list}


def encode(model: Frozen) -> dict[str, Any]:
    graph, size = primitives_of(model.graph), SizeWriter(model.axes)
    numbers, nodes = _encoded_nodes(graph, size)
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


def version_for(model: Frozen) -> int:
    """Return the earliest that can hold a model, so that earlier releases read what they can."""
    return 3 if any(isinstance(x.op, Scan) for x in model.graph.nodes) else 2 if model.axes else 1


def _encoded_nodes(graph: Graph, size: SizeWriter) -> tuple[dict[Node, int], list[Any]]:
    numbers = {node: number for number, node in enumerate(graph.inputs)}
    nodes: list[Any] = []
    for node in graph.nodes:
        if node not in numbers:
            numbers[node] = len(graph.inputs) + len(nodes)
            nodes.append(_encoded_node(node, [numbers[source] for source in node.inputs], size))
    return numbers, nodes


def _encoded_node(node: Node, operands: list[int], size: SizeWriter) -> list[Any]:
    op = node.op
    if isinstance(op, Result):
        return ["result", operands, {"index": op.index}]
    if isinstance(op, Scan):
        numbers, nodes = _encoded_nodes(body := op.graph(node.inputs), size)
        outputs = [numbers[y] for y in body.outputs]
        values = size(op.length), op.carries, op.sliced, op.reverse, nodes, outputs
        return ["scan", operands, dict(zip(_SCAN_SETTINGS, values, strict=True))]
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
    is_dynamic = version == 2 or (version > 2 and type(header) is dict and "axes" in header)
    keys += ["conditions", "axes", "sizes"] if is_dynamic else []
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
    _decode_nodes(nodes, values, size, MAX_NESTING if version > 2 else 0)

    def value(number: Any, count: int = len(values)) -> Node:
        return _array(values[integer(number, 0, count - 1)])

    pairs = (items(pair, 2, 2) for pair in items(writes, len(inputs)))
    graph = Graph(
        tuple(values[: len(inputs)]),
        tuple(map(value, items(outputs, MAX_NODES, 1))),
        tuple([(value(target, len(inputs)), value(new)) for target, new in pairs]),
        _checks(values),
    )
    count = sum(1 for _ in nested_nodes(graph))
    check(count <= 2 * MAX_NODES, f"it has over {2 * MAX_NODES} values")
    check(len(dict(graph.writes)) == len(graph.writes), "an input is overwritten twice")
    check(all(a.spec == b.spec for a, b in graph.writes), "a write changes an input's type")
    structure = _decoded_results(results, len(outputs), MAX_NESTING)
    model = Frozen(graph, kept, structure, size.axes, tuple(filter(is_symbolic, conditions)))
    Limits(model, max_bytes).check([axis.example for axis in model.axes])
    return replace(model, weights={node: stored(node.spec) for node in kept})


def _decode_nodes(entries: Any, values: list[Node], size: SizeReader, depth: int) -> None:
    """Append them to `values`. Scans may be nested `depth` deep."""
    for entry in items(entries, MAX_NODES):
        try:
            values.append(_bounded(_decoded_node(entry, values, size, depth)))
        except (ValueError, IndexError, InvalidType, ArithmeticError, Undecided) as error:
            reason = error.actual if isinstance(error, InvalidType) else error
            raise Malformed(f"value {len(values)} is invalid: {reason}") from None


def _array(node: Node) -> Node:
    check(not isinstance(node.op, Scan), "only a result takes a scan")
    return node


def _checks(values: list[Node]) -> tuple[Node, ...]:
    def has_checks(op: Op) -> bool:
        return op.kind is Kind.CHECK or (isinstance(op, Scan) and bool(op.body.effects))

    return tuple([node for node in values if has_checks(node.op)])


def _decoded_scan(settings: Any, operands: list[Node], size: SizeReader, depth: int) -> Node:
    check(depth, f"a scan needs version 3, and may be nested {MAX_NESTING} deep")
    length, carries, sliced, reverse, nodes, outputs = fields(settings, *_SCAN_SETTINGS)
    check(type(reverse) is bool, "reverse is true or false")
    counts = integer(carries, 0, len(operands)), integer(sliced, 0, len(operands) - carries)
    scan = Scan(size(length, 1), Body(0, (), (), ()), *counts, reverse)
    values = [Node(Input(spec)) for spec in scan.step_types(operands)]
    _decode_nodes(nodes, values, size, depth - 1)
    ys = [_array(values[integer(n, 0, len(values) - 1)]) for n in items(outputs, MAX_SCAN_VALUES)]
    body = Graph(tuple(values[: len(operands)]), tuple(ys), effects=_checks(values))
    node = Node(replace(scan, body=Body.of(body)), operands)
    for index in range(len(ys)):  # It stacks them even if nobody takes them.
        _bounded(Node(Result.of(node, index), [node]))
    return node


def _decoded_node(entry: Any, values: list[Node], size: SizeReader, depth: int) -> Node:
    name, numbers, settings = items(entry, 3, 3)

    def taken(most: int, least: int) -> list[Node]:
        return [values[integer(n, 0, len(values) - 1)] for n in items(numbers, most, least)]

    if name == "scan":
        return _decoded_scan(settings, list(map(_array, taken(MAX_SCAN_VALUES, 0))), size, depth)
    if name == "result":
        (scan,) = taken(1, 1)
        check(isinstance(scan.op, Scan), "it takes a scan")
        return Node(Result.of(scan, integer(*fields(settings, "index"))), [scan])
    check(text(name) in vocabulary.WORDS, f"there is no operation named {name!r}")
    word = vocabulary.WORDS[name]
    most, least = (MAX_NODES, 1) if word.operands is None else (word.operands,) * 2
    operands = list(map(_array, taken(most, least)))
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
