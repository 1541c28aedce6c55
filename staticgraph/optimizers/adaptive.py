"""Optimizers that scale each element's step by the history of its gradient."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.core.update_rule import BuiltInRule
from staticgraph.core.variable import Variable
from staticgraph.optimizers.base import BuiltInOptimizer
from staticgraph.optimizers.rowwise import RowwiseRule
from staticgraph.optimizers.subnormals import clear_subnormals
from staticgraph.support import unpatched
from staticgraph.support.arrays import Array


def _blend(average: Array, value: Array, kept: Array) -> Array:
    """Move a running average, in place."""
    average *= kept
    average += (1 - kept) * value
    return average


class AdaGradRule(RowwiseRule):
    state_names = ("h",)

    def _spares_other_rows(self, param: Variable) -> bool:
        return self.hyperparam.eps >= np.finfo(param.dtype).smallest_normal  # Else 0 / 0 may come.

    def _step(self, data: Array, grad: Array, state: dict[str, Any] | None = None) -> None:
        number, h = self.hyperparam.operand, (state or self.state)["h"]
        h += grad * grad
        data -= number("lr") * grad / (unpatched.sqrt(h) + number("eps"))


class AdaGrad(BuiltInOptimizer, rule=AdaGradRule):
    """Divides by the root of the sum of all squared gradients so far."""

    lr: float = 0.001
    eps: float = 1e-8


class AdaDeltaRule(BuiltInRule):
    state_names = ("msg", "msdx")

    def _step(self, data: Array, grad: Array) -> None:
        state, rho, eps = self.state, self.hyperparam.operand("rho"), self.hyperparam.operand("eps")
        square = _blend(state["msg"], grad * grad, rho)
        change = unpatched.sqrt((state["msdx"] + eps) / (square + eps)) * grad
        _blend(state["msdx"], change * change, rho)
        data -= change
        clear_subnormals(self._steps.operand(), square, state["msdx"])


class AdaDelta(BuiltInOptimizer, rule=AdaDeltaRule):
    """Scales by the ratio of recent steps to recent gradients, so it has no learning rate."""

    rho: float = 0.95
    eps: float = 1e-6


class RMSpropRule(BuiltInRule):
    state_names = ("ms",)

    def _step(self, data: Array, grad: Array) -> None:
        number = self.hyperparam.operand
        square, eps = _blend(self.state["ms"], grad * grad, number("alpha")), number("eps")
        root = (
            unpatched.sqrt(square + eps)
            if self.hyperparam.eps_inside_sqrt
            else unpatched.sqrt(square) + eps
        )
        data -= number("lr") * grad / root
        clear_subnormals(self._steps.operand(), square)


class RMSprop(BuiltInOptimizer, rule=RMSpropRule):
    """Divides by the root of a running mean of squared gradients."""

    lr: float = 0.01
    alpha: float = 0.99
    eps: float = 1e-8
    eps_inside_sqrt: bool = False


class RMSpropGravesRule(BuiltInRule):
    state_names = ("n", "g", "delta")

    def _step(self, data: Array, grad: Array) -> None:
        number, state = self.hyperparam.operand, self.state
        square = _blend(state["n"], grad * grad, number("alpha"))
        mean, delta = _blend(state["g"], grad, number("alpha")), state["delta"]
        delta *= number("momentum")
        delta -= number("lr") * grad / unpatched.sqrt(square - mean * mean + number("eps"))
        data += delta
        clear_subnormals(self._steps.operand(), square, mean, delta)


class RMSpropGraves(BuiltInOptimizer, rule=RMSpropGravesRule):
    """RMSprop that divides by the gradient's running deviation, with momentum."""

    lr: float = 1e-4
    alpha: float = 0.95
    momentum: float = 0.9
    eps: float = 1e-4


class SMORMS3Rule(BuiltInRule):
    state_names = ("mem", "g", "g2")

    def init_state(self, param: Variable) -> None:
        super().init_state(param)
        self.state["mem"] += 1

    def _step(self, data: Array, grad: Array) -> None:
        number, state = self.hyperparam.operand, self.state
        memory, eps = state["mem"], number("eps")
        kept = memory / (memory + 1)
        mean, square = _blend(state["g"], grad, kept), _blend(state["g2"], grad * grad, kept)
        agreement = mean * mean / (square + eps)
        data -= grad * unpatched.minimum(agreement, number("lr")) / (unpatched.sqrt(square) + eps)
        memory *= 1 - agreement
        memory += 1
        clear_subnormals(self._steps.operand(), mean, square)


class SMORMS3(BuiltInOptimizer, rule=SMORMS3Rule):
    """RMSprop whose memory lengthens, and whose step shrinks, where gradients disagree."""

    lr: float = 0.001
    eps: float = 1e-16


class MSVAGRule(BuiltInRule):
    state_names = ("m", "v")

    def init_state(self, param: Variable) -> None:
        self.hyperparam.confine("beta", -1, 1)
        super().init_state(param)

    def _step(self, data: Array, grad: Array) -> None:
        number, state = self.hyperparam.operand, self.state
        beta = number("beta")
        power = beta ** self.t_operand()
        mean = _blend(state["m"], grad, beta) / (1 - power)
        square = _blend(state["v"], grad * grad, beta) / (1 - power)
        # The share of one gradient's variance that is left in the running mean.
        rho = unpatched.minimum((1 - beta) * (1 + power) / ((1 + beta) * (1 - power)), 0.9999)
        signal = mean * mean
        total = signal + (square - signal) * (rho / (1 - rho)).astype(grad.dtype)
        trust = unpatched.minimum(signal / unpatched.where(total > 0, total, np.inf), 1)
        data -= number("eta") * (number("lr") * mean * trust + number("weight_decay_rate") * data)
        clear_subnormals(self._steps.operand(), state["m"], state["v"])


class MSVAG(BuiltInOptimizer, rule=MSVAGRule):
    """Momentum, with each element's step shortened by its estimated relative variance."""

    lr: float = 0.1
    beta: float = 0.9
    eta: float = 1.0
    weight_decay_rate: float = 0
