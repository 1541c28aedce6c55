"""`freeze_model`: the model's results, from weights that are folded and packed once."""

import weakref

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L


@pytest.fixture(autouse=True)
def with_canaries(monkeypatch):
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")
    with sg.using_config("train", False):
        yield


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def randomized(model):
    for number, parameter in enumerate(model.params()):
        parameter.array[...] = np.roll(normal(*parameter.shape), number) / parameter[0].size ** 0.5
    for link in model.links():
        if isinstance(link, L.BatchNormalization):
            link.avg_mean[...], link.avg_var[...] = normal(2, len(link.avg_mean)) ** 2 + 0.1
    return model


def assert_agree(frozen, model, *args, atol=1e-4):
    np.testing.assert_allclose(frozen(*args).array, model(*args).array, 1e-4, atol)


@pytest.mark.parametrize(("lanes", "threads"), [(4, 3), (8, 2), (16, 1)])
def test_batch_normalization_and_packing_leave_no_kernel(lanes, threads, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_LANES", str(lanes))
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", str(threads))
    layers = L.Convolution2D(19, 37, 3, pad=1), L.BatchNormalization(37), F.relu
    model = randomized(sg.Sequential(*layers, L.Convolution2D(37, 70, 1), L.BatchNormalization(70)))
    frozen = sg.freeze_model(model, normal(1, 19, 7, 7))
    assert_agree(frozen, model, 2 * normal(1, 19, 7, 7))
    assert not any(word in str(frozen) for word in ("multiply", "sqrt", "subtract", "divide"))


@pytest.mark.parametrize("weights", ["float32", "int8"])
def test_a_weight_beyond_the_cache_at_any_batch_size(weights):
    model = L.Linear(4500, 131, nobias=True)
    whole = np.random.default_rng(0).integers(-127, 128, model.W.shape)
    model.W.array[...], model.W.array[:, 0] = whole, 127  # So int8 holds it exactly.
    frozen = sg.freeze_model(model, normal(3, 4500), ("batch", 4500), weights=weights)
    for batch in 1, 3, 50, 3:
        assert_agree(frozen, model, np.sign(normal(batch, 4500)), atol=0)


def test_it_owns_its_weights_and_its_results():
    model, x = randomized(sg.Sequential(L.Linear(8, 9), F.tanh, L.Linear(9, 2))), normal(1, 8)
    frozen, wanted = sg.freeze_model(model, x), model(x).array
    first = frozen(x)
    for parameter in model.params():
        parameter.array[...] = 0
    frozen(-x)
    for y in first, frozen(x), frozen(sg.Variable(x)), sg.static_graph(lambda x: frozen(x))(x):
        np.testing.assert_allclose(y.array, wanted, atol=1e-6)


class Cached(sg.Chain):
    def __init__(self):
        super().__init__(key=L.Linear(4, 5))
        self.add_persistent("keys", np.zeros((6, 5), np.float32))

    def forward(self, x, positions):
        self.keys[positions] = self.key(x).array
        return {"total": F.sum(self.keys, 0), "none": None}


@pytest.mark.parametrize("shapes", [None, [("n", 4), ("n",)]])
def test_it_keeps_a_cache_of_its_own_and_nests_results(shapes):
    model = Cached()
    frozen = sg.freeze_model(model, [normal(2, 4), np.int32([0, 1])], shapes)
    calls = [(normal(2, 4) + i, np.int32([i, i + 1])) for i in range(3)]
    results = [frozen(*args) for args in calls]
    assert results[0]["none"] is None and not model.keys.any()
    for args, ours in zip(calls, results, strict=True):
        np.testing.assert_allclose(ours["total"].array, model(*args)["total"].array, atol=1e-5)


@pytest.mark.parametrize("key", [..., 0, np.int32([1])])
def test_a_write_to_an_argument_is_refused(key):
    def remember(cache, x):
        cache[key] += x
        return F.sum(cache, 0)

    with pytest.raises(sg.ExportError, match="write to its arguments"):
        sg.freeze_model(remember, [normal(3, 4), normal(4)])


def test_state_that_numpy_could_read_unseen_is_refused():
    total = np.zeros(2, np.float32)

    def accumulate(x):
        total[...] += F.relu(x).array
        return F.identity(total * 1)

    with pytest.raises(sg.ExportError, match="one graph"):
        sg.freeze_model(accumulate, np.ones(2, np.float32))
    assert not total.any()


def test_a_scale_that_is_not_finite_is_not_folded():
    W, scale = np.float32([[1, -2], [3, 4]]), np.float32([np.inf, 2])
    frozen = sg.freeze_model(lambda x: F.linear(x, W) * scale, np.ones((2, 2), "f"))
    assert frozen(np.ones((2, 2), "f")).array.tolist() == [[-np.inf, 14]] * 2


def test_a_product_that_is_also_returned_and_a_loop_keep_their_values():
    linear, gru = randomized(L.Linear(6, 6)), L.NStepGRU(1, 6, 6, 0)

    def model(x):
        h = linear(x)
        return F.concat([h, h * normal(6) - 1, gru(None, [linear(h / 3)])[1][0]])

    assert_agree(sg.freeze_model(model, normal(20, 6)), model, -normal(20, 6))


@pytest.mark.parametrize("batch", [1, 9])
@pytest.mark.parametrize(
    ("weights", "size", "error"), [("float16", 2, 2**-11), ("int8", 1, 1 / 254)]
)
def test_narrow_weights_are_smaller_and_nearly_equal(weights, size, error, batch):
    W = normal(70, 130) * np.logspace(-9, 9, 70, dtype="f")[:, None]
    W[3] = 0
    frozen = sg.freeze_model(lambda x: F.linear(x, W), normal(batch, 130), weights=weights)
    assert frozen.nbytes <= 128 * 130 * size + 70 * 4
    stored = frozen(np.eye(batch, 130, dtype="f")).array
    errors = abs(stored - W.T[:batch])
    assert errors.any() and (errors <= 1.001 * error * abs(W).max(1)).all()


def test_bfloat16_products_stay_so():
    model, x = randomized(L.Linear(40, 30)), normal(20, 40)
    with sg.using_config("matmul_precision", "bfloat16"):
        frozen, wanted = sg.freeze_model(model, x), model(x).array
    np.testing.assert_allclose(frozen(x).array, wanted, atol=1e-5)


def test_bad_arguments_are_explained():
    embed = L.EmbedID(5, 3)
    frozen = sg.freeze_model(embed, np.int32([1, 2]))
    with pytest.raises(IndexError, match="7"):
        frozen(np.int32([1, 7]))
    for args in [np.int32([1])], [np.float32([1, 2])], [], [np.int32([1, 2])] * 2, ["ab"]:
        with pytest.raises(sg.ShapeError, match="takes"):
            frozen(*args)
    with pytest.raises(ValueError, match="int8"):
        sg.freeze_model(embed, np.int32([1]), weights="int4")
    W = np.full((70, 70), np.nan, "f")
    with pytest.raises(sg.ExportError, match="NaN"):
        sg.freeze_model(lambda x: F.linear(x, W), normal(1, 70), weights="int8")


@pytest.mark.parametrize(("data", "size"), [(1e-20, 1e20), (1e30, 1e-25)])
def test_a_factor_that_would_take_a_weight_out_of_range_stays_apart(data, size):
    def model(x):
        return F.linear(x, W) * size

    x, W = abs(normal(3, 6)) * data, abs(normal(5, 6)) * size
    assert_agree(sg.freeze_model(model, x), model, x, atol=0)


def test_no_garbage_is_left_that_holds_large_weights():
    link = L.Linear(600, 600)
    weights = weakref.ref(link.W.array)
    frozen = sg.freeze_model(link, normal(2, 600), [("n", 600)])
    link.W.array = None
    assert weights() is None and frozen(normal(3, 600)).shape == (3, 600)
