"""From a graph to something that runs: passes, fusion, a memory plan and a backend."""

from collections.abc import Sequence
from typing import Protocol

from staticgraph.compiler.executable import Compiled, Executable, Interpreted, Rejected
from staticgraph.ir.families import Unsupported
from staticgraph.ir.graph import Graph
from staticgraph.ir.scan import nested_nodes
from staticgraph.ir.sizes import Size, Undecided
from staticgraph.support.arrays import Array
from staticgraph.support.forking import compiling

__all__ = ["Compiled", "Executable", "Interpreted", "Rejected", "compile_family", "compile_graph"]


class Symbolic(Protocol):
    """A `Family`, or a graph with symbolic sizes that was read from a file."""

    @property
    def graph(self) -> Graph: ...

    @property
    def symbols(self) -> Sequence[Size]: ...


def compile_graph(graph: Graph, inputs: Sequence[Array] = ()) -> Executable:
    """Compile `graph` for where its `inputs` lie. Those that are left out are on the host.

    A graph with a dtype that kernels lack is interpreted.
    """
    try:
        return _compile(graph, (), inputs).bind(())
    except Unsupported as refusal:
        interpreted = Interpreted(graph)
        interpreted.reason = str(refusal)
        return interpreted


def compile_family(family: Symbolic, inputs: Sequence[Array] = ()) -> Compiled:
    """Compile for all sizes at once, or raise `Unsupported`. `inputs` are those of any one call."""
    try:
        return _compile(family.graph, family.symbols, inputs)
    except Undecided as error:
        raise Unsupported(f"a pass cannot do without a size: {error}") from error


def _compile(graph: Graph, symbols: Sequence[Size], inputs: Sequence[Array]) -> Compiled:
    with compiling:
        # LLVM takes a while to load, and eager programs never need it.
        from staticgraph.compiler.schedule.materialize import code
        from staticgraph.compiler.targets import target_for

        target = target_for(graph, inputs)
        dtypes = {node.dtype for node in nested_nodes(graph)}
        if lacking := {str(dtype) for dtype in dtypes if code(dtype) not in target.dtypes}:
            raise Unsupported(f"there are no kernels here for {min(lacking)}")
        return target.compile(graph, symbols)
