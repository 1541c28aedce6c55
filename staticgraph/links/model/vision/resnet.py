"""ResNet (He, Zhang, Ren and Sun, 2016)."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

from staticgraph import functions as F
from staticgraph.core.link import Chain
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.initializers import HeNormal
from staticgraph.links.convolution import Convolution2D
from staticgraph.links.dense import Linear
from staticgraph.links.model.vision import classifier
from staticgraph.links.normalization import BatchNormalization

__all__ = ["ResNet50Layers", "ResNet101Layers", "ResNet152Layers", "ResNetLayers", "prepare"]

prepare = classifier.preparation((103.063, 115.903, 123.152))
_DEPTHS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class _Bottleneck(Chain):
    """Three convolutions, and a fourth as the shortcut if the width changes."""

    def __init__(self, below: int, width: int, strides: tuple[int, int], initial: Any) -> None:
        super().__init__()
        shapes = [
            (below, width, 1, strides[0]),
            (width, width, 3, strides[1]),
            (width, 4 * width, 1, 1),
        ]
        self.projects = below != 4 * width
        if self.projects:
            shapes.append((below, 4 * width, 1, max(strides)))
        for number, (inputs, outputs, ksize, stride) in enumerate(shapes, 1):
            convolution = Convolution2D(inputs, outputs, ksize, stride, ksize // 2, True, initial)
            self.add_link(f"conv{number}", convolution)
            self.add_link(f"bn{number}", BatchNormalization(outputs))

    def _unit(self, number: int, x: VariableLike) -> Variable:
        return self[f"bn{number}"](self[f"conv{number}"](x))

    def forward(self, x: VariableLike) -> Variable:
        h = self._unit(3, F.relu(self._unit(2, F.relu(self._unit(1, x)))))
        return F.relu(h + (self._unit(4, x) if self.projects else x))


class _Stage(Chain):
    def __init__(
        self, depth: int, below: int, width: int, strides: tuple[int, int], initial: Any
    ) -> None:
        super().__init__()
        self.order = ("a", *(f"b{number}" for number in range(1, depth)))
        self.add_link("a", _Bottleneck(below, width, strides, initial))
        for name in self.order[1:]:
            self.add_link(name, _Bottleneck(4 * width, width, (1, 1), initial))

    def forward(self, x: VariableLike) -> Variable:
        for name in self.order:
            x = self[name](x)
        return x


class ResNetLayers(classifier.ImageClassifier):
    """A ResNet of 50, 101 or 152 layers.

    `pretrained_model` is an NPZ file, 'auto' for Chainer's cached one, or None. `downsample_fb`
    moves each stride from a block's first convolution to its second.
    """

    _prepare = prepare

    def __init__(self, pretrained_model: Any, n_layers: int, downsample_fb: bool = False) -> None:
        super().__init__()
        if n_layers not in _DEPTHS:
            raise ValueError(f"n_layers must be 50, 101 or 152, not {n_layers}")
        path = classifier.weights_path(pretrained_model, f"ResNet-{n_layers}-model.npz")
        initial, below = 0 if path else HeNormal(), 64
        self.add_link("conv1", Convolution2D(3, 64, 7, 2, 3, initialW=initial))
        self.add_link("bn1", BatchNormalization(64))
        for index, depth in enumerate(_DEPTHS[n_layers]):
            strides = (1, 1) if index == 0 else (1, 2) if downsample_fb else (2, 1)
            self.add_link(f"res{index + 2}", _Stage(depth, below, 64 << index, strides, initial))
            below = 256 << index
        self.add_link("fc6", Linear(2048, 1000))
        classifier.load_weights(self, path)

    @property
    def functions(self) -> classifier.Stages:
        return {
            "conv1": [self["conv1"], self["bn1"], F.relu],
            "pool1": [functools.partial(F.max_pooling_2d, ksize=3, stride=2)],
            **{name: [self[name]] for name in ("res2", "res3", "res4", "res5")},
            "pool5": [functools.partial(F.mean, axis=(2, 3))],
            "fc6": [self["fc6"]],
            "prob": [F.softmax],
        }


class _OfOneDepth(ResNetLayers):
    _n_layers: ClassVar[int]

    def __init__(self, pretrained_model: Any = "auto", downsample_fb: bool = False) -> None:
        super().__init__(pretrained_model, self._n_layers, downsample_fb)


class ResNet50Layers(_OfOneDepth):
    """`ResNetLayers` with 50 layers.

    Args:
        pretrained_model: An NPZ file, 'auto' for Chainer's cached one, or None for random weights.
        downsample_fb: Whether a block's stride is in its second convolution, not its first.

    Shapes:
        (batch, 3, 224, 224), in BGR less the mean as `prepare` gives it, to a dictionary of the
        stages asked for. 'prob' is (batch, 1000).

    >>> from staticgraph.links.model.vision.resnet import prepare
    >>> x = prepare(np.zeros((300, 400, 3), np.uint8))[None]
    >>> model = L.ResNet50Layers(None)  # doctest: +SKIP
    >>> model(x)['prob'].shape  # doctest: +SKIP
    (1, 1000)
    """

    _n_layers = 50


class ResNet101Layers(_OfOneDepth):
    """`ResNetLayers` with 101 layers.

    Args:
        pretrained_model: An NPZ file, 'auto' for Chainer's cached one, or None for random weights.
        downsample_fb: Whether a block's stride is in its second convolution, not its first.

    Shapes:
        (batch, 3, 224, 224), in BGR less the mean as `prepare` gives it, to a dictionary of the
        stages asked for. 'prob' is (batch, 1000).

    >>> from staticgraph.links.model.vision.resnet import prepare
    >>> x = prepare(np.zeros((300, 400, 3), np.uint8))[None]
    >>> model = L.ResNet101Layers(None)  # doctest: +SKIP
    >>> model(x)['prob'].shape  # doctest: +SKIP
    (1, 1000)
    """

    _n_layers = 101


class ResNet152Layers(_OfOneDepth):
    """`ResNetLayers` with 152 layers.

    Args:
        pretrained_model: An NPZ file, 'auto' for Chainer's cached one, or None for random weights.
        downsample_fb: Whether a block's stride is in its second convolution, not its first.

    Shapes:
        (batch, 3, 224, 224), in BGR less the mean as `prepare` gives it, to a dictionary of the
        stages asked for. 'prob' is (batch, 1000).

    >>> from staticgraph.links.model.vision.resnet import prepare
    >>> x = prepare(np.zeros((300, 400, 3), np.uint8))[None]
    >>> model = L.ResNet152Layers(None)  # doctest: +SKIP
    >>> model(x)['prob'].shape  # doctest: +SKIP
    (1, 1000)
    """

    _n_layers = 152
