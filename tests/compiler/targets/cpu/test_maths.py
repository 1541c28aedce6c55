"""The error of the vector maths functions, in units in the last place."""

import numpy as np
import pytest
import scipy.special

from staticgraph.ir import elementwise, ops
from tests.compiler.running import run

# name: (bound for float32, bound for float64)
MOST_ULPS = {
    "exp": (1.1, 1.5), "expm1": (2, 2.5), "log": (1.1, 1.5), "log1p": (3, 3), "tanh": (3, 3.5),
    "sin": (2, 1), "cos": (2, 1), "erf": (3.5, 3), "arctan": (2.5, 2.5), "arcsin": (3.5, 3.5),
    "arccos": (3.5, 3.5),
}  # fmt: skip


def exact(name, x):
    """float64 is measured against long double, where the platform has a longer one."""
    if name == "erf":
        return scipy.special.erf(x.astype("f8"))
    return getattr(np, name)(x.astype("f8" if x.dtype == "f4" else np.longdouble))


def samples(dtype):
    rng, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    any_bits = rng.integers(0, 256, 100_000 * size, np.uint8).view(dtype)
    spread = [rng.uniform(-scale, scale, 100_000) for scale in (1e-3, 1, 5, 110, 750, 2e6)]
    return np.concatenate([any_bits[np.isfinite(any_bits)], *spread]).astype(dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", MOST_ULPS)
def test_error_is_within_its_bound(name, dtype):
    x = samples(dtype)
    got = run(getattr(elementwise, name), x)
    with np.errstate(all="ignore"):
        wanted = exact(name, x)
        rounded = wanted.astype(dtype)
        finite = np.isfinite(rounded)
        ulps = np.abs(got - wanted)[finite] / np.spacing(np.abs(rounded[finite]))
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    reference_error = dtype == "f8" and np.finfo(np.longdouble).nmant == 52
    assert ulps.max() <= MOST_ULPS[name][dtype == "f8"] + reference_error


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 1, 2.5, info.max, np.inf, np.nan]
    return np.array([sign * size for size in sizes for sign in (1.0, -1.0)], dtype)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("name", [*MOST_ULPS, "sqrt", "sign", "floor", "rint", "absolute"])
def test_edges_are_numpys(name, dtype):
    op, x = getattr(elementwise, name), edges(dtype)
    with np.errstate(all="ignore"):
        wanted = op.reference(x)
    got = run(op, x)
    np.testing.assert_allclose(
        got, wanted, 4 * np.finfo(dtype).eps, np.finfo(dtype).smallest_subnormal
    )
    numbers = ~np.isnan(wanted)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(wanted[numbers]))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "i4", "i8", "u1"])
@pytest.mark.parametrize("name", ["floor_divide", "remainder", "maximum", "minimum", "less_equal"])
def test_binary_edges_are_numpys(name, dtype):
    if dtype[0] == "f":
        x = edges(dtype)
    else:
        x = np.array([0, 1, -1, 7, -7, np.iinfo(dtype).min, np.iinfo(dtype).max]).astype(dtype)
    op, a = getattr(elementwise, name), x[:, None].copy()
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run(op, a, x), op.reference(a, x))


@pytest.mark.parametrize(
    ("name", "dtype", "bound"),
    [("arctan2", "f4", 2.5), ("arctan2", "f8", 2.5), ("power", "f4", 0.51)],
)
def test_binary_functions_are_within_their_bounds_and_numpys_at_the_edges(name, dtype, bound):
    op, a = getattr(elementwise, name), samples(dtype)
    b = np.random.default_rng(1).permutation(a)
    b[::2] = np.random.default_rng(2).uniform(-30, 30, len(b[::2])).round(1)
    b[b == 0.5] = 1
    x = np.concatenate([edges(dtype), np.array([2, -2, 3, -3, 10], dtype)])
    with np.errstate(all="ignore"):
        wanted = getattr(np, name)(*[v.astype("f8" if dtype == "f4" else "g") for v in (a, b)])
        got, rounded = run(op, a, b), wanted.astype(dtype)
        finite = np.isfinite(rounded)
        ulps = np.abs(got - wanted)[finite] / np.spacing(np.abs(rounded[finite]))
        ours, theirs = run(op, x[:, None].copy(), x), op.reference(x[:, None], x)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert ulps.max() <= bound + (dtype == "f8" and np.finfo("g").nmant == 52)
    np.testing.assert_allclose(ours, theirs, 4 * np.finfo(dtype).eps, np.finfo(dtype).tiny)
    assert (np.signbit(ours) == np.signbit(theirs))[~np.isnan(theirs)].all()


def test_whole_powers_are_exact():
    a, b = np.arange(-15, 16, dtype="f4")[:, None], np.arange(7, dtype="f4")
    np.testing.assert_array_equal(run(ops.power, a, b), a.astype("i8") ** b.astype("i8"))


def test_float64_rounds_to_float16_in_one_step():
    x = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-11, 1e300, -1e-300, np.nan])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run(lambda x: ops.cast(x, "f2"), x), x.astype("f2"))
