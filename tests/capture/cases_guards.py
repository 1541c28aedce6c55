"""Programs that depend on something that no line of theirs names, or that only a class holds."""

import abc
import collections
import contextlib
import dataclasses
import functools
import operator
import typing
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np

from tests.capture.cases_python import after_each
from tests.capture.kit import (
    MAY_FALL_BACK,
    MUST_COMPILE,
    MUST_REPLAY,
    batches,
    calls,
    case,
    snap,
    zeros,
)

# Classes that change


@case(MUST_REPLAY, max_traces=4)
def class_gains_and_loses_what_getattr_asks_for(fw, jit):
    class Base:
        pass

    class Settings(Base):
        pass

    return after_each(
        jit(lambda x: x * getattr(Settings, "gain", 1.0) + hasattr(Settings, "shift")),
        lambda: setattr(Base, "gain", 3.0),
        lambda: setattr(Settings, "shift", None),
        lambda: delattr(Base, "gain"),
    )


@case(MUST_REPLAY)
def class_gains_what_overrides_an_instance(fw, jit):
    class Base:
        pass

    class Settings(Base):
        pass

    settings = Settings()
    settings.gain = 2.0
    f = jit(lambda x: x * settings.gain)
    seen = calls(f)
    with mock.patch.object(Base, "gain", property(lambda self: 5.0), create=True):
        seen += calls(f)
    seen += calls(f)
    Settings.__getattribute__ = lambda self, name: 7.0
    return seen + [snap(f(batches(1)[0]))]


@case(MUST_REPLAY)
def class_gains_a_special_method(fw, jit):
    class Queue:
        pass

    queue = Queue()
    return after_each(
        jit(lambda x: x * 2 if queue else -x),
        lambda: setattr(Queue, "__len__", lambda self: 0),
        lambda: setattr(Queue, "__bool__", lambda self: True),
    )


@case(MUST_REPLAY)
def super_finds_another_method(fw, jit):
    class Root:
        def scaled(self, x):
            return x * 2

    class Other(Root):
        def scaled(self, x):
            return -x

    class Middle(Root):
        pass

    class Leaf(Middle):
        def scaled(self, x):
            return super().scaled(x) + 1

    leaf = Leaf()
    return after_each(
        jit(lambda x: leaf.scaled(x)),
        lambda: setattr(Middle, "__bases__", (Other,)),
        lambda: setattr(Middle, "scaled", lambda self, x: x * x),
    )


@case(MUST_COMPILE)
def isinstance_changes_its_answer(fw, jit):
    @typing.runtime_checkable
    class Weighted(typing.Protocol):
        weight: float

    class Frozen(abc.ABC):  # noqa: B024
        pass

    class Part:
        pass

    class Special(Part):
        pass

    part = Part()
    changes = {
        Weighted: lambda: setattr(part, "weight", 1.0),
        Frozen: lambda: Frozen.register(Part),
        Special: lambda: setattr(part, "__class__", Special),
    }
    return [
        after_each(jit(lambda x, cls=cls: x * 2 if isinstance(part, cls) else -x), change)
        for cls, change in changes.items()
    ]


@case(MUST_COMPILE)
def special_method_that_is_no_function(fw, jit):
    gains = {"now": 1.0}

    class Table:
        __getitem__ = gains.get
        __call__ = functools.cache(lambda self: gains["now"])  # noqa: B019

    def change():
        gains["now"] += 1
        Table.__call__.cache_clear()

    table = Table()
    table()
    return [after_each(jit(f), change) for f in (lambda x: x * table(), lambda x: x * table["now"])]


# Reads and writes by code that is not watched


@case(MUST_COMPILE)
def attribute_read_by_other_code(fw, jit):
    class Plain:
        pass

    template, getter, seen = "{0.size}", operator.attrgetter("size"), []
    for read in [
        lambda holder: int(template.format(holder)),
        lambda holder: int("{size}".format_map(vars(holder))),
        lambda holder: getter(holder),
        lambda holder: np.size(holder),
    ]:
        holder = Plain()
        holder.size = 2
        f = jit(lambda x, read=read, holder=holder: x * read(holder))
        seen += after_each(f, functools.partial(setattr, holder, "size", 5))
    return seen


@case(MUST_COMPILE)
def state_behind_an_array_or_in_numpy(fw, jit):
    row, third = np.ones((2, 2)).copy()[0], np.array([1 / 3])
    seen = after_each(jit(lambda x: x * float(row.base.sum())), lambda: row.base.put(3, 9))
    f = jit(lambda x: (x * 2, np.array2string(third)))
    seen += calls(f)
    with np.printoptions(precision=2):
        return seen + calls(f)


@case(MUST_REPLAY)
def getattr_on_the_frameworks_objects(fw, jit):
    named = jit(lambda x: {getattr(x, "name", None): x * 2})
    seen = [snap(named(fw.Variable(zeros(2), name=name))) for name in "aaaaabbbb"]
    weighted = jit(lambda x: x * getattr(fw.global_config, "users_weight", 1.0))
    seen += calls(weighted)
    with mock.patch.object(fw.global_config, "users_weight", 3.0, create=True):
        return seen + calls(weighted)


@case(MUST_REPLAY, max_traces=4)
def attributes_of_callables(fw, jit):
    def helper(x):
        return x + 1

    leaky = functools.partial(fw.functions.leaky_relu, slope=0.1)
    leaky.gain = helper.gain = 1.0
    return after_each(
        jit(lambda x: leaky(x) * leaky.gain + helper(x) * helper.gain),
        lambda: setattr(leaky, "gain", 2.0),
        lambda: setattr(helper, "gain", 3.0),
        lambda: leaky.keywords.update(slope=0.5),
    )


@case(MUST_COMPILE)
def named_tuple_with_attributes(fw, jit):
    class Batch(collections.namedtuple("Batch", "x")):
        weight = 1.0

    batch = Batch(batches(1)[0])
    f = jit(lambda batch: batch.x * batch.weight)
    return [snap(f(batch)) for batch.weight in [0.5] * 4 + [2.0] * 2]


@case(MUST_COMPILE)
def attribute_stored_without_a_statement(fw, jit):
    @dataclasses.dataclass(frozen=True)
    class Flags:
        used: bool = False

    seen = []
    for store in [
        lambda flags: object.__setattr__(flags, "used", True),
        lambda flags: vars(flags).update(used=True),
        lambda flags: operator.setitem(flags.__dict__, "used", True),
    ]:
        flags = Flags()
        f = jit(lambda x, store=store, flags=flags: store(flags) or x * 2)
        calls(f, 5)
        object.__setattr__(flags, "used", False)
        seen += [calls(f, 1), flags.used]
    return seen


@case(MUST_COMPILE)
def randomness_under_another_name(fw, jit):
    module_of = fw.backend.get_array_module
    each = np.vectorize(np.random.normal, otypes=[float])
    boxed = np.frompyfunc(np.random.normal, 1, 1)
    draws = [
        lambda: each([0.0])[0],
        lambda: boxed(0.0),
        lambda: module_of(np.empty(0)).random.rand(),
    ]
    return [calls(jit(lambda x, draw=draw: fw.functions.sum(x) + draw()), 5) for draw in draws]


# Equal, and yet not the same


@case(MUST_COMPILE)
def captured_things_become_one(fw, jit):
    def adder():
        return lambda x: x + 1

    seen = []
    for make in (lambda: zeros(2), adder, list):
        pair = SimpleNamespace(a=make(), b=make())
        f = jit(lambda x, pair=pair: fw.functions.sum(x) * (1 if pair.a is pair.b else 2))
        seen += after_each(f, functools.partial(setattr, pair, "b", pair.a))
    return seen


@case(MUST_REPLAY)
def equal_collections_in_another_order(fw, jit):
    seen = []
    for make in (set, frozenset, dict.fromkeys):
        f = jit(lambda x, keys: x * [*keys][0])
        # 1 and 9 want the same place in a small hash table, so the first to come gets it.
        seen += [snap(f(batches(1)[0], make(keys))) for keys in [(1, 9)] * 5 + [(9, 1)]]
    return seen


@case(MUST_REPLAY)
def zero_changes_its_sign(fw, jit):
    F, seen = fw.functions, []
    for function in [
        lambda x, zero: F.pad(x, 1, "constant", constant_values=zero),
        lambda x, zero: F.absolute(x) * zero,
    ]:
        f = jit(function)
        seen += [np.signbit(snap(f(zeros(2), zero))) for zero in [0.0] * 5 + [-0.0]]
    return seen


# Functions that were called in vain


@case(MUST_REPLAY)
def missing_arguments_gain_defaults(fw, jit):
    def scale(x, factor):
        return x * factor

    def shift(x, *, offset):
        return x + offset

    def forward(x):
        for function in (scale, shift):
            with contextlib.suppress(TypeError):
                x = function(x)
        return x * 2

    return after_each(
        jit(forward),
        lambda: setattr(scale, "__defaults__", (3.0,)),
        lambda: setattr(shift, "__kwdefaults__", {"offset": 1.0}),
    )


# Dtypes that NumPy calls equal


def in_equal_dtypes(function):
    """Describe the results for two dtypes, then for their twins, and then for the first again."""
    tagged = np.dtype(np.float64, metadata={"unit": "m"})
    seen = []
    for dtype in map(np.dtype, (np.float64, tagged, np.float64, np.int64, np.longlong, np.int64)):
        for _ in range(4):
            y = function(dtype)
            seen.append([y.dtype.char, str(y.dtype.metadata), snap(y)])
    return seen


@case(MAY_FALL_BACK, max_traces=4)
def argument_has_an_equal_dtype(fw, jit):
    functions = [
        jit(lambda x: x + x),
        jit(lambda x: np.zeros(2, x.dtype)),
        jit(lambda x: -fw.Variable(x)),
    ]
    return [in_equal_dtypes(lambda dtype, f=f: f(np.ones(3, dtype))) for f in functions]


@case(MAY_FALL_BACK, max_traces=4)
def cast_to_an_equal_dtype(fw, jit):
    functions = [
        jit(lambda x, to: x.astype(to, copy=False)),
        jit(lambda x, to: fw.functions.cast(x, to)),
    ]
    return [in_equal_dtypes(lambda dtype, f=f: f(np.ones(3, np.float32), dtype)) for f in functions]


@case(MUST_REPLAY)
def result_that_is_held_weakly_keeps_its_contents(fw, jit):
    double = jit(lambda x: x * 2)
    held = [(weakref.ref(double(x)), x) for x in batches(8)]
    return [result() is None or bool((result() == x * 2).all()) for result, x in held]


# What a class's version tag may miss


@case(MUST_REPLAY, max_traces=4)
def class_is_renamed_or_gets_another_metaclass(fw, jit):
    class Small(type):
        gain = 1.0

    class Large(type):
        gain = 5.0

    class Layer(metaclass=Small):
        pass

    scales = {"Layer": 2.0, "Block": 3.0}
    return after_each(
        jit(lambda x: x * scales[Layer.__name__] + Layer.gain),
        lambda: setattr(Layer, "__name__", "Block"),
        lambda: setattr(Layer, "__class__", Large),
    )
