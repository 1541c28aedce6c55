"""Finds the convolutions whose positions are all mixed anyway, while composites still show it.

One kind is seen only through batch or group normalization: each value that comes of it depends on
every position, and is NaN if any is not finite. On the way there it may pass through operations
that lose no pixel, as along a residual stream. The other is a gradient of such a convolution, whose
operand has been mixed in the same way, and so has no masked or exactly zero part.
"""

from __future__ import annotations

from staticgraph.compiler.passes.internal_ops import MixedContract
from staticgraph.ir import ops
from staticgraph.ir.composite import Blending, Mixing, Windowed, expansion
from staticgraph.ir.elementwise import Add, Multiply, Subtract
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.movement import Assemble, Slice, Window
from staticgraph.ir.reductions import Contract
from staticgraph.ir.sources import Constant


def mark_mixed_convolutions(graph: Graph) -> dict[Node, Node]:
    if not any(map(_mixes_positions, graph.nodes)):
        return {}
    gradients = _mixed_gradients(graph)
    candidates = _only_seen_mixed(graph, gradients)
    candidates.update(user for node in gradients for user in graph.users[node])
    return {n: marked for n in graph.nodes if n in candidates and (marked := _marked(n))}


def _mixes_positions(node: Node) -> bool:
    positions = tuple(range(2, node.ndim))
    return isinstance(node.op, Mixing) and node.op.axes in (positions, (0, *positions))


def _blends(node: Node) -> bool:
    """Tell whether no pixel is lost, whatever the weights: taps of zero could hide some."""
    op = node.op
    return isinstance(op, Blending) and op.covers and (len(node.inputs) == 1 or max(op.window) == 1)


def _mixed_gradients(graph: Graph) -> set[Node]:
    """Return the gradients of normalizations, and what the way back makes of them alone."""
    found: set[Node] = set()
    for node in graph.nodes:
        match node:
            case Node(Mixing(is_gradient=is_gradient)):
                is_mixed = is_gradient and _mixes_positions(node)
            case Node(Add() | Slice()):
                is_mixed = found.issuperset(node.inputs)
            case Node(Multiply(), [x, Node(Constant())]):
                is_mixed = x in found
            case _:
                is_mixed = _blends(node) and node.inputs[0] in found
        if is_mixed:
            found.add(node)
    return found


def _only_seen_mixed(graph: Graph, gradients: set[Node]) -> set[Node]:
    found: set[Node] = set()
    roots = set(graph.roots)

    def hides(user: Node, value: Node) -> bool:
        if isinstance(user.op, Subtract):
            other = user.inputs[1]
            return _mixes_positions(other) and other.inputs[0] is value
        if isinstance(user.op, Mixing):
            return _mixes_positions(user) and user.inputs[user.op.is_gradient] is value
        if isinstance(user.op, Add | Assemble):
            return user in found and user.ndim == value.ndim
        if isinstance(user.op, Blending):
            return user in found and _blends(user) and value not in user.inputs[1:]
        # A later convolution's weights get a gradient that is NaN whenever the value has a fault.
        return not gradients.isdisjoint(user.inputs) and _marked(user) is not None

    for node in reversed(graph.nodes):
        users = graph.users[node]
        if node.ndim > 2 and node not in roots and all([hides(user, node) for user in users]):
            found.add(node)
    return found


def _marked(node: Node) -> Node | None:
    """Return a convolution's expansion, with its contractions marked."""
    if not (isinstance(node.op, Windowed) and node.op.covers):
        return None  # A pixel that is left out must have no effect, and a gradient of exactly 0.
    body = expansion(node.op, *(source.spec for source in node.inputs))
    copies, is_convolution = dict(zip(body.inputs, node.inputs, strict=True)), False
    for inner in body.nodes:
        op = inner.op
        if isinstance(op, Contract) and op.precision != "float32":
            return None  # Transformed operands would be rounded otherwise.
        if isinstance(op, Contract) and isinstance(inner.inputs[0].op, Window):
            op, is_convolution = MixedContract(op.left, op.right, op.result), True
        if inner not in copies:
            copies[inner] = Node(op, [copies[x] for x in inner.inputs], None, inner.spec)
    return ops.reshape(copies[body.outputs[0]], node.shape) if is_convolution else None
