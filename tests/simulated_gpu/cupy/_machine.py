"""Two devices and their streams.

What staticgraph queues runs as late as CUDA allows, and CuPy's own work as soon as its stream has
caught up. So a missing wait, or an array that goes back to the pool too soon, gives a wrong result.
"""

import collections
import ctypes
import itertools
import sys
import threading

import numpy as np

DEVICES = 2
LEGACY_STREAM, PER_THREAD_STREAM = 0, 2

lock = threading.RLock()
queues = {}
faults = []
"""Misuse that a real GPU would not have survived, or would not have reported."""
_handles = itertools.count(1 << 40)  # Too large for a C int, as real handles are.


class _Current(threading.local):
    def __init__(self):
        self.device, self.contexts = 0, []


current = _Current()


class Queue:
    def __init__(self, device, handle, blocking=True):
        self.device, self.handle, self.blocking = device, handle, blocking
        self.waiting, self.captured = collections.deque(), None

    def _waits_for(self, other):
        is_legacy = LEGACY_STREAM in (self.handle, other.handle)
        return is_legacy and self.blocking and other.blocking and self.device == other.device

    def add(self, action):
        with lock:
            if self.captured is not None:
                self.captured.append(action)
                return
            for other in list(queues.values()):
                if other is not self and self._waits_for(other):
                    other.run()
            self.waiting.append(action)

    def run(self, until=()):
        with lock:
            watcher = sys.gettrace()  # A GPU's work is not Python that the caller ran.
            try:
                sys.settrace(None)
                while self.waiting and not until:
                    self.waiting.popleft()()
            finally:
                sys.settrace(watcher)

    def mark(self):
        """Return a function that waits for what has been queued so far, and for no more."""
        reached = []
        self.add(lambda: reached.append(True))
        return lambda: self.run(until=reached)

    def finish(self):
        with lock:
            self.add(lambda: None)
            self.run()


def queue_of(device, handle):
    with lock:
        if handle not in (LEGACY_STREAM, PER_THREAD_STREAM):
            return queues[handle]
        key = device, handle, handle and threading.get_ident()
        return queues.get(key) or queues.setdefault(key, Queue(device, handle))


def new_queue(device, blocking):
    with lock:
        handle = next(_handles)
        queues[handle] = Queue(device, handle, blocking)
        return handle


def finish_device(device):
    with lock:
        for queue in list(queues.values()):
            if queue.device == device:
                queue.run()


def array_at(address, dtype, shape):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def matrices_at(dtype, address, pitch, stride, batch, rows, columns, transposed=False):
    """Return column-major matrices, as cuBLAS takes them."""
    assert pitch >= (columns if transposed else rows)
    first = array_at(address, dtype, 1)
    steps = (stride, pitch, 1) if transposed else (stride, 1, pitch)
    strides = [step * first.itemsize for step in steps]
    return np.lib.stride_tricks.as_strided(first, (batch, rows, columns), strides)
