"""Checkpoints of a Trainer, or of one object in it."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from staticgraph import serializers
from staticgraph.training.extensions.base import Extension
from staticgraph.training.extensions.retention import find_snapshots, prune_snapshots
from staticgraph.training.extensions.snapshot_writers import SimpleWriter
from staticgraph.training.steps import finalize_all

_NUMBER = r" *-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_PROGRESS = "iteration", "epoch", "epoch_detail"


def snapshot(
    savefun: Callable[..., Any] | None = None,
    filename: Any = "snapshot_iter_{.updater.iteration}",
    *,
    target: Any = None,
    condition: Callable[[], bool] | None = None,
    writer: Any = None,
    snapshot_on_error: bool = False,
    n_retains: int = -1,
    autoload: bool = False,
    num_retain: int | None = None,
) -> Extension:
    """Return an extension that saves the trainer, or `target`, by default each epoch.

    `filename` is formatted with the trainer, or is a function of it. A positive `n_retains` (or
    `num_retain`) deletes all but that many of the newest files whose names differ only in their
    numbers, and `autoload` resumes from the newest. The iteration or epoch in a name says how new
    it is; without one, the file's time does.
    """
    if savefun is not None and writer is not None:
        raise TypeError("a writer has its own savefun; give only one of the two")
    n_retains = n_retains if num_retain is None else num_retain
    if callable(filename) and (autoload or n_retains > 0):
        raise TypeError("autoload and n_retains find files by name, so filename must be a string")
    writer = SimpleWriter(savefun or serializers.save_npz) if writer is None else writer
    filename = filename if callable(filename) else os.fspath(filename)
    return _Snapshot(target, filename, condition, writer, snapshot_on_error, n_retains, autoload)


def snapshot_object(
    target: Any, filename: Any, savefun: Callable[..., Any] | None = None, **options: Any
) -> Extension:
    """Return an extension that saves `target` alone. The options are those of `snapshot`."""
    return snapshot(savefun, filename, target=target, **options)


@dataclass(eq=False, repr=False)
class _Snapshot(Extension):
    target: Any
    filename: Any
    condition: Callable[[], bool] | None
    writer: Any
    snapshot_on_error: bool
    n_retains: int
    autoload: bool
    _written: tuple[str, str, str] | None = None  # The last file's folder, pattern and name.

    trigger = 1, "epoch"
    priority = -100

    def saved_object(self, trainer: Any) -> Any:
        return trainer if self.target is None else self.target

    def autoload_snapshot(self, trainer: Any) -> bool:
        if self.autoload:
            folder, pattern = self._series(trainer)
            if found := find_snapshots(folder, pattern):
                path = os.path.join(folder, found[-1].string)
                _loader_of(path)(path, self.saved_object(trainer))
                return True
        return False

    def __call__(self, trainer: Any) -> None:
        if self.condition is None or self.condition():
            self._write(trainer)

    def on_error(self, trainer: Any, exc: BaseException, tb: Any) -> None:
        if self.snapshot_on_error:
            self._write(trainer)

    def _write(self, trainer: Any) -> None:
        serializer = serializers.DictionarySerializer()
        serializer.save(self.saved_object(trainer))
        name = self.filename(trainer) if callable(self.filename) else self.filename.format(trainer)
        self.writer(name, trainer.out, serializer.target)
        if self.n_retains > 0:
            self._written = *self._series(trainer), os.path.basename(name)
            prune_snapshots(*self._written, self.n_retains)

    def finalize(self) -> None:
        finalize_all([self.writer])
        if self._written:  # A background writer has only now finished its last file.
            prune_snapshots(*self._written, self.n_retains)

    def _series(self, trainer: Any) -> tuple[str, str]:
        """Return the folder, and the pattern of the names that this extension could write."""
        folder, template = os.path.split(self.filename)
        pattern = ""
        for i, (text, field, _, _) in enumerate(string.Formatter().parse(template)):
            pattern += re.escape(text)
            if field is not None:
                value = f"{{{field}}}".format(trainer)
                label = f"?P<progress{i}>" if field.rpartition(".")[2] in _PROGRESS else ""
                is_number = re.fullmatch(_NUMBER, value)
                pattern += f"({label}{_NUMBER})" if is_number else re.escape(value)
        return os.path.join(trainer.out, folder.format(trainer)), pattern


def _loader_of(path: str) -> Callable[..., None]:
    """Tell a checkpoint's format from its first bytes."""
    with open(path, "rb") as file:
        start = file.read(9)
    if start.startswith(b"\x89HDF"):
        return serializers.load_hdf5
    # safetensors has a length of eight bytes, and then a header in JSON.
    return serializers.load_safetensors if start[8:] == b"{" else serializers.load_npz
