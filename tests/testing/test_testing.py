"""The helpers that users' own tests import."""

import sys
import types
import unittest
import warnings

import numpy as np
import pytest

import staticgraph as sg
from staticgraph import testing
from staticgraph.utils import argument


def run(case):
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(case).run(result)
    return result


def test_assertions_can_fail():
    testing.assert_allclose(np.ones(2), 1 + 1e-6)
    with pytest.raises(AssertionError):
        testing.assert_allclose(np.ones(2), 1.1)
    with testing.assert_warns(FutureWarning):
        sg.utils.experimental("this")
    with pytest.raises(AssertionError), testing.assert_warns(FutureWarning):
        warnings.warn("another kind", stacklevel=1)


def test_stacked_parameters_make_one_class_for_each_combination(monkeypatch):
    module = types.ModuleType("users_tests")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    case = type("Case", (unittest.TestCase,), {"__module__": module.__name__})
    inner = testing.parameterize(*testing.product({"a": [1, 2], "f": [lambda x: -x]}))(case)
    testing.parameterize({"b": 10}, {"b": 20})(inner)
    cases = [value() for value in vars(module).values() if isinstance(value, type)]
    assert sorted(case.f(case.a + case.b) for case in cases) == [-22, -21, -12, -11]


@pytest.mark.parametrize(
    ("decorator", "passes", "runs"),
    [
        (testing.condition.retry(3), True, 2),
        (testing.condition.repeat(3), False, 1),
        (testing.condition.repeat_with_success_at_least(4, 2), True, 4),
        (testing.condition.repeat_with_success_at_least(4, 3), False, 3),
    ],
)
def test_repeats_stop_once_the_outcome_is_known(decorator, passes, runs):
    set_ups = []

    class EveryOtherTime(unittest.TestCase):
        def setUp(self):
            set_ups.append(self)

        @decorator
        def test(self):
            assert len(set_ups) % 2 == 0

    assert (run(EveryOtherTime).wasSuccessful(), len(set_ups)) == (passes, runs)


def test_fixed_random_numbers_repeat_and_leave_no_trace():
    drawn = []

    def draw(self=None):
        drawn.append((np.random.rand(), sg.functions.gaussian(np.zeros(()), np.zeros(())).item()))

    for fixed in (False, True):
        np.random.seed(5), sg.seed(5)
        if fixed:
            testing.fix_random()(draw)()
            run(testing.fix_random()(type("Case", (unittest.TestCase,), {"test": draw})))
        draw()
    assert drawn[0] == drawn[3] != drawn[1] == drawn[2]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnknownMarkWarning")
def test_unmet_requirements_skip():
    class Case(unittest.TestCase):
        test_met = testing.with_requires("numpy>=2")(lambda self: None)
        test_unmet = testing.with_requires("numpy<1")(lambda self: None)

        @testing.attr.multi_gpu(1000)
        def test_gpus(self):
            pass

    assert [reason for _, reason in run(Case).skipped] == ["needs 1000 GPUs", "needs numpy<1"]


@pytest.mark.parametrize("carry", [testing.save_and_load_npz, testing.save_and_load_hdf5])
def test_round_trips(carry):
    source, target = sg.links.Linear(3, 2), sg.links.Linear(2)
    carry(source, target)
    np.testing.assert_array_equal(target.W.array, source.W.array)


def test_the_mock_updater_counts_epochs(tmp_path):
    trainer, seen = testing.get_trainer_with_mock_updater((2, "epoch"), 3), []
    trainer.out = tmp_path
    trainer.extend(lambda trainer: seen.append(trainer.updater.iteration), trigger=(1, "epoch"))
    trainer.run()
    assert seen == [3, 6]


def test_parse_kwargs_refuses_unknown_keywords():
    assert argument.parse_kwargs({"a": 1}, ("a", 0), ("b", 2)) == (1, 2)
    with pytest.raises(TypeError, match="'c'"):
        argument.parse_kwargs({"c": 1}, ("a", 0))
