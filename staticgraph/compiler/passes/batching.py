"""Turns many small operations of one form into a large one, as in an unrolled RNN.

Stacking their operands is nearly free, since each is computed straight into its place.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from staticgraph.compiler.passes.legalize import contraction_of
from staticgraph.ir import ops
from staticgraph.ir.boxes import Box, Span, length
from staticgraph.ir.elementwise import Add
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.indexed import ScatterAdd
from staticgraph.ir.movement import Assemble
from staticgraph.ir.op import Kind
from staticgraph.ir.reductions import Contract, Sum
from staticgraph.ir.sizes import typical

_FEWEST = 4
_FEWEST_SUMS = 8
_DEEP = 48
_CACHED_ELEMENTS = 1 << 14


def _stack(values: Sequence[Node]) -> Node:
    return ops.concat([ops.reshape(value, (1, *value.shape)) for value in values], 0)


def _follow_each_other(ranges: Sequence[Any]) -> bool:
    """Tell whether each starts where another ends, as the pieces of a split do."""
    ends = {r.start: r.start + length(r) for r in ranges if r.step == 1}
    firsts, count = ends.keys() - ends.values(), 0
    position = firsts.pop() if len(firsts) == 1 else None
    while position in ends:
        position, count = ends.pop(position), count + 1
    return count == len(ranges)


def are_disjoint(boxes: Sequence[Box]) -> bool:
    if any(map(_follow_each_other, zip(*boxes, strict=True))):
        return True
    fixed_axes = [ranges for ranges in zip(*boxes, strict=True) if Span not in map(type, ranges)]
    varying = [ranges for ranges in fixed_axes if len(set(ranges)) > 1]
    if any(len(set().union(*ranges)) == sum(map(len, ranges)) for ranges in varying):
        return True
    return len(boxes) <= 32 and all(
        any(set(ranges[i]).isdisjoint(ranges[j]) for ranges in varying)
        for i, j in itertools.combinations(range(len(boxes)), 2)
    )


def is_quick_alone(product: Node) -> bool:
    """Tell whether one step's product has enough to sum, and a total that stays in the cache."""
    op, sizes = contraction_of(product)
    depth = typical(math.prod([size for axis, size in sizes.items() if axis not in op.result]))
    return depth >= _DEEP and typical(product.size) <= _CACHED_ELEMENTS


def _family(term: Node) -> Hashable | None:
    """Return what the terms of a sum must share to be merged with this one."""
    specs = tuple(x.spec for x in term.inputs)
    match term.op:
        case Assemble(fill=0) if math.copysign(1, term.op.fill) > 0:
            return Assemble
        case Contract() if is_quick_alone(term):
            return None
        case Contract() if sum(typical(x.size) for x in term.inputs) <= 2 * typical(term.size):
            return term.op, specs
        case Sum() | ScatterAdd():
            return term.op, specs
    return None


def _merged(terms: list[Node]) -> Node | None:
    op = terms[0].op
    if isinstance(op, Assemble):
        boxes = tuple(box for term in terms for box in term.op.boxes)  # type: ignore[attr-defined]
        if len(terms) < 2 or not are_disjoint(boxes):
            return None
        parts = [x + 0 for term in terms for x in term.inputs]  # The sum turns -0 into 0.
        return Node(Assemble(op.shape, boxes), parts)
    if len(terms) < (_FEWEST_SUMS if isinstance(op, Sum) else _FEWEST):
        return None
    # One order everywhere lets different merges share their stacks.
    terms = sorted(terms, key=lambda term: term.inputs[0].serial)
    stacks = [_stack(operands) for operands in zip(*(term.inputs for term in terms), strict=True)]
    if isinstance(op, Contract):
        axis = op.unused_letter
        return Node(op.with_axes(axis + op.left, axis + op.right, op.result), stacks)
    if isinstance(op, Sum):
        return ops.reshape(Sum((0, *(axis + 1 for axis in op.axes)))(*stacks), terms[0].shape)
    return Node(op, stacks)


def merge_sums(graph: Graph, is_lean: bool = False) -> dict[Node, Node]:
    """Replace sums of many products, reductions or slice gradients by one of each."""
    roots, users = set(graph.roots), graph.users
    absorbed: set[Node] = set()
    replacements = {}
    for total in reversed(graph.nodes):
        if not isinstance(total.op, Add) or total in absorbed or total.dtype.kind != "f":
            continue
        families: dict[Hashable, list[Node]] = defaultdict(list)
        stack = list(total.inputs[::-1])
        while stack:
            term = stack.pop()
            private = len(users[term]) == 1 and term not in roots and term.shape == total.shape
            if private and isinstance(term.op, Add):
                absorbed.add(term)
                stack += term.inputs[::-1]
            else:
                is_placed = isinstance(term.op, Assemble) and term.shape == total.shape
                merges = is_placed or (private and not is_lean)  # Placing twice costs nothing.
                families[_family(term) if merges else None].append(term)
        terms = []
        for key, members in families.items():
            merged = None if key is None else _merged(members)
            terms += members if merged is None else [merged]
        if len(terms) < sum(map(len, families.values())):
            replacements[total] = functools.reduce(operator.add, terms)
    return replacements


def _is_lopsided(product: Node) -> bool:
    left, right = product.inputs
    return typical(left.size) <= typical(right.size)


def _batch(graph: Graph, level: dict[Node, int]) -> dict[Node, Node]:
    """Batch products that share their right operand. Those on one level are independent."""
    families: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Contract) and _is_lopsided(node):
            families[node.op, node.inputs[0].shape, node.inputs[1], level[node]].append(node)
    replacements = {}
    for members in families.values():
        if len(members) < _FEWEST:
            continue
        members.sort(key=lambda member: member.inputs[0].serial)
        op, shared = members[0].op, members[0].inputs[1]
        assert isinstance(op, Contract)
        axis, stacked = op.unused_letter, _stack([member.inputs[0] for member in members])
        together = Node(op.with_axes(axis + op.left, op.right, axis + op.result), [stacked, shared])
        for i, member in enumerate(members):
            replacements[member] = ops.reshape(ops.slice_axis(together, 0, i, i + 1), member.shape)
    return replacements


def batch_early_products(graph: Graph) -> dict[Node, Node]:
    """Batch products with equally many products before them, such as input projections."""
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        before = max([depth[x] for x in node.inputs], default=0)
        depth[node] = before + (node.op.kind is Kind.CONTRACTION)
    return _batch(graph, depth)


def batch_late_products(graph: Graph) -> dict[Node, Node]:
    """Batch products with equally many products after them, such as those inputs' gradients."""
    height: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        after = max([height[x] for x in graph.users[node]], default=0)
        height[node] = after + (node.op.kind is Kind.CONTRACTION)
    return _batch(graph, height)
