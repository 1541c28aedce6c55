"""Replaces attention and its gradient by kernels. A backend says when, and cuts up the work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from staticgraph.compiler.passes.attention import Factor, Match, find_attention
from staticgraph.compiler.passes.internal_ops import FusedAttention
from staticgraph.ir import ops
from staticgraph.ir.elementwise import Add
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.movement import Reshape, Transpose, inverse_axes
from staticgraph.ir.scan import Result
from staticgraph.ir.sizes import is_symbolic
from staticgraph.ir.sources import Constant
from staticgraph.ir.spec import Spec
from staticgraph_kernels.description import Access, Attention

Named = dict[str, Node]
"""By the names in the kernel's description."""

_NUMBERS = ("scale", "hidden", "ratio", "gain")


def replace_attention(
    graph: Graph,
    is_worth_it: Callable[[Match], bool],
    compute: Callable[[Match, Named, list[str]], Named],
) -> dict[Node, Node]:
    """`compute` takes the matrices of a forward or a backward pass, and the results' names."""
    replacements: dict[Node, Node] = {}
    for match in find_attention(graph):
        has_kernel = not any([is_symbolic(width) or width < 2 for width in match.widths])
        for read, given in _kernels(match) if has_kernel and is_worth_it(match) else ():
            found = compute(match, {name: x.matrices() for name, x in read.items()}, list(given))
            replacements |= {x.node: _arranged(found[name], x) for name, x in given.items()}
    return replacements | dict(_additions_of_zero(graph, list(replacements)))


def kernel_results(
    match: Match,
    matrices: Named,
    results: list[str],
    cut: Callable[[Attention], Attention] = lambda kernel: kernel,
) -> Named:
    """Apply one kernel, whose blocks and pieces `cut` chooses."""
    *batch, queries, keys = match.weights.shape
    dtype, fields, operands = match.weights.dtype, dict[str, Any](), dict(matrices)
    for name, node in match.operands.items():
        if name in _NUMBERS and isinstance(node.op, Constant):
            fields[name] = node.op.bits
        else:
            operands[name] = node if name in ("bias", "allowed") else ops.reshape(node, ())
    for number, name in enumerate([*operands, *results]):
        fields[name] = Access(number, "", ())
    depth, features = (
        x.shape[-1] for x in (operands["key"], operands.get("gradient") or operands["value"])
    )
    sizes = tuple(batch), queries, keys, depth, features, dtype.str[1:]
    options = match.is_causal, match.zeroes_empty_rows, match.rounds_to_bfloat16
    kernel = cut(Attention(*sizes, *options, **fields))
    grids = kernel.grids()
    outputs = tuple([Spec(grids[name], dtype) for name in results])
    inputs = [ops.broadcast_to(node, grids[name]) for name, node in operands.items()]
    fused = Node(FusedAttention(kernel, outputs), inputs, match.weights.site)
    return {name: Result.of(fused, number)(fused) for number, name in enumerate(results)}


def _additions_of_zero(graph: Graph, sums: list[Node]) -> Iterator[tuple[Node, Node]]:
    """The gradient of a split adds 0 to each part, which changes only -0. No sum is that."""
    for node in sums:  # It grows meanwhile.
        for user in graph.users[node]:
            match user:
                case Node(Add(), [_, Node(Constant(value=0))]) if user.shape == node.shape:
                    yield user, node
                case Node(Reshape() | Transpose()):
                    sums.append(user)


def _kernels(match: Match) -> list[tuple[dict[str, Factor], dict[str, Factor]]]:
    """Return the matrices that each kernel reads, and those that it gives."""
    uses, factors, kernels = dict(match.uses), dict(match.factors), []
    if forward := uses.pop("result", None):
        read = {"query": factors["query"], "key": factors["key"], "value": forward.other}
        kernels.append((read, {"result": forward.result}))
    for name, partner in ("query", "key_gradient"), ("key", "query_gradient"):
        if partner in uses and uses[partner].other != factors[name]:
            factors[f"{name}_again"] = uses[partner].other
    if uses:
        kernels.append((factors, {name: use.result for name, use in uses.items()}))
    return kernels


def _arranged(matrices: Node, result: Factor) -> Node:
    """Add up the pieces, and the matrices along axes that the result lacks. Give it its order."""
    present = tuple([axis for axis in result.axes if axis is not None])
    extra = [i for i, axis in enumerate(result.axes) if axis is None]
    extra += [-3] * (matrices.ndim > len(result.axes))
    if summed := [axis for axis in extra if matrices.shape[axis] != 1]:
        matrices = ops.sum(matrices, summed)
    total = ops.reshape(matrices, [result.node.shape[axis] for axis in present])
    return ops.transpose(total, inverse_axes(present))
