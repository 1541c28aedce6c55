"""The self-test passes here, and an interpreter that fails it still gives right results."""

import io
import sys
import weakref

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.capture import cpython
from tests.capture import cases_aliasing, cases_calls, cases_real_arrays, cases_state
from tests.capture.kit import assert_same, mlp, train, training_step
from tests.capture.test_hazards import observe


@pytest.fixture
def patch():
    with pytest.MonkeyPatch.context() as patch:
        cpython.is_as_assumed.cache_clear()
        yield patch
    cpython.is_as_assumed.cache_clear()


@pytest.fixture
def _unknown_python(patch):
    patch.setattr(cpython, "SELF_TESTS", [lambda: False])


@pytest.mark.parametrize("check", cpython.SELF_TESTS)
def test_this_interpreter_is_as_assumed(check):
    assert check()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("NEWEST", (3, 10)),
        ("holders", lambda container, key: sys.getrefcount(container[key]) - 2),
        ("_VERSION_TAG", 0),
        ("_ROLES", {}),
        ("replace_locals", lambda frame, replacement: None),
        ("error_state", lambda: None),
        ("instructions", None),
    ],
)
def test_a_wrong_assumption_is_noticed(patch, name, value):
    patch.setattr(cpython, name, value)
    assert not cpython.is_as_assumed()


@pytest.mark.usefixtures("_unknown_python")
def test_an_unknown_python_is_followed_and_says_so():
    seen = []
    for jit in (lambda f: f, sg.static_graph):
        np.random.seed(0)
        model = mlp(sg)()
        step = training_step(sg, jit, model, sg.optimizers.Adam())
        seen.append(train(step, model, 6))
    assert_same(*seen)
    counts = sg.stats(step)
    assert counts.followed == counts.replays > 0 == counts.fallbacks
    sg.explain(step, file=(text := io.StringIO()))
    assert "this interpreter is not one" in text.getvalue()


@pytest.mark.usefixtures("_unknown_python")
def test_an_unknown_python_reuses_no_result(patch):
    patch.setattr(cpython, "holders", lambda container, key: 1)  # As if nobody held anything.
    f = sg.static_graph(lambda x: sg.functions.identity(x) * 2)
    results = [f(np.full(3, float(k))).array for k in range(6)]
    assert [y[0] for y in results] == [0, 2, 4, 6, 8, 10]
    dropped = weakref.ref(f(np.ones(3)).array)
    assert dropped() is None


@pytest.mark.usefixtures("_unknown_python")
@pytest.mark.parametrize(
    ("module", "name"),
    [
        (cases_state, "batchnorm_running_statistics"),
        (cases_calls, "lstm_truncated_backprop"),
        (cases_aliasing, "parameter_read_through_an_alias"),
        (cases_real_arrays, "exact_types_are_asked"),
        (cases_real_arrays, "layer_runs_in_another_thread"),
    ],
)
def test_an_unknown_python_survives_hazards(module, name):
    assert_same(observe(module, name, lambda f: f)[0], observe(module, name, sg.static_graph)[0])
