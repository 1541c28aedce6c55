"""A sample of the other tests, on the numba backend. `make test-numba` runs them whole."""

import os
import subprocess
import sys

import numpy as np
import pytest

from staticgraph.compiler import compile_graph
from staticgraph.ir import ops
from staticgraph_kernels.cpu import frame
from tests.compiler.random_graphs import check_family, check_program
from tests.compiler.running import run
from tests.functions import table, test_table

PROGRAMS = int(os.environ.get("STATICGRAPH_TEST_NUMBA_PROGRAMS", 12))


@pytest.fixture(autouse=True)
def on_numba(monkeypatch):
    monkeypatch.setenv("STATICGRAPH_BACKEND", "numba")


@pytest.fixture
def cut_up_and_fenced(monkeypatch):
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", "3")
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")
    monkeypatch.setattr(frame, "_CYCLES_PER_PART", 1)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_compiled_is_interpreted(seed, cut_up_and_fenced):
    check_program(seed, compile_graph)


@pytest.mark.parametrize("seed", range(PROGRAMS // 6))
def test_so_it_is_when_sizes_change(seed, cut_up_and_fenced):
    check_family(seed)


@pytest.mark.parametrize("name", ["convolution_2d", "dropout", "embed_id", "softmax_cross_entropy"])
def test_a_row_of_the_table(name):
    test_table.test_compiled_is_eager(
        next(case for case in table.all_cases() if case.function.__name__ == name)
    )


def test_blocks_of_a_large_product_and_bands_of_a_wide_sum(cut_up_and_fenced):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 201, 263), "f4"), rng.standard_normal((2, 263, 299), "f4")
    np.testing.assert_allclose(run(ops.matmul, a, b), a @ b, 0, 1e-3)
    np.testing.assert_allclose(run(lambda x: x - ops.max(x, 1, True), b), b - b.max(1)[:, None])


def test_booleans_are_reduced_down_columns(cut_up_and_fenced):
    x = np.random.default_rng(0).random((3, 37)) < 0.3
    np.testing.assert_array_equal(run(lambda x: ops.invert(ops.max(x, 0)), x), ~x.any(0))


def test_every_float16_is_read_and_rounded_to():
    halves = np.arange(1 << 16, dtype="u2").view("f2")
    with np.errstate(all="ignore"):
        wide = halves.astype("f8")
        between = np.concatenate([wide, (wide[1:] + wide[:-1]) / 2, wide * 1.0003, [65520, 1e-9]])
        np.testing.assert_array_equal(run(lambda x: ops.cast(x, "f8"), halves), wide)
        np.testing.assert_array_equal(
            run(lambda x: ops.cast(x, "f2"), between), between.astype("f2")
        )


def test_the_source_can_be_shown(monkeypatch, capsys):
    monkeypatch.setenv("STATICGRAPH_DEBUG", "source")
    run(ops.tanh, np.ones(5, "f4"))
    source = capsys.readouterr().err
    assert source.startswith("def kernel(") and "tanh(t0)" in source
    compile(source, "shown", "exec")


ELSEWHERE = """
from staticgraph_kernels.cpu import host
host.architecture = lambda: "riscv64"
import numpy as np, staticgraph as sg, staticgraph.functions as F
def body(x):
    total = F.scan(lambda h, row: (h * 0.5 + row, None), x[0], x)[0]
    return F.erfc(F.topk(x + total, 2)[0]).array
function = sg.static_graph(body, strict=True)
for x in np.random.default_rng(0).standard_normal((4, 9, 30000), "f4"):
    np.testing.assert_allclose(function(x), body(x), 1e-3)
with sg.profile() as profile:
    function(x)
assert all(kernel.seconds > 0 for kernel in profile.kernels)
sg.explain(function)
sg.print_runtime_info()
"""


def test_it_is_chosen_where_there_is_no_vector_code(monkeypatch):
    monkeypatch.delenv("STATICGRAPH_BACKEND")
    monkeypatch.setenv("STATICGRAPH_DEBUG", "source")
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", "2")
    done = subprocess.run([sys.executable, "-c", ELSEWHERE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "def kernel(" in done.stderr and "define " not in done.stderr
    assert "loop of 9" in done.stdout and "no vector code for riscv64" in done.stdout
