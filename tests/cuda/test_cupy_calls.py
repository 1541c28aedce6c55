"""CuPy's own functions within a decorated call, where arrays are stand-ins."""

import pytest

import staticgraph as sg
import staticgraph.functions as F
from tests.cuda.test_placement import assert_decorating_changes_nothing, drawn


def into_a_buffer(xp, x):
    buffer = xp.zeros((2, *x.shape), "f")
    buffer[1] = x * 2
    return buffer


def added_at(xp, x):
    xp.add.at(total := x * 2, xp.array([1, 0, 1]), x)
    return total


RECORDED = {
    "concatenate": lambda xp, x: xp.concatenate([x, x * 2], axis=1),
    "stack": lambda xp, x: xp.stack((x, F.tanh(x).array)),
    "broadcast_to": lambda xp, x: xp.broadcast_to(xp.expand_dims(x * 2, 0), (2, *x.shape)) + 1,
    "where": lambda xp, x: xp.where(x > 0, x, xp.zeros_like(x)),
    "ufuncs": lambda xp, x: xp.maximum(xp.exp(x), 1),
    "an operator of CuPy's": lambda xp, x: xp.ones(4, "f") * x,
    "a comparison of CuPy's": lambda xp, x: (xp.arange(3) == x.argmax(1), xp.zeros(4, "f") < x),
    "size": lambda xp, x: x * xp.size(x * 2),
    "norm": lambda xp, x: xp.linalg.norm(x),
}
READ = {
    "split": lambda xp, x: xp.split(x * 2, 2, 1),
    "cumsum": lambda xp, x: xp.cumsum(xp.moveaxis(x * 2, 0, 1), axis=0),
    "matmul": lambda xp, x: (xp.matmul(x, x.T), xp.ones((2, 3), "f") @ (x * 2)),
    "ascontiguousarray": lambda xp, x: xp.ascontiguousarray(x.T * 2),
    "a host array's like": lambda xp, x: xp.zeros_like(sg.as_variable(x.get()).array),
    "a ufunc with out": lambda xp, x: (xp.exp(x, out=x * 1), xp.add(x, 1, xp.empty((3, 4), "f"))),
    "a ufunc of a host scalar": lambda xp, x: xp.exp(sg.as_variable(x.get()).array.sum()),
    "a method with out": lambda xp, x: xp.ones((2, 3, 4), "f").sum(0, out=x * 1),
    "choose": lambda xp, x: xp.zeros((3, 4), "i").choose(xp.stack([x, x * 2])),
    "add.at": added_at,
    "into a buffer": into_a_buffer,
}


@pytest.mark.parametrize("name", RECORDED | READ)
def test_decorating_changes_nothing(gpu, name):
    xp, function = gpu.xp, (RECORDED | READ)[name]
    assert_decorating_changes_nothing(lambda x: function(xp, x), lambda rng: [drawn(rng, 0)])


@pytest.mark.parametrize("name", RECORDED)
def test_what_numpy_would_record_is_replayed(gpu, name):
    function = RECORDED[name]
    decorated = sg.static_graph(lambda x: function(sg.backend.get_array_module(x), x))
    for _ in range(5):
        decorated(gpu.xp.ones((3, 4), "f"))
    assert sg.stats(decorated).replays > sg.stats(decorated).followed


def test_cupy_by_name_is_replayed_unless_it_draws_numbers(gpu):
    pure = sg.static_graph(lambda x: sg.cuda.cupy.linalg.norm(sg.cuda.cupy.exp(x)))
    noisy = sg.static_graph(lambda x: x + sg.backend.get_array_module(x).random.rand(1))
    x = gpu.xp.ones(1)
    assert len({float(pure(x)) + noisy(x).item() for _ in range(5)}) == 5
    assert sg.stats(pure).replays > sg.stats(pure).followed


def test_a_view_that_does_not_hold_its_array_is_not_overwritten(gpu):
    double, window = sg.static_graph(lambda x: x * 2), gpu.xp.lib.stride_tricks.as_strided
    kept = [window(double(gpu.xp.full(4, i, "f")), (2,), (8,)) for i in range(5)]
    assert [view.tolist() for view in kept] == [[2 * i] * 2 for i in range(5)]


def test_cupy_is_left_as_it_was(gpu):
    def contents():
        return [dict(vars(owner)) for owner in (gpu.xp.ndarray, gpu.xp.linalg)], gpu.xp.stack

    x, before = gpu.xp.ones(3), contents()
    with pytest.raises(ValueError):
        sg.static_graph(lambda x: gpu.xp.stack([x, x[1:]]))(x)
    assert contents() == before
