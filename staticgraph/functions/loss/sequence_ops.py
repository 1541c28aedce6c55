"""The dynamic programs behind CTC and the linear-chain CRF. Sequences lie along axis 0."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.core.routine import library
from staticgraph.functions.math.reduction import log_sum_exp
from staticgraph.ir import Spec, Value, operation, ops
from staticgraph.ir.routines import Looped, call
from staticgraph.ir.spec import INDEX

IMPOSSIBLE = -1e10  # The logarithm of 0, kept finite so that gradients stay numbers.
_REAL = np.dtype(np.float64)


def _at(x: Value, time: int) -> Value:
    return ops.reshape(ops.slice_axis(x, 1, time, time + 1), (x.shape[0], *x.shape[2:]))


def _column(x: Value) -> Value:
    return ops.reshape(x, (*x.shape, 1))


def delayed(x: Value, states: int, fill: float) -> Value:
    return ops.slice_axis(ops.pad(x, [(states, 0)], fill), 1, 0, x.shape[1])


@operation
class CtcLoss(Looped):
    """(log-probabilities, each state's symbol, may skip, frames, last state) -> each one's loss.

    For labels that cannot fit their input, it is infinite or about `-IMPOSSIBLE`.
    """

    def infer(self, scores: Any, *others: Any) -> Spec:
        return Spec(scores.shape[:1], scores.dtype)

    def expand(self, scores: Any, states: Any, may_skip: Any, frames: Any, last: Any) -> Value:
        state, row = ops.iota(states, 1), ops.iota(states, 0) * scores.shape[2]
        reach = ops.where(ops.equal(state, 0), 0, ops.full(states.shape, IMPOSSIBLE, scores))
        for time in range(scores.shape[1]):
            now = _at(scores, time)
            emission = ops.take(ops.reshape(now, (now.size,)), row + states)
            skip = ops.where(may_skip, delayed(reach, 2, IMPOSSIBLE), IMPOSSIBLE)
            ways = ops.concat([*map(_column, (reach, delayed(reach, 1, IMPOSSIBLE), skip))], 2)
            is_running = ops.greater(_column(frames), time)
            reach = ops.where(is_running, log_sum_exp(ways, 2) + emission, reach)
        last = _column(last)
        is_end = ops.bitwise_or(ops.equal(state, last), ops.equal(state, last - 1))
        return -log_sum_exp(ops.where(is_end, reach, IMPOSSIBLE), 1)

    def _forward(self, scores: Any, states: Any, *others: Any) -> list[Value]:
        (batch, length, _), count = scores.shape, states.shape[1]
        shares, reach = ((batch, length + 1, count, 3), scores.dtype), ((batch, count + 2), _REAL)
        routine = library("sequences.ctc_forward", "rrrrr", 20)
        return call(routine, [scores, states, *others], self.infer(scores), shares, reach)

    def by_routines(self, *operands: Any) -> Value:
        return self._forward(*operands)[0]

    def gradient_by_routines(self, wrt: int, gy: Any, *operands: Any) -> Value:
        (scores, states, _, *lengths), (_, shares, reach) = operands, self._forward(*operands)
        results = (scores.shape, scores.dtype), (reach.shape, _REAL)
        routine = library("sequences.ctc_backward", "rrrrr", 3)
        return call(routine, [gy, shares, states, *lengths], *results)[0]


@operation
class CrfPartition(Looped):
    """(cost, scores, lengths) -> the logarithm of the sum over all paths, for each sequence."""

    def infer(self, cost: Any, x: Any, lengths: Any) -> Spec:
        return Spec(x.shape[:1], x.dtype)

    def expand(self, cost: Any, x: Any, lengths: Any) -> Value:
        reach = _at(x, 0)
        for time in range(1, x.shape[1]):
            extended = log_sum_exp(_column(reach) + cost, 1) + _at(x, time)
            reach = ops.where(ops.greater(_column(lengths), time), extended, reach)
        return log_sum_exp(reach, 1)

    def _forward(self, cost: Any, x: Any, lengths: Any) -> tuple[list[Value], list[Value]]:
        cost = ops.transpose(ops.cast(cost, _REAL))
        scales = ops.max(cost, 1)
        scales = ops.where(ops.less(abs(scales), np.inf), scales, 0)
        tables = [cost, ops.exp(cost - _column(scales))]
        work = (x.shape[0], 2, x.shape[2]), _REAL
        routine = library("sequences.crf_forward", "wwwrr", 40)
        results = self.infer(cost, x, lengths), (x.shape, _REAL), work
        return tables, call(routine, [*tables, scales, x, lengths], *results)

    def by_routines(self, *operands: Any) -> Value:
        return self._forward(*operands)[1][0]

    def gradient_by_routines(self, wrt: int, gy: Any, cost: Any, x: Any, lengths: Any) -> Value:
        (tables, (_, reach, _)), (batch, _, labels) = self._forward(cost, x, lengths), x.shape
        results = ((batch, labels, labels), _REAL), (x.shape, x.dtype), ((batch, 4, labels), _REAL)
        routine = library("sequences.crf_backward", "wwrrr", 40)
        g_costs, gx, _ = call(routine, [*tables, gy, reach, lengths], *results)
        return gx if wrt else ops.cast(ops.transpose(ops.sum(g_costs, 0)), cost.dtype)


@operation
class BestPath(Looped):
    """(cost, scores, lengths) -> each sequence's best labels, and after its end any others."""

    differentiable = False

    def infer(self, cost: Any, x: Any, lengths: Any) -> Spec:
        return Spec(x.shape[:2], INDEX)

    def expand(self, cost: Any, x: Any, lengths: Any) -> Value:
        best, predecessors = _at(x, 0), []
        for time in range(1, x.shape[1]):
            scores, is_running = _column(best) + cost, ops.greater(_column(lengths), time)
            choices = ops.cast(ops.argmax(scores, 1), INDEX)
            predecessors.append(ops.where(is_running, choices, ops.iota(best, 1)))
            best = ops.where(is_running, ops.max(scores, 1) + _at(x, time), best)
        path, rows = [_column(ops.cast(ops.argmax(best, 1), INDEX))], ops.iota(best, 0)
        for choices in reversed(predecessors):
            path.append(ops.take(ops.reshape(choices, (best.size,)), rows * x.shape[2] + path[-1]))
        return ops.concat(path[::-1], 1)

    def by_routines(self, cost: Any, x: Any, lengths: Any) -> Value:
        results = self.infer(cost, x, lengths), (x.shape, x.dtype), (x.shape, INDEX)
        routine = library("sequences.viterbi", "wrr", 20)
        return call(routine, [ops.transpose(cost), x, lengths], *results)[0]
