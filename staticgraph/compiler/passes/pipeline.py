"""The passes, in the order in which they run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping

from staticgraph.compiler.passes import batching, legalize
from staticgraph.compiler.passes.collectives import chain_collectives
from staticgraph.compiler.passes.layouts import LAYOUTS
from staticgraph.compiler.passes.loops import optimize_loops
from staticgraph.compiler.passes.mixing import mark_mixed_convolutions
from staticgraph.compiler.passes.rewriting import Pass, Rules, rewrite
from staticgraph.compiler.passes.rolling import roll_loops
from staticgraph.compiler.passes.simplify import SIMPLIFY
from staticgraph.compiler.passes.split_k import reduce_in_chunks
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Kind
from staticgraph.ir.recomputing import Recomputed
from staticgraph.ir.verifier import MalformedGraph, verify
from staticgraph.support.settings import debugging, skipped_passes


def _joined(*tables: Rules) -> Rules:
    return {kind: [rule for table in tables for rule in table.get(kind, ())] for kind in Kind}


_LEGALIZE = _joined(
    legalize.LEGALIZE, {Kind.REDUCTION: (reduce_in_chunks, legalize.widen_long_sums)}
)
TIDY = _joined(SIMPLIFY, LAYOUTS)
FINAL = _joined(TIDY, _LEGALIZE)

_REQUIRED = ("chain-collectives", "simplify", "hoist-checks", "loops", "legalize")


def replacing(find: Callable[[Graph], dict[Node, Node]], rules: Rules = TIDY) -> Pass:
    """Return a pass that makes the replacements that `find` returns, and tidies up after them."""

    def run(graph: Graph) -> Graph:
        replacements = find(graph)
        return rewrite(graph, rules, replacements, revisit=()) if replacements else graph

    return run


def _prepared(graph: Graph) -> Graph:
    return legalize.hoist_checks(rewrite(graph, TIDY))


def optimize(graph: Graph, early: Mapping[str, Pass], late: Mapping[str, Pass]) -> Graph:
    """Return an equal graph of primitives, ready for fusion. A target adds `early` and `late`."""
    # What a program computes again to save memory is not to be kept for a batch.
    is_lean = any(type(node.op) is Recomputed for node in graph.nodes)
    passes: dict[str, Pass] = {
        "chain-collectives": chain_collectives,
        "roll-loops": lambda graph: roll_loops(graph, is_lean),
        "simplify": lambda graph: rewrite(graph, TIDY, mark_mixed_convolutions(graph)),
        "hoist-checks": legalize.hoist_checks,
        "loops": lambda graph: optimize_loops(graph, _prepared),
        "merge-sums": replacing(lambda graph: batching.merge_sums(graph, is_lean)),
        "batch-early": replacing(batching.batch_early_products),
        "batch-late": replacing(batching.batch_late_products),
        **early,
        "legalize": lambda graph: rewrite(graph, FINAL, revisit=(Kind.CONTRACTION, Kind.REDUCTION)),
        **late,
    }
    skipped = {*skipped_passes(), *["batch-early", "batch-late"] * is_lean}
    for name, run in passes.items():
        if name in skipped and name not in _REQUIRED:
            continue
        graph = run(graph)
        if debugging("passes"):
            print(f"after {name}: {graph}", file=sys.stderr)
        if debugging("canary"):
            try:
                verify(graph)
            except MalformedGraph as error:
                raise MalformedGraph(f"the pass {name} is at fault: {error}") from error
    return graph
