"""Symbolic sizes against plain integers."""

import itertools
import operator
import random

import numpy as np
import pytest

from staticgraph.ir.boxes import length, spaced
from staticgraph.ir.sizes import (
    Undecided,
    evaluator,
    exact_quotient,
    is_never_negative,
    larger,
    smaller,
    substitute,
    symbol,
)

n, m = symbol("n", 6), symbol("m", 11)
POINTS = list(itertools.product((0, 1, 2, 3, 7, 12, 25), repeat=2))


def expression(rng, depth):
    """Return a function of two sizes, which may be symbols or integers."""
    if not depth:
        constant = rng.randint(-5, 5)
        return rng.choice([lambda a, b: a, lambda a, b: b, lambda a, b: constant])
    first, second = expression(rng, depth - 1), expression(rng, rng.randrange(depth))
    if rng.random() < 0.35:
        divide, by = rng.choice([operator.floordiv, operator.mod]), rng.choice([2, 3, 4, 6, -2])
        return lambda a, b: divide(first(a, b), by)
    join = rng.choice([operator.add, operator.sub, operator.sub, operator.mul, larger, smaller])
    return lambda a, b: join(first(a, b), second(a, b))


def test_arithmetic_is_that_of_integers_and_proofs_are_sound():
    rng, proved = random.Random(0), 0
    for _ in range(500):
        function = expression(rng, rng.randint(1, 4))
        size, wanted = function(n, m), [function(*point) for point in POINTS]
        assert [substitute(size, {n: a, m: b}) for a, b in POINTS] == wanted, size
        evaluate = evaluator([n, m], [size])
        assert [evaluate(*point)[0] for point in POINTS] == wanted, size
        if is_never_negative(size):
            proved += 1
            assert min(wanted) >= 0, size
    assert proved > 100


def test_equal_polynomials_are_equal():
    assert (n + 1) * (m - 2) == n * m + m - 2 * n - 2
    assert (2 * n + 3) // 2 == n + 1
    assert exact_quotient((n + 2) * (m + 2) * 8, m + 2) == 8 * n + 16
    assert exact_quotient(n * m + 1, n) is None
    assert n - n == 0 and type(n - n) is int


def test_a_quotient_by_a_size_is_exact_or_raises():
    size = (n - 2) // m
    assert substitute(size, {n: 30, m: 5}) == evaluator([n, m], [size])(30, 5)[0] == 5
    for a, b in ((1, 5), (30, 0)):
        with pytest.raises(ArithmeticError):
            evaluator([n, m], [size])(a, b)


def test_an_ordering_is_proved_or_raises():
    assert n + 1 > 0 and 2 * ((n + 1) // 2) >= n >= smaller(n, m) and not n // 2 > n
    for ask in (lambda: n > 0, lambda: n < m, lambda: bool(n), lambda: max(n, 1)):
        with pytest.raises(Undecided):
            ask()


@pytest.mark.parametrize("convert", [int, float, range, np.zeros, lambda size: np.int64(1) + size])
def test_a_size_is_no_number(convert):
    with pytest.raises(TypeError):
        convert(n)


def test_a_span_is_sliced_like_a_range():
    ends = (None, -4, -1, 0, 1, 5)
    for key in itertools.starmap(slice, itertools.product(ends, ends, (1, 2, -1, -3))):
        span = spaced(m, n, 2)[key]
        for a, b in POINTS:
            start, count = (substitute(x, {n: a, m: b}) for x in (span.start, length(span)))
            assert count >= 0 and spaced(start, count, span.step) == spaced(b, a, 2)[key], key
