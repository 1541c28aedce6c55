"""Runs the programs of `habits.toml`. To record Chainer's side, run this where it is installed:

python -m tests.compat.habits
"""

import ast
import copy
import importlib
import io
import json
import os
import pickle
import tempfile
import tomllib
import warnings
from pathlib import Path

import numpy as np

RECORDING = Path(__file__).with_suffix(".json")
HABITS = {
    f"{topic}.{name}": source
    for topic, sources in tomllib.loads(Path(__file__).with_suffix(".toml").read_text()).items()
    for name, source in sources.items()
}


def as_function(name, package):
    """Return a habit as a function without arguments, which knows `package` as `chainer`."""
    chainer = importlib.import_module(package)
    importlib.import_module(f"{package}.gradient_check")

    def load(obj, **values):
        arrays = {key: np.asarray(value) for key, value in values.items()}
        chainer.serializers.NpzDeserializer(arrays).load(obj)

    names = {
        "chainer": chainer, "F": chainer.functions, "L": chainer.links, "D": chainer.distributions,
        "np": np, "copy": copy, "io": io, "os": os, "pickle": pickle, "tempfile": tempfile,
        "load": load,
        "V": lambda *values: chainer.Variable(np.array(values, "f")),
        "f": lambda *values: np.array(values, "f"),
        "i": lambda *values: np.array(values, "i"),
        "ones": lambda *shape: np.ones(shape, "f"),
        "__name__": name,
    }  # fmt: skip
    *body, last = ast.parse(HABITS[name]).body
    module = ast.parse("def habit(): pass")
    module.body[0].body = [*body, ast.Return(last.value) if isinstance(last, ast.Expr) else last]
    exec(compile(ast.fix_missing_locations(module), name, "exec"), names)
    return names["habit"]


def plain(value):
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    value = getattr(value, "array", value)
    if isinstance(value, np.ndarray):
        return {"type": f"{value.dtype}{list(value.shape)}", "values": value.ravel().tolist()}
    return value.item() if isinstance(value, np.generic) else value


def outcome(function):
    """Return a call's result or the classes of its exception, and whether it warned."""
    np.random.seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = {"returns": plain(function())}
        except Exception as error:
            found = {"raises": [kind.__name__ for kind in type(error).__mro__]}
    warned = {warning.category.__name__ for warning in caught} & {"UserWarning", "RuntimeWarning"}
    return {**found, "warns": sorted(warned)}


def main():
    lines = []
    for name in HABITS:
        found = outcome(as_function(name, "chainer"))
        found |= {"raises": found["raises"][0]} if "raises" in found else {}
        lines.append(f"{json.dumps(name)}: {json.dumps(found)}")
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
