"""Stochastic gradient descent, plain and with momentum."""

from __future__ import annotations

from typing import Any

from staticgraph.core.update_rule import BuiltInRule
from staticgraph.optimizers.base import BuiltInOptimizer
from staticgraph.optimizers.rowwise import RowwiseRule
from staticgraph.optimizers.subnormals import clear_subnormals
from staticgraph.support.arrays import Array


class SGDRule(RowwiseRule):
    def _step(self, data: Array, grad: Array, state: dict[str, Any] | None = None) -> None:
        data -= self.hyperparam.operand("lr") * grad


class SGD(BuiltInOptimizer, rule=SGDRule):
    """`p -= lr * g`."""

    lr: float = 0.01


class MomentumSGDRule(BuiltInRule):
    state_names = ("v",)

    def _step(self, data: Array, grad: Array) -> None:
        number, v = self.hyperparam.operand, self.state["v"]
        v *= number("momentum")
        v -= number("lr") * grad
        data += v
        clear_subnormals(self._steps.operand(), v)


class MomentumSGD(BuiltInOptimizer, rule=MomentumSGDRule):
    """`v = momentum * v - lr * g; p += v`."""

    lr: float = 0.01
    momentum: float = 0.9


class NesterovAGRule(MomentumSGDRule):
    def _step(self, data: Array, grad: Array) -> None:
        number, v = self.hyperparam.operand, self.state["v"]
        momentum, descent = number("momentum"), number("lr") * grad
        v *= momentum
        v -= descent
        data += momentum * momentum * v - (1 + momentum) * descent
        clear_subnormals(self._steps.operand(), v)


class NesterovAG(MomentumSGD, rule=NesterovAGRule):
    """`v = momentum * v - lr * g; p += momentum**2 * v - (1 + momentum) * lr * g`."""


class CorrectedMomentumSGDRule(MomentumSGDRule):
    def _step(self, data: Array, grad: Array) -> None:
        number, v = self.hyperparam.operand, self.state["v"]
        v *= number("momentum")
        v -= grad
        data += number("lr") * v
        clear_subnormals(self._steps.operand(), v)


class CorrectedMomentumSGD(MomentumSGD, rule=CorrectedMomentumSGDRule):
    """`v = momentum * v - g; p += lr * v`, so a new `lr` applies to old velocity too."""
