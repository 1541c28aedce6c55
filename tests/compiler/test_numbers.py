"""What "to rounding" keeps, in eager mode and on both backends."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.ir.indexed import ScatterAdd

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_dtype = pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])


@pytest.fixture(params=["eager", "cpu", "cuda-host"])
def mode(request, monkeypatch):
    if request.param == "cuda-host":
        monkeypatch.setenv("STATICGRAPH_BACKEND", "cuda-host")
    return (lambda f: f) if request.param == "eager" else sg.static_graph(strict=True)


def plain(results):
    return [np.asarray(y.array if isinstance(y, sg.Variable) else y) for y in results]


def assert_identical(results, expected):
    for number, (got, wanted) in enumerate(zip(plain(results), plain(expected), strict=True)):
        np.testing.assert_array_equal(got, wanted, err_msg=f"result {number}")
        signs = [np.signbit(x) & (x == 0) for x in (got, wanted)]
        np.testing.assert_array_equal(*signs, err_msg=f"the signs of result {number}")


@each_dtype
def test_a_mean_of_equal_values_is_that_value(mode, dtype):
    @mode
    def means(x, weights):
        return (
            F.mean(x),
            F.mean(x, (0, 2)),
            F.mean(x, 3, weights),
            F.mean_absolute_error(x, x * 0),
            F.average_pooling_2d(x, 3, 1),
            F.average_pooling_2d(x, 7),
            F.average_pooling_2d(x, 3, 1, 1, pad_value=0)[:, :, 1:-1, 1:-1],
            F.average_pooling_nd(x, 3, 1, 1, pad_value=None),
        )

    for value in np.array([0.1, 0.7, 1 / 3, 12345.678], dtype):
        for y in plain(means(np.full((49, 3, 7, 7), value), np.arange(7, dtype=dtype))):
            assert y.dtype == dtype and (y == value).all()


@each_dtype
def test_equal_values_standardize_to_zero(mode, dtype):
    @mode
    def standardized(x, gamma):
        return [f(x, gamma, gamma * 0) for f in (F.batch_normalization, F.layer_normalization)]

    ys = standardized(np.full((49, 23), 1234.567, dtype), np.ones(23, dtype))
    assert not np.any(plain(ys))


@each_dtype
def test_the_mean_of_equal_losses_is_that_loss(mode, dtype):
    @mode
    def losses(x, t):
        return [
            *(F.softmax_cross_entropy(x, t, reduce=reduce) for reduce in ("no", "mean")),
            *(F.sigmoid_cross_entropy(x[:, 1], t, reduce=reduce) for reduce in ("no", "mean")),
            F.accuracy(x, t, ignore_label=-1),
        ]

    for ignored in range(8):
        x, t = np.tile(np.array([0.7, 0.1, -1], dtype), (49, 1)), np.zeros(49, np.int32)
        t[:ignored] = -1
        each, mean, each_binary, mean_binary, accuracy = plain(losses(x, t))
        assert (mean, mean_binary, accuracy) == (each[-1], each_binary[-1], 1)


def test_numpys_mean_of_answers_is_exact(mode):
    share = mode(lambda right: right.mean())
    assert [share(np.arange(49) < count) for count in range(50)] == [n / 49 for n in range(50)]


@each_dtype
@pytest.mark.parametrize(("shape", "axis"), [((5000,), 0), ((3, 200, 37), 1)])
def test_a_running_sum_never_falls_or_stalls(mode, dtype, shape, axis):
    rng = np.random.default_rng(0)
    x = (rng.random(shape) * (rng.random(shape) > 0.5) / 1000).astype(dtype)
    y = mode(lambda x: F.cumsum(x, axis))(x).array
    np.testing.assert_array_equal(y, x.astype("d").cumsum(axis).astype(dtype))


@pytest.mark.parametrize("dtype", [np.int8, np.uint64, bool])
def test_running_results_of_integers_wrap(mode, dtype):
    x = np.arange(120).reshape(3, 40).astype(dtype)
    ys = mode(lambda x: (F.cumsum(x, 1), F.cumprod(x, 0)))(x)
    assert_identical(ys, [x.cumsum(1, dtype), x.cumprod(0, dtype)])


@each_dtype
def test_a_product_with_a_zero_is_zero(mode, dtype):
    @mode
    def products(x):
        x = sg.Variable(x)
        ys = F.prod(x), F.cumprod(x)[-1]
        return *ys, *[sg.grad([y], [x])[0] for y in ys]

    for place in 0, 200, 399:
        x = np.arange(1, 401).astype(dtype)
        x[place] = 0
        slopes = np.where(x == 0, np.inf, 0)
        assert_identical(products(x), [0.0, 0.0, slopes, slopes])
    x[5] = np.inf
    assert np.isnan(plain(products(x)[:2])).all()


def test_factors_are_multiplied_in_order(mode):
    x = np.tile(np.float32([2.0**100, 2.0**-100]), 200)
    ys = mode(lambda x: (F.prod(x), x.prod(), F.cumprod(x)))(x)
    assert_identical(ys, [1, 1, np.where(x > 1, x, 1)])


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: F.sum(x, 0), (1 << 18, 2)),
        (lambda x: F.sum(x, 1), (8, 1 << 18, 2)),
        (lambda x: F.matmul(x, x * 0 + 1, transb=True), (4, 1 << 18)),
        (lambda x: F.matmul(x[:, 0] * 0 + 1, x), (1 << 18, 2)),
        (lambda x: F.linear(x[:1] * 0 + 1, x), (2, 1 << 18)),
    ],
)
def test_long_sums_do_not_drift(mode, function, shape):
    y = mode(function)(np.full(shape, 0.7, np.float32)).array
    np.testing.assert_allclose(y, 0.7 * (1 << 18), rtol=1e-4)


@pytest.mark.parametrize(("dtype", "length"), [(np.float16, 5000), (np.float32, 1 << 18)])
def test_a_sum_that_drifts_in_numpy_is_left_to_numpy(dtype, length):
    def sums(x):
        return x.sum(0), x.T.sum(1)

    x = np.full((length, 2), 0.7, dtype)
    assert_identical(sg.static_graph(sums)(x), sums(x))


def test_float16_rows_are_added_up_in_float32(mode):
    @mode
    def gradient(W, ids):
        W = sg.Variable(W)
        return sg.grad([F.sum(F.embed_id(ids, W))], [W])[0].array

    assert gradient(np.ones((2, 1), np.float16), np.zeros(3000, np.int32)).tolist() == [[3000], [0]]


@each_dtype
def test_signs_of_zero_are_eager_modes(mode, dtype):
    def zeros(x, y):
        v, image = sg.Variable(x), F.reshape(x, (1, 1, 2, 4))
        pieces = v[:2] * y[:2], v[1:3] * y[1:3], v[4:] * y[4:]
        return (
            *(f(*pair) for f in (np.maximum, np.minimum) for pair in [(x, y), (x, 0), (0, x)]),
            *(F.relu(x), F.relu6(x), F.clip(x, 0, 1), np.clip(x, 0, 1), np.clip(x, y, y + 1)),
            *(np.clip(x, y - 1, y), np.clip(x, -1, -0.0), np.clip(x, y, -y)),
            *(x + 0, 0 - x, abs(x), v**0.5, np.maximum(-np.zeros_like(x), 0)),
            *(x[:, None].sum(1), F.sum(x[:2]), F.cumsum(x), x[:, None] @ y[None]),
            *(F.max(x), F.min(x), F.max_pooling_2d(image, 2), F.unpooling_2d(image, 2)),
            *sg.grad([F.sum(piece) for piece in pieces], [v]),
        )

    x, y = (
        np.array([-0.0, -0.0, 0, 0] * 2, dtype),
        np.array([-0.0, -0.0, -0.0, 0, 0, 0, -0.0, 0], dtype),
    )
    assert_identical(mode(zeros)(x, y), zeros(x, y))


@each_dtype
def test_a_sum_of_products_that_underflow_is_not_minus_zero(mode, dtype):
    x = np.full((20, 20), np.finfo(dtype).tiny, dtype)
    ys = mode(lambda x: (F.sum(x * -x, 0), F.sum(x * -x, 1), (x * -x).sum()))(x)
    assert_identical(ys, [np.zeros(20), np.zeros(20), 0.0])


@pytest.mark.parametrize("backend", ["cpu", "cuda-host"])
def test_a_compiled_matrix_product_that_underflows_is_not_minus_zero(backend, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_BACKEND", backend)
    x = np.full((40, 40), 1e-30, np.float32)
    assert_identical([sg.static_graph(F.matmul, strict=True)(x, -x)], [np.zeros_like(x)])


@each_dtype
def test_a_variable_to_the_power_of_a_half_is_its_square_root(mode, dtype):
    @mode
    def roots(x, halves):
        v = sg.Variable(x)
        return v**0.5, v**halves, v ** halves[:1], v ** sg.Variable(halves)[0]

    x = np.array([-0.0, -np.inf, 0, 4], dtype)
    assert_identical(roots(x, np.full_like(x, 0.5)), [np.sqrt(x)] * 4)
    assert_identical(roots(x, np.full_like(x, 1.5))[1:], [[0.0, np.inf, 0, 8]] * 3)


@each_dtype
def test_numpys_powers_of_a_half_are_numpys(dtype):
    def single(x, half):
        y = x.copy()
        y **= 0.5
        halves = 0.5, half, half[0], np.float64(0.5)
        bases = x, x[0], x[1], x[:1], x[1, ...]
        return y, *[y for a in bases for b in halves for y in (a**b, np.power(a, b))]

    def several(x, halves):
        return x**halves, (-np.inf) ** halves, x ** halves[:, None]

    x, halves = np.array([-0.0, -np.inf, 0, 4], dtype), np.full(4, 0.5, dtype)
    decorated = sg.static_graph(single, strict=True)
    assert_identical(decorated(x, halves[:1]), single(x, halves[:1]))
    decorated = sg.static_graph(several)
    spread = np.broadcast_to(halves[0], 4)
    for arguments in [(abs(x), halves * 4)] * 3 + [(x, halves), (x, spread)]:
        assert_identical(decorated(*arguments), several(*arguments))
    assert sg.stats(decorated).replays > sg.stats(decorated).followed


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_numpys_mean_overflows_with_its_sum(mode, dtype):
    x = np.finfo(dtype).max / np.array([[2] * 8, [-2] * 8, [16] * 8], dtype)
    ys = mode(lambda x: (x.mean(1), x[:2].var(1), F.mean(x, 1)))(x)
    assert_identical(ys, [[np.inf, -np.inf, x[2, 0]], [np.inf] * 2, x[:, 0]])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.uint64, np.int64])
def test_every_float_that_fits_an_integer_is_cast_exactly(mode, dtype):
    limits = np.iinfo(dtype)
    end = np.nextafter(limits.max + 1.0, 0)
    x = np.array([-0.9, 0.9, limits.min, limits.max // 2, limits.max // 2 + 1, end] * 3)
    assert mode(lambda x: x.astype(dtype))(x).tolist() == [int(value) for value in x]


def test_a_weight_that_is_not_finite_spoils_the_same_pixels(mode):
    x, W = np.ones((1, 2, 3, 3), np.float32), np.ones((2, 2, 3, 3), np.float32)
    W[0, 0, 0, 0] = np.inf
    y = mode(F.deconvolution_2d)(x, W).array
    assert np.isinf(y[0, 0, :3, :3]).all() and np.isnan(y[0, 0, 3:]).all()
    assert np.isfinite(y[0, 1]).all()


def test_an_update_in_place_keeps_subnormals(mode):
    x = np.float32([1e-38, 1])
    mode(lambda x: x.__imul__(0.125))(x)
    assert_identical([x], [np.float32([1e-38, 1]) * 0.125])


@pytest.mark.parametrize(
    "name",
    [
        "Adam",
        "MomentumSGD",
        "NesterovAG",
        "CorrectedMomentumSGD",
        "RMSprop",
        "RMSpropGraves",
        "AdaDelta",
        "MSVAG",
    ],
)
def test_decaying_state_does_not_stay_subnormal(mode, name):
    link = sg.Link()
    with link.init_scope():
        link.p = sg.Parameter(np.ones(3, np.float32))
    link.p.grad = np.zeros(3, np.float32)
    optimizer = getattr(sg.optimizers, name)().setup(link)
    optimizer.update()
    states = link.p.update_rule.state.values()
    for state in states:
        state[:] = 1e-40, 1e-30, 0
    update = mode(lambda: optimizer.update())
    while optimizer.t < 15:
        update()
    assert all(state[0] > 0 for state in states)
    update()
    assert all(state[0] == 0 and state[1] > 0 for state in states)


def test_scattered_booleans_are_ored(mode):
    mask, rows = np.arange(14).reshape(7, 2) % 5 == 0, np.array([0, 0, 1, 1, 1, 2, 2])
    (found,) = plain(
        [mode(lambda x: ScatterAdd(4)(sg.Variable(x, requires_grad=False), rows))(mask)]
    )
    assert found.tolist() == [[True, False], [False, True], [True, False], [False, False]]
