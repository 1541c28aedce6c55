import json

import numpy as np
import pytest

import staticgraph as sg
from tests.training import record

RECORDED = json.loads(record.RECORD.read_text())


def assert_is_recorded(name, result, tolerance):
    assert result.keys() == RECORDED[name].keys()
    for key, expected in RECORDED[name].items():
        np.testing.assert_allclose(result[key], expected, tolerance, tolerance / 10, err_msg=key)


def test_compiled_trainer(tmp_path):
    assert_is_recorded("log", record.log(sg, "log", tmp_path, static=True), 1e-4)


@pytest.mark.parametrize("name", record.PROGRAMS)
def test_trainer(name, tmp_path):
    assert_is_recorded(name, record.PROGRAMS[name](sg, name, tmp_path), 1e-5)
