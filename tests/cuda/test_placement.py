"""Calls that touch several devices put each result where eager mode does, or raise as it does."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.compiler.targets.cuda.executable import CudaTarget
from staticgraph.devices.device import device_of
from staticgraph.ir.families import Unsupported
from staticgraph.testing import attr
from tests.cuda.backends import to_host

pytestmark = pytest.mark.filterwarnings("error::staticgraph.FallbackWarning")


def added(target, value):
    target += value
    return target


def filled(target, value):
    target[...] = value
    return target


def with_gradients(function, *arrays):
    variables = list(map(sg.Variable, arrays))
    results = function(*variables)
    return results, sg.grad([F.sum(y) for y in results], variables)


def on(device, function):
    with sg.using_device(device):
        return function()


def on_a_new_stream(function):
    with sg.cuda.cupy.cuda.Stream(non_blocking=True) as stream:
        sg.cuda.Device().synchronize()
        result = function()
        stream.synchronize()
    return result


# `x` and the indices `i` are on the current GPU, and `h` on the host.
ONE_GPU = {
    "product with a host array": lambda x, i, h: x * h,
    "reflected product": lambda x, i, h: h * x,
    "product with a 0-d host array": lambda x, i, h: x * h[0, ...],
    "product with a host scalar": lambda x, i, h: x * h.sum(),
    "joined with a host array": lambda x, i, h: np.concatenate([x, h[None]]),
    "host array indexed from the GPU": lambda x, i, h: h[i],
    "indexed from the host": lambda x, i, h: x[(h > 0).astype(int)],
    "indices wrap around": lambda x, i, h: x[i + 9],
    "added into a host array": lambda x, i, h: added(h * 1, x[0]),
    "filled from a host array": lambda x, i, h: filled(x * 1, h),
    "filled with a host scalar": lambda x, i, h: filled(x * 1, h[0]) * 2,
    "an element is a view": lambda x, i, h: added(x[0, 0], 1) * x,
    "constants on the host": lambda x, i, h: (x * 2, np.zeros_like(h), np.ones_like(h.sum())),
    "a number on the GPU": lambda x, i, h: (np.ones_like(x.sum()), h * 2),
    "noise on the host": lambda x, i, h: (F.dropout(x), F.dropout(h)),
    "gradients on both": lambda x, i, h: with_gradients(lambda a, b: (a[1:], b[1:]), x, h),
    "a gradient from the host": lambda x, i, h: sg.grad([F.tanh(v := sg.Variable(x[0]))], [v], [h]),
    "CuPy's own functions": lambda x, i, h: sg.cuda.cupy.exp(x * 2) + sg.cuda.cupy.asarray(h),
    "another stream": lambda x, i, h: (x + 1, on_a_new_stream(lambda: x * 2)),
}
# `y` is on the other GPU.
TWO_GPUS = {
    "side by side": lambda x, y: (F.tanh(x), F.tanh(y), F.dropout(x), F.dropout(y)),
    "mixed in a function": lambda x, y: F.add(x, y),
    "within its device's block": lambda x, y: (x * 2, on(1, lambda: y * 2)),
    "copies go to the current GPU": lambda x, y: (y.copy(), on(1, x.copy)),
    "views that copy": lambda x, y: F.reshape(F.transpose(y), (-1,)),
    "gradients on both": lambda x, y: with_gradients(lambda a, b: (a[1:], F.relu(b)), x, y),
    "there and back": lambda x, y: with_gradients(
        lambda a, b: [F.copy(F.tanh(F.copy(a * a, 1)) * b, 0) + a], x, y
    ),
}


def leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [getattr(value, "array", value)]


def outcomes(function, arguments):
    sg.seed(0)
    places, values = [], []
    for seed in range(5):
        try:
            results = leaves(function(*arguments(np.random.default_rng(seed))))
        except (TypeError, ValueError) as error:
            places.append(type(error))
            continue
        places += [(type(array), device_of(array), array.dtype) for array in results]
        values += map(to_host, results)
    return places, values


def assert_decorating_changes_nothing(function, arguments):
    places, values = outcomes(function, arguments)
    found_places, found_values = outcomes(sg.static_graph(function), arguments)
    assert found_places == places
    for found, wanted in zip(found_values, values, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-6)


def drawn(rng, device):
    return sg.get_device(device).send(rng.normal(size=(3, 4)).astype("f"))


@pytest.mark.parametrize("name", ONE_GPU)
def test_the_host_and_a_gpu(gpu, name):
    def arguments(rng):
        return drawn(rng, 0), gpu.xp.array(rng.integers(0, 3, 2)), drawn(rng, -1)[0]

    assert_decorating_changes_nothing(ONE_GPU[name], arguments)


def test_the_interpreter_leaves_each_result_where_eager_mode_does(gpu, monkeypatch):
    def refuse(*_):
        raise Unsupported("as a test")

    monkeypatch.setattr(CudaTarget, "compile", refuse)
    with pytest.warns(sg.FallbackWarning, match="as a test"):
        assert_decorating_changes_nothing(
            lambda x, h: (x * 2, h * 2, np.zeros_like(x)),
            lambda rng: (drawn(rng, 0), drawn(rng, -1)),
        )


@attr.multi_gpu(2)
@pytest.mark.parametrize("name", TWO_GPUS)
def test_two_gpus(gpu, name):
    assert_decorating_changes_nothing(TWO_GPUS[name], lambda rng: (drawn(rng, 0), drawn(rng, 1)))


@pytest.mark.parametrize("other", [-1, 1])
def test_a_later_backward_pass_leaves_each_gradient_on_its_device(far_gpu, other):
    if other > far_gpu:
        pytest.skip("needs 2 GPUs")
    function = sg.static_graph(lambda a, b: (F.relu(a)[1:], F.relu(b)[1:]))
    for rng in map(np.random.default_rng, range(5)):
        variables = [sg.Variable(drawn(rng, device)) for device in (0, other)]
        gradients = sg.grad([F.sum(y) for y in function(*variables)], variables)
        for x, gx in zip(variables, gradients, strict=True):
            assert gx.device == x.device
            np.testing.assert_array_equal(to_host(gx.array)[1:], to_host(x.array)[1:] > 0)


@attr.multi_gpu(2)
def test_a_replay_notices_that_another_gpu_is_current(gpu):
    cupy, x = gpu.xp, gpu.xp.ones(3)
    function = sg.static_graph(lambda x: (x.copy(), cupy.zeros(2)))
    for device in [0] * 5 + [1]:
        with sg.using_device(device):
            assert [array.device.id for array in function(x)] == [device] * 2
    assert sg.stats(function).replays > sg.stats(function).followed
