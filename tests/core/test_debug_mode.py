"""Chainer 7.8.1 raises RuntimeError for each of `FAULTY` too, and for none of `SOUND`."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.capture.export import capture_graph
from tests.functions import table

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def debug(on=True):
    return sg.using_config("debug", on)


def variable(*values):
    return sg.Variable(np.float32(values))


class Spoiling(sg.FunctionNode):
    def forward(self, inputs):
        return (inputs[0].copy(),)

    def backward(self, indexes, gys):
        return (np.full(gys[0].shape, np.nan, np.float32),)


class OldSpoiling(sg.Function):
    def forward(self, inputs):
        return (inputs[0].copy(),)

    def backward(self, inputs, gys):
        return (gys[0] * np.nan,)


# Each is called on a zero, and differentiated.
FAULTY = {
    "domain": (lambda x: F.log(x - 1), "forward computation of Log"),
    "data": (lambda x: x + np.float32([np.nan]), "(?s)forward computation of Add.*given a NaN"),
    "slope": (lambda x: F.sqrt(x) * 0, "NaN appeared"),
    "opposite slopes": (lambda x: F.sqrt(x) - F.sqrt(x), "NaN appeared"),
    "node": (lambda x: Spoiling().apply((x,))[0], "backward computation of Spoiling"),
    "function": (lambda x: OldSpoiling()(x), "NaN appeared"),
}
SOUND = {
    "infinite value": F.log,
    "infinite slope": F.sqrt,
    "masked score": lambda x: F.softmax_cross_entropy(
        F.concat([x, variable(-np.inf)], 0)[None], np.int32([0])
    ),
}
PASSES = {
    "backward": lambda y, x: y.backward(),
    "grad": lambda y, x: sg.grad([y], [x]),
    "double": lambda y, x: y.backward(enable_double_backprop=True),
}


def as_steps(function, differentiate):
    """Return the step undecorated, decorated whole, and with its forward pass decorated."""

    def step_of(forward):
        return lambda x: differentiate(F.sum(forward(x)), x)

    return step_of(function), sg.static_graph(step_of(function)), step_of(sg.static_graph(function))


@pytest.mark.parametrize("differentiate", PASSES.values(), ids=PASSES)
@pytest.mark.parametrize(("function", "message"), FAULTY.values(), ids=FAULTY)
def test_nan_raises_only_in_debug_mode(function, message, differentiate):
    messages = set()
    for step in as_steps(function, differentiate):
        for _ in range(3):  # Until it replays.
            step(variable(0))
        with debug(), pytest.raises(RuntimeError, match=message) as caught:
            step(variable(0))
        messages.add(str(caught.value))
    assert len(messages) == 1


@pytest.mark.parametrize("function", SOUND.values(), ids=SOUND)
def test_infinities_pass(function):
    for step in as_steps(function, PASSES["backward"]):
        with debug():
            step(x := variable(0))
        assert not np.isnan(x.grad)


def test_no_function_raises_on_ordinary_arguments():
    for case in table.all_cases():
        values = case.variables(case.draw())
        counts_back = case.function in (F.embed_id, F.select_item) and "ignore" not in case.key
        if counts_back and any(x.dtype.kind == "i" and x.min() < 0 for x in values):
            continue
        if not any(np.isnan(y.array).any() for y in case.run(*values)):
            with debug():
                case.differentiate(values)


def test_a_backward_error_names_the_forward_line():
    with debug():
        root = F.sqrt(variable(0))
        with pytest.raises(RuntimeError, match=r"backward computation of Sqrt.\n +root = F.sqrt"):
            (root * 0).backward()
        (y,) = (broken := Spoiling()).apply((variable(0),))
        broken.backward = lambda *arguments: {}["key"]
        with pytest.raises(KeyError, match=r"(?s)Spoiling was applied here.*broken := "):
            y.backward()


def test_a_compiled_result_is_checked_when_backward_runs_in_debug_mode():
    forward = sg.static_graph(lambda x: F.sqrt(x) * 0)
    for _ in range(3):
        (y := forward(variable(0))).backward()
    with debug(), pytest.raises(RuntimeError, match="backward computation of Sqrt"):
        y.backward()


@pytest.mark.parametrize("function", [F.log, lambda x: F.sqrt(x + 1) * 0])
def test_debug_mode_may_begin_inside_a_decorated_call(function):
    @sg.static_graph
    def step(x):
        with debug():
            function(x).backward()

    for _ in range(4):
        step(variable(1))
    with pytest.raises(RuntimeError, match="NaN"):
        step(variable(-1))


def test_a_nan_left_from_an_earlier_pass_is_explained():
    layer = L.Linear(1, 1)
    layer.W.grad = np.float32([[np.nan]])
    with debug(), pytest.raises(RuntimeError, match="cleargrads"):
        F.sum(layer(np.ones((1, 1), np.float32))).backward()


def test_permutate_refuses_repeats():
    with debug():
        assert F.permutate(variable(1, 2), np.int32([1, 0])).array.tolist() == [2, 1]
        with pytest.raises(ValueError, match="repeated"):
            F.permutate(variable(1, 2), np.int32([1, 1]))


def test_a_graph_is_captured_for_export_as_usual():
    with debug():
        assert len(capture_graph(F.exp, variable(1)).graph.outputs) == 1
