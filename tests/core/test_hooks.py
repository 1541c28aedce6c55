"""Hooks around functions and links."""

import io
import threading

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import function_hooks, link_hooks
from tests.core.test_user_functions import SinCos

X = np.array([[0.5, -1.0, 2.0]], np.float32)


class FunctionLog(sg.FunctionHook):
    def __init__(self):
        self.events = []

    def forward_preprocess(self, function, in_data):
        self.events.append((function.label, float(in_data[0].sum())))

    def backward_postprocess(self, function, in_data, out_grad):
        self.events.append((f"{function.label}'", float(out_grad[0].sum())))


class LinkLog(sg.LinkHook):
    def __init__(self):
        self.events = []

    def added(self, link):
        self.events.append("added")

    def forward_postprocess(self, args):
        self.events.append((type(args.link).__name__, args.out.shape))


def test_a_function_hook_sees_both_passes_of_its_own_thread():
    with FunctionLog() as log:
        y = SinCos().apply((-sg.Variable(X),))[0]
        y.grad = np.ones_like(X)
        y.backward()
        other = threading.Thread(target=F.exp, args=(X,))
        other.start()
        other.join()
        with pytest.raises(KeyError):
            FunctionLog().__enter__()
    F.exp(X)
    last = ("Negative'", pytest.approx(np.cos(X).sum()))
    assert log.events[:2] == [("Negative", 1.5), ("SinCos", -1.5)]
    assert log.events[-2:] == [("SinCos'", 3), last]
    assert "Exp" not in dict(log.events)


def test_a_hook_on_one_function_sees_only_that():
    function, log = SinCos(), FunctionLog()
    function.add_hook(log)
    F.sum(function.apply((sg.Variable(X),))[0]).backward()
    assert log.events == [("SinCos", 1.5), ("SinCos'", 3)]


def test_link_hooks_come_and_go():
    link, log = L.Linear(3, 2), LinkLog()
    link.add_hook(log, "log")(X)
    with pytest.raises(KeyError):
        link.add_hook(log, "log")
    clone = link.copy()
    link.delete_hook("log")
    link(X)
    clone(X)
    with log:
        sg.Sequential(link)(X)
    called = ("Linear", (1, 2))
    assert log.events == ["added", called, called, "added", called, ("Sequential", (1, 2))]


def test_hooks_run_at_every_decorated_call_even_after_it_replays():
    link = L.Linear(3, 2)
    call = sg.static_graph(lambda x: link(x))
    for _ in range(3):
        call(X)
    with FunctionLog() as functions:
        call(X), call(X), call(X)
    with LinkLog() as entered:
        call(X), call(X), call(X)
    call(X)
    link.add_hook(own := LinkLog())
    call(X), call(X), call(X)
    assert functions.events == [("Linear", 1.5)] * 3
    assert entered.events == own.events == ["added", *[("Linear", (1, 2))] * 3]


def test_a_failed_call_puts_the_real_weight_back():
    link = L.Linear(3, 2).add_hook(link_hooks.SpectralNormalization(use_gamma=True))
    weight = link.W
    with pytest.raises(sg.utils.type_check.InvalidType):
        link(X.T)
    assert link.W is weight
    link.delete_hook("SpectralNormalization")
    assert [path for path, _ in link.namedparams()] == ["/W", "/b"]
    assert not hasattr(link, "W_u")


def test_timers_count_calls_and_nested_time_once():
    with function_hooks.TimerHook() as functions, link_hooks.TimerHook() as links:
        F.sum(sg.Sequential(L.Linear(3), L.Linear(2))(X)).backward()
    assert functions.summary()["Linear"]["occurrence"] == 4
    assert links.total_time() == links.summary()["Sequential"]["elapsed_time"]
    links.print_report("us", report := io.StringIO())
    rows = [line.split() for line in report.getvalue().splitlines()]
    assert [(row[0], row[1][-2:], row[2]) for row in rows[1:]] == [
        ("Linear", "us", "2"),
        ("Sequential", "us", "1"),
    ]


def test_print_hook_prints_statistics():
    with function_hooks.PrintHook(file=(text := io.StringIO())):
        F.exp(X)
    assert (
        text.getvalue() == "function\tExp\ninput data\n- f32[1,3] mean=0.50000000, std=1.22474487\n"
    )
