import numpy as np

import staticgraph.functions as F
from tests.functions.table import Case, normal, uniform


def expit(x):
    return 1 / (1 + np.exp(-x))


def gates(x):
    return np.tanh(x[:, 0::4]) * expit(x[:, 1::4]), expit(x[:, 2::4]), x[:, 3::4]


def lstm(c, x):
    written, kept, shown = gates(x)
    c[: len(x)] = written + kept * c[: len(x)]
    return c, expit(shown) * np.tanh(c[: len(x)])


def slstm(c1, c2, x1, x2):
    (written1, kept1, shown1), (written2, kept2, shown2) = gates(x1), gates(x2)
    c = written1 + written2 + kept1 * c1 + kept2 * c2
    return c, expit(shown1 + shown2) * np.tanh(c)


def tree_lstm(c1, c2, x):
    a, i, o, f1, f2 = np.split(x, 5, 1)
    c = np.tanh(a) * expit(i) + expit(f1) * c1 + expit(f2) * c2
    return c, expit(o) * np.tanh(c)


def n_step(function, gates, layers, directions, **settings):
    """Three sequences of lengths 3, 2 and 1. Chainer's recording says what to expect."""
    cells = range(layers * directions)
    states = [normal(len(cells), 3, 2)] * (2 if gates == 4 else 1)
    below = [4 if cell < directions else 2 * directions for cell in cells]
    ws = [[uniform(-1, 1, 2, width)] * gates + [uniform(-1, 1, 2, 2)] * gates for width in below]
    bs = [[normal(2)] * (2 * gates) for _ in cells]
    xs = [normal(3, 4), normal(2, 4), normal(1, 4)]
    # Finite differences run the network twice for every weight, so only small ones get them.
    smooth = gates * len(cells) <= 4
    return Case(
        function,
        layers,
        0.0,
        *states,
        ws,
        bs,
        xs,
        **settings,
        expect=None,
        smooth=smooth,
        gradients=1,
    )


def decaying(h, x):
    return F.tanh(h * x) + x, h * h


def scanned(body, h, xs, reverse=False):
    ys = []
    for x in xs[:: -1 if reverse else 1]:
        h, ys = np.tanh(h * x) + x, [*ys, h * h]
    return h, np.stack(ys[:: -1 if reverse else 1])


CASES = [
    Case(F.scan, decaying, normal(3), normal(4, 3), expect=scanned, chainer=False),
    Case(F.scan, decaying, normal(3), normal(4, 3), reverse=True, expect=scanned, chainer=False),
    Case(F.lstm, normal(3, 9), normal(3, 36), expect=lstm),
    Case(F.lstm, normal(3, 2, 3), normal(2, 8, 3), expect=lstm),
    Case(F.slstm, normal(3, 2), normal(3, 2), normal(3, 8), normal(3, 8), expect=slstm),
    Case(F.tree_lstm, normal(3, 2), normal(3, 2), normal(3, 10), expect=tree_lstm),
    Case(F.zoneout, normal(3, 9), normal(3, 9), expect=None, chainer=False),
    Case(F.zoneout, normal(3, 2), normal(3, 2), 0.0, expect=lambda h, x, ratio: x),
    n_step(F.n_step_lstm, 4, 1, 1),
    n_step(F.n_step_bilstm, 4, 1, 2),
    n_step(F.n_step_gru, 3, 1, 1),
    n_step(F.n_step_bigru, 3, 1, 2),
    n_step(F.n_step_rnn, 1, 2, 1, activation="relu"),
    n_step(F.n_step_birnn, 1, 2, 2),
]
