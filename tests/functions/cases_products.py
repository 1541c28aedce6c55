import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from tests.functions.table import Case, booleans, fixed, integers, normal


def matmul(a, b, transa=False, transb=False):
    return (a.swapaxes(-1, -2) if transa else a) @ (b.swapaxes(-1, -2) if transb else b)


def linear(x, W, b=0, n_batch_axes=1):
    return x.reshape(*x.shape[:n_batch_axes], -1) @ W.T + b


def bilinear(e1, e2, W, *terms):
    y = np.einsum("mi,ijn,mj->mn", e1, W, e2)
    return y + e1 @ terms[0] + e2 @ terms[1] + terms[2] if terms else y


def embed_id(x, W, ignore_label=None):
    return np.array([0 * W[0] if i == ignore_label else W[i] for i in x.flat]).reshape(*x.shape, -1)


def sparse_matmul(values, row, col, dense, sparse_first, **options):
    sparse = sg.utils.CooMatrix(values.array, row, col, (3, 4), "other")
    sparse.data = values
    return F.sparse_matmul(*((sparse, dense) if sparse_first else (dense, sparse)), **options)


def dense_matmul(values, row, col, dense, sparse_first, **options):
    matrix = np.einsum("...e,...ei,...ej", values * (row >= 0), np.eye(3)[row], np.eye(4)[col])
    return matmul(*((matrix, dense) if sparse_first else (dense, matrix)), **options)


def attention(query, key, value, mask=0, causal=False, scale=None):
    scores = query @ key.swapaxes(-1, -2) * (scale or query.shape[-1] ** -0.5)
    allowed = np.tri(*scores.shape[-2:]) if causal else 1
    weights = np.exp(scores) * allowed * (mask if np.asarray(mask).dtype == bool else np.exp(mask))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ value


def attending(*args, **options):
    function = F.scaled_dot_product_attention
    heads = normal(2, 2, 5, 3), normal(2, 1, 4, 3), normal(2, 1, 4, 6)
    return Case(function, *heads, *args, **options, expect=attention, chainer=False)


def rms_norm(x, gamma=1):
    return gamma * x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)


ENTRIES = (normal(4), fixed([0, 2, 2, 1]), fixed([3, 0, 1, 1]))
BATCH_OF_ENTRIES = (normal(2, 3), fixed([[0, 1, 2], [2, 1, -1]]), fixed([[3, 3, 0], [1, 2, -1]]))
BILINEAR = (normal(5, 2), normal(5, 3), normal(2, 3, 4))

CASES = [
    Case(F.tensordot, normal(2, 3, 4), normal(3, 4, 5), expect=np.tensordot),
    Case(F.tensordot, normal(2, 3, 4), normal(4, 5, 2), ((2, 0), (0, 2)), expect=np.tensordot),
    Case(F.tensordot, normal(2), normal(3), 0, expect=np.tensordot),
    Case(F.einsum, "ij,jk", normal(2, 3), normal(3, 4), expect=np.einsum),
    Case(F.einsum, "bij,bj,ik->kb", normal(2, 3, 4), normal(2, 4), normal(3, 5), expect=np.einsum),
    Case(F.einsum, "iji,kl->jk", normal(3, 2, 3), normal(4, 2), expect=np.einsum),
    Case(F.einsum, "ii", normal(3, 3), expect=np.einsum),
    Case(F.einsum, "ba,->ab", normal(3, 2), normal(), expect=np.einsum),
    Case(F.einsum, "...i,...i->...", normal(2, 3, 4), normal(2, 3, 4), expect=np.einsum),
    Case(F.einsum, "...i,i...", normal(2, 1, 4), normal(4, 3), expect=np.einsum, chainer=False),
    Case(F.einsum, normal(2, 3), [0, 1], normal(3), [1], [1, 0], expect=np.einsum),
    Case(sparse_matmul, *ENTRIES, normal(4, 2), True, expect=dense_matmul),
    Case(sparse_matmul, *ENTRIES, normal(2, 4), False, transb=True, expect=dense_matmul),
    Case(sparse_matmul, *BATCH_OF_ENTRIES, normal(2, 3, 5), True, transa=True, expect=dense_matmul),
    attending(),
    attending(causal=True, scale=0.3),
    attending(normal(5, 4), label="added"),
    attending(booleans(2, 1, 5, 4), causal=True),
    Case(F.rms_norm, normal(2, 3, 5), normal(5), expect=rms_norm, chainer=False),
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
