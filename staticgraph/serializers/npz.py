"""NumPy's NPZ format, which Chainer uses by default."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import os
import pickletools
import zipfile
from typing import Any

import numpy as np
from numpy.lib import format as npy

from staticgraph.serializers.entries import (
    Entries,
    Unread,
    reading,
    require_few_keys,
    require_plausible,
)
from staticgraph.serializers.table import (
    DictionarySerializer,
    Table,
    TableDeserializer,
    collect,
    load_table,
)
from staticgraph.support.arrays import Array
from staticgraph.support.files import atomic_write

__all__ = ["DictionarySerializer", "NpzDeserializer", "load_npz", "save_npz"]

# Chainer stores None as a pickled object array. This spelling of it loads on NumPy 1 and 2.
_PICKLED_NONE = (
    b"\x80\x03cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85C\x01b\x87R"
    b"(K\x01)cnumpy\ndtype\nX\x02\x00\x00\x00O8\x89\x88\x87R"
    b"(K\x03X\x01\x00\x00\x00|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK?tb\x89]Natb."
)
_NONE_ENDING = ["EMPTY_LIST", "NONE", "APPEND", "TUPLE", "BUILD", "STOP"]
_LONGEST_PICKLED_NONE = 512
_DIRECTORY_RECORD = b"PK\1\2"
_KIND = "an NPZ"


def save_npz(file: Any, obj: Any, compression: bool = True) -> None:
    """Save `obj` to an open binary file, or atomically to a path, which gets no added suffix."""
    table = collect(obj)
    if isinstance(file, str | os.PathLike):
        with atomic_write(file) as draft:
            _write(draft, table, compression)
    else:
        _write(file, table, compression)


def load_npz(
    file: Any, obj: Any, path: str = "", strict: bool = True, ignore_names: Any = None
) -> None:
    """Load `obj` from the keys under `path`. If anything does not fit, nothing is changed.

    With `strict=False`, values that the file lacks stay as they are. `ignore_names` is a key, a
    predicate on keys, or a list of those, to skip.
    """
    is_path = isinstance(file, str | os.PathLike)
    name = os.fspath(file) if is_path else str(getattr(file, "name", "the file"))
    with open(file, "rb") if is_path else contextlib.nullcontext(file) as source:
        with reading(name, _KIND):
            archive = zipfile.ZipFile(source)
        with archive:
            loader = NpzDeserializer(_entries(archive, name), path, strict, ignore_names)
            load_table(loader, name, obj)


class NpzDeserializer(TableDeserializer):
    """Loads from what `numpy.load` returned, or from a dictionary of arrays."""

    def __init__(
        self, npz: Any, path: str = "", strict: bool = True, ignore_names: Any = None
    ) -> None:
        self.npz = npz
        if isinstance(npz, np.lib.npyio.NpzFile):
            npz = _entries(npz.zip, "the file")  # type: ignore[arg-type]
        super().__init__(npz, path, strict, ignore_names)


def _write(file: Any, table: Table, compression: bool) -> None:
    method = zipfile.ZIP_DEFLATED if compression else zipfile.ZIP_STORED
    # Weights hardly compress, so a higher level would only take longer.
    with zipfile.ZipFile(file, "w", method, compresslevel=1) as archive:
        for key, array in table.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                if array is None:
                    header = {"descr": "|O", "fortran_order": False, "shape": ()}
                    npy.write_array_header_1_0(entry, header)
                    entry.write(_PICKLED_NONE)
                else:
                    npy.write_array(entry, array, allow_pickle=False)


def _entries(archive: zipfile.ZipFile, name: str) -> Entries:
    members = archive.infolist()
    with reading(name, _KIND):
        require_few_keys(len(members))
        # The directory has no checksum, and damage to it would pass for absent keys.
        for info in members:
            archive.open(info).close()  # This compares the name with its copy beside the data.
            if _DIRECTORY_RECORD in info.comment or _DIRECTORY_RECORD in info.extra[28:]:
                raise ValueError(f"the record of {info.filename} runs into the next")
    readers = {
        info.filename.removesuffix(".npy"): functools.partial(_read_entry, archive, info)
        for info in members
    }
    return Entries(name, _KIND, readers)


def _read_entry(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Array:
    if not info.filename.endswith(".npy"):
        return Unread("it is not an array.")
    require_plausible(info.filename, info.file_size, archive.start_dir)
    with archive.open(info) as entry:
        is_short = npy.read_magic(entry) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
        shape, _, dtype = read_header(entry)
        if dtype.hasobject:
            if shape == () and _is_pickled_none(entry.read(_LONGEST_PICKLED_NONE)):
                return None
            return Unread("it holds pickled Python objects, and unpickling could run any code.")
        if math.prod(shape) * dtype.itemsize != info.file_size - entry.tell():
            raise ValueError(f"{info.filename} does not hold the {shape} values it declares")
        entry.seek(0)
        return npy.read_array(entry, allow_pickle=False)


def _is_pickled_none(data: bytes) -> bool:
    """Look at a pickle's opcodes, without running them, for an array whose one item is None."""
    try:
        names = [opcode.name for opcode, _, _ in pickletools.genops(io.BytesIO(data))]
    except ValueError:
        return False
    names = [name for name in names if name not in ("BINPUT", "MEMOIZE")]
    return names[-len(_NONE_ENDING) :] == _NONE_ENDING
