"""Small versions of the race's models reach replay, with the losses of eager mode."""

import sys

import numpy as np
import pytest

import staticgraph as sg
from benchmarks.race.tuned import in_chainer, workloads

SMALL = {
    "tiny_mlp": {},
    "resnet8": {"widths": (2, 3, 4), "side": 8, "batch": 2},
    "char_lstm": {"vocab": 5, "embed": 3, "hidden": 4, "length": 3, "batch": 2},
    "transformer": {"vocab": 5, "width": 8, "inner": 8, "blocks": 1, "length": 3, "batch": 2},
    "pinn": {"dims": (2, 4, 1), "batch": 3},
    "policy_infer": {},
}


@pytest.mark.skipif(sys.gettrace() is not None, reason="a tracer keeps Python running")
@pytest.mark.parametrize("mode", ["step", "chain"])
@pytest.mark.parametrize("name", SMALL)
def test_followed_stops_growing(monkeypatch, name, mode):
    workload, decorated, decorate = workloads.Workload(name, "public"), [], sg.static_graph
    vars(workload).update(SMALL[name])

    def noting(*functions, **options):
        decorated.extend(decorate(function, **options) for function in functions)
        return decorated[-1] if functions else noting

    def results(mode):
        with sg.using_config("train", True), sg.force_backprop_mode():  # Inference changes them.
            step = in_chainer.make_step(sg, workload, workload.weights(), mode)
            return [step(*batch) for batch in workload.batches()[:5]]

    monkeypatch.setattr(sg, "static_graph", noting)
    np.testing.assert_allclose(results(mode), results("eager"), rtol=2e-3, atol=1e-5)
    (used,) = [counts for counts in map(sg.stats, decorated) if counts.traces]
    assert vars(used) == {"traces": 1, "replays": 4, "followed": 1, "fallbacks": 0}
