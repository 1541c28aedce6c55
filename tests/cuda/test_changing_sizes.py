"""One recording for all sizes."""

import os
from collections import Counter

import numpy as np
import pytest

from staticgraph.compiler import compile_family
from staticgraph.ir import Spec, ops, trace
from staticgraph.ir.families import Unsupported, generalize, numbers_of
from staticgraph.ir.reductions import Contract
from staticgraph_kernels.cuda import blas, emulator, library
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


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_cublas_takes_sizes_and_addresses_that_change(backend, precision, monkeypatch):
    """The square of the weights keeps its sizes, but moves in the arena with the rest."""
    product = Contract("mk", "kn", "mn", precision)

    def function(x, w):
        y = product(x, product(w, w))
        return y, Contract("km", "kn", "mn", precision)(x, y)

    def draw(rows):
        rng = np.random.default_rng(rows)
        return [rng.integers(-1, 2, shape).astype("f") for shape in ((rows, 12), (12, 12))]

    monkeypatch.setattr(blas, "_FEWEST_PRODUCTS", 1)
    monkeypatch.setattr(blas, "_NARROWEST", 8)
    family = generalize(trace(function, *draw(20)), [numbers_of(trace(function, *draw(31)))])
    code = compile_family(family, list(map(backend.send, draw(20))))
    assert str(code).count(f"by cuBLAS in {precision}") == 3
    for rows in 20, 1, 77, 8:
        found = code.bind([rows])(list(map(backend.send, draw(rows))))
        for ours, theirs in zip(found, function(*draw(rows)), strict=True):
            np.testing.assert_array_equal(to_host(ours), theirs)
    with pytest.raises(Unsupported):
        code.bind([0])
