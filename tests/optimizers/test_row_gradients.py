"""A lookup's gradient is kept as rows, and that shows only in what a step costs."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import optimizer_hooks as hooks
from staticgraph import optimizers
from staticgraph.core.row_gradients import RowGradient

ROWS = 1500
WAYS = ["eager", "step", "forward"]


class Model(sg.Chain):
    def __init__(self, rows=ROWS, is_tied=False):
        np.random.seed(0)
        super().__init__(embed=L.EmbedID(rows, 3, ignore_label=7), head=L.Linear(3, 2))
        self.is_tied = is_tied

    def forward(self, ids):
        h = F.mean(self.embed(ids), 1) + self.embed.W[ids[:, 0]]
        loss = F.mean(F.sin(self.head(h)))
        return loss + F.mean(F.linear(h, self.embed.W)) if self.is_tied else loss


def batches(lengths=(4,) * 6):
    """Some ids repeat, one is ignored, and some count from the end."""
    return [np.random.RandomState(i).randint(-9, 9, (5, n)) for i, n in enumerate(lengths)]


def stepper(way, model, optimizer, between=lambda: None):
    forward = model
    if way == "forward":
        model.forward = sg.static_graph(model.forward)

    def step(ids):
        model.cleargrads()
        forward(ids).backward()
        between()
        optimizer.update()

    return sg.static_graph(step) if way == "step" else step


def trained(way, make, hook=None, data=None, is_dense=False, **options):
    model = Model(**options)
    optimizer = make().setup(model)
    if hook is not None:
        optimizer.add_hook(hook)
    step = stepper(
        way, model, optimizer, (lambda: model.embed.W.grad) if is_dense else lambda: None
    )
    for ids in data or batches():
        step(ids)
    table = model.embed.W
    is_rows = type(table.stored_grad) is RowGradient
    return is_rows, [table.array, table.grad, model.head.W.array, *table.update_rule.state.values()]


def assert_all_close(seen, expected):
    for a, b in zip(seen, expected, strict=True):
        np.testing.assert_allclose(a, b, 1e-4, 1e-5, strict=True)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("make", "hook", "stays_rows"),
    [
        (lambda: optimizers.SGD(0.1), None, True),
        (lambda: optimizers.SGD(0.1), hooks.GradientClipping(0.05), True),
        (lambda: optimizers.SGD(0.1), hooks.WeightDecay(0.1), False),
        (lambda: optimizers.AdaGrad(0.1), None, True),
        (lambda: optimizers.AdaGrad(0.1, eps=0), None, False),
        (lambda: optimizers.LazyAdam(0.1, weight_decay_rate=0.1, amsgrad=True), None, True),
        (lambda: optimizers.MomentumSGD(0.1), None, False),
    ],
    ids=["sgd", "clipping", "decay", "adagrad", "adagrad-without-eps", "lazy-adam", "momentum"],
)
def test_rows_train_as_the_dense_gradient_does(way, make, hook, stays_rows):
    is_rows, seen = trained(way, make, hook)
    assert is_rows == stays_rows
    assert_all_close(seen, trained("eager", make, hook, is_dense=True)[1])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "options",
    [{"is_tied": True}, {"data": batches([2, 3, 5, 1, 8, 400, 6, 7])}, {"is_dense": True}],
    ids=["tied", "changing", "read"],
)
def test_a_table_that_has_other_uses_or_other_sizes(way, options):
    class Whole(optimizers.MomentumSGD):
        def __init__(self):
            super().__init__(0.01, momentum=0)

    is_rows, seen = trained(way, optimizers.SGD, **options)
    assert is_rows == ("data" in options)
    assert_all_close(seen, trained("eager", Whole, **options)[1][:3])


def test_lazy_adam_is_adam_on_the_rows_that_have_a_gradient():
    lazy, plain = L.EmbedID(ROWS, 2, initialW=1), L.EmbedID(ROWS, 2, initialW=1)
    for link, kind in (lazy, optimizers.LazyAdam), (plain, optimizers.Adam):
        optimizer = kind(0.1).setup(link)
        for ids in [3, 4, 4], [4, 5], [4]:
            optimizer.update(lambda link=link, ids=ids: F.sum(link(np.array(ids)) ** 2))
    np.testing.assert_array_equal(lazy.W.array[4], plain.W.array[4])
    np.testing.assert_allclose(lazy.W.array[[3, 6], 0], [0.9, 1], 1e-5)
    assert plain.W.array[3, 0] < 0.85 < lazy.W.array[5, 0] < 1
    np.testing.assert_allclose(lazy.W.update_rule.state["m"][3], 0.2, 1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_gradients_add_up_and_can_be_edited(way):
    model, expected = Model(), Model()
    optimizer = optimizers.SGD(1).setup(model)
    forward = sg.static_graph(model) if way == "forward" else model

    def backward(ids):
        forward(ids).backward()

    backward = sg.static_graph(backward) if way == "step" else backward
    for count in 1, 1, 1, 3, 3, 3, 1:
        model.cleargrads()
        expected.cleargrads()
        for ids in batches()[:count]:
            backward(ids)
            expected(ids).backward()
            ids[...] = 0
        for each in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model:
            assert_all_close([each.embed.W.grad], [expected.embed.W.grad])
    model.embed.W.grad[100] = 1
    optimizer.update()
    assert_all_close([model.embed.W.array[100]], [expected.embed.W.array[100] - 1])


def test_the_callers_gradient_is_not_kept():
    table = L.EmbedID(ROWS, 2)
    optimizers.SGD().setup(table)
    y = table(np.array([5]))
    y.grad = seed = np.ones((1, 2), np.float32)
    y.backward()
    seed[...] = 0
    assert table.W.grad.sum() == 2


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [optimizers.SGD, optimizers.LazyAdam])
def test_no_step_makes_or_sweeps_anything_like_the_table(way, make, capsys):
    model = Model(rows=100_003)
    step = stepper(way, model, make().setup(model))
    for ids in batches():
        step(ids)
    tracemalloc.start()
    step(ids)
    assert tracemalloc.get_traced_memory()[1] < 100_000
    tracemalloc.stop()
    if way != "eager":
        decorated = step if way == "step" else model
        assert sg.stats(decorated).replays - sg.stats(decorated).followed >= 4
        sg.explain(decorated)
        sweeps = [x for x in capsys.readouterr().out.splitlines() if "[100003,3]" in x]
        assert all("= put rows" in line for line in sweeps) and bool(sweeps) == (way == "step")


def test_a_bad_id_changes_nothing():
    model = Model()
    step = stepper("step", model, optimizers.SGD().setup(model))
    for ids in batches():
        step(ids)
    before, ids[-1, -1] = model.embed.W.array.copy(), ROWS
    with pytest.raises(IndexError, match=f"{ROWS} is out of range"):
        step(ids)
    np.testing.assert_array_equal(model.embed.W.array, before)
