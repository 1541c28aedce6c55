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


@pytest.mark.parametrize(("topic", "name"), EVERY)
def test_decorated_is_chainer(topic, name):
    decorated = []

    def decorate(function):
        decorated.append(sg.static_graph(function))
        return decorated[-1]

    assert_is_chainers(topic, name, decorate)
    stats = sg.stats(decorated[0])
    assert stats.fallbacks == 0
    assert stats.replays > 0 or topic == "single"
