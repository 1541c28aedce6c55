import json

import numpy as np
import pytest

import staticgraph as sg
from tests.training import record

RECORDED = json.loads(record.RECORD.read_text())


def assert_is_recorded(name, result, tolerance):
    assert result.keys() == RECORDED[name].keys()
    for key, expected in RECORDED[name].items():
        np.testing.assert_allclose(result[key], expected, tolerance, tolerance / 10, err_msg=key)


@pytest.mark.parametrize("name", [*record.OPTIMIZERS, *record.HOOKS])
def test_update_rules_and_hooks(name):
    assert_is_recorded(name, record.trajectory(sg, name), 1e-9)


@pytest.mark.parametrize("name", record.PROGRAMS)
def test_trainer(name, tmp_path):
    assert_is_recorded(name, record.PROGRAMS[name](sg, name, tmp_path), 1e-5)


def test_gradient_noise_has_the_stated_variance():
    sg.seed(0)
    link = sg.Link()
    link.add_param("a", 20_000, initializer=0)
    optimizer = sg.optimizers.SGD(1).setup(link)
    optimizer.add_hook(sg.optimizer_hooks.GradientNoise(0.3))
    for _ in range(2):
        link.cleargrads()
        optimizer.update()
    assert link.a.array.var() == pytest.approx(0.3 + 0.3 / 2**0.55, rel=0.04)
