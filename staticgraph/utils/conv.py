"""Sizes and array layouts of convolutions, for functions that users write."""

from __future__ import annotations

import numpy as np

from staticgraph.support.arrays import Array

__all__ = ["col2im_cpu", "get_conv_outsize", "get_deconv_outsize", "im2col_cpu"]


def get_conv_outsize(size: int, k: int, s: int, p: int, cover_all: bool = False, d: int = 1) -> int:
    """Return how many places a window takes. With `cover_all` the last may overhang."""
    slack = size + 2 * p - ((k - 1) * d + 1)
    return (slack + s - 1 if cover_all else slack) // s + 1


def get_deconv_outsize(
    size: int, k: int, s: int, p: int, cover_all: bool = False, d: int = 1
) -> int:
    """Return the smallest input for which `get_conv_outsize` is `size`."""
    covered = (size - 1) * s + (k - 1) * d + 1 - 2 * p
    return covered - s + 1 if cover_all else covered


def im2col_cpu(
    img: Array,
    kh: int,
    kw: int,
    sy: int,
    sx: int,
    ph: int,
    pw: int,
    pval: float = 0,
    cover_all: bool = False,
    dy: int = 1,
    dx: int = 1,
    out_h: int | None = None,
    out_w: int | None = None,
) -> Array:
    """Copy the windows of (n, c, h, w) images into an array of (n, c, kh, kw, out_h, out_w)."""
    n, c, h, w = img.shape
    out_h = get_conv_outsize(h, kh, sy, ph, cover_all, dy) if out_h is None else out_h
    out_w = get_conv_outsize(w, kw, sx, pw, cover_all, dx) if out_w is None else out_w
    if min(out_h, out_w) < 1:
        raise ValueError(f"a window of {(kh, kw)} does not fit an image of size {(h, w)}")
    padded = np.pad(img, [(0, 0), (0, 0), (ph, ph + sy), (pw, pw + sx)], constant_values=pval)
    col = np.empty((n, c, kh, kw, out_h, out_w), img.dtype)
    for i, j in np.ndindex(kh, kw):
        col[:, :, i, j] = padded[:, :, i * dy :: sy, j * dx :: sx][:, :, :out_h, :out_w]
    return col


def col2im_cpu(
    col: Array, sy: int, sx: int, ph: int, pw: int, h: int, w: int, dy: int = 1, dx: int = 1
) -> Array:
    """Add windows laid out as `im2col_cpu` returns them back into (n, c, h, w) images."""
    n, c, kh, kw, out_h, out_w = col.shape
    padded = np.zeros((n, c, h + 2 * ph + sy, w + 2 * pw + sx), col.dtype)
    for i, j in np.ndindex(kh, kw):
        padded[:, :, i * dy :: sy, j * dx :: sx][:, :, :out_h, :out_w] += col[:, :, i, j]
    return padded[:, :, ph : ph + h, pw : pw + w]
