"""Examples stored as consecutive pickles. Reading them runs code, so open only your own files."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import os
import pickle
import pickletools
from typing import Any

from staticgraph.data.base import DatasetMixin
from staticgraph.data.readers.files import SharedFile
from staticgraph.support.files import PathLike

__all__ = [
    "PickleDataset", "PickleDatasetWriter", "open_pickle_dataset", "open_pickle_dataset_writer",
]  # fmt: skip


class PickleDatasetWriter(contextlib.AbstractContextManager[Any]):
    """Appends examples to an open binary file."""

    def __init__(self, writer: Any, protocol: int = pickle.HIGHEST_PROTOCOL) -> None:
        self._writer, self._protocol = writer, protocol

    def write(self, x: Any) -> None:
        self._writer.write(pickle.dumps(x, self._protocol))

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def __exit__(self, *exception: object) -> None:
        self.close()


class PickleDataset(DatasetMixin, contextlib.AbstractContextManager["PickleDataset"]):
    """Reads what a `PickleDatasetWriter` wrote, from an open binary file that can seek."""

    def __init__(self, reader: Any) -> None:
        self._starts: list[int] = []
        end = reader.seek(0, io.SEEK_END)
        reader.seek(0)
        while (start := reader.tell()) < end:
            collections.deque(pickletools.genops(reader), 0)  # Skips a pickle without running it.
            self._starts.append(start)
        name = getattr(reader, "name", None)
        # Forked workers would share the position of a file on disk, so each opens its own.
        if isinstance(reader, io.BufferedReader) and isinstance(name, str | os.PathLike):
            self._file = SharedFile(functools.partial(open, os.path.abspath(name), "rb"))
        else:
            self._file = SharedFile(lambda: reader)

    def __len__(self) -> int:
        return len(self._starts)

    def get_example(self, i: int) -> Any:
        with self._file.turn() as file:
            file.seek(self._starts[i])
            return pickle.load(file)

    def close(self) -> None:
        self._file.close()

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_pickle_dataset(path: PathLike) -> PickleDataset:
    """Return the examples in a file. Reading one unpickles it, so open only your own files."""
    with open(path, "rb") as file:
        return PickleDataset(file)


def open_pickle_dataset_writer(
    path: PathLike, protocol: int = pickle.HIGHEST_PROTOCOL
) -> PickleDatasetWriter:
    """Return a writer of examples, which replaces the file."""
    return PickleDatasetWriter(open(path, "wb"), protocol)
