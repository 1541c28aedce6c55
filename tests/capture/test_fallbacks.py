"""`stats`, the warning, `explain` and `strict` agree on each cause of a fallback."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from tests.capture.kit import assert_same, snap

X = np.ones((2, 3), np.float32)


class Subarray(np.ndarray):
    pass


def exp(x):
    return F.exp(x)


def exp_that_may_raise(x):
    with np.errstate(over="raise"):
        return F.exp(x)


def exp_in_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(F.exp, x).result()


causes = pytest.mark.parametrize(
    ("function", "x", "errors", "cause"),
    [
        (exp, X, "raise", "np.errstate"),
        (exp_that_may_raise, X, "warn", "np.errstate"),
        (exp, X.view(Subarray), "warn", "Subarray"),
        (exp, np.ma.masked_array(X), "warn", "MaskedArray"),
        (exp, X.astype(np.longdouble), "warn", "no kernels"),
        (lambda x: F.cast(x, np.complex64), X, "warn", "no kernels"),
        (exp_in_a_thread, X, "warn", "other threads"),
    ],
    ids=["errstate", "errstate inside", "subclass", "masked", "longdouble", "complex", "thread"],
)


@causes
def test_each_call_is_counted_and_the_cause_is_told_once(function, x, errors, cause):
    decorated = sg.static_graph(function)
    with np.errstate(over=errors), pytest.warns(sg.FallbackWarning, match=cause) as caught:
        for _ in range(8):
            assert_same(snap(function(x)), snap(decorated(x)))
    assert [warning.filename for warning in caught] == [__file__]
    assert vars(sg.stats(decorated)) == {"traces": 0, "replays": 0, "followed": 0, "fallbacks": 8}
    sg.explain(decorated, file=(text := io.StringIO()))
    assert any(x.startswith("fell back") and cause in x for x in text.getvalue().splitlines())


@causes
def test_strict_raises_at_every_call(function, x, errors, cause):
    decorated = sg.static_graph(function, strict=True)
    for _ in range(4):
        with np.errstate(over=errors), pytest.raises(sg.StaticGraphError, match=cause):
            decorated(x)


@pytest.mark.parametrize(
    ("x", "errors"), [(X, "raise"), (X.view(Subarray), "warn"), (X.astype(np.longdouble), "warn")]
)
def test_a_replay_gives_way_only_while_the_cause_lasts(x, errors):
    decorated = sg.static_graph(exp)
    for _ in range(4):
        decorated(X)
    with np.errstate(over=errors), pytest.warns(sg.FallbackWarning):
        for _ in range(5):
            decorated(x)
    decorated(X)
    assert (sg.stats(decorated).replays, sg.stats(decorated).fallbacks) == (4, 5)


TWIN = next(np.dtype(char) for char in "qi" if char != np.dtype(np.dtype(char).str).char)


def test_a_twin_of_an_integer_dtype_is_named():
    with pytest.warns(sg.FallbackWarning, match=f'"{TWIN.char}" in place of np.{TWIN.name}'):
        sg.static_graph(lambda x: (sg.Variable(x) * 2).array)(np.ones(3, TWIN))


@pytest.mark.parametrize("twin", [TWIN, np.dtype(np.int64, metadata={"unit": "m"})])
def test_a_dtype_that_falls_back_does_not_take_an_equal_one_with_it(twin):
    def double(x):
        return (sg.Variable(x) * 2).array

    with pytest.warns(sg.FallbackWarning):
        sg.static_graph(double)(np.ones((7, 1, 11), twin))
    y = sg.static_graph(double, strict=True)(np.ones((7, 1, 11), np.int64))
    assert y.dtype is np.dtype(np.int64)
