import numpy as np
import pytest
import scipy.special

import staticgraph as sg
from staticgraph import x as X

RANDOM = np.random.default_rng(0)
A, B = RANDOM.uniform(0.1, 0.9, (2, 3, 4))
IMAGES, FILTERS = RANDOM.normal(size=(2, 3, 4, 4)), RANDOM.normal(size=(5, 3, 4, 4))

# Each runs on NumPy and on staticgraph.x.
LIKE_NUMPY = {
    "arithmetic": lambda xp, a, b: (2 - a) * b / (a + 1) ** 2 + xp.negative(a) % 3,
    "named": lambda xp, a, b: xp.divide(xp.add(a, 1), xp.subtract(2, xp.multiply(a, b))),
    "curves": lambda xp, a, b: xp.exp(a) + xp.log(b) * xp.tanh(a) - xp.sqrt(xp.square(b)),
    "angles": lambda xp, a, b: xp.sin(a) * xp.arccos(b) + xp.tan(a) * xp.cosh(b),
    "choices": lambda xp, a, b: xp.where(a > b, a, 0) + xp.maximum(a, b) * xp.minimum(0.5, b),
    "clip": lambda xp, a, b: xp.clip(a, 0.3, 0.6) * xp.clip(b, None, 0.5),
    "products": lambda xp, a, b: xp.dot(a, b.T) @ a.dot(b[0]) * xp.dot(a[0], b[1]),
    "reductions": lambda xp, a, b: xp.sum(a, 1) + xp.mean(b) * xp.var(a, 1) + xp.amax(b, -1),
    "joins": lambda xp, a, b: xp.stack(xp.split(xp.concatenate([a, b], 1), 2, 1), 1),
    "shapes": lambda xp, a, b: xp.squeeze(xp.expand_dims(xp.reshape(a * b, (2, 6)), 0)).T,
    "broadcast": lambda xp, a, b: xp.transpose(xp.broadcast_to(a + b, (2, 3, 4)), (1, 0, 2)),
    "lookups": lambda xp, a, b: xp.take(a, xp.argmax(b, 1), 1) + b[:, [0, 0, -1]],
    "mask": lambda xp, a, b: a[a < b] * b.min(),
}


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_values_are_numpy_s_and_gradients_are_finite_differences(name, device):
    function, step = LIKE_NUMPY[name], 1e-6 * RANDOM.normal(size=A.shape)
    a, b = (X.array(array, device=device).require_grad() for array in (A, B))
    y = function(X, a, b)
    assert type(y) is X.ndarray and y.device.name == device
    np.testing.assert_allclose(X.to_numpy(y), function(np, A, B))
    y.backward()
    change = function(np, A + step, B + step).sum() - function(np, A - step, B - step).sum()
    assert (X.to_numpy(a.grad + b.grad) * step).sum() == pytest.approx(change / 2, 1e-5)


def test_network_functions(device):
    with X.using_device(device):
        a, b, images, filters = map(X.array, (A, B, IMAGES, FILTERS))
        mean, var = X.zeros(4, "d"), X.ones(4, "d")
        labels = X.array([1, 0, 3])
    log_p = scipy.special.log_softmax(A, 1)
    pairs = [
        (X.log_softmax(a), log_p),
        (X.logsumexp(a, 0, keepdims=True), scipy.special.logsumexp(A, 0, keepdims=True)),
        (X.softmax_cross_entropy(a, labels), -log_p[[0, 1, 2], [1, 0, 3]]),
        (X.relu(a - b) + X.sigmoid(a), np.maximum(A - B, 0) + scipy.special.expit(A)),
        (X.linear(a, b, a[:, 0]), A @ B.T + A[:, 0]),
        (X.conv(images, filters)[..., 0, 0], np.einsum("nchw,ochw->no", IMAGES, FILTERS)),
        (X.max_pool(images, 3)[..., 0, 0], IMAGES[..., :3, :3].max((2, 3))),
        (X.average_pool(images, 2, pad=1)[..., 0, 0], IMAGES[..., 0, 0]),
        (X.average_pool(images, 2, None, 1, "zero")[..., 0, 0], IMAGES[..., 0, 0] / 4),
        (X.batch_norm(a, b[0], b[1], mean, var, 0), (A - A.mean(0)) / A.std(0) * B[0] + B[1]),
        (mean, 0.1 * A.mean(0)),
    ]
    for got, expected in pairs:
        assert type(got) is X.ndarray and got.device.name == device
        np.testing.assert_allclose(X.to_numpy(got), expected)


def test_creation_and_promotion():
    integers = X.arange(3)
    made = [
        (X.zeros((1, 2)), "f4", [[0, 0]]), (X.full(1, 7), "i4", [7]), (integers, "i4", [0, 1, 2]),
        (X.ones_like(integers), "i4", [1, 1, 1]), (X.array([1.5]), "f8", [1.5]),
        (X.linspace(0, 1, 3), "f4", [0, 0.5, 1]), (X.eye(1, 2, 1), "f8", [[0, 1]]),
        (integers / 2, "f4", [0, 0.5, 1]), (integers * X.ones(3, "f2"), "f2", [0, 1, 2]),
        (X.ones(1) + np.ones(1), "f8", [2]), (np.ones(1, "f") - X.ones(1), "f4", [0]),
        ((integers > 0).sum(), "i8", 2), (X.add(1, 2.5), "f4", 3.5),
        (X.isinf(X.array([-np.inf, 1])) | X.isnan(X.array([0, 1.0])), "?", [True, False]),
    ]  # fmt: skip
    assert [(a.dtype, a.tolist()) for a, _, _ in made] == [(np.dtype(d), v) for _, d, v in made]


def test_random_arrays_follow_the_seed(device):
    draws = []
    for place in ("native", device):
        sg.seed(3)
        draws.append([X.random.normal(5, 2, 4000, place), X.random.uniform(1, 3, 4000, place)])
    np.testing.assert_allclose(np.array(draws[0]), np.array(draws[1]))
    normal, uniform = np.array(draws[0])
    assert (normal.mean(), normal.std()) == pytest.approx((5, 2), abs=0.1)
    assert (uniform.min(), uniform.max()) == pytest.approx((1, 3), abs=0.01)


def test_gradients_accumulate_stop_and_nest():
    a = X.array([2.0]).require_grad()
    for _ in range(2):
        (a * a.as_grad_stopped()).backward()
    assert a.grad.tolist() == [4] and not a.grad.is_backprop_required()
    a.cleargrad()
    (slope,) = X.grad([a**3], [a], enable_double_backprop=True)
    assert a.grad is None and not slope.is_grad_required()
    slope.backward()
    assert a.grad.tolist() == [12]
    with X.no_backprop_mode():
        assert not X.is_backprop_required()
        constant = a * 2
    with pytest.raises(ValueError, match="nothing to differentiate"):
        constant.backward()


def test_in_place_changes_reach_shared_memory_but_never_the_graph():
    a = X.ones(2).require_grad()
    view = a.as_grad_stopped()
    view -= 0.25
    view[0] = 5
    assert a.tolist() == [5, 0.75]
    with pytest.raises(ValueError, match="in place"):
        a += 1


def test_devices_are_kept_apart_and_gradients_cross(device):
    a = X.ones(2).require_grad()
    there = a.to_device(device)
    with pytest.raises(TypeError, match=f"(?s)one device.*{device}"):
        a + there
    (there * 3).backward()
    assert (a.grad.device, a.grad.tolist()) == (X.get_device("native", 0), [3, 3])
    with sg.using_device(device):
        assert X.zeros(1).device == X.get_default_device() == there.device
    assert X.zeros(1).device.name == "native:0"


def test_other_functions_fall_back_but_do_not_lose_gradients(device):
    a = X.array([3.0, 1, 2], device=device)
    result = X.sort(a)
    assert (result.device.name, result.tolist()) == (device, [1, 2, 3])
    assert X.median(a).item() == 2
    with pytest.raises(TypeError, match="sort has no gradient"):
        X.sort(a.require_grad())
    assert not hasattr(X, "no_such_function")


def test_links_take_these_arrays():
    link, a = sg.links.Linear(4, 2), X.array(A, "f").require_grad()
    sg.functions.sum(link(a)).backward()
    np.testing.assert_allclose(link.W.grad[0], A.sum(0), 1e-6)
    np.testing.assert_allclose(a.grad[0], link.W.array.sum(0), 1e-6)
    assert sg.backend.from_chx(sg.backend.to_chx([A]))[0] is A


def test_a_training_step_compiles(device):
    def step(w, inputs, labels):
        loss = X.softmax_cross_entropy(X.tanh(inputs @ w), labels).mean()
        w.cleargrad()
        loss.backward()
        values = w.as_grad_stopped()
        values -= 0.5 * w.grad
        return loss

    compiled, results = sg.static_graph(step), []
    for function in (step, compiled):
        with X.using_device(device):
            w, inputs, labels = X.array(B.T).require_grad(), X.array(A), X.array([2, 0, 1])
        losses = [function(w, inputs, labels) for _ in range(6)]
        assert {(type(loss), loss.device.name) for loss in losses} == {(X.ndarray, device)}
        results.append([*map(float, losses), *w.ravel().tolist()])
    np.testing.assert_allclose(*results)
    stats = sg.stats(compiled)
    assert stats.fallbacks == 0 and stats.replays - stats.followed >= 2
