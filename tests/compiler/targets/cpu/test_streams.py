"""A large matrix-vector product takes several rows at once, whatever their number."""

import numpy as np
import pytest

from staticgraph.compiler import compile_graph
from staticgraph.ir import Graph, ops, trace
from staticgraph_kernels.cpu.streams import in_streams


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def product(matrix, vector, bias):
    return ops.maximum(ops.sum(matrix * vector, -1) + bias, 0)


@pytest.mark.parametrize("shape", [(256, 128), (257, 300), (67, 1001), (3, 202, 64), (9999, 5)])
def test_each_row_is_summed(shape, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")
    matrix, vector, bias = arrays = [whole_numbers(*x) for x in (shape, shape[-1:], shape[-2:-1])]
    executable = compile_graph(trace(product, *arrays))
    np.testing.assert_array_equal(executable(arrays)[0], np.maximum(matrix @ vector + bias, 0))
    (step,) = executable.schedule.steps
    assert (in_streams(step.work) != step.work) == (shape[-1] > 5)


def test_no_row_is_updated_twice():
    matrix, vector, bias = arrays = [whole_numbers(*x) for x in [(257, 300), (300,), (257,)]]
    expected, graph = np.maximum(matrix @ vector + bias, 0), trace(product, *arrays)
    compile_graph(Graph(graph.inputs, (), ((graph.inputs[2], graph.outputs[0]),)))(arrays)
    np.testing.assert_array_equal(bias, expected)
