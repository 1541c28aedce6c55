import numpy as np

import staticgraph.functions as F
from tests.functions.table import Case, fixed, normal

X = normal(2, 3, 4)


def like_numpy(name, *args, **kwargs):
    return Case(getattr(F, name), *args, **kwargs, expect=getattr(np, name))


def two_of_four(x):
    return F.separate(x, 2)[::2]


CASES = [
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
