"""The error function on the host. Only float64 is worth the quarter second of importing SciPy."""

from __future__ import annotations

import contextlib
import functools
import math

import numpy as np

from staticgraph.support import unpatched
from staticgraph.support.arrays import Array

_SATURATED = 4.0  # From here on it rounds to 1 in float32.
_DEGREE = 10  # That is right to 6e-10, a hundredth of float32's last place.
_FEW, _CHUNK = 256, 8192


def erf(x: Array) -> Array:
    flat = unpatched.asarray(x).reshape(-1)
    if x.dtype.itemsize > 4:
        with contextlib.suppress(ImportError):
            from scipy.special import erf as exact

            return exact(flat).astype(x.dtype, copy=False).reshape(x.shape)
    if x.dtype.itemsize > 4 or x.size < _FEW:
        values = unpatched.fromiter(map(math.erf, flat.tolist()), np.float64, x.size)
        return values.astype(x.dtype, copy=False).reshape(x.shape)
    result = unpatched.empty(x.size, x.dtype)
    for start in range(0, x.size, _CHUNK):  # So that each pass stays in the cache.
        part = flat[start : start + _CHUNK]
        size = unpatched.minimum(abs(part), _SATURATED, dtype=np.float64)
        exponent = unpatched.zeros_like(size)
        for coefficient in _series():
            exponent += coefficient
            exponent *= size
        result[start : start + _CHUNK] = unpatched.copysign(unpatched.expm1(exponent), part)
    return result.reshape(x.shape)


@functools.cache
def _series() -> list[float]:
    """Fit log(erfc(x)) / x, which is nearly straight, as closely as erf feels it at each x."""
    x = _SATURATED / 2 * (1 - np.cos(np.linspace(0, math.pi, 200)[1:]))
    part, rest = (np.array(list(map(function, x))) for function in (math.erf, math.erfc))
    logarithm = np.where(x < 0.5, np.log1p(-part), np.log(rest))
    return np.polyfit(x, logarithm / x, _DEGREE, w=x * (rest + 1e-6) / part).tolist()
