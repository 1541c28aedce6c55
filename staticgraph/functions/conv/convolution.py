"""Convolutions and deconvolutions. Images are (batch, channels, *spatial axes)."""

from __future__ import annotations

import operator
from typing import Any

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.errors import ShapeError
from staticgraph.functions.conv.convolution_ops import MAX_RANK, Convolution, Deconvolution
from staticgraph.functions.conv.sliding import Sizes, Unfold, as_images, with_rank
from staticgraph.ir import describe, ops
from staticgraph.support.configuration import config, matmul_precision_for

__all__ = [
    "convolution_1d", "convolution_2d", "convolution_3d", "convolution_nd", "deconvolution_1d",
    "deconvolution_2d", "deconvolution_3d", "deconvolution_nd", "depthwise_convolution_2d",
    "dilated_convolution_2d", "local_convolution_2d",
]  # fmt: skip


def _operands(
    name: str, x: Any, W: Any, b: Any, groups: int, transposed: bool = False
) -> list[Variable]:
    """Check the operands against each other, and give the weights the input's dtype."""
    x, W = as_images(x, name), as_variable(W)
    if W.ndim != x.ndim or W.dtype.kind != "f" or x.ndim - 2 > MAX_RANK:
        raise ShapeError(
            f"{name} takes floating-point weights with as many axes as the input.",
            cause=f"x is {describe(x)} and W is {describe(W)}.",
            fix=f"give both the same number of spatial axes, at most {MAX_RANK}.",
        )
    if operator.index(groups) < 1 or len(W) % groups:
        raise ValueError(f"{name} cannot split the {len(W)} filters of W into {groups} groups")
    inputs, outputs = (len(W), W.shape[1] * groups)[:: 1 if transposed else -1]
    if x.shape[1] != inputs:
        raise ShapeError(
            f"{name} takes {inputs} channels but received {x.shape[1]}.",
            cause=f"x is {describe(x)}, W is {describe(W)} and groups is {groups}.",
            fix=f"declare in_channels={x.shape[1]}, or None to infer it on first use.",
        )
    return [x, ops.cast(W, x.dtype), *_bias(name, b, (outputs,), x)]


def _bias(name: str, b: Any, shape: tuple[int, ...], x: Variable) -> list[Variable]:
    if b is None:
        return []
    b = as_variable(b)
    if b.dtype != x.dtype and not config.type_check:
        b = ops.cast(b, x.dtype)
    if b.shape != shape or b.dtype != x.dtype:
        raise ShapeError(
            f"{name} takes a bias of shape {shape} with the input's dtype.",
            cause=f"b is {describe(b)} and x is {describe(x)}.",
            fix="convert x with array.astype(dtype), or correct the bias.",
        )
    return [b]


def convolution_nd(
    x: VariableLike,
    W: VariableLike,
    b: VariableLike | None = None,
    stride: Sizes = 1,
    pad: Sizes = 0,
    cover_all: bool = False,
    dilate: Sizes = 1,
    groups: int = 1,
) -> Variable:
    """Correlate `x` with the filters `W`, shaped (out channels, in channels / groups, *ksize).

    With `cover_all`, the end of each axis is padded further so that no pixel is left out.

    Args:
        x: (batch, channels, *spatial axes).
        W: The filters.
        b: (out channels,), or None.
        stride: The step between windows: a number, or one for each spatial axis.
        pad: The padding on each side, in the same form.
        cover_all: Whether to pad the end further, so that no pixel is left out.
        dilate: The step between a window's taps, in the same form.
        groups: The number of equal groups of channels, each with filters of its own.

    Shape of the result:
        (batch, out channels, *sizes), each `(size + 2 * pad - dilate * (ksize - 1) - 1) // stride +
        1`.

    >>> x, W = np.ones((2, 3, 8, 8), np.float32), np.ones((5, 3, 3, 3), np.float32)
    >>> F.convolution_2d(x, W, stride=2, pad=1).shape
    (2, 5, 4, 4)
    """
    x, W, *bias = _operands("convolution", x, W, b, groups)
    geometry = x.shape[2:], W.shape[2:], stride, pad, cover_all, dilate
    return Convolution.over(*geometry, groups=int(groups), precision=matmul_precision_for(x.dtype))(
        x, W, *bias
    )


def deconvolution_nd(
    x: VariableLike,
    W: VariableLike,
    b: VariableLike | None = None,
    stride: Sizes = 1,
    pad: Sizes = 0,
    outsize: Sizes | None = None,
    dilate: Sizes = 1,
    groups: int = 1,
) -> Variable:
    """Apply the transpose of a convolution. `W` is (in channels, out channels / groups, *ksize).

    `outsize` chooses among the sizes that the convolution would shrink to that of `x`.

    Args:
        x: (batch, channels, *spatial axes).
        W: The filters.
        b: (out channels,), or None.
        stride: The step between windows: a number, or one for each spatial axis.
        pad: The pixels to cut off each side, in the same form.
        outsize: The result's spatial sizes, or None.
        dilate: The step between a window's taps, in the same form.
        groups: The number of equal groups of channels, each with filters of its own.

    Shape of the result:
        (batch, out channels, *sizes), each `(size - 1) * stride + dilate * (ksize - 1) + 1 - 2 *
        pad` by default.

    >>> x, W = np.ones((2, 3, 8, 8), np.float32), np.ones((3, 5, 4, 4), np.float32)
    >>> F.deconvolution_2d(x, W, stride=2, pad=1).shape
    (2, 5, 16, 16)
    """
    x, W, *bias = _operands("deconvolution", x, W, b, groups, transposed=True)
    geometry = x.shape[2:], outsize, W.shape[2:], stride, pad, False, dilate
    return Deconvolution.reaching(
        *geometry, groups=int(groups), precision=matmul_precision_for(x.dtype)
    )(x, W, *bias)


convolution_1d = with_rank(convolution_nd, 1)
convolution_2d = with_rank(convolution_nd, 2)
convolution_3d = with_rank(convolution_nd, 3)
deconvolution_1d = with_rank(deconvolution_nd, 1)
deconvolution_2d = with_rank(deconvolution_nd, 2)
deconvolution_3d = with_rank(deconvolution_nd, 3)


def dilated_convolution_2d(
    x: VariableLike,
    W: VariableLike,
    b: VariableLike | None = None,
    stride: Sizes = 1,
    pad: Sizes = 0,
    dilate: Sizes = 1,
    cover_all: bool = False,
) -> Variable:
    """Convolve with filters whose taps lie `dilate` pixels apart."""
    return convolution_2d(x, W, b, stride, pad, cover_all, dilate)


def depthwise_convolution_2d(
    x: VariableLike,
    W: VariableLike,
    b: VariableLike | None = None,
    stride: Sizes = 1,
    pad: Sizes = 0,
) -> Variable:
    """Convolve each channel with its own filters. `W` is (multiplier, channels, kh, kw)."""
    W = as_images(W, "the W of depthwise_convolution_2d", 2)
    multiplier, channels, *window = W.shape
    filters = ops.reshape(ops.transpose(W, (1, 0, 2, 3)), (channels * multiplier, 1, *window))
    return convolution_2d(x, filters, b, stride, pad, groups=channels)


def local_convolution_2d(
    x: VariableLike, W: VariableLike, b: VariableLike | None = None, stride: Sizes = 1
) -> Variable:
    """Convolve with other filters at each position. `W` is (out, out_h, out_w, in, kh, kw)."""
    x, W = as_images(x, "local_convolution_2d", 2), as_variable(W)
    windows = Unfold.over(x.shape[2:], W.shape[-2:], stride, 0)(x)
    y = ops.contract("nchwij,ohwcij->nohw", windows, ops.cast(W, x.dtype))
    return sum(_bias("local_convolution_2d", b, y.shape[1:], x), y)
