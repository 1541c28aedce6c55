"""From a graph to something that runs: passes, fusion, a memory plan and a backend."""

from staticgraph.compiler.executable import Executable, Interpreted, Rejected
from staticgraph.ir.graph import Graph

__all__ = ["Executable", "Interpreted", "Rejected", "compile_graph"]


def compile_graph(graph: Graph) -> Executable:
    """Compile `graph` for the host. A graph with a dtype that kernels lack is interpreted."""
    # LLVM takes a while to load, and eager programs never need it.
    from staticgraph.compiler.cpu import CpuExecutable
    from staticgraph.compiler.roles import has_kernel_dtypes
    from staticgraph.compiler.scheduling import make_schedule
    from staticgraph_kernels.cpu.host import current_target

    if not has_kernel_dtypes(graph):
        return Interpreted(graph)
    return CpuExecutable(make_schedule(graph, current_target().threads))
