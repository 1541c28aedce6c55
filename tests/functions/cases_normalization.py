import numpy as np

import staticgraph.functions as F
from tests.functions.table import Case, constant, normal, positive, uniform


def standard(x, axis, eps):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


def batch_axes(x, gamma, axis):
    return (0, *range(1 + gamma.ndim, x.ndim)) if axis is None else axis


def batch(x, gamma, beta, eps=2e-5, axis=None):
    axis = batch_axes(x, gamma, axis)
    return standard(x, axis, eps) * np.expand_dims(gamma, axis) + np.expand_dims(beta, axis)


def fixed_batch(x, *parameters, eps=2e-5, axis=None):
    gamma, beta, mean, var = (np.expand_dims(p, batch_axes(x, p, axis)) for p in parameters)
    return (x - mean) / np.sqrt(var + eps) * gamma + beta


def layer(x, gamma, beta):
    return standard(x, 1, 1e-5) * gamma + beta


def group(x, groups, gamma, beta):
    y = standard(x.reshape(len(x), groups, -1), 2, 1e-5).reshape(x.shape)
    return np.moveaxis(np.moveaxis(y, 1, -1) * gamma + beta, -1, 1)


def local_response(x, n=5, k=2, alpha=1e-4, beta=0.75):
    sums = [(x[:, max(c - n // 2, 0) : c + n // 2 + 1] ** 2).sum(1) for c in range(x.shape[1])]
    return x / (k + alpha * np.stack(sums, 1)) ** beta


def whitened(x, groups):
    parts = []
    for rows in np.split(x.swapaxes(0, 1).reshape(x.shape[1], -1), groups):
        u, s, vt = np.linalg.svd(np.cov(rows, bias=True) + 2e-5 * np.eye(len(rows)))
        parts.append(u / np.sqrt(s) @ vt @ (rows - rows.mean(1, keepdims=True)))
    return np.concatenate(parts).reshape(x.swapaxes(0, 1).shape).swapaxes(0, 1)


def batch_normalization(x, gamma, beta, mean, var):
    mean, var = F.copy(mean, x.device).array, F.copy(var, x.device).array
    y = F.batch_normalization(x, gamma, beta, running_mean=mean, running_var=var, decay=0.8)
    return y, mean, var


def batch_with_averages(x, gamma, beta, mean, var):
    return batch(x, gamma, beta), 0.8 * mean + 0.2 * x.mean(0), 0.8 * var + 0.2 * x.var(0, ddof=1)


def batch_renormalization(x, gamma, beta, rmax, dmax, mean, var):
    mean, var = F.copy(mean, x.device).array, F.copy(var, x.device).array
    y = F.batch_renormalization(x, gamma, beta, rmax, dmax, 2e-5, mean, var, 0.8, True)
    return y, mean, var


IMAGES, EACH = normal(4, 3, 2, 5), normal(3)
AVERAGES = constant(EACH), constant(positive(3))

CASES = [
    Case(F.batch_normalization, IMAGES, EACH, EACH, expect=batch),
    Case(F.batch_normalization, IMAGES, normal(3, 2), normal(3, 2), eps=0.1, expect=batch),
    Case(F.batch_normalization, IMAGES, normal(5), normal(5), axis=(0, 1, 2), expect=batch),
    Case(F.batch_normalization, uniform(99, 101, 32, 3), EACH, EACH, expect=batch, tolerance=1e-4),
    Case(
        batch_normalization,
        normal(6, 3),
        EACH,
        EACH,
        *AVERAGES,
        expect=batch_with_averages,
        smooth=False,
    ),
    Case(F.fixed_batch_normalization, IMAGES, EACH, EACH, EACH, positive(3), expect=fixed_batch),
    Case(
        F.fixed_batch_normalization,
        normal(2, 4, 3),
        EACH,
        EACH,
        *AVERAGES,
        axis=(0, 1),
        expect=fixed_batch,
    ),
    # The correction is a constant to the gradient, so finite differences disagree with it.
    Case(batch_renormalization, IMAGES, EACH, EACH, 1.1, 0.6, *AVERAGES, expect=None, smooth=False),
    Case(F.fixed_batch_renormalization, IMAGES, EACH, EACH, *AVERAGES, expect=fixed_batch),
    Case(F.decorrelated_batch_normalization, normal(9, 6, 2), groups=2, expect=whitened),
    # Chainer's gradient for the mean disagrees with finite differences.
    Case(
        F.fixed_decorrelated_batch_normalization,
        normal(3, 6),
        normal(2, 3),
        normal(2, 3, 3),
        2,
        expect=None,
        chainer="value",
    ),
    Case(F.layer_normalization, normal(4, 19), normal(19), normal(19), expect=layer),
    Case(F.group_normalization, normal(2, 6, 2, 3), 2, normal(6), normal(6), expect=group),
    Case(F.group_normalization, normal(2, 3, 7), 3, EACH, EACH, expect=group),
    Case(F.local_response_normalization, normal(2, 7, 2, 3), expect=local_response),
    Case(F.local_response_normalization, normal(2, 7, 3), 4, 1, 0.5, 0.6, expect=local_response),
    Case(F.local_response_normalization, normal(2, 2), 9, alpha=0.3, expect=local_response),
]
