"""An iterator for datasets that wait on files or release the GIL."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from staticgraph.data.iterators.prefetch import Chunk, PrefetchingIterator, at_least_one, split


class MultithreadIterator(PrefetchingIterator):
    """Like `SerialIterator`, while `n_threads` threads read the next batch."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_threads: int = 1,
        order_sampler: Any = None,
    ) -> None:
        self.n_threads = at_least_one("n_threads", n_threads)
        super().__init__(dataset, batch_size, repeat, shuffle, order_sampler)

    def _submit(self, indices: list[int], epoch: int, position: int) -> list[Chunk]:
        pool = self._pool = self._pool or ThreadPoolExecutor(self.n_threads)
        parts = split(len(indices), self.n_threads)
        return [pool.submit(_read, self.dataset, indices[part]) for part in parts]


def _read(dataset: Any, indices: list[int]) -> list[Any]:
    return [dataset[i] for i in indices]
