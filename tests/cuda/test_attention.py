"""Attention on a GPU, as its parts and as kernels of its own."""

import functools
import os

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.compiler import compile_family, compile_graph
from staticgraph.compiler.targets.cuda import attention as choosing
from staticgraph.ir import interpret
from staticgraph.ir.families import generalize, numbers_of
from tests.compiler.attentions import (
    MASKED,
    Both,
    attention,
    attention_kernels,
    causal,
    graph_of,
    normal,
    operands,
    random_attention,
    with_gradients,
)
from tests.cuda.backends import to_host


def options(name, queries, keys):
    rng = np.random.default_rng(keys)
    allowed = rng.random((queries, keys)) < 0.6
    allowed[0] = False  # A query with no key gives zeros.
    return {
        "causal": ((), {"causal": True}),
        "masked": ((allowed,), {}),
        "biased": ((np.where(allowed, rng.random(allowed.shape), -np.inf).astype("f"),), {}),
    }[name]


@pytest.mark.parametrize("name", ["causal", "masked", "biased"])
def test_attention_and_its_gradients_are_the_cpus(backend, name, capsys):
    keywords = options(name, 1, 1)[1]

    def step(q, k, v, gy, *mask):
        xs = [sg.Variable(x) for x in (q, k, v)]
        y = F.scaled_dot_product_attention(*xs, *mask, **keywords)
        return [x.array for x in (y, *sg.grad([y], xs, [gy]))]

    decorated, rng = sg.static_graph(step), np.random.default_rng(0)
    for length in 37, 37, 37, 21, 50, 9:
        arrays = [rng.standard_normal((2, 3, length, n), "f") for n in (8, 8, 5, 5)]
        arrays += options(name, length, length)[0]
        for found, wanted in zip(decorated(*map(backend.send, arrays)), step(*arrays), strict=True):
            np.testing.assert_allclose(to_host(found), wanted, 1e-4, 1e-5)
    stats = sg.stats(decorated)
    assert stats.fallbacks == 0 and stats.replays > stats.followed
    sg.explain(decorated)
    assert capsys.readouterr().out.count(" attention gradient ") == 2  # For changing lengths.


@pytest.fixture
def fused(backend, monkeypatch):
    monkeypatch.setattr(choosing, "MOST_STORED_BYTES", 0)

    def both(function, wanted=(0, 1, 2), kernels=3, tolerance=2e-5):
        return Both(with_gradients(function, wanted), kernels, tolerance, backend.send)

    return both


@pytest.mark.parametrize("name", ["causal and padded", "added", "dropout", "filled by hand"])
def test_nan_and_infinities_reach_what_they_do_in_eager_mode(fused, name):
    function, *mask = MASKED[name]
    both, arrays = fused(function), operands()
    both.check(*arrays, *mask)
    for number in range(4):
        for value, row in (np.nan, 0), (np.inf, 18), (-np.inf, -1):
            spoiled = [x.copy() for x in arrays]
            spoiled[number][0, row, 1] = value
            both.check(*spoiled, *mask)


def test_tiles_that_a_causal_mask_hides_still_carry_nan(fused):
    both, arrays = fused(causal), operands((2, 1), 150, 131, 70, 20, shared=(1, 1))
    both.check(*arrays)
    for number in range(4):
        for row in 0, -1:
            spoiled = [x.copy() for x in arrays]
            spoiled[number][0, 0, row, 1] = np.nan
            both.check(*spoiled)


def test_float64_with_dropout(fused):
    both = fused(functools.partial(causal, dropout_ratio=0.5), tolerance=1e-13)
    both.check(*operands((), features=40, dtype="f8"), normal(37, 45, dtype="f8"))


def test_bfloat16_products_round_the_weights_too(fused):
    arrays = operands()
    with sg.using_config("matmul_precision", "bfloat16"):
        expected = with_gradients(causal)(*arrays)
        got = fused(causal, tolerance=1e-2).check(*arrays)
    for ours, theirs in zip(got, expected, strict=True):
        assert np.median(np.abs(ours - theirs)) < 1e-6


@pytest.mark.parametrize(("wanted", "kernels"), [((0,), 2), ((2,), 3)], ids=str)
def test_some_gradients_alone(fused, wanted, kernels):
    fused(attention, wanted, kernels).check(*operands())


def test_attention_in_a_loop(fused):
    def looped(q, k, v):
        return F.scan(lambda h, x: (h + causal(h, F.tanh(x), x), None), q, F.stack([k, v, k]))[0]

    fused(looped, tolerance=1e-4).check(*operands(features=6))


def test_a_backward_pass_outside_the_call_sees_updates_as_eager_mode_does(backend, fused):
    def gradients(function, send):
        xs = [sg.Variable(send(x.copy())) for x in arrays[:3]]
        y = function(*xs)
        xs[0].array += 1
        xs[1].array *= 2
        return [to_host(x.array) for x in sg.grad([y], xs, [sg.Variable(send(arrays[3]))])]

    arrays, decorated = operands(), sg.static_graph(lambda *xs: causal(*xs))
    got, expected = gradients(decorated, backend.send), gradients(causal, np.asarray)
    assert attention_kernels(decorated) == 3
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_heads_too_wide_for_the_registers_are_not_fused(fused):
    fused(attention, (), 0).check(*operands(features=choosing.WIDEST + 1))


def test_open_sizes(backend):
    sizes = [(2, 70, 120), (3, 40, 50), (1, 1, 1), (7, 2, 130), (0, 5, 5), (2, 0, 9)]
    inputs = [[*operands((b,), m, n), normal(b, m, n) < 1] for b, m, n in sizes]
    graphs = list(map(graph_of, inputs))
    family = generalize(graphs[0], [numbers_of(graphs[1])])
    code = compile_family(family, list(map(backend.send, inputs[0])))
    assert str(code).count(" attention ") == 3
    for graph, arrays in zip(graphs, inputs, strict=True):
        got = code.bind(family.match(numbers_of(graph)))(list(map(backend.send, arrays)))
        for ours, theirs in zip(got, interpret(graph, arrays), strict=True):
            np.testing.assert_allclose(to_host(ours), theirs, atol=2e-5, equal_nan=False)


def test_memory_grows_with_the_length(backend):
    def arena_bytes(length):
        arrays = [*operands((4,), length, length), normal(4, 1, length) < 1]
        return compile_graph(graph_of(arrays), list(map(backend.send, arrays))).arena_bytes

    short, long = arena_bytes(4096), arena_bytes(16384)
    assert long < 4.1 * short and long < 16384 * 1000


@pytest.mark.parametrize("seed", range(int(os.environ.get("STATICGRAPH_TEST_ATTENTIONS", 1))))
def test_random_shapes_and_masks(fused, seed):
    function, arrays = random_attention(np.random.default_rng(seed))
    fused(function, tolerance=1e-4).check(*arrays)
