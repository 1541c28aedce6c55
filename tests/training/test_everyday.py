"""Batches from any iterable, means over examples, a cosine schedule, and Ctrl-C."""

import signal
import sys

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import training
from staticgraph.serializers.table import collect
from staticgraph.training import extensions as E
from staticgraph.training import metrics

X = np.random.RandomState(0).randn(10, 3).astype(np.float32)
T = (X[:, 0] > 0).astype(np.int64)
BATCHES = [(X[i : i + 4], T[i : i + 4]) for i in range(0, 10, 4)]


class Tensor:
    """Another library's array."""

    def __init__(self, array):
        self.shape, self._array = array.shape, array

    def __array__(self, dtype=None, copy=None):
        return self._array


class Stream:
    def __iter__(self):
        return ([Tensor(x), Tensor(t)] for x, t in BATCHES)


class Loader(Stream):
    def __init__(self, length):
        self._length = length

    def __len__(self):
        return self._length


def trainer_of(batches, out, static=False):
    np.random.seed(0), sg.seed(0)
    model = L.Classifier(sg.Sequential(F.dropout, L.Linear(3, 2)))
    optimizer = sg.optimizers.AdamW(lr=0.1).setup(model)
    updater = training.StandardUpdater(batches, optimizer, static=static)
    return training.Trainer(updater, (3, "epoch"), out)


def weights_after(trainer):
    trainer.run()
    return trainer.updater.get_optimizer("main").target.predictor[1].W.tolist()


def examples():
    return sg.iterators.SerialIterator(sg.datasets.TupleDataset(X, T), 4, False, False)


@pytest.mark.parametrize(
    "batches", [Stream(), Loader(3), Loader(2), [list(zip(*b, strict=True)) for b in BATCHES]]
)
def test_any_iterable_trains_by_epochs(batches, tmp_path):
    expected = weights_after(trainer_of(BATCHES, tmp_path))
    assert weights_after(trainer := trainer_of(batches, tmp_path)) == expected
    assert trainer.updater.iteration == 9 and trainer.updater.get_optimizer("main").epoch == 3


def test_a_generator_that_runs_out_is_explained(tmp_path):
    with pytest.raises(ValueError, match="read only once"):
        trainer_of(iter(Stream()), tmp_path).run(False)


@pytest.mark.parametrize("batches", [examples(), BATCHES, Loader(3)])
def test_the_evaluator_averages_over_examples(batches):
    model = L.Classifier(L.Linear(3, 2))
    assert E.Evaluator(batches, model)()["main/loss"] == pytest.approx(float(model(X, T)))


def test_cosine_with_warm_up(tmp_path):
    trainer, rates = trainer_of(BATCHES, tmp_path), []
    trainer.extend(E.CosineShift("lr", 6, warmup=2, target=0.02))
    trainer.extend(lambda t: rates.append(t.updater.get_optimizer("main").lr), priority=1000)
    trainer.run()
    assert rates == pytest.approx([0.05, 0.1, 0.1, 0.08828, 0.06, 0.03172, 0.02, 0.02, 0.02], 1e-3)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("place", ["step", "twice in an extension"])
def test_a_trainer_goes_on_after_ctrl_c(place, static, tmp_path):
    def outcome(stops):
        def press(count):
            if trainer.updater.iteration in stops:
                stops.remove(trainer.updater.iteration)
                for _ in range(count):
                    signal.raise_signal(signal.SIGINT)

        def convert(batch, device):
            press(place == "step")
            return sg.dataset.concat_examples(batch)

        data = sg.iterators.MultithreadIterator(sg.datasets.TupleDataset(X, T), 5, shuffle=False)
        trainer = trainer_of(data, tmp_path / str(len(stops)), static)
        trainer.updater.converter = convert
        trainer.extend(lambda t: place == "step" or press(2), priority=250)
        trainer.extend(E.WarmupShift("lr", 0.01, 1, 0.1))
        trainer.extend(E.ExponentialShift("lr", 0.9))
        trainer.extend(E.snapshot(autoload=True))
        trainer.extend(log := E.LogReport())
        for _ in list(stops):
            with pytest.raises(KeyboardInterrupt):
                trainer.run()
        weights = weights_after(trainer)
        with pytest.raises(RuntimeError, match="only once"):
            trainer.run()
        count = collect(trainer)["updater/iteration"]
        return weights, count, [entry["main/loss"] for entry in log.log]

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert outcome([2, 3]) == outcome([])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)


def test_explain_does_not_blame_a_step_that_replays(capsys):
    step = sg.static_graph(lambda optimizer, x: optimizer.update(lambda: optimizer.target(x).sum()))
    for _ in range(2):
        optimizer = sg.optimizers.Adam().setup(L.Linear(3, 2))
        for _ in range(10):
            step(optimizer, X)
    sg.explain(step)
    assert sg.stats(step).followed < 6 and "on every call" not in capsys.readouterr().out


def test_strict_passes_under_a_tracing_tool():
    double, previous = sg.static_graph(lambda x: x * 2, strict=True), sys.gettrace()
    sys.settrace(lambda *event: None)
    try:
        results = [double(X) for _ in range(10)]
    finally:
        sys.settrace(previous)
    assert (results[-1] == X * 2).all() and sg.stats(double).followed > 5


def test_only_the_latest_durations_are_kept():
    series = metrics.Metrics()
    for number in range(metrics.KEPT_DURATIONS + 5):
        series.add_duration("step", number)
    assert (len(series["step"]), series["step"][0]) == (metrics.KEPT_DURATIONS, 5)
