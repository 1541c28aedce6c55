"""Programs that reach state by way of the interpreter or of C code, where no line names it."""

import abc
import codecs
import collections
import itertools
import math
import random
import time
from unittest import mock

import numpy as np

from tests.capture.cases_unwatched import Box, around, outcomes, setting, within
from tests.capture.kit import MUST_COMPILE, MUST_REPLAY, batches, case, snap, zeros

GAIN = 2.0


def scaled(jit, factor):
    return jit(lambda x: x * float(factor()))


# Ways to a namespace


@case(MUST_COMPILE)
def module_of_a_builtin_function(fw, jit):
    return within(scaled(jit, lambda: math.sin.__self__.tau), mock.patch("math.tau", 1.0))


@case(MUST_COMPILE)
def frame_of_an_asynchronous_generator(fw, jit):
    async def numbers():
        yield

    f = scaled(jit, lambda: numbers().ag_frame.f_globals["GAIN"])
    return around(f, lambda: globals().update(GAIN=3.0))


@case(MUST_COMPILE)
def format_that_getattr_finds(fw, jit):
    box, method = Box(gain=2), "format"
    return around(scaled(jit, lambda: getattr("{0.gain}", method)(box)), setting(box, "gain", 3))


@case(MUST_REPLAY)
def format_field_that_is_no_identifier(fw, jit):
    box = Box(**{"a-b": 2})
    return around(scaled(jit, lambda: "{x.a-b}".format(x=box)), setting(box, "a-b", 3))  # noqa: UP032


@case(MUST_COMPILE)
def function_with_builtins_of_its_own(fw, jit):
    table = {"max": max}
    f = scaled(jit, eval("lambda: max(2, 3)", {"__builtins__": table}))
    return around(f, lambda: table.update(max=min))


@case(MUST_COMPILE)
def other_name_for_the_dictionary_of_attributes(fw, jit):
    class Settings:
        pass

    Settings.table, settings = vars(Settings)["__dict__"], Settings()
    settings.gain = 2.0
    return around(scaled(jit, lambda: settings.table["gain"]), setting(settings, "gain", 3.0))


@case(MUST_COMPILE)
def defaults_of_a_generator_that_never_starts(fw, jit):
    def numbers(first=1):
        yield first

    f = scaled(jit, lambda: (numbers(), 2.0)[1])
    return around(f, setting(numbers, "__defaults__", None))


# Classes


@case(MUST_COMPILE)
def classes_that_claim_another_module(fw, jit):
    def noisy(module):
        members = {"__float__": staticmethod(random.random), "__module__": module}
        source = type("Noise", (), members)()
        return outcomes(scaled(jit, lambda: source))

    derived = type("Derived", (abc.ABC,), {"noise": staticmethod(random.random)})()
    return outcomes(scaled(jit, lambda: derived.noise())), noisy("staticgraph.links")


@case(MUST_REPLAY)
def descriptor_that_is_given_another_function(fw, jit):
    def first(cls):
        return 2.0

    class Settings:
        gain = classmethod(first)

    f = scaled(jit, lambda: Settings.gain())
    return around(f, lambda: vars(Settings)["gain"].__init__(lambda cls: 3.0))


@case(MUST_COMPILE)
def patches_to_a_librarys_class(fw, jit):
    total = scaled(jit, lambda: collections.Counter([1, 1]).total())
    seen = within(total, mock.patch.object(collections.Counter, "total", lambda self: 9))
    limit = scaled(jit, lambda: np.iinfo(np.int8).max)
    return seen + within(limit, mock.patch.object(np.iinfo, "max", 3))


# What C code looks for on an instance


@case(MUST_COMPILE)
def instance_with_an_array_method(fw, jit):
    array = np.ones(())
    box = Box(__array__=array.__array__)
    return around(scaled(jit, lambda: np.asarray(box)), lambda: array.fill(3))


@case(MUST_COMPILE)
def ufunc_calls_an_attribute_of_its_name(fw, jit):
    box = Box(sqrt=random.random)
    return outcomes(scaled(jit, lambda: np.sqrt(box)))


@case(MUST_COMPILE)
def list_gains_keys(fw, jit):
    class Pairs(list):
        pass

    pairs = Pairs([(0, 1)])
    return around(scaled(jit, lambda: len(dict(pairs)) + 2), setting(pairs, "keys", list))


@case(MUST_COMPILE)
def generator_closes_what_it_delegates_to(fw, jit):
    class Twos:
        def __iter__(self):
            return self

        def __next__(self):
            return 2.0

    def numbers():
        yield from twos

    twos, closings = Twos(), itertools.count()
    twos.close = closings.__next__
    return outcomes(scaled(jit, lambda: next(numbers()))), next(closings)


# State that no attribute shows


@case(MUST_COMPILE)
def set_that_is_popped_and_refilled(fw, jit):
    turns = {2, 3, 4}

    def take_turn():
        turns.add(turn := turns.pop())
        return turn

    return outcomes(scaled(jit, take_turn))


@case(MUST_REPLAY)
def handler_of_encoding_errors(fw, jit):
    codecs.register_error("lenient", codecs.ignore_errors)
    f = scaled(jit, lambda: len("abé".encode("ascii", "lenient")))
    return around(f, lambda: codecs.register_error("lenient", codecs.replace_errors))


@case(MUST_COMPILE)
def clock_by_a_computed_dtype(fw, jit):
    f = jit(lambda x: (x * 2.0, np.array("now", chr(77) + "8[s]").astype(np.int64)))
    before = outcomes(f)[-1][1]
    time.sleep(1.01)
    return f(batches(1)[0])[1] > before


@case(MUST_REPLAY)
def names_in_a_default_repr(fw, jit):
    class Plain:
        pass

    def function():
        pass

    plain = Plain()
    f = scaled(jit, lambda: len(repr(plain)) + len(repr(function)))
    renames = [setting(each, "__qualname__", "short") for each in (Plain, function)]
    return [around(f, rename) for rename in renames]


@case(MUST_COMPILE)
def numbers_from_a_default_repr(fw, jit):
    def are_addresses(objects):
        f = jit(lambda x, value: (x * 2.0, int(repr(value).split("0x")[1][:-1], 16)))
        return [f(batches(1)[0], value)[1] == id(value) for value in objects]

    closures = [lambda: fw for _ in range(6)]
    return are_addresses(closures), are_addresses([fw.optimizers.SGD() for _ in range(6)])


@case(MUST_REPLAY)
def scratch_array_behind_a_view_that_hides_its_owner(fw, jit):
    def through(view, hide):
        box = Box(scratch=np.zeros(4, np.float32), view=view)

        def peek():
            box.scratch[0] = 5
            found = box.view[0] + 2
            box.scratch[0] = 0
            return found

        return around(scaled(jit, peek), lambda: setattr(box, "view", hide(box.scratch)))

    hiders = np.lib.stride_tricks.as_strided, lambda x: np.asarray(memoryview(x))
    return [through(np.zeros(4, np.float32), hide) for hide in hiders]


@case(MUST_COMPILE)
def argument_that_hides_a_scratch_array(fw, jit):
    scratch = zeros((6, 4))

    @jit
    def f(x):
        scratch[0] = 5
        y = x * 2.0
        scratch[0] = 0
        return y

    hidden = np.lib.stride_tricks.as_strided(scratch) if type(scratch) is np.ndarray else scratch
    return outcomes(f), snap(f(hidden))


# What a call leaves


@case(MUST_REPLAY)
def constant_that_is_passed_on(fw, jit):
    f = jit(lambda x, sizes: (x * 2.0, sizes))
    return [f(x, sizes := tuple(range(2)))[1] is sizes for x in batches(8)]


@case(MUST_COMPILE)
def constant_array_that_overlaps_itself(fw, jit):
    slide = np.lib.stride_tricks.sliding_window_view
    f = jit(lambda x: (x * 2.0, slide(np.zeros(4), 2, writeable=True)))
    windows = [f(x)[1] for x in batches(6)]
    windows[-1][0, 1] = 1
    return windows


@case(MUST_REPLAY)
def order_of_new_attributes(fw, jit):
    @jit
    def f(x, box):
        box.second = x * 2.0
        box.first = x * 3.0

    boxes = [Box(first=zeros(1), second=zeros(1)) for _ in range(8)] + [Box()]
    for x, box in zip(batches(9), boxes, strict=True):
        f(x, box)
    return list(vars(boxes[-1]))


@case(MUST_COMPILE)
def arrays_in_iterators_and_exceptions(fw, jit):
    @jit
    def f(x):
        ahead, behind = itertools.tee([x * 2.0])
        pairs = itertools.pairwise([x, x * 3.0, x])
        next(ahead), next(pairs)
        return behind, pairs, StopIteration(x * 4.0), SystemExit(x * 5.0)

    results = [f(x) for x in batches(4)]
    left = [(next(a), next(b)[0], c.value, d.code) for a, b, c, d in results]
    return [[type(x).__name__ for x in each] for each in left]


# Ways to tell a tracer


@case(MUST_COMPILE)
def type_by_way_of_a_class(fw, jit):
    kind = int
    ways = lambda x: int.__class__(x).__name__, lambda x: type(kind)(x).__name__
    return [outcomes(jit(way)) for way in ways]


@case(MUST_COMPILE)
def type_of_an_iterator(fw, jit):
    return outcomes(jit(lambda x: (x * 2.0, isinstance(iter(x), map))))
