"""Fourier transforms. The last axis has real parts, and perhaps imaginary ones."""

from __future__ import annotations

from typing import Any

from staticgraph import functions as F
from staticgraph.functions.arguments import widened
from staticgraph.importing.operators.table import operator, single
from staticgraph.ir import Value, ops


@operator("DFT", settings="dft_length axis")
def fourier_transform(
    x: Value,
    dft_length: Any = None,
    axis: Any = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Value:
    axis = ops.normalize_axis((1 if opset < 20 else -2) if axis is None else single(axis), x)
    wide = ops.pad(widened(x), [(0, 2 - x.shape[-1])])
    real, imaginary = (F.moveaxis(wide[..., part], axis, -1) for part in (0, 1))
    given, is_mirrored = x.shape[axis], inverse and onesided
    length = single(dft_length) or (2 * (given - 1) if is_mirrored else given)
    half = length // 2 + 1
    widths = [(0, (half if is_mirrored else length) - given)]
    real, imaginary = ops.pad(real, widths), ops.pad(imaginary, widths)
    if is_mirrored:
        real = ops.concat([real, real[..., length - half : 0 : -1]], -1)
        imaginary = ops.concat([imaginary, -imaginary[..., length - half : 0 : -1]], -1)
    parts: Any = (F.ifft if inverse else F.fft)((real, imaginary))
    if onesided:
        parts = parts[:1] if inverse else [part[..., :half] for part in parts]
    return ops.cast(F.stack([F.moveaxis(part, -1, axis) for part in parts], -1), x.dtype)
