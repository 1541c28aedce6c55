"""From a graph to something that runs: passes, fusion, a memory plan and a backend."""

from staticgraph.compiler.executable import Executable, Interpreted, Rejected
from staticgraph.ir.graph import Graph

__all__ = ["Executable", "Interpreted", "Rejected", "compile_graph"]


def compile_graph(graph: Graph) -> Executable:
    """Compile `graph` for the host."""
    return Interpreted(graph)
