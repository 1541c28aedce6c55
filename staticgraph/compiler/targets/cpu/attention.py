"""Gives attention and its gradient one kernel each, where that is quicker than their parts."""

from __future__ import annotations

import math

from staticgraph.compiler.passes.attention import Match
from staticgraph.compiler.passes.attention_kernels import Named, kernel_results, replace_attention
from staticgraph.compiler.schedule.materialize import code
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.sizes import is_symbolic, typical
from staticgraph_kernels.cpu.attention import panel_width
from staticgraph_kernels.cpu.frame import parts_for
from staticgraph_kernels.cpu.host import Cpu, current_cpu
from staticgraph_kernels.description import Attention, ceil_div, itemsize

_BUSY_ENOUGH = 0.85


def fuse_attention(graph: Graph, threads: int) -> dict[Node, Node]:
    cpu = current_cpu()._replace(threads=threads)

    def compute(match: Match, operands: Named, results: list[str]) -> Named:
        return kernel_results(match, operands, [*results, "workspace"], lambda x: _cut(x, cpu))

    return replace_attention(graph, lambda match: _is_quicker(match, cpu), compute)


def _is_quicker(match: Match, cpu: Cpu) -> bool:
    """The kernels save on each score, and pay for copying operands and for lanes with no query."""
    weights = match.weights
    if all(map(is_symbolic, weights.shape[-2:])):  # Later calls may be of any length.
        return True
    queries, keys = (max(typical(size), 1) for size in weights.shape[-2:])
    panel = panel_width(code(weights.dtype), cpu)
    scores_per_element = queries * keys / (queries + keys) / max(match.widths)
    lanes_per_query = ceil_div(queries, panel) * panel / queries
    # With the forward pass at hand, a gradient's kernel repeats work that the parts would share.
    repeats = "result" in match.uses and len(match.uses) > 1
    may_skip = match.is_causal or "bias" in match.operands or "allowed" in match.operands
    is_cached = typical(weights.spec.nbytes) < 8 * cpu.l2_bytes * cpu.threads
    needed = 0.3 if not repeats else 4 if is_cached and not may_skip else 0.5
    return scores_per_element >= needed * lanes_per_query**4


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
