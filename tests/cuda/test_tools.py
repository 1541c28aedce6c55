"""What surrounds a model gives the CPU's results, on a GPU that need not be the current one."""

import io

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import gradient_check, x
from staticgraph.dataset import tabular
from staticgraph.devices.device import CPU, device_of
from staticgraph.ir import ops
from tests.cuda.test_placement import leaves
from tests.cuda.test_training import BOTH_WAYS


def checked_gradients(a):
    gradient_check.check_backward(lambda v: F.sum(v * v), a, None, dtype="d", atol=1e-3)
    gradient_check.check_double_backward(F.tanh, a, a, a, dtype="d")
    return gradient_check.numerical_grad(lambda: F.square(a).array, [a], [a], eps=0.5)


def debugged(a):
    with sg.using_config("debug", True), sg.function_hooks.TimerHook():
        F.sum(F.tanh(v := sg.Variable(a))).backward()
        with pytest.raises(RuntimeError, match="NaN"), np.errstate(invalid="ignore"):
            F.log(F.tanh(a) - 2)
    assert "mean=" in v.debug_print()
    return v.grad


def seeded_twice(a):
    y = F.tanh(v := sg.Variable(a))
    return sg.grad([y, y], [v], [a, a])


def with_x(a):
    values = x.asarray(a)
    changed = values.as_grad_stopped(copy=True)
    changed[0], changed[1, :2], changed[changed > 3] = [1, 2, 3, 4], values[2, 2:], 0
    return changed, x.argsort(values.copy().require_grad())


def in_a_table(a):
    table = tabular.from_data(a)
    return table.slice[[2, 0]].fetch(), table.convert([a[1], a[0]])


def added_up(a):
    indices = device_of(a).send(np.array([1, 0, 1]))
    return [ops.scatter_add(ops.cast(F.relu(a).array, kind), indices, 2) for kind in "?bhq"]


TOOLS = [
    checked_gradients, debugged, seeded_twice, with_x, in_a_table, added_up,
    lambda a: sg.utils.to_coo(a).to_dense(),
    lambda a: sg.utils.WalkerAlias([1, 2, 3]).to_device(device_of(a)).sample(9),
]  # fmt: skip


@pytest.mark.parametrize("tool", TOOLS)
def test_tool_is_the_cpus(far_gpu, tool):
    def results(device):
        np.random.seed(0)
        sg.seed(0)
        found = leaves(tool(device.send(np.random.randn(3, 4).astype("f"))))
        assert set(map(device_of, found)) == {device}
        return CPU.send(found)

    for found, wanted in zip(results(sg.get_device(far_gpu)), results(CPU), strict=True):
        np.testing.assert_allclose(found, wanted, 1e-4, 1e-5, strict=True)


@BOTH_WAYS
@pytest.mark.parametrize("function", [F.inv, F.cholesky])
def test_a_singular_matrix_raises(far_gpu, function, decorate):
    zeros = sg.get_device(far_gpu).send(np.zeros((3, 3), "f"))
    with pytest.raises(np.linalg.LinAlgError):
        decorate(function)(zeros)
    assert F.det(zeros).item() == 0


def test_a_saved_schedule_is_the_model(far_gpu, tmp_path):
    model = L.Linear(4, 2).to_device(far_gpu)
    example = model.device.send(np.ones((3, 4), "f"))
    sg.serializers.save_schedule(tmp_path / "model", model, example)
    loaded = sg.serializers.load_schedule(tmp_path / "model")
    sg.testing.assert_allclose(loaded(example).array, model(example).array)


@BOTH_WAYS
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_an_optimizers_state_follows_the_model(far_gpu, decorate, dtype):
    def trained(*devices):
        link = sg.Link()
        link.add_param("w", 3, initializer=np.ones(3, dtype))
        optimizer = sg.optimizers.MomentumSGD().setup(link)
        optimizer.use_fp32_update()
        step = decorate(lambda: optimizer.update(lambda: F.sum(link.w * link.w)))
        for device in devices:
            link.to_device(device)
            for _ in range(4):
                step()
            assert device_of(link.w.update_rule.state["v"]) == link.device
        assert decorate is not sg.static_graph or sg.stats(step).replays > sg.stats(step).followed
        return link.w.array

    sg.testing.assert_allclose(trained(-1, 0, far_gpu, -1), trained(-1, -1, -1, -1), 1e-3)


def test_loaded_state_goes_to_the_gpu_of_a_decorated_step(far_gpu):
    def prepared():
        optimizer = sg.optimizers.MomentumSGD().setup(link := L.Bias(shape=3).to_device(far_gpu))
        return optimizer, lambda: optimizer.update(lambda: F.sum(link.b))

    saved, step = prepared()
    step()
    sg.serializers.save_npz(file := io.BytesIO(), saved)
    file.seek(0)
    loaded, step = prepared()
    sg.serializers.load_npz(file, loaded)
    sg.static_graph(step)()
    velocity = loaded.target.b.update_rule.state["v"]
    assert device_of(velocity) == loaded.target.device
    sg.testing.assert_allclose(velocity, [-0.019] * 3)
