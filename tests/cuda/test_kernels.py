"""Each kind of kernel, at sizes that reach every way of laying it over the grid."""

import os

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.compiler.targets.cuda import tasks as cuda_tasks
from staticgraph.ir import elementwise, ops
from staticgraph.ir.reductions import Contract
from staticgraph_kernels.cuda import blas, library, tiling
from staticgraph_kernels.cuda.thread import Gpu
from tests.compiler.random_graphs import check_program
from tests.compiler.targets.cpu.test_maths import MOST_ULPS, edges, exact, samples
from tests.cuda.backends import to_host

PROGRAMS = int(os.environ.get("STATICGRAPH_TEST_PROGRAMS", 320))
BATCHES = 16


def whole_numbers(*shape, dtype="f4"):
    """Sums of these are exact in any order, so results can be compared bit for bit."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize("batch", range(BATCHES))
def test_compiled_is_interpreted(backend, batch):
    for seed in range(batch, PROGRAMS, BATCHES):
        check_program(seed, backend.compile)


def check_product(backend, subscripts, sizes, dtype="f4"):
    letters = subscripts.split("->")[0].split(",")
    a, b = (whole_numbers(*map(sizes.get, axes), dtype=dtype) for axes in letters)
    bias = whole_numbers(sizes[subscripts[-1]], dtype=dtype)

    def function(a, b, c):
        return ops.maximum(ops.contract(subscripts, a, b) + c, 0)

    executable = backend.compiled(function, a, b, bias)
    wanted = np.maximum(np.einsum(subscripts, a, b, optimize=True) + bias, 0)
    np.testing.assert_array_equal(executable([a, b, bias])[0], wanted, err_msg=str(executable))
    return str(executable)


PRODUCTS = [
    ("mk,kn->mn", {"m": 101, "n": 203, "k": 299}),
    ("mk,nk->mn", {"m": 132, "n": 68, "k": 520}),
    ("km,kn->mn", {"m": 68, "n": 132, "k": 301}),
    ("bmk,bnk->bmn", {"b": 3, "m": 57, "n": 40, "k": 12}),
    ("pkqm,qnpk->mn", {"p": 3, "q": 7, "k": 12, "m": 33, "n": 70}),
]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("subscripts", "sizes"), PRODUCTS, ids=[p[0] for p in PRODUCTS])
def test_any_tile_gives_the_product(backend, subscripts, sizes, dtype, monkeypatch):
    rng = np.random.default_rng(list(sizes.values()))

    def any_tile(kernel, gpu):
        tiles = list(tiling.possible_tiles(tiling.as_matrices(kernel), gpu))
        return tiles[rng.integers(len(tiles))]

    monkeypatch.setattr(cuda_tasks, "choose_tile", any_tile)
    for _ in range(PROGRAMS // 64):
        check_product(backend, subscripts, sizes, dtype)


def test_half_products_are_summed_in_float32(backend):
    a, b = np.ones((5, 5000), "f2"), np.ones((5000, 6), "f2")
    (product,) = backend.run(lambda a, b: ops.contract("mk,kn->mn", a, b), a, b)
    np.testing.assert_array_equal(product, np.full((5, 6), 5000, "f2"), strict=True)


def test_a_weight_gradient_is_split_among_blocks(backend):
    assert "splits" in check_product(backend, "km,kn->mn", {"m": 16, "n": 27, "k": 20_011})


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("subscripts", ["mk,kn->mn", "km,nk->mn", "bmk,knb->mbn", "kbm,bnk->bnm"])
def test_large_products_go_to_cublas(backend, subscripts, dtype, monkeypatch):
    monkeypatch.setattr(blas, "_FEWEST_PRODUCTS", 1)
    sizes = {"b": 2, "m": 131, "n": 140, "k": 129}
    assert "cuBLAS" in check_product(backend, subscripts, sizes, dtype)


def test_cublas_reads_slices_of_the_arena(backend, monkeypatch):
    monkeypatch.setattr(blas, "_FEWEST_PRODUCTS", 1)

    def function(x):
        y = ops.absolute(x) + x
        return ops.contract("mk,nk->mn", *(ops.slice_axis(y, 1, i, i + 150) for i in (3, 9)))

    x = whole_numbers(130, 160)
    executable = backend.compiled(function, x)
    np.testing.assert_array_equal(executable([x])[0], function(x))
    assert "cuBLAS" in str(executable) and "packed" not in str(executable)


def test_tf32_is_used_only_when_asked_for(gpu, monkeypatch):
    a = np.random.default_rng(0).normal(size=(1024, 1024)).astype("f")
    errors = []
    for setting in "01":
        monkeypatch.setenv("STATICGRAPH_TF32", setting)
        (product,) = gpu.run(lambda a: ops.contract("mk,kn->mn", a, a), a)
        errors.append(np.abs(product - a.astype("f8") @ a).max())
    assert errors[0] < 1e-3 < errors[1] < 1


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((300_007,), (0,)),
        ((4099, 37), (0,)),
        ((6, 50, 51, 20), (0, 1, 2)),
        ((9, 70_000), (1,)),
        ((2100, 100), (1,)),
        ((9, 3001, 5), (1,)),
        ((40, 9, 600), (0, 2)),
    ],
)
def test_reduction_of_a_stored_map(backend, shape, axes):
    def function(x):
        y = ops.absolute(x) + x
        return ops.sum(y, axes), ops.max(y * x, axes), y

    x = whole_numbers(*shape)
    for actual, wanted in zip(backend.run(function, x), function(x), strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("width", [10, 100, 1000, 9001, 20_000])
def test_softmax(backend, width):
    def softmax(x):
        e = ops.exp(x - ops.max(x, 1, keepdims=True))
        return e / ops.sum(e, 1, keepdims=True)

    x = whole_numbers(11, width)
    np.testing.assert_allclose(backend.run(softmax, x)[0], softmax(x), 1e-5)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i8"])
@pytest.mark.parametrize("in_order", [True, False])
def test_scatter_add(backend, dtype, in_order, monkeypatch, tmp_path):
    monkeypatch.setattr(library, "_MOST_SCANS", 2**40 * in_order)
    monkeypatch.setenv("STATICGRAPH_CACHE_DIR", str(tmp_path))  # The cache does not know of that.
    rows = 19 + in_order
    for width in (3, 130):
        updates = whole_numbers(1100, width, dtype=dtype)
        indices = np.random.default_rng(0).integers(-2, 22, 1100)
        (table,) = backend.run(lambda u, i: ops.scatter_add(u, i, rows), updates, indices)
        np.testing.assert_array_equal(table, ops.scatter_add(updates, indices, rows))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", MOST_ULPS)
def test_maths_error(backend, name, dtype):
    x = np.concatenate([samples(dtype)[::20], edges(dtype)])
    tiny = np.finfo(dtype).tiny
    if backend.xp is not np:  # A GPU flushes subnormals, as `test_edges.py` checks.
        with np.errstate(all="ignore"):
            sizes = np.abs([x, exact(name, x)])
        x = x[~((sizes > 0) & (sizes < tiny * 2**12)).any(0)]
    (got,) = backend.run(getattr(elementwise, name), x)
    with np.errstate(all="ignore"):
        wanted = exact(name, x)
        rounded = wanted.astype(dtype)
        finite = np.isfinite(rounded)
        ulps = np.abs(got - wanted)[finite] / np.spacing(np.abs(rounded[finite]))
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert ulps.max() <= max(2, MOST_ULPS[name][dtype == "f8"]) + 1


def bfloat16_product(subscripts):
    left, right, result = subscripts.replace("->", ",").split(",")
    return lambda a, b: ops.absolute(Contract(left, right, result, "bfloat16")(a, b))


@pytest.mark.parametrize(
    "subscripts", ["mk,kn->mn", "kbm,bnk->bnm", "pkqm,qnpk->mn", "bpmk,pbnk->mpbn"]
)
def test_bfloat16_products_go_to_tensor_cores(backend, subscripts, monkeypatch):
    monkeypatch.setattr(blas, "_FEWEST_PRODUCTS", 1)
    sizes, rng = {"b": 2, "p": 3, "q": 2, "m": 67, "n": 70, "k": 65}, np.random.default_rng(0)
    letters, function = subscripts.split("->")[0].split(","), bfloat16_product(subscripts)
    arrays = [rng.standard_normal([*map(sizes.get, axes)], "f") for axes in letters]
    executable = backend.compiled(function, *arrays)
    np.testing.assert_allclose(executable(arrays)[0], function(*arrays), 0, 1e-4)
    assert "by cuBLAS in bfloat16" in str(executable)


def test_a_bfloat16_convolution_uses_tensor_cores(backend, monkeypatch, capsys):
    monkeypatch.setattr(blas, "_FEWEST_PRODUCTS", 1)
    monkeypatch.setattr(blas, "_NARROWEST", 8)

    def step(x, W):
        x, W = sg.Variable(x), sg.Variable(W)
        with sg.using_config("matmul_precision", "bfloat16"):
            y = sg.functions.convolution_2d(x, W, pad=1)
        return [z.array for z in (y, *sg.grad([y], [x, W], [y.array]))]

    decorated, arrays = (
        sg.static_graph(step),
        (whole_numbers(2, 5, 7, 6), whole_numbers(9, 5, 3, 3)),
    )
    for found, wanted in zip(decorated(*map(backend.send, arrays)), step(*arrays), strict=True):
        np.testing.assert_array_equal(to_host(found), wanted)
    sg.explain(decorated)
    assert capsys.readouterr().out.count("by cuBLAS in bfloat16") == 3


def test_an_older_gpu_multiplies_rounded_operands_in_float32(host, monkeypatch):
    monkeypatch.setattr(blas, "_FEWEST_PRODUCTS", 1)
    monkeypatch.setattr(Gpu, "multiplies_bfloat16", False)
    a, function = np.random.default_rng(0).random((130, 130), "f"), bfloat16_product("mk,kn->mn")
    executable = host.compiled(function, a, a)
    np.testing.assert_allclose(executable([a, a])[0], function(a, a), 1e-5)
    assert "by cuBLAS in float32" in str(executable)
