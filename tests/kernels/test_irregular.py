"""Routines against the expansions that GPUs and exporters use, and against NumPy at the edges."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.compiler import Rejected, compile_graph
from staticgraph.functions.conv.resampling import GridSample
from staticgraph.functions.loss.sequence_ops import BestPath, CrfPartition
from staticgraph.functions.math.special import Erfc
from staticgraph.ir import ops, trace
from staticgraph.ir.routines import LoopedGradient

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def assert_is_its_expansion(op, *arrays, wrt=()):
    y = op.reference(*arrays)
    np.testing.assert_allclose(y, op.expand(*arrays), 1e-4, 1e-4)
    for gradient in (LoopedGradient(op, position) for position in wrt):
        operands = normal(*y.shape), *arrays
        np.testing.assert_allclose(
            gradient.reference(*operands), gradient.expand(*operands), 1e-3, 1e-3
        )


@pytest.mark.parametrize("scale", [1, 1000])
def test_a_crf_bears_scores_that_underflow(scale):
    arrays = normal(4, 4).round(1) * scale, normal(3, 6, 4).round(2) * scale, np.array([6, 3, 1])
    arrays[0][1, 2] = -np.inf
    assert_is_its_expansion(CrfPartition(), *arrays, wrt=(0, 1))
    is_running = np.arange(6) < arrays[2][:, None]
    ours, theirs = BestPath().reference(*arrays), BestPath().expand(*arrays)
    np.testing.assert_array_equal(ours[is_running], theirs[is_running])


def test_grid_sampling_at_and_past_the_borders():
    places = np.array([-np.inf, -2, -1, -0.5, 0, 1.25, 2, 2.5, 3, 4, 1e30], "f4")
    rows, columns = (x.reshape(1, -1) for x in np.meshgrid(places, places))
    assert_is_its_expansion(GridSample(), normal(1, 2, 3, 3), rows, columns, wrt=(0, 1, 2))


def test_labels_that_cannot_fit_cost_a_constant():
    x = sg.Variable(normal(2, 2, 3))
    labels = np.array([[1, 1], [1, 2]], "i4")
    loss = F.connectionist_temporal_classification(F.separate(x), labels, 0, reduce="no")
    F.sum(loss).backward()
    assert loss.array[0] == 1e10 and not x.grad[:, 0].any()
    assert 0 < loss.array[1] < 20 and x.grad[:, 1].all()


@pytest.mark.parametrize("length", [0, 1, 2, 7, 64, 301])
def test_orders_are_stable_with_nan_largest(length):
    x = rng.choice(np.array([-np.inf, -1, -0.0, 0, 1, np.inf, np.nan], "f4"), (3, length))
    rising = np.argsort(x, 1, kind="stable")
    falling = length - 1 - np.argsort(x[:, ::-1], 1, kind="stable")[:, ::-1]
    for k in {0, min(1, length), length // 2, length}:
        for largest, order in ((False, rising), (True, falling)):
            values, indices = F.topk(x, k, 1, largest)
            np.testing.assert_array_equal(indices.array, order[:, :k])
            np.testing.assert_array_equal(values.array, np.take_along_axis(x, order, 1)[:, :k])
    with pytest.raises(sg.ShapeError, match="from 0 to the length"):
        F.topk(x, length + 1)


def test_any_byte_order():
    assert F.sort(np.array([256, 1, 2], ">f4"))[0].array.tolist() == [1, 2, 256]


def test_k_and_sizes_may_change():
    function = sg.static_graph(lambda x, k: F.topk(x, k)[0])
    for k in range(2, 12):
        x = normal(k + 1, 40 - 2 * k)
        np.testing.assert_array_equal(function(x, k).array, -np.sort(-x)[:, :k])
    assert sg.stats(function).traces <= 3


def steps():
    regions, images = np.array([[0, 0, 4, 5], [1, 2, 3, 4]], "f4"), np.array([0, 1], "i4")
    labels = np.ones((2, 2), "i4")
    yield lambda x: F.connectionist_temporal_classification(F.separate(x), labels, 0), (5, 2, 3)
    yield lambda x: F.crf1d(x[0], F.separate(x), [labels[0]] * 4), (4, 2, 2)
    yield lambda x: F.roi_average_align_2d(x, regions, images, 2, 1.0), (2, 3, 6, 6)
    yield lambda x: F.batch_inv(x + 9 * np.eye(3, dtype="f4")), (2, 3, 3)


@pytest.mark.parametrize(("function", "shape"), list(steps()))
def test_steps_replay_natively(function, shape, capsys):
    @sg.static_graph(strict=True)
    def step(x):
        F.sum(function(x := sg.Variable(x))).backward()
        return x.grad

    for _ in range(4):
        step(normal(*shape))
    sg.explain(step)
    schedule = capsys.readouterr().out
    assert "by numba" in schedule and "reference" not in schedule
    assert sg.stats(step).replays > sg.stats(step).followed


@pytest.mark.parametrize("function", [F.inv, F.cholesky])
def test_a_replay_leaves_a_singular_matrix_to_lapack(function):
    decorated = sg.static_graph(lambda x: function(x))
    for _ in range(4):
        decorated(np.diag(np.array([1e-20, 1], "f4")))
    with pytest.raises(np.linalg.LinAlgError):
        decorated(np.ones((2, 2), "f4"))
    assert sg.stats(decorated).fallbacks == 0


def test_a_step_of_python_leaves_the_rest_native(monkeypatch):
    executable = compile_graph(trace(lambda x: ops.sum(Erfc()(x * 2) + x), x := normal(3)))
    for x in normal(3, 3):
        np.testing.assert_allclose(executable([x])[0], (Erfc().reference(x * 2) + x).sum(), 1e-5)
    walks = []
    monkeypatch.setattr(executable._checked, "_run_on_dense", walks.append)
    for raised, seen in ((ValueError, Rejected), (KeyboardInterrupt, KeyboardInterrupt)):

        def fail(self, x, raised=raised):
            raise raised

        monkeypatch.setattr(Erfc, "reference", fail, raising=False)
        with pytest.raises(seen):
            executable([x])
    assert not walks
