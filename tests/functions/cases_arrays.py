import numpy as np

import staticgraph.functions as F
from tests.functions.table import Case, Input, fixed, integers, normal

X = normal(2, 3, 4)


def like_numpy(name, *args, **kwargs):
    return Case(getattr(F, name), *args, **kwargs, expect=getattr(np, name))


def two_of_four(x):
    return F.separate(x, 2)[::2]


def added_at(a, slices, b):
    np.add.at(a, slices, b)
    return a


def strided(x, shape, strides, storage_offset=0):
    return x.ravel()[storage_offset + np.tensordot(strides, np.indices(shape), 1)]


def pad_sequence(xs, length=None, padding=0):
    length = length or max(map(len, xs))
    return np.array([[*x, *np.full((length - len(x), *x.shape[1:]), padding)] for x in xs])


def transpose_sequence(xs):
    return [np.array([x[time] for x in xs if time < len(x)]) for time in range(len(xs[0]))]


def depth2space(X, r):
    groups = np.split(X, r * r, 1)
    return sum(np.kron(part, np.eye(r * r)[i].reshape(r, r)) for i, part in enumerate(groups))


def space2depth(X, r):
    return np.hstack([X[:, :, i::r, j::r] for i in range(r) for j in range(r)])


PERMUTATION = Input((4,), lambda rng, shape: rng.permutation(4))
MASK = fixed([True, False, True])
KEYS = [1, (..., None, slice(None, None, -2)), (slice(None), integers(-3, 3, 5), 2)]
PADDING_MODES = ["edge", "reflect", "symmetric", "wrap", "maximum", "mean", "minimum"]
SEQUENCES = [normal(4, 2), normal(2, 2), normal(2, 2), normal(1, 2)]

CASES = [
    *(Case(F.get_item, X, key, expect=np.ndarray.__getitem__) for key in KEYS),
    Case(F.get_item, X, (0, MASK), expect=np.ndarray.__getitem__, replays=False),
    Case(F.select_item, normal(5, 3), integers(0, 3, 5), expect=lambda x, t: x[range(5), t]),
    Case(F.scatter_add, normal(3, 2), integers(-3, 3, 7), normal(7, 2), expect=added_at),
    Case(F.scatter_add, X, KEYS[2], normal(2, 5), expect=added_at),
    Case(F.scatter_add, X, KEYS[1], normal(2, 3, 1, 2), expect=added_at),
    Case(F.permutate, X, PERMUTATION, 2, expect=np.take),
    Case(F.permutate, X, PERMUTATION, 2, True, expect=lambda x, i, *_: x[..., i.argsort()]),
    Case(F.as_strided, X, (3, 4), (5, 2), expect=strided),
    Case(F.as_strided, X, (2, 3, 2), (0, -1, 3), storage_offset=7, expect=strided),
    like_numpy("repeat", X, 2),
    like_numpy("repeat", X, 3, axis=1),
    like_numpy("repeat", X, (2, 0, 1), axis=1),
    like_numpy("diagonal", X),
    like_numpy("diagonal", X, -1, 2, 1),
    like_numpy("diagonal", X, 2, 1, 2),
    like_numpy("pad", X, 1, "constant"),
    like_numpy("pad", X, ((0, 0), (1, 2), (3, 0)), "constant", constant_values=1.5),
    like_numpy("pad", normal(2, 3), (1, 2), "constant", constant_values=((1, 2), (3, 4))),
    # Chainer's gradient leaves out the padding's share in these modes.
    *(like_numpy("pad", normal(3, 4), (3, 3), mode, chainer="value") for mode in PADDING_MODES),
    Case(F.pad_sequence, SEQUENCES[::-1], expect=pad_sequence),
    Case(F.pad_sequence, [integers(0, 9, 2)] * 2, 3, -1, expect=pad_sequence, gradients=0),
    Case(F.transpose_sequence, SEQUENCES, expect=transpose_sequence),
    Case(F.depth2space, normal(2, 8, 2, 3), 2, expect=depth2space),
    Case(F.space2depth, normal(2, 2, 3, 6), 3, expect=space2depth),
    Case(F.copy, X, -1, expect=lambda x, _: x),
    like_numpy("reshape", X, (4, -1)),
    like_numpy("expand_dims", X, -1),
    like_numpy("squeeze", normal(1, 3, 1)),
    like_numpy("squeeze", normal(1, 3, 1), axis=-1),
    like_numpy("transpose", X),
    like_numpy("transpose", X, (1, -1, 0)),
    like_numpy("swapaxes", X, 0, -1),
    like_numpy("moveaxis", X, 0, -1),
    like_numpy("moveaxis", X, (0, 1), (2, 0)),
    like_numpy("rollaxis", X, 2),
    like_numpy("rollaxis", X, 0, 3),
    like_numpy("rollaxis", X, 0, -1),
    like_numpy("flip", X, -1),
    like_numpy("flipud", X),
    like_numpy("fliplr", X),
    like_numpy("broadcast_to", normal(3, 1), (2, 3, 4)),
    like_numpy("tile", normal(2, 3), 2),
    like_numpy("tile", normal(2, 3), (2, 1, 3)),
    like_numpy("stack", [X, X, X], axis=-2),
    like_numpy("hstack", [normal(2), normal(3)]),
    like_numpy("hstack", [X, normal(2, 1, 4)]),
    like_numpy("vstack", [normal(3), normal(3)]),
    like_numpy("vstack", [X, normal(1, 3, 4)]),
    like_numpy("dstack", [normal(3), normal(3)]),
    like_numpy("dstack", [X, normal(2, 3, 1)]),
    Case(F.identity, X, normal(2), expect=lambda *xs: xs),
    Case(F.flatten, X, expect=np.ravel),
    Case(F.broadcast, normal(3, 1), normal(4), expect=np.broadcast_arrays),
    Case(F.concat, [normal(2, 3), normal(2, 0), normal(2, 4)], expect=np.hstack),
    Case(F.concat, [X, normal(1, 3, 4)], axis=0, expect=np.concatenate),
    Case(F.split_axis, X, 2, -1, expect=np.split),
    Case(F.split_axis, X, [1, 1, 3], 2, expect=np.split),
    Case(F.split_axis, X, fixed([1, 2]), 1, expect=np.split, replays=False),
    Case(F.separate, X, axis=1, expect=lambda x, axis: list(x.swapaxes(0, 1))),
    Case(two_of_four, X, expect=lambda x: [x[..., 0], x[..., 2]]),
]
