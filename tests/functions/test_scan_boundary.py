"""Nothing that a program does to a loop's operands or results tells whether it was compiled."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.support.tree import leaves


def cell(w):
    return lambda h, x: (F.tanh(h * w + x), h * w)


def overwrites_a_carry_that_never_changed(w, x):
    first = x[0] * 1
    F.scan(lambda h, x: (h, x * 2), first, x)[0].array += 1
    return first


def overwrites_the_row_that_was_carried_last(w, x):
    last = F.scan(lambda h, x: (x, h * 2), x[0], x)[0]
    x.array *= 2
    return last


def overwrites_one_of_two_equal_carries(w, x):
    one, other = F.scan(lambda h, x: ((h[0] + x,) * 2, None), (w, w), x)[0]
    one.array += 1
    return other


def overwrites_init_before_backward(w, x):
    first = x[0] * 1
    loss = F.sum(F.scan(cell(w), first, x)[1])
    first.array *= 2
    loss.backward()


def overwrites_carried_rows_before_backward(w, x):
    loss = F.sum(F.scan(lambda h, x: (x, h * w), x[0] * 1, x)[1])
    x.array *= 2
    loss.backward()


def overwrites_the_last_carry_before_backward(w, x):
    last = F.scan(cell(w), x[0], x)[0]
    loss = F.sum(last)
    last.array *= 0
    loss.backward()


def replaces_arrays_before_backward(w, x):
    u = sg.Variable(w.array + 1, requires_grad=False)
    loss = F.sum(F.scan(lambda h, x: (F.tanh(h * w * u) * x, h * w[::-1] * u[::-1]), x[0], x)[1])
    for each in (w, u, x):
        each.array = each.array * 2
    loss.backward()


def adds_to_a_computed_gradient(w, x):
    w.grad = w.array * 2

    def body(h, x):
        w.grad[:] += x.array
        return h + x, None

    return F.scan(body, x[0], x)


def differentiates_one_result_by_another(w, x):
    last, ys = F.scan(lambda h, x: (F.tanh(h * w + x),) * 2, x[0], x)
    return sg.grad([F.sum(ys)], [last])


def unchains_another_result(w, x):
    last, ys = F.scan(cell(w), x[0], x)
    last.unchain_backward()
    F.sum(ys).backward()


def runs_backward_in_each_step(w, x):
    def body(_, x):
        w.cleargrad()
        F.sum(F.sin(w * x)).backward()
        return None, w.grad

    return F.scan(body, None, x.array)


def assert_same(found, expected):
    for a, b in zip(leaves(found), leaves(expected), strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            arrays = [sg.as_variable(x).array for x in (a, b)]
            np.testing.assert_allclose(*arrays, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "program",
    [
        overwrites_a_carry_that_never_changed, overwrites_the_row_that_was_carried_last,
        overwrites_one_of_two_equal_carries, overwrites_init_before_backward,
        overwrites_carried_rows_before_backward, overwrites_the_last_carry_before_backward,
        differentiates_one_result_by_another, unchains_another_result, runs_backward_in_each_step,
        replaces_arrays_before_backward, adds_to_a_computed_gradient,
    ],
)  # fmt: skip
def test_decorated_is_as_eager(program):
    def outcome(function):
        w = sg.Parameter(np.array([0.5, -1, 2], np.float32))
        x = sg.Variable(np.linspace(-1, 1, 21, dtype=np.float32).reshape(7, 3))
        return function(w, x), w.grad, x.grad

    decorated = sg.static_graph(program)
    for _ in range(3):
        assert_same(outcome(decorated), outcome(program))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_sequence_that_has_ended_adds_nothing_to_a_gradient():
    rnn = L.NStepRNNReLU(1, 1, 2, 0, initialW=0.5)
    xs = [np.array([[1], [np.inf]], np.float32), np.ones((4, 1), np.float32)]

    def gradient(xs):
        rnn.cleargrads()
        F.sum(F.tanh(rnn(None, xs)[0])).backward()
        return rnn[0].w1.grad

    expected, decorated = gradient(xs), sg.static_graph(gradient)
    assert np.isfinite(expected).all()
    for _ in range(3):
        assert_same(decorated(xs), expected)


def test_a_first_state_may_be_overwritten_before_backward():
    rnn, xs = L.NStepRNNTanh(1, 1, 2, 0, initialW=0.5), [np.ones((3, 1), np.float32)]

    def gradient(xs, factor):
        rnn.cleargrads()
        first = np.ones((1, 1, 2), np.float32)
        loss = F.sum(rnn(first, xs)[0])
        first *= factor
        loss.backward()
        return rnn[0].w1.grad

    expected = gradient(xs, 1)
    for function in (gradient, sg.static_graph(gradient)):
        assert_same(function(xs, 5), expected)
