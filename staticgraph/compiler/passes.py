"""The passes, in the order in which they run."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from staticgraph.compiler import batching, shaping
from staticgraph.compiler.layouts import LAYOUTS
from staticgraph.compiler.rewriting import Rules, rewrite
from staticgraph.compiler.simplify import SIMPLIFY
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Kind
from staticgraph.ir.verifier import MalformedGraph, verify
from staticgraph.settings import debugging

Pass = Callable[[Graph], Graph]


def _joined(*tables: Rules) -> Rules:
    return {kind: [rule for table in tables for rule in table.get(kind, ())] for kind in Kind}


def _replacing(find: Callable[[Graph], dict[Node, Node]], rules: Rules) -> Pass:
    def run(graph: Graph) -> Graph:
        replacements = find(graph)
        return rewrite(graph, rules, replacements) if replacements else graph

    return run


_TIDY = _joined(SIMPLIFY, LAYOUTS)
_FINAL = _joined(SIMPLIFY, LAYOUTS, shaping.KERNEL_FORMS)

OPTIONAL_PASSES: dict[str, Pass] = {
    "merge-sums": _replacing(batching.merge_sums, _TIDY),
    "batch-early": _replacing(batching.batch_early_products, _TIDY),
    "batch-late": _replacing(batching.batch_late_products, _TIDY),
}
PASSES: dict[str, Pass] = {
    "simplify": lambda graph: rewrite(graph, _TIDY),
    "guard-checks": shaping.guard_checks,
    **OPTIONAL_PASSES,
    "kernel-forms": lambda graph: rewrite(graph, _FINAL),
    "share-transposes": _replacing(shaping.share_transposed_operands, _FINAL),
}


def optimize(graph: Graph) -> Graph:
    """Return an equal graph of primitives, ready for fusion."""
    skipped = OPTIONAL_PASSES.keys() & os.environ.get("STATICGRAPH_SKIP_PASSES", "").split(",")
    for name, run in PASSES.items():
        if name in skipped:
            continue
        graph = run(graph)
        if debugging("passes"):
            print(f"after {name}: {graph}", file=sys.stderr)
        if debugging("guard"):
            try:
                verify(graph)
            except MalformedGraph as error:
                raise MalformedGraph(f"the pass {name} is at fault: {error}") from error
    return graph
