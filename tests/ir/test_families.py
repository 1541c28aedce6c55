"""Which traces a family takes, and how it is refined."""

import numpy as np
import pytest

from staticgraph.ir import Composite, Spec, interpret, operation, ops, trace
from staticgraph.ir.families import Unsupported, generalize, numbers_of, split_op
from staticgraph.ir.movement import Assemble, Reshape, Slice, Transpose


def traced(function, *shapes):
    return trace(function, *(Spec(shape, np.dtype("f4")) for shape in shapes))


def family_of(function, *examples):
    first, *others = (traced(function, *shapes) for shapes in examples)
    return generalize(first, map(numbers_of, others))


def test_a_form_holds_all_but_the_sizes():
    assert split_op(Reshape((3, 4)))[0] == split_op(Reshape((6, 2)))[0]
    assert split_op(Reshape((3, 4)))[0] != split_op(Reshape((12,)))[0]
    assert split_op(Slice((range(1, 9, 2),)))[1] == (1, 4)
    assert split_op(Slice((range(1, 9, 2),)))[0] != split_op(Slice((range(1, 5),)))[0]
    zeros = [split_op(Assemble((2,), ((range(1),),), fill))[0] for fill in (0.0, -0.0)]
    assert zeros[0] != zeros[1]
    assert split_op(Transpose((1, 0))) == (Transpose((1, 0)), ())


def test_sizes_that_must_agree_are_solved_for():
    def function(x, y):
        return ops.reshape(x, (-1, 8)) + y

    family = family_of(function, [(2, 3, 8), (6, 1)], [(5, 4, 8), (20, 1)])
    assert str(family) == "in0: f32[n0,n1,8], in1: f32[n0*n1,1]"
    later = traced(function, (7, 9, 8), (63, 1))
    assert family.match(numbers_of(later)) == (7, 9)
    assert str(family.at((7, 9))) == str(later)


def test_a_number_that_python_chose_is_compared_and_then_freed():
    def function(x):
        return ops.slice_axis(x, 0, 0, 20)

    family, longer = family_of(function, [(5,)], [(9,)]), numbers_of(traced(function, (30,)))
    assert family.match(longer) is None
    assert family.mismatch(longer) == "slice has the size 20, which had always been n0"
    family = family_of(function, [(5,)], [(9,)], [(30,)])
    for size in (0, 1, 20, 77):
        assert family.match(numbers_of(traced(function, (size,)))) == (size, min(size, 20))


def test_sizes_that_were_equal_by_chance_are_split():
    def function(x, y):
        return ops.sum(x) + ops.sum(y)

    examples = [[(3,), (3,)], [(4,), (4,)], [(5,), (2,)]]
    assert (
        family_of(function, *examples[:2]).match(numbers_of(traced(function, (5,), (2,)))) is None
    )
    assert str(family_of(function, *examples)) == "in0: f32[n0], in1: f32[n1]"


def test_a_broadcast_is_not_taken_for_an_agreement():
    def function(x):
        return ops.slice_axis(x, 0, 0, None, 2) + ops.slice_axis(x, 0, 1, None, 2)

    family = family_of(function, [(6,)], [(10,)])
    assert family.match(numbers_of(traced(function, (14,)))) is not None
    assert family.match(numbers_of(traced(function, (3,)))) is None
    with pytest.raises(Unsupported, match="add has no one form"):
        family_of(function, [(6,)], [(3,)])


@pytest.mark.parametrize("factor", [lambda n: n, lambda n: 1 / n, lambda n: -(n**0.5)])
def test_a_constant_may_change(factor):
    def function(x):
        return x * factor(x.shape[0])

    family, x = family_of(function, [(3,)], [(7,)]), np.ones(11, "f4")
    graph = family.at(family.match(numbers_of(traced(function, x.shape))))
    np.testing.assert_array_equal(interpret(graph, [x])[0], x * np.float32(factor(11)))


@operation
class OneIfEmpty(Composite):
    def expand(self, x):
        return ops.sum(x) + (0 in x.shape)


def test_a_composite_that_asks_about_emptiness_is_never_told_wrong():
    family = family_of(OneIfEmpty(), [(3,)], [(7,)])
    empty = numbers_of(traced(OneIfEmpty(), (0,)))
    assert family.match(empty) is None and family.mismatch(empty) == "an array is empty"
    with pytest.raises(Unsupported, match="empty"):
        family_of(OneIfEmpty(), [(3,)], [(0,)])
