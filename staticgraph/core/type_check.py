"""Conditions on shapes and dtypes, for `check_type_forward`.

A check first runs on plain values. If it fails, it runs again on expressions that know their own
text, so that the error can quote the condition.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from staticgraph.errors import InvalidType, user_site
from staticgraph.support.arrays import Array

__all__ = [
    "Expr", "InvalidType", "TypeInfo", "TypeInfoTuple", "Variable", "eval", "expect",
    "make_variable", "prod",
]  # fmt: skip

_COMPARISON, _SUM, _PRODUCT, _SIGN, _ATOM = range(5)


class TypeInfo:
    """An array's shape and dtype."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class TypeInfoTuple(tuple[Any, ...]):
    """The types of a function's inputs."""

    def __new__(cls, iterable: Iterable[Any] = ()) -> TypeInfoTuple:
        return super().__new__(cls, iterable)

    def size(self) -> Any:
        return Variable(len(self), "in_types.size")


class _PlainTypes(TypeInfoTuple):
    def size(self) -> int:
        return len(self)


def _text(value: Any, priority: int = _COMPARISON) -> str:
    if isinstance(value, Expr):
        return f"({value})" if value.priority < priority else str(value)
    if isinstance(value, slice):
        parts = (value.start, value.stop) + (() if value.step is None else (value.step,))
        return ":".join("" if part is None else _text(part) for part in parts)
    if type(value) is tuple:
        return f"({', '.join(map(_text, value))}{',' * (len(value) == 1)})"
    return value.__name__ if isinstance(value, type) else repr(value)


def _arithmetic(function: Any, symbol: str, priority: int) -> tuple[Any, Any]:
    def combine(a: Any, b: Any) -> Expr:
        text = f"{_text(a, priority)} {symbol} {_text(b, priority + 1)}"
        return _Applied(priority, text, function, a, b)

    return combine, lambda self, other: combine(other, self)


def _comparison(function: Any, symbol: str, opposite: str) -> Any:
    def compare(a: Any, b: Any) -> Expr:
        condition = _Applied(_COMPARISON, f"{_text(a)} {symbol} {_text(b)}", function, a, b)
        condition._opposite = opposite
        return condition

    return compare


class Expr:
    """A value that is computed on demand, and prints as the code that made it."""

    __array_ufunc__ = None

    def __init__(self, priority: int) -> None:
        self.priority = priority

    def eval(self) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Expr:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Applied(_ATOM, f"{_text(self, _ATOM)}.{name}", getattr, self, name)

    def __getitem__(self, key: Any) -> Expr:
        return _Applied(_ATOM, f"{_text(self, _ATOM)}[{_text(key)}]", operator.getitem, self, key)

    def __call__(self, *args: Any) -> Expr:
        text = f"{_text(self, _ATOM)}({', '.join(map(_text, args))})"
        return _Applied(_ATOM, text, operator.call, self, *args)

    def __neg__(self) -> Expr:
        return _Applied(_SIGN, f"-{_text(self, _SIGN)}", operator.neg, self)

    def __bool__(self) -> bool:
        return bool(self.eval())

    def __index__(self) -> int:
        return operator.index(self.eval())

    def __len__(self) -> int:
        return len(self.eval())

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    __add__, __radd__ = _arithmetic(operator.add, "+", _SUM)
    __sub__, __rsub__ = _arithmetic(operator.sub, "-", _SUM)
    __mul__, __rmul__ = _arithmetic(operator.mul, "*", _PRODUCT)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, "/", _PRODUCT)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "//", _PRODUCT)
    __mod__, __rmod__ = _arithmetic(operator.mod, "%", _PRODUCT)
    __pow__, __rpow__ = _arithmetic(operator.pow, "**", _SIGN)
    __eq__ = _comparison(operator.eq, "==", "!=")
    __ne__ = _comparison(operator.ne, "!=", "==")
    __lt__ = _comparison(operator.lt, "<", ">=")
    __le__ = _comparison(operator.le, "<=", ">")
    __gt__ = _comparison(operator.gt, ">", "<=")
    __ge__ = _comparison(operator.ge, ">=", "<")


class Variable(Expr):
    """A value with a name."""

    def __init__(self, value: Any, name: str) -> None:
        super().__init__(_ATOM)
        self.value, self.name = value, name

    def eval(self) -> Any:
        return self.value

    def __str__(self) -> str:
        return self.name


class _Applied(Expr):
    _opposite = ""

    def __init__(self, priority: int, text: str, function: Any, *operands: Any) -> None:
        super().__init__(priority)
        self._text, self._function, self._operands = text, function, operands

    def eval(self) -> Any:
        return self._function(*eval(self._operands))

    def __str__(self) -> str:
        return self._text


def eval(exp: Any) -> Any:
    """Return an expression's value, and any other value as it is."""
    if isinstance(exp, Expr):
        return exp.eval()
    if isinstance(exp, slice):
        return slice(*eval((exp.start, exp.stop, exp.step)))
    return type(exp)(map(eval, exp)) if type(exp) in (tuple, list) else exp


def make_variable(value: Any, name: str) -> Variable:
    """Give a value the name by which errors call it."""
    return Variable(value, name)


def prod(xs: Any) -> Any:
    """Return the product of a shape's sizes."""
    return Variable(math.prod, "prod")(xs) if isinstance(xs, Expr) else math.prod(xs)


def expect(*bool_exprs: Any) -> None:
    """Raise `InvalidType` for the first condition that does not hold."""
    for number, condition in enumerate(bool_exprs, 1):
        if condition:
            continue
        if isinstance(condition, _Applied) and condition._opposite:
            left, right = eval(condition._operands)
            raise InvalidType(str(condition), f"{left} {condition._opposite} {right}")
        text = str(condition) if isinstance(condition, Expr) else f"condition {number} to hold"
        raise InvalidType(text, "it is false")


def _argname(in_types: TypeInfoTuple, names: Sequence[str]) -> None:
    """Require one input for each name, and call them so. Published layers use this."""
    expect(in_types.size() == len(names))
    for in_type, name in zip(in_types, names, strict=True):
        if isinstance(in_type, Variable):
            in_type.name = name


def run(check: Callable[[TypeInfoTuple], None], arrays: Sequence[Array], label: str) -> None:
    """Call a function's `check_type_forward` on the types of `arrays`."""
    types = [TypeInfo((), None) if x is None else TypeInfo(x.shape, x.dtype) for x in arrays]
    try:
        return check(_PlainTypes(types))
    except (InvalidType, IndexError) as error:  # An earlier condition may explain an IndexError.
        failure = error
    try:
        check(TypeInfoTuple(Variable(info, f"in_types[{i}]") for i, info in enumerate(types)))
    except InvalidType as error:
        failure = error
    except (TypeError, IndexError):  # The check works on plain values alone.
        pass
    if not isinstance(failure, InvalidType):
        raise failure
    message = f"{user_site()}: {label} cannot take these inputs.\n{failure}"
    raise InvalidType(failure.expect, failure.actual, message) from None
