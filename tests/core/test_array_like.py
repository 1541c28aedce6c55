"""A Variable as a number and as an array."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L


def variable(*values, dtype=np.float32):
    return sg.Variable(np.array(values, dtype))


def test_conversions():
    loss, x = variable(1.25).sum(), variable(1, 2)
    assert (float(loss), int(loss), f"{loss:.3f}", round(loss, 1)) == (1.25, 1, "1.250", 1.2)
    assert f"{loss}" == str(loss) and "ab"[x.argmax()] == "b" and 2 in x and 3 not in x
    assert np.asarray(x) is x.array and np.array(x) is not x.array and x.tolist() == [1, 2]
    assert np.shares_memory(np.from_dlpack(x), x.array)
    assert float(np.sum(x) + np.max(x) + np.mean(x)) == 6.5
    with pytest.raises(ValueError, match="is not None"):
        bool(x)
    with pytest.raises(TypeError, match="one element"):
        float(x)


def test_matplotlib_plots_variables():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    axes, x = figure.subplots(), variable(1, 4, 9)
    assert axes.plot(x)[0].get_xydata()[:, 1].tolist() == [1, 4, 9]
    assert axes.plot([x.sum(), x.max()])[0].get_xydata()[:, 1].tolist() == [14, 9]
    assert axes.imshow(x.reshape(1, 3)).get_array().tolist() == [[1, 4, 9]]
    assert axes.hist(x, 2)[0].tolist() == [2, 1]


def test_comparisons_round_nothing():
    counts = variable(0, 1, 255, dtype=np.uint8)
    assert (counts > 0.5).tolist() == [False, True, True] and not (counts == -1).any()
    assert (np.array([0, 257, 255]) == counts).tolist() == [True, False, True]
    assert variable(0.1) == 0.1 and variable(0.1) != np.array([0.1]) and counts != "text"


def test_masks_count_as_numbers():
    mask = variable(-1, 2, 3) > 0
    assert (mask * 2.5).tolist() == [0, 2.5, 2.5] and (1 - mask).tolist() == [1, 0, 0]
    assert int(mask.sum()) == 2 and float(mask.mean()) == pytest.approx(2 / 3)
    with pytest.raises(sg.ShapeError, match="floats"):
        F.maximum(variable(1, dtype=np.int32), 1.5)


def replays_and_agrees(function, inputs):
    decorated = sg.static_graph(function)
    for x in inputs:
        np.testing.assert_allclose(decorated(x), function(x), 1e-6)
    return sg.stats(decorated).replays > sg.stats(decorated).followed


INPUTS = [np.float32([i, -2, 3]) for i in (1, 1, 1, 1, -5, 2, -7)]


def test_what_reads_no_value_replays():
    def function(array):
        x = sg.Variable(array) * 2
        y = F.where(x > 0, x * x.detach(), 0.5).astype(np.float64).sum()
        return sg.grad([y], [x])[0] + (x.argmax() == 2).mean()

    assert replays_and_agrees(function, INPUTS)


@pytest.mark.parametrize(
    "read",
    [
        lambda y: float(y), lambda y: int(y), lambda y: bool(y > 0), lambda y: len(f"{y:.0f}"),
        lambda y: np.asarray(y), lambda y: y.tolist(), lambda y: y.numpy(),
        lambda y: np.from_dlpack(y),
    ],
)  # fmt: skip
def test_what_reads_a_value_sees_each_one(read):
    replays_and_agrees(lambda x: F.identity(x) * read(F.sum(x)), INPUTS)


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax, lambda x: F.logsumexp(x, 1)])
def test_a_float16_softmax_over_many_classes_does_not_overflow(function):
    x = np.zeros((1, 70_000), np.float16)
    y = function(x)
    assert y.dtype == np.float16
    np.testing.assert_allclose(y.array, function(x.astype(np.float32)).array, 5e-3)


def test_float16_attention_does_not_overflow():
    x = (np.random.RandomState(0).randn(4, 64) * 40).astype(np.float16)
    expected = F.scaled_dot_product_attention(*[x.astype(np.float32)] * 3)
    np.testing.assert_allclose(F.scaled_dot_product_attention(x, x, x), expected, 1e-3)


def test_a_name_with_advice_is_free_to_use():
    class Mixin:
        def eval(self):
            return "the mixin's"

    class Model(sg.Chain, Mixin):
        @sg.static_graph
        def forward(self, x):
            return x * 2 if getattr(self, "train", False) else x * 3

    model = Model(parameters=L.Linear(1, 1))
    assert model.eval() == "the mixin's" and not hasattr(model, "train")
    assert [float(model(variable(1))) for _ in range(5)] == [3] * 5
    assert sg.stats(model).replays > sg.stats(model).followed
    model.train = True
    assert float(model(variable(1))) == 2


@pytest.mark.parametrize("name", ["hstack", "vstack", "dstack", "arctan2", "mod", "true_divide"])
def test_a_dtype_in_x_does_not_depend_on_tracking(name):
    pair = sg.x.ones(2).require_grad(), sg.x.arange(1, 3, dtype=np.int64)
    arguments = [pair] if "stack" in name else pair
    with sg.no_backprop_mode():
        untracked = getattr(sg.x, name)(*arguments)
    assert untracked.dtype == getattr(sg.x, name)(*arguments).dtype == np.float32
