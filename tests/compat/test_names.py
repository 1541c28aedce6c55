"""Chainer's names on `staticgraph` itself, and what importing it does."""

import importlib
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.compat.layout import LEFT_OUT
from staticgraph.ir.movement import Assemble


@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [
        ("link", "Chain", sg.Chain),
        ("variable", "Parameter", sg.Parameter),
        ("configuration", "config", sg.config),
        ("optimizer", "WeightDecay", sg.optimizer_hooks.WeightDecay),
        ("initializers.normal", "HeNormal", sg.initializers.HeNormal),
        ("links.connection.linear", "Linear", L.Linear),
    ],
)
def test_alias_modules(module, name, expected):
    assert getattr(importlib.import_module(f"staticgraph.{module}"), name) is expected


def test_install_refuses_after_another_chainer(monkeypatch):
    monkeypatch.setitem(sys.modules, "chainer", types.ModuleType("chainer"))
    with pytest.raises(RuntimeError, match="already imported"):
        sg.compat.install()


def test_import_loads_nothing_heavy_and_no_chainer():
    source = "import staticgraph, sys; print(*sys.modules); import chainer"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    heavy = {"llvmlite", "scipy", "tqdm", "onnx", "cupy", "h5py", "staticgraph.training"}
    assert "staticgraph" in done.stdout and not heavy.intersection(done.stdout.split())
    assert "No module named 'chainer'" in done.stderr


def test_mixed16_keeps_normalization_in_single_precision():
    with sg.using_config("dtype", sg.mixed16):
        model = sg.Sequential(L.Linear(3, 4), L.BatchNormalization(4), L.GroupNormalization(2))
        y = model(np.eye(3, dtype=sg.get_dtype()))
    F.sum(y * y).backward()
    assert y.dtype == model[0].W.grad.dtype == np.float16
    assert model[1].avg_var.dtype == model[1].gamma.dtype == model[2].gamma.dtype == np.float32


def test_link_prints_its_tree():
    model = sg.Chain(fc=L.Linear(2, 3), rest=sg.ChainList(L.Swish(3)))
    assert str(model).splitlines() == [
        "Chain(",
        "  (fc): Linear(in_size=2, out_size=3, nobias=False),",
        "  (rest): ChainList(",
        "    (0): Swish(),",
        "  ),",
        ")",
    ]


def test_to_chx_and_back():
    model = sg.Chain(fc=L.Linear(2, 3))
    assert model.to_chx().fc.device.name == "native:0"
    assert model.from_chx().fc.device.name == "@numpy"


def test_debug_print_and_node_give_the_gradient():
    x = sg.Variable(np.array([1.0, 3.0]), name="x", grad=np.array([4.0, 4.0]))
    assert x.node.grad is x.grad and x.node.name == "x"
    assert x.debug_print().splitlines()[-2:] == [
        "- statistics: mean=2.00000000, std=1.00000000",
        "- grad: mean=4.00000000, std=0.00000000",
    ]


def test_pieces_of_a_split_share_one_gradient_array(monkeypatch):
    made, reference = [], Assemble.reference
    monkeypatch.setattr(Assemble, "reference", lambda *args: made.append(1) or reference(*args))
    x = sg.Variable(np.ones((20, 2)))
    sum(F.sum(row) * index for index, row in enumerate(F.separate(x))).backward()
    np.testing.assert_array_equal(x.grad.T, [np.arange(20)] * 2)
    assert len(made) == 1


def test_slice_gradients_overlap_and_write_to_no_other_array():
    x = sg.Variable(np.ones(4))
    slices = F.concat([x[:2], x[::-2]], axis=0)
    y = x + slices + F.tile(x[1:3], 2)
    seed = y.grad = np.array([1.0, 2, 4, 8])
    y.backward()
    np.testing.assert_array_equal(x.grad, [1 + 1, 2 + 2 + 8 + 5, 4 + 10, 8 + 4])
    np.testing.assert_array_equal(seed, [1, 2, 4, 8])


def test_slices_of_one_value_in_a_compiled_backward():
    x = sg.Variable(np.arange(4.0))
    sg.static_graph(lambda x: F.sum(x[:2] * x[2:]))(x).backward()
    np.testing.assert_array_equal(x.grad, [2, 3, 0, 1])


def test_what_libraries_read_of_links_and_creators():
    link = L.Linear(2, 2)
    assert link._device_id is None
    assert isinstance(link(np.ones((1, 2), np.float32)).creator, sg.FunctionNode)


def test_mask_broadcast_by_numpy_replays():
    @sg.static_graph
    def masked(x, keep):
        return F.where(np.broadcast_to((keep > 0)[:, None], x.shape), x, -x)

    for sign in [1, -1] * 3:
        y = masked(np.ones((2, 3)), np.array([sign, -sign]))
        np.testing.assert_array_equal(y.array, [[sign] * 3, [-sign] * 3])
    assert sg.stats(masked).replays > sg.stats(masked).followed


def test_manual_lists_every_name_left_out():
    page = (Path(__file__).parents[2] / "docs/from-chainer.md").read_text("utf-8")
    assert [path for path in LEFT_OUT if f"{path.rpartition('.')[2]}`" not in page] == []
