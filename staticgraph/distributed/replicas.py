"""One snapshot for each set of ranks that hold the same model."""

from __future__ import annotations

import copy
import hashlib
import json
import os
import warnings
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph import serializers
from staticgraph.core.serializer import Deserializer, optional
from staticgraph.distributed.communicator import CommunicatorBase
from staticgraph.errors import explained
from staticgraph.serializers.table import TableDeserializer
from staticgraph.training.extensions.base import Extension
from staticgraph.training.intervals import ProgressTrigger

Table = Mapping[str, Any]


def multi_node_snapshot(
    comm: CommunicatorBase, snapshot: Any, replica_sets: Sequence[Sequence[int]]
) -> Extension:
    """Return a `snapshot` extension that only the first rank of each set of replicas writes.

    Ranks that are not listed form one more set. A file holds the first rank's parameters and
    optimizers, and whatever else differs between the ranks, such as their random numbers. With
    `autoload`, the first rank loads for its set. Where sets would write the same file, the names
    start with `set0_`, `set1_` and so on.
    """
    listed = [rank for ranks in replica_sets for rank in ranks]
    if len(set(listed)) < len(listed) or not set(listed) <= set(range(comm.size)):
        raise ValueError(f"replica_sets must list ranks below {comm.size}, none of them twice")
    sets = [*map(list, replica_sets), list(range(comm.size))]
    color = next(color for color, ranks in enumerate(sets) if comm.rank in ranks)
    return _SharedSnapshot(snapshot, comm, comm.split(color, sets[color].index(comm.rank)), color)


class _SharedSnapshot(Extension):
    def __init__(
        self, snapshot: Any, comm: CommunicatorBase, replicas: CommunicatorBase, number: int
    ) -> None:
        self._snapshot, self._comm, self._replicas, self._number = snapshot, comm, replicas, number
        self.trigger, self.priority = snapshot.trigger, snapshot.priority
        self.name, self.saves_trainer = snapshot.default_name, snapshot.saves_trainer
        self.is_master = replicas.rank == 0
        self._gathers = self.saves_trainer and replicas.size > 1

    def on_all_ranks(self, trigger: Callable[[Any], bool]) -> Callable[[Any], bool]:
        """Return a trigger that fires when the first rank's does: clocks and losses differ."""
        counts_iterations = isinstance(trigger, ProgressTrigger) and trigger.unit == "iteration"
        if counts_iterations or not self._gathers:
            return trigger
        return lambda trainer: self._replicas.bcast_obj(bool(trigger(trainer)))

    def for_this_rank(self, loader: Any) -> Any:
        """Return a loader that finds this rank's entries first, in a file that every rank loads."""
        if not (self._gathers and isinstance(loader, TableDeserializer)):
            return loader
        mine = _differences_in(loader, str(self._replicas.rank)).get(str(self._replicas.rank), {})
        found = {loader.path + key: value for key, value in mine.items() if value is not None}
        narrowed = copy.copy(loader)
        narrowed.table = ChainMap(found, loader.table)  # type: ignore[arg-type]
        return narrowed

    def _among_sets(self, value: Any) -> list[Any]:
        """Return the value of the first rank of each set."""
        gathered = self._comm.allgather((self.is_master, value))
        return [each for is_first, each in gathered if is_first]

    def autoload_snapshot(self, trainer: Any) -> bool:
        path, target = self._choose_file(trainer), self._snapshot.saved_object(trainer)
        shared, differences = None, _Differences(target)
        if path is not None:
            self._snapshot.load(path, differences if self.saves_trainer else target)
            shared = _table_of(target)
        if (shared := self._replicas.bcast_obj(shared)) is None:
            return False
        ranks = range(self._replicas.size)
        mine = self._replicas.scatter([differences.of_ranks.get(str(rank)) for rank in ranks])
        if not self.is_master:
            if mine is None and self.saves_trainer:  # Its own numbers are better than another's.
                shared = {key: x for key, x in shared.items() if not key.startswith("random/")}
            table = {key: x for key, x in (shared | (mine or {})).items() if x is not None}
            serializers.NpzDeserializer(table).load(target)
        return True

    def _choose_file(self, trainer: Any) -> str | None:
        """Give this set names of its own, and return the file that its first rank resumes from."""
        snapshot, found = self._snapshot, {}
        place = _place_of(snapshot, trainer) if self.is_master else None
        if self._among_sets(place).count(place) > 1:
            found = snapshot.candidates(trainer)  # Release 0.1 gave all sets one name.
            snapshot.prefix = f"set{self._number}_"
        own = snapshot.candidates(trainer) if self.is_master else {}
        are_old, found = bool(found and not own), own or found
        reached = self._among_sets(set(found) if snapshot.autoload else None)
        common = set.intersection(*[each for each in reached if each is not None] or [set()])
        if found and not common:
            message = "the sets of replicas share no iteration, so each resumes from its newest"
            warnings.warn(message, stacklevel=2)
        path = found[max(common or found)] if found else None
        digests = list(filter(None, self._among_sets(path and are_old and _digest_of(path))))
        if len(set(digests)) < len(digests):
            raise RuntimeError(
                explained(
                    "several sets of replicas would resume from one file.",
                    cause="they all wrote to its name, so it holds the model of only one of them.",
                    fix="move the snapshots away to start anew.",
                )
            )
        return path

    def __call__(self, trainer: Any) -> None:
        if not self._gathers:
            if self.is_master:
                self._snapshot(trainer)
            return
        condition = self._snapshot.condition if self.is_master else None
        if self._replicas.bcast_obj(condition is None or bool(condition())):
            tables = self._replicas.gather_obj(None if self.is_master else _own_part(trainer))
            if tables is not None:
                self._snapshot.write(trainer, lambda table: _merged(table, tables, trainer))

    def on_error(self, trainer: Any, exc: BaseException, tb: Any) -> None:
        if self.is_master:
            self._snapshot.on_error(trainer, exc, tb)

    def finalize(self) -> None:
        self._snapshot.finalize()

    def serialize(self, serializer: Any) -> None:
        self._snapshot.serialize(serializer)


def _place_of(snapshot: Any, trainer: Any) -> tuple[str, str]:
    name = snapshot.filename
    if callable(name):
        try:
            name = name(trainer)
        except Exception:  # It may read what only an iteration reports.
            name = ""
    return os.path.realpath(trainer.out), os.fspath(name)


def _digest_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "blake2b").digest()


def _table_of(target: Any) -> dict[str, Any]:
    (serializer := serializers.DictionarySerializer()).save(target)
    return serializer.target


def _without_shared(table: Table, trainer: Any) -> dict[str, Any]:
    """Leave out what makes the ranks replicas: parameters, and the optimizers' state."""
    params = {
        f"updater/model:{name}{path}"
        for name, optimizer in trainer.updater.get_all_optimizers().items()
        for path, _ in optimizer.target.namedparams()
    }
    return {
        key: value
        for key, value in table.items()
        if key not in params and not key.startswith("updater/optimizer:")
    }


def _own_part(trainer: Any) -> dict[str, Any]:
    return _without_shared(_table_of(trainer), trainer)


def _merged(table: Table, others: Sequence[Table], trainer: Any) -> dict[str, Any]:
    """Add to the first rank's table, for each other rank, the entries in which that one differs."""
    merged, first, record = dict(table), _without_shared(table, trainer), {}
    for rank, theirs in list(enumerate(others))[1:]:
        differing = [key for key, x in theirs.items() if not _is_same(x, first.get(key))]
        record[rank] = differing, [key for key in first if key not in theirs]
        merged |= {f"replicas/rank{rank}/{key}": theirs[key] for key in differing}
    return merged | {"replicas/record": np.asarray(json.dumps(record))}


def _is_same(a: Any, b: Any) -> bool:
    return b is not None and (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


class _Differences:
    """Loads a trainer, and with it the other ranks' entries."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.of_ranks: dict[str, dict[str, Any]] = {}

    def serialize(self, serializer: Any) -> None:
        self._trainer.serialize(serializer)
        if isinstance(serializer, Deserializer):
            self.of_ranks = _differences_in(serializer)


def _differences_in(loader: Any, only: str | None = None) -> dict[str, dict[str, Any]]:
    """Return each later rank's own entries. None stands for one that only the first rank has."""
    record = json.loads(optional(loader, "replicas/record", "{}"))
    return {
        rank: dict.fromkeys(absent)
        | {key: np.asarray(loader[f"replicas/rank{rank}"](key, None)) for key in differing}
        for rank, (differing, absent) in record.items()
        if only in (None, rank)
    }
