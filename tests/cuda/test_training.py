"""Links, optimizers, the trainer and checkpoints, on a GPU that need not be the current one."""

import copy

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import optimizer_hooks, training
from staticgraph.training import extensions
from tests.links.programs_single import PROGRAMS, state_of
from tests.links.test_programs import assert_is_chainers

pytestmark = pytest.mark.filterwarnings("error::staticgraph.FallbackWarning")
BOTH_WAYS = pytest.mark.parametrize(
    "decorate", [lambda f: f, sg.static_graph], ids=["eager", "static"]
)


@BOTH_WAYS
@pytest.mark.parametrize("name", PROGRAMS)
def test_layer_is_chainers(far_gpu, name, decorate):
    assert_is_chainers("single", name, decorate, far_gpu)


class Net(sg.Chain):
    """Its halves may be on different devices."""

    def __init__(self, first, second):
        np.random.seed(0)
        sg.seed(0)
        super().__init__(
            lower=sg.Sequential(
                L.Linear(6, 9, nobias=True), L.BatchNormalization(9), F.tanh, F.dropout
            ),
            upper=L.Linear(3),
        )
        self.lower.to_device(first)
        self.upper.to_device(second)

    def forward(self, x):
        h = self.lower(x)
        return self.upper(
            h if self.lower.device == self.upper.device else F.copy(h, self.upper.device)
        )


def trained(model, optimizer, decorate, *hooks):
    optimizer.setup(model)
    for hook in hooks:
        optimizer.add_hook(hook)

    @decorate
    def step(x, t):
        optimizer.update(lambda: F.softmax_cross_entropy(model(x), t))

    for rng in map(np.random.default_rng, range(6)):
        x, t = rng.random((8, 6), "f"), rng.integers(0, 3, 8, "i")
        step(model.lower.device.send(x), model.upper.device.send(t))
    for link in model.children():
        assert {param.device for param in link.params()} == {link.device}
    return step


def assert_alike(model, other):
    for ours, theirs in zip(state_of(model).values(), state_of(other).values(), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-3, 1e-5)


HOOKS = [
    optimizer_hooks.GradientClipping(0.1),
    optimizer_hooks.GradientHardClipping(-0.01, 0.02),
    optimizer_hooks.GradientLARS(),
    optimizer_hooks.GradientNoise(0.1),
    optimizer_hooks.Lasso(0.1),
    optimizer_hooks.WeightDecay(0.1),
]


@BOTH_WAYS
@pytest.mark.parametrize("hook", HOOKS, ids=lambda hook: hook.name)
def test_a_step_with_a_hook_is_the_cpus_and_replays(far_gpu, hook, decorate):
    trained(expected := Net(-1, -1), sg.optimizers.Adam(), lambda f: f, hook)
    step = trained(model := Net(far_gpu, far_gpu), sg.optimizers.Adam(), decorate, hook)
    assert_alike(model, expected)
    assert decorate is not sg.static_graph or sg.stats(step).replays > sg.stats(step).followed


@BOTH_WAYS
@pytest.mark.parametrize("devices", [(0, -1), (-1, 0), (1, 0)])
def test_a_model_on_two_devices_trains_as_on_one(far_gpu, devices, decorate):
    def train(model, decorate):
        optimizer = sg.optimizers.MomentumSGD()
        optimizer.loss_scaling(interval=2)
        trained(model, optimizer, decorate, HOOKS[0], HOOKS[-1])
        return model

    if max(devices) > far_gpu:
        pytest.skip("needs 2 GPUs")
    assert_alike(train(Net(*devices), decorate), train(Net(-1, -1), lambda f: f))


@pytest.mark.parametrize("static", [False, True])
def test_a_trainer_resumes_from_a_snapshot(far_gpu, static, tmp_path):
    rng = np.random.default_rng(0)
    data = sg.datasets.TupleDataset(rng.random((24, 6), "f"), rng.integers(0, 3, 24, "i"))

    def run(device, epochs, snapshot=None):
        model = L.Classifier(Net(device, device)).to_device(device)
        batches = sg.iterators.SerialIterator(data, 8, shuffle=False)
        optimizer = sg.optimizers.MomentumSGD().setup(model)
        updater = training.StandardUpdater(batches, optimizer, device=device, static=static)
        trainer = training.Trainer(updater, (epochs, "epoch"), tmp_path)
        once = sg.iterators.SerialIterator(data, 8, repeat=False, shuffle=False)
        trainer.extend(extensions.Evaluator(once, model, device=device))
        trainer.extend(extensions.ParameterStatistics(model))
        trainer.extend(extensions.FailOnNonNumber())
        trainer.extend(log := extensions.LogReport())
        trainer.extend(extensions.snapshot(filename=f"{device}-{{.updater.epoch}}"))
        if snapshot:
            sg.serializers.load_npz(tmp_path / snapshot, trainer)
        trainer.run()
        return model, [(row["main/loss"], row["validation/main/loss"]) for row in log.log]

    expected, losses = run(-1, 3)
    for snapshot in (None, f"{far_gpu}-1", "-1-2"):
        model, found = run(far_gpu, 3, snapshot)
        np.testing.assert_allclose(found, losses, 1e-4)
        assert_alike(model, expected)


def test_copies_of_a_link_stay_on_its_gpu(far_gpu):
    link = L.BatchNormalization(3).to_device(far_gpu)
    link.zerograds()
    copies = [copy.deepcopy(link), *map(link.copy, ("share", "copy", "init"))]
    for other in copies:
        other.copyparams(link)
        other.addgrads(link)
        arrays = [other.gamma.array, other.gamma.grad, other.avg_var]
        assert {array.device.id for array in arrays} == {far_gpu}
