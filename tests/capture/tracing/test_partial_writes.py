"""Writes to part of an array: NumPy's results and errors, replayed, and in place.

STATICGRAPH_TEST_PROGRAMS sets how many random keys are tried.
"""

import os
import random
import tracemalloc

import numpy as np
import pytest

import staticgraph as sg
from staticgraph import compiler

PROGRAMS = int(os.environ.get("STATICGRAPH_TEST_PROGRAMS", 160))

SHAPES = [(5,), (4, 3), (3, 1, 4), (2, 3, 4), (1, 4)]
DTYPES = ["f4", "f4", "f4", "f8", "f2", "i4", "u1", "?"]
VIEWS = """
    a  a  a  a.T  a[::-1]  a[1:]  a[None]  a.reshape(-1)  a.reshape(1,-1).T  a[...,::2]  a[-1,...]
    a[0,...].reshape(1,-1)  a.T.reshape(-1)  (a*1)  np.zeros_like(a)  np.broadcast_to(a,a.shape)
"""
ITEMS = """
    :  :  :  0  -1  2  1:  :-1  ::2  ::-1  2:1  None  ...  i  i  i%2  rows  rows  rows%2  rows[:1]
    rows[:,None]  rows[:0]  rows.astype('u1')  rows[0]  [0,-1,0]  np.arange(1)  np.int8(1)
    i+1:i+2  i+1:i+3  i:i+1  i%2:rows[0]%3
"""
ODD_ITEMS = "b>0  b[0]>0  True  i:  0.5  b  ()  [True]  i>0"
VALUES = """
    1  2.5  300  -1  True  float('nan')  [1,2,3]  x  x  x  x  x  x  x[None]  x[...,:1]  x.sum()  i
    i*100  x.astype('i8')  b[key]+x  b[key][::-1]  b[0]  b[1:]  b[...,0]  b.T  np.float32(0.5)  None
"""
OPERATORS = ["=", "=", "=", "+=", "*="]


def random_write(rng):
    items = [rng.choice((ODD_ITEMS if rng.random() < 0.06 else ITEMS).split()) for _ in range(3)]
    key = ", ".join(items[: rng.choice([1, 1, 2, 2, 3])])
    value = rng.choice(VALUES.split()).replace("key", key)
    lines = [f"b = {rng.choice(VIEWS.split())}", "old = b.copy()[..., :1]"]
    return [*lines, f"b[{key}] {rng.choice(OPERATORS)} {value}"], key


def observe(lines, key, spec, decorate):
    """Return what each call gives and leaves. Some calls have indices that are out of range."""
    names = {"np": np}
    body = "".join(f"    {line}\n" for line in [*lines, "return b.copy(), old"])
    exec(compile(f"def f(a, x, i, rows):\n{body}", "<program>", "exec"), names)
    function, seen, rng = decorate(names["f"]), [], np.random.default_rng(0)
    for call in range(7):
        a = rng.integers(0, 9, spec[0]).astype(spec[1])
        scope = {"np": np, "a": a, "i": np.array(0), "rows": np.zeros(4, int)}
        try:
            exec(lines[0], scope)
            shape = eval(f"np.shape(b[{key}])", scope)
        except (IndexError, TypeError):
            shape = ()
        low, high = (-1, 1) if call < 3 else (-2, 2) if call < 5 else (-6, 6)
        i, rows = np.array(rng.integers(low, high)), rng.integers(low, high, 4)
        try:
            results = function(a, rng.integers(0, 9, shape).astype("f4"), i, rows)
            seen.append([(type(x), x.dtype, x.tolist()) for x in results])
        except (IndexError, TypeError, ValueError, OverflowError) as error:
            seen.append(repr(error))
        seen.append(a.tolist())
    return repr(seen), function


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("share", [1, 1 / 8], ids=["interpreted", "compiled"])
def test_a_write_is_numpys(monkeypatch, share):
    if share == 1:
        monkeypatch.setattr(compiler, "compile_graph", lambda graph, _: compiler.Interpreted(graph))
    valid = replayed = 0
    for seed in range(int(PROGRAMS * share)):
        rng = random.Random(seed / share + share)
        program = *random_write(rng), (rng.choice(SHAPES), rng.choice(DTYPES))
        expected, _ = observe(*program, lambda f: f)
        seen, function = observe(*program, sg.static_graph)
        assert seen == expected, program
        valid += not expected.startswith(("['", '["'))
        replayed += sg.stats(function).replays > sg.stats(function).followed
    assert replayed > 0.6 * valid > 0


def replays(function):
    return sg.stats(function).replays - sg.stats(function).followed


def one_row(big, rows, x):
    big[rows[0]] = x


def some_rows(big, rows, x):
    old = big[rows]
    big[rows] = x
    return old


def an_inner_axis(big, rows, x):
    big.reshape(4, -1, 8)[:, rows] = x


def two_axes(big, rows, x):
    big[rows, rows % 8] += x[0]
    return big[rows].sum()


def a_window(big, rows, x):
    big[rows[0] : rows[0] + 2, 1:] = x[1:]


def a_box(big, rows, x):
    old = big[0, :3].copy()
    big[0, :3] += 1
    big[1:3] = big[:2]
    return old * big[0, :3]


@pytest.mark.parametrize("write", [one_row, some_rows, an_inner_axis, two_axes, a_window, a_box])
def test_the_cost_does_not_grow_with_the_array(write):
    """No kernel's grid, and nothing that a replay allocates, is anything like as large."""
    big, expected = np.zeros((2, 1 << 16, 8), np.float32)
    decorated, x = sg.static_graph(write), np.arange(8, dtype=np.float32)
    for call in range(6):
        rows = np.array([call, -call, 1000 * call, call])
        np.testing.assert_array_equal(
            decorated(big, rows, x + call), write(expected, rows, x + call)
        )
    tracemalloc.start()
    decorated(big, rows, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    write(expected, rows, x)
    np.testing.assert_array_equal(big, expected)
    assert replays(decorated) == 5 and peak < 10_000
    schedule = decorated.decoration.cache.codes()[-1].text.schedule
    assert max(np.prod(getattr(step.work, "shape", 1)) for step in schedule.steps) <= 128


def test_python_indices_that_change_share_a_schedule():
    class Ring(sg.Link):
        def __init__(self):
            super().__init__()
            self.add_persistent("items", np.zeros((50, 3), np.float32))
            self.count = 0

        @sg.static_graph
        def forward(self, x):
            self.items[self.count : self.count + len(x)] = x
            self.count += len(x)
            return self.items.sum(0)

    ring, batches = Ring(), [np.full((n, 3), n, np.float32) for n in (2, 3, 4, 5, 2, 6, 7, 3, 8, 9)]
    sums = [ring(x)[0] for x in batches]
    np.testing.assert_array_equal(ring.items[:49], np.concatenate(batches))
    assert sums == np.cumsum([len(x) ** 2 for x in batches]).tolist()
    assert sg.stats(ring).traces <= 4 and not sg.stats(ring).fallbacks
