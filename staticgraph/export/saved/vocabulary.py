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

from staticgraph.export.saved.fields import MAX_SIZE, check, integer, items, text
from staticgraph.export.saved.sizes import SizeReader, SizeWriter, check_product
from staticgraph.functions.array.sorting import TopIndices
from staticgraph.functions.math import linalg, special
from staticgraph.functions.normalization import whitening
from staticgraph.ir import Node, Op, indexed, movement, reductions, sources
from staticgraph.ir import elementwise as e
from staticgraph.ir.boxes import box_shape, length, spaced
from staticgraph.ir.sizes import is_symbolic

MAX_RANK = 32
_LONGEST_SYMBOLIC_MOVE = 1 << 16

DTYPES = {
    name: np.dtype(name)
    for name in (
        "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
        "float16", "float32", "float64",
    )
}  # fmt: skip


def _integers(value: Any) -> tuple[int, ...]:
    return tuple(map(integer, items(value, MAX_RANK)))


def shape(value: Any, size: SizeReader) -> tuple[Any, ...]:
    sizes = tuple(map(size, items(value, MAX_RANK)))
    check_product(sizes)
    return sizes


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


def _range(value: Any, size: SizeReader) -> Any:
    start, count, step = items(value, 3, 3)
    start, count, step = size(start), size(count), integer(step, -MAX_SIZE)
    is_long = is_symbolic(count) or count > 1
    check(step == 1 or (step and is_long), "a step is not 0, and is 1 for a single index")
    check(count != 0 or start == 0, "an empty range starts at 0")
    return spaced(start, count, step)


def _box(value: Any, size: SizeReader) -> movement.Box:
    box = tuple([_range(indices, size) for indices in items(value, MAX_RANK)])
    check_product(box_shape(box))
    return box


def _written_box(box: movement.Box, size: SizeWriter) -> list[list[Any]]:
    return [
        [size(0 if count == 0 else r.start), size(count), 1 if count in (0, 1) else r.step]
        for r, count in zip(box, map(length, box), strict=True)
    ]


class Setting(NamedTuple):
    read: Callable[[Any, SizeReader], Any]
    write: Callable[[Any, SizeWriter], Any]


def _fixed(read: Callable[[Any], Any], write: Callable[[Any], Any]) -> Setting:
    """Return a setting that never depends on a dynamic axis."""
    return Setting(lambda value, _: read(value), lambda value, _: write(value))


_AXIS = _fixed(integer, int)
_AXES = _fixed(_integers, lambda values: list(map(int, values)))
_DTYPE = _fixed(dtype, lambda value: value.name)
_LETTERS = _fixed(_letters, str)
_BITS = _fixed(lambda value: bytes.fromhex(text(value)), bytes.hex)
_REAL = _fixed(lambda value: float(text(value)), lambda value: repr(float(value)))
_SIZE = Setting(lambda value, size: size(value), lambda value, size: size(value))
_SIZES = Setting(shape, lambda values, size: list(map(size, values)))
_BOUND = Setting(lambda value, size: size(value, -(2**63), 2**63 - 1), _SIZE.write)
_FORMULA = Setting(lambda value, size: size.formula(value), lambda value, size: size.formula(value))
_BOX = Setting(_box, _written_box)
_BOXES = Setting(
    lambda value, size: tuple([_box(box, size) for box in items(value, MAX_SIZE, 1)]),
    lambda boxes, size: [_written_box(box, size) for box in boxes],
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
    "arccos": e.Arccos, "arcsin": e.Arcsin, "arctan": e.Arctan,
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
    "arctan2": e.Arctan2, "polygamma": special.Polygamma, "zeta": special.Zeta,
}  # fmt: skip
WORDS = {
    **{name: Word(operation, 1) for name, operation in _UNARY.items()},
    **{name: Word(operation, 2) for name, operation in _BINARY.items()},
    "where": Word(e.Where, 3),
    "cast": Word(e.Cast, 1, {"dtype": _DTYPE}),
    "uniform": Word(e.Uniform, 1, {"dtype": _DTYPE}),
    "constant": Word(sources.Constant, 0, {"bits": _BITS, "dtype": _DTYPE, "shape": _SIZES}),
    "scalar": Word(sources.Scalar, 0, {"value": _FORMULA, "dtype": _DTYPE}),
    "iota": Word(sources.Iota, 0, {"size": _SIZE, "dtype": _DTYPE}),
    "reshape": Word(movement.Reshape, 1, {"shape": _SIZES}),
    "transpose": Word(movement.Transpose, 1, {"axes": _AXES}),
    "broadcast": Word(movement.Broadcast, 1, {"shape": _SIZES}),
    "slice": Word(movement.Slice, 1, {"box": _BOX}),
    "window": Word(movement.Window, 1, {"window": _SIZES, "strides": _SIZES, "dilations": _AXES}),
    "assemble": Word(movement.Assemble, None, {"shape": _SIZES, "boxes": _BOXES, "fill": _REAL}),
    "sum": Word(reductions.Sum, 1, {"axes": _AXES}),
    "prod": Word(reductions.Prod, 1, {"axes": _AXES}),
    "max": Word(reductions.Max, 1, {"axes": _AXES}),
    "min": Word(reductions.Min, 1, {"axes": _AXES}),
    "cumsum": Word(reductions.Cumsum, 1, {"axis": _AXIS}),
    "cumprod": Word(reductions.Cumprod, 1, {"axis": _AXIS}),
    "contract": Word(reductions.Contract, 2, dict.fromkeys(("left", "right", "result"), _LETTERS)),
    "check_range": Word(
        indexed.CheckRange, 1, {"low": _BOUND, "high": _BOUND, "what": _fixed(text, str)}
    ),
    "scatter_add": Word(indexed.ScatterAdd, 2, {"rows": _SIZE}),
    "top_indices": Word(TopIndices, 1, {"count": _SIZE, "largest": _fixed(_flag, bool)}),
    "fourier": Word(linalg.Fourier, 1, {"inverse": _fixed(_flag, bool)}),
}
NAMES = {word.operation: name for name, word in WORDS.items()}


def check_operands(op: Op, operands: Sequence[Node]) -> None:
    """Check what `infer` takes on trust from the functions that build graphs."""
    x: Any = operands[0] if operands else None
    match op:
        case sources.Constant(bits, kind):
            check(len(bits) == kind.itemsize, "its bits do not fill one element")
            check(kind.kind != "b" or bits[0] < 2, "a boolean is 0 or 1")
        case sources.Scalar(value):
            check(is_symbolic(value), "it follows from a dynamic axis")
        case sources.Iota(_, kind):
            check(kind.kind != "b", "it counts in numbers")
        case e.Uniform(kind):
            check(x.dtype == np.uint64 and kind.kind == "f", "it turns uint64 into floats")
        case indexed.CheckRange(low, high):
            check(is_symbolic(high - low) or low <= high, "its bounds are reversed")
        case movement.Window(window, strides, dilations):
            check(0 < len(window) == len(strides) == len(dilations) <= x.ndim, "its ranks differ")
            moves = zip(strides, dilations, x.shape[-len(window) :], strict=True)
            for stride, dilation, size in moves:
                longest = _LONGEST_SYMBOLIC_MOVE if is_symbolic(size) else size
                fits = dilation <= longest and (is_symbolic(stride) or stride <= longest)
                check(fits, "it moves past the array")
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
            paired = x.ndim >= 2 and x.shape[0] == 2 and x.shape[-1] != 0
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
