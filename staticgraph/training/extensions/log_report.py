"""The log of a run, as a JSON file and as a printed table."""

from __future__ import annotations

import functools
import json
import numbers
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from tqdm import tqdm

from staticgraph.core.serializer import Deserializer, serialize_if_able
from staticgraph.training.averaging import Averaging
from staticgraph.training.extensions.base import Extension
from staticgraph.training.extensions.log_file import LogFile


class LogReport(Averaging, Extension):
    """Appends the means of `keys` (all by default) to `log` whenever `trigger` fires.

    It must itself run every iteration. `postprocess` may edit each entry. The log is written to
    `filename` in the trainer's folder, formatted with the entry; `log_name=None` writes nothing.
    """

    def __init__(
        self,
        keys: Sequence[str] | None = None,
        trigger: Any = (1, "epoch"),
        postprocess: Callable[[dict[str, Any]], Any] | None = None,
        filename: str | None = None,
        *,
        log_name: str | None = "log",
    ) -> None:
        self._average_over(trigger, keys)
        self._postprocess = postprocess
        self._log_name = log_name if filename is None else filename
        self._log: list[dict[str, Any]] = []

    @functools.cached_property
    def _file(self) -> LogFile:
        return LogFile()

    @property
    def log(self) -> list[dict[str, Any]]:
        return self._log

    def __call__(self, trainer: Any) -> None:
        entry = self._observe(trainer, trainer.observation)
        if entry is None:
            if not trainer.is_before_training:
                return
            entry = self._close_window()
        updater = trainer.updater
        entry.update(epoch=updater.epoch, iteration=updater.iteration)
        entry["elapsed_time"] = trainer.elapsed_time
        if self._postprocess is not None:
            self._postprocess(entry)
        self._log.append(entry)
        if self._log_name is not None:
            path = os.path.join(trainer.out, os.fspath(self._log_name).format(**entry))
            self._file.write(path, self._log)

    def finalize(self) -> None:
        self._file.write_edits(self._log)

    def serialize(self, serializer: Any) -> None:
        self._serialize_window(serializer)
        text = self._file.text(self._log)
        if (stored := serializer("_log", text)) != text:
            self._log, self._file = json.loads(stored), LogFile()
        if isinstance(serializer, Deserializer):
            self._file.repeats_first_entry = not self._log


class PrintReport(Extension):
    """Prints `entries` from each new line of a LogReport, given by name or as an object."""

    def __init__(
        self, entries: Sequence[str], log_report: Any = "LogReport", out: TextIO | None = None
    ) -> None:
        self._entries, self._log_report, self._out = entries, log_report, out
        self._printed = 0

    def __call__(self, trainer: Any) -> None:
        log_report = self._log_report
        if isinstance(log_report, str):
            log_report = trainer.get_extension(log_report)
        else:
            log_report(trainer)
        log = log_report.log
        if self._printed < len(log):
            rows = [
                [_cell(entry.get(key)) for key in self._entries] for entry in log[self._printed :]
            ]
            self._print(rows if self._printed else [self._entries, *rows])
            self._printed = len(log)

    def _print(self, rows: Sequence[Sequence[str]]) -> None:
        out = self._out or sys.stdout
        widths = [max(10, len(key)) for key in self._entries]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        tqdm.write("\n".join(lines), out)  # It moves a progress bar out of the way.
        if hasattr(out, "flush"):
            out.flush()

    def serialize(self, serializer: Any) -> None:
        serialize_if_able(self._log_report, serializer, "_log_report")


def _cell(value: Any) -> str:
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return f"{value:g}"
    return "" if value is None else str(value)
