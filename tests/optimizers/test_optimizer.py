import copy
import pickle

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.core.optimizer import Hyperparameter


def prepared(optimizer, dtype=np.float32):
    link = sg.Link()
    with link.init_scope():
        link.p = sg.Parameter(np.ones(2, dtype))
    link.p.grad = np.ones(2, dtype)
    return link.p, optimizer.setup(link)


def test_a_hyperparameter_falls_back_to_its_parent():
    parent = Hyperparameter()
    child = Hyperparameter(parent)
    parent.a, parent.b, child.b = 1, 2, 3
    for clone in (child, copy.copy(child), pickle.loads(pickle.dumps(child))):
        assert clone.get_dict() == {"a": 1, "b": 3}
    del child.b
    assert child.b == 2 and not hasattr(child, "c")


def test_hooks_run_in_order_around_the_update():
    (p, optimizer), log = prepared(sg.optimizers.SGD(0.5)), []
    optimizer.add_hook(lambda _: log.append(("post", p.array[0])), "a", timing="post")
    optimizer.add_hook(lambda _: log.append(("pre", p.array[0])), "b")
    with pytest.raises(KeyError):
        optimizer.add_hook(print, "a")
    optimizer.update()
    assert log == [("pre", 1), ("post", 0.5)]


def test_a_disabled_rule_counts_no_steps():
    p, optimizer = prepared(sg.optimizers.Adam())
    p.update_rule.enabled = False
    with pytest.raises(RuntimeError, match="before the first update"):
        _ = optimizer.lr
    optimizer.update()
    assert (optimizer.t, p.update_rule.t, p.array[0]) == (1, 0, 1)


def test_state_is_saved_under_chainers_keys_and_resumes(tmp_path):
    (p, first), (q, second) = prepared(sg.optimizers.Adam(0.1)), prepared(sg.optimizers.Adam(0.1))
    first.update()
    sg.serializers.save_npz(tmp_path / "state", first)
    with np.load(tmp_path / "state") as file:
        assert sorted(file) == ["epoch", "p/m", "p/t", "p/v", "t"]
    sg.serializers.load_npz(tmp_path / "state", second)
    q.array[...] = p.array
    for optimizer in (first, second):
        optimizer.update(lambda link: sg.functions.sum(link.p * 3), optimizer.target)
    np.testing.assert_array_equal(q.array, p.array)


def test_small_steps_add_up_in_a_float32_copy():
    p, optimizer = prepared(sg.optimizers.SGD(1e-4), np.float16)
    optimizer.use_fp32_update()
    for _ in range(100):
        optimizer.update()
    np.testing.assert_allclose(p.array, 0.99, atol=1e-3)


def test_an_adaptive_loss_scale_skips_an_overflow():
    p, optimizer = prepared(sg.optimizers.SGD(0.25))
    optimizer.loss_scaling()
    for _ in range(2):
        optimizer.update(lambda: sg.functions.sum(p))
    with pytest.warns(UserWarning, match="not finite"):
        optimizer.update(lambda: sg.functions.sum(p * np.inf))
    assert p.array[0] == 0.5 and optimizer._loss_scale == 2


each_mode = pytest.mark.parametrize(
    "decorate", [lambda step: step, sg.static_graph], ids=["eager", "static"]
)


@each_mode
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


@each_mode
def test_a_link_with_updates_disabled_stands_still(decorate):
    model = sg.Chain(
        frozen=sg.links.Linear(1, 1, initialW=1), free=sg.links.Linear(1, 1, initialW=1)
    )
    optimizer, x = sg.optimizers.SGD(0.25).setup(model), np.ones((1, 1), "f")
    step = decorate(
        lambda: optimizer.update(lambda: sg.functions.sum(model.frozen(x) + model.free(x)))
    )

    def weights_after_four_steps():
        for _ in range(4):
            step()
        return model.frozen.W.array.item(), model.free.W.array.item()

    model.frozen.disable_update()
    assert (model.frozen.update_enabled, model.update_enabled) == (False, True)
    assert weights_after_four_steps() == (1, 0)
    model.enable_update()
    assert weights_after_four_steps() == (0, -1)


@each_mode
@pytest.mark.parametrize("scale", [None, 1024])
def test_weight_decay_is_the_same_at_any_loss_scale(decorate, scale):
    p, optimizer = prepared(sg.optimizers.SGD(0.5))
    optimizer.add_hook(sg.optimizer_hooks.WeightDecay(1))
    if scale:
        optimizer.set_loss_scale(scale)
    step = decorate(lambda: optimizer.update(lambda: sg.functions.sum(p)))
    for _ in range(4):
        step()
    assert p.array.tolist() == [-0.875] * 2  # Each step halves the distance to -1.


@pytest.mark.parametrize("clears", [True, False])
def test_use_cleargrads_chooses_what_the_loss_is_added_to(clears):
    (p, optimizer), seen = prepared(sg.optimizers.SGD(0.5)), []
    optimizer.use_cleargrads(clears)

    class Spy(sg.Function):
        def forward(self, inputs):
            return inputs

        def backward(self, inputs, grads):
            seen.append(None if p.grad is None else p.grad.tolist())
            return grads

    optimizer.update(lambda: sg.functions.sum(Spy()(p)))
    assert seen == [None if clears else [0, 0]] and p.array.tolist() == [0.5, 0.5]


def test_count_params_counts_elements_and_skips_unsized_parameters():
    model = sg.Chain(a=sg.links.Linear(3, 4), b=sg.links.Linear(4, 2, nobias=True))
    assert model.count_params() == 3 * 4 + 4 + 4 * 2
    with pytest.warns(UserWarning, match="/W: not counted"):
        assert sg.links.Linear(None, 5).count_params() == 5


def test_a_subclass_of_a_built_in_optimizer_is_an_ordinary_class():
    class Patient(sg.optimizers.MomentumSGD):
        note: str = "no hyperparameter"

        def __init__(self, rate):
            super().__init__(rate, momentum=0.5)

    p, optimizer = prepared(Patient(0.25))
    assert optimizer.hyperparam.get_dict() == {"lr": 0.25, "momentum": 0.5}
    assert copy.deepcopy(optimizer).lr == 0.25 and {optimizer} != {Patient(0.25)}
    optimizer.update(), optimizer.update()
    assert p.array[0] == 1 - 0.25 - 0.375


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [("Adam", "beta1", 1), ("Adam", "beta2", 1.5), ("AdaBound", "gamma", 0), ("MSVAG", "beta", 1)],
)
@pytest.mark.parametrize("wrap", [lambda step: step, sg.static_graph])
def test_settings_for_which_the_update_is_undefined_are_refused(kind, name, value, wrap):
    kind, link = getattr(sg.optimizers, kind), sg.links.Linear(2, 2)

    @wrap
    def step(optimizer):
        optimizer.update(lambda: sg.functions.sum(link(np.ones((1, 2), np.float32))))

    before, optimizer = link.W.array.copy(), kind(**{name: value}).setup(link)
    for _ in range(3):
        with pytest.raises(ValueError, match=f"{name} cannot be {value}"):
            step(optimizer)
    np.testing.assert_array_equal(link.W.array, before)
    step(optimizer := kind().setup(link))
    for holder in (optimizer, link.W.update_rule.hyperparam, copy.deepcopy(optimizer)):
        with pytest.raises(ValueError, match=f"{name} cannot be {value}"):
            setattr(holder, name, value)
        assert getattr(holder, name) == getattr(kind(), name)


@pytest.mark.parametrize("wrap", [lambda step: step, sg.static_graph])
def test_noise_of_negative_variance_is_refused(wrap):
    link, hook = sg.Link(), sg.optimizer_hooks.GradientNoise(0.1)
    link.add_param("a", 3, initializer=0)
    optimizer = sg.optimizers.SGD(1).setup(link)
    optimizer.add_hook(hook)
    step = wrap(lambda: optimizer.update(lambda: sg.functions.sum(link.a)))
    for _ in range(4):
        step()
    before, hook.eta = link.a.array.copy(), -0.1
    with pytest.raises(ValueError, match="eta cannot be -0.1"):
        step()
    np.testing.assert_array_equal(link.a.array, before)


@each_mode
def test_a_write_between_steps_reaches_the_float32_copy(decorate):
    p, optimizer = prepared(sg.optimizers.SGD(1e-4), np.float16)
    optimizer.use_fp32_update()
    step = decorate(lambda: optimizer.update(lambda: sg.functions.sum(p)))
    for _ in range(5):
        step()
    p.array[...] = 2
    for _ in range(100):
        step()
    np.testing.assert_allclose(p.array, 1.99, atol=1e-3)
    assert decorate is not sg.static_graph or sg.stats(step).replays > 100
