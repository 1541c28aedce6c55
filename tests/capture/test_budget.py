"""Where compiling cannot pay, the plain function runs."""

import warnings

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.capture import budget, transaction
from staticgraph.ir.op import slot

X = np.arange(6, dtype=np.float32)


def repeated(x, count):
    for _ in range(count):
        x = F.sin(x)
    return x


def test_changing_graphs_fall_back_until_one_recurs(monkeypatch):
    monkeypatch.setattr(budget, "FREE_COMPILES", 2)
    monkeypatch.setattr(budget, "MAX_DEBT", 0)
    f = sg.static_graph(repeated)
    with pytest.warns(sg.FallbackWarning, match="keeps changing") as caught:
        for count in [1, 2, 3] + [4] * 300:
            np.testing.assert_allclose(f(X, count).array, repeated(X, count).array, 1e-5)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert sg.stats(f).traces == 3 and sg.stats(f).replays >= 100


def test_a_structure_that_never_recurs_is_seldom_even_recorded():
    recorded = []

    @sg.static_graph
    def f(x, count):
        recorded.append(slot.recorder is not None)
        return repeated(x, count)

    with pytest.warns(sg.FallbackWarning):
        for count in range(1, 200):
            f(np.ones(count, np.float32), count)
    assert sum(recorded) <= 24 and any(recorded[50:])
    assert len(f.decoration.cache.codes()) == 1


def test_a_function_that_is_decorated_anew_in_a_loop_stops_compiling():
    counts = []
    with pytest.warns(sg.FallbackWarning, match="decorated anew"):
        for _ in range(24):
            f = sg.static_graph(lambda x: x * 3)
            np.testing.assert_array_equal(f(X), X * 3)
            counts.append(sg.stats(f))
    assert [each.traces for each in counts] == [1] * 16 + [0] * 8
    f(X)
    assert sg.stats(f).traces == 1


@pytest.mark.parametrize("counts", [range(20, 80), [50] * 60], ids=["changing", "fixed"])
@pytest.mark.parametrize(("width", "gives_up"), [(1, True), (20_000, False)])
def test_calls_run_plain_once_following_has_cost_too_much(monkeypatch, counts, width, gives_up):
    monkeypatch.setattr(budget, "MAX_LOSS", 0.01)
    log = []
    f = sg.static_graph(lambda x: log.append(1) or F.sin(x) * 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in counts:
            x = np.ones((count, width), np.float32)
            np.testing.assert_allclose(f(x).array[:, 0], 2 * np.sin(x[:, 0]), 1e-6)
    assert (sg.stats(f).fallbacks > 30) == bool(caught) == gives_up


def test_replays_make_up_for_the_calls_that_prove_them(monkeypatch):
    monkeypatch.setattr(budget, "MAX_LOSS", 0.005)
    f = sg.static_graph(lambda x, scale: F.sin(x) * scale)
    for scale in range(1, 13):
        for _ in range(30):
            f(X, scale)
    assert sg.stats(f).followed > 8 and not sg.stats(f).fallbacks


@pytest.mark.parametrize(("lengths", "waits"), [((1, 2, 3), True), ((2, 2, 2), False)])
def test_a_long_compile_waits_until_uneven_sequences_come_again(monkeypatch, lengths, waits):
    monkeypatch.setattr(transaction, "LONG_COMPILE", 0)
    f, xs = sg.static_graph(lambda xs: F.sin(F.concat(xs, 0))), [X[:n].copy() for n in lengths]
    compiled = []
    for _ in range(4):
        np.testing.assert_allclose(f(xs).array, np.sin(np.concatenate(xs)), 1e-6)
        compiled.append(len(f.decoration.cache.codes()))
    stats = sg.stats(f)
    assert compiled == [not waits, 1, 1, 1] and stats.replays > stats.followed


def test_a_new_tree_is_not_compiled_and_a_rare_one_is_not_traced():
    def fold(tree):
        return F.sin(fold(tree[0]) * fold(tree[1])) if type(tree) is tuple else F.cos(tree)

    def tree(leaves):
        cut = rng.randint(1, leaves) if leaves > 1 else 0
        return (tree(cut), tree(leaves - cut)) if cut else X

    rng, f = np.random.RandomState(0), sg.static_graph(fold)
    with pytest.warns(sg.FallbackWarning):
        for call in range(300):
            given = tree(12) if call < 40 or call % 10 else (X, X)
            np.testing.assert_allclose(f(given).array, fold(given).array, 1e-5, 1e-7)
    assert len(f.decoration.cache.codes()) == 1


def test_a_costly_family_waits_for_a_third_example():
    f, compiled = sg.static_graph(lambda x: repeated(x, 120)), []
    for shape in (4, 7), (5, 7), (6, 9), (8, 3):
        x = np.ones(shape, np.float32)
        np.testing.assert_allclose(f(x).array, repeated(x, 120).array, 1e-4)
        compiled.append(len(f.decoration.cache.codes()))
    assert compiled == [1, 1, 2, 2] and sg.stats(f).traces == 3
