"""Python's arithmetic operators, for every value that `bind` takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from staticgraph.ir import elementwise
from staticgraph.ir.op import Op, bind
from staticgraph.ir.spec import Value


def _operator_pair(op: Op) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    def forward(self: Arithmetic, other: Any) -> Value:
        return bind(op, self, self._coerce(other))

    def reflected(self: Arithmetic, other: Any) -> Value:
        return bind(op, self._coerce(other), self)

    return forward, reflected


class Arithmetic:
    """Gives a class `+ - * / // % ** abs`. Comparisons are functions in `ops`."""

    __slots__ = ()

    def _coerce(self, other: Any) -> Value:
        """Return the other operand as `bind` should receive it."""
        return other

    __add__, __radd__ = _operator_pair(elementwise.add)
    __sub__, __rsub__ = _operator_pair(elementwise.subtract)
    __mul__, __rmul__ = _operator_pair(elementwise.multiply)
    __truediv__, __rtruediv__ = _operator_pair(elementwise.divide)
    __floordiv__, __rfloordiv__ = _operator_pair(elementwise.floor_divide)
    __mod__, __rmod__ = _operator_pair(elementwise.remainder)
    __pow__, __rpow__ = _operator_pair(elementwise.power)

    def __neg__(self) -> Value:
        return bind(elementwise.negative, self)

    def __abs__(self) -> Value:
        return bind(elementwise.absolute, self)
