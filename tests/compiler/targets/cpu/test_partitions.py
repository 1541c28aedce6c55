"""How kernels are cut for many threads, counted from what each part writes."""

import numpy as np
import pytest

from staticgraph.ir import ops
from staticgraph_kernels.cpu import program
from staticgraph_kernels.cpu.host import current_cpu
from staticgraph_kernels.cpu.portable import PortableRuntime
from staticgraph_kernels.cpu.runtime import aligned_bytes
from staticgraph_kernels.description import kept_axes
from tests.compiler.running import compiled

LINE = 16  # Floats in a cache line.


class Witness(PortableRuntime):
    """Runs one part at a time, and notes which was the first to write each number of `result`."""

    def watch(self, shape):
        self.result = aligned_bytes(4 * int(np.prod(shape))).view("f4")
        self.result[:], self.writers = np.nan, np.full(self.result.size, -1)
        return self.result.reshape(shape)

    def share(self, run, parts):
        for part in range(parts):
            assert run(part) == 0
            self.writers[(self.writers < 0) & ~np.isnan(self.result)] = part
        self.parts = parts
        return 0


CASES = {
    "map": (lambda x: ops.exp(x) + 1, [(500_003,)]),
    "map of few rows": (lambda x, b: ops.exp(x) + b, [(3, 170_001), (3, 1)]),
    "map of short rows": (lambda x, b: ops.exp(x) + b, [(20_001, 25), (25,)]),
    "rows": (lambda x: ops.exp(x) / ops.sum(ops.exp(x), 1, True), [(515, 1000)]),
    "columns": (lambda x: ops.sum(ops.exp(x), 0), [(20, 30_001)]),
    "square product": (ops.matmul, [(515, 200), (200, 500)]),
    "tall product": (ops.matmul, [(5001, 64), (64, 48)]),
    "wide product": (ops.matmul, [(8, 128), (128, 20_000)]),
    "batched product": (ops.matmul, [(12, 130, 64), (12, 64, 144)]),
}


@pytest.mark.parametrize("threads", [24, 64])
@pytest.mark.parametrize("name", CASES)
def test_large_kernels_keep_many_threads_evenly_busy(name, threads, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", str(threads))
    witness = Witness(aligned_bytes)
    monkeypatch.setattr(program, "runtime", lambda: witness)
    function, shapes = CASES[name]
    arrays = [np.random.default_rng(0).random(shape, "f") for shape in shapes]
    executable, expected = compiled(function, *arrays), function(*arrays)
    executable.run(*arrays, result := witness.watch(expected.shape))
    np.testing.assert_allclose(result, expected, 1e-5)

    written = np.bincount(witness.writers, minlength=witness.parts)
    lines = witness.writers[: result.size // LINE * LINE].reshape(-1, LINE)
    assert written.min() > 0, "a part is empty"
    assert written.max() <= 1.5 * result.size / threads, "one part is far above an even share"
    assert (lines.min(1) != lines.max(1)).mean() < 0.5, "most cache lines have two writers"
    assert executable.arena_bytes <= threads * 3 * current_cpu().l2_bytes + 4 * result.nbytes


@pytest.mark.parametrize("shape", [(16, 32, 32, 96), (9, 29, 31, 90), (8, 5, 900, 40)])
def test_sums_over_few_images_have_a_chunk_for_each_thread(shape, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", "64")
    monkeypatch.setattr(program, "runtime", lambda: PortableRuntime(aligned_bytes))
    x = np.random.default_rng(0).random(shape, "f")
    executable = compiled(lambda x: ops.sum(x, (0, 1, 2)), x)
    np.testing.assert_allclose(executable([x])[0], x.sum((0, 1, 2), "d"), 1e-5)
    first = executable.schedule.steps[0].work
    assert np.prod([first.shape[axis] for axis in kept_axes(first)[:-1]]) >= 40
