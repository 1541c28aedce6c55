"""Hooks that change gradients before an update rule sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.core import random
from staticgraph.core.followed import distinct
from staticgraph.core.optimizer import Optimizer, is_updated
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


def _scale_of(param: Variable) -> float:
    """Return the factor that loss scaling has put on a gradient, and the update will take off."""
    return param._loss_scale or 1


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
        grad += self.rate * _scale_of(param) * param.array


class Lasso(_GradientHook):
    """Adds `rate * sign(p)` to each gradient."""

    name = "Lasso"

    def __init__(self, rate: float) -> None:
        self.rate = rate

    def _change(self, grad: Array, param: Variable, rule: Any) -> None:
        grad += self.rate * _scale_of(param) * unpatched.sign(param.array)


class GradientHardClipping(_GradientHook):
    """Clips each element of each gradient."""

    name = "GradientHardClipping"

    def __init__(self, lower_bound: float, upper_bound: float) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def _change(self, grad: Array, param: Variable, rule: Any) -> None:
        low, high = self.lower_bound * _scale_of(param), self.upper_bound * _scale_of(param)
        grad[...] = unpatched.minimum(unpatched.maximum(grad, low), high)


class GradientLARS(_GradientHook):
    """Adds weight decay, and scales each gradient to its parameter's norm if above `threshold`."""

    name = "GradientLARS"

    def __init__(
        self, threshold: float = 1e-2, weight_decay: float = 0.0, eps: float = 1e-9
    ) -> None:
        self.threshold, self.weight_decay, self.eps = threshold, weight_decay, eps

    def _change(self, grad: Array, param: Variable, rule: Any) -> None:
        data, scale = param.array, _scale_of(param)
        size = unpatched.sqrt((data * data).sum())
        grad_size = unpatched.sqrt(
            (grad * grad).sum() if scale == 1 else _sum_of_squares(grad, scale)
        )
        rate = size / (self.eps + grad_size + self.weight_decay * size)
        grad += self.weight_decay * scale * data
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
            noise = self.noise_func(param.xp, grad.shape, grad.dtype, self, rule)
            grad += noise * _scale_of(param)
        elif not self.eta >= 0:
            raise ValueError(
                explained(
                    f"GradientNoise's eta cannot be {self.eta}.",
                    cause="it scales the variance of the noise.",
                    fix="give 0 or more.",
                )
            )
        else:
            deviation = (self.eta / (1 + rule.t_operand()) ** 0.55) ** 0.5 * _scale_of(param)
            grad += deviation * lift(random.normal(grad.shape, grad.dtype, grad))


class GradientClipping:
    """Scales gradients down so that together their L2 norm is at most `threshold`.

    The norm is that of the parameters that are updated, each counted once, without any loss scale.
    """

    name = "GradientClipping"
    timing = "pre"

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def __call__(self, opt: Optimizer) -> None:
        params = distinct([x for x in opt.target.params(False) if is_updated(x)])
        found = [(nonzero_gradient(x), _scale_of(x)) for x in params]
        found = [(grad, scale) for grad, scale in found if grad is not None]
        if not found:
            return
        grads = [grad for grad, _ in found]
        with working_on(grads[0]):
            norm = unpatched.sqrt(
                sum([sent_beside(grads[0], _sum_of_squares(*each)) for each in found])
            )
            # A NaN norm compares false, and so leaves the gradients as they are.
            rate = unpatched.where(
                norm > self.threshold, self.threshold / unpatched.maximum(norm, 1e-30), 1
            )
        for grad in grads:
            with working_on(grad):
                grad *= sent_beside(grad, rate)


def _sum_of_squares(grad: Any, scale: float) -> Any:
    with working_on(grad):
        flat = grad.reshape(-1)
        if flat.dtype == np.float16:
            flat = flat.astype(np.float32)
        return flat.dot(flat) if scale == 1 else flat.dot(flat) / scale**2
