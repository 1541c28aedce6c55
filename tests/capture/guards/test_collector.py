import gc
import time

import numpy as np

import staticgraph as sg
import staticgraph.functions as F


def test_garbage_collection_does_not_prevent_replay():
    def callback(phase, info):  # As Hypothesis and some profilers install.
        time.perf_counter()

    step, threshold = sg.static_graph(lambda x: F.tanh(x * 2)), gc.get_threshold()
    gc.callbacks.append(callback)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        for _ in range(4):
            step(np.ones(3))
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.remove(callback)
    assert sg.stats(step).replays > sg.stats(step).followed
    assert gc.isenabled()
