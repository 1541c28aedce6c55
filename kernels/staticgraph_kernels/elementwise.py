"""Each elementwise primitive as vector code, with NumPy's results at the edges."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staticgraph_kernels import transcendental
from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.description import DTYPES, itemsize
from staticgraph_kernels.llvm import Function, Vector, constant


def cast(x: Lanes, dtype: str) -> Lanes:
    source = x.dtype
    grows = itemsize(dtype) > itemsize(source) or source == "b1"
    if source == dtype:
        return x
    if dtype == "b1":
        return x.differs(0)
    if (source, dtype) == ("f8", "f2"):
        return cast(_rounded_to_odd(x), dtype)
    if source[0] == "f" and dtype[0] == "f":
        return x.convert("fpext" if grows else "fptrunc", dtype)
    if "f2" in (source, dtype):
        return cast(cast(x, "f4"), dtype)
    if dtype[0] == "f":
        return x.convert("sitofp" if source[0] == "i" else "uitofp", dtype)
    if source[0] != "f":
        return x.convert(("sext" if source[0] == "i" else "zext") if grows else "trunc", dtype)
    if x.function.follows_cupy:
        wide = dtype if itemsize(dtype) == 8 else f"{dtype[0]}4"
        return cast(Lanes(x.function, x.function.saturate(x.vector, wide)), dtype)
    # Out of range the result is whatever the hardware gives, as in NumPy, and never poison.
    whole = x.convert("fptosi", "i8" if dtype in ("i8", "u4", "u8") else "i4").freeze()
    if dtype == "u8":
        upper = cast((x - 2.0**63).convert("fptosi", "i8").freeze(), dtype) ^ 1 << 63
        return (x.like(2.0**63) <= x).choose(upper, cast(whole, dtype))
    return cast(whole, dtype)


def _rounded_to_odd(x: Lanes) -> Lanes:
    """Narrow float64 to float32 so that narrowing again rounds as one step would."""
    narrow = x.convert("fptrunc", "f4")
    bits, back = narrow.convert("bitcast", "i4"), abs(narrow.convert("fpext", "f8"))
    odd = (back > abs(x)).choose((bits - 1) | 1, (back < abs(x)).choose(bits | 1, bits))
    return odd.convert("bitcast", "f4")


@functools.cache
def signs_of_ties(name: str, dtype: str) -> tuple[bool, ...]:
    """Tell which of op(-0, 0) and op(0, -0) is -0 in NumPy. That varies by dtype and processor."""
    zeros = np.array([-0.0, 0.0], dtype)
    return tuple(np.signbit(getattr(np, name)(zeros, -zeros)).tolist())


def _extremum(name: str, dtype: str, a: Lanes, b: Lanes) -> Lanes:
    """`dtype` is the result's, which for float16 is not that of the operands."""
    beats = operator.gt if name == "maximum" else operator.lt
    if dtype[0] != "f":
        return beats(b, a).choose(b, a)
    keeps_a, keeps_b = signs_of_ties(name, dtype)
    if keeps_a == keeps_b or a.function.follows_cupy:
        return a.intrinsic(name, b)
    a, b = (a, b) if keeps_a else (b, a)
    if _is_number(b):
        return beats(b, a).choose(b, a)
    if _is_number(a):
        return (b <= a if name == "maximum" else a <= b).choose(a, b)
    return b.differs(b).choose(b, beats(b, a).choose(b, a))


def _is_number(x: Lanes) -> bool:
    return x.vector.known is not None and not math.isnan(x.vector.known)


def _divmod(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """Python's division, which rounds down. Integers divided by zero give zero."""
    by_zero = b.equals(0)
    if a.dtype[0] == "f":
        rest = by_zero.choose(math.nan, a % b)  # On a GPU, a subnormal divisor is 0 too.
        wraps = rest.differs(0) & ((b < 0) ^ (rest < 0))
        quotient = (a - rest) / b
        quotient = wraps.choose(quotient - 1, quotient).intrinsic("rint")
        quotient = quotient.equals(0).choose(a.like(0).intrinsic("copysign", a / b), quotient)
        rest = wraps.choose(rest + b, rest).intrinsic("copysign", b)
        return by_zero.choose(a / b, quotient), rest
    if a.dtype[0] == "u":
        safe = by_zero.choose(1, b)
        return by_zero.choose(0, a / safe), a % safe
    negates = b.equals(-1)  # The lowest integer divided by -1 would trap.
    safe = (by_zero | negates).choose(1, b)
    quotient, rest = a / safe, a % safe
    wraps = rest.differs(0) & ((b < 0) ^ (rest < 0))
    quotient = negates.choose(-a, wraps.choose(quotient - 1, quotient))
    return by_zero.choose(0, quotient), wraps.choose(rest + b, rest)


def _absolute(x: Lanes) -> Lanes:
    return abs(x) if x.dtype[0] == "f" else (x < 0).choose(-x, x) if x.dtype[0] == "i" else x


def _sign(x: Lanes) -> Lanes:
    return (x > 0).choose(1, (x < 0).choose(-1, x.equals(0).choose(0, x)))


def _uniform(z: Lanes, dtype: str) -> Lanes:
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    bits = np.finfo(dtype).nmant + 1
    top = cast((z ^ (z >> 31)) >> (64 - bits), "i8" if dtype == "f8" else "i4")
    return cast(top, "f8" if dtype == "f8" else "f4") * 2.0**-bits


def _bfloat16_bits(x: Lanes) -> Lanes:
    """Round to nearest, ties to even, and flush subnormals."""
    bits = x.convert("bitcast", "u4")
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000
    nearest = (bits & 0x7F800000).equals(0).choose(bits & 0x80000000, nearest)
    return x.differs(x).choose(0x7FC00000, nearest)


_OPERATIONS: dict[str, Callable[..., Lanes]] = {
    "add": lambda a, b: a | b if a.dtype == "b1" else a + b,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "power": lambda a, b: b.equals(0.5).choose(a.intrinsic("sqrt"), transcendental.power(a, b)),
    "negative": operator.neg,
    "absolute": _absolute,
    "sign": _sign,
    "floor": lambda x: x.intrinsic("floor"),
    "rint": lambda x: x.intrinsic("rint"),
    "round_to_bfloat16": lambda x: _bfloat16_bits(x).convert("bitcast", "f4"),
    "pair_in_bfloat16": lambda low, high: _bfloat16_bits(low) >> 16 | _bfloat16_bits(high),
    "upper_half": lambda x: x.convert("bitcast", "u4") >> 16,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": transcendental.exp,
    "expm1": transcendental.expm1,
    "log": transcendental.log,
    "log1p": transcendental.log1p,
    "tanh": transcendental.tanh,
    "sin": transcendental.sin,
    "cos": transcendental.cos,
    "erf": transcendental.erf,
    "arcsin": transcendental.arcsin,
    "arccos": transcendental.arccos,
    "arctan": transcendental.arctan,
    "arctan2": transcendental.arctan2,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Lanes.equals,
    "not_equal": Lanes.differs,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": lambda x: x ^ (1 if x.dtype == "b1" else -1),
    "where": Lanes.choose,
}
_EXTREMA = ("maximum", "minimum")

LONG_OPERATIONS = frozenset(
    ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "erf", "power", "uniform")
    + ("arcsin", "arccos", "arctan", "arctan2")
)
"""Those that take tens of instructions."""


def supports(op: str, dtypes: Sequence[str]) -> bool:
    """Tell whether kernels can compute `op` on these operand and result dtypes."""
    if op == "power" and dtypes[0][0] != "f":
        return False  # NumPy raises for a negative exponent, which a kernel cannot.
    return DTYPES.issuperset(dtypes) and (op in _OPERATIONS or op in ("cast", "uniform", *_EXTREMA))


def _flushed(x: Vector) -> Vector:
    """LLVM may fold a subnormal constant that the GPU would take for zero."""
    is_subnormal = x.dtype == "f4" and x.known is not None and 0 < abs(x.known) < 2.0**-126
    return constant(x.known * 0, "f4", x.lanes) if is_subnormal else x


def apply(function: Function, op: str, dtype: str, operands: Sequence[Vector]) -> Vector:
    """Emit `op`. One-lane operands are repeated; float16 is computed in float32 and rounded."""
    lanes = max(operand.lanes for operand in operands)
    if function.follows_cupy and op != "where":
        operands = list(map(_flushed, operands))
    values = [Lanes(function, function.splat(operand, lanes)) for operand in operands]
    if op == "cast":
        return cast(values[0], dtype).vector
    if op == "uniform":
        return cast(_uniform(values[0], dtype), dtype).vector
    values = [cast(value, "f4") if value.dtype == "f2" else value for value in values]
    if op in _EXTREMA:
        return cast(_extremum(op, dtype, *values), dtype).vector
    return cast(_OPERATIONS[op](*values), dtype).vector


def identity(op: str, dtype: str) -> Any:
    """Return the value that a reduction by `op` starts from."""
    if op in ("add", "multiply"):
        return int(op == "multiply")
    if dtype[0] == "f":
        return -math.inf if op == "maximum" else math.inf
    low, high = (0, 1) if dtype == "b1" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if op == "maximum" else high
