import numpy as np

import staticgraph.functions as F
from tests.functions.table import Case, fixed, integers, normal


def matmul(a, b, transa=False, transb=False):
    return (a.swapaxes(-1, -2) if transa else a) @ (b.swapaxes(-1, -2) if transb else b)


def linear(x, W, b=0, n_batch_axes=1):
    return x.reshape(*x.shape[:n_batch_axes], -1) @ W.T + b


def bilinear(e1, e2, W, *terms):
    y = np.einsum("mi,ijn,mj->mn", e1, W, e2)
    return y + e1 @ terms[0] + e2 @ terms[1] + terms[2] if terms else y


def embed_id(x, W, ignore_label=None):
    return np.array([0 * W[0] if i == ignore_label else W[i] for i in x.flat]).reshape(*x.shape, -1)


BILINEAR = (normal(5, 2), normal(5, 3), normal(2, 3, 4))

CASES = [
    Case(F.matmul, normal(4, 3), normal(3, 5), expect=matmul),
    Case(F.matmul, normal(3, 4), normal(5, 3), transa=True, transb=True, expect=matmul),
    Case(F.matmul, normal(2, 1, 4, 3), normal(1, 2, 5, 3), transb=True, expect=matmul),
    Case(F.matmul, normal(3), normal(3), expect=matmul),
    Case(F.matmul, normal(2, 4, 3), normal(3), expect=matmul, chainer=False),
    Case(F.batch_matmul, normal(2, 3, 4), normal(2, 3, 5), transa=True, expect=matmul),
    Case(F.batch_matmul, normal(2, 3, 4), normal(2, 4), expect=lambda a, b: a @ b[..., None]),
    Case(F.linear, normal(7, 13), normal(19, 13), normal(19), expect=linear),
    Case(F.linear, normal(4, 2, 3), normal(5, 6), expect=linear),
    Case(F.linear, normal(4, 2, 3), normal(5, 3), normal(5), n_batch_axes=2, expect=linear),
    Case(F.bilinear, *BILINEAR, expect=bilinear),
    Case(F.bilinear, *BILINEAR, normal(2, 4), normal(3, 4), normal(4), expect=bilinear),
    Case(F.embed_id, integers(0, 5, 3, 4), normal(5, 3), expect=embed_id),
    Case(F.embed_id, fixed([-1, 0, 4]), normal(5, 3), expect=embed_id),
    Case(F.embed_id, integers(-1, 3, 9), normal(5, 3), ignore_label=-1, expect=embed_id),
    Case(F.embed_id, fixed([7, 0, 4]), normal(5, 3), ignore_label=7, expect=embed_id),
]
