"""Blocks of several convolutions, from Network in Network and GoogLeNet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from staticgraph import functions as F
from staticgraph.core.link import Chain, ChainList
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.functions.conv.sliding import Sizes
from staticgraph.links.convolution import Convolution2D
from staticgraph.links.normalization import BatchNormalization

__all__ = ["Inception", "InceptionBN", "MLPConvolution2D"]


class MLPConvolution2D(ChainList):
    """A convolution, then 1x1 ones, with `activation` between. `out_channels` has a size each.

    Args:
        in_channels: The channels of the input, or None to take them from the first call.
        out_channels: The channels after each convolution.
        ksize: The first one's window: a number or a pair.
        stride: The step between windows, in the same form.
        pad: The zeros on each side, in the same form.
        activation: The function between two convolutions.
        conv_init: The initializer of the filters. By default `LeCunNormal`.
        bias_init: The initializer of the biases. By default 0.

    Shapes:
        As for `Convolution2D`, with the last of `out_channels`.

    >>> L.MLPConvolution2D(3, (8, 5), ksize=3)(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 5, 6, 6)
    """

    def __init__(
        self,
        in_channels: Any,
        out_channels: Any,
        ksize: Sizes | None = None,
        stride: Sizes = 1,
        pad: Sizes = 0,
        activation: Callable[[Variable], Variable] = F.relu,
        *args: Any,
        conv_init: Any = None,
        bias_init: Any = None,
    ) -> None:
        super().__init__()
        if args:
            raise TypeError("conv_init and bias_init must be passed by keyword")
        if ksize is None:
            in_channels, out_channels, ksize = None, in_channels, out_channels
        sizes: Sequence[int] = out_channels
        self.add_link(
            Convolution2D(in_channels, sizes[0], ksize, stride, pad, False, conv_init, bias_init)
        )
        for below, size in zip(sizes, sizes[1:], strict=False):
            self.add_link(Convolution2D(below, size, 1, initialW=conv_init, initial_bias=bias_init))
        self.activation = activation

    def forward(self, x: VariableLike) -> Variable:
        *hidden, last = self
        for layer in hidden:
            x = self.activation(layer(x))
        return last(x)


class Inception(Chain):
    """GoogLeNet's block: 1x1, 3x3 and 5x5 convolutions and a pooling, side by side.

    Args:
        in_channels: The channels of the input, or None to take them from the first call.
        out1: The channels of the 1x1 branch.
        proj3: Those before the 3x3 convolution.
        out3: Those after it.
        proj5: Those before the 5x5 convolution.
        out5: Those after it.
        proj_pool: Those after the pooling.
        conv_init: The initializer of the filters. By default `LeCunNormal`.
        bias_init: The initializer of the biases. By default 0.

    Shapes:
        (batch, in_channels, height, width) to `out1 + out3 + out5 + proj_pool` channels of the same
        size.

    >>> L.Inception(3, 2, 4, 2, 4, 2, 2)(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 8, 8, 8)
    """

    def __init__(
        self,
        in_channels: int | None,
        out1: int,
        proj3: int,
        out3: int,
        proj5: int,
        out5: int,
        proj_pool: int,
        conv_init: Any = None,
        bias_init: Any = None,
    ) -> None:
        super().__init__()
        for name, below, size, ksize in [
            ("conv1", in_channels, out1, 1),
            ("proj3", in_channels, proj3, 1),
            ("conv3", proj3, out3, 3),
            ("proj5", in_channels, proj5, 1),
            ("conv5", proj5, out5, 5),
            ("projp", in_channels, proj_pool, 1),
        ]:
            layer = Convolution2D(below, size, ksize, 1, ksize // 2, False, conv_init, bias_init)
            self.add_link(name, layer)

    def forward(self, x: VariableLike) -> Variable:
        branches = [
            self["conv1"](x),
            self["conv3"](F.relu(self["proj3"](x))),
            self["conv5"](F.relu(self["proj5"](x))),
            self["projp"](F.max_pooling_2d(x, 3, stride=1, pad=1)),
        ]
        return F.relu(F.concat(branches))


class InceptionBN(Chain):
    """The Inception block with batch normalization, and two 3x3 convolutions for the 5x5 one.

    `out1=0` leaves out the 1x1 branch, and `proj_pool=None` the projection after the pooling.

    Args:
        in_channels: The channels of the input, or None to take them from the first call.
        out1: The channels of the 1x1 branch.
        proj3: Those before the 3x3 convolution.
        out3: Those after it.
        proj33: Those before the two 3x3 convolutions.
        out33: Those after each of them.
        pooltype: 'max' or 'avg'.
        proj_pool: Those after the pooling.
        stride: That of each branch.
        conv_init: The initializer of the filters. By default `LeCunNormal`.
        dtype: That of its arrays, `config.dtype` by default.

    Shapes:
        (batch, in_channels, height, width) to the channels of all the branches, with the sizes
        divided by `stride`.

    >>> L.InceptionBN(3, 2, 4, 2, 4, 2, 'avg', 2)(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 8, 8, 8)
    """

    def __init__(
        self,
        in_channels: int | None,
        out1: int,
        proj3: int,
        out3: int,
        proj33: int,
        out33: int,
        pooltype: str,
        proj_pool: int | None = None,
        stride: int = 1,
        conv_init: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if pooltype not in ("max", "avg"):
            raise NotImplementedError(f"pooltype must be 'max' or 'avg', not {pooltype!r}")
        if out1 and (stride != 1 or proj_pool is None):
            raise ValueError("a block with a 1x1 branch needs stride=1 and a proj_pool")
        self.out1, self.proj_pool, self.stride, self.pooltype = out1, proj_pool, stride, pooltype
        for name, below, size, ksize, step in [
            ("proj3", in_channels, proj3, 1, 1),
            ("conv3", proj3, out3, 3, stride),
            ("proj33", in_channels, proj33, 1, 1),
            ("conv33a", proj33, out33, 3, 1),
            ("conv33b", out33, out33, 3, stride),
            ("conv1", in_channels, out1, 1, stride),
            ("poolp", in_channels, proj_pool, 1, 1),
        ]:
            if size:
                self.add_link(
                    name, Convolution2D(below, size, ksize, step, ksize // 2, True, conv_init)
                )
                self.add_link(f"{name}n", BatchNormalization(size, dtype=dtype))

    def _through(self, x: VariableLike, *names: str) -> Variable:
        for name in names:
            x = F.relu(self[f"{name}n"](self[name](x)))
        return x

    def forward(self, x: VariableLike) -> Variable:
        branches = [self._through(x, "conv1")] if self.out1 else []
        branches.append(self._through(x, "proj3", "conv3"))
        branches.append(self._through(x, "proj33", "conv33a", "conv33b"))
        if self.pooltype == "max":
            pooled = F.max_pooling_2d(x, 3, self.stride, 1, cover_all=False)
        else:
            pooled = F.average_pooling_2d(x, 3, self.stride, 1)
        return F.concat([*branches, self._through(pooled, "poolp") if self.proj_pool else pooled])
