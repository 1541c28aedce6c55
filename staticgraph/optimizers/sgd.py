"""Stochastic gradient descent, plain and with momentum."""

from __future__ import annotations

from staticgraph.core.optimizer import GradientMethod
from staticgraph.core.update_rule import BuiltInRule, HyperparameterProxy
from staticgraph.support.arrays import Array


class SGDRule(BuiltInRule):
    defaults = {"lr": 0.01}

    def _step(self, data: Array, grad: Array) -> None:
        data -= self.hyperparam.operand("lr") * grad


class SGD(GradientMethod):
    """`p -= lr * g`."""

    lr = HyperparameterProxy("lr")

    def __init__(self, lr: float = 0.01) -> None:
        super().__init__()
        self._configure(lr=lr)

    def create_update_rule(self) -> SGDRule:
        return SGDRule(self.hyperparam)


class MomentumSGDRule(BuiltInRule):
    defaults = {"lr": 0.01, "momentum": 0.9}
    state_names = ("v",)

    def _step(self, data: Array, grad: Array) -> None:
        number, v = self.hyperparam.operand, self.state["v"]
        v *= number("momentum")
        v -= number("lr") * grad
        data += v


class MomentumSGD(GradientMethod):
    """`v = momentum * v - lr * g; p += v`."""

    lr = HyperparameterProxy("lr")
    momentum = HyperparameterProxy("momentum")

    def __init__(self, lr: float = 0.01, momentum: float = 0.9) -> None:
        super().__init__()
        self._configure(lr=lr, momentum=momentum)

    def create_update_rule(self) -> MomentumSGDRule:
        return MomentumSGDRule(self.hyperparam)


class NesterovAGRule(MomentumSGDRule):
    def _step(self, data: Array, grad: Array) -> None:
        number, v = self.hyperparam.operand, self.state["v"]
        momentum, descent = number("momentum"), number("lr") * grad
        v *= momentum
        v -= descent
        data += momentum * momentum * v - (1 + momentum) * descent


class NesterovAG(MomentumSGD):
    """`v = momentum * v - lr * g; p += momentum**2 * v - (1 + momentum) * lr * g`."""

    def create_update_rule(self) -> NesterovAGRule:
        return NesterovAGRule(self.hyperparam)


class CorrectedMomentumSGDRule(MomentumSGDRule):
    def _step(self, data: Array, grad: Array) -> None:
        number, v = self.hyperparam.operand, self.state["v"]
        v *= number("momentum")
        v -= grad
        data += number("lr") * v


class CorrectedMomentumSGD(MomentumSGD):
    """`v = momentum * v - g; p += lr * v`, so a new `lr` applies to old velocity too."""

    def create_update_rule(self) -> CorrectedMomentumSGDRule:
        return CorrectedMomentumSGDRule(self.hyperparam)
