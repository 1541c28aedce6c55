"""Two devices, their streams and their memory.

What the driver queues runs as late as CUDA allows, and freed memory is spoilt as early as CuPy's
pool allows. So a missing wait, or an array dropped too soon, gives a wrong result.
"""

import collections
import itertools
import sys
import threading

import numpy as np

DEVICES = 2
LEGACY_STREAM, PER_THREAD_STREAM = 0, 2
ALIGNMENT = 512
_POISON = 0xFF

lock = threading.RLock()
queues = {}
faults = []
"""Misuse that a real GPU would not have survived, or would not have reported."""
_handles = itertools.count(1 << 40)  # Too large for a C int, as real handles are.
_freed = collections.deque()
_still_reachable = []


class _Current(threading.local):
    def __init__(self):
        self.device, self.streams, self.contexts = 0, [LEGACY_STREAM] * DEVICES, []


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
            _spoil_freed()
            for other in list(queues.values()):
                if other is not self and self._waits_for(other):
                    other.run()
            self.waiting.append(action)

    def run(self):
        with lock:
            watcher = sys.gettrace()  # A GPU's work is not Python that the caller ran.
            try:
                sys.settrace(None)
                while self.waiting:
                    self.waiting.popleft()()
            finally:
                sys.settrace(watcher)

    def finish(self):
        with lock:
            self.add(lambda: None)
            self.run()


def queue_of(device, handle=None):
    handle = current.streams[device] if handle is None else handle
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


class Memory:
    """One block of a device's memory. It is given back to the stream that it was taken on."""

    sizes = {}

    def __init__(self, size):
        self.device_id, self.queue = current.device, queue_of(current.device)
        padded = np.full(size + ALIGNMENT, _POISON, np.uint8)
        self.bytes = padded[-padded.ctypes.data % ALIGNMENT :][:size]
        self.sizes[id(self)] = size

    def __del__(self, freed=_freed):
        del self.sizes[id(self)]
        freed.append((self.queue, self.bytes))


def _spoil_freed():
    if not any(queue.waiting for queue in queues.values()):
        if any((block != _POISON).any() for block in _still_reachable):
            faults.append("a kernel wrote to memory that had been freed")
        _still_reachable.clear()
    while _freed:
        queue, block = _freed.popleft()
        _still_reachable.append(block)
        if queue.waiting:
            queue.waiting.append(lambda block=block: block.fill(_POISON))
        else:
            block.fill(_POISON)
