"""The base of iterators whose workers read batches before they are asked for."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from staticgraph.core.serializer import Deserializer
from staticgraph.data.iterators.cursor import Cursor, CursorIterator
from staticgraph.support.arrays import Array

Chunk = Future[list[Any]]


class PrefetchingIterator(CursorIterator):
    """A second cursor runs `n_prefetch` batches ahead.

    It moves only inside `next`, on the caller's thread, so the random numbers behind shuffling
    are drawn at the same points in every run.
    """

    n_prefetch = 1
    _plan: tuple[int, ...] = ()
    _ahead: Cursor | None = None
    _ordered: Sequence[list[Chunk]] = ()
    _pool: Any = None

    def _submit(self, indices: list[int], epoch: int, position: int) -> list[Chunk]:
        """Start reading the batch that begins at `position` of `epoch`, in consecutive chunks."""
        raise NotImplementedError

    def _collect(self, chunk: Chunk) -> list[Any]:
        return chunk.result()

    def __next__(self) -> list[Any]:
        if self._planned_for() != self._plan:
            self._discard()
        self._order(1)
        self._next_indices()
        self._plan = self._planned_for()
        chunks, *self._ordered = self._ordered
        self._order(self.n_prefetch)
        return [example for chunk in chunks for example in self._collect(chunk)]

    def _planned_for(self) -> tuple[int, ...]:
        """What the batches under way assume, and the user may change between two calls."""
        return (
            self.epoch,
            self.current_position,
            self.batch_size,
            id(self.dataset),
            self._epoch_size(),
        )

    def _order(self, count: int) -> None:
        ahead = self._ahead = self._ahead or copy.copy(self._cursor)
        size = self._epoch_size()
        while len(self._ordered) < count and size and (self._repeat or ahead.epoch == 0):
            start = ahead.epoch, ahead.position
            indices = ahead.advance(self.batch_size, size, self._repeat, self._draw_early)
            self._ordered = [*self._ordered, self._submit(indices.tolist(), *start)]

    def _draw_early(self, order: Array, position: int) -> Array:
        drawn = self._draw(order, position)
        self._cursor.upcoming += (drawn,)
        return drawn

    def _discard(self) -> None:
        for chunks in self._ordered:
            for chunk in chunks:
                chunk.cancel()
        self._ahead, self._ordered = None, ()

    def reset(self) -> None:
        self._discard()
        super().reset()

    def finalize(self) -> None:
        self._discard()
        if self._pool is not None:
            self._pool.shutdown(wait=False)
            self._pool = None

    def serialize(self, serializer: Any) -> None:
        if isinstance(serializer, Deserializer):
            self._discard()
        super().serialize(serializer)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same position, and starts its own workers."""
        return dict(super().__getstate__(), _ahead=None, _ordered=(), _pool=None)


def split(count: int, parts: int) -> list[slice]:
    """Cut `count` items into at most `parts` runs of nearly equal length."""
    parts = min(parts, count)
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def at_least_one(name: str, value: int) -> int:
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return value
