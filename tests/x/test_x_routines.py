"""Every routine of `staticgraph.x`: against NumPy, finite differences and its compiled self."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view

import staticgraph as sg
from staticgraph import x as X
from staticgraph.x import creation, fallback, routines


def samples(seed):
    """The arrays that a row names as its parameters. Those of float64 get gradients."""
    random = np.random.default_rng(seed)
    shapes = {"a": (3, 4), "b": (3, 4), "v": (4,), "s": (), "e": (0, 4), "t": (2, 3, 4)}
    return {name: np.array(random.uniform(0.1, 0.9, shape)) for name, shape in shapes.items()} | {
        "f": random.uniform(0.1, 0.9, (3, 4)).astype("f"),
        "h": random.uniform(0.1, 0.9, (3, 4)).astype("e"),
        "i": random.integers(-3, 4, (3, 4), "i"),
        "u": random.integers(1, 255, (3, 4), "B"),
        "m": random.random((3, 4)) > 0.5,
        "k": random.integers(0, 3, 4),
        "n": np.array([np.nan, np.inf, -np.inf, 0], "f"),
    }


def windows(x, size, stride, pad, fill):
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad)], constant_values=fill)
    return sliding_window_view(padded, size, -1)[:, :, ::stride]


def average_pool(x, size, stride, pad, pad_mode="ignore"):
    return np.nanmean(windows(x, size, stride, pad, 0 if pad_mode == "zero" else np.nan), -1)


def conv(x, w, b, stride, pad):
    return np.einsum("ncpk,ock->nop", windows(x, w.shape[-1], stride, pad, 0), w) + b[:, None]


def batch_norm(x, gamma, beta, mean, var):
    mean += 0.1 * (x.mean(0) - mean)
    var += 0.1 * (x.var(0, ddof=1) - var)
    return (x - x.mean(0)) / np.sqrt(x.var(0) + 2e-5) * gamma + beta


def normalized(xp, x, gamma):
    mean, var = xp.zeros_like(gamma), xp.ones_like(gamma)
    return xp.batch_norm(x, gamma, 1 - gamma, mean, var), mean, var


NUMPY = SimpleNamespace(**vars(np) | {
    "average_pool": average_pool, "batch_norm": batch_norm, "erf": scipy.special.erf,
    "conv": conv,
    "clip": lambda x, *bounds: x.astype("d").clip(*bounds),  # NumPy 2.0 refuses -1 for a uint8.
    "linear": lambda x, w, b, axes: x @ w.T + b, "sigmoid": scipy.special.expit,
    "log_softmax": lambda x, axis=1: scipy.special.log_softmax(x, axis),
    "softmax": lambda x, axis=1: scipy.special.softmax(x, axis),
    "logsumexp": scipy.special.logsumexp, "max_pool": lambda *a: windows(*a, -np.inf).max(-1),
    "relu": lambda x: np.maximum(x, 0), "to_numpy": np.array,
    "softmax_cross_entropy": lambda x, t: -scipy.special.log_softmax(x, 1)[np.arange(len(t)), t],
})  # fmt: skip

# Each row gives several results, and their dtypes as NumPy's letters.
ROWS = {
    "operators": ("dddddd", lambda xp, a, v, s, e: (
        (2 - a) * v / (s + 1) ** 2, 2**a % 0.3 + a**v, e + v, abs(-s), +a // 0.3, 2 / s)),
    "other operands": ("dddd?d", lambda xp, a, i: (
        [1, 2, 3, 4] - a, np.float32(2) * a, [[0.5, 1, 2]] @ i, [[1, 2, 3]] @ a,
        np.float64(0.5) < a, sum(divmod(a, 0.3)))),
    "integers": ("iiiffBi?i?", lambda xp, i, u, m: (
        i // 2, 7 % (i + 4), i**2, i / 2, i * 0.5, -u + 1, u + i, ~m | m & (m ^ True), m + 1,
        m + m)),
    "mixed floats": ("fedf", lambda xp, h, f, i, s: (h + f, h * i, f * s, xp.dot(2.0, f))),
    "comparisons": ("???????", lambda xp, n, u, i: (
        n == n, n != 0, u == -1, u < 300, u >= np.int64(300), i + 2**24 > 2.0**24, i <= 2**40)),
    "arithmetic": ("dddd", lambda xp, a, v: (
        xp.divide(xp.add(a, 1), xp.subtract(2, xp.multiply(a, v))), xp.power(2, xp.negative(a)),
        xp.abs(a - 1) * xp.absolute(v) * xp.sign(v), xp.square(a))),
    "curves": ("dddddff", lambda xp, a, s, e, i: (
        xp.exp(a) + xp.log(a) * xp.sqrt(s), xp.expm1(a) * xp.log1p(s), xp.erf(a) + xp.tanh(s),
        xp.relu(a - 0.5) + xp.sigmoid(s), xp.exp(e), xp.exp(i), xp.floor(i / 2) * xp.ceil(i / 3))),
    "angles": ("ddd", lambda xp, a, s: (
        xp.sin(a) * xp.cos(s) + xp.tan(a), xp.sinh(a) / xp.cosh(s),
        xp.arcsin(a) + xp.arccos(s) * xp.arctan(a))),
    "not finite": ("??ffff?", lambda xp, n, i: (
        xp.isnan(n), xp.isinf(n), xp.maximum(n, 0), xp.minimum(1, n), xp.tanh(n), xp.amax(n),
        xp.isnan(i))),
    "choices": ("ddiddBf", lambda xp, a, v, m, u, i: (
        xp.where(m, a, v), xp.maximum(a, v) * xp.minimum(0.5, a), xp.where(m, 1, 0),
        xp.clip(a, 0.3, v), xp.clip(a, None, 0.5), xp.clip(u, -1, 300), i.clip(-0.5, 1))),
    "sums": ("dddddllfe", lambda xp, t, s, e, m, u, h: (
        xp.sum(t, (0, -1), keepdims=True), xp.sum(s), e.sum(0), xp.mean(t, -2), xp.var(t, (0, 2)),
        m.sum(), u.sum(0), u.mean(), h.mean(1))),
    "extremes": ("ddddlll???", lambda xp, t, s, e, m: (
        xp.amax(t, (0, -1), keepdims=True), xp.amin(t, -1), xp.max(e, 1), xp.min(s), xp.argmax(t),
        xp.argmin(t, -2), m.argmax(1), m.any(0), m.all(), e.all(0))),
    "products": ("ddddddi", lambda xp, a, t, v, s, e, i: (
        xp.dot(a.T, t), xp.dot(v, v), xp.dot(s, a), xp.matmul(t, v), t @ a.T, e.T @ e, i.dot(i.T))),
    "shapes": ("dddddddd", lambda xp, a, t, s, e: (
        xp.reshape(a.T, np.array([2, -1])), xp.reshape(e, (-1, 2)), xp.transpose(t, (-1, 0, 1)),
        xp.broadcast_to(s, 3), xp.expand_dims(a, (0, -1)), xp.squeeze(a[:1, None], (-2, 0)),
        t.swapaxes(0, -1).flatten(), a.view().ravel())),
    "joins": ("dddddddd", lambda xp, a, t, s, e, i: (
        xp.concatenate([a, e, i]), xp.concatenate([a, 1], None), xp.stack(t, -1), xp.stack([s, 1]),
        *xp.split(a, [1, 1]), xp.split(a, 2, -1)[1])),
    "lookups": ("ddddddddd", lambda xp, a, t, k, i, m, s: (
        xp.take(a, i, -1), xp.take(a, i, None), xp.take(a, [], 1), xp.take(a, m, 0), a.take(1, 0),
        a[::-1, None, 1::2], t[0, :, k], a[k, k], s[...])),
    "softmaxes": ("ddddfd", lambda xp, a, t, k, f: (
        xp.logsumexp(t, (0, 2), keepdims=True), xp.log_softmax(t), xp.softmax(t, (0, -1)),
        xp.softmax(a, -1), xp.softmax(f * 0 + 1e8), xp.softmax_cross_entropy(a.T, k))),
    "layers": ("ddddd", lambda xp, t, a, v: (
        xp.linear(t, a, v[:3], 2), xp.conv(t, t[..., :2], v[:2], 2, 1), xp.max_pool(t, 3, 2, 1),
        xp.average_pool(t, 3, 2, 1), xp.average_pool(t, 2, 1, 1, "zero"))),
    "batch_norm": ("ddd", lambda xp, a, v: normalized(xp, a, v)),
    "copies": ("dddfdd", lambda xp, a, v, s: (
        xp.array([[s, 1], v[:2]]), xp.asarray(a.T), xp.ascontiguousarray(s), xp.array(a, "f"),
        xp.copy(a), xp.full((2, 4), v))),
    "filled": ("fl?iifd?i", lambda xp, m, i, e: (
        xp.zeros(()), xp.ones((0, 2), int), xp.full(2, True), xp.full(1, 7), xp.full_like(i, 1.7),
        xp.empty(0), xp.empty_like(e), xp.ones_like(m), xp.zeros_like(i))),
    "ranges": ("iiffldf", lambda xp: (
        xp.arange(5, 1, -1), xp.arange(0, stop=6, step=2), xp.arange(0, 1, 0.25),
        xp.linspace(0, 1, 3), xp.linspace(0, 9, 4, False, dtype=int), xp.eye(2, 3, -1),
        xp.identity(2))),
    "more curves": ("dddd", lambda xp, a, v: (
        xp.arctan2(a, v) + xp.arctanh(a), xp.log2(a) * xp.log10(v), xp.fabs(a - 1) + xp.mod(2, a),
        xp.true_divide(1, xp.std(a, 0)) + xp.prod(a, 0) + xp.cumsum(a, axis=-1))),
    "more shapes": ("dddddddd", lambda xp, t, v, s: (
        xp.hstack([s, v]), xp.vstack([v, v]), xp.dstack([s, s]), xp.flip(t, (0, -1)),
        xp.fliplr(xp.flipud(t)), xp.moveaxis(xp.swapaxes(t, 0, 1), 0, -1),
        xp.repeat(xp.ravel(t), 2), xp.tile(v, [2, 2]))),
    "remainders": ("ddd", lambda xp, a, v: (
        xp.fmod(a - 3, v) + xp.remainder(a - 3, v), xp.reciprocal(a) + xp.arcsinh(a * 9 - 4),
        xp.nansum(a, 1))),
    "pieces": ("ddddddddd", lambda xp, a, t, v: (
        xp.tril(a, 1) - 2 * xp.triu(a, -1), *xp.meshgrid(v, a[:, 0]), xp.rollaxis(t, 2),
        xp.atleast_2d(v), xp.hsplit(a, 2)[1], xp.vsplit(a, [1])[1], xp.dsplit(t, 2)[0],
        xp.take(v, [5, -1], 0, mode="wrap") * xp.take(v, [5, -1], 0, mode="clip"))),
    "shifts": ("ii", lambda xp, i: (i << 3, (i * 9) >> (i + 3))),
    "linear algebra": ("ddd", lambda xp, a: (
        xp.linalg.inv(s := a @ a.T + xp.eye(3, dtype=a.dtype, device=a.device)),
        xp.linalg.solve(s, a), xp.linalg.cholesky(s))),
}  # fmt: skip

each_row = pytest.mark.parametrize("name", ROWS)


def arguments(name, device=None, seed=0):
    values = [samples(seed)[key] for key in inspect.getfullargspec(ROWS[name][1]).args[1:]]
    if device is None:
        return values
    arrays = [X.array(value, device=device) for value in values]
    return [a.require_grad() if a.dtype == np.float64 else a for a in arrays]


def assert_close(found, expected):
    tolerance = {"e": 5e-3, "f": 1e-5}.get(found.dtype.char, 1e-10)
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(X.to_numpy(found).astype("d"), expected, tolerance, tolerance)


def total(results):
    """One number that depends on every tracked result, and has a second derivative."""
    tracked = [y for y in results if y.is_backprop_required() and y.dtype == np.float64]
    ramps = [X.arange(y.size, device=y.device).reshape(y.shape) + 1 for y in tracked]
    parts = [(X.sin(y) * ramp).sum() for y, ramp in zip(tracked, ramps, strict=True)]
    return sum([part.to_device(parts[0].device) for part in parts])


def test_every_routine_has_a_row():
    used = {name for _, row in ROWS.values() for name in row.__code__.co_names}
    used |= {*normalized.__code__.co_names, *assert_close.__code__.co_names}
    assert {*routines.__all__, *creation.__all__, *fallback._DIFFERENTIABLE} <= used


@each_row
def test_values_are_numpy_s(name, device):
    letters, row = ROWS[name]
    inputs = arguments(name, device)
    with X.using_device(device if name in ("copies", "filled", "ranges") else "native:0"):
        results = row(X, *inputs)
    assert [y.dtype for y in results] == list(map(np.dtype, letters))
    assert {(type(y), y.device.name) for y in results} == {(X.ndarray, device)}
    for found, expected in zip(results, row(NUMPY, *arguments(name)), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in ROWS
        if name != "filled" and any(a.requires_grad for a in arguments(name, "native"))
    ],
)
def test_gradients_are_finite_differences(name, order, device):
    def derivative(order, offset):
        """Along one direction, at a point that is `offset` along it."""
        inputs, random = arguments(name, device), np.random.default_rng(1)
        tracked = [a for a in inputs if a.is_grad_required()]
        steps = [X.array(random.normal(size=a.shape), device=device) for a in tracked]
        with X.no_backprop_mode():
            for a, step in zip(tracked, steps, strict=True):
                a += offset * step
        y = total(ROWS[name][1](X, *inputs))
        for _ in range(order):
            slopes = zip(X.grad(y, tracked, enable_double_backprop=True), steps, strict=True)
            y = sum([(slope * step).sum() for slope, step in slopes if slope is not None])
        return float(y)

    change = derivative(order - 1, 1e-7) - derivative(order - 1, -1e-7)
    assert derivative(order, 0) == pytest.approx(change / 2e-7, 1e-5)


@pytest.mark.parametrize("backend", ["cpu", "cuda-host"])
@each_row
def test_compiled_is_eager(name, backend, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_BACKEND", backend)
    row = ROWS[name][1]

    def step(*inputs):
        results = row(X, *inputs)
        if isinstance(loss := total(results), X.ndarray):
            loss.backward()
        return [*results, *[a.grad for a in inputs if a.grad is not None]]

    compiled = sg.static_graph(step)
    for seed in range(4):
        pair = [call(*arguments(name, "native:1", seed)) for call in (compiled, step)]
        for found, expected in zip(*pair, strict=True):
            traits = [(type(y), y.dtype, y.device, y.requires_grad) for y in (found, expected)]
            assert traits[0] == traits[1]
            assert_close(found, X.to_numpy(expected))
    assert sg.stats(compiled).replays > sg.stats(compiled).followed
