"""Snapshots that all ranks take together, each in a file of its own."""

from __future__ import annotations

import os
import re
from typing import Any

from staticgraph import serializers
from staticgraph.distributed.communicator import CommunicatorBase
from staticgraph.errors import explained
from staticgraph.support.files import PathLike
from staticgraph.training.extensions.base import Extension
from staticgraph.training.extensions.retention import Ownership, find_snapshots
from staticgraph_kernels import system


def create_multi_node_checkpointer(
    name: str,
    comm: CommunicatorBase,
    cp_interval: int = 5,
    gc_interval: int = 5,
    path: PathLike | None = None,
) -> _Checkpointer:
    """Return an extension that saves every rank's trainer, and whose `maybe_load` resumes them.

    Files go to `path`, or to the trainer's `out`. After every `gc_interval` snapshots, all but the
    newest `cp_interval` of this run's are deleted.
    """
    if min(cp_interval, gc_interval) < 1:
        raise ValueError("cp_interval and gc_interval must be at least 1")
    if not name or os.path.basename(name) != name:
        raise ValueError(f"name starts the names of files, so it cannot be {name!r}; use path")
    return _Checkpointer(name, comm, cp_interval, gc_interval, path)


class _Checkpointer(Extension):
    trigger = 1, "epoch"
    priority = -100
    saves_trainer = True

    def __init__(
        self, name: str, comm: CommunicatorBase, kept: int, period: int, path: PathLike | None
    ) -> None:
        self._prefix, self._comm, self._path = name, comm, path
        self._kept, self._period, self._saves = kept, period, 0
        self._ownership = Ownership()

    def _folder(self, target: Any) -> PathLike:
        folder = getattr(target, "out", None) if self._path is None else self._path
        if folder is None:
            raise ValueError("only a Trainer has a folder of its own; give the checkpointer a path")
        return folder

    def _file(self, folder: PathLike, iteration: int) -> str:
        name = f"{self._prefix}.rank{self._comm.rank}of{self._comm.size}.iter{iteration}"
        return os.path.join(folder, name)

    def _pattern(self, size: object) -> str:
        """Match this rank's files of a job of `size` ranks, and capture size and iteration."""
        return rf"{re.escape(self._prefix)}\.rank{self._comm.rank}of({size})\.iter(?P<progress>\d+)"

    def __call__(self, trainer: Any) -> None:
        self.save(trainer, trainer.updater.iteration)

    def save(self, target: Any, iteration: int) -> None:
        """Save a trainer, or any object with `serialize`, and wait until all ranks have."""
        folder = self._folder(target)
        os.makedirs(folder, exist_ok=True)
        self._ownership.claim(folder, os.path.basename(file := self._file(folder, iteration)))
        try:
            serializers.save_npz(file, target, compression=False)
        finally:
            self._ownership.release_unwritten(folder)
        if len(iterations := set(self._comm.allgather(iteration))) > 1:
            raise ValueError(f"the ranks are saving different iterations: {sorted(iterations)}")
        self._saves += 1
        if self._saves % self._period == 0:
            self._ownership.prune(folder, self._kept)

    def maybe_load(
        self, trainer: Any, optimizer: Any = None, path: PathLike | None = None
    ) -> int | None:
        """Load the newest snapshot that all ranks finished, and return its iteration or None.

        The trainer's optimizers are loaded with it, so `optimizer` is not needed.
        """
        comm, folder = self._comm, self._folder(trainer) if path is None else path
        own_folder = self._path or getattr(trainer, "out", folder)
        mine = find_snapshots(folder, self._pattern(r"\d+"))
        found = comm.allgather([(int(match[1]), int(match[2])) for match in mine])
        if sizes := {size for files in found for size, _ in files} - {comm.size}:
            raise _unusable(f"they are those of {min(sizes)} ranks, and there are now {comm.size}.")
        iterations = [{iteration for _, iteration in files} for files in found]
        newest = max(set.intersection(*iterations), default=-1)
        unfinished = {i for each in iterations for i in each if i > newest}
        # Ranks wait for each other after saving, so a crash leaves at most one unfinished.
        if len(unfinished) > 1:
            rank = min(range(comm.size), key=lambda rank: max(iterations[rank], default=-1))
            raise _unusable(f"rank {rank} has no file for iteration {max(unfinished)}.")
        if newest >= 0:
            serializers.load_npz(self._file(folder, newest), trainer)
            if path is None or os.path.realpath(path) == os.path.realpath(own_folder):
                own = {match.string: 0 for match in mine if int(match[2]) <= newest}
                self._ownership = Ownership.resumed(folder, own, ())
        # Left in place, it could later pass for part of a snapshot of the resumed run.
        for iteration in unfinished & iterations[comm.rank]:
            system.replace(file := self._file(folder, iteration), f"{file}.unfinished")
        return None if newest < 0 else newest


def _unusable(cause: str) -> RuntimeError:
    return RuntimeError(
        explained(
            "training cannot resume from these snapshots.",
            cause=cause,
            fix="start the same ranks with the same folders, or choose another name to start anew.",
        )
    )
