import json
import os

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import datasets, serializers, training
from staticgraph.serializers.table import collect
from staticgraph.training import extensions as E
from staticgraph.training import triggers
from tests.training import mixes
from tests.training.record import small_trainer


def test_random_mixes_resume_bit_for_bit_in_a_new_process():
    eager, compiled = range(0, 40, 2), (3, 15, 21)
    assert mixes.compare(dict.fromkeys(eager, False) | dict.fromkeys(compiled, True)) == {}


def load(table, target, **options):
    serializers.NpzDeserializer(table, **options).load(target)


def saved(target):
    return {key: np.array(value) for key, value in collect(target).items()}


def optimizer_with(rate):
    return sg.optimizers.MomentumSGD(rate).setup(sg.ChainList(L.Linear(1, 1), L.Linear(1, 1)))


@pytest.mark.parametrize("decorate", [lambda step: step, sg.static_graph])
@pytest.mark.parametrize(("given", "expected"), [(0.5, 0.125), (0.3, 0.3)])
def test_a_setting_is_restored_unless_the_script_gives_another(decorate, given, expected):
    def build(rate):
        optimizer = optimizer_with(1)
        optimizer.lr = rate
        return optimizer

    first = build(0.5)
    decorate(lambda: first.update())()
    first.lr, first.momentum = 0.125, 0.25
    load(saved(first), second := build(given))
    assert (second.lr, second.momentum) == (expected, 0.25)
    second.update()
    second.lr /= 2
    load(saved(second), third := build(given))
    assert (third.lr, third.momentum) == (expected / 2, 0.25)


def test_a_parameter_that_a_step_does_not_reach_keeps_its_loss_scale():
    def build():
        optimizer = optimizer_with(0.5)
        optimizer.loss_scaling()
        optimizer.add_hook(sg.optimizer_hooks.Lasso(0.1))
        return optimizer

    first, second, x = build(), build(), np.ones((1, 1), np.float32)
    for _ in range(3):
        first.update(first.target[0], x)
    table = saved(first)
    load(table, second), load(saved(first.target), second.target)
    for each in first, second:
        each.update(each.target[1], x)
    np.testing.assert_equal(saved(second.target), saved(first.target))
    load(table, unscaled := optimizer_with(0.5))
    unscaled.update(unscaled.target[0], x)
    assert unscaled.target[0].b._loss_scale is None


def test_a_warm_up_by_hand_does_not_pass_for_the_scripts_rate():
    first = optimizer_with(0.5)
    for first.lr in 0.01, 0.5, 0.05:
        first.update()
    load(saved(first), second := optimizer_with(0.5))
    assert second.lr == 0.05


def test_the_script_may_unfreeze_what_the_run_left_frozen():
    first = optimizer_with(0.5)
    first.target[0].freeze()
    first.update()
    first.target[1].freeze()
    load(saved(first), second := optimizer_with(0.5))
    assert [layer.W.requires_grad for layer in second.target] == [True, False]


def test_settings_can_be_left_out_of_a_load_and_a_failed_load_leaves_them():
    (first := optimizer_with(0.5)).update()
    first.lr = 0.125
    table, second = saved(first), optimizer_with(0.5)
    load(table, second, ignore_names=lambda key: "_changes/" in key)
    assert second.lr == 0.5

    class Failing:
        def serialize(self, serializer):
            second.serialize(serializer)
            if isinstance(serializer, sg.Deserializer):
                raise OSError

    with pytest.raises(OSError):
        load(table, Failing())
    assert second.lr == 0.5


def test_a_removed_hook_stays_removed_and_an_added_one_is_named():
    first, second = optimizer_with(0.5), optimizer_with(0.5)
    for each in first, second:
        each.add_hook(sg.optimizer_hooks.WeightDecay(0.1))
    first.update()
    first.remove_hook("WeightDecay")
    first.add_hook(sg.optimizer_hooks.Lasso(0.1))
    with pytest.warns(UserWarning, match="had added Lasso"):
        load(saved(first), second)
    with pytest.raises(KeyError):
        second.remove_hook("WeightDecay")


@pytest.mark.parametrize("decorate", [lambda step: step, sg.static_graph])
def test_a_float32_copy_follows_whatever_changes_its_parameter(decorate):
    with sg.using_config("dtype", np.float16):
        model = L.Linear(1, 1, nobias=True, initialW=1.0)
    optimizer = sg.optimizers.MomentumSGD(0.125, 0).setup(model)
    optimizer.use_fp32_update()
    step = decorate(lambda: optimizer.update(model, np.ones((1, 1), np.float16)))
    weights, state = saved(model), saved(optimizer)
    for change in (
        lambda: load(weights, model),
        lambda: model.W.copydata(sg.Variable(weights["W"])),
        lambda: model.W.array.fill(1),
        lambda: (load(state, optimizer), load(weights, model)),
    ):
        step(), step(), step(), change(), step()
        assert model.W.array.item() == 0.875


def run_to(iterations, out, model, batch_size=2, extend=lambda trainer: None):
    def loss(x):
        return F.sum(model(x))

    batches = sg.iterators.SerialIterator(np.ones((8, 2), np.float32), batch_size)
    updater = training.StandardUpdater(batches, sg.optimizers.SGD().setup(model), loss_func=loss)
    trainer = training.Trainer(updater, (iterations, "iteration"), out)
    trainer.extend(E.snapshot(autoload=True), trigger=(1, "iteration"))
    extend(trainer)
    trainer.run()
    return trainer


class Counting(L.Linear):
    def __init__(self):
        super().__init__(2, 2, initialW=1.0)
        self.calls, self.noise = 0, np.random.default_rng(0)
        self.total = self.alias = np.zeros(2)
        self.history = {"draws": []}

    def forward(self, x):
        self.calls += 1
        self.total += 1
        self.history["draws"].append(np.float32(self.noise.random()))
        return super().forward(x)


def test_a_snapshot_holds_what_a_link_keeps_in_its_attributes(tmp_path):
    run_to(2, tmp_path / "a", Counting())
    run_to(4, tmp_path / "a", resumed := Counting())
    run_to(4, tmp_path / "b", whole := Counting())
    assert (resumed.calls, resumed.total.tolist()) == (4, [4, 4]) and resumed.alias is resumed.total
    assert repr(resumed.history) == repr(whole.history)


@pytest.mark.parametrize(
    "build", [lambda link: F.relu, lambda link: np.random.default_rng(), lambda link: link.W.T]
)
def test_a_flag_does_not_come_back_without_what_it_stands_for(tmp_path, build):
    class Lazy(L.Linear):
        builds = 0

        def forward(self, x):
            if not self.builds:
                self.builds, self.built = 1, build(self)
                built.append(self)
            return super().forward(x)

    built = []
    run_to(1, tmp_path, Lazy(2, 2)), run_to(2, tmp_path, Lazy(2, 2))
    assert len(built) == 2


def test_recurrent_state_starts_anew_for_another_batch_size_and_is_not_in_a_models_file(tmp_path):
    run_to(1, tmp_path, first := L.LSTM(2, 2))
    run_to(2, tmp_path, second := L.LSTM(2, 2), batch_size=4)
    assert len(second.h) == 4 and collect(first).keys() == collect(L.LSTM(2, 2)).keys()


def test_a_batch_size_that_an_extension_changed(tmp_path):
    def grow(trainer):
        iterator = trainer.updater.get_iterator("main")
        trainer.extend(lambda _: setattr(iterator, "batch_size", 4), trigger=triggers.OnceTrigger())

    run_to(1, tmp_path, L.Linear(2, 2), extend=grow)
    resumed = run_to(2, tmp_path, L.Linear(2, 2), extend=grow)
    assert resumed.updater.epoch_detail == 6 / 8


@pytest.mark.parametrize(("given", "expected"), [(0.5, [0.125, 0.0625]), (4.0, [1, 0.5])])
def test_a_shift_starts_from_the_scripts_rate(tmp_path, given, expected):
    def run(iterations, rate):
        (trainer, optimizer), rates = small_trainer(sg, tmp_path, iterations), []
        optimizer.lr = rate
        trainer.extend(lambda _: rates.append(optimizer.lr), priority=1000)
        trainer.extend(E.ExponentialShift("lr", 0.5))
        trainer.extend(E.snapshot(autoload=True), trigger=(1, "iteration"))
        trainer.run()
        return rates

    run(2, 0.5)
    assert run(4, given) == expected


def test_a_snapshot_before_training_does_not_repeat_the_first_entry(tmp_path):
    for _ in range(2):
        trainer = small_trainer(sg, tmp_path, 3)[0]
        trainer.extend(log := E.LogReport(), call_before_training=True)
        trainer.extend(E.snapshot(autoload=True), trigger=(9, "epoch"), call_before_training=True)
        trainer.run()
        assert [entry["iteration"] for entry in log.log] == [0, 3]


def test_a_later_extension_gets_the_reports_as_they_were(tmp_path):
    def extend(trainer):
        reports = {"recall": (np.ones(2), np.ones(2)), "loss": sg.Variable(np.array(2, np.float32))}
        trainer.extend(lambda _: sg.report(reports), priority=training.PRIORITY_WRITER)
        trainer.extend(lambda t: seen.append(repr(t.observation)), priority=-200)

    seen = []
    for _ in range(2):
        run_to(1, tmp_path, L.Linear(2, 2), extend=extend)
    assert len(seen) == 2 and seen[0] == seen[1]


@pytest.mark.parametrize("lost", [("iteration/",), ("iteration/", "observation/")])
def test_older_snapshots_resume_with_a_best_model_trigger(tmp_path, lost):
    def build():
        trainer = small_trainer(sg, tmp_path, 5)[0]
        trainer.extend(E.observe_value("score", lambda t: -t.updater.iteration))
        trainer.extend(E.snapshot())
        best = triggers.MinValueTrigger("score")
        trainer.extend(lambda t: fired.append(t.updater.iteration), "best", best, -100)
        return trainer

    fired = []
    build().run()
    with np.load(tmp_path / "snapshot_iter_3", allow_pickle=True) as file:
        load({key: file[key] for key in file if not key.startswith(lost)}, resumed := build())
    resumed.run()
    assert fired == [3, 5] + ([3, 5] if len(lost) == 1 else [5])


def test_a_plot_of_statistics_keeps_its_samples(tmp_path):
    def run(out, iterations):
        model = L.Linear(2, 2, initialW=1.0)
        plots.append(E.VariableStatisticsPlot(model, 3, trigger=(9, "iteration")))
        run_to(iterations, tmp_path / out, model, extend=lambda t: t.extend(plots[-1]))
        return saved(plots[-1])

    plots = []
    run("a", 4)
    np.testing.assert_equal(run("a", 8), run("b", 8))


@pytest.mark.parametrize(
    "split",
    [
        lambda data: datasets.split_dataset_random(data, 5),
        lambda data: datasets.split_dataset_n_random(data, 2),
        lambda data: datasets.get_cross_validation_datasets_random(data, 2)[0],
    ],
)
def test_a_split_without_a_seed_follows_numpys_and_a_snapshot(split):
    def build(seed):
        np.random.seed(seed)
        train, valid = split(np.arange(10))
        return sg.iterators.SerialIterator(datasets.TransformDataset(train, int), 2), valid

    (first, valid), (second, other) = build(0), build(1)
    assert build(0)[1][:] == valid[:] != other[:]
    load(saved(first), second)
    assert other[:] == valid[:] and next(first) == next(second)


def test_extensions_with_an_init_of_their_own_do_not_stop_a_snapshot(tmp_path):
    class Measuring(E.Evaluator):
        def __init__(self):
            self.calls = 0

        def __call__(self, trainer):
            self.calls += 1

        def finalize(self):
            pass

    run_to(4, tmp_path, L.Linear(2, 2), extend=lambda trainer: trainer.extend(Measuring()))
    assert len(os.listdir(tmp_path)) == 4


def test_a_session_keeps_the_gradients_that_it_has_collected():
    def build():
        config = training.TrainingConfig(F.mean_squared_error, sg.optimizers.Adam(), static=False)
        return training.Session(L.Linear(None, 2), config)

    first, x = build(), np.ones((2, 2), np.float32)
    with first.gradient_collector() as collector:
        collector.backward(first.loss(first.forward(x), x))
    load(saved(first), second := build())
    first.step(), second.step()
    np.testing.assert_equal(saved(second.model), saved(first.model))
    assert second.training_result == first.training_result


def test_whole_amounts_are_saved_as_the_integers_that_chainer_asks_for():
    assert saved(triggers.TimeTrigger(10))["next_time"].dtype.kind == "i"
    load(saved(triggers.TimeTrigger(2.5)), trigger := triggers.TimeTrigger(10))
    assert saved(trigger)["next_time"] == 2.5


def logging_trainer(out, entries, **options):
    trainer = small_trainer(sg, out, entries)[0]
    trainer.extend(log := E.LogReport(trigger=(1, "iteration"), **options))
    return trainer, log


def test_each_entry_of_a_log_is_encoded_and_written_once(tmp_path, monkeypatch):
    class Counted:
        def tolist(self):
            return calls.append("encode")

    calls, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (calls.append("rewrite"), replace(*paths)))
    trainer, _ = logging_trainer(tmp_path, 20, postprocess=lambda entry: entry.update(a=Counted()))
    lengths = []
    trainer.extend(lambda _: lengths.append(len(json.loads((tmp_path / "log").read_text()))))
    trainer.run()
    assert lengths == list(range(1, 21))
    assert (calls.count("encode"), calls.count("rewrite")) == (20, 1)


@pytest.mark.parametrize(
    "disturb",
    [
        lambda log, path: log[-1].update(note=len(log)),
        lambda log, path: log[0].update(note=len(log)),
        lambda log, path: len(log) == 3 and log.pop(0),
        lambda log, path: len(log) == 2 and path.unlink(),
        lambda log, path: len(log) == 2 and path.write_text("[]"),
    ],
)
def test_the_file_follows_edits_of_the_log_and_of_itself(tmp_path, disturb):
    trainer, log = logging_trainer(tmp_path, 5)
    trainer.extend(lambda _: disturb(log.log, tmp_path / "log"))
    trainer.run()
    assert json.loads((tmp_path / "log").read_text()) == log.log


def test_a_full_disk_leaves_a_valid_log(tmp_path):
    trainer, log = logging_trainer(tmp_path, 50)
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError):
            trainer.run(show_loop_exception_msg=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert json.loads((tmp_path / "log").read_text()) == log.log[:-1]


def test_a_group_that_the_run_added_is_resumed(tmp_path):
    def new_optimizer():
        return sg.optimizers.MomentumSGD(0.1).setup(sg.Chain(a=L.Linear(1, 1), b=L.Linear(1, 1)))

    def rates(optimizer):
        return [link.W.update_rule.hyperparam.lr for link in optimizer.target.children()]

    optimizer = new_optimizer()
    optimizer.add_group(optimizer.target.b, lr_scale=4)  # The script's own, which it later drops.
    optimizer.update()
    optimizer.add_group(optimizer.target.a, lr_scale=0.5).lr_scale = 2
    for _ in range(2):
        serializers.save_npz(tmp_path / "state", optimizer)
        serializers.load_npz(tmp_path / "state", optimizer := new_optimizer())
        assert rates(optimizer) == [0.2, 0.1]

    optimizer = new_optimizer()
    other = sg.Chain(a=L.Linear(2, 2))

    class Both:
        def serialize(self, serializer):
            optimizer.serialize(serializer)
            other.serialize(serializer["missing"])

    with pytest.raises(KeyError):
        serializers.load_npz(tmp_path / "state", Both())
    assert rates(optimizer) == [0.1, 0.1]


def tie_parameters(model):
    model.a.W, model.a.is_tied = model.b.W, True


def tie_arrays(model):
    model.b.W.array = model.a.W.array


def tie_links(model):
    model.b = model.a


def untie_biases(model):
    model.b.b = sg.Parameter(model.a.b.array + 1)


def changing_trainer(change, out):
    """It makes the change after the second iteration."""
    np.random.seed(0)
    model = sg.Chain(a=L.Linear(2, 2), b=L.Linear(2, 2))
    model.b.b, model.forward = model.a.b, lambda x: F.sum(F.sin(model.b(F.tanh(model.a(x)))))
    optimizer = sg.optimizers.MomentumSGD(0.1).setup(model)
    optimizer.add_group([model.b.W], lr_scale=3)  # So it matters whose parameter stays.
    batches = sg.iterators.SerialIterator(np.float32([[1, 2], [3, -1]]), 2, shuffle=False)
    trainer = training.Trainer(training.StandardUpdater(batches, optimizer), (6, "iteration"), out)
    trainer.extend(lambda _: optimizer.t == 2 and change(model), name="change")
    trainer.extend(E.snapshot(filename="{.updater.iteration}"), trigger=(1, "iteration"))
    return trainer, model


@pytest.mark.parametrize("change", [tie_parameters, tie_arrays])
def test_weights_that_the_run_tied_resume_tied(change, tmp_path):
    trainer, whole = changing_trainer(change, tmp_path / "2")
    trainer.run()
    for stop in 3, 4:  # The second snapshot is of a run that was itself resumed.
        trainer, model = changing_trainer(change, tmp_path / str(stop))
        serializers.load_npz(tmp_path / str(stop - 1) / str(stop), trainer)
        trainer.run()
        assert model.a.W.array is model.b.W.array
        assert hasattr(model.a, "is_tied") == hasattr(whole.a, "is_tied")
        np.testing.assert_equal(saved(model), saved(whole))


@pytest.mark.parametrize(
    ("change", "cause"),
    [(tie_links, "put the link main/a at main/b"), (untie_biases, "untied main/b/b from main/a/b")],
)
def test_other_changes_to_ties_are_refused_until_the_script_makes_them(change, cause, tmp_path):
    trainer, whole = changing_trainer(change, tmp_path)
    trainer.run()
    trainer, model = changing_trainer(change, tmp_path / "resumed")
    before = saved(model)
    with pytest.raises(ValueError, match=cause):
        serializers.load_npz(tmp_path / "3", trainer)
    np.testing.assert_equal(saved(model), before)
    change(model)
    serializers.load_npz(tmp_path / "3", trainer)
    trainer.run()
    np.testing.assert_equal(saved(model), saved(whole))
