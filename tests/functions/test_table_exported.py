"""Every row of the op table, run by ONNX Runtime and from a saved schedule."""

import re
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.export.saved.schedule import read_schedule
from tests.export.running import assert_same, eager, run, session_of
from tests.functions import table

MANUAL = (Path(__file__).parents[2] / "docs" / "export.md").read_text(encoding="utf-8")
LIMITS = MANUAL.partition("### What ONNX cannot express")[2].partition("\n## ")[0]
NOT_IN_ONNX = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|(.*?)\|", LIMITS, re.M))))
NOT_SAVED = {"gammaincinv", "poisson_quantile", "region_argmax", "align_weights", "best_points"}

rows = pytest.mark.parametrize("case", table.all_cases(), ids=str)


def assert_documented(error, case, operations):
    if named := re.search(r"(\w+) cannot be (exported|saved)", str(error)):
        assert named[1] in operations, error
    else:
        assert not case.replays and "reads the contents" in str(error), error


@rows
def test_onnx_is_eager(case):
    expected = [y.array for y in case.run(*case.variables(case.draw(1)))]
    for opset in (17, 21):
        try:
            example = case.variables(case.draw())
            model = sg.onnx.export(case.run, example, train=True, opset_version=opset)
        except sg.onnx.ExportError as error:
            return assert_documented(error, case, NOT_IN_ONNX)
        actual = run(session_of(model), *case.draw(1))
        if any(node.op_type == "RandomUniformLike" for node in model.graph.node):
            # The runtime draws its own numbers, so the values cannot be compared.
            assert [(y.shape, y.dtype) for y in actual] == [(y.shape, y.dtype) for y in expected]
            assert all(np.isfinite(y).all() for y in actual)
        else:
            assert_same(actual, expected, max(case.tolerance, 2e-5))


@rows
def test_saved_is_eager(case, tmp_path):
    sg.seed(0)
    expected = eager(case.run, *case.variables(case.draw(1)))
    sg.seed(0)
    try:
        sg.serializers.save_schedule(tmp_path / "saved", case.run, case.variables(case.draw()))
    except sg.onnx.ExportError as error:
        return assert_documented(error, case, NOT_SAVED)
    saved = read_schedule(tmp_path / "saved")
    with np.errstate(all="ignore"):
        actual = sg.ir.interpret(saved.graph, saved.inputs(case.draw(1)))
    assert_same(actual, expected, case.tolerance)
