"""Adam, and its variants with decoupled decay, a running maximum and bounded steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.core.scalars import Setting
from staticgraph.core.update_rule import BuiltInRule, Hyperparameter, HyperparameterProxy
from staticgraph.core.variable import Variable
from staticgraph.errors import explained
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
        root = unpatched.sqrt(v.astype(np.float32) if half else v) + self._eps(t)
        eta, alpha_t = number("eta"), _corrected_alpha(number, t)
        if hyperparam.adabound:
            final = number("final_lr") * number("alpha") / self._initial_alpha.operand()
            lower = final * (1 - 1 / (number("gamma") * t + 1))
            upper = final * (1 + 1 / (number("gamma") * t))
            change = eta * unpatched.minimum(unpatched.maximum(alpha_t / root, lower), upper) * m
        else:
            change = m / root * (eta * alpha_t)
        kept = 1 - eta * self._decay()
        if type(kept) is not float or kept != 1:  # Eager mode can skip a pass over the data.
            data *= kept
        data -= change
        clear_subnormals(t, m, state["v"])

    def _eps(self, t: Any) -> Any:
        return self.hyperparam.operand("eps")

    def _decay(self) -> Any:
        return self.hyperparam.operand("weight_decay_rate")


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


class ProportionalDecayRule(AdamRule):
    """AdamW as PyTorch computes it."""

    def _eps(self, t: Any) -> Any:
        number = self.hyperparam.operand
        return number("eps") * (1 - number("beta2") ** t) ** 0.5

    def _decay(self) -> Any:
        return self.hyperparam.operand("alpha") * self.hyperparam.operand("weight_decay")


class _Decay(HyperparameterProxy):
    """One of AdamW's two settings for decay. The one that it was not made with would be ignored."""

    def __init__(self, name: str, other: str) -> None:
        super().__init__(name)
        self._name, self._other = name, other

    def __set__(self, obj: Any, value: Any) -> None:
        if hasattr(obj.hyperparam, self._other):
            cause, fix = f"it was made with {self._other}.", f"set {self._other}."
            raise AttributeError(explained(f"this AdamW has no {self._name}.", cause, fix))
        super().__set__(obj, value)


class AdamW(Adam):
    """Adam with decoupled weight decay, in Chainer's meaning or in PyTorch's.

    With Adam's arguments, a step multiplies each weight by `1 - eta * weight_decay_rate`,
    whatever the learning rate is.

    With any of `lr`, `weight_decay` (0.01 by default) and `betas`, it is PyTorch's AdamW: the
    factor is `1 - lr * weight_decay`, and `eps` is added to the root of the corrected second
    moment. The attribute `lr` is then another name for `alpha`.
    """

    weight_decay = _Decay("weight_decay", "weight_decay_rate")
    weight_decay_rate = _Decay("weight_decay_rate", "weight_decay")  # type: ignore[assignment]

    def __init__(
        self,
        alpha: float = AdamRule.defaults["alpha"],
        beta1: float = AdamRule.defaults["beta1"],
        beta2: float = AdamRule.defaults["beta2"],
        eps: float = AdamRule.defaults["eps"],
        eta: float = AdamRule.defaults["eta"],
        weight_decay_rate: float = 0,
        amsgrad: bool = False,
        adabound: bool = False,
        final_lr: float = AdamRule.defaults["final_lr"],
        gamma: float = AdamRule.defaults["gamma"],
        *,
        lr: float | None = None,
        weight_decay: float | None = None,
        betas: tuple[float, float] | None = None,
    ) -> None:
        has_two_rates = lr is not None and alpha != AdamRule.defaults["alpha"]
        is_pytorchs = any(value is not None for value in (lr, weight_decay, betas))
        if is_pytorchs and (weight_decay_rate or has_two_rates):
            raise TypeError(
                explained(
                    "AdamW takes Chainer's names or PyTorch's, and not both.",
                    cause="weight_decay is multiplied by the learning rate, and weight_decay_rate "
                    "is not.",
                    fix="give lr and weight_decay, or alpha and weight_decay_rate.",
                )
            )
        beta1, beta2 = betas or (beta1, beta2)
        others = eps, eta, weight_decay_rate, amsgrad, adabound, final_lr, gamma
        super().__init__(alpha if lr is None else lr, beta1, beta2, *others)
        if is_pytorchs:
            del self.hyperparam.weight_decay_rate
            self.weight_decay = 0.01 if weight_decay is None else weight_decay

    def _is_pytorchs(self) -> bool:
        return hasattr(self.hyperparam, "weight_decay")

    @property
    def lr(self) -> float:
        return self.alpha if self._is_pytorchs() else self.alpha_t

    @lr.setter
    def lr(self, value: float) -> None:
        if not self._is_pytorchs():
            cause, fix = "it follows from alpha.", "set alpha, or make it with AdamW(lr=...)."
            raise AttributeError(explained("this AdamW's lr cannot be set.", cause, fix))
        self.alpha = value

    def create_update_rule(self) -> BuiltInRule:
        return (ProportionalDecayRule if self._is_pytorchs() else AdamRule)(self.hyperparam)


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
