"""The numba backend. It shares the CPU's schedules and threads, and none of its vector code."""

from __future__ import annotations

from collections.abc import Sequence

from staticgraph.compiler.executable import Compiled
from staticgraph.compiler.schedule.build import make_schedule
from staticgraph.compiler.target import Target
from staticgraph.compiler.targets.cpu.executable import CpuCode
from staticgraph.ir.graph import Graph
from staticgraph.ir.sizes import Size
from staticgraph_kernels.numba.backend import NumbaGenerator


class NumbaTarget(Target):
    overlaps_collectives = True
    runs_routines = True
    puts_in_order = True

    def compile(self, graph: Graph, symbols: Sequence[Size] = ()) -> Compiled:
        return CpuCode(make_schedule(graph, self), symbols, NumbaGenerator())
