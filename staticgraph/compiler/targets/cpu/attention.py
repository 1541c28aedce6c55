"""Gives attention and its gradient one kernel each, where that is quicker than their parts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from staticgraph.compiler.passes.attention import Factor, Match, find_attention
from staticgraph.compiler.passes.internal_ops import FusedAttention
from staticgraph.compiler.schedule.materialize import code
from staticgraph.ir import ops
from staticgraph.ir.elementwise import Add
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.movement import Reshape, Transpose, inverse_axes
from staticgraph.ir.scan import Result
from staticgraph.ir.sizes import is_symbolic, typical
from staticgraph.ir.sources import Constant
from staticgraph.ir.spec import Spec
from staticgraph_kernels.cpu.attention import panel_width
from staticgraph_kernels.cpu.frame import parts_for
from staticgraph_kernels.cpu.host import Cpu, current_cpu
from staticgraph_kernels.description import Access, Attention, ceil_div, itemsize

_NUMBERS = ("scale", "hidden", "ratio", "gain")
_BUSY_ENOUGH = 0.85


def fuse_attention(graph: Graph, threads: int) -> dict[Node, Node]:
    cpu, replacements = current_cpu()._replace(threads=threads), dict[Node, Node]()
    for match in find_attention(graph):
        if _has_kernel(match) and _is_quicker(match, cpu):
            for kernel in _kernels(match):
                replacements |= _fused(match, *kernel, cpu)
    return replacements | dict(_additions_of_zero(graph, list(replacements)))


def _additions_of_zero(graph: Graph, sums: list[Node]) -> Iterator[tuple[Node, Node]]:
    """The gradient of a split adds 0 to each part, which changes only -0. No sum is that."""
    for node in sums:  # It grows meanwhile.
        for user in graph.users[node]:
            match user:
                case Node(Add(), [_, Node(Constant(value=0))]) if user.shape == node.shape:
                    yield user, node
                case Node(Reshape() | Transpose()):
                    sums.append(user)


def _widths(match: Match) -> list[Any]:
    factors = [*match.factors.values(), *[use.other for use in match.uses.values()]]
    return [factor.width for factor in factors]


def _has_kernel(match: Match) -> bool:
    return not any([is_symbolic(width) or width < 2 for width in _widths(match)])


def _is_quicker(match: Match, cpu: Cpu) -> bool:
    """The kernels save on each score, and pay for copying operands and for lanes with no query."""
    weights = match.weights
    if all(map(is_symbolic, weights.shape[-2:])):  # Later calls may be of any length.
        return True
    queries, keys = (max(typical(size), 1) for size in weights.shape[-2:])
    panel = panel_width(code(weights.dtype), cpu)
    scores_per_element = queries * keys / (queries + keys) / max(_widths(match))
    lanes_per_query = ceil_div(queries, panel) * panel / queries
    # With the forward pass at hand, a gradient's kernel repeats work that the parts would share.
    repeats = "result" in match.uses and len(match.uses) > 1
    may_skip = match.is_causal or "bias" in match.operands or "allowed" in match.operands
    is_cached = typical(weights.spec.nbytes) < 8 * cpu.l2_bytes * cpu.threads
    needed = 0.3 if not repeats else 4 if is_cached and not may_skip else 0.5
    return scores_per_element >= needed * lanes_per_query**4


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


def _fused(
    match: Match, read: dict[str, Factor], given: dict[str, Factor], cpu: Cpu
) -> dict[Node, Node]:
    *batch, queries, keys = match.weights.shape
    dtype, fields = match.weights.dtype, dict[str, Any]()
    operands = {name: factor.matrices() for name, factor in read.items()}
    for name, node in match.operands.items():
        if name in _NUMBERS and isinstance(node.op, Constant):
            fields[name] = node.op.bits
        else:
            operands[name] = node if name in ("bias", "allowed") else ops.reshape(node, ())
    for number, name in enumerate([*operands, *given, "workspace"]):
        fields[name] = Access(number, "", ())
    depth, features = (
        x.shape[-1] for x in (operands["key"], operands.get("gradient") or operands["value"])
    )
    sizes = tuple(batch), queries, keys, depth, features, code(dtype)
    options = match.is_causal, match.zeroes_empty_rows, match.rounds_to_bfloat16
    kernel = _cut(Attention(*sizes, *options, 0, 0, 0, 0, **fields), cpu)
    grids = kernel.grids()
    outputs = tuple([Spec(grids[name], dtype) for name in (*given, "workspace")])
    inputs = [ops.broadcast_to(node, grids[name]) for name, node in operands.items()]
    fused = Node(FusedAttention(kernel, outputs), inputs, match.weights.site)
    return {
        result.node: _arranged(Result.of(fused, number)(fused), result)
        for number, result in enumerate(given.values())
    }


def _cut(kernel: Attention, cpu: Cpu) -> Attention:
    """Choose the blocks, and the fewest pieces of a matrix that keep the threads busy."""
    panel = panel_width(kernel.dtype, cpu)
    heads, queries, keys = map(typical, (math.prod(kernel.batch), kernel.queries, kernel.keys))
    # Each block sweeps over the keys, the values and their gradients, so few should if they spill.
    swept = keys * (kernel.depth + kernel.features) * itemsize(kernel.dtype)
    spill = swept * (2 if kernel.gradient else 1) / cpu.l2_bytes
    block = panel * min(4 if spill > 8 else 2 if spill > 1 else 1, max(queries // (4 * panel), 1))
    threads = parts_for(typical(kernel.multiplications) * 2 / panel, cpu)

    def share_busy(pieces: int) -> float:
        tasks = max(heads, 1) * pieces
        return min(tasks / (ceil_div(tasks, threads) * threads), _BUSY_ENOUGH)

    pieces = max(
        range(1, min(ceil_div(queries, 2 * block), threads) + 1), key=share_busy, default=1
    )
    is_fixed = not any(map(is_symbolic, (*kernel.batch, kernel.queries, kernel.keys)))
    slots = min(threads, heads * pieces) if is_fixed else cpu.threads
    return kernel._replace(block=block, panel=panel, pieces=pieces, slots=slots)


def _arranged(matrices: Node, result: Factor) -> Node:
    """Add up the pieces, and the matrices along axes that the result lacks. Give it its order."""
    present = tuple([axis for axis in result.axes if axis is not None])
    extra = [i for i, axis in enumerate(result.axes) if axis is None]
    extra += [-3] * (matrices.ndim > len(result.axes))
    if summed := [axis for axis in extra if matrices.shape[axis] != 1]:
        matrices = ops.sum(matrices, summed)
    total = ops.reshape(matrices, [result.node.shape[axis] for axis in present])
    return ops.transpose(total, inverse_axes(present))
