"""From a graph to something that runs: passes, fusion, a memory plan and a backend."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from staticgraph.compiler.executable import Compiled, Executable, Interpreted, Rejected
from staticgraph.errors import refusal
from staticgraph.ir.families import Unsupported
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.scan import nested_nodes
from staticgraph.ir.sizes import Size, Undecided
from staticgraph.support.arrays import Array
from staticgraph.support.forking import compiling

if TYPE_CHECKING:
    from staticgraph.compiler.passes.weights import Weights

__all__ = [
    "Compiled", "Executable", "Interpreted", "Rejected", "compile_family", "compile_frozen",
    "compile_graph",
]  # fmt: skip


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
        interpreted = Interpreted(graph, inputs=inputs)
        interpreted.reason = str(refusal)
        return interpreted


def compile_family(family: Symbolic, inputs: Sequence[Array] = ()) -> Compiled:
    """Compile for all sizes at once, or raise `Unsupported`. `inputs` are those of any one call."""
    try:
        return _compile(family.graph, family.symbols, inputs)
    except Undecided as error:
        raise Unsupported(f"a pass cannot do without a size: {error}") from error


def compile_frozen(
    graph: Graph, symbols: Sequence[Size], arrays: Mapping[Node, Array], storage: str
) -> tuple[Callable[[Sequence[int]], Executable], list[Array]]:
    """Compile for the host a graph whose last inputs hold `arrays`, which only it may change.

    Return what binds the symbols, and new arrays to pass in place of those.
    """
    from staticgraph.compiler.passes.weights import Weights

    weights, code = Weights(arrays, storage), None
    try:
        code = _compile(graph, symbols, (), weights)
        graph = weights.graph or graph
    except (Unsupported, Undecided) as error:
        if storage != "float32":
            cause, fix = f"the model cannot be compiled: {error}.", 'leave weights="float32".'
            raise refusal(f"weights cannot be stored as {storage}.", cause, fix) from None
        weights = Weights(arrays)

    def bind(sizes: Sequence[int]) -> Executable:
        with contextlib.suppress(Unsupported):  # The kernels' bounds are not proved at these sizes.
            if code is not None:
                return code.bind(sizes)
        return Interpreted(graph, dict(zip(symbols, sizes, strict=True)))

    return bind, [weights.owned(x) for x in graph.inputs if x in weights.arrays]


def _compile(
    graph: Graph, symbols: Sequence[Size], inputs: Sequence[Array], weights: Weights | None = None
) -> Compiled:
    with compiling:
        # LLVM takes a while to load, and eager programs never need it.
        from staticgraph.compiler.schedule.materialize import code
        from staticgraph.compiler.targets import host_target, target_for

        target = target_for(graph, inputs) if weights is None else host_target()
        dtypes = {node.dtype for node in nested_nodes(graph)}
        if weights is not None:
            target.own(weights)
            dtypes.add(weights.storage)
        if lacking := {str(dtype) for dtype in dtypes if code(dtype) not in target.dtypes}:
            raise Unsupported(f"there are no kernels here for {min(lacking)}")
        return target.compile(graph, symbols)
