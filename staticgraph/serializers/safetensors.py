"""The safetensors format, for exchanging weights with other frameworks."""

from __future__ import annotations

import json
import os
from typing import Any

import numpy as np

from staticgraph.serializers.table import collect, load_table, reading
from staticgraph.support.extras import require
from staticgraph.support.files import PathLike, atomic_write

__all__ = ["load_safetensors", "save_safetensors"]

# The format holds only numbers, so strings and None go into its metadata, as JSON.
_OTHER_VALUES = "staticgraph.values"


def save_safetensors(filename: PathLike, obj: Any) -> None:
    """Save `obj` atomically, under the keys that `save_npz` uses."""
    library = require("safetensors.numpy", "safetensors")
    tensors, others = {}, {}
    for key, array in collect(obj).items():
        if array is None or array.dtype.kind == "U":
            others[key] = None if array is None else array.tolist()
        else:
            tensors[key] = np.asarray(array, order="C")  # The library ignores strides.
    contents = library.save(tensors, {_OTHER_VALUES: json.dumps(others)} if others else None)
    with atomic_write(filename) as draft, open(draft, "wb") as file:
        file.write(contents)


def load_safetensors(
    filename: PathLike, obj: Any, path: str = "", strict: bool = True, ignore_names: Any = None
) -> None:
    """Load `obj` from a safetensors file. The options and guarantees are those of `load_npz`."""
    library, name = require("safetensors", "safetensors"), os.fspath(filename)
    with (
        reading(name, "a safetensors", library.SafetensorError, ValueError),
        library.safe_open(name, framework="numpy") as file,
    ):
        keys = file.keys()
        table = {key: file.get_tensor(key) for key in keys}
        others = json.loads((file.metadata() or {}).get(_OTHER_VALUES, "{}"))
    table.update({key: None if v is None else np.asarray(v, str) for key, v in others.items()})
    load_table(table, name, obj, path, strict, ignore_names)
