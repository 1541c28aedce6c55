"""Generated programs do the same with and without `static_graph`, on compiled schedules.

STATICGRAPH_TEST_PROGRAMS sets how many. `python -m tests.capture.programs SEED --show` prints one.
"""

import os

import numpy as np
import pytest

import staticgraph as sg
from tests.capture.programs.features import HOLDERS, SURROUNDINGS, USES
from tests.capture.programs.prelude import Plain, Subarray, constant
from tests.capture.programs.running import compare, undecorated
from tests.capture.programs.snapshots import first_difference, snapshot
from tests.capture.programs.writing import write

PROGRAMS = int(os.environ.get("STATICGRAPH_TEST_PROGRAMS", 300))


@pytest.fixture(scope="module")
def verdicts():
    return [compare(write(seed)) for seed in range(PROGRAMS)]


def test_decorating_changes_nothing(verdicts):
    differences = {seed: v.difference for seed, v in enumerate(verdicts) if v.difference}
    if differences:
        listing = "\n".join(f"seed {seed}: {text}" for seed, text in differences.items())
        pytest.fail(f"{listing}\n\nThe first:\n{write(min(differences)).source}", pytrace=False)


def test_programs_replay(verdicts):
    """Running Python on every call would pass the comparison, and test no guard."""
    assert sum(v.replayed for v in verdicts) >= 0.5 * PROGRAMS
    assert sum(v.replayed_before_change for v in verdicts) >= 0.5 * PROGRAMS


def test_a_program_agrees_with_itself():
    assert [seed for seed in range(50) if compare(write(seed), undecorated).difference] == []


@pytest.mark.parametrize(
    "value, other",
    [
        (1, 1.0),
        (0.5, 0.501),
        (np.ones(2), np.ones(2).view(Subarray)),
        (np.ones(2), np.ones(2, np.float32)),
        ([[1]] * 2, [[1], [1]]),
        (Plain(last=[np.ones(2)]), Plain(last=[np.zeros(2)])),
        (constant(1), constant(2)),
        (sg.Variable(np.ones(2)), sg.Variable(np.ones(2), grad=np.ones(2))),
    ],
)
def test_snapshots_tell_apart(value, other):
    assert first_difference(snapshot(value, "v"), snapshot(other, "v"))


def test_every_feature_makes_valid_source():
    unused = {feature.name for feature in [*HOLDERS, *USES, *SURROUNDINGS]}
    for program in map(write, range(5000)):
        if unused.intersection(program.features):
            compile(program.source, "<program>", "exec")
            unused.difference_update(program.features)
    assert not unused
