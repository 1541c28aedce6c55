"""Replays for sizes that were never seen: they give what Python would, or Python runs."""

import contextlib
import io
import math
import os
import random
import threading

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.capture.resizing import policy
from staticgraph.capture.tracing import aliasing
from staticgraph.ir import ops
from staticgraph.ir.movement import Reshape, Slice, Transpose
from staticgraph.ir.spec import Spec
from staticgraph.ir.traced_sizes import Escaped, SizeProgram, value_among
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


TABLE = sg.Variable(rows(25))
RESIZED = {
    "scalars": lambda x: F.sin(x) * len(x) / (x.size + 1) + len(x) ** 0.5,
    "a branch": lambda x: F.sin(x) if len(x) % 7 else F.cos(x),
    "a branch within one operand": lambda x: F.sin(x) * (2 if len(x) < 60 else 3),
    "slices": lambda x: F.sin(x)[:20][len(x) // 4 :][::-1],
    "the last row": lambda x: F.sin(x)[-1] + F.sin(x)[len(x) - 2],
    "a table that runs out": lambda x: F.sin(x) + TABLE[: len(x)],
    "views": lambda x: F.reshape(F.sin(x).T, (2, -1))[:, 1:],
    "sizes as results": lambda x: (F.sin(x), x.shape, {"half": len(x) / 2}, round(len(x) / 3)),
    "a division by zero": lambda x: F.sin(x) * (1 / (len(x) - 13)),
    "an unused division by zero": lambda x: (1 // (len(x) - 13), F.sin(x))[1],
    "a reshape that may not fit": lambda x: F.reshape(F.sin(x), (-1, 4 + 3 * (len(x) == 19))),
    "an error": raising,
    "arrays": lambda x: F.sin(np.zeros_like(x) + x * max(len(x), 20)),
    "an integer that overflows": lambda x: (F.sin(x), (x > 0).astype(np.int8) * len(x)),
}
FOLLOWED = {
    "a new array": lambda x: F.sin(x) + np.ones(x.shape, np.float32),
    "a list's item": lambda x: F.sin(x) * ([1] * 60 + [2] * 300)[len(x)],
    "a dictionary": lambda x: F.sin(x) * {64: 2}.get(len(x), 1),
    "a set": lambda x: F.sin(x) * (1 + (len(x) in {13, 64})),
    "text": lambda x: F.sin(x) * len(f"{len(x)}"),
    "a C function": lambda x: F.sin(x) * math.log1p(len(x)),
    "a method of int": lambda x: F.sin(x) * len(x).bit_length(),
    "a NumPy scalar": lambda x: F.sin(x) * (np.float32(len(x)) > 60),
    "a complex number": lambda x: F.sin(x) * (1 + (len(x) == 64 + 0j)),
    "strides": lambda x: F.sin(x) * (1 + (x.T.copy().strides[0] > 200)),
    "a type": lambda x, n=0: (n := len(x)) and F.sin(x) * (1 + (n.__class__ is int and n > 60)),
}


@pytest.mark.filterwarnings("ignore::staticgraph.FallbackWarning")
@pytest.mark.parametrize("name", [*RESIZED, *FOLLOWED])
def test_what_python_does_with_a_size_stays_right(name):
    assert (skipped(compared((RESIZED | FOLLOWED)[name])) > 5) == (name in RESIZED)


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
        y = link(xs[0]) + np.ones(xs[0].shape, np.float32)
        link.mode, scratch[0] = "idle", 0
        stack.pop()
        return y

    f = sg.static_graph(forward)
    for size in WARM_UP:
        f(xs := [x := rows(size)])
        assert (link.mode, stack, scratch[0], xs[0] is x) == ("idle", [0], 0, True)
        assert "len" not in globals()
    sg.explain(f, file=(text := io.StringIO()))
    assert "for each new shape: it gives a size to code that needs a plain" in text.getvalue()


@pytest.mark.parametrize("guard", ["try", "suppress"])
def test_no_handler_ever_sees_a_dry_run_stop(guard):
    log = []

    def trying(x):
        try:
            return F.sin(x) + np.ones(x.shape, np.float32)
        except BaseException:
            log.append(1)

    def suppressing(x):
        with contextlib.suppress(BaseException):
            return F.sin(x) + np.ones(x.shape, np.float32)
        log.append(1)

    compared(trying if guard == "try" else suppressing)
    assert not log


def test_a_container_that_another_thread_may_use_is_not_rolled_back():
    shared, done = [1.0], threading.Event()
    thread = threading.Thread(target=lambda: done.wait())
    thread.start()
    try:
        f = compared(lambda x: [].append(x) or F.sin(x) * shared[0])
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
