"""ONNX's own node tests: each is right or refused. STATICGRAPH_TEST_ALL_IMPORTS=1 runs them all."""

import importlib
import pkgutil
import random
import re
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx.backend.test.case import node

import staticgraph as sg
from tests.export.running import ALL_IMPORTS
from tests.importing.models import arrays_of

# These expect NumPy's rounding error of 2e-7 where the transform is exactly 0, and allow 1e-7.
NOISY = ("test_dft_inverse", "test_dft_inverse_opset19")
# Version 1.20 of onnx expects other values than 1.24 does: int8 that wraps, and unrounded sizes.
REVISED = re.compile(r"test_(qlinearmatmul_.D_int8|resize_downsample_scales_.*_align_corners)")
IS_OLD = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)


def is_plain(case):
    inputs, outputs = case.data_sets[0]
    are_arrays = all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *outputs))
    return are_arrays and "expanded" not in case.name


def cases():
    """A module makes its cases when it is imported, which is the slow part."""
    names = sorted(x.name for x in pkgutil.walk_packages(node.__path__, f"{node.__name__}."))
    np.random.seed(0)
    for name in names if ALL_IMPORTS else random.Random(0).sample(names, len(names) // 5):
        importlib.import_module(name)
    return [
        x for x in node._NodeTestCases if is_plain(x) and not (IS_OLD and REVISED.match(x.name))
    ]


def outcome(case, compiles):
    try:
        model = sg.onnx.load(case.model)
    except sg.onnx.UnsupportedModel:
        return "refused"
    try:
        for run in [model] + [sg.static_graph(model)] * 4 * compiles:
            for inputs, outputs in case.data_sets:
                results = arrays_of(run(*map(np.asarray, inputs)))
                for ours, wanted in zip(results, map(np.asarray, outputs), strict=True):
                    # Kernels round otherwise than NumPy, which shows where terms cancel.
                    is_exact = run is model and case.name not in NOISY
                    atol = case.atol if is_exact else max(case.atol, 1e-6)
                    rtol = case.rtol if run is model or ours.dtype != np.float16 else 1e-2
                    np.testing.assert_allclose(ours, wanted, rtol, atol, strict=True)
    except Exception as error:
        return f"{case.name}: {error!r:.300}"
    return "right"


def test_none_is_wrong_and_most_are_right():
    every = 7 if ALL_IMPORTS else 40
    with warnings.catch_warnings(action="ignore"):
        counts = Counter(outcome(case, i % every == 0) for i, case in enumerate(cases()))
    print(f"{counts['right']} right and {counts['refused']} refused, of {counts.total()}")
    assert sorted(counts.keys() - {"right", "refused"}) == []
    assert counts["right"] >= 0.7 * counts.total()
