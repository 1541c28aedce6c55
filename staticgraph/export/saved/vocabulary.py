"""The operations that a saved schedule may hold, and the checks on their settings.

The names here are the file format's, and never change. If a class or a field is renamed, or comes
to mean something else, its entry has to keep reading what it read before.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.functions.math import linalg, special
from staticgraph.functions.normalization import whitening
from staticgraph.ir import Node, Op, indexed, movement, reductions, sources
from staticgraph.ir import elementwise as e

MAX_RANK = 32
MAX_SIZE = 2**31 - 1
MAX_TEXT = 256

DTYPES = {
    name: np.dtype(name)
    for name in (
        "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
        "float16", "float32", "float64",
    )
}  # fmt: skip


class Malformed(ValueError):
    """A file breaks a rule of the format."""


def check(condition: Any, complaint: str) -> None:
    if not condition:
        raise Malformed(complaint)


def integer(value: Any, low: int = 0, high: int = MAX_SIZE) -> int:
    check(type(value) is int and low <= value <= high, f"expected an integer in [{low}, {high}]")
    return value


def items(value: Any, most: int, least: int = 0) -> list[Any]:
    fits = type(value) is list and least <= len(value) <= most
    check(fits, f"expected a list of {least} to {most} items")
    return value


def fields(value: Any, *keys: str) -> list[Any]:
    check(type(value) is dict and value.keys() == set(keys), f"expected the keys {list(keys)}")
    return [value[key] for key in keys]


def text(value: Any) -> str:
    fits = type(value) is str and len(value) <= MAX_TEXT and value.isprintable()
    check(fits, f"expected at most {MAX_TEXT} printable characters")
    return value


def sizes(value: Any) -> tuple[int, ...]:
    return tuple(map(integer, items(value, MAX_RANK)))


def dtype(value: Any) -> np.dtype[Any]:
    check(type(value) is str and value in DTYPES, f"expected one of {list(DTYPES)}")
    return DTYPES[value]


def _flag(value: Any) -> bool:
    check(type(value) is bool, "expected true or false")
    return value


def _letters(value: Any) -> str:
    fits = len(text(value)) <= MAX_RANK and all(c.isascii() and c.isalpha() for c in value)
    check(fits, f"expected at most {MAX_RANK} letters")
    return value


def _range(value: Any) -> range:
    start, count, step = items(value, 3, 3)
    integer(start), integer(count), integer(step, -MAX_SIZE)
    check(step == 1 or (step and count > 1), "a step is not 0, and is 1 for a single index")
    check(count or not start, "an empty range starts at 0")
    return range(start, start + count * step, step)


def _box(value: Any) -> movement.Box:
    return tuple(map(_range, items(value, MAX_RANK)))


def _written_box(box: movement.Box) -> list[list[int]]:
    return [[r.start if r else 0, len(r), r.step if len(r) > 1 else 1] for r in box]


class Setting(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any], Any]


_SIZE = Setting(integer, int)
_SIZES = Setting(sizes, lambda values: list(map(int, values)))
_BOUND = Setting(lambda value: integer(value, -(2**63), 2**63 - 1), int)
_DTYPE = Setting(dtype, lambda value: value.name)
_LETTERS = Setting(_letters, str)
_BITS = Setting(lambda value: bytes.fromhex(text(value)), bytes.hex)
_REAL = Setting(lambda value: float(text(value)), lambda value: repr(float(value)))
_BOX = Setting(_box, _written_box)
_BOXES = Setting(
    lambda value: tuple(map(_box, items(value, MAX_SIZE, 1))),
    lambda boxes: list(map(_written_box, boxes)),
)


class Word(NamedTuple):
    operation: type[Op]
    operands: int | None  # None where a setting decides.
    settings: dict[str, Setting] = {}


_UNARY: dict[str, type[Op]] = {
    "absolute": e.Absolute, "cos": e.Cos, "erf": e.Erf, "exp": e.Exp, "expm1": e.Expm1,
    "floor": e.Floor, "invert": e.Invert, "log": e.Log, "log1p": e.Log1p, "negative": e.Negative,
    "rint": e.Rint, "sign": e.Sign, "sin": e.Sin, "sqrt": e.Sqrt, "tanh": e.Tanh,
    "stop_gradient": movement.StopGradient,
    "arccos": special.Arccos, "arcsin": special.Arcsin, "arctan": special.Arctan,
    "digamma": special.Digamma, "erfc": special.Erfc, "erfcinv": special.Erfcinv,
    "erfcx": special.Erfcx, "erfinv": special.Erfinv, "gammaln": special.Gammaln,
    "log_ndtr": special.LogNdtr, "ndtri": special.Ndtri,
    "cholesky": linalg.Cholesky, "det": linalg.Det, "inv": linalg.Inv,
    "inverse_square_root": whitening.InverseSquareRoot,
}  # fmt: skip
_BINARY: dict[str, type[Op]] = {
    "add": e.Add, "bitwise_and": e.BitwiseAnd, "bitwise_or": e.BitwiseOr,
    "bitwise_xor": e.BitwiseXor, "divide": e.Divide, "equal": e.Equal,
    "floor_divide": e.FloorDivide, "less": e.Less, "less_equal": e.LessEqual,
    "maximum": e.Maximum, "minimum": e.Minimum, "multiply": e.Multiply, "not_equal": e.NotEqual,
    "power": e.Power, "remainder": e.Remainder, "subtract": e.Subtract, "take": indexed.Take,
    "arctan2": special.Arctan2, "polygamma": special.Polygamma, "zeta": special.Zeta,
}  # fmt: skip
WORDS = {
    **{name: Word(operation, 1) for name, operation in _UNARY.items()},
    **{name: Word(operation, 2) for name, operation in _BINARY.items()},
    "where": Word(e.Where, 3),
    "cast": Word(e.Cast, 1, {"dtype": _DTYPE}),
    "uniform": Word(e.Uniform, 1, {"dtype": _DTYPE}),
    "constant": Word(sources.Constant, 0, {"bits": _BITS, "dtype": _DTYPE, "shape": _SIZES}),
    "iota": Word(sources.Iota, 0, {"size": _SIZE, "dtype": _DTYPE}),
    "reshape": Word(movement.Reshape, 1, {"shape": _SIZES}),
    "transpose": Word(movement.Transpose, 1, {"axes": _SIZES}),
    "broadcast": Word(movement.Broadcast, 1, {"shape": _SIZES}),
    "slice": Word(movement.Slice, 1, {"box": _BOX}),
    "window": Word(movement.Window, 1, dict.fromkeys(("window", "strides", "dilations"), _SIZES)),
    "assemble": Word(movement.Assemble, None, {"shape": _SIZES, "boxes": _BOXES, "fill": _REAL}),
    "sum": Word(reductions.Sum, 1, {"axes": _SIZES}),
    "prod": Word(reductions.Prod, 1, {"axes": _SIZES}),
    "max": Word(reductions.Max, 1, {"axes": _SIZES}),
    "min": Word(reductions.Min, 1, {"axes": _SIZES}),
    "cumsum": Word(reductions.Cumsum, 1, {"axis": _SIZE}),
    "cumprod": Word(reductions.Cumprod, 1, {"axis": _SIZE}),
    "contract": Word(reductions.Contract, 2, dict.fromkeys(("left", "right", "result"), _LETTERS)),
    "check_range": Word(
        indexed.CheckRange, 1, {"low": _BOUND, "high": _BOUND, "what": Setting(text, str)}
    ),
    "scatter_add": Word(indexed.ScatterAdd, 2, {"rows": _SIZE}),
    "fourier": Word(linalg.Fourier, 1, {"inverse": Setting(_flag, bool)}),
}
NAMES = {word.operation: name for name, word in WORDS.items()}


def check_operands(op: Op, operands: Sequence[Node]) -> None:
    """Check what `infer` takes on trust from the functions that build graphs."""
    x: Any = operands[0] if operands else None
    match op:
        case sources.Constant(bits, kind):
            check(len(bits) == kind.itemsize, "its bits do not fill one element")
            check(kind.kind != "b" or bits[0] < 2, "a boolean is 0 or 1")
        case sources.Iota(_, kind):
            check(kind.kind != "b", "it counts in numbers")
        case e.Uniform(kind):
            check(x.dtype == np.uint64 and kind.kind == "f", "it turns uint64 into floats")
        case indexed.CheckRange(low, high):
            check(low <= high, "its bounds are reversed")
        case movement.Window(window, strides, dilations):
            check(0 < len(window) == len(strides) == len(dilations) <= x.ndim, "its ranks differ")
            moves = zip(strides, dilations, x.shape[-len(window) :], strict=True)
            check(all(max(s, d) <= size for s, d, size in moves), "it moves past the array")
        case movement.Assemble(_, boxes, fill):
            check(len(boxes) == len(operands), "it needs one box for each operand")
            if x.dtype.kind in "iu":
                limits = np.iinfo(x.dtype)
                check(limits.min <= fill <= limits.max, "its fill does not fit the dtype")
        case linalg.MatrixFunction() | whitening.Spectral():
            square = x.ndim >= 2 and x.shape[-1] == x.shape[-2]
            check(square and x.dtype.kind == "f", "it takes square matrices of floats")
            if isinstance(op, whitening.Spectral):
                check(x.ndim == 3 and x.dtype != np.float16, "it takes a stack, and no float16")
        case linalg.Fourier():
            paired = x.ndim >= 2 and x.shape[0] == 2 and x.shape[-1] > 0
            check(paired and x.dtype.kind == "f", "it takes real and imaginary parts")
        case special.Polygamma():
            kinds = x.dtype.kind in "iu" and operands[1].dtype.kind == "f"
            check(kinds, "it takes an integer order and floats")


class Overlaps:
    """Checks that boxes are disjoint, within a budget of comparisons for the whole file."""

    PAIRS = 500_000

    def __init__(self) -> None:
        self.budget = self.PAIRS

    def check(self, boxes: Sequence[movement.Box]) -> None:
        filled = [[r if r.step > 0 else r[::-1] for r in box] for box in boxes if all(box)]
        for ranges in zip(*filled, strict=True):
            ordered = sorted(ranges, key=lambda r: r.start)
            if all(a[-1] < b[0] for a, b in itertools.pairwise(ordered)):
                return
        self.budget -= math.comb(len(filled), 2) * len(boxes[0])
        check(self.budget >= 0, f"interleaved boxes take over {self.PAIRS} comparisons to check")
        for a, b in itertools.combinations(filled, 2):
            check(not all(map(_meet, a, b)), "its boxes overlap")


def _meet(a: range, b: range) -> bool:
    """Tell whether two ascending ranges share an index, by the Chinese remainder theorem."""
    common = math.gcd(a.step, b.step)
    if (b.start - a.start) % common:
        return False
    period = b.step // common
    shared = a.start + a.step * ((b.start - a.start) // common * pow(a.step // common, -1, period))
    low = max(a[0], b[0])
    return low + (shared - low) % (a.step * period) <= min(a[-1], b[-1])
