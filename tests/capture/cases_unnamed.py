"""Programs that use an object in a way that no name in their lines gives away."""

import builtins
import collections
import contextlib
import datetime
import io
import itertools
import operator
import time
import types
from types import SimpleNamespace
from unittest import mock

import numpy as np

from tests.capture.cases_python import after_each
from tests.capture.kit import MUST_COMPILE, MUST_REPLAY, batches, calls, case, params, snap, zeros


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def setting(holder, name, value):
    return lambda: setattr(holder, name, value)


# Two objects that become one


def apart_then_together(f, a, b):
    return [snap(f(x, a, other)) for other in (b, a) for x in batches(5)]


@case(MUST_REPLAY)
def objects_are_hashed_or_compared(fw, jit):
    unique, empty, nothing = set, {}, frozenset()

    def filed(x, a, b):
        table = empty.copy()
        table[a] = table[b] = 1
        return x * len(table)

    def filed_in_keywords(x, a, b, **table):
        table[a] = table[b] = 1
        return x * len(table)

    def removed(x, a, b):
        rest = [a, 2.0, b]
        rest.remove(b)
        return x * isinstance(rest[0], float)

    programs = [
        filed,
        filed_in_keywords,
        removed,
        lambda x, a, b: x * len({a: 1, b: 2}),
        lambda x, a, b: x * len(collections.Counter([a, b])),
        lambda x, a, b: x * operator.eq(a, b),
        lambda x, a, b: x * len(list(itertools.groupby([a, b]))),
        lambda x, a, b: x * len(unique([a, b])),
        lambda x, a, b: x * len(nothing.union([a, b])),
    ]
    return [apart_then_together(jit(f), Box(), Box()) for f in programs]


@case(MUST_REPLAY)
def tuples_are_ordered_past_a_tie(fw, jit):
    class Job:
        def __lt__(self, other):
            return False

    return apart_then_together(jit(lambda x, a, b: x * ((a, 1) < (b, 2))), Job(), Job())


@case(MUST_REPLAY)
def closures_come_to_share_a_cell(fw, jit):
    def make():
        gain = 1.0

        def put(value):
            nonlocal gain
            gain = value

        return put, lambda: gain

    def f(x, put, get):
        put(3.0)
        y = x * get()
        put(1.0)
        return y

    (put, own), (_, other) = make(), make()
    runs = [(jit(f), (own, other)), (jit(f), (other, own))]
    return [snap(g(x, put, get)) for g, order in runs for get in order for x in batches(4)]


@case(MUST_REPLAY)
def namespace_is_read_whole_under_another_name(fw, jit):
    a, b, tools = SimpleNamespace(k=1), SimpleNamespace(k=1), Box(show=str, same=operator.eq)
    programs = [lambda x: (x * 2, a, tools.show(a))[::2], lambda x: x * tools.same(a, b)]
    return [after_each(jit(f), setting(a, "k", k)) for k, f in zip((2, 1), programs, strict=True)]


# Arrays of a rule that no tracer stands for


def trained_by(fw, jit, rule, between=lambda model: None):
    model, seen = fw.links.Linear(4, 2), []
    for param in model.params():
        param.update_rule = rule()

    @jit
    def step(x):
        model.cleargrads()
        fw.functions.mean(model(x) ** 2).backward()
        for param in model.params():
            param.update()

    for x in batches(6):
        step(x)
        between(model)
        seen.append(params(model))
    return seen


@case(MUST_COMPILE, max_traces=4)
def rule_keeps_arrays_in_a_list(fw, jit):
    class Rule(fw.UpdateRule):
        def init_state(self, param):
            self.state["moments"] = [zeros(param.shape), zeros(param.shape)]

        def update_core(self, param):
            for moment, decay in zip(self.state["moments"], (0.5, 0.9), strict=True):
                moment *= decay
                moment += param.grad
                param.array -= 0.1 * moment

    return trained_by(fw, jit, Rule)


@case(MUST_COMPILE)
def rule_reads_an_array_in_a_table(fw, jit):
    class Rule(fw.UpdateRule):
        def init_state(self, param):
            self.state["tables"] = {"mask": zeros(param.shape) + 1}

        def update_core(self, param):
            param.array -= 0.1 * self.state["tables"]["mask"] * param.grad

    def halve(model):
        model.W.update_rule.state["tables"]["mask"] *= 0.5

    return trained_by(fw, jit, Rule, halve)


@case(MUST_COMPILE, max_traces=4)
def state_of_a_rule_is_held_elsewhere(fw, jit):
    model = fw.links.Linear(4, 2)
    optimizer = fw.optimizers.MomentumSGD(0.1).setup(model)
    optimizer.update(lambda: fw.functions.sum(model(batches(1)[0])))

    @jit
    def step(x, optimizer, held):
        speed = abs(held.state["v"]).sum()
        optimizer.update(lambda: fw.functions.mean(model(x) ** 2))
        return speed

    held = Box(state=model.W.update_rule.state)
    return [snap(step(x, optimizer, held)) for x in batches(6)]


# Attributes that are not on the user's instances


@case(MUST_REPLAY)
def getattr_is_passed_on(fw, jit):
    class Layer:
        def __call__(self, x):
            return x + 1

    layer, wrapped = Layer(), fw.static_graph(Layer())
    by_method = jit(lambda x: layer(x) * getattr(layer.__call__, "gain", 1.0))
    by_wrapper = jit(lambda x: wrapped(x) * getattr(wrapped, "gain", 1.0))
    return [
        after_each(by_method, setting(Layer.__call__, "gain", 2.0)),
        after_each(by_wrapper, setting(wrapped, "gain", 3.0)),
    ]


@case(MUST_REPLAY)
def attribute_of_something_of_the_frameworks(fw, jit):
    seen = []
    for holder in (fw.functions.relu, fw.get_device("@numpy"), fw.report, np.sum):
        with mock.patch.object(holder, "gain", 1.0, create=True):
            seen += after_each(jit(lambda x, h=holder: x * h.gain), setting(holder, "gain", 2.0))
    return seen


@case(MUST_REPLAY)
def defaults_of_what_is_not_watched(fw, jit):
    leaky_relu, Pair = fw.functions.leaky_relu, collections.namedtuple("Pair", "a b", defaults=[1])
    f, usual = jit(lambda x: leaky_relu(x) * Pair(0).b), leaky_relu.__defaults__
    try:
        return after_each(
            f,
            setting(leaky_relu, "__defaults__", (0.5,)),
            setting(Pair.__new__, "__defaults__", (2,)),
        )
    finally:
        leaky_relu.__defaults__ = usual


@case(MUST_REPLAY)
def attribute_of_a_metaclass_or_behind_super(fw, jit):
    class Meta(type):
        gain = 1.0

    class Scale(metaclass=Meta):
        @classmethod
        def apply(cls, x):
            return x * cls.gain

    class Net(fw.Link):
        def forward(self, x):
            return scale.apply(x) + super().shift

    scale, model = Scale(), Net()
    model.shift = 0.0
    with mock.patch.object(fw.Link, "shift", 1.0, create=True):
        changes = setting(Meta, "gain", 2.0), setting(fw.Link, "shift", 2.0)
        return after_each(jit(lambda x: model(x)), *changes)


@case(MUST_COMPILE)
def attribute_of_a_special_module_or_property(fw, jit):
    class Settings(types.ModuleType):
        gain = 1.0

    class Field(property):
        gain = 1.0

    class Table:
        size = Field(lambda self: 2.0)

    box = Box(settings=Settings("my_settings"))
    return [
        after_each(jit(lambda x: x * box.settings.gain), setting(Settings, "gain", 2.0)),
        after_each(jit(lambda x: x * Table.size.gain), setting(Table.size, "gain", 2.0)),
    ]


@case(MUST_REPLAY)
def instance_hides_a_method_that_is_not_named_or_watched(fw, jit):
    class Table:
        def keys(self):
            return ["a"]

        def __getitem__(self, key):
            return 1

    table, weight = Table(), fw.Variable(batches(1)[0])

    @jit
    def f(x):
        weight.cleargrad()
        fw.functions.sum(weight * x).backward()
        return weight.grad * len({**table})

    return after_each(
        f, setting(table, "keys", lambda: ["a", "b"]), setting(weight, "cleargrad", lambda: None)
    )


@case(MUST_REPLAY)
def context_manager_decorates_a_function(fw, jit):
    gains = [1.0]

    @fw.using_config("gains", gains)
    def scaled(x):
        return x * fw.config.gains[0]

    return after_each(jit(lambda x: scaled(x)), lambda: gains.insert(0, 2.0))


# Effects that leave no sign in the user's objects


@case(MUST_COMPILE)
def assignment_to_what_is_not_the_users(fw, jit):
    def mark(x, holder):
        holder.was_used = True
        return x * 2

    def mark_class(x, link):
        link.__class__.was_used = True
        return x * 2

    link, seen = fw.links.Linear(4, 2), []
    holders = [(mark, x, x) for x in (builtins, fw, fw.functions.relu, np.sum)]
    for function, given, holder in [*holders, (mark_class, link, type(link))]:
        f = jit(function)
        for x in batches(4):
            with mock.patch.object(holder, "was_used", False, create=True):
                seen += [snap(f(x, given)), holder.was_used]
    return seen


@case(MUST_COMPILE)
def assignment_to_a_special_attribute(fw, jit):
    class Done:
        pass

    @jit
    def f(x, job):
        job.__class__ = Done
        return x * 2

    return [[snap(f(x, job := Box())), type(job).__name__] for x in batches(5)]


@case(MUST_REPLAY)
def idle_write_to_an_array_that_gets_locked(fw, jit):
    buffer = np.zeros(4, np.float32)

    @jit
    def f(x):
        buffer[:] = 0
        return x * 2

    seen = calls(f)
    buffer.setflags(write=False)
    with contextlib.suppress(ValueError):
        seen += calls(f)
    return seen


@case(MUST_COMPILE)
def class_inherits_an_effect(fw, jit):
    class Clock(datetime.datetime):
        pass

    f = jit(lambda x: (x * 2, Clock.now().timestamp()))
    return len({f(x)[1] for x in batches(6) if not time.sleep(0.02)})


# The runtime, which is not watched


@case(MUST_REPLAY)
def dtype_is_asked_for_under_another_name(fw, jit):
    chosen = fw.get_dtype
    f = jit(lambda x: x.astype(chosen()))
    seen = calls(f)
    with fw.using_config("dtype", np.float64):
        return seen + calls(f)


@case(MUST_COMPILE)
def runtime_has_an_effect(fw, jit):
    check, device, seen = fw.set_debug, fw.get_device("native:1"), []
    for effect in (lambda: check(True), lambda: device.use(), lambda: fw.config.show()):
        f = jit(lambda x, effect=effect: (x * 2, effect()))
        for x in batches(4):
            with (
                fw.using_config("debug", False),
                fw.using_config("default_device", "native:0"),
                contextlib.redirect_stdout(io.StringIO()) as output,
            ):
                f(x)
                seen += [fw.config.debug, fw.config.default_device, bool(output.getvalue())]
    return seen


@case(MUST_COMPILE)
def variable_copies_from_a_lookalike(fw, jit):
    variable, sent = fw.Variable(zeros((6, 4))), Box(array=zeros((6, 4)) + 1)
    f = jit(lambda x: (variable.copydata(sent), variable * x)[1])
    return after_each(f, setting(sent, "array", zeros((6, 4)) + 2))


@case(MUST_COMPILE)
def report_is_read_back(fw, jit):
    observation = {"gain": 1.0}
    f = jit(lambda x: (fw.report({"gain": 2.0}), x * observation["gain"])[1])
    seen = calls(f)
    with fw.Reporter().scope(observation):
        return seen + calls(f)


# Tracers


@case(MUST_COMPILE)
def tracer_is_asked_what_it_has(fw, jit):
    optimizer, log = fw.optimizers.SGD(0.5), []

    def has_length(x):
        return hasattr(x.sum(), "__len__")

    @jit
    def late(x):
        log.append(None)
        return x * 2 + (len(log) > 12 and has_length(x))

    number = jit(lambda x: x * hasattr(optimizer.hyperparam.operand("lr"), "shape"))
    return [calls(late, 16), calls(number)]


@case(MUST_COMPILE)
def methods_of_an_array_as_values(fw, jit):
    box = Box()

    @jit
    def keep(x):
        box.total = (y := x * 2).sum
        return y * (y.sum == box.total)

    seen = [[snap(keep(x)), type(box.total.__self__).__name__] for x in batches(4)]
    on_host = jit(lambda x: (x * 2, np.ndarray.sum(x)))
    return [seen, [snap(on_host(np.ones(3))) for _ in range(4)]]
