"""A scatter computes its own updates, in the order in which eager mode adds them."""

import numpy as np
import pytest

from staticgraph.compiler import compile_family
from staticgraph.ir import ops, trace
from staticgraph.ir.families import generalize, numbers_of
from tests.compiler.running import compiled


@pytest.fixture(autouse=True, params=[(8, 3), (16, 1)], ids=str)
def setting(request, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_BACKEND", "cpu")
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")
    monkeypatch.setenv("STATICGRAPH_LANES", str(request.param[0]))
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", str(request.param[1]))


def messages(x, senders, receivers):
    sent = ops.maximum(ops.take(x, senders) - ops.take(x, receivers), 0)
    return ops.scatter_add(sent, receivers, x.shape[0]), ops.scatter_add(sent * 3, senders, 5)


def graph_of(nodes, edges, row, dtype="f4"):
    """Some indices are out of range, and so clamped."""
    rng = np.random.default_rng(0)
    ends = rng.integers(-2, nodes + 2, (2, *edges)).astype("i4")
    return rng.normal(size=(nodes, *row)).astype(dtype), *ends


def assert_exact(run, arrays):
    for got, wanted in zip(run(arrays), messages(*arrays), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    "sizes", [(50, (2049,), (37,)), (7, (5, 1, 9), (3, 1, 6), "f8"), (1, (3,), (2,))], ids=str
)
def test_bits_are_eager_modes(sizes):
    arrays = graph_of(*sizes)
    assert_exact(compiled(messages, *arrays), arrays)


def test_many_messages_never_reach_memory():
    arrays = graph_of(301, (9001,), (59,))
    run = compiled(messages, *arrays)
    assert_exact(run, arrays)
    assert [step.summary.split()[0] for step in run.schedule.steps] == ["scatter_add"] * 2


def test_when_sizes_change():
    first, second = (trace(messages, *graph_of(n, (10 * n,), (n + 9,))) for n in (6, 13))
    third = trace(messages, *graph_of(11, (17,), (3,)))
    family = generalize(first, [numbers_of(second), numbers_of(third)])
    code = compile_family(family)
    for nodes, edges, width in (40, 3000, 33), (2, 0, 4), (3, 1, 1), (1, 5, 64), (4, 3, 0):
        arrays = graph_of(nodes, (edges,), (width,))
        assert_exact(code.bind(family.match(numbers_of(trace(messages, *arrays)))), arrays)
