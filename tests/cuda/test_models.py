"""Whole decorated calls against eager mode on the CPU, and their PTX against NVIDIA's assembler."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
from staticgraph_kernels.cuda import emulator, ptx
from staticgraph_kernels.cuda.thread import Gpu
from tests.compiler.random_graphs import check_program
from tests.cuda.backends import to_host
from tests.functions import table
from tests.functions.test_table import arrays_of, assert_close

CASES = table.all_cases()
SMALL = {
    "tiny_mlp": {},
    "mnist_mlp": {"dims": (70, 100, 90, 10), "batch": 20},
    "resnet8": {"widths": (4, 8, 12), "side": 12, "batch": 6},
    "char_lstm": {"vocab": 20, "embed": 12, "hidden": 20, "length": 6, "batch": 5},
    "transformer": {"vocab": 30, "width": 16, "inner": 40, "heads": 2, "blocks": 1, "length": 9},
    "pinn": {"batch": 50},
    "policy_infer": {},
}
# Assembling takes far longer than running, so by default it takes a sample of the rows.
ASSEMBLY_STRIDE = 1 if os.environ.get("STATICGRAPH_TEST_ALL_PTX") else 8


def gradient_step(case):
    def step(arrays, weights):
        ys, gxs = case.differentiate(case.variables(arrays), weights)
        return arrays_of([*ys, *gxs])

    return step


def check_row(backend, case, decorate):
    step, send = gradient_step(case), sg.get_device(backend.device).send
    decorated = decorate(step)
    weights = case.weights(case.run(*case.variables(case.draw())))
    kinds = [type(x) for x in step(send(case.draw()), send(weights))]
    for seed in range(3):
        sg.seed(seed)
        expected = step(case.draw(seed), weights)
        sg.seed(seed)
        actual = decorated(send(case.draw(seed)), send(weights))
        assert [x.dtype for x in actual] == [x.dtype for x in expected]
        assert [type(x) for x in actual] == kinds
        assert_close(list(map(to_host, actual)), expected, case.tolerance)
    return decorated


@pytest.mark.parametrize("case", CASES, ids=str)
def test_compiled_row_is_eager(backend, case):
    stats = sg.stats(check_row(backend, case, sg.static_graph))
    assert stats.fallbacks == 0
    assert stats.replays > 0 or not case.replays


@pytest.mark.parametrize("case", CASES, ids=str)
def test_eager_row_is_the_same_on_a_gpu(gpu, case):
    check_row(gpu, case, lambda step: step)


@pytest.fixture
def losses_of(monkeypatch):
    monkeypatch.syspath_prepend(str(Path(__file__).parents[2] / "benchmarks/race"))
    import in_chainer
    import workloads

    def losses_of(name, mode, device):
        w = workloads.Workload(name, "public")
        vars(w).update(SMALL[name])
        with sg.using_config("train", True), sg.using_config("enable_backprop", True):
            step = in_chainer.make_step(sg, w, w.weights(), mode, device)
            results = (step(*sg.get_device(device).send(batch)) for batch in w.batches())
            return np.array([x if type(x) is float else to_host(x) for x in results])

    return losses_of


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["step", "chain"])
@pytest.mark.parametrize("name", SMALL)
def test_race_model_is_eager(backend, losses_of, name, mode):
    losses = losses_of(name, mode, backend.device)
    np.testing.assert_allclose(losses, losses_of(name, "eager", -1), 1e-3, 1e-5)
    if mode == "step":
        np.testing.assert_array_equal(losses, losses_of(name, mode, backend.device))


@pytest.fixture
def assembler(host, monkeypatch, tmp_path):
    """Returns a function that assembles every launch that has been emulated so far."""
    if not (shutil.which("ptxas") and ptx.find_libdevice()):
        pytest.skip("needs ptxas and libdevice, from the CUDA toolkit")
    launches, compile_ = {}, emulator._compile

    def note(parts, *rest):
        launches[parts] = None
        return compile_(parts, *rest)

    def assemble():
        assert launches
        for capability in (80, 90):
            for parts in launches:
                (tmp_path / "k.ptx").write_bytes(ptx.ptx_of(parts, Gpu(capability)))
                command = ["ptxas", f"-arch=sm_{capability}", "-O0", "k.ptx"]
                done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
                assert (done.returncode, done.stderr) == (0, ""), parts

    monkeypatch.setattr(emulator, "_compile", note)
    return assemble


@pytest.mark.parametrize("name", SMALL)
def test_race_model_assembles(assembler, losses_of, name):
    losses_of(name, "step", -1)
    assembler()


@pytest.mark.parametrize("part", range(4))
def test_rows_and_random_programs_assemble(host, assembler, part):
    for case in CASES[::ASSEMBLY_STRIDE][part::4]:
        check_row(host, case, sg.static_graph)
    for seed in range(part, 320 // ASSEMBLY_STRIDE, 4):
        check_program(seed, host.compile)
    assembler()
