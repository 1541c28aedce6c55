"""Hooks that change gradients before an update rule sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.core import random
from staticgraph.core.optimizer import Optimizer
from staticgraph.core.row_gradients import nonzero_gradient
from staticgraph.core.variable import Variable
from staticgraph.devices.device import sent_beside
from staticgraph.errors import explained
from staticgraph.ir.op import lift
from staticgraph.support import unpatched
from staticgraph.support.arrays import Array, Shape, working_on

__all__ = [
    "GradientClipping", "GradientHardClipping", "GradientLARS", "GradientNoise", "Lasso",
    "WeightDecay",
]  # fmt: skip


class _GradientHook:
    call_for_each_param = True
    timing = "pre"

    def __call__(self, rule: Any, param: Variable) -> None:
        if param.array is not None and (grad := param.grad) is not None:
            self._change(grad, param, rule)

    def _change(self, grad: Array, param: Variable, rule: Any) -> None:
        raise NotImplementedError


class WeightDecay(_GradientHook):
    """Adds `rate * p` to each gradient."""

    name = "WeightDecay"

    def __init__(self, rate: float) -> None:
        self.rate = rate

    def _change(self, grad: Array, param: Variable, rule: Any) -> None:
        grad += self.rate * (param._loss_scale or 1) * param.array


class Lasso(_GradientHook):
    """Adds `rate * sign(p)` to each gradient."""

    name = "Lasso"

    def __init__(self, rate: float) -> None:
        self.rate = rate

    def _change(self, grad: Array, param: Variable, rule: Any) -> None:
        grad += self.rate * unpatched.sign(param.array)


class GradientHardClipping(_GradientHook):
    """Clips each element of each gradient."""

    name = "GradientHardClipping"

    def __init__(self, lower_bound: float, upper_bound: float) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def _change(self, grad: Array, param: Variable, rule: Any) -> None:
        grad[...] = unpatched.minimum(unpatched.maximum(grad, self.lower_bound), self.upper_bound)


class GradientLARS(_GradientHook):
    """Adds weight decay, and scales each gradient to its parameter's norm if above `threshold`."""

    name = "GradientLARS"

    def __init__(
        self, threshold: float = 1e-2, weight_decay: float = 0.0, eps: float = 1e-9
    ) -> None:
        self.threshold, self.weight_decay, self.eps = threshold, weight_decay, eps

    def _change(self, grad: Array, param: Variable, rule: Any) -> None:
        data = param.array
        size, grad_size = unpatched.sqrt((data * data).sum()), unpatched.sqrt((grad * grad).sum())
        rate = size / (self.eps + grad_size + self.weight_decay * size)
        grad += self.weight_decay * data
        grad *= unpatched.where(size > self.threshold, rate, 1)


class GradientNoise(_GradientHook):
    """Adds normal noise of variance `eta / (1 + t) ** 0.55`, which `staticgraph.seed` fixes.

    `noise_func(xp, shape, dtype, hook, rule)` may return other noise.
    """

    name = "GradientNoise"

    def __init__(
        self, eta: float, noise_func: Callable[[Any, Shape, Any, Any, Any], Array] | None = None
    ) -> None:
        self.eta, self.noise_func = eta, noise_func

    def _change(self, grad: Array, param: Variable, rule: Any) -> None:
        if self.noise_func is not None:
            grad += self.noise_func(param.xp, grad.shape, grad.dtype, self, rule)
        elif not self.eta >= 0:
            raise ValueError(
                explained(
                    f"GradientNoise's eta cannot be {self.eta}.",
                    cause="it scales the variance of the noise.",
                    fix="give 0 or more.",
                )
            )
        else:
            deviation = (self.eta / (1 + rule.t_operand()) ** 0.55) ** 0.5
            grad += deviation * lift(random.normal(grad.shape, grad.dtype, grad))


class GradientClipping:
    """Scales all gradients down so that together their L2 norm is at most `threshold`."""

    name = "GradientClipping"
    timing = "pre"

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def __call__(self, opt: Optimizer) -> None:
        grads = [nonzero_gradient(x) for x in opt.target.params(False) if x.requires_grad]
        grads = [grad for grad in grads if grad is not None]
        if not grads:
            return
        with working_on(grads[0]):
            norm = unpatched.sqrt(
                sum([sent_beside(grads[0], _sum_of_squares(grad)) for grad in grads])
            )
            # A NaN norm compares false, and so leaves the gradients as they are.
            rate = unpatched.where(
                norm > self.threshold, self.threshold / unpatched.maximum(norm, 1e-30), 1
            )
        for grad in grads:
            with working_on(grad):
                grad *= sent_beside(grad, rate)


def _sum_of_squares(grad: Any) -> Any:
    with working_on(grad):
        flat = grad.reshape(-1)
        if flat.dtype == np.float16:
            flat = flat.astype(np.float32)
        return flat.dot(flat)
