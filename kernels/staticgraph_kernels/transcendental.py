"""exp, log, tanh and their kin, as straight-line vector code for float32 and float64.

Each reduces its argument to a short interval and sums a series there. The tests hold the
error bounds, and check NaN, infinities, zeros and subnormals against NumPy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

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


@functools.cache
def _economized(reach: float, terms: int, first: int, rate: float = 1) -> list[float]:
    """Return a series for exp(rate * r), from the power `first` on, that holds while |r| < reach.

    It takes a term fewer than Taylor's.
    """
    powers = range(first, first + terms + 4)
    taylor = Polynomial([rate**k / math.factorial(k) for k in powers])
    shorter = taylor.convert([-reach, reach], Chebyshev).cutdeg(terms - 1)
    return list(map(float, shorter.convert(kind=Polynomial).coef))


def _in_halves(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """Sum even and odd powers apart. Horner's one chain would leave the multipliers waiting."""
    square = x * x
    return square.polynomial(coefficients[1::2]).fma(x, square.polynomial(coefficients[::2]))


def _nearest_power(x: Lanes, factor: Any, lift: int = 0) -> tuple[Lanes, Lanes]:
    """Return the whole number n nearest to `x * factor`, and 2 ** (n + lift) if that is normal."""
    form = _FORMATS[x.dtype]
    rounder = form.rounder + form.bias + lift
    shifted = x.fma(factor, rounder)
    power = shifted.convert("bitcast", form.integer) << form.mantissa_bits
    return shifted - rounder, power.convert("bitcast", x.dtype)


def _reduced(x: Lanes, n: Lanes) -> Lanes:
    """Return x - n ln 2."""
    form = _FORMATS[x.dtype]
    return n.fma(-form.ln2_low, n.fma(-form.ln2_high, x))


def _small_expm1(r: Lanes) -> Lanes:
    series = _economized(math.log(2) / 2, _FORMATS[r.dtype].exp_terms - 1, 2)
    return (r * r).fma(_in_halves(r, series), r)


def _power_of_two(n: Lanes, dtype: str) -> Lanes:
    form = _FORMATS[dtype]
    return ((n + form.bias) << form.mantissa_bits).convert("bitcast", dtype)


def vanishing_point(dtype: str) -> float:
    """Return the number below which `exp` rounds to 0."""
    form = _FORMATS[dtype]
    return -(form.bias + form.mantissa_bits) * math.log(2)


def exp(x: Lanes) -> Lanes:
    form = _FORMATS[x.dtype]
    # Lanes that round to zero are computed at 0 instead: underflow is slow on some CPUs.
    vanishes = x < vanishing_point(x.dtype)
    x = vanishes.choose(0, x.at_most((form.bias + 2) * math.log(2)))
    shifted = x.fma(1 / math.log(2), form.rounder)
    p = _small_expm1(_reduced(x, shifted - form.rounder))
    origin = x.like(form.rounder).convert("bitcast", form.integer)
    n = shifted.convert("bitcast", form.integer) - origin
    half = n >> 1  # Two factors reach subnormals and infinity, which one exponent cannot.
    first = _power_of_two(half, x.dtype)
    return vanishes.choose(0, p.fma(first, first) * _power_of_two(n - half, x.dtype))


def exp_of_negative(x: Lanes) -> Lanes:
    """`exp` for x that is at most 0, or NaN, as in a softmax. It takes a third less."""
    vanishes, lift = x < vanishing_point(x.dtype), 64
    x = vanishes.choose(0, x)
    # The power of two is lifted out of the subnormals, and the series is lowered to match.
    n, power = _nearest_power(x, 1 / math.log(2), lift)
    series = [1, 1, *_economized(math.log(2) / 2, _FORMATS[x.dtype].exp_terms - 2, 2)]
    r = n.fma(-math.log(2), x)  # One part of ln 2 errs by less than the rounding of x does.
    return vanishes.choose(0, r.polynomial([c / 2**lift for c in series]) * power)


def expm1(x: Lanes) -> Lanes:
    moderate = x.at_least(-50).at_most(50)
    n, power = _nearest_power(moderate, 1 / math.log(2))
    y = _small_expm1(_reduced(moderate, n)).fma(power, power - 1)
    return (x > 50).choose(exp(x), y.intrinsic("copysign", x))


def tanh(x: Lanes) -> Lanes:
    size = abs(x).at_most(20)
    n, power = _nearest_power(size, 2 / math.log(2))
    # One part of ln 2 will do: the larger n is, the flatter is tanh.
    r = n.fma(-math.log(2), size + size)
    series = _economized(math.log(2) / 2, _FORMATS[x.dtype].exp_terms - 2, 2)
    grown = (r * r).fma(_in_halves(r, series), r).fma(power, power - 1)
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
    """Fit log2(erfc(x)) / x, which is nearly straight, as closely as erf feels it at each x."""
    x = 2 - 2 * np.cos(np.linspace(0, math.pi, 200)[1:])
    rest = np.array(list(map(math.erfc, x)))
    fit = Polynomial.fit(x, np.log2(rest) / x, 8, w=x * (rest + 1e-4) / (1 - rest))
    return list(map(float, fit.convert().coef))


def erf(x: Lanes) -> Lanes:
    if x.dtype == "f8":
        return x.library("erf")
    size, (first, *others) = abs(x).at_most(4), _erf_series()
    slope = _in_halves(size, others).fma(size, first)
    n, power = _nearest_power(size, slope)
    r = size.fma(slope, -n)
    series = _economized(0.5, 6, 1, math.log(2))
    growth = _in_halves(r, series[1:]).fma(r, series[0])
    return growth.fma(r * power, power - 1).intrinsic("copysign", x)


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


def _angle(rise: Lanes, run: Lanes) -> Lanes:
    """Return the angle of a point that has no negative coordinate, and is not 0/0 or inf/inf."""
    is_steep = rise > run
    low, high = is_steep.choose(run, rise), is_steep.choose(rise, run)
    # Past an eighth of a half turn, measure from the diagonal. Halving keeps the sum finite.
    is_near_diagonal, scale = (
        low > high * math.tan(math.pi / 8),
        (high > 1).choose(0.5, low.like(1)),
    )
    a, b = low * scale, high * scale
    r = is_near_diagonal.choose(a - b, low) / is_near_diagonal.choose(a + b, high)
    r = is_steep.choose(-r, r)
    square, terms = r * r, 9 if r.dtype == "f4" else 21
    series = square.polynomial([(-1) ** k / (2 * k + 1) for k in range(1, terms)])
    quarters = is_near_diagonal.choose(1, is_steep.choose(2, r.like(0)))
    quarter = float(np.dtype(r.dtype).type(math.pi / 4))
    rest = math.pi / 4 - quarter + _HALF_PI_ROUNDING / 2
    return quarters * quarter + (quarters.fma(rest, r * square * series) + r)


def arctan(x: Lanes) -> Lanes:
    return _angle(abs(x), x.like(1)).intrinsic("copysign", x)


def arctan2(rise: Lanes, run: Lanes) -> Lanes:
    up, along = abs(rise), abs(run)
    is_diagonal = up.equals(along)
    angle = _angle((is_diagonal & (up > 0)).choose(1, up), is_diagonal.choose(1, along))
    is_leftwards = run.like(1).intrinsic("copysign", run) < 0
    return is_leftwards.choose(-angle + math.pi, angle).intrinsic("copysign", rise)


def _other_side(x: Lanes) -> Lanes:
    return ((-x + 1) * (x + 1)).intrinsic("sqrt")


def arcsin(x: Lanes) -> Lanes:
    return _angle(abs(x), _other_side(x)).intrinsic("copysign", x)


def arccos(x: Lanes) -> Lanes:
    angle = _angle(_other_side(x), abs(x))
    return (x < 0).choose(-angle + math.pi, angle)


def power(a: Lanes, b: Lanes) -> Lanes:
    """float32 is worked out in float64, whose spare digits make whole powers come out exact."""
    if a.dtype == "f8":
        return a.library("pow", b)
    size, form = abs(a), _FORMATS["f8"]
    bits = size.convert("fpext", "f8").convert("bitcast", "i8")
    n = (bits - int(np.float64(math.sqrt(0.5)).view(np.int64))) >> form.mantissa_bits
    m = (bits - (n << form.mantissa_bits)).convert("bitcast", "f8")
    s = (m - 1) / (m + 1)
    series = (s * s).polynomial([2 / math.log(2) / (2 * k + 1) for k in range(7)])
    # 0 and infinity take a logarithm that is infinite, and NaN one that is NaN.
    is_usual = (size > 0) & (size < math.inf)
    whole = n.convert("trunc", "i4").convert("sitofp", "f4")
    whole = is_usual.choose(whole, size.equals(0).choose(-math.inf, size))
    exponent = s.fma(series, whole.convert("fpext", "f8")) * b.convert("fpext", "f8")
    exponent = exponent.at_least(-160).at_most(160)
    shifted = exponent + form.rounder
    r = exponent - (shifted - form.rounder)
    growth = r.polynomial([math.log(2) ** k / math.factorial(k) for k in range(10)])
    y = (growth * _power_of_two(shifted.convert("bitcast", "i8"), "f8")).convert("fptrunc", "f4")
    y = (size.equals(1) | b.equals(0)).choose(1, y)
    is_fraction = b.intrinsic("floor").differs(b)
    is_odd = (b * 0.5).intrinsic("floor").differs(b * 0.5) & b.intrinsic("floor").equals(b)
    y = is_odd.choose(y.intrinsic("copysign", a), y)
    return (is_fraction & is_usual & (a < 0)).choose(math.nan, y)
