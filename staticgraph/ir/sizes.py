"""Sizes that change from call to call: polynomials in symbols, quotients and maxima.

`==` asks whether two sizes are the same expression, so "not equal" only means "may differ". An
ordering is proved for all values of the symbols, or it raises `Undecided`. A `Size` is no `int`:
`range`, `float` and NumPy refuse it. Only a heuristic may ask for `typical`.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from staticgraph.ir.traced_sizes import computed

_remembered = functools.lru_cache(maxsize=1 << 14)
_SMALLEST_TYPICAL = 16
_PROOF_DEPTH = 8


class Undecided(TypeError):
    """The answer depends on the value of a symbol."""


class Atom(NamedTuple):
    """A symbol, `operand // divisor`, or with no divisor `max(operand, 0)`. None is negative."""

    text: str
    example: int
    """Its value in one graph that is known to be well formed."""
    typical: int
    operand: Any = None
    divisor: Any = None


Monomial = tuple[Atom, ...]
Terms = tuple[tuple[Monomial, int], ...]


class _Asked(threading.local):
    sizes: list[Size] | None = None


_asked = _Asked()


@contextlib.contextmanager
def noting_zero_tests() -> Iterator[list[Size]]:
    """Yield the sizes of which the block asks `== 0`. It is told no, which need not be true."""
    outer, _asked.sizes = _asked.sizes, []
    try:
        yield _asked.sizes
    finally:
        _asked.sizes = outer


class Formula:
    """A number that follows from sizes, such as `1 / count`. Python computes it for each call."""

    def __init__(self, function: Callable[..., Any], *operands: Any) -> None:
        self.function, self.operands = function, operands
        self._key = function, *[repr(x) if isinstance(x, float) else x for x in operands]

    def __eq__(self, other: object) -> bool:
        return type(other) is Formula and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __bool__(self) -> bool:
        raise Undecided(f"{self} may or may not be 0")

    def __repr__(self) -> str:
        return f"{self.function.__name__}({', '.join(map(str, self.operands))})"


class Size:
    __slots__ = ("_hash", "example", "terms", "typical")
    __array_ufunc__ = None

    def __init__(self, terms: Terms) -> None:
        self.terms, self._hash = terms, hash(terms)
        self.example = sum([c * math.prod([a.example for a in atoms]) for atoms, c in terms])
        guess = sum([c * math.prod([a.typical for a in atoms]) for atoms, c in terms])
        if self.example and guess * self.example < self.example**2:
            guess = self.example
        self.typical = guess if abs(guess) > 1 else 2  # It must not pass for a constant 0 or 1.

    def __eq__(self, other: object) -> bool:
        if type(other) is int and other == 0 and _asked.sizes is not None:
            _asked.sizes.append(self)
        return type(other) is Size and self._hash == other._hash and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Any) -> Any:
        return _sum(self, other) if _is_whole(other) else _formula(operator.add, self, other)

    def __mul__(self, other: Any) -> Any:
        return _product(self, other) if _is_whole(other) else _formula(operator.mul, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return _product(self, -1)

    def __abs__(self) -> Any:
        return larger(self, -self)

    def __sub__(self, other: Any) -> Any:
        return self + -other if _is_whole(other) else _formula(operator.sub, self, other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _quotient(self, other) if _is_whole(other) else NotImplemented

    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(other, self) if _is_whole(other) else NotImplemented

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __ge__(self, other: Any) -> bool:
        return _decided(self - other)

    def __le__(self, other: Any) -> bool:
        return _decided(other - self)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __repr__(self) -> str:
        parts = [
            "-" * (c < 0) + "*".join([str(abs(c))] * (abs(c) != 1 or not m) + [a.text for a in m])
            for m, c in reversed(self.terms)
        ]
        return "+".join(parts).replace("+-", "-")


def _formula(function: Callable[..., Any], *operands: Any) -> Any:
    are_numbers = all([isinstance(x, int | float | Size | Formula) for x in operands])
    return Formula(function, *operands) if are_numbers else NotImplemented


def _define(cls: type, *names: str) -> None:
    for name in names:
        function = getattr(operator, name)
        setattr(cls, f"__{name}__", lambda a, b, f=function: _formula(f, a, b))
        setattr(cls, f"__r{name}__", lambda a, b, f=function: _formula(f, b, a))


_define(Size, "truediv", "pow")
_define(Formula, "truediv", "pow", "add", "sub", "mul")


def symbol(name: str, example: int) -> Size:
    """Return a size that may be any number from 0 up."""
    return _of(Atom(name, example, max(example, _SMALLEST_TYPICAL)))


def is_symbolic(number: Any) -> bool:
    return type(number) is Size or type(number) is Formula


def is_symbol(size: Any) -> bool:
    match size.terms if type(size) is Size else ():
        case [([atom], 1)]:
            return atom.operand is None
    return False


def typical(size: Any) -> int:
    return size.typical if type(size) is Size else size


def example(size: Any) -> int:
    """Return its value in one call, against which `infer` checks what it need not prove."""
    return size.example if type(size) is Size else size


def fixed(size: Any) -> int:
    """Return a size that decides how many operations there are, and so cannot be symbolic."""
    if type(size) is Size:
        raise Undecided(f"the number of operations depends on {size}")
    return size


def larger(first: Any, *others: Any) -> Any:
    for other in others:
        first = first + _positive_part(other - first)
    return first


def smaller(first: Any, *others: Any) -> Any:
    return -larger(-first, *[-other for other in others])


def _is_whole(number: Any) -> bool:
    return isinstance(number, int | Size)


def _of(atom: Atom) -> Size:
    return Size((((atom,), 1),))


def _terms(size: Any) -> Terms:
    return size.terms if type(size) is Size else (((), int(size)),) if size else ()


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Any:
    totals: dict[Monomial, int] = {}
    for atoms, factor in terms:
        totals[atoms] = totals.get(atoms, 0) + factor
    kept = sorted([(len(atoms), atoms, factor) for atoms, factor in totals.items() if factor])
    if not kept or not kept[-1][0]:
        return totals.get((), 0)
    return Size(tuple([(atoms, factor) for _, atoms, factor in kept]))


@_remembered
def _sum(a: Any, b: Any) -> Any:
    return _collected(_terms(a) + _terms(b))


@_remembered
def _product(a: Any, b: Any) -> Any:
    return _collected((tuple(sorted(m + n)), c * d) for m, c in _terms(a) for n, d in _terms(b))


def exact_quotient(a: Any, b: Any) -> Any:
    """Return the size that gives `a` when multiplied by `b`, or None if there is none."""
    if type(b) is not Size and b == 0:
        return None
    if type(a) is Size or type(b) is Size:
        return _long_division(a, b)
    return None if a % b else a // b


@_remembered
def _long_division(a: Any, b: Any) -> Any:
    quotient, (leading, scale) = 0, _terms(b)[-1]
    while _terms(a):
        atoms, factor = _terms(a)[-1]
        if factor % scale or Counter(leading) - Counter(atoms):
            return None
        rest = tuple((Counter(atoms) - Counter(leading)).elements())
        step = _collected([(rest, factor // scale)])
        quotient, a = quotient + step, a - step * b
    return quotient


@_remembered
def _quotient(a: Any, b: Any) -> Any:
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    if type(b) is Size:
        guess = abs(typical(a) // b.typical)
        return _of(Atom(f"(({a})//({b}))", _divided(example(a), b.example), guess, a, b))
    if b < 0:
        return -a // -b
    whole = _collected((atoms, factor // b) for atoms, factor in a.terms)
    rest = a - whole * b
    common = math.gcd(b, *[factor for atoms, factor in _terms(rest) if atoms])
    rest, b = _collected((atoms, factor // common) for atoms, factor in _terms(rest)), b // common
    if type(rest) is not Size:
        return whole + rest // b
    text = f"({rest}//{b})" if is_symbol(rest) else f"(({rest})//{b})"
    return whole + _of(Atom(text, rest.example // b, rest.typical // b, rest, b))


def _divided(a: Any, b: Any) -> Any:
    """A quotient by a symbolic size is taken not to be negative, so it must not be."""
    if example(a) < 0 or example(b) <= 0:
        raise ArithmeticError(f"{a} // {b} is no size")
    return a // b


def _positive_part(size: Any) -> Any:
    if type(size) is not Size:
        return computed(max, size, 0)
    if is_never_negative(size):
        return size
    if is_never_negative(-size):
        return 0
    if size.terms[-1][1] < 0:
        return size + _positive_part(-size)
    return _of(Atom(f"max({size},0)", max(size.example, 0), max(size.typical, 0), size))


def _decided(difference: Any) -> bool:
    if type(difference) is not Formula:
        if is_never_negative(difference):
            return True
        if is_never_negative(-difference - 1):
            return False
    raise Undecided(f"{difference} may or may not be negative")


@_remembered
def is_never_negative(size: Any, depth: int = _PROOF_DEPTH) -> bool:
    """Try to prove it, by replacing the outermost quotient or maximum with its bounds."""
    terms = _terms(size)
    if all([factor > 0 for _, factor in terms]):
        return True
    derived = [atom for atoms, _ in terms for atom in atoms if atom.operand is not None]
    if not derived or not depth or size.example < 0:
        return False
    atom = max(derived, key=lambda atom: len(atom.text))
    rest = _collected(term for term in terms if atom not in term[0])
    scale = exact_quotient(size - rest, _of(atom))
    proves = functools.partial(is_never_negative, depth=depth - 1)
    if type(atom.divisor) is Size:
        return proves(scale) and proves(rest)
    if atom.divisor is None:
        cases = map(proves, (rest, rest + scale * atom.operand))
        return any(cases) if proves(scale) else all(cases)
    slack = atom.divisor - 1  # A whole number that is above -1 is at least 0.
    if proves(scale):
        return proves(rest) or proves(rest * atom.divisor + scale * (atom.operand - slack) + slack)
    return proves(-scale) and proves(rest * atom.divisor + scale * atom.operand + slack)


def substitute(number: Any, values: Mapping[Size, Any]) -> Any:
    """Return `number` with some of its symbols replaced, by integers or by other sizes."""
    if type(number) is Formula:
        return number.function(*[substitute(operand, values) for operand in number.operands])
    if type(number) is not Size:
        return number

    def replaced(atom: Atom) -> Any:
        if atom.operand is None:
            return values.get(_of(atom), _of(atom))
        operand = substitute(atom.operand, values)
        if type(atom.divisor) is Size:
            return _divided(operand, substitute(atom.divisor, values))
        return larger(operand, 0) if atom.divisor is None else operand // atom.divisor

    return sum([factor * math.prod(map(replaced, atoms)) for atoms, factor in number.terms])


def symbols_in(number: Any) -> set[Size]:
    if type(number) is Formula:
        return set().union(*map(symbols_in, number.operands))
    atoms = [atom for atoms, _ in number.terms for atom in atoms] if type(number) is Size else []
    inner = [symbols_in(a.operand) | symbols_in(a.divisor) for a in atoms]
    return {_of(atom) for atom in atoms if atom.operand is None}.union(*inner)


def evaluator(symbols: Sequence[Size], numbers: Iterable[Any]) -> Callable[..., list[Any]]:
    """Return a quick function from the values of `symbols` to those of `numbers`."""
    names: dict[Any, str] = {size.terms[0][0][0]: f"s{i}" for i, size in enumerate(symbols)}
    lines = [f"def evaluate({', '.join(names.values())}):"]
    outside: dict[str, Any] = {}

    def name(x: Any) -> str:
        if type(x) is int:
            return f"({x})"
        if type(x) not in (Atom, Size, Formula):
            outside[f"c{len(outside)}"] = x
            return f"c{len(outside) - 1}"
        if x not in names:
            if type(x) is Formula:
                text = f"{name(x.function)}({', '.join(map(name, x.operands))})"
            elif type(x) is Size:
                text = " + ".join(["*".join(map(name, (c, *atoms))) for atoms, c in x.terms])
            else:
                assert x.operand is not None, f"{x.text} is not among the symbols"
                text = f"max({name(x.operand)}, 0)"
                if type(x.divisor) is Size:
                    text = f"{name(_divided)}({name(x.operand)}, {name(x.divisor)})"
                elif x.divisor is not None:
                    text = f"{name(x.operand)} // {x.divisor}"
            names[x] = f"v{len(names)}"
            lines.append(f"    {names[x]} = {text}")
        return names[x]

    results = ", ".join(list(map(name, numbers)))
    exec("\n".join([*lines, f"    return [{results}]"]), outside)
    return outside.pop("evaluate")
