"""Python loops that the compiler rolls up again give what they gave."""

import os
import random

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.compiler.passes.rolling import periods, rebuilding, roll_loops, runs
from staticgraph.ir import Spec, interpret, ops, trace, verify
from staticgraph.ir.scan import Scan
from tests.functions import test_scan as programs
from tests.functions.test_scan import zeros


def collects_states(scan, m, x, ids):
    return programs.python_loop(m.cell, zeros(x), x, reverse=True)


def adds_up_losses(scan, m, x, ids):
    h, loss = zeros(x), 0
    for t, words in enumerate(F.separate(m.embed(ids))):
        h = m.cell(F.dropout(h, 0.1), words + x[t])[0]
        loss += F.softmax_cross_entropy(m.out(h), ids[t])
    return h, loss


def depends_on_time(scan, m, x, ids):
    earlier, h = zeros(x), m.on_x(x[0])
    for t in range(len(x)):
        earlier, h = h, F.tanh(m.on_h(h) * (0.5 + t / len(x)) - earlier)
    return h


def nests_loops(scan, m, x, ids):
    h = zeros(x)
    for row in x:
        for _ in range(2):
            h = m.cell(h, row)[0]
    return h


def goes_both_ways(scan, m, x, ids):
    states = [zeros(x), zeros(x)]
    for side, order in enumerate((1, -1)):
        for t in range(len(x))[::order]:
            states[side] = m.cell(states[side], x[t])[0]
    return states


def kernels_of(function):
    (code,) = function.decoration.cache.codes()
    return str(code.text).splitlines()


@pytest.mark.parametrize(
    "program", [collects_states, adds_up_losses, depends_on_time, nests_loops, goes_both_ways]
)
def test_training_needs_as_few_kernels_for_any_length(program):
    lines = kernels_of(programs.compare(program, "inside", [(100, 2)]))
    assert len(lines) < 100 and any("loop of" in line for line in lines)


def test_layers_with_weights_of_their_own_stay_as_they_are():
    def deep(x, *weights):
        for weight in weights:
            x = ops.tanh(ops.matmul(x, weight))
        return x

    graph = trace(deep, *[Spec((16, 16), "f4")] * 200)
    assert roll_loops(graph) is graph


@pytest.mark.parametrize("kept", [range(20, 300, 20), range(99, 300, 100), range(250, 300)])
def test_a_few_kept_states_do_not_store_all(kept):
    def simulation(x):
        states = [x := ops.tanh(x) + x for _ in range(300)]
        return [states[t] for t in kept]

    x = np.linspace(-9, 9, 1 << 14, dtype=np.float32)
    rolled = roll_loops(trace(simulation, Spec(x.shape, x.dtype)))
    np.testing.assert_array_equal(interpret(rolled, [x]), simulation(x))
    assert max(node.size for node in rolled.nodes) <= len(kept) * x.size
    assert len(rolled.nodes) < 200 or kept.step == 20


def random_loops(rng):
    """Loops that read each other's values, in any order and with lags, and have odd steps."""
    plans = []
    for _ in range(rng.randint(1, 3)):
        step = [(rng.randrange(4), rng.random(), rng.random()) for _ in range(rng.randint(2, 5))]
        plans.append((step, rng.randint(8, 12), rng.choice([1, -1]), rng.randrange(-20, 12)))
    kept = [rng.random() for _ in range(4)]

    def function(xs, w):
        history = [ops.reshape(ops.slice_axis(xs, 0, i, i + 1), (2, 2)) for i in range(24)]
        for step, count, order, odd in plans:
            earlier, values = history, [w * 0.5, w + 1, w, w - 1] * 2
            for t in range(count)[::order]:
                for kind, a, b in step:
                    rows = ops.slice_axis(xs, 0, 2 * t, 2 * t + 2)
                    choices = [*values[-8:], w, earlier[t - 12], earlier[-1 - t], ops.sum(rows, 0)]
                    x, y = (choices[int(len(choices) * abs(n - (t == odd) * 0.5))] for n in (a, b))
                    made = [x + y, ops.matmul(x, y), x * (t / 7), ops.transpose(x) - y][kind]
                    values.append(ops.tanh(made))
            history = earlier + values[8 + len(step) - 1 :: len(step)]
        joined = ops.concat(history[24:][:: 1 if kept[0] < 0.5 else -1], int(kept[1] < 0.5))
        return [joined] * (kept[2] < 0.7) + [history[-1], history[24 + int(kept[3] * 8)]]

    return trace(function, Spec((24, 2, 2), "f8"), Spec((2, 2), "f8"))


def test_random_loops_keep_their_values(monkeypatch):
    for module in (periods, runs, rebuilding):
        monkeypatch.setattr(module, "FEWEST_STEPS", 5)
    monkeypatch.setattr(rebuilding, "_FEWEST_NODES", 0)
    seeds, count = range(int(os.environ.get("STATICGRAPH_TEST_GRAPHS", 60))), 0
    for seed in seeds:
        graph = random_loops(random.Random(seed))
        arrays = [np.random.default_rng(seed).standard_normal(x.shape) for x in graph.inputs]
        verify(rolled := roll_loops(graph))
        count += any(isinstance(node.op, Scan) for node in rolled.nodes)
        expected, ways = interpret(graph, arrays), [interpret(rolled, arrays)]
        ways += [sg.compiler.compile_graph(graph)(arrays)] if seed % 10 == 0 else []
        for found in ways:
            for ours, theirs in zip(found, expected, strict=True):
                np.testing.assert_allclose(ours, theirs, 1e-9, 1e-11, err_msg=f"seed {seed}")
    assert count > len(seeds) // 2


def arena_of(forward):
    """Return the bytes that a training step of 24 uses of one layer takes, and its gradient."""
    np.random.seed(0)
    sg.seed(0)
    link = L.Linear(32, 32)

    @sg.static_graph
    def step(x):
        link.cleargrads()
        F.sum(forward(lambda h: F.dropout(F.tanh(link(h)), 0.1), sg.as_variable(x))).backward()

    for _ in range(3):
        step(np.ones((64, 32), np.float32))
    assert sg.stats(step).replays > sg.stats(step).followed
    return step.decoration.cache.codes()[0].text.arena_bytes, link.W.grad


def repeated(layer, h, count):
    return F.scan(lambda h, _: (layer(h), None), h, length=count)[0]


def forgetting(layer, h):
    for _ in range(6):
        h = F.forget(lambda h: layer(layer(layer(layer(h)))), h)
    return h


def recomputing(layer, h):
    return F.scan(lambda h, _: (repeated(layer, h, 4), None), h, length=6, recompute=True)[0]


@pytest.mark.parametrize("forward", [forgetting, recomputing])
def test_recomputing_saves_memory(forward):
    (plain, expected), (lean, gradient) = (
        arena_of(lambda f, h: repeated(f, h, 24)),
        arena_of(forward),
    )
    assert lean < plain / 2
    np.testing.assert_allclose(gradient, expected, 1e-3, 1e-4)


def test_rolled_segments_that_are_forgotten_share_their_memory():
    link, embed = L.Linear(32, 32), L.EmbedID(5, 32)

    def segment(h, ids):
        for t in range(48):
            h = F.tanh(link(h) + embed(ids[t]))
        return h

    @sg.static_graph
    def step(h, ids):
        for part in ids:
            h = F.forget(segment, h, part)
        F.sum(h).backward()

    step(h := np.ones((16, 32), np.float32), np.zeros((5, 48, 16), np.int32))
    (code,) = step.decoration.cache.codes()
    assert "loop of" in str(code.text) and code.text.arena_bytes < 4 * 48 * h.nbytes


def test_a_profile_shows_the_kernels_inside_loops():
    step = sg.static_graph(lambda x: recomputing(lambda h: F.tanh(h @ h), x))
    step(x := np.ones((8, 8), np.float32))
    with sg.profile() as profile:
        step(x)
    (product,) = (kernel for kernel in profile.kernels if "contract" in kernel.name)
    assert product.runs == 24 and 0 < product.seconds < 1
