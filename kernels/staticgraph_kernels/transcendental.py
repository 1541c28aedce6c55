"""exp, log, tanh and their kin, as straight-line vector code for float32 and float64.

Each reduces its argument to a short interval and sums a series there. The tests hold the
error bounds, and check NaN, infinities, zeros and subnormals against NumPy.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from staticgraph_kernels.arithmetic import Lanes


class _Format(NamedTuple):
    integer: str
    mantissa_bits: int
    bias: int
    ln2_high: float  # Has so few bits that its product with any exponent is exact.
    exp_terms: int
    log_terms: int

    @property
    def ln2_low(self) -> float:
        return (math.log(2) - self.ln2_high) + _LN2_ROUNDING

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, and leaves that integer in the low bits."""
        return 1.5 * 2.0**self.mantissa_bits


_LN2_ROUNDING = 2.3190468138462996e-17  # ln 2 minus its nearest float64.
_HALF_PI_ROUNDING = 6.123233995736766e-17
_FORMATS = {
    "f4": _Format("i4", 23, 127, round(math.log(2) * 2**12) / 2**12, 7, 4),
    "f8": _Format("i8", 52, 1023, round(math.log(2) * 2**32) / 2**32, 13, 10),
}


def _split_exponential(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return an integer n and a small p such that exp(x) = 2**n * (1 + p)."""
    form = _FORMATS[x.dtype]
    shifted = x.fma(1 / math.log(2), form.rounder)
    n = shifted - form.rounder
    r = n.fma(-form.ln2_low, n.fma(-form.ln2_high, x))
    series = r.polynomial([1 / math.factorial(k) for k in range(2, form.exp_terms + 1)])
    origin = x.like(form.rounder).convert("bitcast", form.integer)
    return shifted.convert("bitcast", form.integer) - origin, (r * r).fma(series, r)


def _power_of_two(n: Lanes, dtype: str) -> Lanes:
    form = _FORMATS[dtype]
    return ((n + form.bias) << form.mantissa_bits).convert("bitcast", dtype)


def exp(x: Lanes) -> Lanes:
    form = _FORMATS[x.dtype]
    # Lanes that round to zero are computed at 0 instead: underflow is slow on some CPUs.
    vanishes = x < -(form.bias + form.mantissa_bits) * math.log(2)
    n, p = _split_exponential(vanishes.choose(0, x.at_most((form.bias + 2) * math.log(2))))
    half = n >> 1  # Two factors reach subnormals and infinity, which one exponent cannot.
    first = _power_of_two(half, x.dtype)
    return vanishes.choose(0, p.fma(first, first) * _power_of_two(n - half, x.dtype))


def _moderate_expm1(x: Lanes) -> Lanes:
    n, p = _split_exponential(x)
    scale = _power_of_two(n, x.dtype)
    return p.fma(scale, scale - 1)


def expm1(x: Lanes) -> Lanes:
    moderate = _moderate_expm1(x.at_least(-50).at_most(50)).intrinsic("copysign", x)
    return (x > 50).choose(exp(x), moderate)


def tanh(x: Lanes) -> Lanes:
    grown = _moderate_expm1(abs(x).at_most(20) * 2)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def log(x: Lanes) -> Lanes:
    form = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = subnormal.choose(x * 2.0**form.mantissa_bits, x).convert("bitcast", form.integer)
    lowest = x.like(math.sqrt(0.5)).convert("bitcast", form.integer)
    n = (bits - lowest) >> form.mantissa_bits
    f = (bits - (n << form.mantissa_bits)).convert("bitcast", x.dtype) - 1
    exponent = n.convert("trunc", "i4").convert("sitofp", x.dtype)
    exponent = subnormal.choose(exponent - form.mantissa_bits, exponent)
    # log(1 + f) = 2 atanh(s), arranged so that the exact f is the leading term.
    s = f / (f + 2)
    square = s * s
    series = square.polynomial([2 / (2 * k + 3) for k in range(form.log_terms)])
    small = s.fma(square.fma(series, -f), exponent * form.ln2_low) + f
    y = exponent.fma(form.ln2_high, small)
    special = x.equals(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(y, special)


def log1p(x: Lanes) -> Lanes:
    u = x + 1
    return (u.equals(1) | u.equals(math.inf)).choose(x, log(u) * (x / (u - 1)))


@functools.cache
def _erf_series() -> list[float]:
    """Fit -log(erfc(x)) / x, which is nearly straight, on [0, 4] mapped to [-1, 1]."""
    target = np.vectorize(lambda t: -math.log(math.erfc(2 * t + 2)) / (2 * t + 2))
    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(target, 13)).tolist()


def erf(x: Lanes) -> Lanes:
    if x.dtype == "f8":
        return x.library("erf")
    size = abs(x).at_most(4)
    return _moderate_expm1(-size * size.fma(0.5, -1).polynomial(_erf_series())).intrinsic(
        "copysign", x
    )


def _sinusoid(x: Lanes, name: str) -> Lanes:
    if x.dtype == "f8":
        return x.library(name)
    # Quarter turns are removed in float64, in two parts of which the first multiplies exactly.
    wide, rounder = x.convert("fpext", "f8"), _FORMATS["f8"].rounder
    high = round(math.pi / 2 * 2**30) / 2**30
    shifted = wide.fma(2 / math.pi, rounder)
    turns = shifted - rounder
    r = turns.fma(high - math.pi / 2 - _HALF_PI_ROUNDING, turns.fma(-high, wide))
    r = r.convert("fptrunc", "f4")
    quadrant = shifted.convert("bitcast", "i8").convert("trunc", "i4") + int(name == "cos")
    square = r * r
    odd = square.polynomial([(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 5)])
    even = square.polynomial([(-1) ** k / math.factorial(2 * k) for k in range(6)])
    y = (quadrant & 1).equals(0).choose(square.fma(odd, 1) * r, even)
    y = (quadrant & 2).equals(0).choose(y, -y)
    function, huge = x.function, abs(x) > 2.0**20
    result = function.variable(y.vector.type)
    function.store(result, y.vector)
    with function.when(huge.any()):
        function.store(result, huge.choose(x.library(name), y).vector)
    return Lanes(function, function.load(result, "f4", y.vector.lanes))


def sin(x: Lanes) -> Lanes:
    return _sinusoid(x, "sin")


def cos(x: Lanes) -> Lanes:
    return _sinusoid(x, "cos")
