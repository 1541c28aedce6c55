"""Every row of the op table, under every check."""

import functools

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from tests.functions import table

CASES = table.all_cases()


def rows(condition):
    return pytest.mark.parametrize("case", list(filter(condition, CASES)), ids=str)


def assert_close(actual, expected, tolerance):
    assert [x.shape for x in actual] == [x.shape for x in expected]
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        theirs = theirs.astype(np.float64)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0.1)
        np.testing.assert_allclose(ours, theirs, 0, tolerance * scale, err_msg=f"array {index}")


def arrays_of(variables):
    return [x.array for x in variables if x is not None]


@functools.cache
def recording(topic):
    with np.load(table.recording_of(topic)) as arrays:
        return dict(arrays)


@rows(lambda case: case.expect)
def test_eager_is_expected(case):
    for dtype, tolerance in ((np.float32, case.tolerance), (np.float64, case.tolerance * 1e-4)):
        arrays = case.draw(dtype=dtype)
        ys = arrays_of(case.run(*case.variables(arrays)))
        assert all(type(y) is np.ndarray for y in ys)
        assert_close(ys, case.expected(case.draw(dtype=dtype)), tolerance)


@rows(lambda case: case.chainer)
def test_eager_is_chainer(case):
    ours, recorded = table.outcome(case), recording(case.topic)
    theirs = [array for key, array in recorded.items() if key.rpartition("#")[0] == case.key]
    assert theirs, f"record this row: python -m tests.functions.record {case.topic}"
    assert [x.dtype for x in ours] == [x.dtype for x in theirs]
    assert_close(ours, theirs, case.tolerance)


@rows(lambda case: True)
def test_compiled_is_eager(case):
    def step(arrays, weights):
        ys, gxs = case.differentiate(case.variables(arrays), weights)
        return arrays_of([*ys, *gxs])

    compiled = sg.static_graph(step)
    weights = case.weights(case.run(*case.variables(case.draw())))
    for seed in range(3):
        sg.seed(seed)
        expected = step(case.draw(seed), weights)
        sg.seed(seed)
        actual = compiled(case.draw(seed), weights)
        assert [x.dtype for x in actual] == [x.dtype for x in expected]
        assert_close(actual, expected, case.tolerance)
    stats = sg.stats(compiled)
    assert stats.fallbacks == 0
    assert stats.replays > stats.followed or not case.replays


def derivative(case, order, arrays):
    """Return a scalar made of the function (order 0) or its gradient (1), and its inputs."""
    sg.seed(0)
    values = case.variables([x.copy() for x in arrays])
    if order == 0:
        ys = [y for y in case.run(*values) if y.dtype.kind == "f"]
    else:
        ys = [
            g for g in case.differentiate(values, enable_double_backprop=True)[1] if g is not None
        ]
    total = F.add(*[F.sum(y * w) for y, w in zip(ys, case.weights(ys, 101), strict=True)])
    return total, values


@rows(lambda case: case.gradients and case.smooth)
def test_gradients_are_finite_differences(case):
    step, arrays = 1e-6, case.draw(dtype=np.float64)
    for order in range(case.gradients):
        total, values = derivative(case, order, arrays)
        for index, direction in enumerate(case.weights(arrays, 102)):
            if not isinstance(values[index], sg.Variable):
                continue
            (gx,) = sg.grad([total], [values[index]])
            assert gx is None or (gx.shape, gx.dtype) == (direction.shape, direction.dtype)
            ends = []
            for move in (step * direction, -step * direction):
                moved = [*arrays[:index], np.asarray(arrays[index] + move), *arrays[index + 1 :]]
                ends.append(derivative(case, order, moved)[0].item())
            slope = 0 if gx is None else (gx.array * direction).sum()
            expected = pytest.approx((ends[0] - ends[1]) / (2 * step), rel=1e-5, abs=1e-6)
            assert slope == expected, f"derivative {order + 1} of input {index}"


def test_rows_have_distinct_names():
    keys = [case.key for case in CASES]
    assert [key for key in keys if keys.count(key) > 1] == []


def test_every_function_has_a_row():
    """A row covers the function that it calls, or the one that its wrapper is named after."""
    covered = {case.function.__name__ for case in CASES}
    assert [name for name in F.__all__ if getattr(F, name).__name__ not in covered] == []
