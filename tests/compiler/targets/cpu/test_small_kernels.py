"""Small kernels that differ only in their numbers share their code, beside a large one."""

import numpy as np
import pytest

from staticgraph.ir import ops
from staticgraph_kernels.cpu import program
from tests.compiler.running import compiled


def layers(large, *small):
    """Each has a border, a constant of its own, a sum of columns and a transposition."""
    results = [ops.exp(large)]
    for x in small:
        means = ops.sum(ops.pad(x, [(2, 0), (0, 0)], 1.0), 0) / x.shape[0]
        results += [means, ops.transpose(x - means) * 1.5]
    return results


@pytest.mark.parametrize("lanes", [8, 16])
def test_more_widths_add_little_code(lanes, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_BACKEND", "cpu")
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")
    monkeypatch.setenv("STATICGRAPH_LANES", str(lanes))
    counts, compile_kernels = [], program.compile_kernels

    def counting(kernels, cpu):
        counts.append(len(kernels))
        return compile_kernels(kernels, cpu)

    monkeypatch.setattr(program, "compile_kernels", counting)
    rng = np.random.default_rng(0)
    small = [rng.random((3 + i, 17 + 9 * i), "f") for i in range(8)]
    for large, widths in (400_000, 4), (400_000, 8), (10, 8):
        arrays = [rng.random(large, "f"), *small[:widths]]
        for got, wanted in zip(compiled(layers, *arrays)(arrays), layers(*arrays), strict=True):
            np.testing.assert_allclose(got, wanted, 1e-5, 1e-6)
    few, many, alone = counts
    assert many < alone - 12
    assert many - few <= 4  # The transpositions' lanes have strides of their own.
