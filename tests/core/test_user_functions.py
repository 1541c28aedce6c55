"""Functions that users write, and the checks that are made for them."""

import gc
import weakref

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import gradient_check
from staticgraph.computational_graph import build_computational_graph
from staticgraph.utils import type_check

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.3, -0.7]])


class SinCos(sg.FunctionNode):
    def forward_cpu(self, inputs):
        self.retain_outputs((0, 1))
        return np.sin(inputs[0]), np.cos(inputs[0])

    def backward(self, indexes, grad_outputs):
        sin, cos = self.get_retained_outputs()
        pairs = zip(grad_outputs, (cos, -sin), strict=True)
        return (sum(gy * slope for gy, slope in pairs if gy is not None),)


class Product(sg.Function):
    def check_type_forward(self, in_types):
        type_check.expect(in_types.size() == 2)
        a, b = in_types
        type_check.expect(
            a.dtype.kind == "f", a.ndim == 2, (a.shape[1] + 0) * 2 == type_check.prod(b.shape)
        )

    def forward(self, inputs):
        return (inputs[0] * inputs[1],)

    def backward(self, inputs, grad_outputs):
        return inputs[1] * grad_outputs[0], inputs[0] * grad_outputs[0]


def node(forward, backward=None):
    members = {
        "forward": lambda self, xs: forward(*xs),
        "backward": lambda self, i, gys: backward(*gys),
    }
    return type("Custom", (sg.FunctionNode,), members)()


def test_an_unused_retained_output_still_carries_a_second_derivative():
    x = sg.Variable(X)
    y = SinCos().apply((x,))[0]
    (slope,) = sg.grad([F.sum(y)], [x], enable_double_backprop=True)
    F.sum(slope).backward()
    np.testing.assert_allclose(x.grad, -np.sin(X))


def test_backward_may_return_only_the_gradients_asked_for():
    x = sg.Variable(X)
    F.sum(node(lambda a, b: (a * b,), lambda gy: (gy * X,)).apply((X, x))[0]).backward()
    np.testing.assert_array_equal(x.grad, X)


def test_an_old_style_function_is_the_creator_and_has_no_second_derivative():
    x, function = sg.Variable(X), Product()
    y = function(x, x)
    assert y.creator is function
    assert (function.inputs, function.rank, y.rank) == ((x.node, x.node), 0, 1)
    (slope,) = sg.grad([F.sum(y)], [x], enable_double_backprop=True)
    np.testing.assert_array_equal(slope.array, 2 * X)
    with pytest.raises(RuntimeError, match="Product has no second derivative"):
        F.sum(slope).backward()


def test_one_function_object_can_be_applied_twice():
    x, function = sg.Variable(X), Product()
    F.sum(function(function(x, x), x)).backward()
    np.testing.assert_allclose(x.grad, 3 * X**2)


def test_functions_are_freed_without_the_cycle_collector():
    gc.disable()
    try:
        y = Product()(SinCos().apply((X,))[0], X)
        references = [weakref.ref(y.creator), weakref.ref(y.creator.inputs[0].creator)]
        del y
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_nothing_is_kept_without_backprop():
    with sg.no_backprop_mode():
        assert SinCos().apply((sg.Variable(X),))[0].creator is None


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((X,), "Expect: in_types.size == 2\nActual: 1 != 2"),
        ((X[0], X), "Expect: in_types[0].ndim == 2\nActual: 1 != 2"),
        ((X, X[0]), "(in_types[0].shape[1] + 0) * 2 == prod(in_types[1].shape)\nActual: 6 != 3"),
    ],
)
def test_a_failed_type_check_quotes_its_condition(inputs, message):
    with pytest.raises(type_check.InvalidType, match="test_user_functions.py.*Product") as caught:
        Product()(*inputs)
    assert message in str(caught.value)


def test_wrong_results_are_refused():
    with pytest.raises(TypeError, match="force_array"):
        node(lambda x: (x.sum(),)).apply((X,))
    with pytest.raises(ValueError, match=r"returned f64\[3\] as the gradient of input 0"):
        F.sum(node(lambda x: (x,), lambda gy: (gy[0],)).apply((sg.Variable(X),))[0]).backward()
    with sg.using_config("debug", True), pytest.raises(RuntimeError, match="NaN"):
        node(lambda x: (x * np.nan,)).apply((X,))


def test_check_backward_tells_right_from_wrong():
    gradient_check.check_backward(Product(), (X, X + 1), X)
    with pytest.raises(AssertionError, match="backprop gives"):
        gradient_check.check_backward(
            lambda x: node(lambda x: (x * 2,), lambda gy: (gy,)).apply((x,)), X, X
        )


def test_check_backward_covers_parameters_and_puts_them_back():
    link, labels = sg.links.Linear(3, 2), np.array([0, 1], np.int32)
    weights, inputs = link.W.array, (X.astype(np.float32), labels)
    gradient_check.check_backward(
        lambda x, t: F.softmax_cross_entropy(link(x), t), inputs, None, (link.W, link.b), dtype="d"
    )
    assert link.W.array is weights
    with pytest.raises(AssertionError):
        gradient_check.check_backward(
            lambda x: x * link.W.array, inputs[0], inputs[0], link.W, dtype="d"
        )


def test_check_double_backward_tells_right_from_wrong():
    gradient_check.check_double_backward(lambda x: SinCos().apply((x,)), X, (X, X + 1), X)

    def square(x):  # Its gradient is right, but treats `x` as a constant.
        return node(lambda x: (x * x,), lambda gy: (gy * 2 * x.array,)).apply((x,))

    gradient_check.check_backward(square, X, X)
    with pytest.raises(AssertionError):
        gradient_check.check_double_backward(square, X, X, X)


def test_numerical_grad_finds_slopes_and_corners():
    x = X.copy()
    (gx,) = gradient_check.numerical_grad(
        lambda: (x**2,), (x,), (X,), detect_nondifferentiable=True
    )
    np.testing.assert_allclose(gx, 2 * X * X)
    np.testing.assert_array_equal(x, X)
    with pytest.raises(gradient_check.NondifferentiableError):
        gradient_check.numerical_grad(lambda: (abs(x - 2),), (x,), (X,), 1e-3, True)


def test_the_drawn_graph_keeps_names_as_text():
    x = sg.Variable(X, name='a"];\\')
    y = F.sum(Product()(x, x))
    text = build_computational_graph([y]).dump()
    assert r'label="a\"];\\: (2, 3), float64"' in text
    assert text.count("->") == 6
    functions_only = build_computational_graph([y], remove_variable=True).dump()
    assert (functions_only.count("->"), functions_only.count("label=")) == (2, 3)
