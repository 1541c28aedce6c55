"""What `static_graph` has to get right when arrays are on a GPU."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from tests.cuda.backends import to_host

pytestmark = pytest.mark.filterwarnings("error")


def trainer(device, decorate, method=sg.optimizers.Adam):
    np.random.seed(0)
    sg.seed(0)
    model = sg.Sequential(L.Linear(6, 9), L.BatchNormalization(9), F.dropout, L.Linear(9, 3))
    model.to_device(device)
    optimizer = method().setup(model)
    optimizer.add_hook(sg.optimizer_hooks.GradientClipping(0.5))

    def step(x, t):
        model.cleargrads()
        loss = F.softmax_cross_entropy(model(x), t)
        loss.backward()
        optimizer.update()
        return loss

    return model, optimizer, decorate(step)


def batch(device, seed):
    rng = np.random.default_rng(seed)
    return sg.get_device(device).send([rng.random((8, 6), "f"), rng.integers(0, 3, 8, "i")])


def losses(optimizer, step, device):
    found = []
    for seed in range(12):
        optimizer.alpha = 0.01 / (1 + seed)
        found.append(float(step(*batch(device, seed)).array))
    return found


def test_a_step_replays_with_dropout_and_a_changing_rate(backend):
    _, optimizer, step = trainer(backend.device, sg.static_graph)
    actual = losses(optimizer, step, backend.device)
    np.testing.assert_allclose(actual, losses(*trainer(-1, lambda f: f)[1:], -1), 1e-4)
    stats = sg.stats(step)
    sg.explain(step)
    assert stats.replays - stats.followed >= 8
    assert optimizer.t == 12


def test_a_bad_label_raises_as_in_eager_mode(backend):
    model, optimizer, step = trainer(backend.device, sg.static_graph)
    losses(optimizer, step, backend.device)
    before, (x, t) = to_host(model[0].W.array).copy(), batch(backend.device, 0)
    t[3] = 7
    with pytest.raises(IndexError, match="7 is out of range"):
        step(x, t)
    np.testing.assert_array_equal(to_host(model[0].W.array), before)
    assert optimizer.t == 12


def test_one_function_serves_both_devices(gpu):
    function = sg.static_graph(lambda x: F.tanh(x) * 2)
    for xp in [np, gpu.xp] * 4:
        x = sg.Variable(xp.ones(3, "f"))
        F.sum(function(x)).backward()
        assert type(x.grad) is xp.ndarray
        np.testing.assert_allclose(to_host(x.grad), 2 / np.cosh(1) ** 2, 1e-5)
    assert sg.stats(function).traces == 2


def test_pending_values_know_their_device(gpu):
    cupy = gpu.xp

    @sg.static_graph
    def function(x):
        y = F.relu(x)[1:]
        assert y.xp is cupy and y.device == sg.get_device(0)
        return y + y.xp.ones(2, "f"), cupy.exp(y.array), y.array.sum() * 2, x.array * cupy.ones(3)

    for value in range(4):
        y, *rest = function(sg.Variable(cupy.full(3, value, "f")))
        assert all(type(array) is cupy.ndarray for array in (y.array, *rest))
        expected = [2 * value + 2, 2 * np.exp(value), 4 * value, 3 * value]
        np.testing.assert_allclose([float(a.sum()) for a in (y.array, *rest)], expected, 1e-5)


OPTIMIZERS = [
    name
    for name, value in vars(sg.optimizers).items()
    if isinstance(value, type) and issubclass(value, sg.Optimizer)
]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_take_the_steps_that_they_take_on_a_cpu(gpu, name):
    found = []
    for device, decorate in (-1, lambda f: f), (0, lambda f: f), (0, sg.static_graph):
        model, _, step = trainer(device, decorate, getattr(sg.optimizers, name))
        for seed in range(4):
            step(*batch(device, seed))
        found.append(to_host(model[-1].W.array))
    np.testing.assert_allclose(found[1:], [found[0]] * 2, 1e-3, 1e-5)


def test_a_value_and_its_gradient_cross_between_devices(gpu):
    function = sg.static_graph(lambda x: F.copy(F.copy(x * 2, 0) ** 2, -1) + x)
    for value in range(4):
        x = sg.Variable(np.full(3, value, "f"))
        y = function(x)
        F.sum(y).backward()
        assert type(y.array) is type(x.grad) is np.ndarray
        np.testing.assert_array_equal(x.grad, 8 * value + 1)
