import io
from types import SimpleNamespace

import pytest

from staticgraph import serializers
from staticgraph.training import triggers


def at(iteration, elapsed_time=0.0, **observation):
    updater = SimpleNamespace(iteration=iteration)
    return SimpleNamespace(updater=updater, elapsed_time=elapsed_time, observation=observation)


def resumed(saved, fresh):
    serializers.save_npz(file := io.BytesIO(), saved)
    serializers.load_npz(file, fresh)
    return fresh


def test_time_trigger_fires_once_a_period_and_resumes():
    trigger = triggers.TimeTrigger(10)
    assert [trigger(at(0, t)) for t in (9, 11, 12, 21)] == [False, True, False, True]
    trigger = resumed(trigger, triggers.TimeTrigger(10))
    assert [trigger(at(0, t)) for t in (29, 31)] == [False, True]


@pytest.mark.parametrize("again", [False, True])
def test_once_trigger_fires_after_a_resume_only_if_asked(again):
    trigger = triggers.OnceTrigger(again)
    assert [trigger(at(1)), trigger(at(2)), trigger.finished] == [True, False, True]
    trigger = resumed(trigger, triggers.OnceTrigger(again))
    assert [trigger(at(3)), trigger(at(4))] == [again, False]


def test_best_value_trigger_resumes_with_its_best_and_its_window():
    def make():
        return triggers.MinValueTrigger("loss", (2, "iteration"))

    trigger = make()
    assert [trigger(at(i, loss=x)) for i, x in [(1, 2), (2, 4), (3, 9)]] == [False, True, False]
    trigger = resumed(trigger, make())
    # The means are 5 and 2.5, against a best of 3.
    assert [trigger(at(i, loss=x)) for i, x in [(4, 1), (5, 2), (6, 3)]] == [False, False, True]
