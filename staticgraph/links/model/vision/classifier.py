"""What the ImageNet classifiers have in common: preparing images, loading weights, predicting."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from staticgraph import functions as F
from staticgraph.core.link import Chain
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.errors import explained
from staticgraph.ir import Array
from staticgraph.support.configuration import get_dtype, no_backprop_mode, using_config
from staticgraph.support.downloads import get_dataset_root
from staticgraph.support.extras import require

Stages = dict[str, list[Callable[[Any], Any]]]
Size = tuple[int, int] | None
_CROP, _UNCROPPED = 224, 256


def preparation(mean: Sequence[float]) -> Callable[..., Array]:
    """Return the `prepare` function of a network that was trained with this mean BGR colour."""

    def prepare(image: Any, size: Size = (224, 224)) -> Array:
        """Return a PIL image, or an array of bytes, as centred (BGR, height, width) floats.

        `size` is the (width, height) to resize to, or None.
        """
        if isinstance(image, np.ndarray):
            if image.ndim == 3 and len(image) in (1, 3):
                image = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
            image = require("PIL.Image", "images").fromarray(image.astype(np.uint8))
        image = image.convert("RGB")
        pixels = np.asarray(image.resize(size) if size else image, get_dtype())
        return (pixels[:, :, ::-1] - np.array(mean, pixels.dtype)).transpose(2, 0, 1)

    return prepare


def _crops(images: Array, oversample: bool) -> Array:
    """Return each image's centre, or else that and its corners, all with their mirror images."""
    margin = _UNCROPPED - _CROP
    corners = itertools.product((0, margin), repeat=2) if oversample else ()
    origins = [*corners, (margin // 2, margin // 2)]
    crops = [images[:, :, y : y + _CROP, x : x + _CROP] for y, x in origins]
    crops += [crop[..., ::-1] for crop in crops if oversample]
    return np.stack(crops, 1).reshape(-1, 3, _CROP, _CROP)


class ImageClassifier(Chain):
    """A network of named stages, any of whose results can be asked for."""

    _prepare: ClassVar[Any]
    _feature_layer: ClassVar[str] = "pool5"
    _branches: ClassVar[dict[str, str]] = {}  # Stages that read another than the one before.

    @property
    def functions(self) -> Stages:
        """Each stage's name, with the links and functions that it applies in turn."""
        raise NotImplementedError

    @property
    def available_layers(self) -> list[str]:
        return list(self.functions)

    def forward(self, x: VariableLike, layers: Iterable[str] | None = None) -> dict[str, Variable]:
        """Return the results of the stages named in `layers`; by default that is 'prob'."""
        stages, wanted = self.functions, ["prob"] if layers is None else list(layers)
        if unknown := set(wanted) - set(stages):
            raise ValueError(f"there is no layer {sorted(unknown)}; choose from {list(stages)}")
        before = dict(zip(stages, [None, *stages], strict=False)) | self._branches
        results: dict[Any, Any] = {None: x}

        def result(name: str | None) -> Variable:
            if name is not None and name not in results:
                h = result(before[name])
                for function in stages[name]:
                    h = function(h)
                results[name] = h
            return results[name]

        return {name: result(name) for name in wanted}

    def _batch(self, images: Iterable[Any], size: Size) -> Array:
        return np.stack([type(self)._prepare(image, size) for image in images])

    def extract(
        self, images: Iterable[Any], layers: Iterable[str] | None = None, size: Size = (224, 224)
    ) -> dict[str, Variable]:
        """Prepare the images and return the named stages; by default, the last features."""
        x = self.device.send(self._batch(images, size))
        return self(x, layers=[self._feature_layer] if layers is None else layers)

    def predict(self, images: Iterable[Any], oversample: bool = True) -> Variable:
        """Return class probabilities at test time: of the centre, or the mean over ten crops."""
        batch = self._batch(images, (_UNCROPPED, _UNCROPPED))
        with no_backprop_mode(), using_config("train", False):
            y = self(self.device.send(_crops(batch, oversample)), layers=["prob"])["prob"]
            return F.mean(F.reshape(y, (len(batch), -1, y.shape[1])), axis=1)


def load_weights(model: Chain, path: Any) -> None:
    if path is not None:
        from staticgraph.serializers import load_npz

        load_npz(path, model)


def weights_path(pretrained_model: Any, file_name: str) -> Any:
    """Return the NPZ file to load, or None. 'auto' is the one in Chainer's cache."""
    if pretrained_model != "auto":
        return pretrained_model or None
    path = os.path.join(get_dataset_root(), "pfnet", "chainer", "models", file_name)
    if not os.path.exists(path):
        raise FileNotFoundError(
            explained(
                "the pretrained weights are missing.",
                cause=f"there is no file {path}, and they are not downloaded.",
                fix="put Chainer's NPZ file there, or pass its path, or None for random weights.",
            )
        )
    return path
