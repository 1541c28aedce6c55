"""The engines that race, and the suites of workloads that they race on."""

import importlib

from benchmarks.race.tuned import workloads as tuned
from benchmarks.race.wide import workloads as wide

# engine: (the variable that names its interpreter, the package that it needs)
ENGINES = {
    "chainer-eager": ("RACE_CHAINER_PYTHON", "chainer"),
    "chainer-static": ("RACE_CHAINER_PYTHON", "chainer"),
    "torch-eager": ("RACE_PEERS_PYTHON", "torch"),
    "torch-compile": ("RACE_PEERS_PYTHON", "torch"),
    "jax-jit": ("RACE_PEERS_PYTHON", "jax"),
    "onnxruntime": ("RACE_PEERS_PYTHON", "onnxruntime"),
    "staticgraph-eager": ("RACE_PYTHON", "staticgraph"),
    "staticgraph-chain": ("RACE_PYTHON", "staticgraph"),
    "staticgraph-step": ("RACE_PYTHON", "staticgraph"),
}
OURS = [engine for engine in ENGINES if engine.startswith("staticgraph")]
REFERENCES = ("chainer-eager", "torch-eager", "jax-jit", "staticgraph-eager")

SUITES = {"tuned": tuned.NAMES, "wide": wide.NAMES}
NAMES = (*tuned.NAMES, *wide.NAMES)
TAIL = 100  # A stream's last batches, which are also timed apart.


def load(name, size):
    return (tuned if name in tuned.NAMES else wide).Workload(name, size)


def builder(engine, w):
    """Import an engine, and return the function that makes its step from `(engine, w, variant)`."""
    package = ENGINES[engine][1]
    importlib.import_module(package)
    ours = "in_chainer" if w.suite == "tuned" else "in_staticgraph"
    module = {"torch": "in_torch", "jax": "in_jax", "onnxruntime": "in_onnx"}.get(package, ours)
    return importlib.import_module(f"benchmarks.race.{w.suite}.{module}").build
