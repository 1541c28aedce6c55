"""Symbolic sizes as JSON values, and back. They are data, and what they can cost is bounded."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from staticgraph.export.dynamic.formulas import wrapping_product
from staticgraph.export.frozen import Axis
from staticgraph.export.names import Names
from staticgraph.export.saved.fields import MAX_SIZE, check, fields, integer, items, text
from staticgraph.ir.sizes import Atom, Formula, Size, larger, symbol

MAX_AXES = 32
MAX_EXPRESSIONS = 10_000
MAX_TERMS = 64
MAX_DEGREE = 8
MAX_PRODUCT_TERMS = 4096
MAX_SPELLING = 1 << 16
MAX_ALL_SPELLINGS = 1 << 24
MAX_FORMULA_DEPTH = 6
_WIDEST = 2**62

_FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "add": (operator.add, 2), "subtract": (operator.sub, 2), "multiply": (operator.mul, 2),
    "divide": (operator.truediv, 2), "power": (operator.pow, 2), "log": (math.log, 1),
    "wrapping_product": (wrapping_product, 2),
}  # fmt: skip
_FUNCTION_NAMES = {function: name for name, (function, _) in _FUNCTIONS.items()}
_NAME = re.compile(r"[A-Za-z_]\w{0,31}", re.ASCII)


class SizeWriter:
    """Numbers each expression once: the axes first, and then the entries of `table`."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self._numbers: dict[Any, int] = {}
        self.table: list[Any] = []
        self.axes, names = [], Names()
        for number, axis in enumerate(axes):
            self._numbers[axis.symbol] = self._numbers[axis.symbol.terms[0][0][0]] = number
            name = names.like(axis.name if _NAME.fullmatch(axis.name) else "n")
            limits = {"low": axis.low, "high": axis.high}
            self.axes.append({"name": name[-32:], "example": axis.example, **limits})

    def __call__(self, size: Any) -> Any:
        return {"size": self._number(size)} if type(size) is Size else int(size)

    def _number(self, x: Any) -> int:
        if x not in self._numbers:
            if type(x) is not Atom:
                entry = ["sum", *[[c, *map(self._number, atoms)] for atoms, c in x.terms]]
            elif x.divisor is None:
                entry = ["positive_part", self(x.operand)]
            else:
                entry = ["quotient", self(x.operand), self(x.divisor)]
            self._numbers[x] = len(self.axes) + len(self.table)
            self.table.append(entry)
        return self._numbers[x]

    def formula(self, number: Any) -> Any:
        if type(number) is Formula:
            return [_FUNCTION_NAMES[number.function], *map(self.formula, number.operands)]
        return repr(float(number)) if isinstance(number, float) else self(number)


class SizeReader:
    def __init__(self, axes: Any = None, table: Any = None) -> None:
        self.axes = tuple(map(_axis, [] if axes is None else items(axes, MAX_AXES, 1)))
        check(len({axis.name for axis in self.axes}) == len(self.axes), "two axes share a name")
        self._sizes: list[Any] = [axis.symbol for axis in self.axes]
        spelled = 0
        for entry in items(table, MAX_EXPRESSIONS) if self.axes else ():
            self._sizes.append(self._expression(entry))
            spelled += _spelling(self._sizes[-1])
            check(spelled <= MAX_ALL_SPELLINGS, "its sizes are too long when written out")

    def __call__(self, value: Any, low: int = 0, high: int = MAX_SIZE) -> Any:
        if type(value) is dict and self.axes:
            value = self._numbered(*fields(value, "size"))
            if type(value) is Size:
                return value
        return integer(value, low, high)

    def _numbered(self, number: Any) -> Any:
        return self._sizes[integer(number, 0, len(self._sizes) - 1)]

    def _expression(self, entry: Any) -> Any:
        kind, *operands = items(entry, MAX_TERMS + 1, 2)
        if kind == "sum":
            size = 0
            for term in operands:
                factor, *numbers = items(term, MAX_DEGREE + 1, 1)
                factors = list(map(self._numbered, numbers))
                check_product(factors, MAX_TERMS)
                size += math.prod(factors, start=integer(factor, -_WIDEST, _WIDEST))
        elif kind == "positive_part":
            size = larger(self(*items(operands, 1, 1)), 0)
        else:
            check(kind == "quotient", "a size is a sum, a quotient or a positive part")
            dividend, divisor = items(operands, 2, 2)
            size = _quotient(self(dividend), self(divisor, 1))
        check_size(size)
        return size

    def formula(self, value: Any, depth: int = MAX_FORMULA_DEPTH) -> Any:
        if type(value) is not list:
            return float(text(value)) if type(value) is str else self(value, -(2**63), 2**64)
        check(depth, f"a formula is nested over {MAX_FORMULA_DEPTH} deep")
        name, *operands = items(value, 3, 2)
        check(text(name) in _FUNCTIONS, f"there is no function named {name!r}")
        function, count = _FUNCTIONS[name]
        numbers = [self.formula(x, depth - 1) for x in items(operands, count, count)]
        # A whole power of a whole number could fill the memory.
        check(name != "power" or type(numbers[1]) is float, "an exponent is a float")
        return Formula(function, *numbers)


def _axis(entry: Any) -> Axis:
    name, example, low, high = fields(entry, "name", "example", "low", "high")
    check(_NAME.fullmatch(text(name)), "an axis is named like a short variable")
    integer(example, integer(low, 1), integer(high))
    return Axis(name, symbol(name, example), example, low, high)


def _quotient(dividend: Any, divisor: Any) -> Any:
    # Long division by a polynomial can take a step for every monomial of the dividend's degree.
    check_product([dividend, *[divisor] * _degree(dividend)], MAX_PRODUCT_TERMS, math.inf)
    return dividend // divisor


def _degree(size: Any) -> int:
    return len(size.terms[-1][0]) if type(size) is Size else 0


def _spelling(size: Any) -> int:
    return sum(len(a.text) for atoms, _ in size.terms for a in atoms) if type(size) is Size else 0


def check_size(size: Any) -> None:
    if type(size) is not Size:
        integer(size, -_WIDEST, _WIDEST)
        return
    check_product([size], MAX_TERMS)
    check(_spelling(size) <= MAX_SPELLING, "a size is too long when written out")
    numbers = [size.example, *[factor for _, factor in size.terms]]
    check(max(map(abs, numbers)) <= _WIDEST, "a size is too large")


def check_product(
    factors: Iterable[Any], most: int = MAX_PRODUCT_TERMS, degree: float = MAX_DEGREE
) -> None:
    """Check, before it is multiplied out, that a product stays small."""
    sizes = [size for size in factors if type(size) is Size]
    check(math.prod(len(size.terms) for size in sizes) <= most, f"a size has over {most} terms")
    check(sum(map(_degree, sizes)) <= degree, f"a size has over {MAX_DEGREE} factors")
