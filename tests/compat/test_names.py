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


def test_checkpoints_and_iterators_import_no_exporter():
    source = "import staticgraph as sg, sys; sg.iterators, sg.serializers; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    loaded = done.stdout.split()
    assert "staticgraph.serializers.npz" in loaded and "staticgraph.export" not in loaded


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("ShapeError", lambda: F.matmul(np.ones((2, 3)), np.ones((2, 3)))),
        ("InvalidType", lambda: sg.utils.type_check.expect(False)),
        ("MissingKey", lambda: sg.serializers.NpzDeserializer({}).load(L.Linear(2, 2))),
        ("ExportError", lambda: sg.exporters.caffe.export(F.exp, [np.ones((1, 2), "f")])),
    ],
)
def test_errors_can_be_caught_by_their_public_names(name, error):
    with pytest.raises(getattr(sg, name)):
        error()


def test_what_libraries_read_of_links_and_creators():
    link = L.Linear(2, 2)
    assert link._device_id is None
    assert isinstance(link(np.ones((1, 2), np.float32)).creator, sg.FunctionNode)


def test_manual_lists_every_name_left_out():
    page = (Path(__file__).parents[2] / "docs/from-chainer.md").read_text("utf-8")
    assert [path for path in LEFT_OUT if f"{path.rpartition('.')[2]}`" not in page] == []
