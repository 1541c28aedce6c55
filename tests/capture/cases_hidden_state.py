"""Programs that depend on more of a value than its contents: its layout, identity or owner."""

import contextlib
import functools
import io
import math
import time
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from tests.capture.cases_python import after_each
from tests.capture.cases_unnamed import Box, apart_then_together, setting
from tests.capture.kit import MUST_COMPILE, MUST_REPLAY, attempt, batches, calls, case, snap


def strided():
    return np.ones(8, np.float32)[::2]


# Captured arrays and dtypes


@case(MUST_REPLAY)
def layout_decides_between_view_and_copy(fw, jit):
    box = Box(mask=strided())

    @jit
    def f(x):
        box.mask.ravel()[0] += 1
        y = x * float(box.mask[0])
        box.mask.ravel()[0] -= 1
        return y

    changes = [setting(box, "mask", mask) for mask in (np.ones(4, np.float32), strided())]
    return after_each(f, *changes)


@case(MUST_REPLAY)
def array_becomes_writable(fw, jit):
    mask = np.ones(1, np.float32)
    mask.flags.writeable = False

    @jit
    def f(x):
        with contextlib.suppress(ValueError):
            mask[0] = 2
        return x * float(mask[0])

    return after_each(f, setting(mask.flags, "writeable", True))


@case(MUST_COMPILE)
def dtypes_change_in_place(fw, jit):
    record, gains = np.array([(1, 2)], [("a", "f"), ("b", "f")]), [2.0]
    tagged = np.dtype("f", metadata={"gains": gains})
    by_field = jit(lambda x: x * float(record["a"][0]))
    by_metadata = jit(lambda x: x * tagged.metadata["gains"][0])
    return [
        after_each(by_field, setting(record.dtype, "names", ("b", "a"))),
        after_each(by_metadata, lambda: gains.insert(0, 3.0)),
    ]


# Libraries


@case(MUST_COMPILE)
def wrappers_of_pure_functions_have_state(fw, jit):
    ones, root = functools.cache(np.ones), np.vectorize(math.sqrt)
    return [
        after_each(jit(lambda x: x * float(ones(1)[0])), lambda: ones(1).fill(4)),
        after_each(jit(lambda x: x * float(root(2.0))), setting(root, "otypes", "i")),
    ]


@case(MUST_REPLAY)
def finfo_is_shared(fw, jit):
    f = jit(lambda x: x * float(np.finfo(np.float16).eps))
    seen = calls(f)
    with mock.patch.object(np.finfo(np.float16), "eps", 0.5):
        return seen + calls(f)


@case(MUST_COMPILE)
def context_manager_is_inherited(fw, jit):
    class Closing(contextlib.closing):
        pass

    log = io.StringIO()
    box = Box(close=functools.partial(log.write, "closed"))

    @jit
    def f(x):
        with Closing(box):
            return x * 2

    return calls(f, 6), log.getvalue()


@case(MUST_COMPILE)
def warning_shown_once_becomes_an_error(fw, jit):
    gain = np.array([2 + 1j])
    f = jit(lambda x: x * float(gain.astype("f")[0]))
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        filters = list(warnings.filters)
        seen = calls(f, 6)
        assert warnings.filters == filters
        warnings.simplefilter("error", np.exceptions.ComplexWarning)
        return seen, len(shown), attempt(f, batches(1)[0])


@case(MUST_COMPILE)
def cast_reads_the_clock(fw, jit):
    f = jit(lambda x: (x * 2, int(np.array("now", "M8[s]").astype(int))))
    before = [f(x)[1] for x in batches(5)][-1]
    while time.time() < before + 1.05:
        time.sleep(0.05)
    return f(batches(1)[0])[1] > before


# Text


@case(MUST_REPLAY)
def numpy_formats_an_object(fw, jit):
    options = SimpleNamespace(size=1)
    functions = lambda x: x * len(np.str_(options)), lambda x: x * len(np.array(options, "U")[()])
    return [
        after_each(jit(f), setting(options, "size", 100 ** (i + 1)))
        for i, f in enumerate(functions)
    ]


@case(MUST_REPLAY)
def scalars_print_by_an_option(fw, jit):
    f = jit(lambda x: (x * 2, repr(np.float32(2))))
    seen = calls(f)
    with np.printoptions(legacy="1.25"):
        return seen + calls(f)


# Identity


@case(MUST_COMPILE)
def addresses_show(fw, jit):
    def first(x, a, b):
        return x * 2, next(iter({a, b})).number

    def digits(x, a, b):
        return x * 2, repr(a)[-8:]

    pairs = [(Box(number=1), Box(number=2)) for _ in range(30)]
    (x,) = batches(1)
    functions = [(f, jit(f)) for f in (first, digits)]
    return [[f(x, *pair)[1] == g(x, *pair)[1] for pair in pairs] for f, g in functions]


@case(MUST_REPLAY)
def equal_constants_are_told_apart(fw, jit):
    keys = jit(lambda x, a, b: x * len({a: 1, b: 2}))
    same = jit(lambda x, a, b: x * (2 if a is b else 3))
    return [
        apart_then_together(keys, float("nan"), float("nan")),
        apart_then_together(same, int("1000"), int("1000")),
    ]


@case(MUST_COMPILE)
def objects_are_compared_unseen(fw, jit):
    empty = {}

    def until(x, a, b):
        items = iter([a, a, b])
        return x * len([*iter(lambda: next(items), b)])

    def ordered(x, a, b):
        try:
            return x * ((a, 1) < (b, 2))
        except TypeError:
            return x * 5

    def united(x, a, b):
        return x * len(empty.keys() | [a, b])

    def searched(x, a, b):
        return x * bool(np.isin(np.array([a]), np.array([b]))[0])

    functions = until, ordered, united, searched
    return [apart_then_together(jit(f), Box(), Box()) for f in functions]


@case(MUST_REPLAY)
def namespaces_tie(fw, jit):
    a, b = SimpleNamespace(size=1), SimpleNamespace(size=1)
    f = jit(lambda x: x * ((a, 1) < (b, 2)))
    seen, b.size = calls(f), 2
    return seen, attempt(f, batches(1)[0])


# What only a tracer has


@case(MUST_COMPILE)
def tracers_own_names_are_tried(fw, jit):
    counts = [0]

    def private(x):
        try:
            return x._index
        except AttributeError:
            return fw.Variable(x) * 2

    def late(x):
        counts[0] += 1
        total = x.sum()
        y = fw.Variable(x) * 2
        return y, hasattr(total, "__le" + "n__"[: counts[0]]) if counts[0] > 12 else total > 0

    def of_iterator(x):
        return x * 2, hasattr(iter(x), "send")

    return [calls(jit(f), 30) for f in (private, late, of_iterator)]


# Gradients


@case(MUST_REPLAY)
def retained_seed_stays_the_callers(fw, jit):
    @jit
    def f(x):
        v = fw.Variable(x)
        y = v + 1
        y.grad = seed = x * 3
        y.backward(retain_grad=True)
        seed += 1
        return v.grad, y.grad

    seen = calls(f)
    np.testing.assert_allclose(seen[-1][1], seen[-1][0] + 1, atol=1e-5)
    return seen


@case(MUST_COMPILE)
def node_returns_its_own_array(fw, jit):
    kept = batches(1)[0].copy()

    class Doubling(fw.FunctionNode):
        def forward(self, inputs):
            return (inputs[0] * 2,)

        def backward(self, wanted, gradients):
            return (fw.Variable(kept),)

    @jit
    def f(x):
        v = fw.Variable(x)
        fw.functions.sum(Doubling().apply((v,))[0]).backward()
        v.grad *= 2
        return v.grad

    seen = calls(f, 6)
    np.testing.assert_array_equal(snap(kept), snap(batches(1)[0]))
    return seen


@case(MUST_REPLAY)
def node_cannot_be_frozen_alone(fw, jit):
    weight = fw.Parameter(batches(1)[0])
    with pytest.raises(AttributeError):
        weight.node.requires_grad = False
    return calls(jit(lambda x: fw.grad([fw.functions.sum(weight * x)], [weight])))


@case(MUST_COMPILE)
def the_framework_draws_from_a_module_that_it_holds(fw, jit):
    layer, sampler = fw.links.Linear(4, 3), fw.iterators.ShuffleOrderSampler()
    normal, xp = fw.initializers.Normal(rng=np.random), layer.xp

    def reinitialized(x):
        layer.W.initialize((3, 4))
        return layer(x)

    functions = [
        reinitialized,
        lambda x: x + fw.initializers.generate_array(fw.initializers.Uniform(), (4,), xp),
        lambda x: x + fw.initializers.generate_array(normal, (4,), xp),
        lambda x: x[sampler(np.arange(6), 0)],
    ]
    return [calls(jit(function), 5) for function in functions]
