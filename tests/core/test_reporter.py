import warnings

import numpy as np
import pytest

import staticgraph as sg


def test_values_are_named_after_their_observer_and_lose_their_history():
    reporter, link, outer, inner = sg.Reporter(), sg.Link(), {}, {}
    reporter.add_observer("main", link)
    loss = sg.Variable(np.ones(())) * 2
    sg.report({"lost": 0})
    with reporter.scope(outer):
        sg.report({"loss": loss}, link)
        with sg.report_scope(inner), sg.using_config("keep_graph_on_report", True):
            sg.report({"loss": loss})
        with pytest.raises(KeyError, match="not a registered observer"):
            sg.report({"loss": loss}, sg.Link())
    assert list(outer) == ["main/loss"] and outer["main/loss"].creator is None
    assert inner["loss"] is loss


def test_a_summary_weighs_scalars_ignores_arrays_and_resumes(tmp_path):
    summary, resumed = sg.DictSummary(), sg.DictSummary()
    summary.add({"a": sg.Variable(np.array(1.0)), "ignored": np.ones(2)})
    summary.add({"a": (4, 0.5)})
    sg.serializers.save_npz(tmp_path / "summary", summary)
    sg.serializers.load_npz(tmp_path / "summary", resumed)
    assert resumed.make_statistics() == pytest.approx({"a": 2, "a.std": 2**0.5})


def test_a_summary_in_a_decorated_function_hears_of_every_call():
    summary = sg.DictSummary()

    @sg.static_graph
    def add(x):
        summary.add({"sum": sg.functions.sum(x)})

    with warnings.catch_warnings(action="ignore", category=sg.FallbackWarning):
        for i in range(8):
            add(np.float32([2**24 if i == 0 else 1]))
    assert summary.compute_mean() == {"sum": (2**24 + 7) / 8}  # float32 would lose the ones.
