"""Eager mode's `erf`, which needs no SciPy."""

import numpy as np
import pytest
import scipy.special

from staticgraph.ir import ops


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("count", [0, 10, 10_000])
def test_it_is_right_to_the_last_place(dtype, count):
    sizes = [0, 1, np.inf, np.nan, *np.geomspace(np.finfo(dtype).tiny / 4, 9, count, dtype=float)]
    x = np.array([sizes, np.negative(sizes)], dtype).T
    y, exact = ops.erf(x), scipy.special.erf(x.astype(np.float64))
    assert y.dtype == dtype and (np.isnan(y) == np.isnan(x)).all()
    assert (np.signbit(y) == np.signbit(x))[~np.isnan(x)].all()
    units = np.abs(y - exact) / np.spacing(np.abs(np.nan_to_num(y)))
    assert np.nanmax(units) <= (4 if dtype is np.float64 else 0.52)
