"""Leaves in a loop only the work that has to go step by step.

What does not depend on the carry is done before it, and what the carry does not depend on is done
after it. So a product for each step becomes one for all, as `batching.py` has it for unrolled code.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

from staticgraph.compiler.passes.batching import is_quick_alone
from staticgraph.compiler.passes.internal_ops import StopIf
from staticgraph.compiler.passes.legalize import has_kernel
from staticgraph.compiler.passes.rewriting import Pass
from staticgraph.ir import ops
from staticgraph.ir.elementwise import Add
from staticgraph.ir.families import Unsupported
from staticgraph.ir.graph import Graph, Node, ancestry
from staticgraph.ir.indexed import ScatterAdd
from staticgraph.ir.loops import (
    Loop,
    bound,
    pruned,
    unrolled,
    with_invariants_outside,
    with_loops_changed,
    without_dead_results,
)
from staticgraph.ir.movement import Broadcast
from staticgraph.ir.op import Kind
from staticgraph.ir.reductions import Contract, Sum
from staticgraph.ir.sizes import fixed, typical
from staticgraph.ir.sources import Input
from staticgraph.ir.stacking import can_stack, compute_outside

_SMALL = 1 << 12
_MOST_UNROLLED = 200_000


def optimize_loops(graph: Graph, prepare: Pass) -> Graph:
    """`prepare` simplifies a graph, and turns its index checks into `StopIf`."""
    if not any(node.op.kind is Kind.LOOP for node in graph.nodes):
        return graph

    def tidy(loop: Loop) -> Loop:
        return loop.with_graph(prepare(loop.graph())).replacing({})

    def change(node: Node, loop: Loop) -> tuple[list[Node], list[Node]]:
        loop = _with_operands_inside(loop)
        loop = loop.with_graph(optimize_loops(prepare(loop.graph()), prepare))
        # A step cannot stop the run. It says that it failed, and lookups are clamped meanwhile.
        count, stops = len(loop.nexts) + len(loop.ys), [x for x in loop.effects if x.op == StopIf()]
        failures = [stop.inputs[0] for stop in stops]
        others = [node for node in loop.effects if node not in stops]
        loop = with_invariants_outside(replace(loop, ys=loop.ys + failures, effects=others))
        results, effects = _split(tidy(loop), len(failures), tidy)
        checks = [Node(StopIf(), [ops.max(x, keepdims=True)], node.site) for x in results[count:]]
        return results[:count], effects + checks

    changed = with_loops_changed(without_dead_results(graph), change)
    return prepare(without_dead_results(changed))


def _with_operands_inside(loop: Loop) -> Loop:
    """Move constants and broadcasts into the step, where they need no memory."""
    loop = replace(loop, sliced=dict(loop.sliced), whole=dict(loop.whole))
    replacements: dict[Node, Node] = {}
    first: dict[tuple[Node, bool], Node] = {}
    for node, outer in [*loop.sliced.items(), *loop.whole.items()]:
        source = outer.inputs[0] if isinstance(outer.op, Broadcast) else outer
        is_sliced = node in loop.sliced
        if source.op.kind is Kind.SOURCE and not isinstance(source.op, Input) and not source.shape:
            replacements[node] = ops.broadcast_to(Node(source.op), node.shape)
        elif source is not outer and is_sliced and source.ndim == outer.ndim:
            is_same = source.shape[0] == 1
            rows = ops.reshape(source, source.shape[1:]) if is_same else source
            inner = loop.add_whole(rows) if is_same else loop.add_sliced(rows)
            replacements[node] = ops.broadcast_to(inner, node.shape)
        elif source is not outer:
            replacements[node] = ops.broadcast_to(loop.add_whole(source), node.shape)
        else:
            replacements[node] = first.setdefault((outer, is_sliced), node)
    return loop.replacing(replacements)


def _split(
    loop: Loop, failures: int, tidy: Callable[[Loop], Loop]
) -> tuple[list[Node], list[Node]]:
    """Return the results and effects of a loop whose last few `ys` are checks."""
    loop = _hoisted(loop, loop.ys[len(loop.ys) - failures :])
    count, varying = len(loop.carried), loop.depending_on([*loop.carried, *loop.sliced])
    loop, sums = _without_sums(loop, varying)
    ends = [*loop.ys, *[x for terms in sums.values() for term in terms for x in _factors(term)]]
    late = _late(loop, varying, ends)
    needed = [*ends, *[x for node in ancestry(ends) if node in late for x in node.inputs]]
    stored = [x for x in dict.fromkeys(needed) if x in varying and x not in late]
    stored = [x for x in stored if x not in loop.sliced]

    inner = tidy(replace(loop, ys=stored))
    # A sum that has been taken out wholly needs no carry.
    idle = {i for i, node in enumerate(inner.carried) if inner.nexts[i] is node}
    inner, kept = pruned(inner, set(range(count + len(stored))) - idle)
    is_native = all(map(has_kernel, inner.graph().nodes))
    if not is_native and fixed(inner.length) * len(inner.graph().nodes) > _MOST_UNROLLED:
        raise Unsupported("a long loop holds an operation that has no kernel")
    made, effects = (bound if is_native and inner.length not in (0, 1) else unrolled)(inner)
    results = dict(zip(kept, made, strict=True))

    outside = loop.sliced | loop.whole | {x: results[i] for i, x in enumerate(stored, count)}
    compute_outside(ends, outside, varying, loop.length)

    def for_all_steps(node: Node) -> Node:
        return ops.broadcast_to(outside[node], (loop.length, *node.shape))

    finals = [results.get(i, first) for i, first in enumerate(loop.carried.values())]
    for index, terms in sums.items():
        for term in terms:
            finals[index] += _summed(term, list(map(for_all_steps, _factors(term))))
    return finals + list(map(for_all_steps, loop.ys)), effects


def _shares_its_weight(node: Node, varying: set[Node]) -> bool:
    """Tell whether this is a product that spends its time on an operand which never changes."""
    if not isinstance(node.op, Contract):
        return False
    weight, other = sorted(node.inputs, key=varying.__contains__)
    return (
        weight not in varying and other in varying and typical(other.size) <= typical(weight.size)
    )


def _hoisted(loop: Loop, checks: list[Node]) -> Loop:
    """Do before the loop the products and checks that depend on no carry."""
    graph, varying = loop.graph(), loop.depending_on([*loop.carried, *loop.sliced])
    ready = {node for node in graph.nodes if node not in varying} | set(loop.sliced)
    for node in graph.nodes:
        if node.inputs and ready.issuperset(node.inputs) and can_stack(node, varying):
            ready.add(node)
    worthy = [node for node in graph.nodes if _shares_its_weight(node, varying)]
    if not loop.carried:  # Then nothing is gained by going step by step, unless steps are large.
        worthy += [y for y in loop.ys if max(typical(x.size) for x in ancestry([y])) <= _SMALL]
    early = [x for x in (*worthy * (not loop.is_lean), *checks) if x in ready and x in varying]
    outside = loop.sliced | loop.whole
    compute_outside(early, outside, varying, loop.length)
    loop = replace(loop, sliced=dict(loop.sliced))
    done = [node for node in outside if node in varying and node.inputs]
    return loop.replacing({node: loop.add_sliced(outside[node]) for node in done})


def _without_sums(loop: Loop, varying: set[Node]) -> tuple[Loop, dict[int, list[Node]]]:
    """Take out of each running total the terms that are better added up all at once."""
    graph, nexts, sums = loop.graph(), list(loop.nexts), {}

    def is_private(node: Node) -> bool:
        return len(graph.users[node]) + graph.roots.count(node) == 1

    trees: dict[int, list[Node]] = {}
    for index, (carry, total) in enumerate(zip(loop.carried, loop.nexts, strict=True)):
        stack, terms = [total], []
        while stack:
            term = stack.pop()
            if isinstance(term.op, Add) and is_private(term) and term.shape == total.shape:
                stack += term.inputs[::-1]
            else:
                terms.append(term)
        # Step by step, a float16 total soon stops growing, which one sum would not.
        if carry in terms and is_private(carry) and carry.dtype.char in "fd":
            trees[index] = terms

    def is_at_hand(node: Node) -> bool:
        return node in at_hand or (node.op.kind is Kind.VIEW and is_at_hand(node.inputs[0]))

    def comes_of_a_sum(term: Node) -> bool:
        work = [term, *late.intersection(ancestry([term]))]
        return any([isinstance(node.op, Contract | ScatterAdd | Sum) for node in work])

    def is_taken(term: Node, total: Node) -> bool:
        if not is_private(term) or term.shape != total.shape or term not in varying:
            return False
        if not comes_of_a_sum(term):  # Then the loop's additions are exact, and keep their order.
            return False
        if term in late or isinstance(term.op, ScatterAdd) or all(map(is_at_hand, _factors(term))):
            return term not in loop.carried
        new = sum(typical(x.size) for x in term.inputs if not is_at_hand(x))
        is_worth_stacking = new <= 2 * typical(term.size) and not loop.is_lean
        return isinstance(term.op, Contract) and is_worth_stacking and not is_quick_alone(term)

    # A loss that each step adds to is worked out after the loop, with the product that it follows.
    others = [total for index, total in enumerate(nexts) if index not in trees]
    late = _late(replace(loop, nexts=others), varying, [x for xs in trees.values() for x in xs])
    at_hand = {*loop.sliced, *loop.ys}
    for _ in range(2):  # A bias's gradient follows the weight's, whose operand it shares.
        for index, terms in trees.items():
            sums[index] = [term for term in terms if is_taken(term, loop.nexts[index])]
            at_hand.update(x for term in sums[index] for x in _factors(term))
    for index, taken in sums.items():
        if taken:
            rest = [term for term in trees[index] if term not in taken]
            nexts[index] = functools.reduce(operator.add, rest)
    return replace(loop, nexts=nexts), sums


def _factors(term: Node) -> tuple[Node, ...]:
    """Return the values that have to be stacked, for a term to be added up over all steps."""
    return term.inputs if isinstance(term.op, Contract | ScatterAdd | Sum) else (term,)


def _summed(term: Node, stacks: list[Node]) -> Node:
    op = term.op
    if isinstance(op, Contract):
        axis = op.unused_letter
        op = op.with_axes(axis + op.left, axis + op.right, op.result)
    elif not isinstance(op, ScatterAdd):
        op = Sum((0, *[axis + 1 for axis in (op.axes if isinstance(op, Sum) else ())]))
    return ops.reshape(Node(op, stacks, term.site), term.shape)


def _late(loop: Loop, varying: set[Node], ends: list[Node]) -> set[Node]:
    """Return the work to do after the loop: products that no carry needs, and what follows them."""
    nodes, inside = ancestry(ends), set(ancestry([*loop.nexts, *loop.effects]))
    for node in reversed(nodes):
        if node in varying and (node in inside or not can_stack(node, varying)):
            inside.update([node, *node.inputs])
    late: set[Node] = set()
    for node in nodes:
        starts = _shares_its_weight(node, varying) and not loop.is_lean
        # A view of a stack serves as well as a stack of views, and copies nothing.
        is_view = node.op.kind is Kind.VIEW and (
            node.inputs[0] in loop.sliced or node.inputs[0] in ends
        )
        follows = not late.isdisjoint(node.inputs)
        if node in varying and node not in inside and (starts or is_view or follows):
            late.add(node)
    return late
