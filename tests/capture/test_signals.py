"""A thread that polls a flag finds every update that came before the flag was set."""

import contextlib
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F

FLAG = False


class Job:
    """Each step takes 1 from the weight, and then sets a flag in some way."""

    def __init__(self):
        self.link = sg.Link()
        self.link.add_param("w", 1, initializer=0)
        self.optimizer = sg.optimizers.SGD(1).setup(self.link)
        self.flags, self.items = SimpleNamespace(ready=False), []

    def update(self, x):
        self.link.cleargrads()
        F.sum(self.link.w * F.mean(x)[None]).backward()
        self.optimizer.update()
        return True

    def attribute(self, x):
        self.update(x)
        self.flags.ready = True

    def result(self, x):
        self.flags.ready = self.update(x)

    def item(self, x):
        self.update(x)
        self.items[:] = [1]

    def method(self, x):
        self.update(x)
        self.items.append(1)

    def global_name(self, x):
        global FLAG
        self.update(x)
        FLAG = True

    def by_hand(self, x):
        weight = self.link.w.array
        weight -= x.mean()
        self.flags.ready = True

    def take_flag(self):
        global FLAG
        is_set = self.flags.ready or self.items or FLAG
        if is_set:
            self.flags.ready, self.items, FLAG = False, [], False
        return is_set


@contextlib.contextmanager
def polling(job):
    """Yield the weights that another thread finds, each as soon as the flag is set."""
    seen, stop = [], threading.Event()

    def poll():
        while not stop.wait(0.0005):
            if job.take_flag():
                seen.append(job.link.w.array.item())

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield seen
    finally:
        stop.set()
        thread.join()


def weights_found(way, sizes):
    job = Job()

    @sg.static_graph
    def step(x, count):
        getattr(job, way)(x)
        while len(seen) < count:  # With `time.sleep` here, the step would get no tracers.
            pass

    with polling(job) as seen:
        for count, size in enumerate(sizes, 1):
            step(np.ones(size, np.float32), count)
    return seen


@pytest.mark.parametrize("sizes", [[2] * 12, range(2, 14)], ids=["one size", "changing sizes"])
@pytest.mark.parametrize("way", ["attribute", "result", "item", "method", "global_name", "by_hand"])
def test_a_flag_comes_after_the_update(way, sizes):
    assert weights_found(way, sizes) == list(range(-1, -13, -1))


def test_a_flag_comes_after_the_update_under_a_debugger():
    earlier = sys.gettrace()
    sys.settrace(lambda *event: None)
    try:
        assert weights_found("attribute", [2] * 3) == [-1, -2, -3]
    finally:
        sys.settrace(earlier)


def test_a_step_that_stores_nothing_is_replayed_beside_a_thread():
    job = Job()
    step = sg.static_graph(job.update, strict=True)
    with polling(job):
        for _ in range(8):
            step(np.ones(2, np.float32))
    assert job.link.w.array == -8 and sg.stats(step).followed <= 2


@contextlib.contextmanager
def serving(job):
    """Yield the type of each request that another thread has taken."""
    kinds, stop = [], threading.Event()

    def serve():
        while not stop.wait(0.0005):
            if job.request is not None:
                kinds.append(type(job.request))
                job.request = None

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield kinds
    finally:
        stop.set()
        thread.join()


def ask_and_wait(job, x):
    job.request = x * 2
    while job.request is not None:
        pass


def ask_and_count(job, x):
    job.request = True
    for _ in range(10**9):
        if job.request is None:
            break


@pytest.mark.parametrize(("ask", "kind"), [(ask_and_wait, np.ndarray), (ask_and_count, bool)])
def test_a_thread_gets_every_request_of_a_call_with_no_update(ask, kind):
    job, decorated = SimpleNamespace(request=None), sg.static_graph(ask)
    with serving(job) as kinds:
        for _ in range(8):
            decorated(job, np.ones(2, np.float32))
    assert kinds == [kind] * 8
