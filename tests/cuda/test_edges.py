"""Eager mode on a GPU is CuPy. At the edges of each dtype, a decorated call gives what it gives."""

import re
import warnings
from unittest import mock

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import compiler
from staticgraph.capture.tracing import numpy_rules
from staticgraph.ir import elementwise, ops
from staticgraph_kernels.cuda import emulator, ptx
from staticgraph_kernels.cuda.thread import Gpu
from tests.cuda import assembler
from tests.cuda.test_models import CASES, gradient_step

DTYPES = "f2", "f4", "f8", "i1", "i4", "i8", "u1", "u4", "u8", "?"


def edges(dtype):
    if dtype == "?":
        return np.array([False, True])
    if dtype[0] != "f":
        limits = np.iinfo(dtype)  # The lowest integer divided by -1 would stop a simulated GPU.
        signed = (-1, -3, limits.min + 1) if limits.min else ()
        return np.array([0, 1, 2, 7, limits.max, *signed], dtype)
    limits = np.finfo(dtype)
    sizes = [0, limits.tiny, 0.1, 0.5, 1, 2, 2.5, 3, 100, 300, limits.max, np.inf]
    sizes += [limits.tiny / 4] * (dtype != "f8")  # The simulation flushes those of float64 too.
    return np.array([*sizes, *[-float(size) for size in sizes], np.nan], dtype)


def assert_same(found, wanted, name):
    found, wanted = (getattr(x, "array", x).get() for x in (found, wanted))
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), name
    if wanted.dtype.kind != "f":
        return np.testing.assert_array_equal(found, wanted, name)
    limits = np.finfo(wanted.dtype)
    np.testing.assert_allclose(found, wanted, 8 * limits.eps, limits.tiny, err_msg=name)
    zeros = (wanted == 0) & (found == 0)
    np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(wanted[zeros]), name)


def interpreted(graph, inputs):
    return compiler.Interpreted(graph, inputs=inputs)


def is_replayed(decorated):
    return sg.stats(decorated).replays > sg.stats(decorated).followed


def check(functions, *arrays, unrecorded=0):
    """Each is first tried alone and interpreted. Those that replay are then compiled together."""
    wanted, left_to_cupy = {}, []
    with mock.patch.object(compiler, "compile_graph", interpreted):
        for name, function in functions.items():
            alone = sg.static_graph(function)
            try:
                result = function(*arrays)
            except (TypeError, OverflowError) as error:
                with pytest.raises(type(error)):
                    alone(*arrays)
                continue
            assert_same([alone(*arrays) for _ in range(3)][-1], result, name)
            wanted.update({name: result}) if is_replayed(alone) else left_to_cupy.append(name)
    assert len(left_to_cupy) <= unrecorded, left_to_cupy
    taken = tuple(functions[name] for name in wanted)
    together = sg.static_graph(lambda *xs: [function(*xs) for function in taken])
    for name, found in zip(wanted, [together(*arrays) for _ in range(3)][-1], strict=True):
        assert_same(found, wanted[name], name)
    assert is_replayed(together)


def pairs(gpu, dtype):
    return map(gpu.xp.array, np.meshgrid(edges(dtype), edges(dtype)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_ufuncs(gpu, dtype):
    def applied(ufunc):
        return lambda *xs: ufunc(*xs[: ufunc.nin])

    functions = {f.__name__: applied(f) for f in numpy_rules.UFUNCS if f is not np.matmul}
    check(functions, *pairs(gpu, dtype), unrecorded=1 if dtype[0] == "f" else 4)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i4"])
def test_operators_with_numbers(gpu, dtype):
    functions = {"// 0.1": lambda x: x // 0.1, "7 //": lambda x: 7 // x, "2.0 **": lambda x: 2.0**x}
    for exponent in 0.5, 2.0, -1.0, 0.0, np.float32(0.5):
        functions[f"** {exponent!r}"] = lambda x, exponent=exponent: x**exponent
    functions["power"] = lambda x: np.power(x, 0.5)
    check(functions, gpu.xp.array(edges(dtype)))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i4"])
def test_clipping(gpu, dtype):
    functions = {
        "from below": lambda a, b: a.clip(b, None),
        "from above": lambda a, b: a.clip(None, b),
        "between": lambda a, b: np.clip(a, b, b * 2),
        "numbers": lambda a, b: a.clip(0, 1),
        "NaN": lambda a, b: a.clip(np.nan, 1),
    }
    check(functions, *pairs(gpu, dtype))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8", "u1"])
def test_casts(gpu, dtype):
    functions = {to: lambda x, to=to: x.astype(to) for to in DTYPES}
    functions["of a constant"] = lambda x: np.full_like(x, -3, "f").astype("u1")
    functions["a subnormal constant"] = lambda x: np.full_like(x, 1e-40, "f") > 0
    check(functions, gpu.xp.array(edges(dtype)))


@pytest.mark.parametrize("dtype", ["f2", "f4", "i1", "u1", "?"])
def test_reductions(gpu, dtype):
    names = "sum", "prod", "mean", "max", "min", "any", "all", "argmax", "argmin"
    functions = {name: lambda x, name=name: getattr(x, name)(0) for name in names}
    check(functions, gpu.xp.stack(list(pairs(gpu, dtype))))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_variables_divide_as_on_a_cpu(gpu, dtype):
    def divided(a, b):
        return elementwise.floor_divide(sg.Variable(a), b), sg.Variable(a) % b, F.fmod(a, b)

    values = edges(dtype)
    a, b = np.meshgrid(*[values[(values == 0) | ~(abs(values) <= np.finfo(dtype).tiny)]] * 2)
    with np.errstate(all="ignore"):
        wanted = divided(a, b)
    for function in divided, sg.static_graph(divided):
        for found, expected in zip(function(gpu.send(a), gpu.send(b)), wanted, strict=True):
            assert_same(found, gpu.send(expected.array), "divmod")


def test_an_underflow_is_zero(gpu):
    x = gpu.xp.full(3, -100, "f")
    assert sg.static_graph(lambda x: F.log(F.exp(x)))(x).array.tolist() == [-np.inf] * 3
    assert F.log(F.exp(x)).array.tolist() == [-np.inf] * 3


@pytest.mark.parametrize("case", CASES, ids=str)
def test_row_with_edge_values(gpu, case):
    """A quarter of each differentiable input's elements are zeros, subnormal, infinite or NaN."""
    step = gradient_step(case)
    decorated, send = sg.static_graph(step), sg.get_device(0).send
    weights = send(case.weights(case.run(*case.variables(case.draw()))))
    for values in (0.0, -0.0, 1e-40, -1e-40), (np.inf, -np.inf), (np.nan,):
        arrays, rng = case.draw(), case.rng(7)
        for x, source in zip(arrays, case.inputs, strict=True):
            if source.differentiable and x.dtype.kind == "f":
                x[...] = np.where(rng.random_sample(x.shape) < 0.25, rng.choice(values, x.shape), x)
        outcomes = []
        for function in step, decorated:
            sg.seed(0)
            try:
                with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                    outcomes.append(sg.get_device(-1).send(function(send(arrays), weights)))
            except (ValueError, np.linalg.LinAlgError) as error:
                outcomes.append(type(error))
        wanted, found = outcomes
        if isinstance(wanted, type) or isinstance(found, type):
            assert found is wanted
            continue
        for ours, theirs in zip(found, wanted, strict=True):
            scale = np.abs(theirs[np.isfinite(theirs)].astype("f8")).max(initial=0.1)
            np.testing.assert_allclose(ours, theirs, 0, case.tolerance * scale, err_msg=str(values))


@pytest.mark.skipif(not assembler.is_installed(), reason="needs libdevice")
def test_the_ptx_has_the_instructions_that_cupys_kernels_have(host, monkeypatch):
    def function(x):
        casts = [ops.cast(x, np.dtype(dtype)) for dtype in ("u1", "u8", "i2")]
        return *casts, ops.log(ops.exp(x)), elementwise.remainder(x, x + 1), ops.maximum(x, -x)

    launches, compile_ = [], emulator._compile
    monkeypatch.setattr(emulator, "_compile", lambda *xs: launches.append(xs[0]) or compile_(*xs))
    host.run(function, np.ones(8, "f"))
    text = "".join(ptx.ptx_of(parts, Gpu()).decode() for parts in launches)
    arithmetic = re.findall(r"\b(?:add|sub|mul|fma|div|max|setp)\.\S*f32", text)
    assert arithmetic and [name for name in arithmetic if ".ftz" not in name] == []
    assert {"u32", "u64", "s32"} <= set(re.findall(r"cvt\.rzi(?:\.ftz)?\.(\w+)\.f32", text))
    assert ".maxntid 256" in text
