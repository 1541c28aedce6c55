import functools

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import training
from staticgraph.iterators import SerialIterator

RANDOM = np.random.default_rng(0)
INPUTS, LABELS = RANDOM.normal(size=(28, 5)).astype("f"), np.arange(28) % 3
DATA = sg.datasets.TupleDataset(INPUTS, LABELS)
TWO = {"main": "native:0", "second": "native:1"}
THREE = {"third": "native:2", **TWO}

averaging = functools.partial(training.ParallelUpdater, mean=True)


class Net(sg.Chain):
    def __init__(self, size=5):
        super().__init__()
        with self.init_scope():
            self.hidden, self.out = L.Linear(size, 5), L.Linear(size, 3)
            self.extra, self.unused = L.Linear(size, 3), L.Linear(size, 2)

    def forward(self, x, t):
        loss = self.loss(x, t)
        sg.report({"loss": loss}, self)
        return loss

    def loss(self, x, t):
        return F.softmax_cross_entropy(self.out(F.tanh(self.hidden(x))), t)


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.extra.W = self.out.W

    def loss(self, x, t):
        return super().loss(x, t) + F.mean(self.extra(x) ** 2)


class Routed(Net):
    """Only examples of class 1 reach `extra`, and at first the main device gets none."""

    def loss(self, x, t):
        rare = x[t == 1]
        return super().loss(x, t) + (F.sum(self.extra(rare) ** 2) / len(x) if len(rare) else 0)


class Decorated(Net):
    @sg.static_graph
    def loss(self, x, t):
        return super().loss(x, t)


def batches(size=7, data=DATA, **options):
    return SerialIterator(data, size, **{"shuffle": False, **options})


def new_optimizer(model=Net, optimizer=lambda: sg.optimizers.MomentumSGD(0.1)):
    np.random.seed(0)
    return optimizer().setup(model())


def weights(model):
    return np.concatenate([sg.cuda.to_cpu(p.array).ravel() for p in model.params(False)])


def weights_after(updater, out, steps=6, extension=None):
    trainer = training.Trainer(updater, (steps, "iteration"), out)
    if extension:
        trainer.extend(extension)
    trainer.run()
    return weights(updater.get_optimizer("main").target), trainer


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("batch_size", [7, 1])
def test_two_devices_equal_one_on_the_whole_batch(device, static, batch_size, tmp_path):
    alone = training.StandardUpdater(batches(batch_size), new_optimizer())
    expected, _ = weights_after(alone, tmp_path)
    devices = {"second": device, "main": "native:0"}
    updater = averaging(batches(batch_size), new_optimizer(), devices=devices, static=static)
    found, trainer = weights_after(updater, tmp_path)
    np.testing.assert_allclose(found, expected, 1e-4, 1e-6)
    assert ("second/loss" in trainer.observation) == (batch_size > 1)
    assert updater.get_optimizer("main").epoch == alone.get_optimizer("main").epoch
    if static:
        stats = sg.stats(updater.step)
        assert stats.replays - stats.followed >= 2


def add_hooks(optimizer):
    optimizer.add_hook(sg.optimizer_hooks.WeightDecay(0.1))
    optimizer.add_hook(sg.optimizer_hooks.GradientClipping(0.3))


def halve_weights(trainer):
    trainer.updater.get_optimizer("main").target.out.W.array *= 0.5


def change_loss(trainer):
    model = trainer.updater.get_optimizer("main").target
    trainer.updater.loss_func = lambda x, t: 2 * model.loss(x, t)


SCENES = {
    "Adam": {"optimizer": lambda: sg.optimizers.Adam(0.02)},
    "hooks": {"prepare": add_hooks},
    "disabled": {"prepare": lambda optimizer: optimizer.target.hidden.disable_update()},
    "frozen": {"prepare": lambda optimizer: optimizer.target.hidden.freeze()},
    "lazy and shuffled": {"model": lambda: Net(None), "batches": lambda: batches(shuffle=True)},
    "lazy on a replica": {"model": lambda: Routed(None), "batches": lambda: batches(3)},
    "scaled on a replica": {"model": Routed, "batches": lambda: batches(3), "loss_scale": 64},
    "tied": {"model": Tied},
    "decorated": {"model": Decorated},
    "short last batch": {"batches": lambda: batches(13, repeat=False), "steps": 3},
    "dictionaries": {"batches": lambda: batches(7, sg.datasets.DictDataset(x=INPUTS, t=LABELS))},
    "method as loss": {"loss_func": lambda model: model.loss},
    "closure as loss": {"loss_func": lambda model: lambda x, t: 2 * model.loss(x, t)},
    "edited weights": {"extension": halve_weights},
    "edited loss": {"extension": change_loss},
    "own copies": {"copy": lambda model: model.copy("init")},
    "own sharing copies": {"copy": lambda model: model.copy()},
    "no copies": {"copy": lambda model: model},
}


@pytest.mark.parametrize("static", [None, True])
@pytest.mark.parametrize("name", SCENES)
def test_three_devices_equal_one(name, static, tmp_path):
    scene = SCENES[name]

    def trained(kind, **options):
        optimizer = new_optimizer(**{k: scene[k] for k in ("model", "optimizer") if k in scene})
        scene.get("prepare", id)(optimizer)
        model = optimizer.target
        if "loss_func" in scene:
            options["loss_func"] = scene["loss_func"](model)
        if "copy" in scene and "devices" in options:
            options["models"] = {k: model if k == "main" else scene["copy"](model) for k in THREE}
        iterator = scene.get("batches", batches)()
        updater = kind(iterator, optimizer, loss_scale=scene.get("loss_scale"), **options)
        found, _ = weights_after(updater, tmp_path, scene.get("steps", 6), scene.get("extension"))
        for replica in options.get("models", {}).values():
            np.testing.assert_array_equal(weights(replica), found)
        return found

    found = trained(averaging, devices=THREE, static=static)
    np.testing.assert_allclose(found, trained(training.StandardUpdater), 1e-4, 1e-5)


def test_a_method_as_the_loss_runs_on_each_copy(tmp_path):
    optimizer = new_optimizer()
    updater = averaging(batches(), optimizer, devices=TWO, loss_func=optimizer.target.forward)
    assert {"main/loss", "second/loss"} <= weights_after(updater, tmp_path)[1].observation.keys()


def test_batch_normalization_keeps_the_averages_of_the_main_share():
    def model():
        return L.Classifier(sg.Sequential(L.BatchNormalization(axis=0), L.Linear(3)))

    optimizer = new_optimizer(model)
    averaging(batches(8), optimizer, devices=TWO).update()
    averages = optimizer.target.predictor[0].avg_mean
    np.testing.assert_allclose(averages, 0.1 * INPUTS[:8:2].mean(0), 1e-5)


@pytest.mark.parametrize("static", [False, True])
def test_a_snapshot_resumes_in_a_new_updater_and_in_a_used_one(static, tmp_path):
    def new_updater():
        optimizer = new_optimizer(lambda: L.Classifier(L.Linear(3)), sg.optimizers.Adam)
        return averaging(batches(), optimizer, devices=TWO, static=static)

    used = new_updater()
    used.update()
    sg.serializers.save_npz(tmp_path / "early", used)
    expected, _ = weights_after(used, tmp_path)
    for updater in (new_updater(), used):
        sg.serializers.load_npz(tmp_path / "early", updater)
        np.testing.assert_array_equal(weights_after(updater, tmp_path)[0], expected)


def test_one_iterator_for_each_device(tmp_path):
    expected, _ = weights_after(training.StandardUpdater(batches(4), new_optimizer()), tmp_path)
    halves = [batches(2, DATA[first::2]) for first in (0, 1)]
    updater = training.updaters.MultiprocessParallelUpdater(
        halves, new_optimizer(), devices=["native:0", "native:1"]
    )
    np.testing.assert_allclose(weights_after(updater, tmp_path)[0], expected, 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [(lambda model: {}, "'main'"), (lambda model: {"devices": {"first": -1}}, "'main'"),
     (lambda model: {"devices": 0}, "'main'"),
     (lambda model: {"models": {"main": Net()}}, "optimizer's"),
     (lambda model: {"models": {"main": model}, "devices": TWO}, "names of devices"),
     (lambda model: {"models": {"main": model, "second": model.out}}, "'second'.*parameters")],
)  # fmt: skip
def test_devices_and_models_that_do_not_fit_are_refused(options, message):
    optimizer = new_optimizer()
    with pytest.raises(ValueError, match=message):
        averaging(batches(), optimizer, **options(optimizer.target))


def test_gradients_are_summed_by_default():
    model = sg.links.Linear(1, 1, nobias=True, initialW=0.0)
    iterator = sg.iterators.SerialIterator(np.ones((3, 1), np.float32), 3)
    optimizer, devices = sg.optimizers.SGD(1.0).setup(model), {"main": -1, "b": -1, "c": -1}
    training.ParallelUpdater(iterator, optimizer, devices=devices).update()
    assert model.W.array.item() == -3
