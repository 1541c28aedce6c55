"""Lines of text files, read on demand."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from staticgraph.data.base import DatasetMixin
from staticgraph.data.readers.files import SharedFile, decoding, require_text, text_encoding

__all__ = ["TextDataset"]


class TextDataset(DatasetMixin):
    """Example `i` is line `i` with its newline, or a tuple of lines if there are several files.

    `encoding` (UTF-8 by default), `errors` and `newline` are those of `open`, once or for each
    file. Blank lines count, so parallel files stay aligned; `filter_func` takes one line of each
    file and tells whether to keep them.
    """

    def __init__(
        self,
        paths: Any,
        encoding: Any = None,
        errors: Any = None,
        newline: Any = None,
        filter_func: Callable[..., Any] | None = None,
    ) -> None:
        paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        options = [
            [option] * len(paths) if option is None or isinstance(option, str) else option
            for option in (encoding, errors, newline)
        ]
        if not paths or any(len(option) != len(paths) for option in options):
            raise ValueError("give at least one path, and each option once or once for each path")
        self._files = [
            SharedFile(
                functools.partial(open, os.path.abspath(path), "r", -1, text_encoding(codec), *rest)
            )
            for path, codec, *rest in zip(paths, *options, strict=True)
        ]
        self._starts: list[tuple[int, ...]] = []
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(file.turn()) for file in self._files]
            for file, codec in zip(files, options[0], strict=True):
                if codec is None:
                    require_text(file.name, _next_line(file) + _next_line(file)[:1])
                    file.seek(0)
            self._index(files, filter_func)

    def _index(self, files: list[Any], keep: Callable[..., Any] | None) -> None:
        while True:
            starts, lines = tuple([file.tell() for file in files]), list(map(_next_line, files))
            if not any(lines):
                return
            if not all(lines):
                raise ValueError(f"{files[lines.index('')].name} has fewer lines than the others")
            if keep is None or keep(*lines):
                self._starts.append(starts)

    def __len__(self) -> int:
        return len(self._starts)

    def get_example(self, i: int) -> Any:
        lines = []
        for shared, start in zip(self._files, self._starts[i], strict=True):
            with shared.turn() as file:
                file.seek(start)
                lines.append(file.readline())
        return lines[0] if len(lines) == 1 else tuple(lines)

    def close(self) -> None:
        for file in self._files:
            file.close()


def _next_line(file: Any) -> str:
    with decoding(file.name):
        return file.readline()
