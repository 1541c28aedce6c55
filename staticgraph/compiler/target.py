"""What the compiler needs to know about a backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from staticgraph.compiler.executable import Compiled
from staticgraph.compiler.passes.pipeline import TIDY
from staticgraph.compiler.passes.rewriting import Pass
from staticgraph.compiler.passes.weights import Weights, fold_scales, fold_weights, narrow_weights
from staticgraph.ir.graph import Graph
from staticgraph.ir.sizes import Size
from staticgraph_kernels.description import DTYPES


class Target:
    """A backend subclasses this. As it stands, it gives schedules that any backend can take."""

    dtypes: frozenset[str] = DTYPES
    early_passes: Mapping[str, Pass] = {}
    """Its own passes, to run before `legalize`."""
    late_passes: Mapping[str, Pass] = {}
    overlaps_collectives = False
    """Whether kernels start a collective and wait for it later. Otherwise its reference runs."""
    runs_routines = False
    """Whether it takes numba's kernels. Otherwise Python runs those of users."""
    puts_in_order = False
    """Whether its `Put` kernel keeps the last of several values for one row."""
    fuses_scatters = False
    """Whether it takes a `ScatterMap`. Otherwise a scatter's updates are stored."""
    has_private_caches = False
    """Whether memory is quicker to write for the thread that wrote it last."""

    def own(self, weights: Weights) -> None:
        """Add the passes for weights that never change. They alter the graph's inputs."""
        first = {"fold-scales": weights.replacing(fold_scales, TIDY)}
        if weights.storage != "float32":
            first["narrow-weights"] = weights.replacing(narrow_weights, TIDY)
        self.early_passes = {**first, **self.early_passes}
        last = {**self.weight_passes(weights), "fold-weights": weights.replacing(fold_weights, {})}
        self.late_passes = {**self.late_passes, **last}

    def weight_passes(self, weights: Weights) -> Mapping[str, Pass]:
        return {}

    def compile(self, graph: Graph, symbols: Sequence[Size] = ()) -> Compiled:
        raise NotImplementedError
