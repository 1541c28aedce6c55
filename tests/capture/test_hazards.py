"""Each case runs undecorated and decorated, seeded alike, and must see the same things."""

import importlib
import random
import sys
import warnings

import numpy as np
import pytest

import staticgraph as sg
from tests.capture import (
    cases_aliasing,
    cases_calls,
    cases_objects,
    cases_python,
    cases_state,
    cases_tape,
)
from tests.capture.kit import MAY_FALL_BACK, MUST_REPLAY, assert_same

CASES = [
    (module, name)
    for module in (
        cases_state,
        cases_calls,
        cases_python,
        cases_objects,
        cases_aliasing,
        cases_tape,
    )
    for name, value in vars(module).items()
    if hasattr(value, "way")
]


def observe(module, name, jit):
    case = getattr(importlib.reload(module), name)  # Some cases change the module's globals.
    random.seed(0)
    np.random.seed(0)
    sg.seed(0)
    interval = sys.getswitchinterval()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            seen = [case(sg, jit), np.random.rand(), random.random()]
        finally:
            sys.setswitchinterval(interval)
    return seen, [w for w in caught if issubclass(w.category, sg.FallbackWarning)]


def check_case(module, name):
    decorated = []

    def jit(function):
        decorated.append(sg.static_graph(function))
        return decorated[-1]

    expected, _ = observe(module, name, lambda function: function)
    seen, fallback_warnings = observe(module, name, jit)
    assert_same(expected, seen)

    case, counts = getattr(module, name), [sg.stats(function) for function in decorated]
    traces, replays, followed, fallbacks = (
        sum(getattr(count, field) for count in counts)
        for field in ("traces", "replays", "followed", "fallbacks")
    )
    assert replays > 0
    assert traces <= (case.max_traces or traces)
    assert bool(fallbacks) == bool(fallback_warnings)
    assert case.way == MAY_FALL_BACK or not fallbacks
    assert all("tests" in warning.filename for warning in fallback_warnings)
    if case.way == MUST_REPLAY and sys.gettrace() is None:
        assert followed < replays, [function.decoration.why_followed() for function in decorated]


@pytest.mark.parametrize(("module", "name"), CASES, ids=[name for _, name in CASES])
def test_decorated_is_undecorated(module, name):
    check_case(module, name)
