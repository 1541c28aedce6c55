"""A decorated n-step layer is one graph for sequences of any lengths."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.functions.rnn import packed
from tests.functions.test_scan import arrays, scans_in, total


def compare(make, batches):
    def outcome(jit):
        np.random.seed(0)
        sg.seed(0)
        link, seen = make(), []

        def step(states, xs):
            results = link(*states, xs)
            total(results).backward()
            return results, F.concat(results[-1], 0)

        step = jit(step)
        for lengths in batches:
            xs = [sg.Variable(np.random.randn(length, 3)) for length in lengths]
            shape = len(link), len(xs), 2
            states = [sg.Variable(np.random.randn(*shape)) for _ in range(link.n_cells)]
            link.cleargrads()
            seen += arrays([step(states, xs), [x.grad for x in (*xs, *states, *link.params())]])
        return seen, step

    with sg.using_config("dtype", np.float64):
        (expected, _), (seen, step) = outcome(lambda f: f), outcome(sg.static_graph)
    for ours, theirs in zip(seen, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-8, 1e-10, strict=True)
    assert sg.stats(step).fallbacks == 0
    return step


@pytest.mark.parametrize("lengths", [(4, 4), (2, 5, 1, 5)])
@pytest.mark.parametrize("kind", [L.NStepBiLSTM, L.NStepGRU])
def test_it_replays_a_scan_that_drops_the_same_units(kind, lengths):
    step = compare(lambda: kind(2, 3, 2, 0.3), [lengths] * 4)
    assert all(scans_in(step)) and sg.stats(step).followed < sg.stats(step).replays


def test_lists_of_any_lengths_are_one_family():
    batches = np.random.default_rng(0).integers(1, 12, (16, 14)).tolist()
    assert sg.stats(compare(lambda: L.NStepGRU(1, 3, 2, 0.0), batches)).traces <= 5


def test_a_long_thin_tail_is_not_padded_to_the_whole_batch(monkeypatch):
    monkeypatch.setitem(vars(packed), "_LEAST_SAVING", 1)  # Calls would fall back under a patch.
    step = compare(lambda: L.NStepBiRNNTanh(1, 3, 2, 0.0), [(2, 1, 9, 2, 2)])
    assert {scan.op.length for scan in scans_in(step)[0]} == {2, 7}


def test_a_subclass_keeps_its_own_function():
    class Doubling(L.NStepRNNTanh):
        def rnn(self, *args):
            state, ys = super().rnn(*args)
            return state, [2 * y for y in ys]

    compare(lambda: Doubling(1, 3, 2, 0.0), [(2, 3)])
