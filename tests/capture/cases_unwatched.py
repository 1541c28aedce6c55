"""Programs whose results rest on what no watched line reads, or on memory that is shared later."""

import collections
import collections.abc
import contextlib
import copy
import enum
import sys
import types

import numpy as np

from tests.capture.kit import MUST_COMPILE, MUST_REPLAY, attempt, batches, case, snap, zeros


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def setting(holder, name, value):
    return lambda: setattr(holder, name, value)


def outcomes(f):
    return [snap(attempt(f, x)) for x in batches(8)]


def around(f, change):
    before = outcomes(f)
    change()
    return before + outcomes(f)


def within(f, scope):
    before = outcomes(f)
    with scope:
        return before + outcomes(f)[:2]


@case(MUST_COMPILE)
def type_checks_are_turned_on(fw, jit):
    wide = fw.Variable(zeros((6, 4)).astype(np.float64) + 1)
    with fw.using_config("type_check", False):
        return within(jit(lambda x: fw.Variable(x) * wide), fw.using_config("type_check", True))


@case(MUST_REPLAY)
def a_bare_raise_finds_the_callers_exception(fw, jit):
    @jit
    def f(x):
        with contextlib.suppress(RuntimeError):
            raise
        return x * 2

    before = outcomes(f)
    try:
        raise KeyError
    except KeyError:
        return before, attempt(f, zeros((6, 4)))


@case(MUST_REPLAY)
def the_limit_on_digits_falls(fw, jit):
    number, limit = 10**700, sys.get_int_max_str_digits()
    try:
        return around(jit(lambda x: x * len(str(number))), lambda: sys.set_int_max_str_digits(640))
    finally:
        sys.set_int_max_str_digits(limit)


@case(MUST_REPLAY, max_followed=9)
def what_is_held_by_identity_changes_its_class(fw, jit):
    def scaling(factor):
        members = {"__call__": lambda _, x: x * factor, "__get__": lambda *_: factor}
        return type("Scaling", (), members)

    class Options(types.ModuleType):
        factor = 5

    function, descriptor = scaling(2)(), scaling(2)()
    holder = type("Holder", (), {"factor": descriptor})()
    first, second = types.ModuleType("first"), types.ModuleType("second")
    fallback = setting(second, "__getattr__", lambda name: getattr(Options, name))
    return [
        around(jit(function), setting(function, "__class__", scaling(3))),
        around(jit(lambda x: x * holder.factor), setting(descriptor, "__class__", scaling(3))),
        around(
            jit(lambda x: x * getattr(first, "factor", 2)), setting(first, "__class__", Options)
        ),
        around(jit(lambda x: x * getattr(second, "factor", 2)), fallback),
    ]


@case(MUST_REPLAY)
def inherited_methods_read_attributes(fw, jit):
    class Level(enum.Enum):
        LOW, HIGH = 1, 2

    class Total(collections.abc.MutableSequence):
        __getitem__ = __setitem__ = __delitem__ = None
        total = 0

        def __len__(self):
            return 0

        def insert(self, index, value):
            self.total += value

    def summed(x):
        items = Total()
        items.extend([1, 2])
        return x * items.total

    table = collections.OrderedDict(a=2)
    return [
        around(jit(lambda x: x * Level.HIGH.value), setting(Level.HIGH, "_value_", 4)),
        around(
            jit(lambda x: x * Level(1).value),
            lambda: Level._value2member_map_.update({1: Level.HIGH}),
        ),
        around(jit(summed), setting(Total, "append", lambda self, x: self.insert(0, 10 * x))),
        around(jit(lambda x: x * table.get("a")), setting(table, "get", lambda key: 5)),
    ]


@case(MUST_REPLAY, max_followed=9)
def an_objects_dictionary_is_shared(fw, jit):
    def program(other, read, share):
        box = Box(h=fw.Variable(zeros((6, 4))))

        def f(x):
            box.h = fw.Variable(x * 2)
            return read(other).array + 1

        return around(jit(f), lambda: share(vars(box)))

    other, tables = Box(h=fw.Variable(zeros((6, 4)))), [{"h": fw.Variable(zeros((6, 4)))}]
    return [
        program(other, lambda x: x.h, lambda table: setattr(other, "__dict__", table)),
        program(tables, lambda x: x[0]["h"], lambda table: tables.__setitem__(0, table)),
    ]


@case(MUST_REPLAY, max_followed=9)
def a_report_lands_in_an_object(fw, jit):
    box = Box(loss=fw.Variable(zeros((6, 4))))

    def f(x):
        fw.report({"loss": fw.Variable(x * 2)})
        return box.loss.array + 1

    f = jit(f)
    return within(f, fw.Reporter().scope(vars(box))), outcomes(f)


@case(MUST_COMPILE)
def a_report_fails_before_a_write(fw, jit):
    link, reporter, total = fw.Link(), fw.Reporter(), fw.Variable(zeros((6, 4)))
    reporter.add_observer("link", link)

    def f(x):
        fw.report({1: x}, link)
        total.array += x

    return within(jit(f), reporter), snap(total)


@case(MUST_COMPILE, max_traces=4)
def a_scratch_array_shows_through_an_argument(fw, jit):
    scratch = zeros((6, 4))

    def f(x):
        scratch.fill(1)
        y = x * 2
        scratch.fill(0)
        return y

    tables = [zeros(4) for _ in range(4)]
    later, first, among_many = jit(f), jit(f), jit(lambda x: f(x) + sum(tables))
    views = [snap(first(scratch[:])) for _ in range(6)]
    seen = [(outcomes(g), snap(g(scratch[:]))) for g in (later, among_many)]
    return seen, views, outcomes(first)


@case(MUST_COMPILE)
def a_variable_gains_a_shallow_copy(fw, jit):
    box = Box(v=fw.Variable(zeros((6, 4))), w=fw.Variable(zeros((6, 4))))

    def replaces(x):
        box.v.array = box.v.array + x
        return box.w.array * 1

    return around(jit(replaces), lambda: setattr(box, "w", copy.copy(box.v)))


@case(MUST_COMPILE, max_traces=6)
def forget_remembers_statistics_around_a_replay(fw, jit):
    link = fw.links.BatchRenormalization(4, rmax=3, dmax=5)
    f = jit(lambda x: link(x))
    with fw.no_backprop_mode():
        seen = outcomes(lambda x: f(fw.Variable(x)))
    for x in map(fw.Variable, batches(2)):
        fw.functions.sum(fw.functions.forget(f, x) ** 3).backward()
        seen.append(snap(x.grad))
    return seen
