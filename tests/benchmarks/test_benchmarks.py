"""The benchmarks run. No test here looks at a time."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import attention, parts
from benchmarks.changing import comparing, programs
from benchmarks.race import engines
from benchmarks.race.runner import deviation

ROOT = Path(__file__).parents[2]
OURS = "--engines,staticgraph-eager,staticgraph-step"


def run(module, *options):
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, options)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_race_checks_a_decorated_step_against_eager_mode(tmp_path):
    saved = tmp_path / "race.json"
    printed = run("race", "--workloads", "tiny_mlp", OURS, "--seconds", 0, "--json", saved)
    step = json.loads(saved.read_text())["results"]["public"]["tiny_mlp"]["staticgraph-step"]
    assert "error" not in step and step["deviation"] < 1e-5
    assert "staticgraph-step" in printed


@pytest.mark.parametrize(("last", "expected"), [(4, 0), (5, 0.25), (float("nan"), float("inf"))])
def test_a_wrong_loss_shows(last, expected):
    assert deviation([1, 1, 1, 1, last], [1, 1, 1, 1, 4]) == expected


def test_attention_is_measured_both_ways(capsys, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_SKIP_PASSES", "")
    monkeypatch.setattr(sys, "argv", ["attention", "64,128,128,8", "--seconds", "0"])
    attention.main()
    *_, fused, apart, _ = capsys.readouterr().out.splitlines()[2].split("|")
    assert float(fused) < float(apart)


def test_speedup_needs_no_peer():
    printed = run("speedup", "--workloads", "policy_infer", "--seconds", 0.01)
    assert printed.splitlines()[1].startswith("policy_infer")


def test_irregular_needs_no_peer():
    printed = run("irregular", "--only", "topk", "--seconds", 0)
    assert printed.splitlines()[1].startswith("topk")


def test_tokens_must_be_equal():
    assert deviation([[1000, 7]], [[1000, 8]]) == 1


@pytest.mark.parametrize("name", engines.NAMES)
def test_each_workload_has_an_odd_size(name):
    public, odd = (vars(engines.load(name, size)) | {"size": ""} for size in ("public", "odd"))
    assert public.keys() == odd.keys() and public != odd


def test_the_ragged_stream_repeats_no_shape():
    texts = [text for text, _ in engines.load("ragged_text", "public").batches()]
    assert len({text.shape for text in texts}) == len(texts) == 150


def test_a_changing_program_ends_where_eager_mode_does():
    (_, row) = run("changing", "--programs", "lengths", "--steps", 3).splitlines()
    assert row.startswith("lengths") and row.endswith("ok")


@pytest.mark.parametrize("name", [name for name in programs.PROGRAMS if name != "decoding"])
def test_a_wrong_gradient_of_one_array_shows(name):
    def outcome(factor):
        def scale(rule, param):
            param.grad *= factor

        np.random.seed(0)
        program = programs.PROGRAMS[name](np.random.default_rng(0), 3)
        next(program.model.params()).update_rule.add_hook(scale)
        return comparing.outcome(program, program.step)

    right = outcome(1)
    assert max(comparing.gaps(outcome(1), right)) < 1e-4
    results, weights = comparing.gaps(outcome(1.05), right)
    assert results < comparing.TOLERANCE < weights


def test_writes_are_timed_in_two_arrays(capsys):
    parts.main(["writes", "--rows", "100"])
    assert "decorated: 2,000 rows" in capsys.readouterr().out
