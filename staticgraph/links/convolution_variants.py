"""Convolution layers whose filters are not shared in the usual way."""

from __future__ import annotations

import math
from typing import Any

from staticgraph import functions as F
from staticgraph.core.link import Chain, Link
from staticgraph.core.parameter import Parameter
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.functions.conv.sliding import Sizes, Unfold, as_images, per_axis
from staticgraph.initializers import as_initializer
from staticgraph.links.convolution import Convolution2D

__all__ = ["DeformableConvolution2D", "DepthwiseConvolution2D", "LocalConvolution2D"]


class _Unshared(Link):
    def __init__(
        self, ksize: Any, stride: Sizes, nobias: bool, initialW: Any, initial_bias: Any
    ) -> None:
        super().__init__()
        self.ksize, self.stride, self.nobias = ksize, per_axis(stride, 2, "stride"), nobias
        with self.init_scope():
            self.W = Parameter(as_initializer(initialW))
            bias = as_initializer(0 if initial_bias is None else initial_bias)
            self.b = None if nobias else Parameter(bias)

    def _size_params(self, leading: tuple[int, ...], bias: tuple[int, ...]) -> None:
        self.W.initialize(leading + per_axis(self.ksize, 2, "ksize"))
        if self.b is not None:
            self.b.initialize(bias)


class DepthwiseConvolution2D(_Unshared):
    """Turns each channel into `channel_multiplier` of them, with filters of its own.

    Args:
        in_channels: The channels of the input, or None to take them from the first call.
        channel_multiplier: The channels of the result for each one of the input.
        ksize: The window: a number, or one for each spatial axis.
        stride: The step between windows, in the same form.
        pad: The zeros on each side, in the same form.
        nobias: Whether to leave out the bias `b`.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.

    Shapes:
        (batch, in_channels, height, width) to `in_channels * channel_multiplier` channels, sized as
        by `Convolution2D`.

    >>> L.DepthwiseConvolution2D(3, 2, ksize=3)(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 6, 6, 6)
    """

    def __init__(
        self,
        in_channels: int | None,
        channel_multiplier: int,
        ksize: Sizes,
        stride: Sizes = 1,
        pad: Sizes = 0,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
    ) -> None:
        super().__init__(ksize, stride, nobias, initialW, initial_bias)
        self.pad, self.channel_multiplier = per_axis(pad, 2, "pad", least=0), channel_multiplier
        if in_channels is not None:
            self._initialize_params(in_channels)

    def _initialize_params(self, in_channels: int) -> None:
        channels = self.channel_multiplier, in_channels
        self._size_params(channels, (math.prod(channels),))

    def forward(self, x: VariableLike) -> Variable:
        if not self.W.is_initialized:
            self._initialize_params(as_images(x, "DepthwiseConvolution2D", 2).shape[1])
        return F.depthwise_convolution_2d(x, self.W, self.b, self.stride, self.pad)


class LocalConvolution2D(_Unshared):
    """Has other filters at each position, so it takes images of one `in_size`.

    Args:
        in_channels: The channels of the input, or None to take them from the first call.
        out_channels: The channels of the result.
        in_size: The height and width of the input, or None to take them from the first call.
        ksize: The window: a number, or one for each spatial axis.
        stride: The step between windows, in the same form.
        nobias: Whether to leave out the bias `b`.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.

    Shapes:
        (batch, in_channels, *in_size) to `out_channels` channels, sized as by `Convolution2D`.

    >>> L.LocalConvolution2D(3, 5, in_size=8, ksize=3)(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 5, 6, 6)
    """

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        in_size: Sizes | None = None,
        ksize: Sizes | None = None,
        stride: Sizes = 1,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
    ) -> None:
        super().__init__(ksize, stride, nobias, initialW, initial_bias)
        self.out_channels = out_channels
        if in_channels is not None and in_size is not None:
            self._initialize_params(in_channels, in_size)

    def _initialize_params(self, in_channels: int, in_size: Sizes) -> None:
        positions = Unfold.over(
            per_axis(in_size, 2, "in_size"), self.ksize, self.stride, 0
        ).positions
        outputs = (self.out_channels, *positions)
        self._size_params((*outputs, in_channels), outputs)

    def forward(self, x: VariableLike) -> Variable:
        if not self.W.is_initialized:
            self._initialize_params(as_images(x, "LocalConvolution2D", 2).shape[1], x.shape[2:])
        return F.local_convolution_2d(x, self.W, self.b, self.stride)


class _DeformedFilters(Convolution2D):
    def forward(self, x: VariableLike, offset: VariableLike) -> Variable:
        return F.deformable_convolution_2d_sampler(
            self._accept(x), offset, self.W, self.b, self.stride, self.pad
        )


class DeformableConvolution2D(Chain):
    """A convolution whose taps move by offsets that a second convolution predicts.

    Args:
        in_channels: The channels of the input, or None to take them from the first call.
        out_channels: The channels of the result.
        ksize: The window: a number, or one for each spatial axis.
        stride: The step between windows, in the same form.
        pad: The zeros on each side, in the same form.
        offset_nobias: Whether the convolution that predicts offsets has no bias.
        offset_initialW: The initializer of its filters.
        offset_initial_bias: That of its bias.
        deform_nobias: Whether the deformed convolution has no bias.
        deform_initialW: The initializer of its filters. By default 0.
        deform_initial_bias: That of its bias.

    Shapes:
        As for `Convolution2D`.

    >>> L.DeformableConvolution2D(3, 5, ksize=3)(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 5, 6, 6)
    """

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        ksize: Sizes,
        stride: Sizes = 1,
        pad: Sizes = 0,
        offset_nobias: bool = False,
        offset_initialW: Any = None,
        offset_initial_bias: Any = None,
        deform_nobias: bool = False,
        deform_initialW: Any = None,
        deform_initial_bias: Any = None,
    ) -> None:
        super().__init__()
        geometry, taps = (ksize, stride, pad), math.prod(per_axis(ksize, 2, "ksize"))
        offset = offset_nobias, offset_initialW, offset_initial_bias
        deform_initialW = 0 if deform_initialW is None else deform_initialW
        deform = deform_nobias, deform_initialW, deform_initial_bias
        with self.init_scope():
            self.offset_conv = Convolution2D(in_channels, 2 * taps, *geometry, *offset)
            self.deform_conv = _DeformedFilters(in_channels, out_channels, *geometry, *deform)

    def forward(self, x: VariableLike) -> Variable:
        return self.deform_conv(x, self.offset_conv(x))
