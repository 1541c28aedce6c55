import numpy as np

import staticgraph.functions as F
from tests.functions.table import Case, booleans, integers, normal


def sort(x, axis=-1, descending=False):
    indices = np.argsort(-1.0 * x if descending else x, axis, kind="stable")
    return np.take_along_axis(x, indices, axis), indices


def topk(x, k, axis=-1, largest=True):
    return [y.take(range(k), axis) for y in sort(x, axis, largest)]


CASES = [
    Case(F.sort, normal(3, 13), expect=sort, chainer=False),
    Case(F.sort, normal(5, 2, 3), 0, True, expect=sort, chainer=False),
    Case(F.sort, integers(0, 4, 2, 17), descending=True, expect=sort, chainer=False, gradients=0),
    Case(F.argsort, normal(2, 7, 3), 1, expect=lambda *a: sort(*a)[1], chainer=False, gradients=0),
    Case(F.argsort, booleans(9), expect=lambda x: sort(x)[1], chainer=False, gradients=0),
    Case(F.topk, normal(3, 20), 4, expect=topk, chainer=False),
    Case(F.topk, normal(6, 3), 2, 0, False, expect=topk, chainer=False),
    Case(F.topk, integers(0, 3, 4, 15), 7, expect=topk, chainer=False, gradients=0),
]
