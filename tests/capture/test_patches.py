"""A patch to NumPy or to staticgraph reaches both modes, or neither."""

import contextlib
import pickle
from unittest import mock

import cloudpickle
import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.core import random
from staticgraph.core.scalars import Setting
from staticgraph.functions import activation
from staticgraph.ir.op import OPS
from tests.capture.kit import assert_same, calls, mlp, train, training_step


def test_neither_mode_sees_a_patch_to_numpys_arithmetic():
    def activations(x):
        square = F.matmul(x, x, transa=True)
        chosen = F.where(x.array > 0, F.tanh(x), F.sinh(x))
        return chosen, F.softmax(x), F.sigmoid(x), abs(x) ** 0.5, F.inv(square)

    def outcomes(jit):
        np.random.seed(0)
        sg.seed(0)
        model, function = mlp(sg)(), jit(lambda x: activations(sg.Variable(x)))
        step = training_step(sg, jit, model, sg.optimizers.Adam(0.1))
        seen = [train(step, model), calls(function)]
        names = ("exp", "log", "sqrt", "tanh", "sinh", "where", "power", "subtract", "divide")
        with mock.patch.multiple(np, **dict.fromkeys(names)), mock.patch("numpy.linalg.inv", None):
            return [*seen, train(step, model), calls(function)]

    assert_same(outcomes(lambda function: function), outcomes(sg.static_graph))


def test_a_patch_to_a_function_that_a_link_calls_is_compiled():
    link = L.Linear(4, 3)
    decorated = sg.static_graph(link, strict=True)
    usual = calls(decorated)
    with mock.patch.object(F, "linear", lambda x, W, *rest, **options: F.matmul(-x, W.T)):
        assert_same([-y for y in usual], calls(decorated))
    assert_same(usual, calls(decorated))
    assert sg.stats(decorated).replays > sg.stats(decorated).followed


def test_calls_fall_back_while_a_private_function_is_patched():
    def slopes(x):
        x = sg.Variable(x)
        return sg.grad([F.sum(F.relu(x))], [x])[0]

    decorated = sg.static_graph(slopes)
    usual = calls(decorated)
    patch = mock.patch.object(activation, "_is_positive", lambda x: x * 0 + 7)
    with patch, pytest.warns(sg.FallbackWarning, match="activation._is_positive is patched"):
        assert all((y == 7).all() for y in calls(decorated) + calls(slopes))
    assert_same(usual, calls(decorated))
    assert sg.stats(decorated).fallbacks == 4


def test_watched_modules_can_be_pickled_by_cloudpickle():
    assert pickle.loads(cloudpickle.dumps(lambda: F))() is F


PATCHES = {
    "reference": (OPS["tanh"], "reference", lambda self, x: x * 0),
    "vjp": (OPS["tanh"], "vjp", lambda self, wrt, gy, *values: gy),
    "setting": (Setting, "operand", lambda self: 0.0),
    "constant": (random, "GOLDEN_GAMMA", 12345),
    "variable": (sg.Variable, "_coerce", lambda self, other: 5.0),
}


@pytest.mark.filterwarnings("ignore::staticgraph.FallbackWarning")
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_to_an_internal_reaches_both_modes(name):
    class Net(mlp(sg)):
        def forward(self, x):
            return F.dropout(self.body(x)) * 2.0

    def outcomes(jit, patch):
        np.random.seed(0)
        model = Net()
        step = training_step(sg, jit, model, sg.optimizers.SGD(0.1))
        seen = train(step, model)
        with patch:
            seen += train(step, model)
        return step, seen + train(step, model, 6)

    _, expected = outcomes(lambda function: function, mock.patch.object(*PATCHES[name]))
    _, unpatched = outcomes(lambda function: function, contextlib.nullcontext())
    step, seen = outcomes(sg.static_graph, mock.patch.object(*PATCHES[name]))
    assert_same(expected, seen)
    assert expected[-1][0] != unpatched[-1][0]
    assert sg.stats(step).replays and step.decoration.is_replaying


def test_a_replay_notices_a_patch_to_what_a_function_takes_from_numpy():
    def step(x):
        return F.spatial_transformer_grid(F.reshape(x, (4, 2, 3)), (2, 2))

    decorated, linspace = sg.static_graph(step), np.linspace
    usual = calls(decorated)
    with mock.patch("numpy.linspace", lambda *args, **options: -linspace(*args, **options)):
        expected = calls(step)
        assert_same(expected, calls(decorated))
    assert not np.allclose(usual, expected)
