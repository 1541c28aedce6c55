"""Adam, and its variants with decoupled decay, a running maximum and bounded steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.core.scalars import Setting
from staticgraph.core.update_rule import BuiltInRule, Hyperparameter
from staticgraph.core.variable import Variable
from staticgraph.optimizers.base import BuiltInOptimizer
from staticgraph.optimizers.rowwise import RowwiseRule
from staticgraph.optimizers.subnormals import clear_subnormals
from staticgraph.support import unpatched
from staticgraph.support.arrays import Array


def _corrected_alpha(number: Callable[[str], Any], t: Any) -> Any:
    return number("alpha") * (1 - number("beta2") ** t) ** 0.5 / (1 - number("beta1") ** t)


def _alpha_t(hyperparam: Hyperparameter, t: int) -> float:
    if t == 0:
        raise RuntimeError("Adam's corrected step size is undefined before the first update")
    return _corrected_alpha(lambda name: getattr(hyperparam, name), t)


class AdamRule(BuiltInRule):
    def __init__(self, parent_hyperparam: Hyperparameter | None = None, **settings: Any) -> None:
        super().__init__(parent_hyperparam, **settings)
        if self.hyperparam.adabound:
            self._initial_alpha = Setting(self.hyperparam.alpha)

    @property
    def alpha_t(self) -> float:
        return _alpha_t(self.hyperparam, self.t)

    lr = alpha_t

    def init_state(self, param: Variable) -> None:
        self.hyperparam.confine("beta1", -1, 1)
        self.hyperparam.confine("beta2", -1, 1)
        if self.hyperparam.adabound:
            self.hyperparam.confine("gamma", 0, np.inf)
            if self._initial_alpha.value == 0:
                raise ValueError("AdaBound's bounds are relative to its first alpha, which is 0")
        names = ("m", "v", "vhat") if self.hyperparam.amsgrad else ("m", "v")
        self.state.update({name: self._zeros(param) for name in names})

    def _step(self, data: Array, grad: Array, state: dict[str, Any] | None = None) -> None:
        hyperparam, state, t = self.hyperparam, state or self.state, self.t_operand()
        number, m, v = hyperparam.operand, state["m"], state["v"]
        half = grad.dtype == np.float16  # Too narrow for squares and for eps.
        if half:
            grad = grad.astype(np.float32)
        m += (1 - number("beta1")) * (grad - m)
        v += (1 - number("beta2")) * (grad * grad - v)
        if hyperparam.amsgrad:
            v = unpatched.maximum(state["vhat"], v, out=state["vhat"])
        root = unpatched.sqrt(v.astype(np.float32) if half else v) + number("eps")
        eta, alpha_t = number("eta"), _corrected_alpha(number, t)
        if hyperparam.adabound:
            final = number("final_lr") * number("alpha") / self._initial_alpha.operand()
            lower = final * (1 - 1 / (number("gamma") * t + 1))
            upper = final * (1 + 1 / (number("gamma") * t))
            change = eta * unpatched.minimum(unpatched.maximum(alpha_t / root, lower), upper) * m
        else:
            change = m / root * (eta * alpha_t)
        kept = 1 - eta * number("weight_decay_rate")
        if type(kept) is not float or kept != 1:  # Eager mode can skip a pass over the data.
            data *= kept
        data -= change
        clear_subnormals(t, m, state["v"])


class Adam(BuiltInOptimizer, rule=AdamRule):
    """Adam. `eps` is added to the root of the uncorrected second moment."""

    alpha: float = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    eta: float = 1.0
    weight_decay_rate: float = 0
    amsgrad: bool = False
    adabound: bool = False
    final_lr: float = 0.1
    gamma: float = 0.001

    @property
    def alpha_t(self) -> float:
        """The step size after bias correction."""
        return _alpha_t(self.hyperparam, self.t)

    lr = alpha_t


class AdamW(Adam):
    """Adam with decoupled weight decay, which `weight_decay_rate` sets."""


class LazyAdamRule(RowwiseRule, AdamRule):
    def _step(self, data: Array, grad: Array, state: dict[str, Any] | None = None) -> None:
        state, is_used = state or self.state, grad != 0
        if grad.ndim > 1:
            is_used = is_used.any(tuple(range(1, grad.ndim)), keepdims=True)
        stepped, moved = data.copy(), {name: array.copy() for name, array in state.items()}
        AdamRule._step(self, stepped, grad, moved)
        data[...] = unpatched.where(is_used, stepped, data)
        for name, array in state.items():
            array[...] = unpatched.where(is_used, moved[name], array)


class LazyAdam(Adam, rule=LazyAdamRule):
    """Adam that leaves alone each row whose gradient is all zero, with its moments and its decay.

    Rows lie along a parameter's first axis. The bias correction counts all updates.
    """


class AMSGrad(Adam, rule=AdamRule):
    """Adam that divides by the largest second moment so far."""

    amsgrad: bool = True


class AdaBound(Adam):
    """Adam whose step sizes are clipped to a range that closes in on `final_lr`."""

    _amsgrad = False

    def __init__(
        self,
        alpha: float = AdamRule.defaults["alpha"],
        beta1: float = AdamRule.defaults["beta1"],
        beta2: float = AdamRule.defaults["beta2"],
        final_lr: float = AdamRule.defaults["final_lr"],
        gamma: float = AdamRule.defaults["gamma"],
        eps: float = AdamRule.defaults["eps"],
        eta: float = AdamRule.defaults["eta"],
    ) -> None:
        super().__init__(alpha, beta1, beta2, eps, eta, 0, self._amsgrad, True, final_lr, gamma)


class AMSBound(AdaBound):
    """AdaBound with AMSGrad's running maximum."""

    _amsgrad = True
