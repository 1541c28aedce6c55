import numpy as np

import staticgraph.functions as F
from tests.functions.table import Case, constant, normal

X = normal(4, 5)
RANDOM = {"expect": None, "chainer": False}

CASES = [
    Case(F.dropout, X, 0.3, **RANDOM),
    Case(F.dropout, X, mask=constant(X), expect=lambda x, mask: x * mask),
    Case(F.gaussian, X, X, **RANDOM),
    Case(F.gaussian, X, X, eps=constant(X), expect=lambda m, v, eps: m + np.exp(v / 2) * eps),
]
