"""Ordinary ways to arrange a model and its optimizers, in eager mode and compiled."""

import copy
import gc
import weakref

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.links as L
from staticgraph import optimizer_hooks as hooks
from staticgraph.optimizers import SGD, AdamW, MomentumSGD
from staticgraph.serializers import NpzDeserializer
from staticgraph.serializers.table import collect

X = np.ones((1, 1), np.float32)


def layer():
    return L.Linear(1, 1, nobias=True, initialW=0)


def pair():
    return sg.Chain(a=layer(), b=layer())


def weights(model):
    return pytest.approx([param.item() for param in model.params()], rel=1e-5)


@pytest.fixture(params=["eager", "compiled"])
def train(request):
    """Return a function that takes steps in which each use of a weight has the gradient 1."""

    def step(optimizer, model, x):
        optimizer.update(lambda: (model.a(x) + model.b(x)).sum())

    step = step if request.param == "eager" else sg.static_graph(step)

    def train(optimizer, count=5, model=None):
        for _ in range(count):
            step(optimizer, model or optimizer.target, X)

    yield train
    assert request.param == "eager" or sg.stats(step).replays > sg.stats(step).followed


def test_tied_weights_step_once(train):
    optimizer = SGD(1).setup(model := pair())
    optimizer.add_hook(hooks.GradientClipping(1))
    train(optimizer)
    assert weights(model) == [-5 * 0.5**0.5] * 2
    model.a.W.array[...] = 0
    model.b.W = model.a.W
    train(optimizer)
    assert weights(model) == [-5, -5]


def test_disabling_holds_from_before_setup_until_it_is_undone(train):
    (model := pair()).a.disable_update()
    for expected in [0, -2.5], [0, -5]:
        (optimizer := SGD(1).setup(model)).add_hook(hooks.GradientClipping(0.5))
        train(optimizer)
        assert weights(model) == expected
    optimizer.remove_hook("GradientClipping")
    model.enable_update()
    train(optimizer)
    assert weights(model) == [-5, -10]


def test_a_replaced_head_trains_and_a_removed_rule_stays_away(train):
    train(optimizer := SGD(1).setup(model := pair()))
    model.b, model.a.W.update_rule = layer(), None
    train(optimizer, 7)
    assert weights(model) == [-5, -7]
    model.a = layer()
    train(optimizer)
    assert weights(model) == [-5, -12]


def test_a_replaced_head_resumes_with_its_state_or_from_a_file_without():
    def build():
        optimizer = MomentumSGD().setup(model := pair())
        model.b = layer()
        return optimizer

    saved = build()
    saved.update(lambda: saved.target.b(X).sum())
    NpzDeserializer(table := collect(saved)).load(loaded := build())
    assert loaded.target.b.W.update_rule.state["v"] == np.float32(-0.01)
    NpzDeserializer({k: x for k, x in table.items() if k[:2] != "b/"}).load(loaded := build())
    assert (loaded.t, loaded.target.b.W.update_rule.t) == (1, 0)


def test_each_optimizer_of_a_parameter_keeps_its_own_rule(train):
    model = pair()
    whole, part = MomentumSGD(1, 1).setup(model), SGD(0.1).setup(model.b)
    for _ in range(6):
        train(whole, 1)
        train(part, 1, model)
    assert weights(model) == [-21, -21.6] and collect(whole)["b/W/v"] == -6
    clone = copy.deepcopy(whole)
    model.b.disable_update()
    train(whole, 1), train(clone, 1)
    assert weights(model) == [-28, -21.6] and weights(clone.target) == [-28, -28.6]


def test_a_replaced_optimizer_is_freed_with_its_state():
    rule = weakref.ref(MomentumSGD().setup(model := layer()).target.W.update_rule)
    SGD().setup(model)
    gc.collect()
    assert rule() is None


@pytest.mark.parametrize("is_on_rule", [False, True])
@pytest.mark.parametrize(
    "hook",
    [
        hooks.GradientClipping(0.1), hooks.GradientHardClipping(-0.1, 0.1), hooks.Lasso(0.5),
        hooks.GradientLARS(weight_decay=0.1), hooks.GradientNoise(0.1), hooks.WeightDecay(0.5),
    ],
    ids=lambda hook: hook.name,
)  # fmt: skip
def test_a_loss_scale_does_not_change_what_a_hook_does(hook, is_on_rule):
    def result(scale):
        sg.seed(0)
        optimizer = SGD(1).setup(model := L.Linear(1, 1, nobias=True, initialW=2))
        is_for_rule = is_on_rule and hook.name != "GradientClipping"
        (model.W.update_rule if is_for_rule else optimizer).add_hook(hook)
        optimizer.loss_scaling(scale=scale)
        optimizer.update(lambda: model(X).sum())
        return model.W.item()

    assert result(1024) == pytest.approx(result(1), abs=1e-6) and result(1) != 1


def test_groups_follow_the_rate_and_overlap(train):
    optimizer = MomentumSGD(1, 0.9).setup(model := pair())
    group = optimizer.add_group(model.b, lr=0.1)
    optimizer.add_group(model, momentum=0)
    train(optimizer)
    optimizer.lr = 2
    train(optimizer)
    assert weights(model) == [-15, -1.5] and (group.lr, group.lr_scale) == (0.2, 0.1)
    group.lr_scale = 0.5
    train(optimizer)
    assert weights(model) == [-25, -6.5]


def test_mistaken_settings_are_refused():
    optimizer = AdamW(lr=0.1).setup(model := pair())
    with pytest.raises(TypeError, match="no such setting"):
        optimizer.add_group(model.a, weight_decay_rate=0)
    with pytest.raises(ValueError, match="something else"):
        optimizer.add_group(layer(), lr=1)
    with pytest.raises(AttributeError, match="set weight_decay"):
        optimizer.weight_decay_rate = 0.1
    with pytest.raises(TypeError, match="not both"):
        AdamW(lr=0.1, weight_decay_rate=0.1)


def test_a_step_that_has_replayed_sees_a_second_optimizer(train):
    train(first := SGD(1).setup(model := pair()))
    SGD(0.001).setup(model)
    train(first)
    assert weights(model) == [-10, -10]
