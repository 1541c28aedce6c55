"""Programs give the numbers that they gave with Chainer, eager and decorated."""

import math
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
from tests.links import programs_single, programs_training, programs_vision

PROGRAMS = {"single": programs_single.PROGRAMS, "training": programs_training.PROGRAMS}
EVERY = [(topic, name) for topic, programs in PROGRAMS.items() for name in programs]
PROGRAMS["vision"] = programs_vision.PROGRAMS


def assert_is_chainers(topic, name, decorate, *device):
    np.random.seed(0)
    results = PROGRAMS[topic][name](decorate, *device)
    with np.load(Path(__file__).with_name(f"{topic}.npz")) as recorded:
        values, layout = recorded[name], recorded[f"{name}:layout"]
    assert [f"{key} {x.shape}".encode() for key, x in results.items()] == layout.tolist()
    ends = np.cumsum([math.prod(x.shape) for x in results.values()])
    for (key, ours), theirs in zip(results.items(), np.split(values, ends[:-1]), strict=True):
        tolerance = 1e-4 * np.abs(theirs).max(initial=0.1)
        np.testing.assert_allclose(ours.ravel(), theirs, 0, tolerance, err_msg=key)


@pytest.mark.parametrize(("topic", "name"), EVERY)
def test_eager_is_chainer(topic, name):
    assert_is_chainers(topic, name, lambda function: function)


@pytest.mark.parametrize("name", PROGRAMS["vision"])
def test_vision_model_is_chainers(name, monkeypatch):
    # VGG's dense layers take 500 MB, are drawn last, and are not run here.
    monkeypatch.setattr(sg.links.model.vision.vgg, "Linear", lambda *args, **kwargs: sg.Link())
    assert_is_chainers("vision", name, None)


class Noting:
    """A decorator that keeps the first function it is given, and that function's last arguments."""

    def __init__(self, decorate):
        self.decorate, self.function = decorate, None

    def __call__(self, function):
        if self.function is not None:
            return self.decorate(function)
        self.function = self.decorate(function)

        def call(*args):
            self.args = args
            return self.function(*args)

        return call

    def again(self):
        return [y.array for y in self.function(*self.args)]


RUN_THEIR_PYTHON = {
    "custom_functions",  # The user's functions compute with NumPy.
    "BatchNormalization-finetune",  # It counts its batches.
    "StatefulZoneoutLSTM",  # Unchaining the output leaves the cell state its history.
}


def assert_replayed(name, function):
    stats = sg.stats(function)
    assert stats.fallbacks == 0 and stats.replays > 0
    assert (stats.replays == stats.followed) == (name in RUN_THEIR_PYTHON)


@pytest.mark.parametrize("name", PROGRAMS["training"])
def test_decorated_training_is_chainers(name):
    step = Noting(sg.static_graph)
    assert_is_chainers("training", name, step)
    assert_replayed(name, step.function)


@pytest.mark.parametrize("name", PROGRAMS["single"])
def test_decorated_layer_is_chainers_and_then_replays(name):
    eager, decorated = Noting(lambda function: function), Noting(sg.static_graph)
    for step in (eager, decorated):
        assert_is_chainers("single", name, step)
    for _ in range(5):  # The recorded calls are too few for a replay.
        for ours, expected in zip(decorated.again(), eager.again(), strict=True):
            np.testing.assert_allclose(ours, expected, 1e-3, 1e-4)
    assert_replayed(name, decorated.function)
