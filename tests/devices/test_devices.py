import copy
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import backend, cuda
from staticgraph.testing import attr

without_gpu = pytest.mark.skipif(cuda.available, reason="a GPU is present")


@pytest.mark.parametrize(
    ("spec", "name"),
    [(-1, "@numpy"), ("-1", "@numpy"), (np.int32(-2), "@numpy"), ("@numpy", "@numpy"),
     (np, "@numpy"), ("native", "native:0"), ("native:1", "native:1")],
)  # fmt: skip
def test_host_devices_are_found_by_every_spelling(spec, name):
    device = sg.get_device(spec)
    assert (device.name, device.xp) == (name, np)
    assert pickle.loads(pickle.dumps(device)) == copy.deepcopy(device) == device


@pytest.mark.parametrize("spec", ["gpu", "@cupy", "@cupy:-1", "native:x", "", None, 0.0, True])
def test_a_name_of_no_device_is_refused_with_the_valid_ones(spec):
    with pytest.raises(ValueError, match="names no device.*'@cupy:0'"):
        sg.get_device(spec)


@without_gpu
@pytest.mark.parametrize(
    "ask",
    [lambda: sg.get_device(0), lambda: sg.get_device("cuda:0"), lambda: L.Linear(2, 2).to_gpu(),
     lambda: cuda.to_gpu(np.ones(1)), lambda: cuda.get_device_from_id(0), lambda: cuda.cupy.zeros,
     lambda: sg.Variable(np.ones(1)).to_gpu(0), lambda: sg.using_device("@cupy:0")],
)  # fmt: skip
def test_asking_for_an_absent_gpu_gives_the_line_the_cause_and_the_fix(ask):
    with pytest.raises(RuntimeError, match=r"(?s)test_devices.py.*GPU 0 is not.*cause.*device -1"):
        ask()


def test_chainer_s_idioms_work_on_the_cpu():
    array = np.ones(2, "f")
    with cuda.get_device_from_id(-1), cuda.get_device_from_array(array) as found:
        assert int(found) == found.id == -1
    assert cuda is sg.backends.cuda
    assert cuda.get_array_module(array, sg.Variable(array)) is np is not cuda.cupy
    assert not isinstance(array, cuda.ndarray) and not hasattr(cuda.cupy, "no_such_function")
    assert cuda.to_cpu(array) is array and cuda.to_cpu([None, 2.0]) == [None, 2.0]
    assert backend.get_device_from_array(array) == backend.CpuDevice()
    assert not cuda.cudnn_enabled and not sg.backends.intel64.is_ideep_available()
    with pytest.raises(TypeError, match="its own to_cpu"):
        cuda.to_cpu(sg.Variable(array))


def test_cpu_programs_import_neither_cupy_nor_mpi():
    program = """if True:
        import sys, numpy as np, staticgraph as sg
        class Watch:
            def find_spec(self, name, *rest):
                assert name not in ("cupy", "mpi4py"), name
        sys.meta_path.insert(0, Watch())
        model = sg.links.Linear(2, 2).to_device(-1)
        sg.cuda.get_array_module(sg.cuda.to_cpu(model(np.ones((1, 2), "f")).array))
        assert not {"cupy", "mpi4py"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_info_names_the_host_backend_only_when_it_is_on(monkeypatch):
    monkeypatch.delenv("STATICGRAPH_BACKEND", raising=False)
    sg.print_runtime_info(out := io.StringIO())
    assert f"NumPy: {np.__version__}" in out.getvalue() and "cuda-host" not in out.getvalue()
    assert ("GPU 0" in out.getvalue()) == cuda.available
    monkeypatch.setenv("STATICGRAPH_BACKEND", "cuda-host")
    command = [sys.executable, "-m", "staticgraph", "info"]
    assert "Backend: cuda-host" in subprocess.check_output(command, text=True, timeout=60)


def test_info_shows_a_mistyped_setting_and_goes_on(monkeypatch):
    monkeypatch.setenv("STATICGRAPH_BACKEND", "cuda")
    sg.print_runtime_info(out := io.StringIO())
    assert "Error: STATICGRAPH_BACKEND is 'cuda'" in out.getvalue()
    assert "\nSTATICGRAPH_BACKEND: cuda\n" in out.getvalue()


def trained(device):
    np.random.seed(0)
    sg.seed(0)
    model = sg.Sequential(L.Linear(8), L.BatchNormalization(8), F.dropout, F.relu, L.Linear(3))
    optimizer = sg.optimizers.Adam().setup(model.to_device(device))
    x, t = model.device.send((np.random.rand(6, 4).astype("f"), np.arange(6) % 3))
    for _ in range(3):
        optimizer.update(lambda: F.softmax_cross_entropy(model(x), t))
    assert all(model.device.is_array_supported(p.array) for p in model.params())
    return model.to_cpu()


def test_a_model_learns_the_same_on_any_device(device):
    moved, plain = trained(device), trained(-1)
    for name, param in plain.namedparams():
        if name != "/0/b":  # Its gradient is rounding error, which Adam magnifies.
            np.testing.assert_allclose(dict(moved.namedparams())[name].array, param.array, 0, 1e-5)
    np.testing.assert_allclose(moved[1].avg_var, plain[1].avg_var, 1e-4)


def test_each_gradient_has_memory_of_its_own(device):
    a, b, c = (sg.Variable(sg.get_device(device).send(np.ones(2))) for _ in range(3))
    (F.sum((a + b) * 2) + F.sum(c)).backward()
    a.grad[0] = c.grad[0] = 0
    assert [x.grad.tolist() for x in (a, b, c)] == [[0, 2], [2, 2], [0, 1]]


def test_copyto_crosses_devices(device):
    there, back = sg.get_device(device).send(np.zeros(3)), np.zeros(3)
    backend.copyto(there, np.arange(3.0))
    backend.copyto(back, there)
    assert back.tolist() == [0, 1, 2]
    backend.copyto(there, 7)
    assert there.tolist() == [7, 7, 7]


@attr.gpu
def test_arrays_go_to_a_gpu_and_back():
    on_gpu = cuda.to_gpu(np.arange(3.0))
    assert isinstance(on_gpu, cuda.ndarray) and cuda.get_array_module(on_gpu) is cuda.cupy
    assert cuda.get_device_from_array(None, on_gpu).id == 0
    assert sg.Variable(on_gpu).device == sg.get_device("@cupy:0") == sg.get_device(cuda.Device(0))
    duplicate = cuda.copy(on_gpu)
    on_gpu += 1
    assert cuda.to_cpu(duplicate).tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="GPU 99 is not available"):
        sg.get_device(99)


@attr.gpu
def test_mixing_devices_names_both():
    with pytest.raises(TypeError, match=r"(?s)f32\[1,2\] is on @numpy.*on @cupy:0.*to_device"):
        L.Linear(2, 2).to_gpu()(np.ones((1, 2), "f"))


def test_to_chx_and_back():
    model = sg.Chain(fc=L.Linear(2, 3))
    assert model.to_chx().fc.device.name == "native:0"
    assert model.from_chx().fc.device.name == "@numpy"
