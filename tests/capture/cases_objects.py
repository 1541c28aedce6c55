"""Programs that keep arrays in objects, and objects that hide what they read."""

import argparse
import collections
import dataclasses
import enum
import math
from types import SimpleNamespace

import numpy as np

from tests.capture.cases_python import after_each
from tests.capture.kit import (
    MUST_COMPILE,
    MUST_REPLAY,
    batches,
    calls,
    case,
    mlp,
    probes,
    snap,
    zeros,
)


def typed(*values):
    return [[type(value).__name__, snap(value)] for value in values]


# What is read without being named


@case(MUST_REPLAY)
def instance_shadows_a_descriptor(fw, jit):
    class Two:
        def __get__(self, instance, owner):
            return 2.0

    class Settings:
        scale = Two()

    settings = Settings()
    return after_each(jit(lambda x: x * settings.scale), lambda: setattr(settings, "scale", 5.0))


@case(MUST_REPLAY)
def class_attribute_preempts_getattr(fw, jit):
    class Settings:
        def __getattr__(self, name):
            return 1.0

    settings = Settings()
    return after_each(jit(lambda x: x * settings.scale), lambda: setattr(Settings, "scale", 5.0))


@case(MUST_REPLAY, max_followed=5)
def namespaces_read_whole(fw, jit):
    seen = []
    for read in [
        lambda a, b: a == b,
        lambda a, b: f"{a}",
        lambda a, b: "{0.rate}".format(a),  # noqa: UP030, UP032
    ]:
        for kind in (SimpleNamespace, argparse.Namespace):
            f, a, b = jit(read), kind(rate=1), kind(rate=1)
            seen += [f(a, b) for a.rate in [1] * 4 + [2]]
    return seen


@case(MUST_REPLAY)
def enum_members_with_state(fw, jit):
    class Mode(enum.Enum):
        A = [1.0]  # noqa: RUF012

    mode = Mode.A
    mode.weight = 1.0
    return after_each(
        jit(lambda x: x * mode.value[0] * mode.weight),
        lambda: mode.value.insert(0, 2.0),
        lambda: setattr(mode, "weight", 3.0),
    )


@case(MUST_COMPILE)
def numpy_callable_with_state(fw, jit):
    line = np.poly1d([1.0, 2.0])
    return after_each(jit(lambda x: x * line(2.0)), lambda: line.__setitem__(0, 7.0))


@case(MUST_REPLAY)
def equal_sets_that_differ(fw, jit):
    f = jit(lambda x, numbers: x * max(numbers))
    return [f(np.arange(3), numbers) for numbers in [{1}] * 4 + [{1.0}]]


@case(MUST_REPLAY)
def debug_mode_asked(fw, jit):
    f = jit(lambda x: x * (2 if fw.is_debug() else 1))
    seen = calls(f)
    with fw.using_config("debug", True):
        return seen + calls(f)


@case(MUST_COMPILE)
def attribute_set_and_deleted(fw, jit):
    scratch = SimpleNamespace()

    @jit
    def f(x):
        scratch.x = x
        del scratch.x
        return x * 2

    calls(f)
    scratch.x = 1
    return [calls(f), hasattr(scratch, "x")]


# Where arrays are left


@case(MUST_COMPILE)
def real_arrays_are_left_everywhere(fw, jit):
    @dataclasses.dataclass(slots=True)
    class Slotted:
        value: object = None

    history, recent, slotted, last = [], collections.deque(maxlen=2), Slotted(), None

    @jit
    def f(x):
        nonlocal last
        last, slotted.value, captured = x * 2, x + 1, x - 1
        history.append((x.sum(), x))
        recent.append(x.T)
        return lambda: captured

    return [typed(f(x)(), last, slotted.value, *history[-1], *recent) for x in batches(4)]


@case(MUST_COMPILE)
def learning_rate_set_from_an_argument(fw, jit):
    optimizer = fw.optimizers.SGD()
    f = jit(lambda rate: setattr(optimizer, "lr", rate / 2))
    return [typed(f(np.array(rate)), optimizer.lr) for rate in (0.1, 0.2, 0.3)]


@case(MUST_COMPILE)
def real_array_in_an_exception(fw, jit):
    @jit
    def f(x, fails):
        if fails:
            raise ValueError(x * 2)
        return x * 3

    calls(lambda x: f(x, False))
    try:
        f(batches(1)[0], True)
    except ValueError as error:
        return typed(*error.args)


@case(MUST_REPLAY)
def arrays_stored_and_never_read(fw, jit):
    default = np.zeros(2)

    class Agent:
        @jit
        def act(self, x):
            self.last, self.info, self.mask = x * 2, {"mean": [x.mean()]}, default

    agent, seen = Agent(), []
    for index, x in enumerate(batches(10)):
        if index == 6:
            agent.mask = np.ones(2)
        agent.act(x)
        seen += typed(agent.last, agent.info["mean"][0], agent.mask is default)
    return seen


@case(MUST_REPLAY)
def results_in_new_objects(fw, jit):
    @dataclasses.dataclass(frozen=True)
    class Output:
        doubled: object
        policy: object

    model = mlp(fw)()
    f = jit(lambda x: Output(x * 2, fw.distributions.Normal(model(x), log_scale=model(x))))
    outputs = [f(x) for x in batches(5)]
    return [typed(y.doubled, y.policy.entropy) for y in outputs]


@case(MUST_COMPILE)
def views_of_a_constant(fw, jit):
    @jit
    def f(x):
        whole = np.zeros(4)
        return x * 2, whole, whole[:2]

    results = [f(x) for x in batches(4)]
    for _, whole, _ in results:
        whole += 1
    return results


@case(MUST_COMPILE)
def data_retained(fw, jit):
    @jit
    def f(x):
        y = fw.Variable(x) + 1
        y.retain_data()
        return y

    return [typed(f(x).node.data) for x in batches(4)]


# NumPy scalars that the call computes


@case(MUST_REPLAY)
def variable_meets_a_computed_scalar(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            y = self.body(x)
            return x.max() * (y - y.array.mean()) / x.astype(np.float64).std()

    return probes(fw, Net())


@case(MUST_COMPILE)
def computed_scalar_as_an_option(fw, jit):
    @jit
    def f(x):
        one = (x == x.max()).sum()
        return fw.functions.sum(fw.functions.tile(x, one + 1), axis=one)

    return calls(f)


# Writes


@case(MUST_REPLAY)
def persistents_updated_by_the_user(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            self.average *= 0.9
            self.average += x.mean(axis=0)
            for name in ["total"]:
                setattr(self, name, getattr(self, name) + x.sum(axis=0))
            return self.body(x - self.average)

    model = Net()
    model.add_persistent("average", zeros(4))
    model.add_persistent("total", zeros(4))
    seen = []
    for x in batches(8):
        before = model.total
        seen += typed(model(x), model.average, model.total, before)
    return seen


@case(MUST_COMPILE)
def reshaping_that_copies(fw, jit):
    def copy_written(x):
        flat = x.T.reshape(-1)
        flat -= 1
        return flat * 2, x * 1

    def source_written(x):
        flat = x[:, ::2].ravel()
        x -= 1
        return flat * 2

    def variable_written(x):
        flat = fw.functions.reshape(fw.functions.transpose(x), (-1,))
        flat.array -= 1
        return flat * 2, x * 1

    def strided_argument(x):
        flat = x.reshape(-1)
        flat -= 1
        return flat * 2, x * 1

    seen = [calls(jit(f)) for f in (copy_written, source_written, variable_written)]
    f = jit(strided_argument)
    return [seen, calls(lambda x: f(x.T))]


@case(MUST_COMPILE)
def rare_protocols_of_arrays(fw, jit):
    @jit
    def f(x):
        y = x * 2
        y.flat = 3
        return y + 1, divmod(3, x), math.trunc(x.astype(np.float64).sum())

    return calls(f)


@case(MUST_COMPILE, max_traces=2)
def captured_array_updated(fw, jit):
    holder = SimpleNamespace(total=zeros((6, 4)))

    @jit
    def f(x):
        holder.total += x
        return holder.total * 2

    return calls(f, 6)


@case(MUST_COMPILE)
def loss_read_with_two_shapes(fw, jit):
    model = mlp(fw)()
    optimizer = fw.optimizers.MomentumSGD().setup(model)

    @jit
    def step(x):
        model.cleargrads()
        loss = fw.functions.sum(model(x))
        loss.backward()
        optimizer.update()
        return loss.item()

    return [step(x[: 2 + index % 2]) for index, x in enumerate(batches(10))]
