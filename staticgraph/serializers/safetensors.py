"""The safetensors format, for exchanging weights with other frameworks."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from staticgraph.serializers.entries import Entries, Unread, reading, require_few_keys
from staticgraph.serializers.mistakes import require_file
from staticgraph.serializers.table import TableDeserializer, collect, load_table
from staticgraph.support.arrays import Array
from staticgraph.support.extras import require
from staticgraph.support.files import PathLike, atomic_write

__all__ = ["load_safetensors", "save_safetensors"]

# The format holds only numbers, so strings and None go into its metadata, as JSON.
_OTHER_VALUES = "staticgraph.values"
_CHECKSUMS = "staticgraph.crc32"
_KIND = "a safetensors"
_NOT_IN_NUMPY = "F8_", "F6_", "F4"


def save_safetensors(filename: PathLike, obj: Any) -> None:
    """Save `obj` atomically, under the keys that `save_npz` uses."""
    library = require("safetensors.numpy", "safetensors")
    tensors, others, checksums = {}, {}, {}
    for key, array in collect(obj).items():
        if array is None or array.dtype.kind == "U":
            others[key] = None if array is None else array.tolist()
        else:  # The library ignores strides.
            tensors[key] = np.asarray(array, array.dtype.newbyteorder("<"), "C")
        checksums[key] = _checksum(tensors[key] if key in tensors else others[key])
    metadata = {_CHECKSUMS: checksums} | ({_OTHER_VALUES: others} if others else {})
    contents = library.save(tensors, {key: json.dumps(value) for key, value in metadata.items()})
    with atomic_write(filename) as draft, open(draft, "wb") as file:
        file.write(contents)


def load_safetensors(
    filename: PathLike, obj: Any, path: str = "", strict: bool = True, ignore_names: Any = None
) -> None:
    """Load `obj` from a safetensors file. The options and guarantees are those of `load_npz`."""
    with opened_entries(filename) as entries:
        load_table(TableDeserializer(entries, path, strict, ignore_names), os.fspath(filename), obj)


@contextlib.contextmanager
def opened_entries(filename: PathLike) -> Iterator[Entries]:
    library, name = require("safetensors", "safetensors"), os.fspath(filename)
    require_file(name, ".safetensors")
    with reading(name, _KIND):
        opened = library.safe_open(name, framework="numpy")
    with opened as file:
        yield _entries(file, name)


def _checksum(value: Any) -> int:
    if not isinstance(value, np.ndarray):
        return zlib.crc32(json.dumps(value).encode())
    return zlib.crc32(value.reshape(-1).data, zlib.crc32(f"{value.dtype}{value.shape}".encode()))


def _places(name: str) -> dict[str, tuple[int, list[int]]]:
    """Return each tensor's offset in the file, and its shape. The library has checked them."""
    with open(name, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return {key: (8 + length + x["data_offsets"][0], x["shape"]) for key, x in header.items()}


def _widened_bfloat16(name: str, offset: int, shape: list[int]) -> Array:
    """NumPy lacks the type, which is the upper half of a float32."""
    halves = np.fromfile(name, "<u2", math.prod(shape), offset=offset)
    return (halves.astype(np.uint32) << 16).view(np.float32).reshape(shape)


def _entries(file: Any, name: str) -> Entries:
    with reading(name, _KIND):
        metadata = file.metadata() or {}
        others = json.loads(metadata.get(_OTHER_VALUES, "{}"))
        checksums = json.loads(metadata.get(_CHECKSUMS, "{}"))
        keys = [*file.keys(), *others.keys()]
        require_few_keys(len(keys))
        if checksums and (odd := checksums.keys() ^ keys):
            raise ValueError(f"its keys and its metadata {_CHECKSUMS} disagree on {min(odd)}")

    places = functools.cache(lambda: _places(name))

    def read(key: str) -> Array:
        dtype = "" if key in others else file.get_slice(key).get_dtype()
        if dtype.startswith(_NOT_IN_NUMPY):
            return Unread(f"its dtype is {dtype}, which NumPy lacks; float32 would hold it.")
        if dtype == "BF16":
            return _widened_bfloat16(name, *places()[key])
        value = others[key] if key in others else file.get_tensor(key)
        if checksums and checksums[key] != _checksum(value):
            raise ValueError(f"{key} does not match its checksum in the metadata {_CHECKSUMS}")
        return np.asarray(value, str) if key in others and value is not None else value

    return Entries(name, _KIND, {key: functools.partial(read, key) for key in keys})
