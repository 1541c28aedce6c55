"""A backward pass is recorded without running its `vjp`s, which then run on symbolic sizes.

`STATICGRAPH_TEST_ROW_STEP=1` takes every row of the op table.
"""

import os

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.capture import cache
from staticgraph.functions.dense import Linear
from staticgraph.ir.families import instantiate
from staticgraph.ir.guesses import Guesses
from staticgraph.ir.interpreter import interpret
from tests.capture.kit import assert_same
from tests.compiler.test_changing_sizes import outcome, resized, takes
from tests.functions import table
from tests.functions.test_table import assert_close


def rows(count, width=3):
    return np.random.RandomState(count).randn(count, width).astype(np.float32)


@pytest.mark.filterwarnings("ignore::staticgraph.FallbackWarning")
@pytest.mark.parametrize(
    "case", table.all_cases()[:: int(os.environ.get("STATICGRAPH_TEST_ROW_STEP", 7))], ids=str
)
def test_a_gradient_from_two_examples_is_right_at_other_sizes(case, monkeypatch):
    """Families are interpreted here, since the kernels have tests of their own."""
    families, failures, gradient = {}, [], Guesses.gradient

    def run(call, trace, inputs, graph_break):
        (form, numbers), varying = trace.split(), range(len(call.scalars))
        graph, nodes = trace.graph_and_nodes(call.scalars, varying)
        scalars = cache.ScalarInputs(graph, call.scalars, tuple(varying)).arrays(call.scalars)
        examples, family = families.get(form, ([], None))
        if examples and (family is None or family.match(numbers) is None):
            family = cache._generalized(graph, examples, nodes)[0]
        families[form] = [*examples, numbers], family
        if family is not None:
            graph = instantiate(
                family.graph, dict(zip(family.symbols, family.match(numbers), strict=True))
            )
        return interpret(graph, [*inputs, *scalars])

    def noting_failures(*arguments):
        try:
            return gradient(*arguments)
        except (TypeError, ValueError) as error:
            failures.append(error)
            raise

    monkeypatch.setattr("staticgraph.capture.transaction.Call._run", run)
    monkeypatch.setattr("staticgraph.capture.budget.note_first_graph", lambda code, graph: None)
    monkeypatch.setattr(Guesses, "gradient", noting_failures)
    sizes = {n for source in case.inputs for n in source.shape if n > 1}
    free = [n for n in sorted(sizes) if takes(resized(case, {n: 2}))]
    rng = case.rng(0)
    for steps in [[2, 3], [4, 7], *[[None, 0, 1, 5, 14]] * 5]:
        changes = {n: steps[rng.randint(len(steps))] for n in free}
        changed = resized(case, {n: 1 - n if by is None else by for n, by in changes.items()})
        if takes(changed):
            assert_close(outcome(changed, sg.static_graph), outcome(changed), 50 * case.tolerance)
    assert not failures
    assert families or not case.gradients or not takes(case)


def test_a_new_size_runs_no_vjp(monkeypatch):
    w = sg.Variable(rows(4))

    @sg.static_graph
    def step(x):
        w.cleargrad()
        F.mean(F.tanh(F.linear(x, w))).backward()

    for count in 5, 8, 11:
        step(rows(count))
    step.__wrapped__(rows(19))
    expected = w.grad
    monkeypatch.setattr("staticgraph.support.patches.compare", lambda classes: None)  # No fallback.
    monkeypatch.setattr(Linear, "vjp", None)
    step(rows(19))
    np.testing.assert_allclose(w.grad, expected, 1e-5)


class Doubling(sg.FunctionNode):
    def forward(self, inputs):
        return (inputs[0] * 1,)

    def backward(self, indexes, gys):
        gys[0].array *= 2
        return gys


def overwrites_a_saved_input(x, h):
    y = h * h
    h.array[...] = 3
    return y


def replaces_a_saved_input(x, h):
    y = F.sin(h)
    h.array = h.array * 2
    return y


def overwrites_a_saved_result(x, h):
    y = F.tanh(h)
    y.array *= 0.5
    return y


def reads_halfway(x, h):
    y = F.tanh(h)
    return y * h if float(y.array.sum()) > -1e9 else y


def changes_a_gradient_that_two_inputs_share(x, h):
    return F.exp(F.sin(x) + Doubling().apply((F.cos(F.cos(h)),))[0])


@pytest.mark.parametrize(
    "body",
    [
        overwrites_a_saved_input,
        replaces_a_saved_input,
        overwrites_a_saved_result,
        reads_halfway,
        changes_a_gradient_that_two_inputs_share,
    ],
)
def test_backward_sees_what_it_sees_in_eager_mode(body):
    def step(array):
        x = sg.Variable(array)
        F.sum(body(x, F.cos(x))).backward()
        return x.grad

    decorated = sg.static_graph(step)
    for count in 2, 2, 2, 5, 7, 9:
        assert_same(decorated(rows(count)), step(rows(count)))
