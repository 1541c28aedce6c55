"""Examples stored as consecutive pickles. Reading them runs code, so open only your own files."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import io
import os
import pickle
import weakref
from typing import Any

from staticgraph.data.base import DatasetMixin
from staticgraph.data.readers.files import SharedFile
from staticgraph.serializers.entries import reading
from staticgraph.support.files import PathLike, atomic_write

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


class _Draft:
    """A binary file that replaces `path` when it is first flushed or closed."""

    def __init__(self, path: PathLike) -> None:
        with contextlib.ExitStack() as draft:
            self._file = open(draft.enter_context(atomic_write(path)), "wb", 0)  # noqa: SIM115
            self._draft = draft.pop_all()
        self._unpublished: str | None = os.path.realpath(path)
        self._process, self._flushed, self._written = os.getpid(), 0, 0

    def write(self, data: bytes) -> None:
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
        except BaseException as error:
            self.abandon(error)
            raise
        self._written += len(data)

    def flush(self) -> None:
        target, self._unpublished = self._unpublished, None
        if target and target != self._file.name:  # A pipe has no draft.
            self._file.close()  # Windows renames no open file.
            self._draft.close()
            self._file = open(target, "ab", 0)  # noqa: SIM115
        self._flushed = self._written

    def close(self) -> None:
        if self._process == os.getpid():  # A forked process ends without finishing the file.
            with self._draft:
                self._file.close()

    def abandon(self, error: BaseException) -> None:
        """Go back to the last flush, or to the earlier file if there was none."""
        if not self._file.closed:
            with self._file, contextlib.suppress(OSError):
                self._file.truncate(self._flushed)
            self._draft.__exit__(type(error), error, error.__traceback__)


class _FileWriter(PickleDatasetWriter):
    def __init__(self, path: PathLike, protocol: int) -> None:
        super().__init__(_Draft(path), protocol)
        weakref.finalize(self, self._writer.close)  # As a plain file would be, if left open.

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._writer.abandon(error)
        self.close()


class _Anything:
    """Stands for each class and function that a pickle names, and does nothing."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __call__(self, *arguments: Any, **keywords: Any) -> _Anything:
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _Skipper(pickle.Unpickler):
    """Finds the end of a pickle without running it."""

    def find_class(self, module: str, name: str) -> Any:
        return _Anything


def _inherited(reader: Any, process: int) -> Any:
    """Return the user's reader, which may open its file anew in another process."""
    if os.getpid() != process and hasattr(reader, "after_fork"):
        reader.after_fork()
    return reader


class PickleDataset(DatasetMixin, contextlib.AbstractContextManager["PickleDataset"]):
    """Reads what a `PickleDatasetWriter` wrote, from an open binary file that can seek."""

    def __init__(self, reader: Any) -> None:
        self._starts: list[int] = []
        end = reader.seek(0, io.SEEK_END)
        reader.seek(0)
        name = getattr(reader, "name", None)
        with reading(str(name or "the file"), "a pickle dataset"):
            try:
                while (start := reader.tell()) < end:
                    _Skipper(reader, encoding="latin1").load()
                    self._starts.append(start)
            finally:
                copyreg.clear_extension_cache()  # It may have kept `_Anything` for a class.
        # Forked workers would share the position of a file on disk, so each opens its own.
        if isinstance(reader, io.BufferedReader) and isinstance(name, str | os.PathLike):
            self._file = SharedFile(functools.partial(open, os.path.abspath(name), "rb"))
        else:
            self._file = SharedFile(functools.partial(_inherited, reader, os.getpid()))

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
    """Return a writer of examples, which replaces the file when it is closed or flushed.

    If a write fails, or its `with` block does, the file stays as it was, or as last flushed.
    """
    return _FileWriter(path, protocol)
