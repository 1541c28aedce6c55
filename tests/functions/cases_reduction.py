import numpy as np
from scipy import special

import staticgraph.functions as F
from tests.functions.table import Case, fixed, normal, positive

X = normal(3, 4, 5)
AXES = [{}, {"axis": 1}, {"axis": (0, -1), "keepdims": True}]
TIED = fixed([[1.0, 3.0, 3.0], [2.0, 2.0, 5.0]])


def normalize(x, eps=1e-5, axis=1):
    return x / (np.linalg.norm(x, axis=axis, keepdims=True) + eps)


CASES = [
    Case(F.normalize, X, expect=normalize),
    Case(F.normalize, X, eps=0.1, axis=(0, 2), expect=normalize),
    Case(F.normalize, fixed([[0.0, 0.0]]), expect=normalize, smooth=False),
    Case(F.cumsum, X, axis=2, expect=np.cumsum),
    Case(F.cumsum, normal(3, 4), expect=np.cumsum),
    Case(F.cumprod, X, axis=1, expect=np.cumprod),
    Case(F.cumprod, fixed([2.0, 3.0, 0.0, 5.0, 0.5]), expect=np.cumprod),
    *(
        Case(getattr(F, name), X, **axes, expect=getattr(np, name))
        for name in ["sum", "mean", "max", "min"]
        for axes in AXES
    ),
    Case(F.max, TIED, axis=1, expect=np.max, smooth=False),
    Case(F.prod, normal(3, 4), axis=1, expect=np.prod),
    Case(F.prod, fixed([[0.0, 2.0, 3.0], [0.0, 0.0, 5.0]]), axis=1, expect=np.prod),
    Case(F.average, X, axis=1, weights=positive(4), expect=np.average),
    Case(F.average, normal(2, 3), weights=positive(2, 3), expect=np.average),
    Case(F.argmax, X, expect=np.argmax, gradients=0, replays=False),  # A 0-d integer is read.
    Case(F.argmax, TIED, axis=1, expect=np.argmax, gradients=0),
    Case(F.argmin, X, axis=-2, expect=np.argmin, gradients=0),
    Case(F.sum_to, X, (4, 1), expect=lambda x, _: x.sum((0, 2))[:, None]),
    Case(F.logsumexp, X, expect=special.logsumexp),
    Case(F.logsumexp, X, axis=(0, 2), expect=special.logsumexp),
    Case(F.batch_l2_norm_squared, X, expect=lambda x: (x * x).sum((1, 2))),
]
