"""Writes to part of an array, against the undecorated call on the same device."""

import numpy as np
import pytest

import staticgraph as sg
from tests.cuda.backends import to_host


def a_row(big, rows, x):
    big[rows[0]] = x[0]


def some_rows(big, rows, x):
    old = big[rows]
    big[rows] = x
    return old


def added(big, rows, x):
    big[rows] += x
    return big[rows].sum(0)


def a_slice(big, rows, x):
    big[2:5, ::2] = x[:, 1::2] * 2
    return big[3] + 1


def a_mask(big, rows, x):
    big[big < 0] = 0


@pytest.mark.parametrize("write", [a_row, some_rows, added, a_slice, a_mask])
def test_a_write_replays_in_place(backend, write):
    def history(function):
        rng, seen = np.random.default_rng(0), []
        big = backend.send(rng.integers(-9, 9, (40, 8)).astype("f"))
        for _ in range(5):
            rows, x = rng.permutation(40)[:3], rng.integers(-9, 9, (3, 8)).astype("f")
            result = function(big, backend.send(rows), backend.send(x))
            seen.append([to_host(y).tolist() for y in (big, result) if y is not None])
        return seen

    decorated = sg.static_graph(write)
    assert history(decorated) == history(write)
    assert sg.stats(decorated).replays > sg.stats(decorated).followed


def test_rows_that_are_out_of_range_wrap_as_in_cupy(gpu):
    decorated, x = sg.static_graph(some_rows), gpu.xp.ones((2, 8), "f")
    for rows in [0, 1], [2, 3], [1, 0], [6, -9]:
        ours, theirs = (gpu.xp.zeros((4, 8), "f") for _ in range(2))
        decorated(ours, gpu.xp.array(rows), x)
        some_rows(theirs, gpu.xp.array(rows), x)
        assert ours.tolist() == theirs.tolist()
