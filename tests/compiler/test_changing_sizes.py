"""One compile for all sizes: whole training steps, every function, and what binding costs.

`STATICGRAPH_TEST_ROW_STEP=1` takes every row of the op table.
"""

import copy
import gc
import os
import sys

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import compiler
from staticgraph.compiler.schedule import build
from staticgraph.ir import Composite, Spec, operation, ops, trace
from staticgraph.ir.families import Unsupported, generalize, numbers_of
from staticgraph.ir.reductions import Cumsum
from staticgraph_kernels.cpu import jit
from tests.compiler.changing_models import MODELS, Families, check_training
from tests.functions import table
from tests.functions.test_table import arrays_of, assert_close


@pytest.mark.parametrize(("lanes", "threads"), [(16, 1), (8, 3)])
@pytest.mark.parametrize("model", MODELS)
def test_gradients_and_weights_are_eager_modes(model, lanes, threads, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_LANES", str(lanes))
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", str(threads))
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary" if threads > 1 else "")
    assert len(check_training(model, monkeypatch, seed=lanes)) <= 4


def test_a_cache_that_grows_from_nothing(monkeypatch):
    monkeypatch.setattr(compiler, "compile_graph", families := Families())
    embed, mix, last = L.EmbedID(20, 16), L.Linear(16, 48), L.Linear(16, 20)
    places = np.random.default_rng(0).normal(size=(50, 16)).astype("f4")

    def step(token, keys, values):
        h = embed(token) + F.get_item(places, keys.shape[2])
        q, k, v = F.separate(F.reshape(mix(h), (3, 3, 2, 1, 8)), 1)
        keys, values = F.concat([keys, k], 2), F.concat([values, v], 2)
        h += F.reshape(F.scaled_dot_product_attention(q, keys, values), h.shape)
        return F.argmax(last(h), 1).array, keys.array, values.array

    state = np.arange(3, dtype="i4"), *np.zeros((2, 3, 2, 0, 8), "f4")
    with sg.no_backprop_mode():
        for _ in range(50):
            expected, state = step(*state), sg.static_graph(step)(*state)
            assert_close(state, expected, 1e-5)
    assert len(families.causes) <= 3


def resized(case, change):
    changed = copy.copy(case)
    changed.inputs = [
        table.replace(source, shape=tuple(n + change.get(n, 0) for n in source.shape))
        for source in case.inputs
    ]
    return changed


def outcome(case, decorate=lambda function: function):
    def step(arrays, weights):
        ys, gxs = case.differentiate(case.variables(arrays), weights)
        return arrays_of([*ys, *gxs])

    weights = case.weights(case.run(*case.variables(case.draw())))
    sg.seed(0)
    return decorate(step)(case.draw(), weights)


def takes(case):
    try:
        return all(np.isfinite(array).all() for array in outcome(case))
    except Exception:
        return False


@pytest.mark.parametrize(
    "case", table.all_cases()[:: int(os.environ.get("STATICGRAPH_TEST_ROW_STEP", 23))], ids=str
)
def test_a_function_is_right_at_other_sizes(case, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")
    monkeypatch.setattr(compiler, "compile_graph", Families())
    sizes = {n for source in case.inputs for n in source.shape if n > 1}
    free = [n for n in sorted(sizes) if takes(resized(case, {n: 2}))]
    rng = case.rng(0)
    for _ in range(6):
        changed = resized(case, {n: rng.choice([1 - n, 0, 1, 2, 5, 14]).item() for n in free})
        if takes(changed):
            assert_close(outcome(changed, sg.static_graph), outcome(changed), 50 * case.tolerance)


def compiled_for(function, *examples):
    first, *others = (
        trace(function, *(Spec(shape, np.dtype("f4")) for shape in shapes)) for shapes in examples
    )
    return compiler.compile_family(generalize(first, map(numbers_of, others)))


def two_products(x, y):
    scores = ops.tanh(ops.contract("mk,nk->mn", x, y))
    return ops.contract("mn,nk->mk", scores, y)


def test_binding_runs_no_pass_and_generates_no_code(monkeypatch):
    code = compiled_for(two_products, [(3, 20), (5, 20)], [(8, 20), (4, 20)])
    for module, name in ((build, "optimize"), (jit, "compiled"), (jit, "Library")):
        monkeypatch.delattr(module, name)
    rng, earlier = np.random.default_rng(0), []
    for sizes in [(1, 1), (0, 9), (9, 0), (700, 900), (33, 1500), (17, 17)]:
        arrays = [rng.normal(size=(size, 20)).astype("f4") for size in sizes]
        earlier.append((code.bind(sizes), arrays))
    # Each still runs, though the arena has been planned again since.
    for executable, (x, y) in earlier:
        np.testing.assert_allclose(executable([x, y])[0], np.tanh(x @ y.T) @ y, 1e-3, 1e-3)
        assert [node.shape for node in executable.graph.inputs] == [x.shape, y.shape]


def test_arrays_of_other_sizes_than_were_bound_are_rejected():
    executable = compiled_for(two_products, [(3, 4), (5, 4)], [(8, 4), (6, 4)]).bind((7, 2))
    with pytest.raises(compiler.Rejected, match=r"f32\[7,4\]"):
        executable([np.ones((6, 4), "f4"), np.ones((2, 4), "f4")])


def test_sizes_that_would_lead_outside_a_buffer_are_refused():
    code = compiled_for(lambda x: ops.slice_axis(x, 0, 2, 6) * 2, [(7,)], [(9,)])
    assert code.bind((6,))([np.arange(6, dtype="f4")])[0].tolist() == [4, 6, 8, 10]
    with pytest.raises(Unsupported, match="out of bounds"):
        code.bind((5,))


def test_a_running_sum_may_start_and_land_at_offsets_that_change():
    def function(x, y):
        return ops.concat([y, Cumsum(0)(ops.slice_axis(x, 0, y.shape[0], None))], 0)

    code = compiled_for(function, [(7,), (2,)], [(12,), (3,)])
    x, y = np.arange(9, dtype="f4"), np.ones(5, "f4")
    assert code.bind((9, 5))([x, y])[0].tolist() == [*y, *x[5:].cumsum()]


@operation
class Doubling(Composite):
    def infer(self, x):
        return Spec(x.shape, x.dtype)

    def expand(self, x):
        span = 1
        while span < x.shape[0]:
            x, span = x + x, span * 2
        return x


def test_a_composite_whose_length_depends_on_a_size_runs_its_reference():
    code = compiled_for(lambda x: Doubling()(x) + 1, [(3,)], [(7,)])
    assert code.bind((20,))([np.ones(20, "f4")])[0].tolist() == [33] * 20


def test_memory_is_flat_over_many_shapes():
    code = compiled_for(two_products, [(3, 2), (5, 2)], [(8, 2), (4, 2)])
    table = np.ones((160, 2), "f4")

    def run(shapes):
        for rows, columns in shapes:
            code.bind((rows, columns))([table[:rows], table[:columns]])
        gc.collect()
        return sys.getallocatedblocks(), code.arena_bytes

    shapes = [(rows, columns) for rows in range(160, 0, -1) for columns in range(125, 0, -1)]
    (before, arena), (after, later_arena) = run(shapes[:1000]), run(shapes[1000:])
    assert after - before < 200 and later_arena == arena
