import json

import numpy as np
import pytest

import staticgraph as sg
from tests.optimizers import record

RECORDED = json.loads(record.RECORD.read_text())


def assert_is_recorded(name, result):
    assert result.keys() - {"_changes/record"} == RECORDED[name].keys()
    for key, expected in RECORDED[name].items():
        np.testing.assert_allclose(result[key], expected, 1e-9, 1e-10, err_msg=key)


@pytest.mark.parametrize("name", [*record.OPTIMIZERS, *record.HOOKS])
def test_update_rules_and_hooks(name):
    assert_is_recorded(name, record.trajectory(sg, name))


@pytest.mark.parametrize("name", [*record.OPTIMIZERS, *record.HOOKS])
def test_update_rules_and_hooks_compiled(name):
    steps = []

    def decorate(step):
        steps.append(sg.static_graph(step))
        return steps[0]

    assert_is_recorded(name, record.trajectory(sg, name, decorate))
    counts = sg.stats(steps[0])
    # The recorded noise function reads the step count, so its Python has to run.
    assert counts.replays - counts.followed >= 3 or name == "GradientNoise"


@pytest.mark.parametrize(("name", "expected"), RECORDED["signatures"].items())
def test_arguments_have_chainers_order_and_defaults(name, expected):
    assert record.signature(sg, name)[: len(expected)] == expected
    optimizer = getattr(sg.optimizers, name)(*range(1, len(expected) + 1))
    assert [getattr(optimizer, key) for key, _ in expected] == list(range(1, len(expected) + 1))
    rule = type(optimizer.create_update_rule())()
    assert [[key, getattr(rule.hyperparam, key)] for key, _ in expected] == expected
