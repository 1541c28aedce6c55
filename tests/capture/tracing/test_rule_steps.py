"""A followed call appends a built-in rule's remembered step, which must be the step itself."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.optimizers.adam import AdamRule
from tests.capture.kit import batches, mlp

OPTIMIZERS = [
    "SGD", "MomentumSGD", "NesterovAG", "AdaDelta", "RMSprop", "RMSpropGraves", "MSVAG",
    "Adam", "AMSBound",
]  # fmt: skip


def followed_training(jit, optimizer, between=lambda index, model: None, steps=24):
    np.random.seed(0)
    with sg.using_config("dtype", np.float64):  # Many steps magnify rounding.
        model, calls = mlp(sg)(), []
    optimizer.setup(model)

    @jit
    def step(x):
        calls.append(None)
        optimizer.update(lambda: F.sum(F.square(model(x))))

    for index, x in enumerate(batches(steps)):
        between(index, model)
        step(x.astype(np.float64))
    return step, np.concatenate([param.array.ravel() for param in model.params()])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_followed_updates_match_eager_ones_with_one_schedule(name):
    make = getattr(sg.optimizers, name)
    step, got = followed_training(sg.static_graph, make())
    np.testing.assert_allclose(got, followed_training(lambda f: f, make())[1], 1e-3, 1e-4)
    assert (sg.stats(step).traces, sg.stats(step).followed) == (1, 23)


def test_a_remembered_step_sees_changed_settings():
    def train(jit):
        optimizer = sg.optimizers.RMSprop(eps=0.1)

        def between(index, model):
            optimizer.lr *= 0.95
            optimizer.eps_inside_sqrt = index % 5 == 0
            if index == 18:
                model.l1.W.update_rule.hyperparam.lr = 0.05
            model.l1.b.update_rule.enabled = index != 21

        return followed_training(jit, optimizer, between)[1]

    np.testing.assert_allclose(train(sg.static_graph), train(lambda f: f), 1e-3, 1e-4)


def test_only_a_users_rule_runs_on_every_call(monkeypatch):
    class Rule(AdamRule):
        pass

    class Optimizer(sg.optimizers.Adam):
        def create_update_rule(self):
            return Rule(self.hyperparam)

    runs, original = [], AdamRule._step
    monkeypatch.setattr(AdamRule, "_step", lambda *args: runs.append(None) or original(*args))
    followed_training(sg.static_graph, Optimizer())
    every_time = len(runs)
    runs.clear()
    followed_training(sg.static_graph, sg.optimizers.Adam())
    assert len(runs) < every_time == 24 * len(list(mlp(sg)().params()))
