"""Images whose labels are the names of their folders."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from staticgraph.data.base import DatasetMixin
from staticgraph.data.readers.images import RgbImages
from staticgraph.data.readers.stores import Folder
from staticgraph.errors import explained
from staticgraph.support.arrays import Array
from staticgraph.support.configuration import get_dtype
from staticgraph.support.files import PathLike

__all__ = ["ImageFolder"]

_ENDINGS = ".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _images_under(folder: Path) -> list[Path]:
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = filter(_is_shown, folders)
        found += [Path(parent, x) for x in files if _is_shown(x) and x.lower().endswith(_ENDINGS)]
    return sorted(found)


class ImageFolder(DatasetMixin):
    """Pairs of an image and a label, from a folder that has a subfolder for each class.

    An image is upright RGB, (3, height, width), with values from 0 to 1; `ImageDataset` gives 0 to
    255. A label is an int32 position in `classes`. `paths` and `labels` list the examples.

    Args:
        root: The folder. Hidden files, and those without an image's ending, are left out.
        transforms: Functions from an image to an image, such as `RandomResizedCrop(224)`,
            applied in turn at each read.
        classes: The subfolders' names in the order of their labels; by default, sorted. Give a
            validation set those of the training set, in case it lacks one.
        dtype: A floating-point type, `config.dtype` by default.
    """

    def __init__(
        self,
        root: PathLike,
        *transforms: Callable[[Array], Array],
        classes: Sequence[str] | None = None,
        dtype: Any = None,
    ) -> None:
        root = Path(root).absolute()
        present = sorted(x.name for x in root.iterdir() if x.is_dir() and _is_shown(x.name))
        self.classes = present if classes is None else list(classes)
        self._transforms, self._dtype = transforms, get_dtype(dtype)
        if self._dtype.kind != "f" or not all(map(callable, transforms)):
            cause = f"it was given {transforms} and {self._dtype}."
            fix = "write ImageFolder(root, Resize(256), CenterCrop(224))."
            raise TypeError(explained("ImageFolder takes functions, and gives floats.", cause, fix))
        if unknown := [name for name in present if name not in self.classes]:
            cause, fix = f"they are {self.classes}.", "add it to them, or move the folder away."
            raise ValueError(explained(f"{unknown[0]} is not among the classes.", cause, fix))
        numbers = {name: number for number, name in enumerate(self.classes)}
        pairs = [(path, numbers[name]) for name in present for path in _images_under(root / name)]
        if not pairs:
            cause = f"no subfolder has a file that ends in {', '.join(_ENDINGS)}."
            fix = "put each class's images in a folder of its own, as in root/cat/1.jpg."
            raise ValueError(explained(f"there are no labelled images in {root}.", cause, fix))
        self.paths = [str(path) for path, _ in pairs]
        self.labels = np.array([label for _, label in pairs], np.int32)
        self._images = RgbImages(Folder(root))

    def __len__(self) -> int:
        return len(self.paths)

    def get_example(self, i: int) -> tuple[Array, Array]:
        image = self._images.read(self.paths[i])
        for transform in self._transforms:
            image = transform(image)
        return np.asarray(image, self._dtype), np.array(self.labels[i])
