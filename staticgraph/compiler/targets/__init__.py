"""The backends. Each has a `Target`, and an `Executable` of its own or the CPU's."""

from collections.abc import Sequence

from staticgraph.compiler.target import Target
from staticgraph.ir.graph import Graph
from staticgraph.support.arrays import Array, is_gpu_array
from staticgraph.support.settings import backend, emulates_cuda


def target_for(graph: Graph, inputs: Sequence[Array]) -> Target:
    if emulates_cuda() or any(map(is_gpu_array, inputs)):
        from staticgraph.compiler.targets.cuda.executable import CudaTarget

        return CudaTarget(graph, inputs)
    return host_target()


def host_target() -> Target:
    from staticgraph.compiler.targets.cpu.executable import CpuTarget
    from staticgraph_kernels.cpu.runtime import obstacle

    if backend() == "numba" or obstacle() is not None:
        from staticgraph.compiler.targets.numba import NumbaTarget

        return NumbaTarget()
    return CpuTarget()
