import json
import os

import pytest

from benchmarks import gpu_visit
from benchmarks.gpu_visit import Stage

pytestmark = pytest.mark.skipif(os.name != "posix", reason="stops stages by their process group")


def test_a_stage_that_overruns_leaves_its_results_and_the_next_its_time(tmp_path, monkeypatch):
    (tmp_path / "endless.py").write_text(
        "import time\nprint('[gw0] [1%] FAILED a')\ntime.sleep(600)"
    )
    (tmp_path / "quick.py").write_text("print('[gw0] [1%] PASSED b')")
    monkeypatch.setattr(gpu_visit, "ROOT", tmp_path)
    plan = [Stage("first", 1, ("endless",)), Stage("second", 49, ("quick",))]
    assert not gpu_visit.visit(plan, 150, tmp_path / "out")
    first, second = map(json.loads, (tmp_path / "out/summary.jsonl").read_text().splitlines())
    assert (first["outcome"], first["FAILED"]) == ("out of time", 1)
    assert (second["outcome"], second["PASSED"]) == ("done", 1)
