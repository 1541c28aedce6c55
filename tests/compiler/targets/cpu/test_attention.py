"""The attention kernels against eager mode."""

import functools
import os

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.compiler import compile_family
from staticgraph.compiler.passes.rolling import runs
from staticgraph.compiler.targets.cpu import attention as choosing
from staticgraph.ir import interpret
from staticgraph.ir.families import generalize, numbers_of
from staticgraph_kernels.cpu import host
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
    window,
    with_gradients,
)


@pytest.fixture(autouse=True)
def _fused_at_any_size_among_canaries(monkeypatch):
    monkeypatch.setattr(choosing, "_is_quicker", lambda *_: True)
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")


def on_machine(monkeypatch, lanes, threads):
    monkeypatch.setenv("STATICGRAPH_LANES", str(lanes))
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", str(threads))


@pytest.mark.parametrize("name", MASKED)
def test_nan_and_infinities_reach_what_they_do_in_eager_mode(name):
    function, *mask = MASKED[name]
    both, arrays = Both(with_gradients(function)), operands()
    both.check(*arrays, *mask)
    for number in range(4):
        for value in (np.nan, np.inf, -np.inf):
            for row in (0, 18, -1):
                spoiled = [x.copy() for x in arrays]
                spoiled[number][0, row, 1] = value
                both.check(*spoiled, *mask)


def test_a_query_without_a_key_gives_zeros_and_no_gradient():
    allowed, arrays = window(37, 45), operands()
    for mask in allowed, np.where(allowed, 0, -np.inf):
        y, gq, gk, gv = with_gradients(attention)(*arrays, mask)
        assert not y[:, :2].any() and not gq[:, :2].any() and y[:, 2:].all()
        assert np.isfinite(gk).all() and np.isfinite(gv).all()


def test_a_hidden_key_may_be_nan_but_a_hidden_value_may_not():
    q, k, v, _ = operands()
    k[:, -1], v[:, -1, 0] = np.nan, np.nan
    y = causal(q, k, v).array
    assert np.isnan(y[..., 0]).all() and np.isfinite(y[..., 1:]).all()


def test_an_overflow_at_a_hidden_key_is_not_skipped():
    q, k, v, gy = operands()
    v[0, -1], gy[0, 0] = 1e30, 1e30
    assert np.isnan(Both(with_gradients(causal)).check(q, k, v, gy)[1][0, 0]).all()


@pytest.mark.parametrize(("lanes", "threads"), [(4, 1), (8, 64), (16, 3)])
def test_widths_and_threads(monkeypatch, lanes, threads):
    on_machine(monkeypatch, lanes, threads)
    monkeypatch.setattr(host, "_l2_bytes", lambda: 128 << 10)  # So that blocks are long.
    both, arrays = Both(with_gradients(causal)), operands((1, 2), 333, 290, 41, 70, shared=(1, 1))
    for first, second in zip(both.check(*arrays), both.compiled(*arrays), strict=True):
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-13), ("f2", 2e-3)])
def test_dtypes(dtype, tolerance):
    function = functools.partial(causal, dropout_ratio=0.5)
    both = Both(with_gradients(function), tolerance=tolerance)
    both.check(*operands(batch=(), dtype=dtype), normal(37, 45, dtype=dtype))


def test_bfloat16_products_round_the_weights_too():
    arrays = operands()
    with sg.using_config("matmul_precision", "bfloat16"):
        expected = with_gradients(causal)(*arrays)
        got = Both(with_gradients(causal), tolerance=1e-2).check(*arrays)
    for ours, theirs in zip(got, expected, strict=True):
        assert np.median(np.abs(ours - theirs)) < 1e-6


@pytest.mark.parametrize("wanted", [(), (0,), (1,), (2,)], ids=str)
def test_some_gradients_alone(wanted):
    Both(with_gradients(attention, wanted), 1 + len(wanted)).check(*operands())


def test_strided_and_broadcast_operands():
    def function(q, k, v, rows, scale):
        q, k = q[:, ::-1, ::2], F.broadcast_to(k[:1, :, :1], (1, 45, 3))
        return attention(q, k, v, rows, scale=scale)

    Both(with_gradients(function)).check(*operands(), normal(37, 1) > 0, np.array(0.7, "f4"))


def test_weights_that_are_needed_elsewhere_are_stored():
    def step(q, k, v, gy, bias):
        bias = sg.Variable(bias)
        return [sg.grad([attention(q, k, v, bias)], [bias], [sg.Variable(gy)])[0].array]

    Both(step, kernels=0).check(*operands(), normal(37, 45))


def test_second_derivatives():
    def step(q, k, v, gy):
        xs = [sg.Variable(x) for x in (q, k, v)]
        first = sg.grad([causal(*xs)], xs, [sg.Variable(gy)], enable_double_backprop=True)
        return [x.array for x in sg.grad([sum(F.sum(x * x) for x in first)], xs)]

    Both(step, kernels=0).check(*operands())


@pytest.mark.parametrize("sizes", [(0, 37, 45), (2, 0, 45), (2, 37, 0), (2, 1, 45), (1, 37, 1)])
def test_sizes_of_0_and_1(sizes):
    step, arrays = with_gradients(causal), operands(sizes[:1], *sizes[1:])
    for ours, theirs in zip(sg.static_graph(step)(*arrays), step(*arrays), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(("lanes", "threads"), [(8, 5), (16, 1)])
def test_open_sizes(monkeypatch, lanes, threads):
    on_machine(monkeypatch, lanes, threads)
    sizes = [(2, 150, 120), (3, 40, 50), (1, 1, 1), (7, 2, 300), (1, 301, 3), (0, 5, 5), (2, 0, 9)]
    inputs = [[*operands((b,), m, n), normal(b, m, n) < 1] for b, m, n in sizes]
    graphs = list(map(graph_of, inputs))
    family = generalize(graphs[0], [numbers_of(graphs[1])])
    code = compile_family(family)
    assert str(code).count(" attention ") == 2
    for graph, arrays in zip(graphs, inputs, strict=True):
        got = code.bind(family.match(numbers_of(graph)))(arrays)
        for ours, theirs in zip(got, interpret(graph, arrays), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-5, equal_nan=False)


def test_a_backward_pass_outside_the_call_sees_updates_as_eager_mode_does():
    def gradients(function):
        xs = [sg.Variable(x.copy()) for x in arrays[:3]]
        sg.seed(0)
        y = function(*xs)
        xs[0].array += 1
        xs[1].array *= 2
        return sg.grad([y], xs, [sg.Variable(arrays[3])])

    arrays, function = operands(), MASKED["dropout"][0]
    expected = gradients(function)
    got = gradients(decorated := sg.static_graph(lambda *xs: function(*xs)))
    assert attention_kernels(decorated) == 2
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours.array, theirs.array, atol=2e-5)


@pytest.mark.parametrize("is_whole_step", [True, False])
def test_memory_grows_with_the_length(monkeypatch, is_whole_step):
    def forward(x):
        return F.sum(causal(*F.separate(x * 2), dropout_ratio=0.1))

    def largest_bytes(length):
        function = forward if is_whole_step else sg.static_graph(forward)

        def step(x):
            return sg.grad([function(x := sg.Variable(x))], [x])[0]

        with sg.profile() as profile:
            (sg.static_graph(step) if is_whole_step else step)(normal(3, length, 8))
        return max(kernel.bytes for kernel in profile.kernels)

    monkeypatch.undo()
    on_machine(monkeypatch, 8, 1)
    short, long = largest_bytes(512), largest_bytes(2048)
    assert long < 4.1 * short and long < 2048 * 2048


@pytest.mark.parametrize(("queries", "kernels"), [(1, 0), (128, 1)])
def test_one_query_at_a_time_is_not_fused(monkeypatch, queries, kernels):
    monkeypatch.undo()
    Both(with_gradients(attention, ()), kernels).check(*operands(queries=queries, keys=128))


def test_attention_in_a_loop():
    def looped(q, k, v):
        return F.scan(lambda h, x: (h + causal(h, F.tanh(x), x), None), q, F.stack([k, v, k]))[0]

    Both(with_gradients(looped), 2, 1e-4).check(*operands(features=6))


def test_repeated_layers_are_not_rolled_into_a_stack_of_weights(monkeypatch):
    def repeated(q, k, v):
        for _ in range(runs.FEWEST_STEPS + 2):
            q = F.tanh(causal(q, k, v))
        return q

    monkeypatch.setattr(runs, "_UNREAD_BYTES", 1000)
    Both(with_gradients(repeated), 2 * (runs.FEWEST_STEPS + 2)).check(*operands(features=6))


@pytest.mark.parametrize("seed", range(int(os.environ.get("STATICGRAPH_TEST_ATTENTIONS", 3))))
def test_random_shapes_masks_and_machines(monkeypatch, seed):
    dice = np.random.default_rng(seed)
    on_machine(monkeypatch, dice.choice([4, 8, 16]), dice.choice([1, 2, 7]))
    function, arrays = random_attention(dice)
    Both(with_gradients(function), 2, 1e-4).check(*arrays)


@pytest.mark.parametrize(("length", "kernels"), [(40, 0), (730, 2)])
def test_few_unmasked_weights_are_saved_for_a_backward_pass_outside_the_call(length, kernels):
    def gradients(function):
        xs = [sg.Variable(x) for x in arrays[:3]]
        return sg.grad([function(*xs)], xs, [sg.Variable(arrays[3])])

    arrays, decorated = operands((), length, length), sg.static_graph(lambda *xs: attention(*xs))
    for ours, theirs in zip(gradients(decorated), gradients(attention), strict=True):
        np.testing.assert_allclose(ours.array, theirs.array, atol=2e-5)
    assert attention_kernels(decorated) == kernels
