"""The passes, in the order in which they run."""

from __future__ import annotations

import sys
from collections.abc import Callable

from staticgraph.compiler.passes import batching, legalize
from staticgraph.compiler.passes.collectives import chain_collectives
from staticgraph.compiler.passes.layouts import LAYOUTS
from staticgraph.compiler.passes.rewriting import Rules, rewrite
from staticgraph.compiler.passes.simplify import SIMPLIFY
from staticgraph.compiler.targets.cpu import winograd
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Kind
from staticgraph.ir.verifier import MalformedGraph, verify
from staticgraph.support.settings import debugging, skipped_passes

Pass = Callable[[Graph], Graph]


def _joined(*tables: Rules) -> Rules:
    return {kind: [rule for table in tables for rule in table.get(kind, ())] for kind in Kind}


def _replacing(find: Callable[[Graph], dict[Node, Node]], rules: Rules) -> Pass:
    def run(graph: Graph) -> Graph:
        replacements = find(graph)
        return rewrite(graph, rules, replacements, revisit=()) if replacements else graph

    return run


_TIDY = _joined(SIMPLIFY, LAYOUTS)
_FINAL = _joined(SIMPLIFY, LAYOUTS, legalize.KERNEL_FORMS)

_REQUIRED = ("chain-collectives", "simplify", "guard-checks", "kernel-forms")


def _passes(threads: int) -> dict[str, Pass]:
    for_cpu = {
        "winograd": _replacing(winograd.transform_convolutions, _TIDY),
        "split-sums": _replacing(lambda graph: legalize.split_long_sums(graph, threads), _TIDY),
    }
    sharing = _replacing(legalize.share_transposed_operands, _FINAL)
    return {
        "chain-collectives": chain_collectives,
        "simplify": lambda graph: rewrite(graph, _TIDY),
        "guard-checks": legalize.guard_checks,
        "merge-sums": _replacing(batching.merge_sums, _TIDY),
        "batch-early": _replacing(batching.batch_early_products, _TIDY),
        "batch-late": _replacing(batching.batch_late_products, _TIDY),
        **(for_cpu if threads else {}),
        "kernel-forms": lambda graph: rewrite(graph, _FINAL, revisit=legalize.KERNEL_FORMS),
        **({"share-transposes": sharing} if threads else {}),
    }


def optimize(graph: Graph, threads: int = 0) -> Graph:
    """Return an equal graph of primitives, ready for fusion. `threads` is 0 except on a CPU."""
    skipped = skipped_passes()
    for name, run in _passes(threads).items():
        if name in skipped and name not in _REQUIRED:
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
