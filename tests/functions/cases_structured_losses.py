"""The expectations here enumerate, one sample at a time, what the functions compute in bulk."""

import itertools

import numpy as np
from scipy import special

import staticgraph.functions as F
import staticgraph.links as L
from tests.functions.table import Case, fixed, integers, normal, positive


def hinge(x, t, norm="L1", reduce="mean"):
    loss = (1 + x - 2 * x * np.eye(x.shape[1])[t]).clip(0) ** int(norm[1])
    return loss if reduce == "no" else loss.sum() / len(x)


def contrastive(x0, x1, y, margin):
    distance = np.linalg.norm(x0 - x1, axis=1)
    return (np.where(y, distance, (margin - distance).clip(0)) ** 2).mean() / 2


def triplet(anchor, near, far):
    return (((anchor - near) ** 2).sum(1) - ((anchor - far) ** 2).sum(1) + 0.2).clip(0).mean()


def decov(h, reduce=None):
    covariance = np.cov(h.T, bias=True) - np.diag(h.var(0))
    return covariance if reduce else (covariance**2).sum() / 2


def clustering(embeddings, labels, delta_v, delta_d, count, norm):
    pulls, pushes, all_means = [[] for _ in range(count)], [], []
    for image, instances in zip(embeddings, labels, strict=True):
        groups = [image[:, instances == k].T for k in range(1, count + 1)]
        all_means.append(means := [group.sum(0) / max(len(group), 1) for group in groups])
        for pull, group, mean in zip(pulls, groups, means, strict=True):
            pull.extend((np.linalg.norm(group - mean, norm, 1) - delta_v).clip(0) ** 2)
        gaps = [np.linalg.norm(a - b, norm) for a, b in itertools.combinations(means, 2)]
        pushes.append(((2 * delta_d - np.array(gaps)).clip(0) ** 2).mean())
    size = np.linalg.norm(np.hstack(all_means), norm, 1).mean() / len(labels) / 1000
    return [np.mean([np.mean(pull or 0) for pull in pulls]), np.mean(pushes), size]


def negative_sampling(x, t, W, drawn):
    return F.negative_sampling(x, t, W, lambda shape: drawn.copy(), 2, reduce="no")


def logistic_against_drawn(x, t, W, drawn):
    scores = x @ W.T
    others = np.take_along_axis(scores, drawn[:, 1:], 1)
    return -(special.log_expit(scores[range(len(t)), t]) + special.log_expit(-others).sum(1)) * (
        t >= 0
    )


def black_out(x, t, W, samples):
    p = special.softmax(np.take_along_axis(x @ W.T, np.c_[t, samples], 1), 1)
    return -np.log(p[:, 0] * (1 - p[:, 1:]).prod(1)).mean()


def hierarchical_softmax(x, t, W):
    link = L.BinaryHierarchicalSoftmax(3, ((0, 1), ((2, 3), 4)))
    link.W = W
    return link(x, t)


def walk_down_the_tree(x, t, W):
    a, b, c, d = special.expit(W @ x.T)
    p = np.array([a * b, a * (1 - b), (1 - a) * c * d, (1 - a) * c * (1 - d), (1 - a) * (1 - c)])
    return -np.log(p[t, range(len(t))]).sum()


def by_sequence(steps):
    return [[step[i] for step in steps if i < len(step)] for i in range(len(steps[0]))]


def path_scores(cost, x):
    return {
        path: sum(row[y] for row, y in zip(x, path, strict=True)) + cost[path[:-1], path[1:]].sum()
        for path in itertools.product(range(len(cost)), repeat=len(x))
    }


def crf1d(cost, xs, ys, reduce):
    tables = [path_scores(cost, x) for x in by_sequence(xs)]
    pairs = zip(tables, by_sequence(ys), strict=True)
    return np.array([special.logsumexp([*table.values()]) - table[tuple(y)] for table, y in pairs])


def argmax_crf1d(cost, xs):
    tables = [path_scores(cost, x) for x in by_sequence(xs)]
    paths = [max(table, key=table.get) for table in tables]
    return np.array([max(t.values()) for t in tables]), [*map(np.array, by_sequence(paths))]


def ctc(x, t, blank, input_length=(4, 4), label_length=(2, 2), reduce="mean"):
    p, likelihoods = special.softmax(np.array(x), 2), np.zeros(len(t))
    for i, length in enumerate(input_length):
        for path in itertools.product(range(p.shape[2]), repeat=length):
            if [y for y, _ in itertools.groupby(path) if y != blank] == [*t[i, : label_length[i]]]:
                likelihoods[i] += p[range(length), i, path].prod()
    return -np.log(likelihoods).mean(() if reduce == "no" else 0)


def summary(y, t, label_num=3, beta=1.0):
    said, is_so = (np.eye(label_num)[labels[t >= 0]] for labels in (y.argmax(1), t))
    hits, support = (said * is_so).sum(0), is_so.sum(0)
    score = (1 + beta**2) * hits / (beta**2 * support + said.sum(0))
    return hits / said.sum(0), hits / support, score, support


def r2_score(pred, true, sample_weight=None, multioutput=None):
    centre = np.average(true, 0, sample_weight)
    left, whole = (np.average((true - x) ** 2, 0, sample_weight) for x in (pred, centre))
    return (1 - left / whole).mean(() if multioutput else 0)


X = normal(5, 3)
STEPS = [normal(3, 3), normal(2, 3), normal(2, 3), normal(1, 3)]
STEP_LABELS = [integers(0, 3, *step.shape[:1]) for step in STEPS]
IMAGE = normal(1, 3, 4, 5)
FRAMES = [normal(2, 3)] * 4
PREDICTIONS = (normal(90, 3), integers(-1, 3, 90))
CLUSTERING = F.discriminative_margin_based_clustering_loss
CTC = F.connectionist_temporal_classification

CASES = [
    Case(F.hinge, X, integers(0, 3, 5), expect=hinge),
    Case(F.hinge, X, integers(0, 3, 5), "L2", "no", expect=hinge),
    Case(F.contrastive, X, X, integers(0, 2, 5), 3.0, expect=contrastive),
    Case(F.triplet, X, X, X, expect=triplet),
    Case(F.decov, X, expect=decov),
    Case(F.decov, X, "no", expect=decov),
    Case(
        F.cross_covariance, X, normal(5, 2),
        expect=lambda y, z: (np.cov(y.T, z.T, bias=True)[:3, 3:] ** 2).sum() / 2,
    ),
    Case(CLUSTERING, IMAGE, integers(0, 4, 1, 4, 5), 0.5, 1.5, 3, 1, expect=clustering),
    # Chainer's gradient of this norm is NaN.
    Case(
        CLUSTERING, IMAGE, integers(0, 3, 1, 4, 5), 1.5, 1.5, 3, 2, expect=clustering,
        chainer="value",
    ),
    # Chainer's fails on this batch.
    Case(
        CLUSTERING, normal(2, 3, 4, 5), integers(0, 4, 2, 4, 5), 0.5, 1.5, 3, 2, expect=clustering,
        chainer=False,
    ),
    Case(
        negative_sampling, X, fixed([0, 5, -1, 2, 2]), normal(6, 3), integers(0, 6, 5, 3),
        expect=logistic_against_drawn,
    ),
    Case(F.black_out, X, integers(0, 6, 5), normal(6, 3), integers(0, 6, 5, 2), expect=black_out),
    Case(
        hierarchical_softmax, X, integers(0, 5, 5), normal(4, 3), expect=walk_down_the_tree,
        replays=False,  # It makes a new link at each call.
    ),
    Case(F.crf1d, normal(3, 3), STEPS, STEP_LABELS, "no", expect=crf1d),
    Case(F.argmax_crf1d, normal(3, 3), STEPS, expect=argmax_crf1d),
    Case(CTC, FRAMES, fixed([[1, 1], [2, 1]]), 0, expect=ctc),
    Case(CTC, FRAMES, fixed([[0, 1], [1, 0]]), 2, fixed([3, 4]), fixed([2, 1]), "no", expect=ctc),
    Case(F.classification_summary, *PREDICTIONS, 3, 2.0, expect=summary, gradients=0),
    Case(F.precision, *PREDICTIONS, 3, expect=lambda *a: summary(*a)[::3], gradients=0),
    Case(F.recall, *PREDICTIONS, 3, expect=lambda *a: summary(*a)[1::2], gradients=0),
    Case(F.f1_score, *PREDICTIONS, expect=lambda *a: summary(*a)[2:], gradients=0, replays=False),
    Case(F.r2_score, X, X, expect=r2_score, gradients=0),
    Case(F.r2_score, X, X, positive(5), "raw_values", expect=r2_score, gradients=0, chainer=False),
]  # fmt: skip
