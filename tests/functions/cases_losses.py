import numpy as np
from scipy import special, stats

import staticgraph.functions as F
from tests.functions.table import Case, Input, constant, fixed, integers, normal, positive, uniform


def mean_of_counted(losses, counted, normalize, reduce):
    losses = np.where(counted, losses, 0)
    count = max(counted.sum(), 1) if normalize else len(losses)
    return losses if reduce == "no" else losses.sum() / count


def cross_entropy(x, t, normalize=True, class_weight=None, ignore_label=-1, reduce="mean"):
    labels = np.where(t == ignore_label, 0, t)
    losses = -np.take_along_axis(special.log_softmax(x, 1), labels[:, None], 1)[:, 0]
    weights = 1 if class_weight is None else class_weight[labels]
    return mean_of_counted(losses * weights, t != ignore_label, normalize, reduce)


def soft_cross_entropy(x, t, soft_target_loss):
    loss = special.rel_entr(t, special.softmax(x, 1))
    return (loss + special.entr(t) * (soft_target_loss == "cross-entropy")).sum(1).mean()


def sigmoid_cross_entropy(x, t, normalize=True, reduce="mean"):
    return mean_of_counted(-special.log_expit((2 * t - 1) * x), t != -1, normalize, reduce)


def huber(x, t, delta, reduce=None):
    return special.huber(delta, x - t).sum(() if reduce else 1)


def accuracy(y, t, ignore_label=None):
    return (y.argmax(1) == t)[t != ignore_label].mean()


def labelled(*args, **options):
    return Case(F.softmax_cross_entropy, *args, **options, expect=cross_entropy)


X = normal(4, 3)
PROBABILITIES = constant(Input((4, 3), lambda rng, shape: rng.dirichlet([1, 1, 1], 4)))

CASES = [
    labelled(normal(9, 10), integers(0, 10, 9)),
    labelled(normal(9, 3), integers(-1, 3, 9), normalize=False),
    labelled(normal(2, 3, 4, 2), integers(-1, 3, 2, 4, 2)),
    labelled(normal(2, 3, 4), integers(0, 3, 2, 4), ignore_label=1, reduce="no"),
    labelled(normal(3, 3), fixed([255, 0, 2]), ignore_label=255),
    labelled(normal(9, 3), integers(-1, 3, 9), class_weight=constant(positive(3))),
    labelled(normal(2, 3), fixed([-1, -1]), label="all-ignored"),
    labelled(fixed([[1000.0, -1000.0], [0.0, 0.5]]), fixed([1, 0]), tolerance=1e-4, gradients=1),
    *(
        Case(
            F.softmax_cross_entropy, X, PROBABILITIES, soft_target_loss=kind,
            expect=soft_cross_entropy,
        )
        for kind in ["cross-entropy", "kl-divergence"]
    ),
    *(
        Case(
            F.sigmoid_cross_entropy, X, integers(-1, 2, 4, 3), **options,
            expect=sigmoid_cross_entropy,
        )
        for options in [{}, {"normalize": False}, {"reduce": "no"}]
    ),
    Case(F.squared_error, X, X, expect=lambda a, b: (a - b) ** 2),
    Case(F.squared_difference, X, X, expect=lambda a, b: (a - b) ** 2),
    Case(F.mean_squared_error, X, X, expect=lambda a, b: ((a - b) ** 2).mean()),
    Case(F.absolute_error, X, X, expect=lambda a, b: abs(a - b)),
    Case(F.mean_absolute_error, X, X, expect=lambda a, b: abs(a - b).mean()),
    Case(F.huber_loss, X, X, 0.8, expect=huber),
    Case(F.huber_loss, normal(9), normal(9), 1.0, reduce="no", expect=huber),
    Case(
        F.bernoulli_nll, uniform(0, 1, 4, 3), X,
        expect=lambda x, y: -(x * special.log_expit(y) + (1 - x) * special.log_expit(-y)).sum(),
    ),
    Case(
        F.gaussian_nll, X, X, X, reduce="no",
        expect=lambda x, m, v, reduce: -stats.norm.logpdf(x, m, np.exp(v / 2)),
    ),
    Case(
        F.gaussian_kl_divergence, X, X,
        expect=lambda m, v: -(1 + v - m**2 - np.exp(v)).sum() / 2,
    ),
    Case(F.accuracy, normal(20, 3), integers(0, 3, 20), expect=accuracy, gradients=0),
    Case(F.accuracy, normal(5, 3, 4), integers(-1, 3, 5, 4), -1, expect=accuracy, gradients=0),
    Case(
        F.binary_accuracy, normal(20), integers(-1, 2, 20), gradients=0,
        expect=lambda y, t: ((y >= 0) == t)[t != -1].mean(),
    ),
]  # fmt: skip
