"""Sizes that note what Python does with them, so that it can be redone for other sizes.

Arithmetic becomes a line of a straight-line program, and a comparison becomes a guard. Any other
use raises `Escaped`. A traced size is no `int`, so not even C code can read it unnoticed.
"""

from __future__ import annotations

import itertools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

MAX_LINES = 20_000
_FARTHEST = 16  # Another example gets no arrays if its size is so many times the true one.
NEEDS_A_NUMBER = "it gives a size to code that needs a plain number"
# These are written for symbols, which equal only themselves, and keep no text but their own keys.
_SYMBOLIC_CODE = (
    "staticgraph.ir.",
    "staticgraph.capture.tracing.",
    "staticgraph.capture.resizing.",
)
_PLAIN = (int, float, bool)
_OF_SUMS = (operator.add, operator.mul)
_serials = itertools.count()  # Names go into cache keys, so no two programs share one.


class Escaped(BaseException):
    """A size was put to a use that cannot be redone."""


class SizeProgram:
    """A function of some shapes, recorded on one example.

    Each size also has its values in some other examples. One that agrees in all with a constant or
    an earlier size is replaced by that, under a guard, so that equal sizes are one object.
    """

    def __init__(self) -> None:
        # Why a size first escaped, since C code may swallow the exception. That itself is not
        # kept: its traceback holds the model, and caches hold the program.
        self.escape: str | None = None
        # `sum` and `math.sumprod` stop compensating for rounding at the first traced size. That may
        # show if a sum is a traced float, or if a result is plain again and they go on with it.
        self.may_round_otherwise = False
        self.sizes: list[TracedSize] = []
        self._parameters: list[str] = []
        self._lines: list[str] = []
        self._namespace: dict[str, Any] = {}
        self._results: dict[Any, Any] = {}
        self._by_values: dict[tuple[Any, ...], TracedSize] = {}

    def refuse(self, reason: str) -> NoReturn:
        self.escape = self.escape or reason
        raise Escaped(reason)

    def take_shape(self, examples: Sequence[tuple[int, ...]]) -> tuple[Any, ...]:
        """Add a parameter, and return it with traced sizes. The first example is the true one."""
        self._parameters.append(name := f"shape{len(self._parameters)}")
        self._lines.append(f"if len({name}) != {len(examples[0])}: return None")
        columns = enumerate(zip(*examples, strict=True))
        return tuple([self._size(f"{name}[{axis}]", values) for axis, values in columns])

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        if (key := self._key(function, operands)) not in self._results:
            first, *others = _in_each_example(operands)
            values = function(*first), *[_attempted(function, row) for row in others]
            result = self._results[key] = self._size(self._text(function, operands), values)
            self.may_round_otherwise |= function is operator.add and type(values[0]) is float
            self.may_round_otherwise |= function in _OF_SUMS and type(result) is int
        return self._results[key]

    def call(self, function: Callable[..., Any], *operands: Any) -> TracedSize:
        """Add a line whose result is no number. It is only for further lines, and `value_among`."""
        first, *others = _in_each_example(operands)
        others = [_attempted(function, row) if _is_near(row, first) else None for row in others]
        result = TracedSize(self, (function(*first), *others))
        self._add(f"{result._name} = {self._text(function, operands)}")
        self.sizes.append(result)
        return result

    def forget_results(self) -> None:
        """Drop what `call` was given and its examples, since caches hold the program."""
        self._namespace = {}
        for size in self.sizes:
            size._values = size._values if type(size._values[0]) in _PLAIN else (None,)

    def decide(self, function: Callable[..., bool], *operands: Any) -> bool:
        if (key := self._key(function, operands)) not in self._results:
            holds = self._results[key] = function(*map(example_of, operands))
            self._add(f"if {'not ' * holds}({self._text(function, operands)}): return None")
        return self._results[key]

    def function(self) -> Callable[..., list[Any] | None]:
        """Return what gives the value of each of `sizes` for some shapes, or None."""
        if self.escape is not None:
            raise Escaped(self.escape)
        results = ", ".join([size._name for size in self.sizes])
        lines = [f"def sizes({', '.join(self._parameters)}):", *self._lines, f"return [{results}]"]
        exec(compile("\n    ".join(lines), "<staticgraph sizes>", "exec"), self._namespace)
        return self._namespace.pop("sizes")

    def _size(self, text: str, values: tuple[Any, ...]) -> Any:
        same: Any = None
        if type(values[0]) is int:
            same = values[0] if len({*values} - {None}) == 1 else self._earlier(values)
        elif type(values[0]) is not float:
            self.refuse(f"it makes a {type(values[0]).__name__} of a size")
        elif math.isnan(values[0]):
            self.refuse("it makes a NaN of a size")
        if same is not None:
            self._add(f"if ({text}) != {self._operand(same)}: return None")
            return same
        size = TracedSize(self, values)
        self._add(f"{size._name} = {text}")
        self.sizes.append(size)
        if type(values[0]) is int:
            self._by_values[values] = size
        else:  # Equal expressions are one object here, and a list takes that for equality.
            self._add(f"if {size._name} != {size._name}: return None")
        return size

    def _earlier(self, values: tuple[Any, ...]) -> TracedSize | None:
        """Return a size that has these values, in those examples that have one."""
        for others, size in self._by_values.items() if None in values else ():
            if all([x in (None, y) for x, y in zip(values, others, strict=True)]):
                return size
        return self._by_values.get(values)

    def _add(self, line: str) -> None:
        if len(self._lines) >= MAX_LINES:
            self.refuse(f"it computes with sizes more than {MAX_LINES:,} times")
        self._lines.append(line)

    def _key(self, function: Any, operands: Sequence[Any]) -> tuple[Any, ...]:
        return function, *[x._name if type(x) is TracedSize else _exactly(x) for x in operands]

    def _operand(self, value: Any) -> str:
        if type(value) is TracedSize:
            return value._name
        self._namespace[name := f"c{len(self._namespace)}"] = value
        return name

    def _text(self, function: Any, operands: Sequence[Any]) -> str:
        names = list(map(self._operand, operands))
        if function in _SIGNS:
            return f" {_SIGNS[function]} ".join(names)
        return f"{self._operand(function)}({', '.join(names)})"


def _exactly(number: Any) -> Any:
    return type(number), number.hex() if type(number) is float else number


def _in_each_example(operands: Sequence[Any]) -> list[Any]:
    count = next(len(x._values) for x in operands if type(x) is TracedSize)
    columns = [x._values if type(x) is TracedSize else [x] * count for x in operands]
    return list(zip(*columns, strict=True))


def _is_near(operands: Sequence[Any], true: Sequence[Any]) -> bool:
    """A far larger example may have taken another branch just to spare the memory."""
    pairs = [(x, y) for x, y in zip(operands, true, strict=True) if type(x) in _PLAIN]
    return all([abs(x) <= _FARTHEST * (abs(y) + 1) for x, y in pairs])


def _attempted(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Another example may have taken another branch, so this need not work for it."""
    try:
        return function(*operands)
    except Exception:
        return None


class TracedSize:
    """Passes for an int that follows from shapes, or for a float that follows from those."""

    __slots__ = ("_name", "_place", "_program", "_values")

    def __init__(self, program: SizeProgram, values: tuple[Any, ...]) -> None:
        self._program, self._values = program, values
        self._name, self._place = f"n{next(_serials)}", len(program.sizes)

    __class__ = property(lambda self: type(self._values[0]))  # type: ignore[assignment]

    def __hash__(self) -> int:
        return (
            id(self) if _is_asked_by_symbolic_code() else self._program.refuse("it hashes a size")
        )

    def __repr__(self) -> str:
        return self._name if _is_asked_by_symbolic_code() else self._escape()

    def __bool__(self) -> bool:
        return self._program.decide(operator.ne, self, 0)

    def __getattr__(self, name: str) -> Any:
        if name not in TracedSize.__slots__ and hasattr(self.__class__, name):
            self._escape()
        raise AttributeError(f"'{self.__class__.__name__}' object has no attribute {name!r}")

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other  # type: ignore[operator]

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        return self._program.compute(round, self) if digits is None else self._escape()

    def _escape(self, *arguments: Any, **options: Any) -> NoReturn:
        self._program.refuse(NEEDS_A_NUMBER)

    __index__ = __int__ = __float__ = __complex__ = __array__ = __format__ = _escape
    __reduce_ex__ = __rpow__ = __rlshift__ = _escape  # A power of a size may be vast.

    def _takes(self, other: Any) -> bool:
        if type(other) in _PLAIN or (type(other) is TracedSize and other._program is self._program):
            return True
        return issubclass(type(other), numbers.Number | TracedSize) and self._escape()


def _is_asked_by_symbolic_code() -> bool:
    return str(sys._getframe(2).f_globals.get("__name__")).startswith(_SYMBOLIC_CODE)


def example_of(number: Any) -> Any:
    return number._values[0] if type(number) is TracedSize else number


def examples_of(size: TracedSize) -> tuple[Any, ...]:
    return size._values


def value_among(values: Sequence[Any], number: Any) -> Any:
    """Return what a number is, given the results of its program's function."""
    return values[number._place] if type(number) is TracedSize else number


def computed(function: Callable[..., Any], number: Any, *constants: Any) -> Any:
    """Return `function(number, *constants)`, for a pure function that takes no traced size."""
    if type(number) is TracedSize:
        return number._program.compute(function, number, *constants)
    return function(number, *constants)


def as_index(number: Any) -> int:
    """`operator.index`, which lets a traced size through."""
    return computed(operator.index, number)


def _arithmetic(function: Callable[..., Any], is_reflected: bool) -> Callable[..., Any]:
    def method(self: TracedSize, other: Any) -> Any:
        if not self._takes(other):
            return NotImplemented
        if function in (operator.pow, operator.lshift) and type(other) is TracedSize:
            self._escape()
        if function is operator.pow and self < 0:  # type: ignore[operator]
            self._escape()  # The result may be complex.
        return self._program.compute(function, *((other, self) if is_reflected else (self, other)))

    return method


def _comparison(function: Callable[..., bool]) -> Callable[..., Any]:
    return lambda a, b: a._program.decide(function, a, b) if a._takes(b) else NotImplemented


_ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "gt": ">", "ge": ">="}
_SIGNS = {getattr(operator, f"__{x}__"): sign for x, sign in (_ARITHMETIC | _COMPARISONS).items()}


def _add_operators() -> None:
    methods: dict[str, Any] = {x: _comparison(getattr(operator, x)) for x in _COMPARISONS}
    for name in _ARITHMETIC:
        function = getattr(operator, f"__{name}__")
        methods[name] = _arithmetic(function, is_reflected=False)
        if f"__r{name}__" not in vars(TracedSize):
            methods[f"r{name}"] = _arithmetic(function, is_reflected=True)
    for function in (operator.neg, operator.pos, operator.invert, abs, math.ceil, math.floor):
        methods[function.__name__] = lambda self, function=function: computed(function, self)
    for name, method in methods.items():
        setattr(TracedSize, f"__{name}__", method)


_add_operators()
