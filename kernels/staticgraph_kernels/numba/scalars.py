"""The names that generated kernels use. Importing this imports numba."""

from __future__ import annotations

from math import (
    acos,
    asin,
    atan,
    atan2,
    copysign,
    cos,
    erf,
    exp,
    expm1,
    inf,
    log,
    log1p,
    nan,
    sin,
    sqrt,
    tanh,
)
from math import pow as power
from typing import Any

import numba
from numba.extending import intrinsic
from numpy import bool_ as boolean
from numpy import (
    float32,
    float64,
    floor,
    fmod,
    int8,
    int16,
    int32,
    int64,
    rint,
    uint8,
    uint16,
    uint32,
    uint64,
)

from staticgraph_kernels.numba.objects import OPTIONS

__all__ = [
    "acos", "asin", "atan", "atan2", "boolean", "cos", "erf", "exp", "expm1", "float32", "float64",
    "float_divmod", "floor", "from_half", "inf", "int8", "int16", "int32", "int64", "log", "log1p",
    "mixed", "nan", "power", "rint", "signed_divmod", "sin", "sqrt", "tanh", "to_bfloat16",
    "to_half", "uint8", "uint16", "uint32", "uint64", "where",
]  # fmt: skip

_jit = numba.njit(**OPTIONS)


@intrinsic
def where(context: Any, condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, with no branch for numba to analyse."""
    return a(condition, a, a), lambda context, builder, signature, values: builder.select(*values)


@_jit
def float_divmod(a: Any, b: Any) -> tuple[Any, Any]:
    rest = fmod(a, b)
    if b == 0:
        return a / b, rest
    quotient = (a - rest) / b
    if rest != 0 and (b < 0) != (rest < 0):
        quotient, rest = quotient - 1, rest + b
    return copysign(0, a / b) if quotient == 0 else rint(quotient), copysign(rest, b)


@_jit
def signed_divmod(a: int, b: int) -> tuple[int, int]:
    """The lowest integer divided by -1 would trap."""
    return (0, 0) if b == 0 else (-a, 0) if b == -1 else (a // b, a % b)


@_jit
def mixed(z: Any) -> Any:
    """SplitMix64's output for a counter."""
    z = (z ^ (z >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> uint64(27))) * uint64(0x94D049BB133111EB)
    return z ^ (z >> uint64(31))


@_jit
def from_half(bits: int) -> Any:
    """numba has no float16, so it is kept as bits, and worked on as float32."""
    exponent, fraction = (int64(bits) >> 10) & 31, int64(bits) & 1023
    size = int32((exponent + (224 if exponent == 31 else 112)) << 23 | fraction << 13).view(float32)
    size = size if exponent else float32(fraction * 2.0**-24)
    return -size if int64(bits) >> 15 else size


@_jit
def to_half(x: float) -> Any:
    size, sign = abs(x), 0x8000 if copysign(1, x) < 0 else 0
    if not size < 65520:
        return uint16(sign | (0x7C00 if size == size else 0x7E00))
    if size < 2.0**-14:
        return uint16(sign | int64(rint(size * 2.0**24)))
    bits = float64(size).view(int64)
    return uint16(sign | ((bits + (1 << 41) - 1 + (bits >> 42 & 1) >> 42) - (1008 << 10)))


@_jit
def to_bfloat16(x: Any) -> Any:
    bits = int64(float32(x).view(uint32))
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    nearest = nearest if bits & 0x7F800000 else bits & 0x80000000
    return uint32(nearest if x == x else 0x7FC00000).view(float32)
