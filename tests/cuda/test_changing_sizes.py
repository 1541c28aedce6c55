"""One recording for all sizes."""

import os
from collections import Counter

import numpy as np
import pytest

from staticgraph.compiler import compile_family
from staticgraph.ir import Spec, ops, trace
from staticgraph.ir.families import generalize, numbers_of
from staticgraph_kernels.cuda import emulator, library
from tests.compiler.changing_models import (
    ConvolutionalNetwork,
    MessagePassing,
    Transformer,
    check_training,
)
from tests.compiler.random_graphs import check_family
from tests.cuda.backends import to_host


def test_compiled_is_interpreted(host):
    seeds = range(int(os.environ.get("STATICGRAPH_TEST_FAMILIES", 20)))
    counts = sum(map(check_family, seeds), Counter())
    assert counts["bound"] > 2 * (counts["compiled"] + counts["refused"])


@pytest.mark.parametrize("model", [MessagePassing, Transformer, ConvolutionalNetwork])
def test_gradients_and_weights_are_eager_modes(host, model, monkeypatch):
    assert len(check_training(model, monkeypatch, steps=5)) <= 3


@pytest.mark.parametrize("in_order", [False, True])
def test_sizes_far_beyond_the_examples_need_no_new_code(backend, in_order, monkeypatch):
    def function(x, y, rows):
        product = ops.contract("km,kn->mn", x, y)
        return product, ops.sum(product, 0), ops.scatter_add(x, rows, 7)

    def specs(k, m, n):
        return Spec((k, m), "f4"), Spec((k, n), "f4"), Spec((k,), "i4")

    def draw(*sizes):
        rng = np.random.default_rng(sizes)
        return [rng.integers(7, size=shape).astype(dtype) for shape, dtype in specs(*sizes)]

    monkeypatch.setattr(library, "_MOST_SCANS", 2**40 * in_order)
    first, second = (trace(function, *specs(*sizes)) for sizes in ((3, 4, 5), (9, 2, 6)))
    family = generalize(first, [numbers_of(second)])
    code = compile_family(family, list(map(backend.send, draw(3, 4, 5))))
    monkeypatch.delattr(emulator, "emit_launch")
    for sizes in [(1, 1, 1), (300, 70, 200), (0, 3, 4), (5, 0, 2), (16, 16, 16)]:
        x, y, rows = draw(*sizes)
        got = code.bind(sizes)(list(map(backend.send, (x, y, rows))))
        wanted = x.T @ y, (x.T @ y).sum(0), np.equal.outer(range(7), rows).astype("f4") @ x
        for ours, theirs in zip(got, wanted, strict=True):
            np.testing.assert_array_equal(to_host(ours), theirs)
