"""Whole decorated calls against eager mode on the CPU."""

import numpy as np
import pytest

import staticgraph as sg
from benchmarks.race.tuned import in_chainer, workloads
from staticgraph.compiler.targets.cuda.executable import CudaExecutable
from staticgraph.devices.device import CPU, device_of
from staticgraph.ir import Kind
from staticgraph.testing import attr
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
        assert {device_of(x) for x in actual} <= {CPU, sg.get_device(backend.device)}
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


@attr.multi_gpu(2)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_row_is_the_same_on_a_gpu_that_is_not_the_current_one(gpu, case):
    gpu.device = 1
    check_row(gpu, case, lambda step: step)
    check_row(gpu, case, sg.static_graph)


def second_derivatives(case, device):
    sg.seed(0)
    values = case.variables(device.send(case.draw()))
    weights = device.send(case.weights(case.run(*values)))
    _, gxs = case.differentiate(values, weights, enable_double_backprop=True)
    squares = [sg.functions.sum(gx * gx) for gx in gxs if gx is not None]
    return CPU.send(arrays_of(sg.grad(squares, [x for x in values if isinstance(x, sg.Variable)])))


def test_second_derivatives_are_the_cpus(far_gpu):
    for case in filter(lambda case: case.gradients == 2, CASES):
        found = second_derivatives(case, sg.get_device(far_gpu))
        assert_close(found, second_derivatives(case, CPU), 10 * case.tolerance)


@pytest.fixture
def losses_of():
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


@pytest.mark.parametrize("name", SMALL)
def test_race_step_is_one_graph_and_leaves_the_host_only_numbers(
    backend, losses_of, name, monkeypatch
):
    ran, run = [], CudaExecutable.run
    monkeypatch.setattr(CudaExecutable, "run", lambda self, *xs: ran.append(self) or run(self, *xs))
    steps = len(losses_of(name, "step", backend.device))
    assert ran == [ran[0]] * steps
    program, split = ran[0].code.program, ran[0].code.split
    assert len(program._stretches) == 1 and not program.has_references
    assert not split.fetched
    tables = [node for node in split.host.nodes if node.shape]
    assert all(node.op.kind is Kind.SOURCE for node in tables)
