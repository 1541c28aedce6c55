"""Dynamic programs over the labellings of sequences. Each row is one sequence."""

from __future__ import annotations

import math

from numpy import ndarray

_UNDERFLOWING = 1e-200


def _log_sum(a: float, b: float, c: float) -> tuple[float, float, float, float]:
    """Return the logarithm of a sum that is given by logarithms, and each term's share."""
    top = max(a, b, c)
    if top == -math.inf:
        return a + b + c, 0.0, 0.0, 0.0
    a, b, c = _scaled(a, top), _scaled(b, top), _scaled(c, top)
    share = 1 / (a + b + c)
    return top - math.log(share), a * share, b * share, c * share


def _scaled(x: float, top: float) -> float:
    return 1.0 if x == top else 0.0 if x == -math.inf else math.exp(x - top)


def ctc_forward(
    scores: ndarray, states: ndarray, may_skip: ndarray, frames: ndarray, last: ndarray,
    loss: ndarray, shares: ndarray, reach: ndarray,
) -> None:  # fmt: skip
    """`shares[n, t, s]` says how much of state `s` came from itself, and from one and two before.

    The end is one more frame, in which the last state gathers the one before it.
    """
    for n in range(len(scores)):
        now, end = reach[n], last[n] + 2  # Two states that nothing reaches come first.
        now[:] = -math.inf
        now[2] = 0
        for t in range(frames[n]):
            for s in range(min(last[n], 2 * t + 1), -1, -1):
                skip = now[s] if may_skip[n, s] else -math.inf
                total, a, b, c = _log_sum(now[s + 2], now[s + 1], skip)
                now[s + 2] = total + scores[n, t, states[n, s]]
                shares[n, t, s, 0], shares[n, t, s, 1], shares[n, t, s, 2] = a, b, c
        total, a, b, _ = _log_sum(now[end], now[end - 1], -math.inf)
        shares[n, frames[n], last[n], 0], shares[n, frames[n], last[n], 1] = a, b
        loss[n] = -total


def ctc_backward(
    gy: ndarray, shares: ndarray, states: ndarray, frames: ndarray, last: ndarray,
    gx: ndarray, flow: ndarray,
) -> None:  # fmt: skip
    for n in range(len(gy)):
        now = flow[n]
        now[last[n] + 2] = -gy[n]
        for t in range(frames[n], -1, -1):
            for s in range(last[n] + 1):
                passing = now[s + 2]
                if t < frames[n]:
                    gx[n, t, states[n, s]] += passing
                now[s + 2] = passing * shares[n, t, s, 0]
                now[s + 1] += passing * shares[n, t, s, 1]
                now[s] += passing * shares[n, t, s, 2]


def _normalize(logarithms: ndarray, weights: ndarray) -> float:
    """Set `weights` to the exponentials over the largest of them, and return its logarithm."""
    top = -math.inf
    for value in logarithms:
        top = max(top, value)
    top = top if math.isfinite(top) else 0.0
    for i in range(len(weights)):
        weights[i] = math.exp(logarithms[i] - top)
    return top


def _dot(a: ndarray, b: ndarray) -> float:
    total = 0.0
    for i in range(min(len(a), len(b))):
        total += a[i] * b[i]
    return total


def _exact_shares(before: ndarray, cost: ndarray, shares: ndarray) -> tuple[float, float]:
    """For a label whose every way in has underflowed: return a scale, and the shares' sum."""
    for i in range(len(shares)):
        shares[i] = before[i] + cost[i]
    top, total = _normalize(shares, shares), 0.0
    for share in shares:
        total += share
    return top, total


def crf_forward(
    cost: ndarray, factors: ndarray, scales: ndarray, x: ndarray, lengths: ndarray,
    result: ndarray, reach: ndarray, work: ndarray,
) -> None:  # fmt: skip
    """`cost[j, i]` scores `i` followed by `j`. Its exponential is `factors[j, i] * exp(scales[j])`,
    so that a step takes an exponential for each label, and not for each pair.
    """
    for n in range(len(x)):
        weights = work[n, 0]
        for j in range(x.shape[2]):
            reach[n, 0, j] = x[n, 0, j]
        for t in range(1, lengths[n]):
            top = _normalize(reach[n, t - 1], weights)
            for j in range(x.shape[2]):
                scale, total = top + scales[j], _dot(weights, factors[j])
                if total < _UNDERFLOWING:
                    scale, total = _exact_shares(reach[n, t - 1], cost[j], work[n, 1])
                reach[n, t, j] = scale + math.log(total) + x[n, t, j]
        top = _normalize(reach[n, lengths[n] - 1], weights)
        result[n] = top + math.log(weights.sum())


def crf_backward(
    cost: ndarray, factors: ndarray, gy: ndarray, reach: ndarray, lengths: ndarray,
    g_cost: ndarray, gx: ndarray, work: ndarray,
) -> None:  # fmt: skip
    labels = gx.shape[2]
    for n in range(len(gy)):
        weights, shares, after, before = work[n, 0], work[n, 1], work[n, 2], work[n, 3]
        _normalize(reach[n, lengths[n] - 1], weights)
        scale = gy[n] / weights.sum()
        for j in range(labels):
            after[j] = weights[j] * scale
        for t in range(lengths[n] - 1, -1, -1):
            for j in range(labels):
                gx[n, t, j], before[j] = after[j], 0
            if t == 0:
                break
            _normalize(reach[n, t - 1], weights)
            for j in range(labels):
                if after[j] == 0:
                    continue
                total = 0.0
                for i in range(labels):
                    shares[i] = weights[i] * factors[j, i]
                    total += shares[i]
                if total < _UNDERFLOWING:
                    total = _exact_shares(reach[n, t - 1], cost[j], shares)[1]
                scale = after[j] / total
                for i in range(labels):
                    before[i] += shares[i] * scale
                    g_cost[n, j, i] += shares[i] * scale
            after, before = before, after


def viterbi(
    cost: ndarray, x: ndarray, lengths: ndarray, path: ndarray, best: ndarray, choices: ndarray
) -> None:
    """Of equal scores the first label wins, and NaN wins over numbers, as in `argmax`."""
    labels = x.shape[2]
    for n in range(len(x)):
        for j in range(labels):
            best[n, 0, j] = x[n, 0, j]
        for t in range(1, lengths[n]):
            for j in range(labels):
                choice, top = 0, best[n, t - 1, 0] + cost[j, 0]
                for i in range(1, labels):
                    score = best[n, t - 1, i] + cost[j, i]
                    if top == top and not score <= top:
                        choice, top = i, score
                best[n, t, j], choices[n, t, j] = top + x[n, t, j], choice
        ends, label = best[n, lengths[n] - 1], 0
        for j in range(1, labels):
            if ends[label] == ends[label] and not ends[j] <= ends[label]:
                label = j
        for t in range(lengths[n] - 1, -1, -1):
            path[n, t], label = label, choices[n, t, label]
