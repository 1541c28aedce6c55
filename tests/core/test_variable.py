import copy

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F


def variable(*values):
    return sg.Variable(np.array(values, np.float32))


def test_backward_adds_to_leaves_and_clears_the_rest():
    x = variable(1, 2)
    hidden = x * x
    loss = F.sum(hidden)
    loss.backward()
    assert hidden.grad is None and loss.grad is None
    loss.backward(retain_grad=True)
    assert x.grad.tolist() == [4, 8] and hidden.grad.tolist() == [1, 1]


def test_only_one_number_seeds_its_own_gradient():
    with pytest.raises(ValueError, match="no gradient to start from"):
        (variable(1, 2) * 2).backward()


def test_gradients_share_no_memory():
    a, b = variable(1), variable(2)
    (a + b).backward()
    a.grad += 1
    assert b.grad.tolist() == [1]


def test_second_derivative():
    x = variable(3)
    (slope,) = sg.grad([x * x * x], [x], enable_double_backprop=True)
    slope.backward()
    assert (slope.item(), x.grad.tolist()) == (27, [18])


def test_unchain_backward_cuts_all_that_is_behind():
    x = variable(1)
    hidden = x * 2
    y, other = hidden * 3, hidden * 4
    y.unchain_backward()
    other.backward()
    assert y.creator is None and x.grad is None and hidden.grad.tolist() == [4]


def test_operands_take_the_variables_dtype_but_variables_must_agree():
    x = variable(1)
    assert (np.ones(1) + x * np.float64(2)).dtype == np.float32
    with pytest.raises(sg.utils.type_check.InvalidType, match="test_variable.py"):
        x + sg.Variable(np.ones(1))


@pytest.mark.parametrize("misuse", [hash, lambda x: x < None, lambda x: sg.Variable([1])])
def test_misuse_is_a_type_error(misuse):
    with pytest.raises(TypeError):
        misuse(variable(1))


def test_a_copy_has_no_history():
    assert copy.deepcopy(variable(1) * 2).creator is None


def test_printing_separates_elements_as_numpy_does():
    x = sg.Variable(np.ones(2), name="w")
    assert (str(x), repr(x)) == ("variable w([1. 1.])", "variable w([1., 1.])")


def test_debug_print_and_node_give_the_gradient():
    x = sg.Variable(np.array([1.0, 3.0]), name="x", grad=np.array([4.0, 4.0]))
    assert x.node.grad is x.grad and x.node.name == "x"
    assert x.debug_print().splitlines()[-2:] == [
        "- statistics: mean=2.00000000, std=1.00000000",
        "- grad: mean=4.00000000, std=0.00000000",
    ]
