"""From a graph to something that runs: passes, fusion, a memory plan and a backend."""

from collections.abc import Sequence

from staticgraph.compiler.executable import Executable, Interpreted, Rejected
from staticgraph.ir.graph import Graph
from staticgraph.support.arrays import Array
from staticgraph.support.forking import compiling

__all__ = ["Executable", "Interpreted", "Rejected", "compile_graph"]


def compile_graph(graph: Graph, inputs: Sequence[Array] = ()) -> Executable:
    """Compile `graph` for where its `inputs` lie. Those that are left out are on the host.

    A graph with a dtype that kernels lack is interpreted.
    """
    with compiling:
        # LLVM takes a while to load, and eager programs never need it.
        from staticgraph.compiler.schedule.materialize import code
        from staticgraph.compiler.targets import target_for

        target = target_for(graph, inputs)
        if lacking := {str(x.dtype) for x in graph.nodes if code(x.dtype) not in target.dtypes}:
            interpreted = Interpreted(graph)
            interpreted.reason = f"there are no kernels here for {min(lacking)}"
            return interpreted
        return target.compile(graph)
