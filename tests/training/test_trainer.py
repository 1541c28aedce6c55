import io
import os
import sys
import warnings

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import serializers, training
from staticgraph.training import extensions as E
from staticgraph.training import triggers
from tests.training.record import small_trainer


@pytest.fixture
def trainer(tmp_path):
    return small_trainer(sg, tmp_path)[0]


def model_of(trainer):
    return trainer.updater.get_optimizer("main").target


def test_extensions_run_by_priority_and_get_distinct_names(tmp_path):
    trainer, events = small_trainer(sg, tmp_path, 1)[0], []

    def noting(label, **options):
        hooks = {
            "initializer": lambda t: events.append(f"start {label}"),
            "finalizer": lambda: events.append(f"end {label}"),
        }
        decorate = training.make_extension(default_name="note", **hooks, **options)
        return decorate(lambda t: events.append(f"{label} at {t.updater.iteration}"))

    trainer.extend(noting("a"), call_before_training=True)
    trainer.extend(second := noting("b", priority=training.PRIORITY_WRITER))
    trainer.run()
    assert events == ["start b", "start a", "a at 0", "b at 1", "a at 1", "end b", "end a"]
    assert trainer.get_extension("note_1") is second
    assert trainer.elapsed_time == trainer.elapsed_time > 0
    with pytest.raises(RuntimeError, match="only once"):
        trainer.run()


def test_error_snapshots_finalizes_and_propagates(trainer, tmp_path):
    events = []
    trainer.extend(training.make_extension(finalizer=lambda: events.append("end"))(lambda t: 1 / 0))
    trainer.extend(E.snapshot(snapshot_on_error=True))
    with pytest.raises(ZeroDivisionError):
        trainer.run()
    assert (events, os.listdir(tmp_path)) == (["end"], ["snapshot_iter_1"])


def test_mistakes_are_explained(trainer):
    with pytest.raises(ValueError, match="'epochs'"):
        trainer.extend(print, trigger=(1, "epochs"))
    with pytest.raises(TypeError, match="pair"):
        trainer.extend(print, trigger=5)
    with pytest.raises(ValueError, match="setup"):
        training.StandardUpdater([], sg.optimizers.SGD())
    with pytest.raises(ValueError, match="repeat=False"):
        E.Evaluator(trainer.updater.get_iterator("main"), model_of(trainer))()


def test_eval_hook_runs_in_test_mode_before_each_pass(trainer):
    events, dataset = [], trainer.updater.get_iterator("main").dataset
    evaluator = E.Evaluator(
        sg.iterators.SerialIterator(dataset, 3, repeat=False),
        model_of(trainer),
        eval_hook=lambda caller: events.append((caller, sg.config.train)),
        eval_func=lambda x, t: events.append(len(x)),
    )
    evaluator(), evaluator()
    assert events == [(evaluator, False), 3, 2] * 2


def test_divergence_is_named(trainer):
    model_of(trainer).predictor.b.array[0] = np.nan
    trainer.extend(E.FailOnNonNumber())
    with pytest.raises(RuntimeError, match="main/predictor/W holds NaN"):
        trainer.run()


def test_printing_to_a_pipe_is_plain(trainer):
    out = io.StringIO()
    trainer.extend(E.LogReport(trigger=(6, "iteration"), log_name=None), call_before_training=True)
    trainer.extend(E.observe_value("third", lambda t: 1 / 3))
    trainer.extend(E.PrintReport(["iteration", "third", "absent"], out=out))
    trainer.extend(E.ProgressBar(update_interval=8, out=out))
    trainer.run()
    lines = out.getvalue().split("\n")
    assert lines[3].startswith(" 67% iteration 8, epoch 3.20, ")
    table = ["iteration   third       absent", "0", "6           0.333333", "12          0.333333"]
    assert lines[:3] + lines[4:] == [*table, ""]
    assert not os.listdir(trainer.out)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_table_and_bar_share_a_terminal(trainer):
    out = Terminal()
    trainer.extend(E.LogReport(trigger=(6, "iteration")))
    trainer.extend(E.PrintReport(["iteration"], out=out))
    trainer.extend(E.ProgressBar(update_interval=1, out=out))
    trainer.run()
    assert "%|" in out.getvalue()
    screen = []
    for line in out.getvalue().split("\n"):
        shown = ""
        for overwrite in line.split("\r"):
            shown = overwrite + shown[len(overwrite) :]
        screen.append(shown.strip())
    assert screen == ["iteration", "6", "12", ""]


def test_pictures(tmp_path):
    trainer, lines = small_trainer(sg, tmp_path, 5)[0], []

    def postprocess(figure, axes, summary):
        lines[:] = axes.lines[0].get_xydata().tolist()

    trainer.extend(log := E.LogReport())
    trainer.extend(E.PlotReport(["main/loss", "absent"], "epoch", postprocess=postprocess))
    trainer.extend(E.VariableStatisticsPlot(model_of(trainer), 3, trigger=(5, "iteration")))
    trainer.extend(E.DumpGraph("main/loss"))
    trainer.run()
    assert lines == [[entry["epoch"], entry["main/loss"]] for entry in log.log]
    for name in "plot.png", "statistics.png":
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
    assert "Linear" in (tmp_path / "cg.dot").read_text()
    assert sg.config.use_static_graph and not sg.config.keep_graph_on_report


def test_plot_without_matplotlib_warns_and_trains_on(trainer, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.warns(UserWarning, match=r"pip install .*\[plot\]"):
        trainer.extend(E.PlotReport("main/loss"))
    trainer.run()
    assert trainer.updater.iteration == 12


def test_unchain_variables(trainer):
    trainer.extend(E.unchain_variables())
    trainer.run()
    assert model_of(trainer).loss.creator is None


def noisy(example):
    return example[0] + np.random.randn(4).astype("f"), example[1]


def random_run(out, seed, kind="SerialIterator", **options):
    """Return a trainer with dropout, shuffling, augmentation, two shifts and early stopping."""
    data = np.random.RandomState(0).randn(10, 4).astype("f"), np.arange(10, dtype="i4") % 3
    np.random.seed(seed), sg.seed(seed)
    net = sg.Sequential(L.Linear(None, 8), L.BatchNormalization(8), F.dropout, L.Linear(None, 3))
    dataset = sg.datasets.TransformDataset(sg.datasets.TupleDataset(*data), noisy)
    iterator = getattr(sg.iterators, kind)(dataset, 5)
    optimizer = sg.optimizers.Adam(0.1).setup(L.Classifier(net))
    stop = triggers.EarlyStoppingTrigger(monitor="iteration", patience=6)
    trainer = training.Trainer(training.StandardUpdater(iterator, optimizer, **options), stop, out)
    trainer.extend(E.observe_value("iteration", lambda t: t.updater.iteration))
    trainer.extend(E.ExponentialShift("alpha", 0.8), trigger=(2, "epoch"))
    trainer.extend(E.WarmupShift("alpha", 0.01, 2, 0.1))
    trainer.extend(E.LogReport(trigger=(5, "iteration")))
    return trainer


def outcome(trainer):
    (serializer := serializers.DictionarySerializer()).save(trainer.updater)
    return serializer.target, [row["main/loss"] for row in trainer.get_extension("LogReport").log]


@pytest.mark.parametrize(
    ("kind", "format_name", "options"),
    [
        ("SerialIterator", "npz", {}),
        ("SerialIterator", "npz", {"static": True}),
        ("SerialIterator", "hdf5", {}),
        ("SerialIterator", "safetensors", {}),
        ("MultiprocessIterator", "npz", {}),
    ],
)
def test_resumed_run_is_the_uninterrupted_one_bit_for_bit(tmp_path, kind, format_name, options):
    def run(seed, resume_at=None):
        trainer = random_run(tmp_path, seed, kind, **options)
        save = getattr(serializers, f"save_{format_name}")
        at = triggers.ManualScheduleTrigger([] if resume_at else [5, 6], "iteration")
        trainer.extend(E.snapshot(save), trigger=at)
        if resume_at:
            load = getattr(serializers, f"load_{format_name}")
            load(tmp_path / f"snapshot_iter_{resume_at}", trainer)
        trainer.run()
        return outcome(trainer)

    whole = run(0)
    assert whole[0]["iteration"] == 14
    for iteration in 5, 6:
        np.testing.assert_equal(run(1, iteration), whole)


def test_loading_into_a_trainer_that_has_gone_further(tmp_path):
    trainer = random_run(tmp_path, 0)
    trainer.extend(E.snapshot(), trigger=(5, "iteration"))
    trainer.run()
    with warnings.catch_warnings(action="error"):
        serializers.load_npz(tmp_path / "snapshot_iter_5", trainer)
    assert (trainer.updater.iteration, len(trainer.get_extension("LogReport").log)) == (5, 1)


class Decorated(sg.Chain):
    @sg.static_graph
    def forward(self, x):
        return self.layer(x)


def test_decorated_chain_makes_the_whole_step_replay(trainer, tmp_path):
    model = L.Classifier(Decorated(layer=L.Linear(2, 2)))
    optimizer = sg.optimizers.Adam().setup(model)
    updater = training.StandardUpdater(trainer.updater.get_iterator("main"), optimizer)
    trainer, counts = training.Trainer(updater, (20, "iteration"), tmp_path), []
    trainer.extend(E.ExponentialShift("alpha", 0.9))
    trainer.extend(E.DumpGraph("main/loss"))
    trainer.extend(lambda t: counts.append(sg.stats(updater.step)), trigger=(10, "iteration"))
    trainer.run()
    half, whole = counts
    assert (whole.replays - half.replays, whole.followed, optimizer.t) == (10, half.followed, 20)
    assert "Linear" in (tmp_path / "cg.dot").read_text()
