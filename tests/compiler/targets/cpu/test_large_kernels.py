"""Sizes at which kernels are blocked for the cache, cut into chunks and shared among threads."""

import numpy as np
import pytest

from staticgraph.functions.conv.convolution_ops import Convolution, ConvolutionWeightGradient
from staticgraph.ir import ops
from tests.compiler.running import compiled, run

TEAMS = [(16, 1), (16, 2), (8, 3), (4, 8)]
PRODUCTS = [
    ("mk,kn->mn", {"m": 101, "n": 1003, "k": 1499}),
    ("mk,nk->mn", {"m": 7, "n": 331, "k": 5003}),
    ("km,kn->mn", {"m": 1201, "n": 640, "k": 601}),
    ("bmk,bnk->bmn", {"b": 5, "m": 57, "n": 57, "k": 40}),
    ("pkqm,qnpk->mn", {"p": 3, "q": 37, "k": 43, "m": 33, "n": 70}),
]


@pytest.fixture(params=TEAMS, ids=lambda team: f"{team[0]}-lanes-{team[1]}-threads", autouse=True)
def team(request, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_LANES", str(request.param[0]))
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", str(request.param[1]))
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")


def whole_numbers(*shape, dtype="f4"):
    """Sums of these are exact in any order, so results can be compared bit for bit."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("subscripts", "sizes"), PRODUCTS, ids=[p[0] for p in PRODUCTS])
def test_contraction_with_epilogue(subscripts, sizes, dtype):
    letters = subscripts.split("->")[0].split(",")
    a, b = (whole_numbers(*map(sizes.get, axes), dtype=dtype) for axes in letters)
    bias = whole_numbers(sizes["n"], dtype=dtype)
    executable = compiled(
        lambda a, b, c: ops.maximum(ops.contract(subscripts, a, b) + c, 0), a, b, bias
    )
    wanted = np.maximum(np.einsum(subscripts, a, b, optimize=True) + bias, 0)
    np.testing.assert_array_equal(executable([a, b, bias])[0], wanted)


@pytest.mark.parametrize(("side", "stride"), [(7, 1), (13, 2)])
def test_convolution_whose_tiles_run_on_from_line_to_line(side, stride):
    x, W = whole_numbers(2, side, side, 70), whole_numbers(75, 70, 3, 3)
    convolution = Convolution.over((side, side), 3, stride, 1, groups=1)

    def function(x, W):
        x = ops.transpose(x, (0, 3, 1, 2))
        y = ops.sign(convolution(x, W))
        padded = ops.pad(ops.transpose(y, (0, 2, 3, 1)), [(0, 0), (1, 1), (1, 1), (0, 0)])
        return padded, convolution.sibling(ConvolutionWeightGradient)(x, y)

    for ours, theirs in zip(compiled(function, x, W)([x, W]), function(x, W), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((300_007,), (0,)), ((4099, 37), (0,)), ((6, 50, 51, 20), (0, 1, 2)), ((3, 70_001), (1,))],
)
def test_reduction_of_a_stored_map(shape, axes):
    x = whole_numbers(*shape)

    def function(x):
        y = ops.absolute(x) + x
        return ops.sum(y, axes), ops.max(y * x, axes), y

    total, largest, y = compiled(function, x)([x])
    np.testing.assert_array_equal(y, abs(x) + x)
    np.testing.assert_array_equal(total, y.sum(axes))
    np.testing.assert_array_equal(largest, (y * x).max(axes))


@pytest.mark.parametrize("width", [100, 9001])
def test_softmax_over_long_rows(width):
    def softmax(x):
        e = ops.exp(x - ops.max(x, 1, keepdims=True))
        return e / ops.sum(e, 1, keepdims=True)

    x = whole_numbers(41, width)
    np.testing.assert_allclose(run(softmax, x), softmax(x), 1e-5)
