"""Gives attention kernels of its own where its weights would take much of a GPU's memory."""

from __future__ import annotations

from staticgraph.compiler.passes.attention import Match
from staticgraph.compiler.passes.attention_kernels import Named, kernel_results, replace_attention
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.sizes import is_symbolic, typical
from staticgraph_kernels.cuda.attention import WIDEST

MOST_STORED_BYTES = 128 << 20
"""The kernels compute scores several times, so weights up to this size are stored instead."""

_OF_KEYS = ("key_gradient", "value_gradient")


def fuse_attention(graph: Graph) -> dict[Node, Node]:
    return replace_attention(graph, _is_worth_it, _compute)


def _is_worth_it(match: Match) -> bool:
    weights = match.weights
    may_grow = all(map(is_symbolic, weights.shape[-2:]))
    is_large = typical(weights.spec.nbytes) > MOST_STORED_BYTES
    return max(match.widths) <= WIDEST and (may_grow or is_large)


def _compute(match: Match, matrices: Named, results: list[str]) -> Named:
    """Sums over the queries get a second kernel, so that they need no atomics."""
    of_keys = [name for name in results if name in _OF_KEYS]
    of_queries = [name for name in results if name not in _OF_KEYS] + ["statistics"] * bool(of_keys)
    found = kernel_results(match, matrices, of_queries)
    if of_keys:
        found |= kernel_results(match, matrices | {"statistics": found["statistics"]}, of_keys)
    return found
