"""What a module's Python found out about its inputs' sizes. Its graph holds only there."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from staticgraph.ir.traced_sizes import computed
from staticgraph.support.arrays import Shape

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Mul": operator.mul, "Pow": operator.pow, "Max": max, "Min": min,
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv, "Mod": operator.mod,
    "PythonMod": operator.mod, "IntTrueDiv": operator.truediv, "Equality": operator.eq,
    "Unequality": operator.ne, "StrictLessThan": operator.lt, "LessThan": operator.le,
    "StrictGreaterThan": operator.gt, "GreaterThan": operator.ge, "And": lambda a, b: a and b,
    "Or": lambda a, b: a or b, "FloatTrueDiv": operator.truediv, "FloatPow": operator.pow,
    "PowByNatural": operator.pow, "ToFloat": float, "TruncToInt": math.trunc, "RoundToInt": round,
    "FloorToInt": math.floor, "CeilToInt": math.ceil, "OpaqueUnaryFn_sqrt": math.sqrt, "Abs": abs,
    "Not": operator.not_,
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


def holds(term: Term, shapes: Mapping[str, Shape]) -> bool:
    try:
        return bool(_value_of(term, shapes))
    except ZeroDivisionError:
        return False


def _value_of(term: Term, shapes: Mapping[str, Shape]) -> Any:
    if isinstance(term, Axis):
        return shapes[term.port][term.axis]
    if isinstance(term, Applied):
        operands = [_value_of(operand, shapes) for operand in term.operands]
        function = FUNCTIONS[term.function]
        return (
            functools.reduce(function, operands) if operands[1:] else computed(function, *operands)
        )
    return term
