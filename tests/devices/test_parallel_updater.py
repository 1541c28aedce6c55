import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import training
from staticgraph.iterators import SerialIterator

RANDOM = np.random.default_rng(0)
DATA = sg.datasets.TupleDataset(RANDOM.normal(size=(28, 5)).astype("f"), np.arange(28) % 3)


def new_optimizer():
    np.random.seed(0)
    model = L.Classifier(sg.Sequential(L.Linear(6), F.tanh, L.Linear(3)))
    return sg.optimizers.MomentumSGD(0.1).setup(model)


def weights_after(updater, out, steps=6):
    trainer = training.Trainer(updater, (steps, "iteration"), out)
    trainer.run()
    model = updater.get_optimizer("main").target
    return np.concatenate([sg.cuda.to_cpu(p.array).ravel() for p in model.params()]), trainer


def batches(size=7, data=DATA):
    return SerialIterator(data, size, shuffle=False)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("batch_size", [7, 1])
def test_two_devices_equal_one_on_the_whole_batch(device, static, batch_size, tmp_path):
    alone = training.StandardUpdater(batches(batch_size), new_optimizer())
    expected, _ = weights_after(alone, tmp_path)
    devices = {"second": device, "main": "native:0"}
    updater = training.ParallelUpdater(
        batches(batch_size), new_optimizer(), devices=devices, static=static
    )
    weights, trainer = weights_after(updater, tmp_path)
    np.testing.assert_allclose(weights, expected, 1e-4, 1e-6)
    assert ("second/loss" in trainer.observation) == (batch_size > 1)
    assert updater.get_optimizer("main").epoch == alone.get_optimizer("main").epoch


def test_replicas_follow_a_loaded_snapshot(tmp_path):
    def new_updater():
        devices = {"main": "native:0", "second": "native:1"}
        return training.ParallelUpdater(batches(), new_optimizer(), devices=devices)

    updater = new_updater()
    updater.update()
    sg.serializers.save_npz(tmp_path / "early", updater)
    expected, _ = weights_after(updater, tmp_path)
    sg.serializers.load_npz(tmp_path / "early", updater)
    np.testing.assert_array_equal(weights_after(updater, tmp_path)[0], expected)


def test_one_iterator_for_each_device(tmp_path):
    expected, _ = weights_after(training.StandardUpdater(batches(4), new_optimizer()), tmp_path)
    halves = [batches(2, DATA[first::2]) for first in (0, 1)]
    updater = training.updaters.MultiprocessParallelUpdater(
        halves, new_optimizer(), devices=["native:0", "native:1"]
    )
    np.testing.assert_allclose(weights_after(updater, tmp_path)[0], expected, 1e-4, 1e-6)


def test_a_main_device_is_required():
    with pytest.raises(ValueError, match="'main'"):
        training.ParallelUpdater(batches(), new_optimizer(), devices={"first": -1})
