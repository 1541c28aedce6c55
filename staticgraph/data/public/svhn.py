"""Street View house numbers."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from staticgraph.data.public.origin import Origin, Source, image_dataset
from staticgraph.serializers.entries import reading
from staticgraph.support.arrays import Array
from staticgraph.support.extras import require
from staticgraph.support.files import PathLike

__all__ = ["get_svhn"]

SVHN = Source(
    "svhn",
    ["http://ufldl.stanford.edu/housenumbers/"],
    {
        "train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
        "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
        "extra_32x32.mat": "a93ce644f1a588dc4d68dda5feec44a7",
    },
)


def _read_svhn(origin: Origin, part: str) -> dict[str, Array]:
    scipy, path = require("scipy.io", "special"), origin.file(f"{part}_32x32.mat")
    with reading(path, "an SVHN"):
        matlab = scipy.loadmat(path)
        return {"x": matlab["X"], "y": matlab["y"]}


def get_svhn(
    withlabel: bool = True,
    scale: float = 1.0,
    dtype: Any = None,
    label_dtype: Any = np.int32,
    add_extra: bool = False,
    *,
    folder: PathLike | None = None,
) -> tuple[Any, ...]:
    """Return the training, test and optionally extra sets of Street View house numbers."""
    origin, datasets = Origin(SVHN, folder), []
    for part in ("train", "test", "extra") if add_extra else ("train", "test"):
        raw = origin.arrays(f"{part}.npz", "x y", functools.partial(_read_svhn, origin, part))
        pixels = raw["x"].transpose(3, 2, 0, 1)
        digits = raw["y"].ravel() % 10  # The files call zero 10.
        datasets.append(image_dataset(pixels, digits, withlabel, scale, dtype, label_dtype))
    return tuple(datasets)
