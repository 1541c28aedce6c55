"""Ways to fill a new parameter. Random ones draw from `numpy.random`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from staticgraph.devices.device import get_device
from staticgraph.support.arrays import Array, Shape, array_module, working_on
from staticgraph.support.configuration import get_dtype

__path__: list[str] = []  # Lets `initializers.normal` and its like be imported.
__all__ = [
    "Constant", "DownsamplingConvFilter", "GlorotNormal", "GlorotUniform", "HeNormal", "HeUniform",
    "Identity", "Initializer", "LeCunNormal", "LeCunUniform", "NaN", "Normal", "One", "Orthogonal",
    "Uniform", "UpsamplingDeconvFilter", "Zero", "generate_array", "get_fans",
]  # fmt: skip


class Initializer:
    """Fills an array in place. If `dtype` is set, parameters are made with it."""

    def __init__(self, dtype: Any = None) -> None:
        self.dtype = dtype

    def __call__(self, array: Array) -> None:
        raise NotImplementedError


def _fill(array: Array, values: Any) -> None:
    with working_on(array):
        array[...] = array_module(array).asarray(values)


class Constant(Initializer):
    """A scalar, or an array that is broadcast to the parameter."""

    def __init__(self, fill_value: Any, dtype: Any = None) -> None:
        super().__init__(dtype)
        self.fill_value = fill_value

    def __call__(self, array: Array) -> None:
        _fill(array, self.fill_value)


class Zero(Constant):
    """All zeros."""

    fill_value = 0.0

    def __init__(self, dtype: Any = None) -> None:
        super().__init__(self.fill_value, dtype)


class One(Constant):
    """All ones."""

    fill_value = 1.0

    def __init__(self, dtype: Any = None) -> None:
        super().__init__(self.fill_value, dtype)


class NaN(Constant):
    """Marks a parameter whose values are meant to be loaded."""

    fill_value = math.nan

    def __init__(self, dtype: Any = None) -> None:
        super().__init__(self.fill_value, dtype)


class Identity(Initializer):
    """`scale` on the diagonal of a square matrix."""

    def __init__(self, scale: float = 1.0, dtype: Any = None) -> None:
        super().__init__(dtype)
        self.scale = scale

    def __call__(self, array: Array) -> None:
        if array.ndim != 2 or array.shape[0] != array.shape[1]:
            raise ValueError(f"Identity fills square matrices, and this shape is {array.shape}")
        _fill(array, np.eye(len(array)) * self.scale)


class _Random(Initializer):
    def __init__(self, scale: float = 1.0, dtype: Any = None, *, rng: Any = None) -> None:
        super().__init__(dtype)
        self.scale = scale
        self.rng = rng

    def _fill_normal(self, array: Array, deviation: float) -> None:
        _fill(array, (self.rng or np.random).normal(0.0, deviation, array.shape))

    def _fill_uniform(self, array: Array, bound: float) -> None:
        _fill(array, (self.rng or np.random).uniform(-bound, bound, array.shape))


def get_fans(shape: Shape) -> tuple[int, int]:
    """Return how many inputs feed one output, and how many outputs one input feeds."""
    if len(shape) < 2:
        raise ValueError(f"this initializer needs a weight with two or more axes, not {shape}")
    return math.prod(shape[1:]), shape[0] * math.prod(shape[2:])


class Normal(_Random):
    """Normal, with standard deviation `scale`."""

    def __init__(self, scale: float = 0.05, dtype: Any = None, *, rng: Any = None) -> None:
        super().__init__(scale, dtype, rng=rng)

    def __call__(self, array: Array) -> None:
        self._fill_normal(array, self.scale)


class LeCunNormal(_Random):
    """Normal, with variance `scale**2 / fan_in`. The default for weights."""

    def __call__(self, array: Array) -> None:
        self._fill_normal(array, self.scale * math.sqrt(1 / get_fans(array.shape)[0]))


class GlorotNormal(_Random):
    """Normal, with variance `2 * scale**2 / (fan_in + fan_out)`."""

    def __call__(self, array: Array) -> None:
        self._fill_normal(array, self.scale * math.sqrt(2 / sum(get_fans(array.shape))))


class HeNormal(_Random):
    """Normal, with variance `2 * scale**2 / fan`; `fan_option` is "fan_in" or "fan_out"."""

    def __init__(
        self, scale: float = 1.0, dtype: Any = None, fan_option: str = "fan_in", *, rng: Any = None
    ) -> None:
        if fan_option not in ("fan_in", "fan_out"):
            raise ValueError(f"fan_option must be 'fan_in' or 'fan_out', not {fan_option!r}")
        super().__init__(scale, dtype, rng=rng)
        self.fan_option = fan_option

    def __call__(self, array: Array) -> None:
        fan = get_fans(array.shape)[self.fan_option == "fan_out"]
        self._fill_normal(array, self.scale * math.sqrt(2 / fan))


class Uniform(_Random):
    """Uniform between `-scale` and `scale`."""

    def __init__(self, scale: float = 0.05, dtype: Any = None, *, rng: Any = None) -> None:
        super().__init__(scale, dtype, rng=rng)

    def __call__(self, array: Array) -> None:
        self._fill_uniform(array, self.scale)


class LeCunUniform(_Random):
    """Uniform, with variance `scale**2 / fan_in`."""

    def __call__(self, array: Array) -> None:
        self._fill_uniform(array, self.scale * math.sqrt(3 / get_fans(array.shape)[0]))


class GlorotUniform(_Random):
    """Uniform, with variance `2 * scale**2 / (fan_in + fan_out)`."""

    def __call__(self, array: Array) -> None:
        self._fill_uniform(array, self.scale * math.sqrt(6 / sum(get_fans(array.shape))))


class HeUniform(_Random):
    """Uniform, with variance `2 * scale**2 / fan_in`."""

    def __call__(self, array: Array) -> None:
        self._fill_uniform(array, self.scale * math.sqrt(6 / get_fans(array.shape)[0]))


class Orthogonal(_Random):
    """`scale` times a random matrix with orthonormal rows, or columns if those are fewer.

    Axes after the first are flattened. `mode` can insist on orthonormal rows ("projection"),
    columns ("embedding") or both ("basis").
    """

    def __init__(
        self, scale: float = 1.1, dtype: Any = None, mode: str = "auto", *, rng: Any = None
    ) -> None:
        if mode not in ("auto", "projection", "embedding", "basis"):
            raise ValueError(f"mode is 'auto', 'projection', 'embedding' or 'basis', not {mode!r}")
        super().__init__(scale, dtype, rng=rng)
        self.mode = mode

    def __call__(self, array: Array) -> None:
        rng = self.rng or np.random
        if not array.shape:
            _fill(array, self.scale * (2 * rng.randint(2) - 1))
            return
        rows, columns = len(array), math.prod(array.shape[1:])
        fits = {"projection": rows <= columns, "embedding": rows >= columns}
        if not array.size or not fits.get(self.mode, self.mode == "auto" or rows == columns):
            raise ValueError(f"no orthogonal matrix of mode {self.mode!r} has shape {array.shape}")
        drawn = rng.normal(size=(rows, columns))
        q, r = np.linalg.qr(drawn.T if rows < columns else drawn)
        q *= np.copysign(self.scale, r.diagonal())  # The factorisation's own signs are biased.
        _fill(array, (q.T if rows < columns else q).reshape(array.shape))


class _InterpolationFilter(Initializer):
    def __init__(self, interpolation: str = "linear", dtype: Any = None) -> None:
        if interpolation != "linear":
            raise ValueError(f"the only interpolation is 'linear', not {interpolation!r}")
        super().__init__(dtype)

    def _taps(self, size: int) -> Array:
        return 1 - abs(np.arange(size) - (size - 1) / 2) / ((size + 1) // 2)

    def __call__(self, array: Array) -> None:
        window = array.shape[2:]
        if len(set(window)) != 1 or array.shape[1] not in (1, len(array)):
            raise ValueError(
                "an interpolation filter has the shape (channels, channels or 1, size, size, ...),"
                f" not {array.shape}"
            )
        kernel = functools.reduce(np.multiply.outer, map(self._taps, window))
        channels = np.ones((len(array), 1)) if array.shape[1] == 1 else np.eye(len(array))
        _fill(array, np.multiply.outer(channels, kernel))


class UpsamplingDeconvFilter(_InterpolationFilter):
    """Makes a deconvolution interpolate each channel linearly."""


class DownsamplingConvFilter(_InterpolationFilter):
    """Makes a convolution take a triangular average of each channel."""

    def _taps(self, size: int) -> Array:
        taps = super()._taps(size)
        return taps / taps.sum()


def generate_array(
    initializer: Any, shape: Shape, xp: Any, dtype: Any = None, device: Any = None
) -> Array:
    """Return a new array of the module `xp`, or on `device`, filled by `initializer`."""
    own = getattr(initializer, "dtype", None)
    if own is not None and dtype is not None and get_dtype(own) != get_dtype(dtype):
        raise ValueError(f"the initializer makes {get_dtype(own)}, not {get_dtype(dtype)}")
    array = np.empty(shape, get_dtype(dtype if own is None else own))
    initializer(array)
    return xp.asarray(array) if device is None else get_device(device).send(array)


def as_initializer(initializer: Any) -> Any:
    """Return a callable that fills an array: None means the default, a value means a constant."""
    if initializer is None:
        return LeCunNormal()
    if callable(initializer):
        return initializer
    if np.isscalar(initializer) or hasattr(initializer, "shape"):
        return Constant(initializer)
    raise TypeError(f"an initializer is a scalar, an array or a callable, not {initializer!r}")
