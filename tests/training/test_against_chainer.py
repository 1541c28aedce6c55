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


@pytest.mark.parametrize("name", [*record.OPTIMIZERS, *record.HOOKS])
def test_update_rules_and_hooks_compiled(name):
    steps = []

    def decorate(step):
        steps.append(sg.static_graph(step))
        return steps[0]

    assert_is_recorded(name, record.trajectory(sg, name, decorate), 1e-9)
    counts = sg.stats(steps[0])
    # The recorded noise function reads the step count, so its Python has to run.
    assert counts.replays - counts.followed >= 3 or name == "GradientNoise"


def test_compiled_trainer(tmp_path):
    assert_is_recorded("log", record.log(sg, "log", tmp_path, static=True), 1e-4)


@pytest.mark.parametrize("name", record.PROGRAMS)
def test_trainer(name, tmp_path):
    assert_is_recorded(name, record.PROGRAMS[name](sg, name, tmp_path), 1e-5)


@pytest.mark.parametrize("decorate", [lambda step: step, sg.static_graph], ids=["eager", "static"])
def test_gradient_noise_has_the_stated_variance(decorate):
    sg.seed(0)
    link = sg.Link()
    link.add_param("a", 20_000, initializer=0)
    optimizer = sg.optimizers.SGD(1).setup(link)
    optimizer.add_hook(sg.optimizer_hooks.GradientNoise(0.3))

    @decorate
    def step():
        link.cleargrads()
        optimizer.update()

    for _ in range(6):
        step()
    assert link.a.array.var() == pytest.approx(sum(0.3 / t**0.55 for t in range(1, 7)), rel=0.04)
