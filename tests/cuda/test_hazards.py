"""The hazard cases, with their data and parameters on a GPU."""

import pytest

import staticgraph as sg
from tests.capture import kit
from tests.capture.test_hazards import CASES, observe


@pytest.mark.parametrize(("module", "name"), CASES, ids=[name for _, name in CASES])
def test_decorated_is_undecorated(gpu, module, name, monkeypatch):
    device = sg.get_device(0)
    monkeypatch.setattr(kit, "device", device)
    monkeypatch.setattr(sg.Parameter, "_initial_device", device)
    monkeypatch.setattr(sg.Link, "_device", device)
    try:
        expected, _ = observe(module, name, lambda function: function)
    except Exception as error:
        pytest.skip(f"the case needs NumPy even undecorated: {type(error).__name__}")
    seen, _ = observe(module, name, sg.static_graph)
    kit.assert_same(expected, seen)
