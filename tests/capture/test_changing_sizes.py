"""Sizes that change from call to call: one schedule serves them, and gives what eager mode does."""

import io
import tracemalloc

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import compiler
from staticgraph.capture import cache
from staticgraph.capture.guards import replay
from tests.capture.kit import assert_same, grads, params, snap

SIZES = [9, 17, 8, 33, 16, 1, 15, 64, 0, 7, 2, 31, 130, 1, 0, 14, 9]


def rows(count, width=4):
    return np.random.RandomState(count).randn(count, width).astype(np.float32)


class Net(sg.Chain):
    def __init__(self):
        super().__init__(first=L.Linear(4, 6), last=L.Linear(6, 3))

    def forward(self, x):
        return F.sum(self.last(F.tanh(self.first(x))) ** 2) / max(len(x), 1)


class Branching(Net):
    def forward(self, x):
        h = F.tanh(self.first(x[:20] * 2))
        if len(x) % 7 == 0:
            h = h * len(x)
        if len(x) > 1:
            h = h - F.mean(h[: len(h) // 2], axis=0)
        return F.sum(self.last(h) ** 2) / (len(x) + 1)


def train(model_type, decorate_step, decorate_model, sizes=SIZES):
    np.random.seed(0)
    model = decorate_model(model_type())
    optimizer = sg.optimizers.MomentumSGD(0.001).setup(model)

    @decorate_step
    def step(x):
        model.cleargrads()
        loss = model(x)
        loss.backward()
        optimizer.update()
        return loss

    return [[snap(step(rows(n))), grads(model), params(model)] for n in sizes], step, model


def plain(function):
    return function


@pytest.mark.parametrize(("model", "max_traces"), [(Net, 6), (Branching, 16)])
def test_a_whole_step_ends_where_eager_mode_does(model, max_traces):
    seen, step, _ = train(model, sg.static_graph, plain)
    assert_same(train(model, plain, plain)[0], seen)
    assert sg.stats(step).traces <= max_traces and not sg.stats(step).fallbacks


@pytest.mark.parametrize("model", [Net, Branching])
def test_a_decorated_link_ends_where_eager_mode_does(model):
    seen, _, link = train(model, plain, sg.static_graph)
    assert_same(train(model, plain, plain)[0], seen)
    assert not sg.stats(link).fallbacks


@pytest.mark.parametrize("decorators", [(sg.static_graph, plain), (plain, sg.static_graph)])
def test_a_new_size_generates_no_code(monkeypatch, decorators):
    compiles = []
    for name in ("compile_graph", "compile_family"):
        original = getattr(compiler, name)
        monkeypatch.setattr(compiler, name, lambda *a, f=original: compiles.append(f) or f(*a))
    train(Net, *decorators, sizes=[5, 9, 12])
    few = len(compiles)
    train(Net, *decorators, sizes=[5, 9, 12, *range(13, 50)])
    assert len(compiles) == 2 * few


def test_double_backprop_takes_changing_sizes():
    def penalties(jit):
        np.random.seed(0)
        model, seen = jit(Net()), []
        for count in (3, 8, 5, 17):
            x = sg.Variable(rows(count))
            (slope,) = sg.grad([model(x)], [x], enable_double_backprop=True)
            model.cleargrads()
            F.sum(slope**2).backward()
            seen.append(grads(model))
        return seen

    assert_same(penalties(plain), penalties(sg.static_graph))


def test_a_growing_cache_is_one_family():
    step = sg.static_graph(lambda x, kept: F.concat([kept, F.mean(kept, 0, keepdims=True) + x], 0))
    kept = expected = rows(2)
    for count in range(40):
        x = rows(count + 1)[:1]
        kept, expected = step(x, kept).array, np.vstack([expected, expected.mean(0) + x])
    np.testing.assert_allclose(kept, expected, 1e-4, 1e-5)
    assert sg.stats(step).traces == 2


def test_a_shape_that_recurs_is_replayed_on_the_familys_code():
    f = sg.static_graph(lambda x: F.tanh(x))
    held = [(count, f(rows(count))) for _ in range(14) for count in range(2, 12)]
    for count, y in held:
        np.testing.assert_allclose(y.array, np.tanh(rows(count)), 1e-5)
    counts = sg.stats(f)
    assert counts.traces == 2 and counts.replays - counts.followed >= 60


def test_the_shape_of_most_calls_gets_code_of_its_own(monkeypatch):
    monkeypatch.setattr(replay, "FIRST_PATIENCE", 10)
    f = sg.static_graph(lambda x: F.tanh(x))
    for count in [3] + [8] * 30:
        np.testing.assert_allclose(f(rows(count)).array, np.tanh(rows(count)), 1e-5)
    assert sg.stats(f).traces == 3
    assert "one set of sizes has come in most calls" in explanation(f)


def explanation(f):
    sg.explain(f, text := io.StringIO())
    return text.getvalue()


def test_explain_says_which_sizes_vary_and_what_caused_each_compile():
    f = sg.static_graph(lambda x: F.tanh(x))
    for shape in [(8, 4), (5, 4), (6, 4), (6, 3)]:
        f(rows(*shape))
    text = explanation(f)
    assert "sizes that vary: x: f32[n0,n1]" in text
    assert "recompiled: x: f32[8,4] -> f32[5,4]" in text
    assert "has the size 3, which had always been 4" in text


def test_an_adaptive_loss_scale_does_not_compile_on_every_step():
    model, optimizer = Net(), sg.optimizers.SGD(1e-4)
    optimizer.setup(model).loss_scaling()
    step = sg.static_graph(lambda x: optimizer.update(model, x))
    for _ in range(12):
        step(rows(5))
    assert sg.stats(step).traces <= 6


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_SCHEDULES", 2)
    f = sg.static_graph(lambda x, function: function(x))
    for function in [F.tanh, F.tanh, F.tanh, F.sin, F.cos, F.exp, F.tanh]:
        assert_same(function(rows(3)).array, f(rows(3), function).array)
    assert len(f.decoration.cache.codes()) == 2 and sg.stats(f).traces == 5


def test_spare_outputs_go_before_code_does(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    model = Net()
    step = sg.static_graph(lambda x: model(x).backward())
    for _ in range(4):
        model.cleargrads()
        step(rows(3))
        step(rows(3))
    assert sg.stats(step).traces == 2
    assert not any(code.spares.are_kept for code in step.decoration.cache.codes())


@pytest.fixture(scope="module", params=["dense", "strided"])
def table(request):
    """Far larger than what a compile needs for a moment."""
    whole = np.arange(120_000 * 101, dtype=np.float32).reshape(-1, 101)
    return whole if request.param == "dense" else whole[:, :-1]


PARTS = {
    "rows": lambda table, ids: F.sum(table[ids]),
    "lookup": lambda table, ids: F.sum(F.embed_id(ids, table)),
    "slice": lambda table, ids: F.sum(F.tanh(sg.as_variable(table)[5:9])),
}


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("part", PARTS)
def test_no_call_copies_a_whole_array_to_use_a_part(part, table, reads):
    def function(table, ids):
        y = PARTS[part](table, ids)
        return y.item() if reads else y

    f, ids = sg.static_graph(function), np.arange(32)
    sg.static_graph(function)(table, ids)  # So that nothing is imported or compiled anew below.
    tracemalloc.start()
    try:
        seen = [snap(f(table, ids + call)) for call in range(6)]
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 2
    finally:
        tracemalloc.stop()
    assert_same([snap(function(table, ids + call)) for call in range(6)], seen)


def test_padding_inside_a_step_replays():
    f = sg.static_graph(lambda parts: sg.dataset.concat_examples(parts, padding=-1))
    for seed in range(4):
        parts = [rows(count + seed)[:count, :width] for count, width in [(3, 2), (1, 4), (2, 1)]]
        parts = [np.ascontiguousarray(part) for part in parts]
        assert_same(sg.dataset.concat_examples(parts, padding=-1), f(parts))
    assert sg.stats(f).replays > sg.stats(f).followed
