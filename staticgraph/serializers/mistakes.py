"""Tells what was given in place of a model's file, and what to do with it."""

from __future__ import annotations

import os
import re
from pathlib import Path

from staticgraph.errors import explained

_FORMATS = {
    "a safetensors": (rb"(?s).{4}\0{4}\{", "use serializers.load_pretrained or load_safetensors."),
    "an HDF5": (rb"\x89HDF", "use serializers.load_hdf5, if staticgraph or Chainer wrote it."),
    "an NPZ": (rb"(?s)PK\x03\x04.*\.npy", "use serializers.load_npz."),
    "an ONNX": (rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]", "use sg.onnx.load."),
}
"""How the files that have a loader begin."""
_OTHERS = {
    "empty": (rb"\Z", "copy or save it again."),
    "a Git LFS pointer": (rb"version https://git-lfs", "fetch its contents with `git lfs pull`."),
    "a web page": (rb"(?i)\s*<(!doctype|html)", "download the raw file, and not its page."),
    "JSON": (rb'\{\s*"', "name the file with the weights; load_pretrained takes a list of shards."),
    "compressed": (rb"\x1f\x8b\x08", "unpack it first."),
    "a pickle, as torch.save writes": (
        rb"(?s)PK\x03\x04.*/data\.pkl|\x80[\x02-\x05]",
        "load it in PyTorch, then use sg.from_torch, or safetensors.torch and load_pretrained.",
    ),
}
_HEAD_BYTES = 512


def mistaken_for(kind: str, name: str) -> tuple[str, str] | None:
    """Return a cause and a fix, if the file begins like something other than `kind`."""
    if kind not in _FORMATS or not os.path.isfile(name):
        return None
    with open(name, "rb") as file:
        head = file.read(_HEAD_BYTES)
    for found, (start, fix) in (_FORMATS | _OTHERS).items():
        if re.match(start, head):
            return (
                None if found == kind else (f"it is {found}{' file' * (found in _FORMATS)}.", fix)
            )
    return None


def require_file(name: str, suffix: str) -> None:
    """Raise what `open` would, since a wrong path is no damage. For a folder, list what it has."""
    if os.path.isdir(name):
        inside = sorted(map(str, Path(name).glob(f"*{suffix}")))
        cause = f"it holds {', '.join(inside) or f'no {suffix} file'}."
        raise IsADirectoryError(explained(f"{name} is a folder.", cause, "give the file's path."))
    open(name, "rb").close()
