"""Hazards that come from Python itself: ways to reach, change or hide state."""

import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import logging
import random
import types

import numpy as np

from tests.capture.kit import (
    MUST_COMPILE,
    MUST_REPLAY,
    attempt,
    batches,
    calls,
    case,
    decorated_mlp,
    labels,
    mlp,
    probes,
    snap,
    train,
    training_step,
    zeros,
)


def after_each(function, *changes):
    """Call `function` enough to replay, before and after each change."""
    seen = calls(function)
    for change in changes:
        change()
        seen += calls(function)
    return seen


@case(MUST_REPLAY, max_traces=5)
def methods_replaced(fw, jit):
    Net = decorated_mlp(fw, jit)
    model = Net()
    return after_each(
        model,
        lambda: setattr(Net.__base__, "body", lambda self, x: self.l1(x)),
        lambda: setattr(Net, "body", lambda self, x: -self.l1(x)),
        lambda: setattr(model.l1, "forward", fw.functions.exp),
        lambda: setattr(model, "body", fw.functions.tanh),
    )


@case(MUST_REPLAY, max_traces=4)
def code_and_defaults_swapped(fw, jit):
    def helper(x, gain=1.0, *, shift=0.0):
        return x * gain + shift

    def other(x, gain=1.0, *, shift=0.0):
        return x / gain - shift

    return after_each(
        jit(lambda x: helper(x)),
        lambda: setattr(helper, "__defaults__", (2.0,)),
        lambda: helper.__kwdefaults__.update(shift=1.0),
        lambda: setattr(helper, "__code__", other.__code__),
    )


@case(MUST_REPLAY, max_traces=5)
def attributes_set_behind_the_back(fw, jit):
    class Net(mlp(fw)):
        gain = 1.0

        @jit
        def forward(self, x):
            return self.body(x) * self.gain + type(self).gain

    model = Net()
    return after_each(
        model,
        lambda: setattr(Net, "gain", 2.0),
        lambda: vars(model).update(gain=3.0),
        lambda: object.__setattr__(model.l2, "b", None),
        lambda: setattr(Net, "gain", 4.0),
        lambda: vars(model).pop("gain"),
    )


@case(MUST_REPLAY, max_traces=4)
def absent_attribute_appears(fw, jit):
    options, module = types.SimpleNamespace(), types.ModuleType("options")

    @jit
    def f(x):
        y = x * getattr(options, "ga" + "in".lower(), 1.0) + getattr(module, "shift", 0.0)
        return -y if hasattr(options, "flip") else y

    return after_each(
        f,
        lambda: setattr(options, "gain", 2.0),
        lambda: setattr(options, "flip", True),
        lambda: setattr(module, "shift", 1.0),
    )


@case(MUST_COMPILE)
def attribute_error_handled(fw, jit):
    options = types.SimpleNamespace()

    @jit
    def f(x):
        try:
            return x * options.gain
        except AttributeError:
            return x + 1

    return after_each(f, lambda: setattr(options, "gain", 2.0))


@case(MUST_REPLAY, max_traces=4)
def equal_values_that_differ(fw, jit):
    options = {"k": 1}
    f = jit(
        lambda x: [x.astype(np.int32) * options["k"], np.float32(1) / (x * 0 + 1) * options["k"]]
    )
    g = jit(lambda x: 1 / (abs(x) * options["k"]))
    seen = []
    for options["k"] in [1, 1.0, True, np.float64(1), 0.0, -0.0]:
        with np.errstate(all="ignore"):
            seen += calls(f) + calls(g)
    return seen


@case(MUST_REPLAY, max_traces=6)
def kinds_of_configuration_object(fw, jit):
    class Mode(enum.Enum):
        PLAIN, FLIPPED = 1, 2

    @dataclasses.dataclass(slots=True)
    class Options:
        gain: float
        mode: Mode

        @property
        def sign(self):
            return -1 if self.mode is Mode.FLIPPED else 1

    class Attributes(dict):
        def __getattr__(self, name):
            return self[name]

    Pair = collections.namedtuple("Pair", "low high")
    options, table = Options(1.0, Mode.PLAIN), Attributes(bounds=Pair(-1, 1))
    steps = collections.OrderedDict(a=functools.partial(np.multiply, 2), b=np.tanh)

    @jit
    def f(x):
        for step in steps.values():
            x = step(x)
        return Pair(x.clip(table.bounds.low, table.bounds.high), x * options.gain * options.sign)

    seen = []
    for change in [
        lambda: None,
        lambda: setattr(options, "gain", 3.0),
        lambda: setattr(options, "mode", Mode.FLIPPED),
        lambda: table.update(bounds=Pair(0, 0.5)),
        lambda: steps.move_to_end("a"),
    ]:
        change()
        seen += [snap(list(f(x)._asdict().items())) for x in batches(4)]
    return seen


@case(MUST_COMPILE)
def hidden_counters(fw, jit):
    ticks, host, total = itertools.count(), zeros(1), 0

    def remembering(x, seen=[]):  # noqa: B006
        seen.append(None)
        return x * len(seen)

    def on_function(x):
        on_function.calls += 1
        return x * on_function.calls

    def in_cell(x):
        nonlocal total
        total += 1
        return x * total

    def in_array(x):
        host[0] += 1
        return x * host

    class Counted:
        calls = 0

    def on_class(x):
        Counted.calls += 1
        return x * Counted.calls

    on_function.calls = 0
    functions = [remembering, on_function, in_cell, in_array, on_class, lambda x: x * next(ticks)]
    return [calls(jit(function), 6) for function in functions]


@case(MUST_COMPILE)
def hidden_randomness(fw, jit):
    generator, draw = np.random.default_rng(0), random.random

    def imported(x):
        from random import random

        return x * random()

    functions = [
        lambda x: x * generator.random(),
        lambda x: x * draw(),
        lambda x: x * float(fw.Variable(x).xp.random.rand()),
        lambda x: x * float(getattr(np, "RANDOM".lower()).rand()),
        imported,
    ]
    return [calls(jit(function), 6) for function in functions]


@case(MUST_COMPILE)
def logging_inside(fw, jit):
    records, logger = [], logging.Logger("hazard")
    logger.addFilter(lambda record: records.append(record.getMessage()))

    @jit
    def f(x):
        logger.warning("%s rows", len(x))
        return x * 2

    return [calls(f, 6), records]


@case(MUST_REPLAY, max_followed=4)
def effect_in_a_branch_not_yet_taken(fw, jit):
    log, options = [], types.SimpleNamespace(verbose=False)

    @jit
    def f(x):
        if options.verbose:
            log.append(float(x.sum()))
        return x * 2

    return [after_each(f, lambda: setattr(options, "verbose", True)), log]


@case(MUST_REPLAY)
def flag_that_each_call_sets(fw, jit):
    status = {"dirty": False}

    @jit
    def f(x):
        status["dirty"] = True
        return x + 1

    seen = []
    for _ in range(3):
        seen += [calls(f), dict(status)]
        status["dirty"] = False
    return seen


@case(MUST_REPLAY)
def context_managers_and_generators(fw, jit):
    gains = [1.0, 2.0]

    @contextlib.contextmanager
    def evaluating():
        with fw.using_config("train", False):
            yield

    def scaled(x):
        for gain in gains:
            yield fw.functions.dropout(x) * gain

    @jit
    def f(x):
        with evaluating():
            return sum(scaled(x))

    return after_each(f, lambda: gains.append(3.0))


@case(MUST_REPLAY)
def identity_of_objects(fw, jit):
    first, second = types.SimpleNamespace(), types.SimpleNamespace()
    pair = [first, second]
    f = jit(lambda x: x * 2 if pair[0] is pair[1] else x * 3)
    return after_each(f, lambda: pair.__setitem__(1, first), lambda: pair.__setitem__(0, second))


@case(MUST_REPLAY)
def global_configuration_changed(fw, jit):
    f = jit(lambda x: fw.functions.dropout(x).array.astype(fw.get_dtype()))
    seen = calls(f)
    for name, value in [("train", False), ("dtype", np.float64)]:
        with fw.using_config(name, value, fw.global_config):
            seen += calls(f)
    return seen


@case(MUST_REPLAY, max_traces=4)
def sequential_with_user_layers(fw, jit):
    gain = [1.0]
    model = fw.Sequential(fw.links.Linear(4, 3), lambda h: h * gain[0], fw.functions.tanh)
    return after_each(
        jit(lambda x: model(x)),
        lambda: gain.__setitem__(0, 2.0),
        lambda: model.append(fw.functions.exp),
        lambda: model.pop(1),
    )


@case(MUST_REPLAY)
def classifier_with_reports(fw, jit):
    model, reporter = fw.links.Classifier(mlp(fw)()), fw.Reporter()
    optimizer = fw.optimizers.Adam(0.01).setup(model)
    reporter.add_observer("main", model)
    step, seen = jit(lambda x, t: optimizer.update(model, x, t)), []
    for model.compute_accuracy in [True, False]:
        for x, t in zip(batches(6), labels(6), strict=True):
            observation = {}
            with reporter.scope(observation):
                step(x, t)
            seen += [snap([observation, model.y, model.loss, model.accuracy])]
    return seen


@case(MUST_REPLAY, max_followed=13)
def hooks_added_late(fw, jit):
    log = []

    class Links(fw.LinkHook):
        def forward_preprocess(self, args):
            log.append(args.link.name)

    class Functions(fw.FunctionHook):
        def forward_preprocess(self, function, in_data):
            log.append("forward")

        def backward_preprocess(self, function, in_data, out_grad):
            log.append("backward")

    model = decorated_mlp(fw, jit)()
    seen = probes(fw, model)
    for hook in [Links(), Functions()]:
        with hook:
            seen += probes(fw, model)
    model.l1.add_hook(Links())
    return [seen, probes(fw, model), log]


@case(MUST_REPLAY, max_traces=4)
def update_rule_of_the_users(fw, jit):
    class Rule(fw.UpdateRule):
        def init_state(self, param):
            self.state["h"] = np.zeros_like(param.array)

        def update_core_cpu(self, param):
            h = self.state["h"]
            h += param.grad**2
            param.array -= self.hyperparam.lr * param.grad / (np.sqrt(h) + 0.1)

        update_core_gpu = update_core_cpu

    class Method(fw.GradientMethod):
        def create_update_rule(self):
            return Rule(self.hyperparam)

    model, optimizer = mlp(fw)(), Method()
    optimizer.hyperparam.lr = 0.1
    step = training_step(fw, jit, model, optimizer)
    seen = train(step, model, 5)
    model.l1.W.update_rule.hyperparam.lr = 0.5
    return [seen, train(step, model), snap(model.l1.W.update_rule.state)]


@case(MUST_COMPILE)
def schedule_computed_inside(fw, jit):
    model, optimizer = mlp(fw)(), fw.optimizers.MomentumSGD()
    inner = training_step(fw, lambda f: f, model, optimizer)

    @jit
    def step(x, t):
        optimizer.lr = 0.1 / (1 + optimizer.t)
        return inner(x, t)

    return [train(step, model, 8), optimizer.lr]


@case(MUST_REPLAY, max_traces=4)
def optimizer_set_up_again_and_tuned(fw, jit):
    model, optimizer = mlp(fw)(), fw.optimizers.Adam(0.01)
    step = training_step(fw, jit, model, optimizer)
    seen = train(step, model)
    model.l2.b.update_rule.hyperparam.alpha = 0.3
    seen += train(step, model)
    model.l1.W.update_rule.state["m"][...] = 1
    model.l1.W.update_rule.t = 100
    seen += train(step, model)
    model.l1.b.update_rule.add_hook(fw.optimizer_hooks.WeightDecay(0.5))
    seen += train(step, model)
    optimizer.setup(model)
    return seen + train(step, model) + [optimizer.t]


@case(MUST_REPLAY)
def exception_after_an_update(fw, jit):
    model, broken = mlp(fw)(), [False]
    inner = training_step(fw, lambda f: f, model, fw.optimizers.SGD(0.1))

    @jit
    def step(x, t):
        loss = inner(x, t)
        if broken[0]:
            raise KeyError("on purpose")
        return loss

    seen = train(step, model)
    broken[0] = True
    return seen + train(functools.partial(attempt, step), model)
