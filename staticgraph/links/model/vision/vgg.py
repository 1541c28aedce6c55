"""VGG (Simonyan and Zisserman, 2015)."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

from staticgraph import functions as F
from staticgraph.initializers import Normal
from staticgraph.links.convolution import Convolution2D
from staticgraph.links.dense import Linear
from staticgraph.links.model.vision import classifier

__all__ = ["VGG16Layers", "VGG19Layers", "prepare"]

prepare = classifier.preparation((103.939, 116.779, 123.68))


class _VGG(classifier.ImageClassifier):
    _prepare = prepare
    _feature_layer = "fc7"
    _depths: ClassVar[tuple[int, ...]]

    def __init__(self, pretrained_model: Any = "auto") -> None:
        super().__init__()
        name = f"VGG_ILSVRC_{sum(self._depths) + 3}_layers.npz"
        path = classifier.weights_path(pretrained_model, name)
        initial, below = 0 if path else Normal(0.01), 3
        for block, width in zip(self._blocks(), (64, 128, 256, 512, 512), strict=True):
            for name in block:
                self.add_link(name, Convolution2D(below, width, 3, 1, 1, initialW=initial))
                below = width
        self.add_link("fc6", Linear(512 * 7 * 7, 4096, initialW=initial))
        self.add_link("fc7", Linear(4096, 4096, initialW=initial))
        self.add_link("fc8", Linear(4096, 1000, initialW=initial))
        classifier.load_weights(self, path)

    def _blocks(self) -> list[list[str]]:
        return [[f"conv{i}_{j + 1}" for j in range(n)] for i, n in enumerate(self._depths, 1)]

    @property
    def functions(self) -> classifier.Stages:
        stages: classifier.Stages = {}
        for number, block in enumerate(self._blocks(), 1):
            stages |= {name: [self[name], F.relu] for name in block}
            stages[f"pool{number}"] = [functools.partial(F.max_pooling_2d, ksize=2)]
        stages |= {name: [self[name], F.relu, F.dropout] for name in ("fc6", "fc7")}
        return {**stages, "fc8": [self["fc8"]], "prob": [F.softmax]}


class VGG16Layers(_VGG):
    """VGG-16. `pretrained_model` is an NPZ file, 'auto' for Chainer's cached one, or None.

    Args:
        pretrained_model: An NPZ file, 'auto' for Chainer's cached one, or None for random weights.

    Shapes:
        (batch, 3, 224, 224), in BGR less the mean as `prepare` gives it, to a dictionary of the
        stages asked for. 'prob' is (batch, 1000).

    >>> from staticgraph.links.model.vision.vgg import prepare
    >>> x = prepare(np.zeros((300, 400, 3), np.uint8))[None]
    >>> model = L.VGG16Layers(None)  # doctest: +SKIP
    >>> model(x)['prob'].shape  # doctest: +SKIP
    (1, 1000)
    """

    _depths = (2, 2, 3, 3, 3)


class VGG19Layers(_VGG):
    """VGG-19. `pretrained_model` is an NPZ file, 'auto' for Chainer's cached one, or None.

    Args:
        pretrained_model: An NPZ file, 'auto' for Chainer's cached one, or None for random weights.

    Shapes:
        (batch, 3, 224, 224), in BGR less the mean as `prepare` gives it, to a dictionary of the
        stages asked for. 'prob' is (batch, 1000).

    >>> from staticgraph.links.model.vision.vgg import prepare
    >>> x = prepare(np.zeros((300, 400, 3), np.uint8))[None]
    >>> model = L.VGG19Layers(None)  # doctest: +SKIP
    >>> model(x)['prob'].shape  # doctest: +SKIP
    (1, 1000)
    """

    _depths = (2, 2, 4, 4, 4)
