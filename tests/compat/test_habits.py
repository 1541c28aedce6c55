"""Programs of a few lines do here what they did in Chainer, decorated or not."""

import json

import numpy as np
import pytest

import staticgraph as sg
from tests.compat import habits

RECORDED = json.loads(habits.RECORDING.read_text())


def is_close(ours, theirs):
    if isinstance(theirs, dict) and isinstance(ours, dict) and ours.keys() == theirs.keys():
        return all(is_close(ours[key], theirs[key]) for key in theirs)
    if isinstance(theirs, list) and isinstance(ours, list) and len(ours) == len(theirs):
        return all(map(is_close, ours, theirs))
    if type(ours) is type(theirs) is float:
        return np.isclose(ours, theirs, rtol=1e-4, atol=1e-6, equal_nan=True)
    return type(ours) is type(theirs) and ours == theirs


def assert_is_chainers(function, name):
    ours, theirs = habits.outcome(function), RECORDED[name]
    if theirs.get("raises") in ours.get("raises", ()):
        ours["raises"] = theirs["raises"]
    assert is_close(ours, theirs), f"{ours} != {theirs}"


@pytest.mark.parametrize("name", habits.HABITS)
def test_eager(name):
    assert_is_chainers(habits.as_function(name, "staticgraph"), name)


@pytest.mark.parametrize("name", [name for name in habits.HABITS if not name.startswith("files.")])
def test_decorated(name):
    decorated = sg.static_graph(habits.as_function(name, "staticgraph"))
    for _ in range(4):
        assert_is_chainers(decorated, name)
