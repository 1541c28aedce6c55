"""Runs exported models in ONNX Runtime, and models in eager mode."""

import os
import zlib

import numpy as np
import onnx
import onnxruntime

import staticgraph as sg
from staticgraph.support.tree import leaves

onnxruntime.disable_telemetry_events()


ALL_IMPORTS = os.environ.get("STATICGRAPH_TEST_ALL_IMPORTS") == "1"


def session_of(model):
    """Take a ModelProto or a path, and check it in full."""
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    # One test in sixteen also loads its models back, and `run` compares what they give.
    is_sampled = zlib.crc32(os.environ.get("PYTEST_CURRENT_TEST", "").encode()) % 16 == 0
    session.imported = sg.onnx.load(model) if ALL_IMPORTS or is_sampled else None
    session.is_random = isinstance(source, bytes) and b"RandomUniformLike" in source
    return session


def run(session, *arrays):
    names = [port.name for port in session.get_inputs()]
    results = session.run(None, dict(zip(names, arrays, strict=True)))
    if getattr(session, "imported", None) is not None:
        with np.errstate(all="ignore"):
            ours = eager(session.imported, *arrays)
        narrowest = min([x.itemsize for x in (*arrays, *results) if x.dtype.kind == "f"], default=4)
        if session.is_random:  # Each side has its own generator.
            assert [(y.shape, y.dtype) for y in ours] == [(y.shape, y.dtype) for y in results]
        else:
            assert_same(ours, results, 1e-2 if narrowest == 2 else 1e-4)
    return results


def eager(model, *args):
    with sg.using_config("train", False), sg.using_config("use_static_graph", False):
        return [sg.as_array(y) for y in leaves(model(*args))]


def assert_same(actual, expected, tolerance=1e-5):
    assert [(y.shape, y.dtype) for y in actual] == [(y.shape, y.dtype) for y in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        scale = np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=0.1)
        np.testing.assert_allclose(ours, theirs, 0, tolerance * scale)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
