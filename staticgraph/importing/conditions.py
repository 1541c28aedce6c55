"""What a module's Python found out about its inputs' sizes. Its graph holds only there."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from staticgraph.support.arrays import Shape

FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add, "Mul": operator.mul, "Pow": operator.pow, "Max": max, "Min": min,
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv, "Mod": operator.mod,
    "PythonMod": operator.mod, "IntTrueDiv": operator.truediv, "Equality": operator.eq,
    "Unequality": operator.ne, "StrictLessThan": operator.lt, "LessThan": operator.le,
    "StrictGreaterThan": operator.gt, "GreaterThan": operator.ge, "And": lambda a, b: a and b,
    "Or": lambda a, b: a or b,
}  # fmt: skip
"""By their names in SymPy, which is what PyTorch reasons about sizes with."""


class Axis(NamedTuple):
    port: str
    axis: int


class Applied(NamedTuple):
    function: str
    operands: tuple[Term, ...]


Term = float | Axis | Applied


class Condition(NamedTuple):
    term: Term
    text: str


def value_of(term: Term, shapes: Mapping[str, Shape]) -> Any:
    if isinstance(term, Axis):
        return shapes[term.port][term.axis]
    if isinstance(term, Applied):
        operands = [value_of(operand, shapes) for operand in term.operands]
        return functools.reduce(FUNCTIONS[term.function], operands)
    return term
