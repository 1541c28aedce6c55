"""Checkpoints of a Trainer, or of one object in it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from staticgraph import serializers
from staticgraph.core.serializer import Deserializer, optional
from staticgraph.support.files import keep_earlier
from staticgraph.training.extensions.base import Extension
from staticgraph.training.extensions.retention import Ownership, find_snapshots, progress_in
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
    `num_retain`) deletes all but that many of the files that this run has written. `autoload`
    resumes from the latest iteration among the files whose names differ only in their numbers.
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
    prefix: str = ""
    """It goes before each file's name."""
    _ownership: Ownership = field(default_factory=Ownership)
    _folder: str | None = None  # That of the last file, if old ones are deleted.
    _loaded: tuple[str, Any] | None = None  # The file that was resumed from, and its ownership.
    _written: set[str] = field(default_factory=set)

    trigger = 1, "epoch"
    priority = -100

    @property
    def saves_trainer(self) -> bool:
        return self.target is None

    def saved_object(self, trainer: Any) -> Any:
        return trainer if self.target is None else self.target

    def name_for(self, trainer: Any) -> str:
        name = self.filename(trainer) if callable(self.filename) else self.filename.format(trainer)
        folder, name = os.path.split(name)
        return os.path.join(folder, self.prefix + name)

    def candidates(self, trainer: Any) -> dict[tuple[float, ...], str]:
        """Return the files that `autoload` chooses from, by their progress, newest last."""
        if not self.autoload:
            return {}
        folder, pattern = self._series(trainer)
        found = {}
        for match in find_snapshots(folder, pattern):
            path = os.path.join(folder, match.string)
            must_look = match.groups() and not match.groupdict() and self.saves_trainer
            found[(_iteration_in(path),) if must_look else progress_in(match)] = path
        return dict(sorted(found.items()))

    def load(self, path: str, target: Any) -> None:
        _loader_of(path)(path, target)
        self._loaded = self._loaded if self._loaded and self.saves_trainer else (path, None)

    def autoload_snapshot(self, trainer: Any) -> bool:
        if found := list(self.candidates(trainer).values()):
            self.load(found[-1], self.saved_object(trainer))
        return bool(found)

    def __call__(self, trainer: Any) -> None:
        if self.condition is None or self.condition():
            self.write(trainer)

    def on_error(self, trainer: Any, exc: BaseException, tb: Any) -> None:
        if self.snapshot_on_error:
            self.write(trainer)

    def write(self, trainer: Any, finish: Callable[[Mapping[str, Any]], Any] = dict) -> None:
        """Take a snapshot. `finish` may add to its table."""
        name = self.name_for(trainer)
        if not (self.n_retains > 0 and self._claim(trainer, os.path.basename(name))):
            self._keep_other_runs_file(trainer.out, name)
        serializer = serializers.DictionarySerializer()
        serializer.save(self.saved_object(trainer))
        self.writer(name, trainer.out, finish(serializer.target))
        if self._folder is not None:
            self._ownership.prune(self._folder, self.n_retains)

    def _keep_other_runs_file(self, out: Any, name: str) -> None:
        path = os.path.join(out, name)
        # A run that always writes one name goes on doing so when it is resumed.
        is_constant = not callable(self.filename) and "{" not in self.filename
        if path not in self._written and not (is_constant and self._was_loaded_from(out)):
            keep_earlier(path)
        self._written.add(path)

    def _was_loaded_from(self, out: Any) -> bool:
        source = self._loaded[0] if self._loaded else ""
        return bool(source) and Path(source).parent.resolve().is_relative_to(Path(out).resolve())

    def _claim(self, trainer: Any, name: str) -> bool:
        """Make way for a file, if it is one of a series. Return whether it is."""
        folder, pattern = self._series(trainer)
        now = re.fullmatch(pattern, name)
        if now is None or not now.groups():  # There is one name, and the user chose it.
            return False
        if self._folder is None or self._loaded is not None:
            self._ownership = self._inherited(trainer.out, folder, now)
        self._folder, self._loaded = folder, None
        self._ownership.claim(folder, name)
        return True

    def _inherited(self, out: Any, folder: str, now: re.Match[str]) -> Ownership:
        """Say which of the files in the folder are those of the run that this one continues."""
        found = {match.string: match for match in find_snapshots(folder, now.re.pattern)}
        _, record = self._loaded or ("", None)
        if not self._was_loaded_from(out):
            return self._ownership if self._folder else Ownership(others=list(found))
        if record is None:  # The most that a run with these settings would have left.
            earlier = [name for name in found if progress_in(found[name]) <= progress_in(now)]
            record = dict.fromkeys(earlier[-self.n_retains :], 0), earlier[: -self.n_retains]
        own, others = record
        return Ownership.resumed(folder, {x: own[x] for x in own if x in found}, others)

    def finalize(self) -> None:
        try:
            finalize_all([self.writer])
        finally:  # A background writer has only now finished its last file.
            if self._folder is not None:
                self._ownership.release_unwritten(self._folder)
                self._ownership.prune(self._folder, self.n_retains)

    def serialize(self, serializer: Any) -> None:
        if isinstance(serializer, Deserializer):
            record = json.loads(optional(serializer, "files", "null"))
            source = getattr(serializer, "source", "")  # A file may be pruned soon after its load.
            self._loaded = source if os.path.isfile(source) else "", record
        elif self.n_retains > 0:
            record = self._ownership.own, self._ownership.others
            optional(serializer, "files", json.dumps(self._loaded[1] if self._loaded else record))

    def _series(self, trainer: Any) -> tuple[str, str]:
        """Return the folder, and the pattern of the names that this extension could write."""
        folder, template = os.path.split(self.filename)
        pattern = re.escape(self.prefix)
        for i, (text, name, _, _) in enumerate(string.Formatter().parse(template)):
            pattern += re.escape(text)
            if name is not None:
                value = f"{{{name}}}".format(trainer)
                label = f"?P<progress{i}>" if name.rpartition(".")[2] in _PROGRESS else ""
                is_number = re.fullmatch(_NUMBER, value)
                pattern += f"({label}{_NUMBER})" if is_number else re.escape(value)
        return os.path.join(trainer.out, folder.format(trainer)), pattern


class _Iteration:
    value = -1

    def serialize(self, serializer: Any) -> None:
        self.value = serializer("updater/iteration", self.value)


def _iteration_in(path: str) -> int:
    with contextlib.suppress(KeyError):  # An updater of the user's may have other keys.
        _loader_of(path)(path, iteration := _Iteration())
    return iteration.value


def _loader_of(path: str) -> Callable[..., None]:
    """Tell a checkpoint's format from its first bytes."""
    with open(path, "rb") as file:
        start = file.read(9)
    if start.startswith(b"\x89HDF"):
        return serializers.load_hdf5
    # safetensors has a length of eight bytes, and then a header in JSON.
    return serializers.load_safetensors if start[8:] == b"{" else serializers.load_npz
