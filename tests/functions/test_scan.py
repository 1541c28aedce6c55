"""A scan gives what a Python loop gives, eager and decorated, and is one loop where it can be."""

import io

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.errors import ShapeError
from staticgraph.ir.scan import Scan, nested_nodes
from staticgraph.support.tree import leaves, map_leaves


def python_loop(body, init, xs=None, length=None, reverse=False, recompute=False):
    def wrapped(x):
        return x if x is None else sg.as_variable(x)

    carry, xs = map_leaves(wrapped, init), map_leaves(wrapped, xs)
    length = length or len(leaves(xs)[0])
    ys = [None] * length
    for t in range(length)[:: -1 if reverse else 1]:
        carry, ys[t] = body(carry, map_leaves(lambda x, t=t: x if x is None else x[t], xs))
    columns = iter(zip(*map(leaves, ys), strict=True))
    return carry, map_leaves(lambda y: (c := next(columns)) and y is not None and F.stack(c), ys[0])


class Model(sg.Chain):
    def __init__(self):
        super().__init__(
            on_x=L.Linear(3, 4), on_h=L.Linear(4, 4), out=L.Linear(4, 5), embed=L.EmbedID(5, 3),
            norm=L.BatchNormalization(4), lazy=L.Linear(4),
        )  # fmt: skip
        self.add_persistent("cache", np.zeros((5, 4), sg.get_dtype()))

    def cell(self, h, x):
        h = F.tanh(self.on_x(x) + self.on_h(h))
        return h, h

    def forward(self, h, given):
        self.cache[given[1].array] = h.array
        return self.cell(h + self.cache.sum(0), given[0])


def zeros(x):
    return np.zeros((x.shape[1], 4), x.dtype)


def recurrent(scan, m, x, ids):
    return scan(m.cell, zeros(x), x)


def last_state_alone(scan, m, x, ids):
    return scan(m.cell, zeros(x), x, reverse=True)[0]


def nested_values(scan, m, x, ids):
    def body(state, given):
        h = m.cell(state["h"], given[0] + m.embed(given[1]))[0]
        losses = {"loss": F.softmax_cross_entropy(m.out(h), given[1]), "none": None}
        return {"h": h, "c": state["c"] * 0.5 + h}, (losses, m.out(state["c"]))

    return scan(body, {"h": zeros(x), "c": zeros(x)}, (x, ids))


def closes_over_variables(scan, m, x, ids):
    context, weight = m.on_x(F.mean(x, 0)), m.on_h.W.T

    def body(h, _):
        scaled = m.on_h.W / F.sqrt(F.sum(m.on_h.W**2))
        return F.tanh(h @ weight + context) + F.linear(h, scaled) * np.ones(4, x.dtype), None

    return scan(body, context, length=len(x))[0]


def draws_random_numbers(scan, m, x, ids):
    first = F.dropout(m.on_x(x[0]))
    h, ys = scan(lambda h, x: m.cell(F.dropout(h, 0.3), x), first, x)
    return F.dropout(h), ys


def updates_statistics(scan, m, x, ids):
    return scan(lambda h, x: m.cell(m.norm(h + m.on_x(x)), x), zeros(x), x)


def initializes_a_link(scan, m, x, ids):
    return scan(lambda h, x: m.cell(m.lazy(h), x), zeros(x), x)


def cuts_gradients(scan, m, x, ids):
    def body(h, x):
        with sg.no_backprop_mode():
            gate = F.sigmoid(m.on_h(h))
        new = m.cell(h, x)[0] * gate + sg.Variable(h.array) * 0.1
        return new, new * h.array

    return scan(body, zeros(x), x)


def feeds_its_choice_back(scan, m, x, ids):
    def body(carry, _):
        h = m.cell(carry[0], m.embed(carry[1]))[0]
        return (h, F.argmax(m.out(h), 1)), h

    return scan(body, (m.on_x(x[0]), ids[0]), length=len(x))


def swaps_carries(scan, m, x, ids):
    start = m.on_x(x[0]), m.embed(ids[0]) @ m.on_x.W.T
    return scan(lambda c, x: ((c[1], m.cell(c[0], x)[0]), None), start, x)[0][0]


def drops_an_infinite_last_carry(scan, m, x, ids):
    steps = np.arange(len(x), dtype=x.dtype)[::-1].copy()
    start = F.exp(m.on_x(x[0]))
    return scan(lambda h, t: (F.sqrt(h * F.broadcast_to(t, h.shape)), h), start, steps)[1]


def has_no_carry(scan, m, x, ids):
    return scan(lambda _, x: (None, F.softmax(m.on_x(x))), None, x)[1]


def holds_a_scan(scan, m, x, ids):
    def body(h, row):
        h, ys = scan(lambda h, _: m.cell(h, row), h, length=3)
        return h, F.sum(ys, 0)

    return scan(body, zeros(x), x)


def recomputes(scan, m, x, ids):
    return scan(lambda h, x: m.cell(F.dropout(h, 0.2), x), zeros(x), x, recompute=True)


def has_no_kernel(scan, m, x, ids):
    return scan(lambda h, x: m.cell(F.erfc(h), x), zeros(x), x)


def fills_a_cache(scan, m, x, ids):
    return scan(m, zeros(x), (x, ids))


ROLLED = [
    recurrent, last_state_alone, nested_values, closes_over_variables, draws_random_numbers,
    updates_statistics, initializes_a_link, cuts_gradients, feeds_its_choice_back, swaps_carries,
    drops_an_infinite_last_carry, has_no_carry, holds_a_scan, recomputes, has_no_kernel,
    fills_a_cache,
]  # fmt: skip


def counts_in_python(scan, m, x, ids):
    count = 0

    def body(h, x):
        nonlocal count
        count += 1
        return m.cell(h * (0.5 if count > 4 else 1), x)

    return scan(body, zeros(x), x)


def appends_to_a_list(scan, m, x, ids):
    seen = []
    scan(lambda h, x: seen.append(h) or m.cell(h, x), zeros(x), x)
    return seen


def counts_in_an_array(scan, m, x, ids):
    count = np.zeros(1)

    def body(h, x):
        count[0] += 1
        return m.cell(h * float(count[0] > 4), x)

    return scan(body, zeros(x), x)


def adds_to_a_pending_array(scan, m, x, ids):
    total = m.on_x(x[0]).array

    def body(h, x):
        np.add(total, h.array, out=total)
        return m.cell(h, x)

    return scan(body, zeros(x), x), total


def takes_from_an_iterator(scan, m, x, ids):
    scales = iter([1.0] * 4 + [2.0] * 100)
    return scan(lambda h, x: m.cell(h * next(scales), x), zeros(x), x)


def draws_with_numpy(scan, m, x, ids):
    return scan(lambda h, x: m.cell(h * float(np.random.rand() < 0.9), x), zeros(x), x)


def sets_an_attribute(scan, m, x, ids):
    m.count = 0

    def body(h, x):
        setattr(m, "count", getattr(m, "count") + 1)  # noqa: B009, B010
        return m.cell(h * (m.count < 5), x)

    return scan(body, zeros(x), x)


def branches_on_a_value(scan, m, x, ids):
    return scan(lambda h, x: m.cell(h if x.array.sum() > 0 else -h, x), zeros(x), x)


def differs_at_first(scan, m, x, ids):
    return scan(lambda h, x: m.cell(h if h.requires_grad else h + 1, x), zeros(x), x)


UNROLLED = [
    counts_in_python, appends_to_a_list, counts_in_an_array, adds_to_a_pending_array,
    takes_from_an_iterator, draws_with_numpy, sets_an_attribute, branches_on_a_value,
    differs_at_first,
]  # fmt: skip


def total(results):
    floats = [x for x in leaves(results) if isinstance(x, sg.Variable) and x.dtype.kind == "f"]
    return sum(F.sum(F.sin(x) * (1 + number)) for number, x in enumerate(floats))


def arrays(tree):
    return [
        np.array(getattr(x, "array", x)) for x in leaves(tree) if x is not None and x is not False
    ]


def outcome(program, scan, jit, mode, shapes):
    """Return all that some calls give and leave behind, and the function that made them."""
    np.random.seed(0)
    sg.seed(0)
    with sg.using_config("dtype", np.float64):
        model = Model()

        def function(x, ids):
            loss = total(results := program(scan, model, x, ids))
            for _ in range({"second": 1, "third": 2}.get(mode, 0)):
                found = sg.grad([loss], [x, model.on_x.W], enable_double_backprop=True)
                loss = total(found)
            if mode != "outside":
                loss.backward()
            return results, loss

        function, seen, rng = jit(function), [], np.random.default_rng(0)
        for shape in shapes:
            x = sg.Variable(rng.standard_normal((*shape, 3)))
            model.cleargrads()
            results, loss = function(x, rng.integers(0, 5, shape, np.int32))
            if mode == "outside":
                model.on_h.W.array *= 0.9  # The backward pass reads the weights as they are then.
                loss.backward()
            gradients = [x.grad, *[p.grad for _, p in sorted(model.namedparams())]]
            seen.append(
                (
                    arrays([results, loss, gradients, model.norm.avg_mean]),
                    [g is None for g in gradients],
                )
            )
    return seen, function


def scans_in(function):
    codes = function.decoration.cache.codes()
    return [[x for x in nested_nodes(code.graph) if isinstance(x.op, Scan)] for code in codes]


def compare(program, mode, shapes=((6, 2),) * 4):
    expected, _ = outcome(program, python_loop, lambda f: f, mode, shapes)
    for jit in (lambda f: f, sg.static_graph):
        seen, function = outcome(program, F.scan, jit, mode, shapes)
        for (ours, missing), (theirs, lacking) in zip(seen, expected, strict=True):
            assert missing == lacking
            for a, b in zip(ours, theirs, strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-9, equal_nan=False, strict=True)
    assert sg.stats(function).fallbacks == 0
    return function


@pytest.mark.parametrize("program", ROLLED)
def test_a_pure_body_is_recorded_as_one_loop(program):
    function = compare(program, "inside")
    assert all(scans_in(function)) and not function.decoration.unrolled
    assert sg.stats(function).replays > sg.stats(function).followed


@pytest.mark.parametrize("program", UNROLLED)
def test_a_body_that_depends_on_the_step_is_unrolled(program):
    function = compare(program, "inside", [(6, 2)] * 3)
    sg.explain(function, text := io.StringIO())
    assert not any(scans_in(function)) and "ran each step of the scan at test_" in text.getvalue()


@pytest.mark.parametrize(
    ("program", "mode"),
    [
        (nested_values, "outside"), (closes_over_variables, "outside"), (recomputes, "outside"),
        (recurrent, "third"), (closes_over_variables, "second"), (holds_a_scan, "second"),
        (recomputes, "second"),
    ],
)  # fmt: skip
def test_gradients_after_the_call_and_of_higher_order(program, mode):
    assert not compare(program, mode).decoration.unrolled


@pytest.mark.parametrize("program", [nested_values, draws_random_numbers, closes_over_variables])
def test_one_schedule_serves_all_lengths(program):
    shapes = [(6, 2), (9, 3), (4, 7), (30, 5), (3, 3), (2, 6), (17, 2), (12, 12)]
    assert sg.stats(compare(program, "inside", shapes)).traces <= 3


@pytest.mark.parametrize("program", [nested_values, feeds_its_choice_back])
def test_a_bad_index_raises_and_changes_nothing(program):
    model = Model()
    optimizer = sg.optimizers.SGD().setup(model)

    @sg.static_graph
    def step(x, ids):
        model.cleargrads()
        total(program(F.scan, model, x, ids)).backward()
        optimizer.update()

    x, ids = np.ones((8, 2, 3), np.float32), np.zeros((8, 2), np.int32)
    for _ in range(4):
        step(x, ids)
    before, ids[0 if program is feeds_its_choice_back else 6] = model.on_h.W.array.copy(), 5
    with pytest.raises(IndexError, match="5 is out of range"):
        step(x, ids)
    np.testing.assert_array_equal(model.on_h.W.array, before)


def test_a_hook_sees_a_backward_pass_after_the_call():
    model, x = Model(), np.ones((5, 2, 3), np.float32)
    gradients, plain = [], lambda x: total(recurrent(F.scan, model, x, None))
    for function in (plain, sg.static_graph(plain)):
        model.cleargrads()
        loss = function(x)
        with sg.function_hooks.TimerHook():
            loss.backward()
        gradients.append(model.on_h.W.grad)
    np.testing.assert_allclose(*gradients, 1e-4, 1e-5)


def test_numbers_and_short_scans():
    def sums(xs):
        return F.scan(lambda total, x: (total + x, total), 0.0, xs)

    for function in (sums, sg.static_graph(sums)):
        for length in (5, 1, 2):
            last, ys = function(xs := np.arange(1.0, length + 1))
            assert last.item() == xs.sum() and ys.array.tolist() == (xs.cumsum() - xs).tolist()
        assert function(np.zeros(0))[1] is None


def test_a_dictionary_may_come_back_in_another_order():
    last, _ = F.scan(
        lambda c, _: ({"b": c["b"] + 1, "a": c["a"]}, None), {"a": 0, "b": 0}, length=3
    )
    assert {key: value.item() for key, value in last.items()} == {"a": 0, "b": 3}


ONES = np.ones((3, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.scan(None, ONES, ONES), TypeError, "function first"),
        (lambda: F.scan(lambda c, x: c, ONES, ONES), TypeError, "returns a pair"),
        (lambda: F.scan(lambda c, x: (c, x), "text", ONES), TypeError, "it has a str"),
        (lambda: F.scan(lambda c, x: (c, x), ONES), ShapeError, "one number of steps"),
        (lambda: F.scan(lambda c, x: (c, x), ONES, ONES, 4), ShapeError, "length is 4"),
        (lambda: F.scan(lambda c, x: (c, x), ONES, (ONES, ONES.T)), ShapeError, r"f32\[2,3\]"),
        (lambda: F.scan(lambda c, x: (x, x), ONES, ONES), ShapeError, r"returned f32\[2\]"),
        (lambda: F.scan(lambda c, x: ((c,), x), ONES, ONES), ShapeError, "keeps its nesting"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
