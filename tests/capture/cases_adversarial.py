"""Programs that were written against the guards, the tracers and the replay's effects."""

import asyncio
import collections
import enum
import functools
import itertools
import operator
import types
import warnings

import numpy as np

from tests.capture.cases_objects import typed
from tests.capture.cases_python import after_each
from tests.capture.kit import (
    MAY_FALL_BACK,
    MUST_COMPILE,
    MUST_REPLAY,
    attempt,
    batches,
    calls,
    case,
    labels,
    mlp,
    params,
    snap,
    training_step,
    zeros,
)


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def setting(holder, name, value):
    return lambda: setattr(holder, name, value)


# What is read without being named


@case(MUST_COMPILE)
def getattr_handles_a_missing_attribute(fw, jit):
    class Settings:
        def __getattr__(self, name):
            try:
                return inner.scale
            except AttributeError:
                return 1.0

    inner, settings = Box(), Settings()
    return after_each(jit(lambda x: x * settings.rate), setting(inner, "scale", 4.0))


@case(MUST_REPLAY)
def instance_shadows_a_member_that_runs_no_python(fw, jit):
    class Model:
        activation = staticmethod(np.tanh)

        def penalty(self):
            raise NotImplementedError

    model = Model()
    return after_each(
        jit(lambda x: model.activation(x) * (2 if model.penalty else 1)),
        setting(model, "activation", np.sin),
        setting(model, "penalty", None),
    )


@case(MUST_COMPILE)
def attributes_under_other_names(fw, jit):
    class Settings:
        __getitem__ = object.__getattribute__

    class Private:
        def __setattr__(self, name, value):
            super().__setattr__("_" + name, value)

    def train(x):
        private.mode = "train"
        return x * 2

    settings, private = Settings(), Private()
    settings.scale = 2.0
    return [
        after_each(jit(lambda x: x * settings["scale"]), setting(settings, "scale", 5.0)),
        after_each(jit(train), setting(private, "mode", "test")),
        vars(private),
    ]


@case(MUST_COMPILE)
def special_method_of_another_object(fw, jit):
    scales = [2.0]

    class Scales:
        __iter__ = scales.__iter__

    holder = Scales()
    return after_each(jit(lambda x: x * sum(holder)), lambda: scales.append(3.0))


@case(MUST_COMPILE)
def module_makes_its_attributes(fw, jit):
    module, counter = types.ModuleType("lazy_settings"), itertools.count()
    module.__getattr__ = lambda name: next(counter) if name == "scale" else getattr(Box, name)
    return calls(jit(eval("lambda x: x * module.scale", {"module": module})), 6)


@case(MUST_COMPILE)
def memory_behind_an_array_interface(fw, jit):
    pixels = np.ones(4, np.float32)
    image = Box(__array_interface__=pixels.__array_interface__)
    return after_each(jit(lambda x: x * float(np.asarray(image)[0])), lambda: pixels.fill(5))


@case(MUST_COMPILE)
def scalars_with_more_than_their_bytes(fw, jit):
    class Rate(np.float64):
        pass

    rate, clock, second = Rate(2), Box(step=np.timedelta64(1, "s")), np.timedelta64(1, "s")
    rate.warm_up = 1.0
    return [
        after_each(jit(lambda x: x * rate.warm_up), setting(rate, "warm_up", 3.0)),
        after_each(
            jit(lambda x: x * float(clock.step / second)),
            setting(clock, "step", np.timedelta64(1, "m")),
        ),
    ]


@case(MUST_REPLAY)
def enum_members_that_no_line_names(fw, jit):
    Task = enum.Enum("Task", {"A": [1.0], "B": [2.0]}, module=__name__)
    Task.A.weight = 2.0
    return after_each(
        jit(lambda x: x * Task["A"].weight * sum([task.value[0] for task in Task])),
        setting(Task.A, "weight", 3.0),
        lambda: operator.setitem(Task.B.value, 0, 7.0),
    )


@case(MUST_COMPILE)
def default_repr_as_a_key(fw, jit):
    a, b = Box(), Box()
    scales = {str(a): 2.0, str(b): 3.0}
    f = jit(lambda x, owner: x * scales[str(owner)])
    return [snap(f(batches(1)[0], owner)) for owner in [a] * 4 + [b]]


@case(MUST_REPLAY)
def variable_class_is_patched(fw, jit):
    f, original = jit(lambda x: fw.functions.sin(x).T), fw.Variable.T
    try:
        return after_each(f, setting(fw.Variable, "T", property(lambda self: self * 3)))
    finally:
        fw.Variable.T = original


@case(MUST_REPLAY)
def default_factory_changes(fw, jit):
    totals = collections.defaultdict(float)

    @jit
    def f(x):
        y = x + totals["loss"]
        totals.clear()
        return y

    return after_each(f, setting(totals, "default_factory", lambda: 5.0))


# Changes that leave no sign


@case(MUST_REPLAY)
def undone_change_shows_through_an_alias(fw, jit):
    def with_lists(a, b):
        a.append(1)
        found = len(b)
        a.pop()
        return found

    def with_objects(a, b):
        a.frozen = True
        found = b.frozen
        a.frozen = False
        return found

    def with_arrays(a, b):
        a.scratch[0] = 1
        found = float(b.scratch[0])
        a.scratch[0] = 0
        return found

    seen, scratch = [], np.zeros(3)
    for function, make, aliases in [
        (with_lists, list, [[]] * 2),
        (with_objects, lambda: Box(frozen=False), [Box(frozen=False)] * 2),
        (with_arrays, lambda: Box(scratch=np.zeros(3)), [Box(scratch=scratch[:]) for _ in "ab"]),
    ]:
        f = jit(function)
        seen += [[f(make(), make()) for _ in range(8)], f(*aliases)]
    return seen


@case(MUST_REPLAY)
def assignment_equals_the_class_default(fw, jit):
    class Settings:
        mode = "train"

    @jit
    def f(x):
        settings.mode = "train"
        return x * 2

    settings = Settings()
    return [after_each(f, lambda: delattr(settings, "mode")), vars(settings)]


@case(MUST_COMPILE)
def finalizer_runs_at_its_line(fw, jit):
    closed, state = [], Box(handle=None)

    class Handle:
        def __del__(self):
            closed.append(None)

    @jit
    def f(x):
        state.handle = Handle()
        return x * len(closed)

    return calls(f, 6)


# Tracers that could be told from arrays


@case(MUST_COMPILE)
def list_finds_an_argument_by_identity(fw, jit):
    known = batches(1)
    f = jit(lambda x: x * (2 if x in known else 3))
    return [snap(f(known[0])) for _ in range(4)]


@case(MUST_COMPILE)
def new_code_gives_the_right_operand_of_is(fw, jit):
    (x,), seen, box = batches(1), [], Box()
    for test in [lambda x: x is box.get(), lambda x: x is box.value, lambda x: box.get() is x]:

        class Holder:
            def get(self):
                return None

            value = property(get)

        box.__class__, f = Holder, jit(test)
        seen += [f(x) for _ in range(4)]
        Holder.get, Holder.value = lambda self: x, property(lambda self: x)
        seen += [f(x) for _ in range(4)]
    return seen


@case(MUST_COMPILE)
def results_in_closed_containers(fw, jit):
    def in_object_array(x):
        holder = np.empty(2, object)
        holder[0] = x * 2
        return holder

    async def later(x):
        return typed(x)

    seen = []
    for make, take in [
        (lambda x: {x.argmax(): 1}, lambda result: next(iter(result))),
        (lambda x: {x.argmax()}, lambda result: next(iter(result))),
        (lambda x: frozenset([x.argmax()]), lambda result: next(iter(result))),
        (lambda x: slice(x.argmax()), lambda result: result.stop),
        (lambda x: itertools.repeat(x * 2), next),
        (in_object_array, lambda result: result[0]),
        (later, asyncio.run),
    ]:
        f = jit(make)
        seen += [typed(take(f(x))) for x in batches(3)]
    return seen


@case(MUST_COMPILE)
def arrays_in_the_cause_of_an_error(fw, jit):
    @jit
    def f(x):
        cause = KeyError()
        cause.found = [x.sum()]
        if x[0, 0] > 0:
            raise ValueError from cause

    seen = []
    for x in batches(8):
        try:
            f(x)
        except ValueError as error:
            seen += typed(*error.__cause__.found)
    return seen


@case(MUST_COMPILE)
def types_taken_after_a_library_call(fw, jit):
    def log(array):
        return id(array)

    def kind_of_first(items):
        return type(items[0]).__name__

    def in_a_loop(x):
        kinds = []
        for y in (x + 1, x + 2):
            log(y)
            kinds.append(type(y).__name__)
        return kinds

    steps = [abs] * 40 + [type]
    functions = [in_a_loop, lambda x: kind_of_first([x, log(x)]), lambda x: str(steps[-1](x))]
    return [calls(jit(function)) for function in functions]


@case(MUST_COMPILE)
def array_takes_no_attribute(fw, jit):
    @jit
    def f(x):
        y = x * 2
        y.tag = "doubled"
        return y

    return [[attempt(f, x) for x in batches(2)], calls(jit(lambda x: x * 2))]


@case(MUST_COMPILE)
def in_place_operators_defer(fw, jit):
    class Unit:
        __array_priority__ = 100

        def __radd__(self, other):
            return "unit"

    @jit
    def f(x):
        y, repeated = x * 2, (original := [1])
        y += Unit()
        repeated *= x.argmax().item() + (x > 9).sum()
        return y, len(repeated), len(original)

    return calls(f)


@case(MUST_COMPILE)
def numpy_refuses_these(fw, jit):
    def assigning(value):
        return lambda x: operator.setitem(x.astype(np.int8), ..., value(x))

    functions = [
        assigning(lambda x: np.int64(300)),
        assigning(lambda x: x.max() + 1000),
        lambda x: x.fill(x[0]),
        lambda x: x.sum(axis=[0]),
        lambda x: x.sum(True),
        lambda x: np.linalg.norm(x[None], axis=(0, 1, 2)),
        lambda x: x.transpose(()),
        lambda x: x.reshape(True, -1),
    ]
    return [attempt(f, x) for f in map(jit, functions) for x in batches(3)] + calls(jit(abs))


@case(MUST_COMPILE)
def scalar_in_an_object_array(fw, jit):
    f = jit(lambda x: np.asarray(x.sum(), object))
    return [typed(f(x)[()]) for x in batches(3)]


@case(MUST_REPLAY)
def squeezing_nothing_gives_the_array_itself(fw, jit):
    f = jit(lambda x: x.squeeze())
    return [f(x) is x for x in batches(4)]


@case(MAY_FALL_BACK)
def variable_gets_a_subclass_of_array(fw, jit):
    class Tagged(np.ndarray):
        pass

    f, (x,) = jit(lambda v: v * 2), batches(1)
    return [typed(f(fw.Variable(each)).array) for each in [x] * 4 + [x.view(Tagged)]]


# The backward pass


@case(MUST_COMPILE)
def constant_is_edited_before_backward(fw, jit):
    state, seen = Box(), []

    @jit
    def f(v):
        state.mask = zeros((7, 4)) + 1
        return fw.functions.sum(v * state.mask[:6])

    for v in map(fw.Variable, batches(5)):
        y = f(v)
        state.mask[0] = 0
        y.backward()
        seen.append(snap(v.grad))
    return seen


@case(MUST_REPLAY)
def errstate_around_backward(fw, jit):
    f, seen = jit(lambda v: fw.functions.sum(fw.functions.sqrt(v))), []
    for value in [1, 1, 1, 1, 0]:
        y = f(fw.Variable(np.full(3, value, np.float32)))
        with np.errstate(all="raise"):
            seen.append(attempt(y.backward))
    return seen


@case(MUST_REPLAY)
def gradient_does_not_share_the_seed(fw, jit):
    f, seen = jit(lambda v: v + 1), []
    for v in map(fw.Variable, batches(4)):
        y, seed = f(v), zeros(v.shape) + 1
        y.grad = seed
        y.backward()
        v.grad *= 2
        seen.append(snap(seed))
    return seen


@case(MUST_REPLAY)
def result_gets_another_array_before_backward(fw, jit):
    @jit
    def f(v):
        h = fw.functions.sin(v)
        return h, fw.functions.sum(h * h)

    seen = []
    for v in map(fw.Variable, batches(4)):
        h, y = f(v)
        h.array = h.array * 3
        y.backward()
        seen.append(snap(v.grad))
    return seen


# Interrupts and reports


@case(MUST_REPLAY)
def interrupt_after_an_update(fw, jit):
    model, state = mlp(fw)(), Box(stops=False)
    update = training_step(fw, lambda function: function, model, fw.optimizers.SGD(0.5))

    @jit
    def step(x, t):
        update(x, t)
        if state.stops:
            raise KeyboardInterrupt

    seen = []
    for state.stops in [True] + [False] * 5 + [True]:
        try:
            step(batches(1)[0], labels(1)[0])
        except KeyboardInterrupt:
            seen.append("interrupted")
        seen.append(params(model))
    return seen


@case(MUST_REPLAY)
def report_acts_at_its_line(fw, jit):
    link, totals = fw.Link(), []

    class Totals(fw.Reporter):
        def report(self, values, observer=None):
            totals.append(float(values["x"].sum()))

    @jit
    def f(x):
        fw.report({"x": x}, link)
        x += 100

    seen = [calls(f)]
    for reporter, x in zip([fw.Reporter(), Totals()], batches(2), strict=True):
        with reporter:  # The first does not know the link.
            seen.append([attempt(f, x), snap(x)])
    return [seen, totals]


@case(MUST_REPLAY)
def report_keeps_its_graph_by_an_inner_setting(fw, jit):
    @jit
    def f(v):
        with fw.using_config("keep_graph_on_report", True):
            fw.report({"y": fw.functions.sum(v * v)})

    seen, reporter = [], fw.Reporter()
    for v in map(fw.Variable, batches(5)):
        with reporter:
            f(v)
        reporter.observation["y"].backward()
        seen.append(snap(v.grad))
    return seen


# Ways to decorate


@case(MUST_COMPILE)
def method_under_another_decorator(fw, jit):
    class Counted:
        def __init__(self, function):
            self.function = function

        def __call__(self, *args):
            return self.function(*args)

        def __get__(self, instance, owner=None):
            return functools.partial(self, instance)

    class Model:
        @jit
        @Counted
        def predict(*args):
            return args[-1] * len(args)

    return calls(Model().predict)


@case(MUST_REPLAY)
def decorated_link_stands_for_the_original(fw, jit):
    classes, scales = [], {}

    class Registered(fw.Chain):
        def __init_subclass__(cls):
            classes.append(cls)

    class Net(Registered):
        shift = 0.0

        def forward(self, x):
            return x * scales.get(self, 1.0) + self.shift

    model = jit(Net())
    changes = [setting(type(model), "shift", 5.0), lambda: scales.update({model: 4.0})]
    return [after_each(model, *changes), classes == [Net]]


@case(MUST_COMPILE)
def array_meets_a_sequence_pattern(fw, jit):
    def forward(x):
        match x[:2]:
            case [first, second]:
                return fw.functions.tanh(first * second)
        return fw.functions.tanh(x)

    return calls(jit(forward))


@case(MUST_COMPILE)
def dropped_result_had_its_strides_assigned(fw, jit):
    double, seen = jit(lambda x: x * 2), []
    for x in batches(8):
        y = double(x)
        seen.append(snap(y))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            y.strides = (0, 4)
        del y
    return seen


@case(MUST_REPLAY)
def count_is_held_across_an_update(fw, jit):
    link = fw.links.Linear(3, 2)
    optimizer = fw.optimizers.SGD().setup(link)

    @jit
    def step(x):
        before = optimizer.t_operand()
        optimizer.update(lambda: fw.functions.sum(link(x)))
        return x * before, before

    return [snap(step(np.ones((2, 3), np.float32))) for _ in range(10)]


@case(MUST_COMPILE, max_traces=99)
def operands_fail_as_python_numbers_do(fw, jit):
    settings, seen = fw.optimizer.Hyperparameter(), []
    for formula in (lambda a: 1 / a, lambda a: a**0.5, lambda a: 10.0 ** (400 * a)):
        scale = jit(lambda x, formula=formula: x * formula(settings.operand("a")))
        for settings.a in (0.01, 0.02, 0.03, 0.04, 0.05, 0.0, -1.0, 1.0, 0.01):
            try:
                seen.append(snap(abs(scale(np.ones(3)))))
            except ArithmeticError as error:
                seen.append(type(error).__name__)
    return seen


@case(MUST_COMPILE, max_traces=99)
def callables_in_the_global_config(fw, jit):
    class Scale:
        factor = 2.0

        def __call__(self, x):
            return x * self.factor

    def outcomes():
        return [snap(step(np.ones(3))) for _ in range(5)]

    step, scale = jit(lambda x: x + fw.config.activation(x)), Scale()
    try:
        fw.global_config.activation = np.tanh
        seen = outcomes()
        with fw.using_config("activation", np.sin):
            seen += outcomes()
        fw.global_config.activation = scale
        seen += outcomes()
        scale.factor = 3.0
        seen += outcomes()
        fw.global_config.activation = np.random.RandomState(0).normal
        return seen + outcomes()
    finally:
        del fw.global_config.activation
