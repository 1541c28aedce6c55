"""What the datasets that read files have in common."""

from __future__ import annotations

import codecs
import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from staticgraph.errors import explained
from staticgraph.support.files import PathLike


class SharedFile:
    """An open file that threads take turns at, and that each worker process opens anew."""

    def __init__(self, opener: Callable[[], Any]) -> None:
        self._opener = opener
        self._by_process: dict[int, tuple[threading.Lock, Any]] = {}
        self._is_closed = False

    @contextlib.contextmanager
    def turn(self) -> Iterator[Any]:
        process = os.getpid()
        if self._is_closed:
            raise ValueError("this dataset has been closed; open it again to read it")
        if process not in self._by_process:
            self._by_process[process] = threading.Lock(), self._opener()
        lock, file = self._by_process[process]
        with lock:
            yield file

    def close(self) -> None:
        self._is_closed = True
        if opened := self._by_process.pop(os.getpid(), None):
            opened[1].close()

    def __del__(self) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (self._opener,)


def text_encoding(encoding: str | None) -> str:
    """UTF-8 unless told otherwise, and with or without a byte order mark."""
    return "utf-8-sig" if encoding is None or codecs.lookup(encoding).name == "utf-8" else encoding


@contextlib.contextmanager
def decoding(path: Any) -> Iterator[None]:
    """Name the file in an error about its encoding."""
    try:
        yield
    except UnicodeDecodeError as error:
        summary = f"{path} is not {error.encoding.upper()} text."
        cause = f"it has the byte {error.object[error.start]:#04x} where that cannot be."
        raise ValueError(explained(summary, cause, fix="save the file as UTF-8.")) from error


def require_text(path: Any, line: str) -> str:
    """Return `line`, unless it is UTF-16 without a byte order mark, which decodes as UTF-8."""
    if "\0" in line:
        cause = "it has zero bytes, as UTF-16 and binary files do."
        raise ValueError(explained(f"{path} is not UTF-8 text.", cause, "save the file as UTF-8."))
    return line


def numbered_lines(path: PathLike) -> list[tuple[int, str]]:
    """Return the stripped lines that are not blank, with their line numbers."""
    with decoding(path), open(path, encoding=text_encoding(None)) as file:
        lines = [require_text(path, line).strip() for line in file]
    return [(number, line) for number, line in enumerate(lines, 1) if line]
