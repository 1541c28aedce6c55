"""Programs of the kinds that trace-and-replay compilers get wrong: state that changes."""

import tempfile
from types import SimpleNamespace

import numpy as np

from tests.capture.kit import (
    MUST_COMPILE,
    MUST_REPLAY,
    batches,
    case,
    decorated_mlp,
    grads,
    mlp,
    params,
    probe,
    probes,
    snap,
    train,
    training_step,
)

# Nothing unusual


@case(MUST_REPLAY, max_traces=2)
def plain_training(fw, jit):
    model = decorated_mlp(fw, jit)()
    step = training_step(fw, lambda f: f, model, fw.optimizers.SGD(0.1))
    return train(step, model, 8)


@case(MUST_REPLAY)
def lazy_parameters(fw, jit):
    model = decorated_mlp(fw, jit)()
    del model.l1
    with model.init_scope():
        model.l1 = fw.links.Linear(None, 5)
    return probes(fw, model) + probes(fw, model) + [params(model)]


# Python values that change between calls


@case(MUST_REPLAY)
def attribute_changed(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            return fw.functions.dropout(self.body(x), self.ratio) / self.temperature

    model, seen = Net(), []
    for model.ratio, model.temperature in [(0.5, 1.0), (0.5, 3.0), (0.1, 3.0), (0.5, 1.0)]:
        seen += probes(fw, model)
    return seen


SCALE = 1.0


@case(MUST_REPLAY)
def global_changed(fw, jit):
    global SCALE

    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            return self.body(x) * SCALE

    model = Net()
    seen = probes(fw, model)
    SCALE = -2.0
    return seen + probes(fw, model)


@case(MUST_REPLAY)
def closure_changed(fw, jit):
    rectify = False

    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            return fw.functions.relu(self.body(x)) if rectify else self.body(x)

    model = Net()
    seen = probes(fw, model)
    rectify = True
    return seen + probes(fw, model)


@case(MUST_REPLAY, max_traces=5)
def nested_config_changed(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            y = self.body(x) * self.cfg.head.gain + self.cfg.options["shift"]
            for slope in self.cfg.slopes:
                y = fw.functions.leaky_relu(y, slope)
            return y

    cfg = SimpleNamespace(head=SimpleNamespace(gain=1.0), options={"shift": 0.0}, slopes=[0.2])
    model = Net(cfg=cfg)
    seen = probes(fw, model)
    cfg.head.gain = 2.0
    seen += probes(fw, model)
    cfg.options["shift"] = -0.5
    seen += probes(fw, model)
    cfg.slopes[0] = 0.7
    seen += probes(fw, model)
    cfg.slopes.append(0.3)
    return seen + probes(fw, model)


@case(MUST_COMPILE)
def weight_annealed_every_step(fw, jit):
    F = fw.functions

    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            mean = self.body(x)
            return F.mean(mean) + self.kl_weight * F.gaussian_kl_divergence(mean, mean * 0.5)

    model, seen = Net(), []
    for i, x in enumerate(batches(60)):
        model.kl_weight = i / 600
        seen.append(probe(fw, model, x))
    return seen


# Whole training steps


@case(MUST_REPLAY)
def step_learning_rate_schedule(fw, jit):
    seen = []
    for optimizer, rate in [(fw.optimizers.MomentumSGD(), "lr"), (fw.optimizers.Adam(), "alpha")]:
        model = mlp(fw)()
        step = training_step(fw, jit, model, optimizer)
        for i in range(30):
            setattr(optimizer, rate, 0.05 * 0.9**i)
            seen += [train(step, model, 1), optimizer.t]
    return seen


@case(MUST_REPLAY, max_traces=5)
def step_optimizer_hooks(fw, jit):
    model, optimizer = mlp(fw)(), fw.optimizers.SGD(0.1)
    step = training_step(fw, jit, model, optimizer)
    seen = train(step, model)
    decay = fw.optimizer_hooks.WeightDecay(0.1)
    optimizer.add_hook(decay, "decay")
    optimizer.add_hook(fw.optimizer_hooks.GradientClipping(0.8))
    seen += train(step, model)
    decay.rate = 0.5
    seen += train(step, model)
    optimizer.remove_hook("decay")
    return seen + train(step, model) + [grads(model)]


@case(MUST_REPLAY)
def step_disable_update(fw, jit):
    model = mlp(fw)()
    step = training_step(fw, jit, model, fw.optimizers.Adam(0.01))
    seen = train(step, model)
    model.l1.disable_update()
    seen += train(step, model)
    model.l1.enable_update()
    return seen + train(step, model)


# Modes, running statistics and randomness


@case(MUST_REPLAY)
def train_flag_toggled(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            y = fw.functions.dropout(self.body(x))
            return y if fw.config.train else fw.functions.softmax(y)

    model, seen = Net(), []
    for mode in [True, False] * 3:
        with fw.using_config("train", mode):
            seen += probes(fw, model)
    return seen


@case(MUST_REPLAY)
def backprop_toggled(fw, jit):
    model, seen = decorated_mlp(fw, jit)(), []
    for mode in [False, True] * 3:
        with fw.using_config("enable_backprop", mode):
            seen += probes(fw, model)
            seen.append(model(batches(1)[0]).creator is None)
    return seen


def normalized_mlp(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            return self.bn(self.body(x), finetune=self.finetune)

    model = Net(finetune=False)
    with model.init_scope():
        model.bn = fw.links.BatchNormalization(3)
    return model


@case(MUST_REPLAY)
def batchnorm_running_statistics(fw, jit):
    model, seen = normalized_mlp(fw, jit), []
    for mode in [True, False] * 2:
        with fw.using_config("train", mode):
            seen += [probes(fw, model), snap([model.bn.avg_mean, model.bn.avg_var])]
    return seen


@case(MUST_COMPILE)
def batchnorm_finetune(fw, jit):
    model = normalized_mlp(fw, jit)
    seen = probes(fw, model)
    model.finetune = True
    for _ in range(2):
        model.bn.start_finetuning()
        for x in batches(15):
            seen += [probe(fw, model, x), snap([model.bn.avg_mean, model.bn.avg_var, model.bn.N])]
    return seen


@case(MUST_REPLAY, max_traces=2)
def dropout_fresh_mask(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            y = self.body(x)
            return fw.functions.dropout(y) - fw.functions.dropout(y)

    model, x = Net(), batches(1)[0]
    seen = [probe(fw, model, x) for _ in range(5)]
    getattr(fw, "seed", np.random.seed)(7)
    return seen + [probe(fw, model, x) for _ in range(3)]


@case(MUST_COMPILE)
def numpy_noise(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            mean = self.l1(x)
            return self.l2(mean + np.random.randn(*mean.shape).astype(np.float32))

    model = Net()
    return probes(fw, model) + probes(fw, model)


# Data that escapes into Python


@case(MUST_COMPILE)
def branch_on_value(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            if float(fw.functions.mean(x).array) > 0:
                return self.body(x)
            return -self.body(x * 2)

    model = Net()
    return [probe(fw, model, abs(batches(1)[0]) * s) for s in [1, 2, 3, 4, 5, -1, 6, -2]]


@case(MUST_COMPILE, max_traces=4)
def loop_count_from_data(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x, depth):
            y = self.body(x)
            for _ in range(int(depth.array[0])):
                y = fw.functions.tanh(y) * 2
            return y

    model, seen = Net(), []
    for depth in [2, 4, 0]:
        seen += probes(fw, model, fw.Variable(np.array([depth], np.int32)))
    return seen


@case(MUST_COMPILE)
def numpy_on_raw_argument(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            return self.body(x) + self.body(np.sort(x, axis=1) - np.asarray(x).mean())

    model = Net()
    seen = [probe(fw, model, batches(1)[0]) for _ in range(4)]
    return seen + probes(fw, model)


@case(MUST_REPLAY)
def numpy_on_variable_array(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            y = self.body(x)
            return y * (y.array > 0).astype(np.float32)

    model = Net()
    seen = [probe(fw, model, batches(1)[0]) for _ in range(4)]
    return seen + probes(fw, model)


# Arrays, parameters and links that change between calls


@case(MUST_REPLAY)
def captured_array_changed(fw, jit):
    offset = np.zeros((6, 3), np.float32)

    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            return self.body(x) * self.mask + offset

    model = Net(mask=np.ones((6, 3), np.float32))
    seen = probes(fw, model)
    model.mask[2] = 0
    seen += probes(fw, model)
    offset[4, 1] = 1
    seen += probes(fw, model)
    model.mask = model.mask * 2
    seen += probes(fw, model)
    offset = offset - 1
    return seen + probes(fw, model)


@case(MUST_REPLAY)
def parameter_changed(fw, jit):
    model = decorated_mlp(fw, jit)()
    seen = probes(fw, model)
    model.l1.W.array *= 0.5
    seen += probes(fw, model)
    model.l1.W.array = batches(1, (5, 4))[0]
    seen += probes(fw, model)
    del model.l2.b
    with model.l2.init_scope():
        model.l2.b = fw.Parameter(np.ones(3, np.float32))
    return seen + probes(fw, model)


@case(MUST_REPLAY)
def parameters_copied_and_loaded(fw, jit):
    model = decorated_mlp(fw, jit)()
    seen = probes(fw, model)
    model.copyparams(mlp(fw)())
    seen += probes(fw, model)
    with tempfile.TemporaryDirectory() as folder:
        fw.serializers.save_npz(f"{folder}/model.npz", mlp(fw)())
        fw.serializers.load_npz(f"{folder}/model.npz", model)
    return seen + probes(fw, model)


@case(MUST_REPLAY)
def child_link_swapped_or_added(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            y = self.body(x)
            for block in self.blocks:
                y = y + block(y)
            return y

    model = Net()
    with model.init_scope():
        model.blocks = fw.ChainList(fw.links.Linear(3, 3))
    seen = probes(fw, model)
    del model.l2
    with model.init_scope():
        model.l2 = fw.links.Linear(5, 3, nobias=True)
    seen += probes(fw, model)
    model.blocks.append(fw.links.Linear(3, 3))
    return seen + probes(fw, model)


@case(MUST_REPLAY)
def tied_weights(fw, jit):
    F = fw.functions

    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            restored = F.linear(F.tanh(self.l1(x)), F.transpose(self.l1.W))
            return self.body(restored) + self.twin(self.l1(x))

    model = Net()
    with model.init_scope():
        model.twin = fw.links.Linear(5, 3)
    seen = probes(fw, model)
    model.twin.W = model.l2.W
    return seen + probes(fw, model)


@case(MUST_COMPILE, max_traces=9)
def a_refused_hyperparameter_is_tried_again(fw, jit):
    @jit
    def step(hyperparam, x):
        try:
            hyperparam.beta1 = 2.0
        except ValueError:
            return -x
        return x

    confined, free = fw.optimizers.Adam().hyperparam, fw.optimizers.Adam().hyperparam
    confined.confine("beta1", -1, 1)
    seen = [snap(step(hyperparam, x)) for hyperparam in (confined, free) for x in batches(5)]
    return seen, confined.beta1, free.beta1


# Freezing


@case(MUST_REPLAY, max_traces=4, max_followed=6)
def frozen_between_steps(fw, jit):
    model = mlp(fw)()
    step, seen = training_step(fw, jit, model, fw.optimizers.MomentumSGD(0.1)), []
    for change in model.l1.freeze, model.l1.unfreeze, model.l2.freeze, model.l2.unfreeze:
        change()
        seen += [train(step, model), grads(model)]
    return seen


@case(MUST_REPLAY)
def frozen_for_a_part_of_a_step(fw, jit):
    model = mlp(fw)()
    optimizer = fw.optimizers.SGD(0.1).setup(model)

    @jit
    def step(x):
        model.cleargrads()
        whole = model(x)
        model.l2.freeze()
        part = model(x * 2)
        model.l2.unfreeze()
        fw.functions.sum(whole * part).backward()
        optimizer.update()

    seen = []
    for x in batches(8):
        earlier = fw.functions.sum(model(x))
        step(x)
        seen.append([params(model), grads(model), snap(fw.grad([earlier], [model.l2.W]))])
    return seen


@case(MUST_COMPILE)
def frozen_for_a_forward_pass(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            self.l2.freeze()
            y = self.body(x)
            self.l2.unfreeze()
            return y

    model = Net()
    return probes(fw, model) + probes(fw, model)
