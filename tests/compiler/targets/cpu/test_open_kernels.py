"""Kernels whose sizes come from the table, far beyond the examples that they were made for."""

import numpy as np
import pytest

from staticgraph.compiler import compile_family
from staticgraph.functions.conv.convolution_ops import Convolution, ConvolutionWeightGradient
from staticgraph.functions.conv.sliding import Fold, Unfold
from staticgraph.ir import interpret, ops, trace
from staticgraph.ir.families import generalize, numbers_of
from staticgraph_kernels.cpu import host


@pytest.fixture(params=[(4, 1), (8, 3), (16, 2)], ids=str)
def check(request, monkeypatch):
    """Sums of small whole numbers are exact in any order, so results are compared bit for bit."""
    monkeypatch.setenv("STATICGRAPH_LANES", str(request.param[0]))
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", str(request.param[1]))
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")
    monkeypatch.setattr(host, "_l2_bytes", lambda: 256 << 10)

    def check(function, shapes_for, *sizes):
        rng = np.random.default_rng(0)
        inputs = [[rng.integers(-3, 4, s).astype("f4") for s in shapes_for(*n)] for n in sizes]
        graphs = [trace(function, *arrays) for arrays in inputs]
        family = generalize(graphs[0], [numbers_of(graphs[1])])
        code = compile_family(family)
        for graph, arrays in zip(graphs, inputs, strict=True):
            got = code.bind(family.match(numbers_of(graph)))(arrays)
            for ours, theirs in zip(got, interpret(graph, arrays), strict=True):
                np.testing.assert_array_equal(ours, theirs)

    return check


@pytest.mark.parametrize("subscripts", ["mk,nk->mn", "km,kn->mn", "bmk,kbn->bmn"])
def test_products_of_many_bands_blocks_and_slabs(check, subscripts):
    def shapes_for(*sizes):
        size = dict(zip("bmnk", sizes, strict=True))
        return [[size[axis] for axis in x] for x in subscripts.split("->")[0].split(",")]

    sizes = [(2, 5, 7, 9), (3, 8, 4, 6), (1, 1, 1, 1), (1, 2000, 70, 300), (2, 3, 1100, 513)]
    sizes += (5, 40, 33, 0), (3, 9, 64, 256)
    check(lambda a, b: ops.contract(subscripts, a, b) + 1, shapes_for, *sizes)


@pytest.mark.parametrize("subscripts", ["mk,nk->mn", "mk,kn->mn"])
def test_a_weight_beyond_the_cache(check, subscripts):
    def shapes_for(rows):
        return (rows, 530), (530, 530)

    check(lambda x, W: ops.contract(subscripts, x, W), shapes_for, (3,), (9,), (1,), (500,))


def test_convolutions_of_wide_and_of_tall_images(check):
    def function(x, W):
        convolution = Convolution.over(x.shape[2:], 3, 1, 1, groups=1)
        y = convolution(x, W)
        return y, convolution.sibling(ConvolutionWeightGradient)(x, ops.sign(y))

    def shapes_for(count, height, width):
        return (count, 5, height, width), (18, 5, 3, 3)

    sizes = (2, 5, 7), (3, 8, 4), (1, 1, 1), (2, 3, 600), (1, 300, 2), (90, 2, 3)
    check(function, shapes_for, *sizes)


def test_a_long_sum_in_chunks_whose_last_may_be_empty(check):
    def function(x):
        return ops.sum(x, 0), ops.max(x, 0), ops.sum(x * x)

    check(function, lambda rows: [(rows, 100)], (700,), (900,), (1,), (127,), (128,), (4096,))


def test_lanes_beyond_a_rows_end_count_for_nothing(check):
    def function(x):
        return ops.sum(x + 1, 1), ops.max(x - 5, 1), x - ops.min(x + 5, 1, keepdims=True)

    check(function, lambda length: [(3, length)], (40,), (50,), *((n,) for n in range(1, 35)))


def test_a_gap_that_the_examples_lacked_is_filled(check):
    def shapes_for(length):
        return [(1, 3, length)]

    def function(x):
        unfold = Unfold.over(x.shape[2:], 2, 2, 0)
        return unfold.sibling(Fold)(unfold(x) + 1)

    check(function, shapes_for, (6,), (10,), (7,), (3,))
