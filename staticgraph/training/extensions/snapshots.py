"""Checkpoints of a Trainer, or of one object in it."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Callable
from typing import Any

from staticgraph import serializers
from staticgraph.training.extensions.base import Extension
from staticgraph.training.extensions.snapshot_writers import SimpleWriter

_NUMBER = r" *(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
_LOADERS = {
    serializers.save_hdf5: serializers.load_hdf5,
    serializers.save_safetensors: serializers.load_safetensors,
}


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
    numbers, and `autoload` resumes from the newest.
    """
    if savefun is not None and writer is not None:
        raise TypeError("a writer has its own savefun; give only one of the two")
    n_retains = n_retains if num_retain is None else num_retain
    if callable(filename) and (autoload or n_retains > 0):
        raise TypeError("autoload and n_retains find files by name, so filename must be a string")
    writer = SimpleWriter(savefun or serializers.save_npz) if writer is None else writer
    return _Snapshot(target, filename, condition, writer, snapshot_on_error, n_retains, autoload)


def snapshot_object(
    target: Any, filename: Any, savefun: Callable[..., Any] | None = None, **options: Any
) -> Extension:
    """Return an extension that saves `target` alone. The options are those of `snapshot`."""
    return snapshot(savefun, filename, target=target, **options)


class _Snapshot(Extension):
    trigger = 1, "epoch"
    priority = -100

    def __init__(
        self,
        target: Any,
        filename: Any,
        condition: Callable[[], bool] | None,
        writer: Any,
        on_error: bool,
        n_retains: int,
        autoload: bool,
    ) -> None:
        self._target, self._saves_on_error = target, on_error
        self.filename = filename if callable(filename) else os.fspath(filename)
        self.condition, self.writer = condition, writer
        self.n_retains, self.autoload = n_retains, autoload
        self._pruned_for: Any = None

    def _autoload(self, trainer: Any) -> None:
        if self.autoload and (paths := self._existing(trainer)):
            savefun: Any = getattr(getattr(self.writer, "_task", self.writer), "_savefun", None)
            load = _LOADERS.get(savefun, serializers.load_npz)
            load(paths[-1], trainer if self._target is None else self._target)

    def __call__(self, trainer: Any) -> None:
        if self.condition is None or self.condition():
            self._write(trainer)

    def on_error(self, trainer: Any, exc: BaseException, tb: Any) -> None:
        if self._saves_on_error:
            self._write(trainer)

    def _write(self, trainer: Any) -> None:
        serializer = serializers.DictionarySerializer()
        serializer.save(trainer if self._target is None else self._target)
        name = self.filename(trainer) if callable(self.filename) else self.filename.format(trainer)
        self.writer(name, trainer.out, serializer.target)
        self._pruned_for = trainer
        self._prune()

    def finalize(self) -> None:
        if hasattr(self.writer, "finalize"):
            self.writer.finalize()
        self._prune()  # A background writer has only now finished its last file.
        self._pruned_for = None

    def _prune(self) -> None:
        if self.n_retains > 0 and self._pruned_for is not None:
            for path in self._existing(self._pruned_for)[: -self.n_retains]:
                os.remove(path)

    def _existing(self, trainer: Any) -> list[str]:
        """Return the paths that this extension could have written, oldest first."""
        folder, template = os.path.split(self.filename)
        folder, pattern = os.path.join(trainer.out, folder.format(trainer)), ""
        for text, field, _, _ in string.Formatter().parse(template):
            value = "" if field is None else f"{{{field}}}".format(trainer)
            pattern += re.escape(text) + (
                _NUMBER if re.fullmatch(_NUMBER, value) else re.escape(value)
            )
        found = [
            (entry.stat().st_mtime_ns, list(map(float, match.groups())), entry.path)
            for entry in (os.scandir(folder) if os.path.isdir(folder) else ())
            if entry.is_file() and (match := re.fullmatch(pattern, entry.name))
        ]
        return [path for _, _, path in sorted(found)]
