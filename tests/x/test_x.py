import copy
import inspect
import pickle

import numpy as np
import pytest

import staticgraph as sg
from staticgraph import x as X
from staticgraph.support.tree import leaves, map_leaves

A, B = np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, 4))


def test_everything_public_has_a_name_and_a_docstring():
    members = [(name, getattr(X, name)) for name in X.__all__]
    members += [(name, getattr(X.random, name)) for name in X.random.__all__]
    for name, function in members:
        if inspect.isfunction(function):
            assert function.__doc__ and pickle.loads(pickle.dumps(function)) is function, name
    for kind in (X.ndarray, X.Device, X.Backend):
        methods = {k: v for k, v in vars(kind).items() if inspect.isfunction(v) and k[0] != "_"}
        assert [name for name, method in methods.items() if not method.__doc__] == []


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


def test_an_input_can_be_an_output_too():
    a = X.ones(1).require_grad()
    a.backward()
    X.backward([a, a * 2])
    assert (a.get_grad().item(), X.grad(a, a)[0].item()) == (4, 1)
    y = a * 3
    y.set_grad(X.full(1, 10.0))
    y.backward()
    assert a.grad.item() == 34


def test_a_result_is_never_its_operand_and_integers_are_never_tracked():
    a = X.ones(2)
    for result in (
        a.reshape(2),
        a.T,
        a.ravel(),
        a.squeeze(),
        X.broadcast_to(a, 2),
        a.clip(None, None),
    ):
        result.require_grad()
    assert not a.is_backprop_required()
    assert not a.require_grad().astype(int).is_backprop_required()
    with X.no_backprop_mode():
        assert not (a.T.is_backprop_required() or a.to_device("native:1").is_backprop_required())


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, X.copy, X.array, X.ascontiguousarray, X.ndarray.flatten, lambda a: +a,
     lambda a: a.take(0, 0), lambda a: a.clip(None, None), lambda a: a.to_device("native:1"),
     lambda a: X.full(a.shape, a), lambda a: a.as_grad_stopped(copy=True)],
)  # fmt: skip
def test_a_copy_has_memory_of_its_own(duplicate):
    a = X.array(A)
    duplicate(a.T).fill(0)
    assert a.tolist() == A.tolist() and a.T.copy().array.flags.c_contiguous


def test_an_array_without_axes_passes_for_a_number():
    best = X.array([1.0, 3.25, 2]).argmax()
    assert ("abc"[best], f"{X.array(3.25):.1f}", X.zeros(best).shape) == ("b", "3.2", (1,))
    assert 2 in X.eye(2) + 1 and None not in [best] and "one" not in X.ones(1)
    assert str(best) == f"{best}" == "array(1, shape=(), dtype=int64, device='native:0')"
    with pytest.raises(TypeError, match="integer"):
        range(X.array(1.0))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [(lambda a: a @ 2, sg.utils.type_check.InvalidType, "vectors and matrices"),
     (lambda a: a.__iadd__(X.ones((2, 2))), sg.utils.type_check.InvalidType, "cannot broadcast"),
     (lambda a: a.astype(int).__iadd__(a), TypeError, "cannot hold"),
     (lambda a: a + "1", TypeError, "unsupported"),
     (lambda a: a.astype(complex), TypeError, "holds"),
     (lambda a: X.zeros(2, str), TypeError, "holds"),
     (lambda a: X.zeros(-1), ValueError, "negative"),
     (lambda a: X.stack([]), ValueError, "no arrays"), (lambda a: a.take([2]), IndexError, "range"),
     (lambda a: X.expand_dims(a, (0, 0)), ValueError, "twice"),
     (lambda a: X.arange(2**31, 2**31 + 1), OverflowError, "dtype=int64"),
     (lambda a: X.random.uniform(dtype=int), TypeError, "floating"),
     (lambda a: X.random.normal(a, size=()), sg.utils.type_check.InvalidType, "cannot broadcast")],
)  # fmt: skip
@pytest.mark.parametrize("decorate", [lambda f: f, sg.static_graph])
def test_mistakes_are_named(mistake, error, message, decorate):
    with pytest.raises(error, match=message):
        decorate(mistake)(X.ones(2))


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


def test_second_gradients_cross_devices_and_each_gradient_stays_with_its_array(device):
    a, b = X.full(1, 2.0).require_grad(), X.ones(1, device=device).require_grad()
    ((a * a).to_device(device) + b).__pow__(2).backward(enable_double_backprop=True)
    assert [(g.device, g.item()) for g in (a.grad, b.grad)] == [(a.device, 40), (b.device, 10)]
    assert X.grad(a.grad, [a, b])[0].item() == 52
    for _ in range(2):
        (b * 2).backward()
    assert (b.grad.device, b.grad.item()) == (b.device, 14)
    assert pickle.loads(pickle.dumps(b.device)).backend == b.device.backend
    assert sg.cuda.to_cpu(b).tolist() == [1]


def test_other_functions_fall_back_but_do_not_lose_gradients(device):
    a = X.array([3.0, 1, 2], device=device)
    result = X.sort(a)
    assert (result.device.name, result.tolist()) == (device, [1, 2, 3])
    assert X.median(a).item() == 2
    with pytest.raises(TypeError, match="sort has no gradient"):
        X.sort(a.require_grad())
    with pytest.raises(TypeError, match="copyto has no gradient"):
        X.copyto(a, 0)
    assert X.argsort(a).tolist() == [1, 2, 0] and X.isfinite(a).all()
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


@pytest.mark.parametrize("loss_scale", [None, 8])
def test_an_optimizer_minimises_an_array(loss_scale):
    results = []
    for convert in (np.asarray, X.asarray):
        model = sg.links.Classifier(sg.links.Linear(4, 3, initialW=B))
        optimizer = sg.optimizers.SGD().setup(model)
        if loss_scale:
            optimizer.set_loss_scale(loss_scale)
        optimizer.update(model, convert(A.astype("f")), convert(np.arange(3)))
        results.append(model.predictor.W.array)
    np.testing.assert_array_equal(*results)


def accumulates(a):
    (a * a).backward()
    return a.grad


def makes_its_own_input(a):
    b = a.as_grad_stopped().require_grad()
    (slope,) = X.grad(X.sin(b), b, enable_double_backprop=True)
    return X.grad(slope, b)[0]


def crosses_devices(a):
    (slope,) = X.grad((a * a).to_device("native:2") ** 2, a, enable_double_backprop=True)
    return slope


def uses_the_default_device(a):
    return X.ones(2) * X.pi + X.random.normal(size=2) + X.random.uniform([0, 1], 2)


def scales_by_a_numpy_scalar(a):
    return a.astype("f") * a.array.sum() + (a.array.T @ a).sum().astype("f")


@pytest.mark.parametrize(
    "function",
    [accumulates, makes_its_own_input, crosses_devices, uses_the_default_device,
     scales_by_a_numpy_scalar],
)  # fmt: skip
def test_state_under_static_graph_is_as_without(function):
    def history(call):
        sg.seed(0)
        seen = []
        for place in ("native:0", "native:1"):
            a = X.array(A, device=place).require_grad()
            for _ in range(5):
                with X.using_device(place):
                    y = call(a)
                if y.is_backprop_required():
                    y.backward()
                seen.append((y.copy(), None if a.grad is None else a.grad.copy()))
        return [x for pair in seen for x in pair if x is not None]

    compiled = sg.static_graph(function)
    for found, expected in zip(history(compiled), history(function), strict=True):
        assert (found.device, found.dtype) == (expected.device, expected.dtype)
        np.testing.assert_allclose(found, expected, 1e-5)
    assert sg.stats(compiled).replays > sg.stats(compiled).followed


def test_a_function_of_numpy_s_with_an_effect_runs_on_every_call(tmp_path):
    path = str(tmp_path / "value.npy")
    compiled = sg.static_graph(lambda: X.load(path) + 1)
    for value in range(5):
        np.save(path, value)
        assert compiled().item() == value + 1


def test_layers_are_the_functions_on_arrays():
    F, labels, signs = sg.functions, np.int32([[0, 1, -1, 1]] * 3), np.sign(B - 0.5)
    x, v, ws = A - 0.5, B[0], [[B[:, :3].T.copy()[:, :3]] * 2]
    steps, bs, state = [A[:, :3], B[:2, :3]], [[v[:3]] * 2], A[None, :, :3]
    rows = [
        *[(name, [x], getattr(F, name)(x)) for name in ("crelu", "elu", "leaky_relu", "softplus")],
        ("clipped_relu", [x, 0.2], x.clip(0, 0.2)), ("absolute_error", [x, v], abs(x - v)),
        ("squared_error", [x, v], (x - v) ** 2), ("hinge", [x, signs, 2], (1 - x * signs) ** 2),
        ("huber_loss", [x, B, 0.3], F.huber_loss(x, B, 0.3, "no")),
        ("sigmoid_cross_entropy", [x, labels], F.sigmoid_cross_entropy(x, labels, reduce="no")),
        ("gaussian_kl_divergence", [x, B], (x * x + np.exp(B) - B - 1) / 2),
        ("accuracy", [x, x.argmax(1)], 1.0), ("lstm", [x[:, :1], B], F.lstm(x[:, :1], B)[1]),
        ("slstm", [x[:, :1], x[:, 1:2], A, B], F.slstm(x[:, :1], x[:, 1:2], A, B)[1]),
        ("conv_transpose", [x[None], B[:, None]], F.deconvolution_1d(x[None], B[:, None])),
        ("fixed_batch_norm", [x, v, v, v, v], (x - v) / np.sqrt(v + 2e-5) * v + v),
        ("n_step_rnn", [1, state, ws, bs, steps], F.n_step_rnn(1, 0, state, ws, bs, steps)[1][1]),
    ]  # fmt: skip
    for name, arguments, expected in rows:
        arrays = map_leaves(lambda a: X.array(a) if isinstance(a, np.ndarray) else a, arguments)
        found = leaves(getattr(X, name)(*arrays))[-1]
        assert isinstance(found, X.ndarray), name
        np.testing.assert_allclose(X.to_numpy(found), sg.as_array(expected), 1e-9, err_msg=name)


def test_what_chainerx_tells_of_an_array():
    a = X.array(A)
    assert a.device == X.get_default_device() and X.tri(2, device="native:1").device.index == 1
    assert (a.strides, a.is_contiguous, a.T.is_contiguous) == ((32, 8), True, False)
    assert a[1].data_ptr - a.data_ptr == 32
    assert X.exp2(X.array(np.uint8([3]))).dtype == np.float32
    with pytest.raises(X.DimensionError):
        a + a.T


def test_a_node_may_compute_with_arrays():
    class Double(sg.FunctionNode):
        def forward_chainerx(self, inputs):
            return (inputs[0] * 2,)

    Double().apply([a := X.ones(2).require_grad()])[0].backward()
    assert a.grad.tolist() == [2, 2]
