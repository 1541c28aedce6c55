"""From a graph to something that runs: passes, fusion, a memory plan and a backend."""

from collections.abc import Sequence

from staticgraph.compiler.executable import Executable, Interpreted, Rejected
from staticgraph.ir.graph import Graph
from staticgraph.support.arrays import Array, array_module
from staticgraph.support.settings import emulates_cuda

__all__ = ["Executable", "Interpreted", "Rejected", "compile_graph"]


def compile_graph(graph: Graph, inputs: Sequence[Array] = ()) -> Executable:
    """Compile `graph` for where its `inputs` lie. Those that are left out are on the host.

    A graph with a dtype that kernels lack is interpreted.
    """
    # LLVM takes a while to load, and eager programs never need it.
    from staticgraph.compiler.schedule.build import make_schedule
    from staticgraph.compiler.schedule.materialize import has_kernel_dtypes
    from staticgraph.compiler.targets.cpu.executable import CpuExecutable
    from staticgraph_kernels.cpu.host import current_target

    if not has_kernel_dtypes(graph):
        return Interpreted(graph)
    if array_module(*inputs).__name__ == "cupy" or emulates_cuda():
        from staticgraph.compiler.targets.cuda.executable import compile_for_cuda

        return compile_for_cuda(graph, inputs)
    return CpuExecutable(make_schedule(graph, current_target().threads))
