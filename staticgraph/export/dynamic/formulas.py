"""Explains by the inputs' sizes the numbers that Python computed, such as `min(len(x), 64)`.

A decorated call reads such a number from each trace. An exported file has no Python, so it needs
an expression. One is taken only if it gives every example's number exactly, bit for bit.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import Site
from staticgraph.ir import Node
from staticgraph.ir.elementwise import GOLDEN_GAMMA
from staticgraph.ir.guesses import Column, Guesses
from staticgraph.ir.sizes import Formula, Size, larger, smaller
from staticgraph.ir.sources import Constant, Input

Points = Sequence[tuple[int, int]]
"""A size and the number that is to be explained, in each example."""
Rule = Callable[[Size, Points], Iterator[Any]]

_LATEST = 12  # How many of the graph's sizes are tried, besides the inputs'.
_DIVISORS = range(2, 17)
_LARGEST_DIVISOR = 1024


class Unexplained(Exception):
    def __init__(self, site: Site | None, name: str, values: Sequence[Any]) -> None:
        super().__init__(name)
        self.site, self.name, self.values = site, name, values


def wrapping_product(a: int, b: int) -> int:
    return a * b % 2**64


class Explanations(Guesses):
    """Makes a symbol only of an input's size, and raises `Unexplained` in place of any other."""

    def node(self, node: Node, operands: list[Node]) -> Node:
        self.own = [size for x in operands for size in x.shape if type(size) is Size]
        return super().node(node, operands)

    def free(self, position: int) -> Any:
        (op, site), column = self.owners[position], self.columns[position]
        if isinstance(op, Input):
            return super().free(position)
        if isinstance(op, Constant) and position in self.starts.values():
            raise Unexplained(site, "constant", _decoded(column, op.dtype))
        for size in self.whole_numbers(dict(enumerate(column))):
            if self.fits(size, column):
                return size
        raise Unexplained(site, f"size in {op.name}", column)

    def fits(self, size: Any, column: Column) -> bool:
        try:
            return self.column(size) == column
        except ArithmeticError:
            return False

    def sizes(self) -> list[Any]:
        """Return the operands' sizes, the inputs' and the latest others that are no products."""
        known = [n for n in self.known.values() if type(n) is Size and len(n.terms[-1][0]) == 1]
        return list(dict.fromkeys([*self.own, *self.symbols.values(), *known[::-1][:_LATEST]]))

    def counts(self) -> list[Any]:
        """Return the sizes and their products."""
        sizes, symbols = self.sizes(), list(self.symbols.values())
        groups = [*itertools.combinations_with_replacement(sizes, 2), symbols]
        groups += itertools.combinations(symbols, 3)
        latest = [size for size in self.known.values() if type(size) is Size][-_LATEST:]
        return list(dict.fromkeys([*sizes, *map(math.prod, groups), *latest]))

    def whole_numbers(self, wanted: dict[int, int]) -> Iterator[Any]:
        """Yield likely expressions for the numbers of some examples, the simplest first."""

        def along(rule: Rule, sizes: list[Size]) -> Any:
            for size in sizes:
                yield from rule(size, [(self.column(size)[i], y) for i, y in wanted.items()])

        sizes = self.sizes()
        yield from along(_lines, self.counts())
        yield from along(functools.partial(_clamped, _lines), sizes)
        for a, b in itertools.permutations(sizes, 2):
            rows = [(self.column(a)[i], self.column(b)[i], y) for i, y in wanted.items()]
            for plain, symbolic in _PAIRINGS:
                if len(offsets := {y - plain(p, q) for p, q, y in rows}) == 1:
                    yield symbolic(a, b) + offsets.pop()
        yield from along(_staircases, sizes)
        yield from along(functools.partial(_clamped, _staircases), sizes)

    def constants(self, column: Column, dtype: np.dtype[Any]) -> Iterator[Any]:
        yield from super().constants(column, dtype)
        values = _decoded(column, dtype)
        if dtype == np.uint64:  # The counter behind random numbers advances by this.
            yield from (Formula(wrapping_product, n, GOLDEN_GAMMA) for n in self.counts())
        exact = 2 ** np.finfo(dtype).nmant if dtype.kind == "f" else math.inf
        small = {i: value for i, value in enumerate(values) if abs(value) < exact}
        if small and all(value == int(value) for value in small.values()):
            yield from self.whole_numbers({i: int(value) for i, value in small.items()})
        finite = {i: y for i, y in enumerate(values) if y and math.isfinite(y)}
        if dtype.kind == "f" and finite:
            for size in self.counts():
                points = [(self.column(size)[i], y) for i, y in finite.items()]
                yield from _scaled_powers(size, points, 8 * float(np.finfo(dtype).eps))
            ratios = itertools.permutations(self.sizes(), 2)
            yield from (a / b for a, b in ratios if min(self.column(b)) > 0)
            for size in self.counts():
                yield from ((size - 1) / size, 1 - 1 / size, size / (size - 1), size / (size + 1))


_PAIRINGS: list[tuple[Any, Any]] = [
    (operator.add, operator.add), (operator.sub, operator.sub), (min, smaller), (max, larger),
]  # fmt: skip


def _decoded(column: Column, dtype: np.dtype[Any]) -> list[Any]:
    return np.array(column, f"u{dtype.itemsize}").view(dtype).tolist()


def _lines(size: Size, points: Points) -> Iterator[Any]:
    """Such as `2 * n - 1`."""
    (x0, y0), (x1, y1) = min(points), max(points)
    for slope in [(y1 - y0) // (x1 - x0)] if x1 > x0 else (1, -1):
        if slope and len({y - slope * x for x, y in points}) == 1:
            yield slope * size + (y0 - slope * x0)


def _staircases(size: Size, points: Points) -> Iterator[Any]:
    """Such as `n // 2`, `n * 4 // 5` and `(n + 7) // 8 * 8`."""
    (x0, y0), (x1, y1) = min(points), max(points)
    for height in dict.fromkeys([1, math.gcd(*[y - y0 for _, y in points])]) if y1 != y0 else ():
        slope = (y1 - y0) / height / max(x1 - x0, 1)
        nearest = max(round(abs(1 / slope)), 2)
        for divisor in (height, 1 << round(math.log2(nearest)), nearest, *_DIVISORS):
            factor, rest = round(slope * divisor), y0 % height
            offsets = [y // height * divisor - factor * x for x, y in points]
            possible = range(max(offsets), min(offsets) + divisor)
            if factor and possible and divisor <= _LARGEST_DIVISOR:
                # Rounding down and rounding up are the likeliest.
                offset = min(possible, key=lambda n: 0 < n % divisor < divisor - 1)
                yield (factor * size + offset) // divisor * height + rest


def _clamped(rule: Rule, size: Size, points: Points) -> Iterator[Any]:
    """What a slice makes of its limits, such as `min(n, 64)` and `max(n - 4, 0)`."""
    low, high = min(y for _, y in points), max(y for _, y in points)
    for ends in ([high], [low], [low, high]):
        between = [(x, y) for x, y in points if y not in ends]
        for line in rule(size, between) if between else ():
            line = smaller(line, high) if high in ends else line
            yield larger(line, low) if low in ends else line


def _scaled_powers(size: Size, points: Sequence[Any], tolerance: float) -> Iterator[Any]:
    """Such as `0.5 / n` and `n ** -0.5`, in each of the spellings that round differently."""
    for offset, power in itertools.product((0, -1, 1), (1, -1, 0.5, -0.5, None)):
        terms = [(x + offset, y) for x, y in points if x + offset > 1]
        scales = [y / (math.log(x) if power is None else x**power) for x, y in terms]
        if not scales or not math.isclose(min(scales), max(scales), rel_tol=tolerance):
            continue
        n, scale = size + offset, scales[0]
        base: Any = Formula(math.log, n) if power is None else n if abs(power) == 1 else n**0.5
        for digits in range(1, 18):
            times, over, square = (float(f"{c:.{digits}g}") for c in (scale, 1 / scale, scale**2))
            if power is None or power > 0:
                yield from (base * times, base / over)
            else:
                yield from (times / base, 1 / (base * over), n**power * times)
            if power in (0.5, -0.5):
                yield (square * n if power > 0 else square / n) ** 0.5
