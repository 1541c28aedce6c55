"""Iterators that give every rank the same batches, for model-parallel training."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.data.base import Iterator
from staticgraph.data.iterators.order_samplers import ShuffleOrderSampler
from staticgraph.distributed.communicator import CommunicatorBase

__all__ = ["create_multi_node_iterator", "create_synchronized_iterator"]


def create_multi_node_iterator(
    actual_iterator: Any, communicator: CommunicatorBase, rank_master: int = 0
) -> Iterator:
    """Return an iterator over the master's batches, which it sends to all other ranks."""
    return _Broadcasting(actual_iterator, communicator, rank_master)


def create_synchronized_iterator(actual_iterator: Any, communicator: CommunicatorBase) -> Any:
    """Restart the iterator so that it shuffles alike on all ranks, each from its own dataset."""
    if not hasattr(actual_iterator, "order_sampler"):
        raise ValueError(f"a {type(actual_iterator).__name__} has no order_sampler to synchronize")
    seed = communicator.bcast_obj(np.random.randint(2**31))
    actual_iterator.order_sampler = ShuffleOrderSampler(np.random.RandomState(seed))
    actual_iterator.reset()
    return actual_iterator


class _Broadcasting(Iterator):
    def __init__(self, actual: Any, comm: CommunicatorBase, master: int) -> None:
        self._actual = actual if comm.rank == master else None
        self._comm, self._master = comm, master
        self._share(None)

    def _share(self, batch: list[Any] | None) -> list[Any] | None:
        actual, message = self._actual, None
        if actual is not None:
            previous = actual.previous_epoch_detail
            position = actual.epoch, actual.epoch_detail, -1.0 if previous is None else previous
            message = batch, actual.is_new_epoch, position, getattr(actual, "repeat", None)
        message = self._comm.bcast_obj(message, root=self._master)
        batch, self.is_new_epoch, position, self.repeat = message
        self.epoch, self.epoch_detail, self._previous = position
        return batch

    @property
    def previous_epoch_detail(self) -> float | None:
        return None if self._previous < 0 else self._previous

    def __next__(self) -> list[Any]:
        mine = None if self._actual is None else next(self._actual, None)
        batch = self._share(None if mine is None else list(mine))
        if batch is None:
            raise StopIteration
        return batch

    def reset(self) -> None:
        if self._actual is not None:
            self._actual.reset()
        self._share(None)

    def finalize(self) -> None:
        if self._actual is not None:
            self._actual.finalize()

    def serialize(self, serializer: Any) -> None:
        """Nothing is sent, so one rank can save alone."""
        if self._actual is not None:
            self._actual.serialize(serializer)
        for name in ("epoch", "epoch_detail", "is_new_epoch", "_previous"):
            setattr(self, name, serializer(f"shared/{name}", getattr(self, name)))
