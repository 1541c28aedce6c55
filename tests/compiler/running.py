from staticgraph.compiler import compile_graph
from staticgraph.ir import trace


def compiled(function, *arrays):
    return compile_graph(trace(function, *arrays))


def run(function, *arrays):
    """Compile a function of `ops`, and return its first result on these arrays."""
    return compiled(function, *arrays)(arrays)[0]
