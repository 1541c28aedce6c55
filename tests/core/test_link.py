import threading

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.links as L


def tree():
    return sg.Chain(z=L.Linear(2, 2), a=sg.ChainList(L.BatchNormalization(2)))


def test_parameters_come_in_order_of_their_paths():
    model = tree()
    model.unregistered = L.Linear(2, 2)
    assert [path for path, _ in model.namedparams()] == ["/a/0/beta", "/a/0/gamma", "/z/W", "/z/b"]


@pytest.mark.parametrize(
    ("mode", "shared", "equal"),
    [("share", True, True), ("copy", False, True), ("init", False, False)],
)
def test_copy(mode, shared, equal):
    model = tree()
    mine, theirs = model.z.W, model.copy(mode).z.W
    assert mine is not theirs and (mine.array is theirs.array) == shared
    assert np.array_equal(mine.array, theirs.array) == equal


def test_copyparams_writes_in_place_and_takes_persistent_values():
    mine, theirs = tree(), tree()
    theirs.a[0].avg_mean += 1
    weights = mine.z.W.array
    mine.copyparams(theirs)
    assert np.array_equal(weights, theirs.z.W.array) and mine.a[0].avg_mean.tolist() == [1, 1]


def test_a_setting_belongs_to_its_thread():
    seen = []
    with sg.using_config("train", False):
        thread = threading.Thread(target=lambda: seen.append(sg.config.train))
        thread.start()
        thread.join()
        seen.append(sg.config.train)
    assert seen == [True, False] and sg.config.train


def test_link_prints_its_tree():
    model = sg.Chain(fc=L.Linear(2, 3), rest=sg.ChainList(L.Swish(3)))
    assert str(model).splitlines() == [
        "Chain(",
        "  (fc): Linear(in_size=2, out_size=3, nobias=False),",
        "  (rest): ChainList(",
        "    (0): Swish(),",
        "  ),",
        ")",
    ]
