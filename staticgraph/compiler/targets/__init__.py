"""The backends. Each is one folder, with a `Target` and an `Executable`."""

from collections.abc import Sequence

from staticgraph.compiler.target import Target
from staticgraph.ir.graph import Graph
from staticgraph.support.arrays import Array, is_gpu_array
from staticgraph.support.settings import emulates_cuda


def target_for(graph: Graph, inputs: Sequence[Array]) -> Target:
    if emulates_cuda() or any(map(is_gpu_array, inputs)):
        from staticgraph.compiler.targets.cuda.executable import CudaTarget

        return CudaTarget(graph, inputs)
    from staticgraph.compiler.targets.cpu.executable import CpuTarget

    return CpuTarget()
