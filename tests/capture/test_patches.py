"""A patch to NumPy or to staticgraph reaches both modes, or neither."""

import pickle
from unittest import mock

import cloudpickle
import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.functions import activation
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
