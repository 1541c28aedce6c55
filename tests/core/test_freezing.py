import copy
import weakref

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import optimizer_hooks as hooks

X = np.random.RandomState(0).randn(5, 4).astype(np.float32)
WAYS = pytest.mark.parametrize("jit", [lambda f: f, sg.static_graph], ids=["eager", "static"])


def network():
    np.random.seed(0)
    return sg.Sequential(L.Linear(4, 6), F.tanh, L.Linear(6, 3))


def loss_of(model):
    return F.sum(F.sin(model(X)))


@WAYS
@pytest.mark.parametrize(
    "hook",
    [hooks.WeightDecay(0.1), hooks.Lasso(0.1), hooks.GradientClipping(0.5), hooks.GradientLARS()],
    ids=lambda hook: hook.name,
)
def test_the_rest_trains_as_if_it_were_the_whole_model(jit, hook):
    model, other = network(), network()
    optimizer = sg.optimizers.AdamW(0.01, weight_decay_rate=0.1).setup(model)
    alone = sg.optimizers.AdamW(0.01, weight_decay_rate=0.1).setup(other[2])
    optimizer.add_hook(hook)
    alone.add_hook(hook)
    assert model[0].freeze() is model[0]
    step = jit(lambda: optimizer.update(loss_of, model))
    for _ in range(4):
        step()
        alone.update(loss_of, other)
    np.testing.assert_array_equal(model[0].W.array, other[0].W.array)
    np.testing.assert_allclose(model[2].W.array, other[2].W.array, 1e-4, 1e-6)
    assert model[0].W.grad is None
    assert (model[0].W.update_rule.t, model[0].W.update_rule.state) == (0, None)


def test_an_earlier_gradient_takes_no_part_in_an_update():
    model, other = network(), network()
    for each, target in (model, model), (other, other[2]):
        loss_of(each).backward()
        optimizer = sg.optimizers.SGD(1).setup(target)
        optimizer.add_hook(hooks.GradientClipping(0.1))
        each[0].W.requires_grad = each[0].b.requires_grad = each is other
        optimizer.update()
    for mine, theirs in zip(model.params(), other.params(), strict=True):
        np.testing.assert_array_equal(mine.array, theirs.array)


@WAYS
@pytest.mark.parametrize("in_forward", [False, True])
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_gradient_is_required_in_both_passes(jit, in_forward, in_backward):
    model, expected = network(), network()
    loss_of(expected).backward()
    forward, weight = jit(lambda: loss_of(model)), model[2].W
    for _ in range(3):
        model.cleargrads()
        weight.requires_grad = in_forward
        loss = forward()
        weight.requires_grad = not in_backward
        weight.requires_grad = in_backward
        loss.backward()
        np.testing.assert_allclose(model[0].W.grad, expected[0].W.grad, 1e-4, 1e-6)
        if in_forward and in_backward:
            np.testing.assert_allclose(weight.grad, expected[2].W.grad, 1e-4, 1e-6)
        else:
            assert weight.grad is None


def test_backward_stops_at_a_frozen_trunk_which_saves_nothing():
    class Count(sg.FunctionHook):
        steps = 0

        def backward_preprocess(self, function, in_data, out_grad):
            self.steps += 1

    model = network()
    model[0].freeze()
    hidden = model[0](X)
    gone, loss = weakref.ref(hidden.array), F.sum(model[2](F.sin(hidden)))
    del hidden
    assert gone() is None
    with Count() as frozen:
        loss.backward()
    with Count() as head_alone:
        F.sum(model[2](np.ones((5, 6), np.float32))).backward()
    assert frozen.steps == head_alone.steps > 0


def test_a_compiled_step_has_no_products_for_what_is_frozen(capsys):
    counts = []
    for model in network(), network():
        model[0].W.requires_grad = model[0].b.requires_grad = not counts
        step = sg.static_graph(sg.optimizers.SGD().setup(model).update)
        step(loss_of, model)
        sg.explain(step)
        counts.append(capsys.readouterr().out.count("= contract"))
    assert counts == [5, 3]


def test_zerograds_and_copies():
    model = network()
    model[0].freeze()
    model.zerograds()
    assert model[0].W.grad is None and not model[2].W.grad.any()
    for clone in copy.deepcopy(model), model.copy("share"), model.copy("init"):
        assert [param.requires_grad for param in clone.params()] == [False, False, True, True]
    assert all(param.requires_grad for param in model.unfreeze().params())


def test_a_parameter_stays_frozen_when_it_gets_its_size():
    layer = L.Linear(None, 2).freeze()
    assert not layer(X).requires_grad


def test_the_flag_is_a_boolean():
    with pytest.raises(TypeError, match="True or False"):
        L.Linear(2, 2).W.requires_grad = "False"
