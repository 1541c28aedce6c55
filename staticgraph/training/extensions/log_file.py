"""A JSON list in a file, which grows at a cost that does not depend on its length."""

from __future__ import annotations

import contextlib
import json
import operator
import os
from collections.abc import Sequence
from typing import Any

from staticgraph.support.files import keep_earlier, write_text

_START, _BETWEEN, _END = "[\n", ",\n", "\n]\n"

Entry = dict[str, Any]


class LogFile:
    """Keeps each entry's text, one to a line, and remembers how it left the file."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._encoded: list[list[Any]] = []  # Each entry's keys and values, when it was encoded.
        self._path: str | None = None
        self._status: tuple[int, ...] = ()
        self._lines_written = 0
        self._is_outdated = False
        self.repeats_first_entry = False
        """Whether the run was resumed from before that entry, which so gets another time."""

    def text(self, entries: Sequence[Entry]) -> str:
        self._encode(entries, 0)
        return self._joined()

    def write(self, path: str, entries: Sequence[Entry]) -> None:
        """Bring the file up to date. Of edits, it finds those to the last entry that it wrote."""
        self._encode(entries, max(len(self._lines) - 1, 0))
        if path != self._path and not self._continues(path):
            keep_earlier(path)
        if self._is_outdated or path != self._path or not self._append(path):
            write_text(path, self._joined())
        self._path, self._status = path, _status_of(path)
        self._lines_written, self._is_outdated = len(self._lines), False

    def write_edits(self, entries: Sequence[Entry]) -> None:
        self._encode(entries, 0)
        if self._path is not None and self._is_outdated:
            self.write(self._path, entries)

    def _continues(self, path: str) -> bool:
        """Tell whether a file is this run's log: its first entry, with its time, is ours."""
        try:
            with open(path, encoding="utf-8") as file:
                firsts = json.load(file)[0], json.loads(self._lines[0])
            ignored = {"elapsed_time": 0} if self.repeats_first_entry else {}
            return len({json.dumps(entry | ignored) for entry in firsts}) == 1
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def _joined(self) -> str:
        return _START + _BETWEEN.join(self._lines) + _END

    def _encode(self, entries: Sequence[Entry], start: int) -> None:
        if len(entries) < len(self._lines):
            self._lines, self._encoded, self._is_outdated = [], [], True
            self._lines_written = start = 0
        for index in range(start, len(entries)):
            parts = [*entries[index], *entries[index].values()]
            before = self._encoded[index] if index < len(self._encoded) else [None]
            if len(parts) != len(before) or not all(map(operator.is_, parts, before)):
                line = json.dumps(entries[index], default=lambda value: value.tolist())
                self._is_outdated |= index < self._lines_written and line != self._lines[index]
                self._lines[index : index + 1], self._encoded[index : index + 1] = [line], [parts]

    def _append(self, path: str) -> bool:
        """Put the new lines in the place of the closing bracket, if the file is as we left it."""
        new = self._lines[self._lines_written :]
        tail = ("".join(_BETWEEN + line for line in new) + _END).encode()
        # Some mounts cannot change a file. A hard link may be a backup.
        with contextlib.suppress(OSError):
            if self._lines_written and _status_of(path) == self._status:
                with open(path, "r+b", buffering=0) as file:
                    end = file.seek(0, os.SEEK_END) - len(_END)
                    # Blanks take the room first, so that a full disk leaves valid JSON.
                    room = len(tail) - len(_END)
                    has_room = (
                        os.fstat(file.fileno()).st_nlink == 1 and file.write(b" " * room) == room
                    )
                    file.seek(end)
                    if has_room and file.write(tail) == len(tail):
                        return True
                    file.truncate(end + len(_END))
        return False


def _status_of(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns
