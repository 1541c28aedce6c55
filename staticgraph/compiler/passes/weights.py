"""Does once, at compile time, the work that depends only on weights which never change."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from staticgraph.compiler.passes.internal_ops import Contiguous
from staticgraph.compiler.passes.legalize import contraction_of
from staticgraph.compiler.passes.rewriting import Pass, Rules, rewrite
from staticgraph.errors import refusal
from staticgraph.ir import ops
from staticgraph.ir.elementwise import Add, Divide, Multiply, Subtract
from staticgraph.ir.graph import Graph, Node, ancestry
from staticgraph.ir.interpreter import interpret
from staticgraph.ir.numbering import split_op
from staticgraph.ir.op import Kind
from staticgraph.ir.reductions import Contract
from staticgraph.ir.sizes import is_symbolic
from staticgraph.ir.sources import Input
from staticgraph.ir.spec import Spec
from staticgraph.support.aligned import aligned_empty
from staticgraph.support.arrays import Array

_PURE = (
    Kind.SOURCE, Kind.ELEMENTWISE, Kind.REDUCTION, Kind.CONTRACTION, Kind.CUMULATIVE, Kind.VIEW,
    Kind.ASSEMBLY, Kind.INDEXED,
)  # fmt: skip
_FEWEST_NARROWED = 4096


class Weights:
    """The contents of some of a graph's inputs. Passes add to them, and change no array."""

    def __init__(self, arrays: Mapping[Node, Array], storage: str = "float32") -> None:
        self.arrays, self.storage = dict(arrays), np.dtype(storage)
        self.graph: Graph | None = None
        """The latest that has these inputs."""
        self.made: set[Node] = set()
        """Those in their final form. What is computed from them is left to kernels."""

    def add(self, array: Array, like: Node) -> Node:
        """Return a new input that holds a copy, and is named after a weight behind `like`."""
        labels = (x.op.label for x in ancestry([like]) if isinstance(x.op, Input))
        node = Node(Input(Spec(array.shape, array.dtype), next(labels, "")))
        self.arrays[node] = _copied(array)
        self.made.add(node)
        return node

    def owned(self, node: Node) -> Array:
        """Return an input's contents, in an array that nothing else holds."""
        return self.arrays[node] if node in self.made else _copied(self.arrays[node])

    def are_inputs_of(self, graph: Graph) -> bool:
        return not self.arrays.keys().isdisjoint(graph.inputs)

    def constants(self, graph: Graph) -> set[Node]:
        """Return the nodes whose values are known now."""
        written = {target for target, _ in graph.writes}
        known = {x for x in graph.inputs if x in self.arrays} - written - self.made
        for node in graph.nodes:
            is_pure = node.op.kind in _PURE and not isinstance(node.op, Input)
            if is_pure and known.issuperset(node.inputs) and not _has_symbols(node):
                known.add(node)
        return known

    def value(self, node: Node) -> Array:
        inputs = tuple([x for x in ancestry([node]) if isinstance(x.op, Input)])
        with np.errstate(all="ignore"):
            return interpret(Graph(inputs, (node,)), [self.arrays[x] for x in inputs])[0]

    def replacing(self, find: Callable[[Graph, Weights], dict[Node, Node]], rules: Rules) -> Pass:
        """Return a pass. A loop's body has no weights among its inputs, and is left alone."""

        def run(graph: Graph) -> Graph:
            if not self.are_inputs_of(graph):
                return graph
            replacements = find(graph, self)
            inputs = tuple(dict.fromkeys([*graph.inputs, *self.arrays]))
            graph = rewrite(replace(graph, inputs=inputs), rules, replacements, revisit=())
            used = {*ancestry(graph.roots), *(target for target, _ in graph.writes)}
            unused = self.arrays.keys() - used
            self.arrays = {x: array for x, array in self.arrays.items() if x in used}
            self.graph = replace(graph, inputs=tuple([x for x in inputs if x not in unused]))
            return self.graph

        return run


def _copied(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def _has_symbols(node: Node) -> bool:
    return any(map(is_symbolic, (*node.shape, *split_op(node.op)[1], *vars(node.op).values())))


def fold_weights(graph: Graph, weights: Weights) -> dict[Node, Node]:
    """Compute each value that depends only on weights, unless it takes more room than they do."""
    constants, room, cheap = weights.constants(graph), dict[Node, int](), set[Node]()
    for node in filter(constants.__contains__, graph.nodes):
        stored = sum(room[x] for x in node.inputs)
        is_copy = node.op.kind is Kind.ASSEMBLY or isinstance(node.op, Contiguous)
        room[node] = stored
        if isinstance(node.op, Input):
            room[node] = node.size
        elif node.op.kind is Kind.VIEW or not stored or not (is_copy or node.size <= 2 * stored):
            cheap.add(node)  # Kernels make it as they go.
    folded, wanted = {}, set(graph.roots)
    for node in reversed(graph.nodes):
        if node in wanted and node in constants and node not in cheap:
            if not isinstance(node.op, Input):
                folded[node] = weights.add(weights.value(node), node)
        elif node in wanted:
            wanted.update(node.inputs)
    return folded


def weight_side(product: Node, constants: set[Node]) -> int | None:
    """Return which operand of a contraction is a weight, if just one is."""
    sides = [side for side, x in enumerate(product.inputs) if x in constants]
    return sides[0] if len(sides) == 1 else None


def _along(x: Node, letters: str, wanted: str) -> Node:
    """Turn `x` to broadcast against the axes `wanted`. Those that it loses have length 1."""
    kept = [letters.index(axis) for axis in wanted if axis in letters]
    turned = ops.transpose(x, [*kept, *(i for i in range(x.ndim) if i not in kept)])
    return ops.reshape(turned, [x.shape[letters.index(a)] if a in letters else 1 for a in wanted])


class _Affine(NamedTuple):
    """`product * factors + terms`, with a product of the one list and a sum of the other."""

    product: Node
    factors: Sequence[Node] = ()
    terms: Sequence[Node] = ()


def fold_scales(graph: Graph, weights: Weights) -> dict[Node, Node]:
    """Move into a weight the constant factors of its product, such as batch normalization's."""
    constants, roots, chains = weights.constants(graph), set(graph.roots), dict[Node, _Affine]()

    def is_private(x: Node) -> bool:
        return len(graph.users[x]) == 1 and x not in roots

    for node in graph.nodes:
        if type(node.op) is Contract and node.dtype.kind == "f":
            side = weight_side(node, constants)
            if side is not None and is_private(node.inputs[side]):
                chains[node] = _Affine(node)
        elif isinstance(node.op, Add | Subtract | Multiply | Divide):
            x, k = node.inputs
            if isinstance(node.op, Add | Multiply) and k in chains:
                x, k = k, x
            follows = x in chains and is_private(x) and k in constants and x.shape == node.shape
            if follows and (longer := _followed(chains[x], node, k, weights, constants)):
                chains[node] = longer
                del chains[x]
    return {
        node: _folded(chain, constants)
        for node, chain in chains.items()
        if (chain.factors or len(chain.terms) > 1) and _stays_in_range(chain, weights, constants)
    }


def _stays_in_range(chain: _Affine, weights: Weights, constants: set[Node]) -> bool:
    """Tell whether folding neither overflows nor underflows, where the given order may not."""
    op, side = contraction_of(chain.product)[0], int(chain.product.inputs[1] in constants)
    factors = [
        weights.value(_along(k, op.result, (op.left, op.right)[side])) for k in chain.factors
    ]
    terms, weight = list(map(weights.value, chain.terms)), weights.value(chain.product.inputs[side])
    try:
        with np.errstate(all="raise"):
            functools.reduce(operator.mul, [*factors, weight])
            return bool(np.isfinite(sum(terms)).all())
    except FloatingPointError:
        return False


def _followed(
    chain: _Affine, node: Node, k: Node, weights: Weights, constants: set[Node]
) -> _Affine | None:
    product, factors, terms = chain
    op = contraction_of(product)[0]
    letters = op.left if product.inputs[0] in constants else op.right
    k = ops.reshape(k, (1,) * (node.ndim - k.ndim) + k.shape)
    if any(n != 1 and axis not in letters for axis, n in zip(op.result, k.shape, strict=True)):
        return None
    k = -k if isinstance(node.op, Subtract) else 1 / k if isinstance(node.op, Divide) else k
    if not np.isfinite(weights.value(k)).all():  # Then the order decides between NaN and infinity.
        return None
    if isinstance(node.op, Add | Subtract):
        return _Affine(product, factors, [*terms, k])
    return _Affine(product, [*factors, k], [term * k for term in terms])


def _folded(chain: _Affine, constants: set[Node]) -> Node:
    op, operands = contraction_of(chain.product)[0], list(chain.product.inputs)
    if chain.factors:
        side, scale = int(operands[1] in constants), functools.reduce(operator.mul, chain.factors)
        operands[side] = operands[side] * _along(scale, op.result, (op.left, op.right)[side])
    product = Node(op, operands, chain.product.site)
    return product + functools.reduce(operator.add, chain.terms) if chain.terms else product


def narrow_weights(graph: Graph, weights: Weights) -> dict[Node, Node]:
    """Store the large weights of products in 16 or 8 bits, with a scale for each output."""
    constants, replacements = weights.constants(graph), {}
    narrowed: dict[tuple[Node, tuple[int, ...]], tuple[Node, Node]] = {}
    for node in graph.nodes:
        if not isinstance(node.op, Contract) or node.dtype != np.float32:
            continue
        op, side = node.op, weight_side(node, constants)
        if side is None or node.inputs[side].size < _FEWEST_NARROWED:
            continue
        weight, data = node.inputs[side], node.inputs[1 - side]
        letters, data_letters = (op.left, op.right)[side], (op.right, op.left)[side]
        kept = "".join(axis for axis in letters if axis in op.result)
        order = kept + "".join(axis for axis in letters if axis not in kept)
        key = weight, tuple(map(letters.index, order))
        if key not in narrowed:
            arrays = _narrowed(weights.value(weight).transpose(key[1]), len(kept), weights, node)
            narrowed[key] = weights.add(arrays[0], weight), weights.add(arrays[1], weight)
        stored, scales = narrowed[key]
        product = Contract(data_letters, order, op.result)(data, ops.cast(stored, node.dtype))
        replacements[node] = product * _along(scales, kept, op.result)
    return replacements


def _narrowed(array: Array, kept: int, weights: Weights, product: Node) -> tuple[Array, Array]:
    """Return the narrow values, and a scale for each index of the first `kept` axes."""
    largest = np.abs(array).max(tuple(range(kept, array.ndim)), keepdims=True)
    if not np.isfinite(largest).all():
        raise refusal(
            f"a weight cannot be stored as {weights.storage}.",
            cause="it holds NaN or an infinity.",
            fix='mend the weight, or leave weights="float32".',
            site=product.site,
        )
    largest = np.maximum(largest, 127 * np.finfo(np.float32).tiny)
    if weights.storage.kind == "i":
        scales = largest / np.float32(127)
        values = np.rint(array / scales)
    else:  # A power of two, so that float16's range is no limit and only its precision is lost.
        scales = np.ldexp(np.float32(0.5), np.frexp(largest)[1])
        values = array / scales
    return values.astype(weights.storage), scales.reshape(array.shape[:kept])
