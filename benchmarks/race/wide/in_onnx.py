"""The inference workloads in ONNX Runtime. The variant names the exporter: torch or staticgraph.

The export is a process of its own, so its memory does not count.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable

import onnxruntime as ort

from benchmarks.race.wide import workloads as wl

VERSIONS = {"onnxruntime": ort.__version__}


def export(name: str, size: str, exporter: str, path: str) -> None:
    w = wl.Workload(name, size)
    (x,) = w.batches()[0]
    if exporter == "torch":
        import torch

        from benchmarks.race.wide import in_torch

        inputs = (torch.from_numpy(x),)
        torch.onnx.export(in_torch.inference_model(w), inputs, path, opset_version=20, dynamo=False)
    else:
        import staticgraph as sg
        from benchmarks.race.wide import in_staticgraph

        sg.onnx.export(in_staticgraph.initialized(in_staticgraph.MODELS[name](w)), x, path)


def build(engine: str, w: wl.Workload, variant: str) -> tuple[Callable, dict]:
    python = sys.executable if variant == "torch" else os.environ.get("RACE_PYTHON", sys.executable)
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.onnx")
        subprocess.run([python, "-m", __name__, w.name, w.size, variant, path], check=True)
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[0], VERSIONS


if __name__ == "__main__":
    export(*sys.argv[1:])
