"""A symbolic graph that is made from some runs of a model, and then held to all the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from staticgraph.errors import InvalidType
from staticgraph.export.dynamic.bounds import bounds_of
from staticgraph.export.dynamic.comparing import Comparison
from staticgraph.export.dynamic.formulas import Explanations, wrapping_product
from staticgraph.export.frozen import Frozen
from staticgraph.export.inlining import primitives_of
from staticgraph.ir import Graph, Kind, Shape
from staticgraph.ir.families import Unsupported, generalize, numbers_of
from staticgraph.ir.movement import Slice
from staticgraph.ir.numbering import split_op
from staticgraph.ir.reductions import Sum
from staticgraph.ir.scan import Scan, nested_nodes
from staticgraph.ir.sizes import Atom, Formula, Size, evaluator, is_symbol
from staticgraph.ir.sources import Scalar

Sizes = tuple[int, ...]
"""A size for each dynamic axis."""

_TAKE_EMPTY_ARRAYS = (Kind.VIEW, Kind.ASSEMBLY, Kind.ELEMENTWISE)


class Run:
    """What the model does at some sizes. `record` gives its graph again once that is dropped."""

    def __init__(
        self, sizes: Sizes, model: Frozen, structure: int, record: Callable[[Sizes], Frozen]
    ) -> None:
        self.sizes, self.structure, self._record = sizes, structure, record
        self._model: Frozen | None = model
        self.numbers = numbers_of(model.graph)
        self.is_typical = min(sizes) > 1 and all(node.size for node in model.graph.nodes)
        self.clamps = hash(tuple(_clamps(model.graph)))
        """Which limits of its slices lie at an end of their axes, and which slices are empty."""

    @property
    def model(self) -> Frozen:
        self._model = self._model or self._record(self.sizes)
        return self._model

    def drop_model(self) -> None:
        self._model = None


def _clamps(graph: Graph) -> Iterator[bool]:
    for node in nested_nodes(graph):
        if isinstance(node.op, Slice):
            for taken, size in zip(node.op.box, node.inputs[0].shape, strict=True):
                low, high = (0, size) if taken.step > 0 else (-1, size - 1)
                yield from (taken.start <= low, taken.start >= high, not taken)
                yield from (taken.stop <= low, taken.stop >= high)


class Candidate:
    """`places` has an argument and its axis for each dynamic axis. Raises `Unsupported`."""

    def __init__(
        self, runs: Sequence[Run], places: Sequence[tuple[int, int]], comparison: Comparison
    ) -> None:
        self.runs, self._comparison = list(runs), comparison
        first, others = runs[0], [run.numbers for run in runs[1:]]
        self._family = family = generalize(first.model.graph, others, guesser=Explanations)
        self.model = first.model.with_graph(family.graph)
        self.symbols: list[Any] = [self.model.arguments[i].shape[axis] for i, axis in places]
        if not all(map(is_symbol, self.symbols)) or len(set(self.symbols)) < len(places):
            raise Unsupported("the runs do not tell the axes apart")
        conditions = [difference for a, b in family.conditions for difference in (a - b, b - a)]
        primitives = primitives_of(family.graph)
        conditions += [size - 1 for size in (*family.nonzero, *_positive(family.graph, primitives))]
        self.conditions = [size for size in dict.fromkeys(conditions) if type(size) is Size]
        self._evaluate = evaluator(self.symbols, [*self.conditions, *bounds_of(primitives)])
        self.explains = functools.cache(self._explains)

    def accepts(self, sizes: Sizes) -> bool:
        try:
            return min(self._evaluate(*sizes), default=0) >= 0
        except ArithmeticError:
            return False

    def atoms(self) -> list[Atom]:
        """Return the quotients and maxima in the graph's settings."""
        ops = [node.op for node in nested_nodes(self.model.graph)]
        numbers = [number for op in ops for number in split_op(op)[1]]
        numbers += [op.value for op in ops if isinstance(op, Scalar)]
        found: dict[Atom, None] = {}
        while numbers:
            if type(number := numbers.pop()) is Formula:
                numbers += number.operands
            elif type(number) is Size:
                for atom in (atom for atoms, _ in number.terms for atom in atoms):
                    if atom.operand is not None and atom not in found:
                        found[atom] = None
                        numbers += atom.operand, atom.divisor
        return list(found)

    def at(self, sizes: Sizes) -> Frozen:
        values = dict(zip(self.symbols, sizes, strict=True))
        return self.model.with_graph(self._family.at([values[s] for s in self._family.symbols]))

    def _explains(self, run: Run) -> bool:
        """Tell whether the graph accepts the run's sizes, and then does what the model does."""
        if not self.accepts(run.sizes):
            return False
        if run.structure == self.runs[0].structure and self._family.match(run.numbers) is not None:
            run.drop_model()  # Its numbers say as much, in far less memory.
            return True
        ours = self.giving_same_elements(run)
        return ours is not None and _result_shapes(ours) == _result_shapes(run.model)

    def giving_same_elements(self, run: Run) -> Frozen | None:
        """Return the graph at the run's sizes, unless its results differ in more than shape."""
        try:
            ours = self.at(run.sizes)
        except (InvalidType, ValueError, IndexError, ArithmeticError):
            return None
        return ours if self._comparison.give_same_elements(ours, run.model) else None


def _result_shapes(model: Frozen) -> list[Shape]:
    return [node.shape for node in model.graph.outputs]


def _positive(graph: Graph, primitives: Graph) -> Iterator[Any]:
    """Yield what must not be 0: runtimes differ on empty arrays, and Python divides by none."""
    for node in nested_nodes(graph):
        if isinstance(node.op, Scan):
            yield node.op.length
        if node.op.kind not in _TAKE_EMPTY_ARRAYS and not isinstance(node.op, Sum):
            yield from (size for x in node.inputs for size in x.shape)
    formulas = [node.op.value for node in nested_nodes(primitives) if isinstance(node.op, Scalar)]
    while formulas:
        if type(formula := formulas.pop()) is Formula and formula.function is not wrapping_product:
            formulas += formula.operands
            if formula.function.__name__ in ("truediv", "pow", "log"):
                is_quotient = formula.function.__name__ == "truediv"
                yield from _factors(formula.operands[is_quotient])


def _factors(number: Any) -> Iterator[Any]:
    if type(number) is Size:
        yield number
    elif type(number) is Formula and number.function.__name__ == "mul":
        for operand in number.operands:
            yield from _factors(operand)
