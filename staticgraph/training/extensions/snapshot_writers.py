"""Ways to write a snapshot: at once, or in the background while training goes on."""

from __future__ import annotations

import collections
import copy
import os
from collections.abc import Callable
from concurrent import futures
from typing import Any

from staticgraph.serializers.npz import save_npz
from staticgraph.support.files import PathLike, atomic_write
from staticgraph.support.forking import end_with_parent

__all__ = [
    "ProcessQueueWriter", "ProcessWriter", "QueueWriter", "SimpleWriter", "ThreadQueueWriter",
    "ThreadWriter", "Writer",
]  # fmt: skip

SaveFunction = Callable[..., Any]


class Writer:
    """Called with a file name, a folder, and the snapshot as a dictionary of arrays."""

    def __call__(self, filename: str, outdir: PathLike, target: Any) -> None:
        raise NotImplementedError

    def finalize(self) -> None:
        """Wait until everything is written."""

    def save(
        self, filename: str, outdir: PathLike, target: Any, savefun: SaveFunction, **kwds: Any
    ) -> None:
        """Call `savefun` on a draft, which then replaces the file."""
        path = os.path.join(outdir, filename)
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with atomic_write(path) as draft:
            savefun(draft, target, **kwds)


class SimpleWriter(Writer):
    """Writes at once, with `savefun(path, target, **kwds)`."""

    def __init__(self, savefun: SaveFunction = save_npz, **kwds: Any) -> None:
        self._savefun, self._kwds = savefun, kwds

    def __call__(self, filename: str, outdir: PathLike, target: Any) -> None:
        self.save(filename, outdir, target, self._savefun, **self._kwds)


class QueueWriter(Writer):
    """Hands copies of the snapshots to a thread, which calls `task` on each in turn.

    A failed write raises at the next snapshot or at the end of training.
    """

    _waits_for_previous = False
    _pool: Callable[[int], futures.Executor] = futures.ThreadPoolExecutor

    def __init__(self, savefun: SaveFunction = save_npz, task: Any = None) -> None:
        self._task = SimpleWriter(savefun) if task is None else task
        self._executor: futures.Executor | None = None
        self._pending: collections.deque[futures.Future[None]] = collections.deque()

    def __call__(self, filename: str, outdir: PathLike, target: Any) -> None:
        while self._pending and (self._waits_for_previous or self._pending[0].done()):
            self._pending.popleft().result()
        executor = self._executor = self._executor or self._pool(1)
        self._pending.append(executor.submit(self._task, filename, outdir, copy.deepcopy(target)))

    def finalize(self) -> None:
        if self._executor is not None:
            self._executor.shutdown()
            self._executor = None
        while self._pending:
            self._pending.popleft().result()


class ThreadQueueWriter(QueueWriter):
    """Queues snapshots for a thread."""


class ProcessQueueWriter(QueueWriter):
    """Queues snapshots for another process, so `savefun` or `task` must be picklable."""

    @staticmethod
    def _pool(count: int) -> futures.Executor:
        return futures.ProcessPoolExecutor(count, initializer=end_with_parent)


class ThreadWriter(QueueWriter):
    """Writes in a thread, and holds at most one snapshot in memory."""

    _waits_for_previous = True

    def __init__(self, savefun: SaveFunction = save_npz, **kwds: Any) -> None:
        super().__init__(task=SimpleWriter(savefun, **kwds))


class ProcessWriter(ThreadWriter, ProcessQueueWriter):
    """Writes in another process, and holds at most one snapshot in memory."""
