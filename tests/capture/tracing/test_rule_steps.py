"""A followed call appends a built-in rule's remembered step, which must be the step itself."""

from unittest import mock

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.core.scalars import Counter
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

    runs, original = [], Counter.operand  # Each step asks once. A patched `_step` would always run.
    monkeypatch.setattr("staticgraph.support.patches.compare", lambda classes: None)  # No fallback.
    monkeypatch.setattr(Counter, "operand", lambda self: runs.append(None) or original(self))
    followed_training(sg.static_graph, Optimizer())
    every_time = len(runs)
    runs.clear()
    followed_training(sg.static_graph, sg.optimizers.Adam())
    assert len(runs) < every_time == 24 * len(list(mlp(sg)().params()))


def sgd_step(jit, around_update=lambda optimizer: optimizer.update(), lr=0.1):
    """Return a link, and a function that takes followed steps and gives the weights."""
    np.random.seed(0)
    link, calls = sg.links.Linear(3, 2), []
    optimizer = sg.optimizers.SGD(lr).setup(link)

    @jit
    def step(x):
        calls.append(None)
        link.cleargrads()
        F.sum(F.tanh(link(x))).backward()
        around_update(optimizer)

    def train(steps=14):
        for _ in range(steps):
            step(np.full((2, 3), 0.3, np.float32))
        return link.W.array.copy()

    return link, train


def ascend(data, grad):
    data += 0.1 * grad


PATCHES = {
    "class": lambda rule: (type(rule), "_step", lambda self, *arrays: ascend(*arrays)),
    "instance": lambda rule: (rule, "_step", ascend),
    "settings": lambda rule: (type(rule.hyperparam), "operand", lambda self, name: -0.2),
}


@pytest.mark.parametrize("where", PATCHES)
def test_a_remembered_step_gives_way_to_a_patch_and_does_not_outlast_it(where):
    def observe(jit):
        link, train = sgd_step(jit)
        before = train()
        with mock.patch.object(*PATCHES[where](link.W.update_rule)):
            during = train()
        return before, during, train()

    np.testing.assert_allclose(observe(sg.static_graph), observe(lambda f: f), 1e-4, 1e-5)


@pytest.mark.filterwarnings("ignore::staticgraph.FallbackWarning")
def test_a_remembered_step_obeys_the_error_state():
    state = {"under": "ignore"}

    def update_twice(optimizer):
        optimizer.update()
        with np.errstate(**state):
            optimizer.update()

    _, train = sgd_step(sg.static_graph, update_twice, lr=1e-44)
    train()
    state["under"] = "raise"
    for _ in range(4):  # A call that attempts a proof runs the step anyway.
        with pytest.raises(FloatingPointError):
            train(1)


def test_a_setting_that_numpy_has_read_is_not_taken_for_written():
    def log_and_update(optimizer):
        np.log10(optimizer.hyperparam.operand("lr"))
        optimizer.update()

    got, expected = [sgd_step(jit, log_and_update)[1]() for jit in (sg.static_graph, lambda f: f)]
    np.testing.assert_allclose(got, expected, 1e-4, 1e-5)
