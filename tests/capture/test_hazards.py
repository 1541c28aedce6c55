"""Each case runs undecorated and decorated, seeded alike, and must see the same things."""

import importlib
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.core.link import decorations_of
from tests.capture import kit
from tests.capture.kit import MAY_FALL_BACK, MUST_REPLAY, assert_same

MODULES = [
    importlib.import_module(f"tests.capture.{path.stem}")
    for path in sorted(Path(__file__).parent.glob("cases_*.py"))
]
CASES = [(m, name) for m in MODULES for name, value in vars(m).items() if hasattr(value, "way")]


def observe(module, name, jit):
    case = getattr(importlib.reload(module), name)  # Some cases change the module's globals.
    random.seed(0)
    np.random.seed(0)
    kit.device.xp.random.seed(0)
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
    fallbacks = sum(count.fallbacks for count in counts)
    assert max(count.traces for count in counts) <= case.max_traces, counts
    assert bool(fallbacks) == bool(fallback_warnings)
    assert all("tests" in warning.filename for warning in fallback_warnings)
    if case.way != MAY_FALL_BACK:
        assert not fallbacks and any(count.replays for count in counts), counts
    if case.way == MUST_REPLAY and sys.gettrace() is None:
        causes = counts, [x.why_followed() for f in decorated for x in decorations_of(f)]
        assert all(x.followed <= (case.max_followed or x.replays / 2) for x in counts), causes
        assert any(x.followed < x.replays for x in counts), causes


@pytest.mark.parametrize(("module", "name"), CASES, ids=[name for _, name in CASES])
def test_decorated_is_undecorated(module, name):
    check_case(module, name)
