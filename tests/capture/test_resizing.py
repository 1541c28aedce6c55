"""Replays for sizes that were never seen: they give what Python would, or Python runs."""

import contextlib
import functools
import gc
import io
import math
import os
import random
import signal
import threading
import tracemalloc
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.capture.resizing import dry_run, policy, sized_arrays
from staticgraph.capture.tracing import aliasing
from staticgraph.ir import ops
from staticgraph.ir.movement import Reshape, Slice, Transpose
from staticgraph.ir.spec import Spec
from staticgraph.ir.traced_sizes import Escaped, SizeProgram, TracedSize, value_among
from tests.capture.kit import assert_same, attempt, grads, params, snap
from tests.functions import table

WARM_UP = [9, 17, 12, 33, 16, 22, 15, 26, 11]
SIZES = [*WARM_UP, 10, 13, 19, 20, 21, 28, 40, 64, 4, 3, 2, 1, 0, 5, 6, 7, 8, 130, 300, 14, 23]
EVERY_NTH_ROW = int(os.environ.get("STATICGRAPH_TEST_RESIZED_ROWS", 60))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(policy, "_WAIT_FOR_ANOTHER_GRAPH", 0)


def rows(count, width=4):
    return np.random.RandomState(count).randn(count, width).astype(np.float32)


def skipped(decorated):
    return sg.stats(decorated).replays - sg.stats(decorated).followed


def compared(function, make=rows):
    decorated = sg.static_graph(function)
    for size in SIZES:
        assert_same(attempt(function, make(size)), attempt(decorated, make(size)), f"size {size}")
    return decorated


def raising(x):
    if len(x) == 20:
        raise ValueError
    return F.sin(x)


def infinite(sign):
    return sign * math.inf


def written_after_a_view(x):
    ones = np.ones(x.shape, np.float32)
    view = ones[::-1]
    ones[0] = len(x)
    return F.sin(x) * view


def raising_at_a_zero(x):
    with np.errstate(divide="raise"):
        inverse = 1 / np.full((len(x), 1), len(x) - 20, np.float32)
    return F.sin(x) * inverse


def written_for_a_time(x):
    (table,) = ALIASES
    before, table[0, 0] = float(table[0, 0]), 5
    y = F.sin(x)[:25] * (CAPTURED[: len(x)] * 2)
    table[0, 0] = before
    return y


CAPTURED = rows(25)
ALIASES = [CAPTURED]
TENTHS = [0.1] * 10
TABLE = sg.Variable(rows(25))
RESIZED = {
    "scalars": lambda x: F.sin(x) * len(x) / (x.size + 1) + len(x) ** 0.5,
    "a branch": lambda x: F.sin(x) if len(x) % 7 else F.cos(x),
    "a branch within one operand": lambda x: F.sin(x) * (2 if len(x) < 60 else 3),
    "slices": lambda x: F.sin(x)[:20][len(x) // 4 :][::-1],
    "the last row": lambda x: F.sin(x)[-1] + F.sin(x)[len(x) - 2],
    "a table that runs out": lambda x: F.sin(x) + TABLE[: len(x)],
    "a table's row": lambda x: F.sin(x) * TABLE[len(x) // 2],
    "views": lambda x: F.reshape(F.sin(x).T, (2, -1))[:, 1:],
    "sizes as results": lambda x: (F.sin(x), x.shape, {"half": len(x) / 2}, round(len(x) / 3)),
    "a division by zero": lambda x: F.sin(x) * (1 / (len(x) - 13)),
    "an unused division by zero": lambda x: (1 // (len(x) - 13), F.sin(x))[1],
    "a reshape that may not fit": lambda x: F.reshape(F.sin(x), (-1, 4 + 3 * (len(x) == 19))),
    "an error": raising,
    "a sum of sizes": lambda x: F.sin(x) / sum(x.shape),
    "a NaN at one size": lambda x: (F.sin(x), infinite(len(x) - 20) in [infinite(len(x) - 20)]),
    "len as a value": lambda x, count=len: (F.sin(x), count == len, repr(len), len.__name__),
    "a loss": lambda x: F.mean_squared_error(F.sin(x)[:99], F.tile(F.cos(x)[0], (len(x), 1))),
    "NumPy's mean": lambda x: F.sin(np.broadcast_to(x.mean(axis=0), x.shape)),
    "a comparison": lambda x: F.cast(F.sin(x) * 99, np.int8) < len(x),
    "arrays": lambda x: F.sin(np.zeros_like(x) + x * max(len(x), 20)),
    "an integer that overflows": lambda x: (F.sin(x), (x > 0).astype(np.int8) * len(x)),
    "a result's array": lambda x: F.sin(x).array,
    "a detached result": lambda x: F.sin(x) * sg.Variable(F.cos(x).array),
    "NumPy on a view": lambda x: F.sin(x) * (x > 0)[:, 1:2].astype(np.float32),
    "NumPy on a transpose": lambda x: (x.T * 2)[:, 1:] + 1,
    "a new array": lambda x: F.sin(x) + np.full(x.shape, len(x), np.float32),
    "a triangle": lambda x: F.matmul(np.tril(np.ones((len(x), len(x)), np.float32), -1), x),
    "positions": lambda x: F.sin(x) + np.sin(np.arange(len(x), dtype="f")[:, None] * CAPTURED[0]),
    "positions and data": lambda x: (
        F.sin(x) * (np.linspace(-1, 1, len(x))[:, None] < x).astype("f")
    ),
    "indices that run out": lambda x: F.sin(x) + F.embed_id(np.arange(len(x)), TABLE),
    "a size that follows from values": lambda x: F.sin(x)[(i := np.arange(len(x)))[i % 3 == 0]],
    "a new array that may not fit": lambda x: (np.ones(len(x) - 8), F.sin(x))[1],
    "a new array, converted": lambda x: F.sin(x) + np.array(np.asarray(np.ones(x.shape)), "f"),
    "a captured table": lambda x: F.sin(x) * CAPTURED[None][0, : len(x)] * CAPTURED[1],
    "a captured row, repeated": lambda x: F.sin(x) + np.tile(CAPTURED[0], (len(x), 1)),
    "conversions": lambda x: F.sin(x)[: int(len(x) * 0.7)] / float(len(x) + 1) * float("2"),
    "math": lambda x: F.sin(x) * math.sqrt(len(x)) * math.log(len(x) - 4, 3),
    "padding": lambda x: F.pad(F.sin(x), ((0, 70 - len(x)), (1, 0)), "constant"),
    "global pooling": lambda x: F.max_pooling_nd(F.sin(x).T[None], len(x)),
    "a new array, not copied": lambda x: F.sin(x) + np.ones(x.shape, "f").astype("f", copy=False),
}
FOLLOWED = {
    "a new array as a result": lambda x: (F.sin(x), np.arange(len(x))),
    "a new array in a Variable": lambda x: (F.sin(x), sg.Variable(np.ones(x.shape))),
    "a new array that is written to": written_after_a_view,
    "a new array's contents": lambda x: F.sin(x) * (1 + bool(np.arange(len(x)).sum() > 999)),
    "a new array as an index": lambda x: F.sin(x) + CAPTURED[np.arange(len(x)) % 5],
    "int as a class": lambda x: F.sin(x) * int(len(x) / 2) * isinstance(len(x), int),
    "a captured table that is written to": written_for_a_time,
    "a new array's errors": raising_at_a_zero,
    "a list's item": lambda x: F.sin(x) * ([1] * 60 + [2] * 300)[len(x)],
    "a dictionary": lambda x: F.sin(x) * {64: 2}.get(len(x), 1),
    "a set": lambda x: F.sin(x) * (1 + (len(x) in {13, 64})),
    "text": lambda x: F.sin(x) * len(f"{len(x)}"),
    "a C function": lambda x: F.sin(x) * math.log1p(len(x)),
    "a method of int": lambda x: F.sin(x) * len(x).bit_length(),
    "a NumPy scalar": lambda x: F.sin(x) * (np.float32(len(x)) > 60),
    "a complex number": lambda x: F.sin(x) * (1 + (len(x) == 64 + 0j)),
    "an operator's method": lambda x: (F.sin(x), [(20).__eq__(len(x))].count(True)),
    "a sum of floats": lambda x: (F.sin(x), math.floor(sum([len(x) / 10] * 10))),
    "a sum by another name": lambda x, add=sum: (F.sin(x), int(add([len(x) / 10] * 10) >= len(x))),
    "a sum's method": lambda x: (F.sin(x), math.floor(sum.__call__([len(x) / 10] * 10))),
    "sizes that cancel in a sum": lambda x: (F.sin(x), sum([len(x), -len(x), *TENTHS]) < 1),
    "a NaN": lambda x: (F.sin(x), infinite(len(x)) * 0 in [infinite(len(x)) * 0]),
    "the step of a view": lambda x: (F.sin(x), x[:: len(x) // 4 + 1]),
    "strides": lambda x: F.sin(x) * (1 + (x.T.copy().strides[0] > 200)),
    "a type": lambda x, n=0: (n := len(x)) and F.sin(x) * (1 + (n.__class__ is int and n > 60)),
}


@pytest.mark.filterwarnings("ignore::staticgraph.FallbackWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*RESIZED, *FOLLOWED])
def test_what_python_does_with_a_size_stays_right(name):
    assert (skipped(compared((RESIZED | FOLLOWED)[name])) > 5) == (name in RESIZED)


@pytest.mark.skipif(not hasattr(math, "sumprod"), reason="it came with Python 3.12")
@pytest.mark.parametrize("factors", [lambda n: [n / 10] * 11, lambda n: [n, *TENTHS]])
def test_a_sum_of_products_is_rounded_as_for_plain_numbers(factors):
    compared(lambda x: (F.sin(x), math.floor(math.sumprod(factors(len(x)), [0] + [1.0] * 10))))


def test_a_captured_operand_of_a_new_array_is_guarded():
    scales = np.ones(4, np.float32)
    f = compared(lambda x: F.sin(x) * (np.arange(len(x), dtype="f")[:, None] * scales))
    assert skipped(f) > 5 and np.zeros is np._core.multiarray.zeros
    scales[1] = 3
    assert_same(snap(f.__wrapped__(rows(31))), snap(f(rows(31))))


def test_a_captured_table_may_be_replaced_or_written_to():
    def observe(jit):
        holder, seen = types.SimpleNamespace(table=rows(99)), []
        f = jit(lambda x: F.sin(x) * holder.table[: len(x)])
        for size in range(5, 40):
            y = f(x := sg.Variable(rows(size)))
            if size == 25:
                old, holder.table = holder.table, holder.table.copy()
                old[1] = 0
            holder.table[0] += size == 30
            seen.append(snap([y, sg.grad([F.sum(y)], [x])]))
        return seen, f

    seen, f = observe(sg.static_graph)
    assert_same(observe(plain)[0], seen)
    assert skipped(f) > 10


def test_a_captured_table_may_be_resized_or_dropped():
    holder = types.SimpleNamespace(table=rows(99))
    f = sg.static_graph(lambda x: F.sin(x) + holder.table[: len(x)])
    for size in range(5, 40):
        assert_same(snap(f.__wrapped__(rows(size))), snap(f(rows(size))))
        if size == 15:
            holder.table.resize((9999, 4), refcheck=False)
            holder.table.resize((99, 4), refcheck=False)
        old, holder.table = weakref.ref(holder.table), holder.table.copy()
        assert size < 15 or old() is None
    assert skipped(f) > 25


def test_a_table_that_a_backward_pass_reads_dies_with_its_function():
    def use(table):
        holder = types.SimpleNamespace(table=table)
        f = sg.static_graph(lambda x: F.sin(x) * holder.table[: len(x)])
        for size in range(5, 25):
            f(sg.Variable(rows(size)))
        assert skipped(f) > 5
        return weakref.ref(table)

    table = use(rows(99))
    gc.collect()
    assert table() is None


def swapping(holder, x):
    holder.table, holder.other = holder.other, holder.table
    return F.sin(x) * holder.table[: len(x)]


def raising_an_item_for_a_time(holder, x):
    np.maximum.at(holder.aliases[0], (0, 0), 8)
    y = F.sin(x) * (holder.table[: len(x)] * 2)
    np.minimum.at(holder.aliases[0], (0, 0), 1)
    return y


@pytest.mark.parametrize("step", [swapping, raising_an_item_for_a_time])
def test_what_a_call_does_to_its_captured_tables_takes_effect(step):
    def observe(function):
        table = np.ones((50, 4), np.float32)
        holder = types.SimpleNamespace(table=table, other=rows(50), aliases=[table])
        return [snap([function(holder, rows(size)), holder.table]) for size in range(5, 30)]

    assert_same(observe(step), observe(sg.static_graph(step)))


def test_a_step_that_returns_an_array_compiles_one_family():
    f = sg.static_graph(lambda x: F.sum(F.sin(x)).array)
    for size in range(5, 60):
        f(rows(size))
    assert sg.stats(f).traces == 2 and sg.stats(f).followed < 5


def test_a_failed_dry_run_leaves_no_state_looking_shared():
    link = L.Linear(4, 4)
    optimizer = sg.optimizers.Adam().setup(link)

    @sg.static_graph
    def step(x):
        link.cleargrads()
        F.sum(link(x) * math.log1p(len(x))).backward()
        optimizer.update()

    gc.disable()
    try:
        for size in range(5, 20):
            step(rows(size))
    finally:
        gc.enable()
    assert step.decoration.resizing.obstacle
    assert len(list(step.decoration.cache.structures.values())) == 1


def test_explain_blames_no_read_where_there_is_none(capsys):
    f = sg.static_graph(lambda x: F.sum(F.sin(x) * math.log1p(len(x))).array)
    for size in range(5, 60):
        f(rows(size))
    sg.explain(f)
    text = capsys.readouterr().out
    assert "needs a plain number" in text and "reads the contents" not in text


def test_a_later_backward_pass_reads_the_new_array_of_its_own_call():
    def gradients(function):
        xs = [sg.Variable(rows(size)) for size in SIZES]
        return [snap(sg.grad([F.sum(y)], [x])) for x, y in [(x, function(x)) for x in xs]]

    def weighted(x):
        return F.sin(x) * (np.arange(len(x), dtype="f")[:, None] / len(x))

    assert_same(gradients(weighted), gradients(f := sg.static_graph(weighted)))
    assert skipped(f) > 5


@pytest.mark.parametrize("count", [None, 2])
def test_large_new_arrays_are_not_kept(count):
    f = sg.static_graph(lambda x: F.matmul(np.tri(len(x), dtype=np.float32)[:count], x))
    tracemalloc.start()
    try:
        for size in range(600, 640):
            f(rows(size))
        gc.collect()
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        kept = sum(x.size for x in tracemalloc.take_snapshot().filter_traces([arrays]).traces)
    finally:
        tracemalloc.stop()
    assert skipped(f) > 30 and kept < 4 * 600 * 600 * 4


def test_numpy_warns_of_a_new_array_as_in_eager_mode():
    def heard(function):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", ".* encountered in ")
            filters = list(warnings.filters)
            for size in [*WARM_UP, 20, 20, 10, 13, 20, 0]:
                function(rows(size))
            assert warnings.filters == filters
        return [(str(x.message), x.filename, x.lineno) for x in caught]

    def centered(x):
        return F.sin(x) - np.ones(x.shape, np.float32)[: len(x) % 20].mean(axis=0)

    assert heard(centered) == heard(f := sg.static_graph(centered)) and skipped(f) > 2


def test_a_dry_run_makes_no_array_for_a_size_that_took_another_branch():
    f = sg.static_graph(lambda x: np.tri(len(x), dtype="f")[None] @ x if len(x) < 99 else x * 2)
    tracemalloc.start()
    try:
        for size in [9, 4000, *range(10, 22)]:
            f(rows(size))
        assert tracemalloc.get_traced_memory()[1] < 4000 * 4000 * 4 and skipped(f) > 5
    finally:
        tracemalloc.stop()


def test_a_dry_run_stops_before_its_arrays_take_much_memory(monkeypatch):
    monkeypatch.setattr(sized_arrays, "_MOST_BYTES", 1000)
    assert skipped(compared(RESIZED["a triangle"])) <= 5


def test_variables_that_share_an_array_share_its_sizes():
    def pair(size):
        return [sg.Variable(array := rows(size)), sg.Variable(array)]

    assert skipped(compared(lambda xs: F.sin(xs[0]) * len(xs[1]), pair)) > 5


def test_sizes_that_had_always_agreed_may_part():
    f = sg.static_graph(lambda a, b: F.sum(a, axis=0) * len(b) + F.mean(b, axis=0))
    for first, second in [*zip(WARM_UP, WARM_UP, strict=True), (5, 6), (31, 3), (18, 18)]:
        a, b = rows(first), rows(second)
        assert_same(snap(f.__wrapped__(a, b)), snap(f(a, b)))
    assert skipped(f)


class Net(sg.Chain):
    def __init__(self):
        super().__init__(first=L.Linear(4, 6), norm=L.BatchNormalization(6), last=L.Linear(6, 3))

    def forward(self, x):
        return self.last(F.dropout(F.tanh(self.norm(self.first(x))), 0.2))


def train(decorate_step, decorate_model):
    np.random.seed(0)
    sg.seed(0)
    model = L.Classifier(predictor := decorate_model(Net()))
    optimizer, reporter = sg.optimizers.MomentumSGD(0.01).setup(model), sg.Reporter()
    reporter.add_observer("main", model)
    step, seen = decorate_step(lambda x, t: optimizer.update(model, x, t)), []
    for size in [size for size in SIZES if size > 2]:
        with reporter.scope(observation := {}):
            step(rows(size), np.arange(size, dtype=np.int32) % 3)
        seen.append(snap([observation, model.y, predictor.norm.avg_var, optimizer.t]))
        seen.append([grads(model), params(model)])
    return seen, step, predictor


def plain(function):
    return function


def test_a_classifiers_whole_step_is_replayed():
    seen, step, _ = train(sg.static_graph, plain)
    assert_same(train(plain, plain)[0], seen)
    assert skipped(step) > 15


def test_a_link_is_replayed_and_has_a_backward_pass():
    seen, _, link = train(plain, sg.static_graph)
    assert_same(train(plain, plain)[0], seen)
    assert skipped(link) > 15


def test_a_dry_run_that_stops_half_way_leaves_nothing_behind():
    link, stack, scratch = L.Linear(4, 4), [0], np.zeros(2)
    link.mode = "idle"

    def forward(xs):
        link.mode, scratch[0] = "busy", 1
        stack.append(1)
        with np.errstate(divide="ignore"):
            y = link(xs[0]) + math.log1p(len(xs[0]))
        link.mode, scratch[0] = "idle", 0
        stack.pop()
        return y

    f = sg.static_graph(forward)
    for size in WARM_UP:
        f(xs := [x := rows(size)])
        assert (link.mode, stack, scratch[0], xs[0] is x) == ("idle", [0], 0, True)
        assert "len" not in globals() and np.geterr()["divide"] == "warn"
    sg.explain(f, file=(text := io.StringIO()))
    assert "for each new shape: it gives a size to code that needs a plain" in text.getvalue()


def assign_mode(holder, is_busy):
    holder.mode = is_busy


def assign_name(variable, is_busy):
    variable.name = "busy" if is_busy else None


def assign_shape(array, is_busy):
    array.shape = (2, 2) if is_busy else (4,)


def assign_train(settings, is_busy):
    settings.train = not is_busy


def module():
    (found := types.ModuleType("settings")).mode = False
    return found


CHANGES = {
    "a class": (lambda: type("Mode", (), {"mode": False}), assign_mode, lambda x: x.mode),
    "a module": (module, assign_mode, lambda x: x.mode),
    "a name": (lambda: sg.Variable(rows(2)), assign_name, lambda x: x.name),
    "a shape": (lambda: np.zeros(4), assign_shape, np.shape),
    "a global setting": (lambda: sg.global_config, assign_train, lambda x: x.train),
    "children": (
        lambda: (sg.ChainList(), L.Linear(2, 2)),
        lambda x, is_busy: x[0].append(x[1]) if is_busy else x[0].pop(),
        lambda x: len(x[0]),
    ),
    "hooks": (
        lambda: (sg.optimizers.SGD().setup(L.Linear(2, 2)), sg.optimizer_hooks.WeightDecay(1)),
        lambda x, is_busy: x[0].add_hook(x[1], "decay") if is_busy else x[0].remove_hook("decay"),
        lambda x: len(x[0]._hooks),
    ),
    "a context": (
        list,
        lambda x, is_busy: (
            x.append(np.errstate(all="ignore")) or x[0].__enter__()
            if is_busy
            else x.pop().__exit__(None, None, None)
        ),
        lambda x: np.geterr(),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_a_call_changes_for_a_time_does_not_stay_changed(name):
    if name == "a shape" and np.lib.NumpyVersion(np.__version__) >= "2.5.0":
        pytest.skip("NumPy warns of it, and a call that warns is never replayed")
    make, change, look = CHANGES[name]
    before = look(holder := make())

    @sg.static_graph
    def f(x):
        change(holder, True)
        y = F.sin(x) + math.log1p(len(x))
        change(holder, False)
        return y

    for size in WARM_UP:
        f(rows(size))
        assert look(holder) == before
    assert f.decoration.resizing.obstacle


def cutting(state):
    state.h.unchain_backward()


def differentiating(state):
    F.sum(state.h * state.h).backward()


@pytest.mark.parametrize("walk", [cutting, differentiating])
def test_a_dry_run_keeps_off_the_tape_that_the_real_call_left(walk):
    link, state = L.Linear(4, 4), types.SimpleNamespace()

    @sg.static_graph
    def f(x, following):
        walk(state)
        state.h = following
        return F.sin(x)

    for size in WARM_UP:
        link.cleargrads()
        state.h = sg.Variable(rows(3))
        f(rows(size), following := link(rows(3)) * 2)
        assert link.b.grad is None
        F.sum(following).backward()
        assert link.b.grad.tolist() == [6] * 4
    assert "history" in f.decoration.resizing.obstacle


def test_a_dry_run_that_stops_keeps_no_model_alive():
    @sg.static_graph
    def f(link, x):
        y = link(x)
        link.h = y if link.h is None else y * float(link.h.array[0, 0])

    reference = weakref.ref(link := L.Linear(4, 4))
    for size in WARM_UP:
        link.h = None
        f(link, rows(size))
    del link
    gc.collect()
    assert f.decoration.resizing.obstacle
    assert reference() is None


@pytest.mark.parametrize("guard", ["try", "suppress"])
def test_no_handler_ever_sees_a_dry_run_stop(guard):
    log = []

    def trying(x):
        try:
            return F.sin(x) + math.log1p(len(x))
        except BaseException:
            log.append(1)

    def suppressing(x):
        with contextlib.suppress(BaseException):
            return F.sin(x) + math.log1p(len(x))
        log.append(1)

    compared(trying if guard == "try" else suppressing)
    assert not log


def test_an_interrupt_in_a_dry_run_reaches_the_caller(monkeypatch):
    link = L.Linear(4, 4)
    interrupt = functools.partial(signal.default_int_handler, signal.SIGINT)
    monkeypatch.setattr(dry_run.DryRun, "_require_ordinary", staticmethod(interrupt))
    with pytest.raises(KeyboardInterrupt):
        compared(lambda x: link(x))


@pytest.mark.parametrize("name", ["conversions", "a captured table"])
def test_a_pools_thread_finds_the_usual_globals_during_a_dry_run(name, monkeypatch):
    def look():
        seen.append((int.__class__, type(CAPTURED), CAPTURED.flags.writeable))

    def start(self, original=dry_run.DryWatcher.start):
        pool.submit(look).exception()
        original(self)

    seen = []
    monkeypatch.setattr(dry_run.DryWatcher, "start", start)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(abs, 0).result()
        compared(RESIZED[name])
    assert set(seen) == {(type, np.ndarray, True)}


def test_a_signal_during_a_dry_run_reaches_its_handler(monkeypatch):
    def start(self, original=dry_run.DryWatcher.start):
        original(self)
        signal.raise_signal(signal.SIGTERM)

    seen = []
    monkeypatch.setattr(dry_run.DryWatcher, "start", start)
    earlier = signal.signal(signal.SIGTERM, handler := lambda number, frame: seen.append(number))
    try:
        f = compared(lambda x: F.sin(x))
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert set(seen) == {signal.SIGTERM} and skipped(f) > 5


def test_there_is_no_dry_run_that_another_thread_could_see():
    done = threading.Event()
    thread = threading.Thread(target=lambda: done.wait())
    thread.start()
    try:
        f = compared(F.sin, lambda size: sg.Variable(rows(size)))
    finally:
        done.set()
        thread.join()
    assert "another thread" in f.decoration.resizing.obstacle


def test_a_shape_that_takes_most_calls_still_gets_its_own_schedule():
    f = compared(lambda x: F.sin(x) * 2)
    for _ in range(300):
        f(rows(18))
    assert f.decoration.cache.recompiles[-1] == "one set of sizes has come in most calls"


def test_a_program_redoes_random_arithmetic_or_refuses():
    def compute(a, b, rng):
        values = [a, b, 2, 3, -7, 0.5]
        for _ in range(6):
            x, y = rng.choices(values, k=2)
            operations = "x+y x-y x*y x//y x%y x/y max(x,y) -x abs(x) math.ceil(x) (x<y) (x==y)"
            values.append(eval(rng.choice(operations.split()), {"math": math}, {"x": x, "y": y}))
        return values

    served = 0
    for seed in range(300):
        program = SizeProgram()
        with contextlib.suppress(ZeroDivisionError):
            traced = compute(*program.take_shape([(5, 9), (8, 3)]), random.Random(seed))
            sizes = program.function()
            for shape in [(5, 9), (6, 11), (40, 2), (3, 3), (0, 7)]:
                if (found := sizes(shape)) is not None:
                    expected = compute(*shape, random.Random(seed))
                    assert repr([value_among(found, x) for x in traced]) == repr(expected)
                    served += 1
    assert served > 600


def test_an_escape_that_is_swallowed_still_counts():
    program = SizeProgram()
    (size,) = program.take_shape([(5,), (8,)])
    with contextlib.suppress(Escaped):
        range(size)
    with pytest.raises(Escaped):
        program.function()


def test_whether_a_reshape_copies_is_decided_as_numpy_does():
    class View:
        def __init__(self, op, shape):
            self.op, self.shape = op, op.infer(Spec(shape, np.dtype("f"))).shape

    def regrouped(shape):
        factors = [f for n in shape for f in ([2, n // 2] if n % 2 == 0 else [n])]
        cuts = sorted(rng.choices(range(len(factors) + 1), k=2))
        return tuple(
            math.prod(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)
        )

    rng, answers = random.Random(0), set()
    for _ in range(1500):
        start = shape = tuple(rng.choices([1, 2, 3, 4, 6], k=3))
        views = []
        for _ in range(rng.randint(1, 3)):
            box = tuple(range(n)[rng.randrange(n) // 2 :: rng.choice([1, 1, 1, 2])] for n in shape)
            op = rng.choice([Transpose(tuple(rng.sample(range(3), 3))), Slice(box)] * 2 + [None])
            views.insert(0, View(op or Reshape(regrouped(shape)), shape))
            shape = views[0].shape
        question = views, regrouped(shape), rng.random() < 0.3
        answers.add(expected := aliasing._copies(np.empty(start), *question))
        assert aliasing._copies_at_traced_sizes(start, *question) == expected
    assert answers == {True, False}


def varied(case, size):
    """Draw a row's arrays with another size on each axis that equals the first axis of all."""
    old, rng = case.inputs[0].shape[0], case.rng(size)
    shapes = [[size if n == old else n for n in source.shape] for source in case.inputs]
    drawn = [source.draw(rng, tuple(x)) for source, x in zip(case.inputs, shapes, strict=True)]
    kinds = {"f": np.float32, "i": np.int32}
    return [np.asarray(x).astype(kinds.get(np.asarray(x).dtype.kind, bool)) for x in drawn]


ROWS = [case for case in table.all_cases() if case.replays and case.inputs and case.inputs[0].shape]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ROWS[::EVERY_NTH_ROW], ids=str)
def test_a_function_is_right_at_sizes_that_python_did_not_see(case):
    def step(arrays):
        ys = case.run(*(values := case.variables(arrays)))
        terms = [ops.sum(y * y) for y in ys if y.dtype.kind == "f"]
        xs = [x for x in values if isinstance(x, sg.Variable)]
        gxs = sg.grad(terms, xs) if case.gradients and terms else []
        return [y.array for y in [*ys, *gxs] if y is not None]

    decorated = sg.static_graph(step)
    for size in [7, 10, 9, 12, 11, 14, 13, 15, 17, 16, 8, 6, 5, 4, 3, 2, 1, 18]:
        try:
            arrays = varied(case, size)
        except ValueError:
            pytest.skip("its arrays have fixed sizes")
        outcomes = []
        for function in (step, decorated):
            sg.seed(size)
            outcomes.append(attempt(function, [x.copy() for x in arrays]))
        assert type(outcomes[0]) is type(outcomes[1]), size
        for expected, seen in zip(*outcomes, strict=True) if type(outcomes[0]) is list else ():
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(seen, expected, 0, 30 * case.tolerance * scale, strict=True)


def test_a_dry_run_that_gives_another_plain_result_is_dropped(monkeypatch):
    monkeypatch.setattr(TracedSize, "__neg__", TracedSize.__pos__)
    f = sg.static_graph(lambda x: (F.sin(x), -len(x)))
    assert [f(rows(size))[1] for size in WARM_UP] == [-size for size in WARM_UP]
    assert f.decoration.resizing.obstacle == "it gives other values on traced sizes"
