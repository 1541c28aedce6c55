"""An iterator for datasets that compute in Python."""

from __future__ import annotations

import concurrent.futures
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import queue
import random
import signal
import threading
import traceback
import warnings
import weakref
import zlib
from typing import Any

import numpy as np

from staticgraph.core.serializer import Deserializer, optional
from staticgraph.data.iterators.parcel import Parcel
from staticgraph.data.iterators.prefetch import Chunk, PrefetchingIterator, at_least_one, split
from staticgraph.errors import explained
from staticgraph.support.forking import end_with_parent
from staticgraph_kernels.cpu.host import usable_cores


class MultiprocessIterator(PrefetchingIterator):
    """Like `SerialIterator`, while `n_processes` processes read the next `n_prefetch` batches.

    Before each example a worker seeds `numpy.random` and `random` from the example's place in the
    run, so augmentation differs between examples, and repeats with `numpy.random.seed` and after
    a resume. Examples of any size travel through pipes, so `shared_mem` has no effect.
    """

    class TimeoutWarning(RuntimeWarning):
        """A batch has taken longer than `dataset_timeout` seconds."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_processes: int | None = None,
        n_prefetch: int = 1,
        shared_mem: int | None = None,
        order_sampler: Any = None,
        dataset_timeout: float | None = 30.0,
        maxtasksperchild: int | None = None,
    ) -> None:
        self.n_processes = at_least_one("n_processes", n_processes or usable_cores())
        self.n_prefetch = max(n_prefetch, 1)
        self.shared_mem = shared_mem
        self.dataset_timeout = dataset_timeout
        self.maxtasksperchild = maxtasksperchild
        # NumPy's state is not advanced, so the orders are those of a SerialIterator.
        self._seed = zlib.crc32(pickle.dumps(np.random.get_state(legacy=False)))
        super().__init__(dataset, batch_size, repeat, shuffle, order_sampler)

    def reset(self) -> None:
        self._seed = zlib.crc32(b"reset", self._seed)
        super().reset()

    def _submit(self, indices: list[int], epoch: int, position: int) -> list[Chunk]:
        pool = self._pool
        if pool is None or pool.dataset is not self.dataset or pool.tasks == self.maxtasksperchild:
            pool = self._pool = _Pool(self.dataset, self.n_processes)
        pool.tasks += 1
        parts = split(len(indices), self.n_processes)
        chunks = [
            worker.submit((indices[part], self._seed, epoch, position + part.start))
            for worker, part in zip(pool.workers, parts, strict=False)
        ]
        for chunk in chunks:
            vars(chunk)["pool"] = pool  # A replaced pool lives until its last chunk is collected.
        return chunks

    def _collect(self, chunk: Chunk) -> list[Any]:
        if not concurrent.futures.wait([chunk], self.dataset_timeout).done:
            message = f"a batch has taken over {self.dataset_timeout} s; is the dataset stuck?"
            warnings.warn(message, self.TimeoutWarning, stacklevel=2)
        return chunk.result()

    def serialize_randomness(self, serializer: Any) -> None:
        if isinstance(serializer, Deserializer):
            self.finalize()  # Workers that have started hold the dataset as it was.
        super().serialize_randomness(serializer)
        self._seed = optional(serializer, "worker_seed", self._seed)


class _Pool:
    """Workers that end when this object is shut down or collected."""

    def __init__(self, dataset: Any, count: int) -> None:
        self.dataset = dataset
        self.tasks = 0
        self.workers: list[_Worker] = []
        self._stop = weakref.finalize(self, _stop, self.workers, os.getpid())
        self.workers.extend(_Worker(dataset) for _ in range(count))
        for worker in self.workers:  # Threads start last, so that no process is forked from them.
            threading.Thread(target=worker.relay, daemon=True).start()

    def shutdown(self, wait: bool) -> None:
        self._stop()


def _stop(workers: list[_Worker], owner: int) -> None:
    if os.getpid() == owner:
        for worker in workers:
            worker.stop()


class _Worker:
    """A process with a pipe of its own, which therefore closes whenever the process dies.

    The standard library's pools share one pipe, and wait for ever if a worker dies mid-message.
    """

    def __init__(self, dataset: Any) -> None:
        self._pipe, far_end = multiprocessing.Pipe()
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        arguments = Parcel(dataset), far_end, self._pipe
        self._process = multiprocessing.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        far_end.close()
        self._has_started = False

    def submit(self, task: Any) -> Chunk:
        chunk = Chunk()
        self._tasks.put((weakref.ref(chunk), task))
        return chunk

    def stop(self) -> None:
        self._tasks.put(None)
        self._process.kill()
        self._process.join()

    def relay(self) -> None:
        with self._pipe:
            for reference, task in iter(self._tasks.get, None):
                if reference() is not None:
                    _settle(reference, self._exchange(task))

    def _exchange(self, task: Any) -> Any:
        try:
            # On Windows this process holds the far end open until the worker has taken it.
            if not self._has_started:
                ready = multiprocessing.connection.wait([self._pipe, self._process.sentinel])
                if self._pipe not in ready:
                    raise EOFError
                self._has_started = self._pipe.recv()
            self._pipe.send(task)
            return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            return RuntimeError(
                explained(
                    "a worker of MultiprocessIterator died.",
                    cause=f"its exit code is {self._process.exitcode}; -9 often means no memory.",
                    fix="use fewer processes, or a SerialIterator to see the dataset's own error.",
                )
            )
        except Exception as error:
            return error


def _settle(reference: weakref.ref[Chunk], outcome: Any) -> None:
    chunk = reference()
    if chunk is not None and chunk.set_running_or_notify_cancel():
        (chunk.set_exception if isinstance(outcome, BaseException) else chunk.set_result)(outcome)


def _serve(parcel: Parcel, pipe: Any, parent_end: Any) -> None:
    parent_end.close()
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    with contextlib.suppress(EOFError, OSError):
        pipe.send(True)
        while True:
            task = pipe.recv()
            try:
                message = pickle.dumps(_read(parcel.contents, *task), pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                message = _pickled_error(error)
            pipe.send_bytes(message)


def _read(dataset: Any, indices: list[int], seed: int, epoch: int, first: int) -> list[Any]:
    examples = []
    for position, index in enumerate(indices, first):
        random.seed((position << 96) + (epoch << 32) + seed)
        np.random.seed(random.getrandbits(32))
        examples.append(dataset[index])
    return examples


def _pickled_error(error: Exception) -> bytes:
    report = "".join(traceback.format_exception(error))
    error.add_note(f"In a worker of MultiprocessIterator:\n{report}")
    try:
        pickle.loads(message := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(report))
    return message
