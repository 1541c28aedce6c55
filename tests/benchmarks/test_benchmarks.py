"""The benchmarks run. No test here looks at a time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.race.runner import deviation

ROOT = Path(__file__).parents[2]


def run(module, *options):
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, options)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_race_checks_a_decorated_step_against_eager_mode(tmp_path):
    engines = "--engines,staticgraph-eager,staticgraph-step"
    saved = tmp_path / "race.json"
    printed = run("race", "--workloads", "tiny_mlp", engines, "--seconds", 0, "--json", saved)
    step = json.loads(saved.read_text())["results"]["public"]["tiny_mlp"]["staticgraph-step"]
    assert "error" not in step and step["deviation"] < 1e-5
    assert "staticgraph-step" in printed


@pytest.mark.parametrize(("last", "expected"), [(4, 0), (5, 0.25), (float("nan"), float("inf"))])
def test_a_wrong_loss_shows(last, expected):
    assert deviation([1, 1, 1, 1, last], [1, 1, 1, 1, 4]) == expected


def test_speedup_needs_no_peer():
    printed = run("speedup", "--workloads", "policy_infer", "--seconds", 0.01)
    assert printed.splitlines()[1].startswith("policy_infer")
