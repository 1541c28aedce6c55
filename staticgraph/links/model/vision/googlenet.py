"""GoogLeNet (Szegedy and others, 2015)."""

from __future__ import annotations

from functools import partial
from typing import Any

from staticgraph import functions as F
from staticgraph.initializers import LeCunUniform
from staticgraph.links.blocks import Inception
from staticgraph.links.convolution import Convolution2D
from staticgraph.links.dense import Linear
from staticgraph.links.model.vision import classifier

__all__ = ["GoogLeNet", "prepare"]

prepare = classifier.preparation((104.0, 117.0, 123.0))
_BLOCKS = {
    "3a": (192, 64, 96, 128, 16, 32, 32),
    "3b": (256, 128, 128, 192, 32, 96, 64),
    "4a": (480, 192, 96, 208, 16, 48, 64),
    "4b": (512, 160, 112, 224, 24, 64, 64),
    "4c": (512, 128, 128, 256, 24, 64, 64),
    "4d": (512, 112, 144, 288, 32, 64, 64),
    "4e": (528, 256, 160, 320, 32, 128, 128),
    "5a": (832, 256, 160, 320, 32, 128, 128),
    "5b": (832, 384, 192, 384, 48, 128, 128),
}


class GoogLeNet(classifier.ImageClassifier):
    """GoogLeNet. `pretrained_model` is an NPZ file, 'auto' for Chainer's cached one, or None.

    Args:
        pretrained_model: An NPZ file, 'auto' for Chainer's cached one, or None for random weights.

    Shapes:
        (batch, 3, 224, 224), in BGR less the mean as `prepare` gives it, to a dictionary of the
        stages asked for. 'prob' is (batch, 1000).

    >>> from staticgraph.links.model.vision.googlenet import prepare
    >>> x = prepare(np.zeros((300, 400, 3), np.uint8))[None]
    >>> model = L.GoogLeNet(None)  # doctest: +SKIP
    >>> model(x)['prob'].shape  # doctest: +SKIP
    (1, 1000)
    """

    _prepare = prepare
    _branches = {"loss1_fc2": "inception_4a", "loss2_fc2": "inception_4d"}

    def __init__(self, pretrained_model: Any = "auto") -> None:
        super().__init__()
        path = classifier.weights_path(pretrained_model, "bvlc_googlenet.npz")
        initial = 0 if path else LeCunUniform()
        convolution = partial(Convolution2D, initialW=initial)
        linear = partial(Linear, initialW=initial)
        self.add_link("conv1", convolution(3, 64, 7, 2, 3))
        self.add_link("conv2_reduce", convolution(64, 64, 1))
        self.add_link("conv2", convolution(64, 192, 3, 1, 1))
        for name, sizes in _BLOCKS.items():
            self.add_link(f"inc{name}", Inception(*sizes))
        self.add_link("loss3_fc", linear(1024, 1000))
        for name, channels in (("loss1", 512), ("loss2", 528)):
            self.add_link(f"{name}_conv", convolution(channels, 128, 1))
            self.add_link(f"{name}_fc1", linear(2048, 1024))
            self.add_link(f"{name}_fc2", linear(1024, 1000))
        classifier.load_weights(self, path)

    @property
    def functions(self) -> classifier.Stages:
        pool = partial(F.max_pooling_2d, ksize=3, stride=2)
        normalize = partial(F.local_response_normalization, k=1, alpha=1e-4 / 5)
        stages: classifier.Stages = {
            "conv1": [self["conv1"], F.relu],
            "pool1": [pool, normalize],
            "conv2_reduce": [self["conv2_reduce"], F.relu],
            "conv2": [self["conv2"], F.relu, normalize],
        }
        for name in _BLOCKS:
            if name.endswith("a"):
                stages[f"pool{int(name[0]) - 1}"] = [pool]
            stages[f"inception_{name}"] = [self[f"inc{name}"]]
        stages["pool5"] = [partial(F.average_pooling_2d, ksize=7, stride=1)]
        stages["loss3_fc"] = [partial(F.dropout, ratio=0.4), self["loss3_fc"]]
        stages["prob"] = [F.softmax]
        for name in ("loss1", "loss2"):
            conv, fc1, fc2 = (self[f"{name}_{part}"] for part in ("conv", "fc1", "fc2"))
            shrink = partial(F.average_pooling_2d, ksize=5, stride=3)
            stages[f"{name}_fc2"] = [shrink, conv, F.relu, fc1, F.relu, fc2]
        return stages
