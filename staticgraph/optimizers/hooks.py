"""Hooks that change each parameter's gradient on its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.core import random
from staticgraph.core.variable import Variable
from staticgraph.ir.op import lift
from staticgraph.support.arrays import Array, Shape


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
        grad += self.rate * np.sign(param.array)


class GradientHardClipping(_GradientHook):
    """Clips each element of each gradient."""

    name = "GradientHardClipping"

    def __init__(self, lower_bound: float, upper_bound: float) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def _change(self, grad: Array, param: Variable, rule: Any) -> None:
        grad[...] = np.minimum(np.maximum(grad, self.lower_bound), self.upper_bound)


class GradientLARS(_GradientHook):
    """Adds weight decay, and scales each gradient to its parameter's norm if above `threshold`."""

    name = "GradientLARS"

    def __init__(
        self, threshold: float = 1e-2, weight_decay: float = 0.0, eps: float = 1e-9
    ) -> None:
        self.threshold, self.weight_decay, self.eps = threshold, weight_decay, eps

    def _change(self, grad: Array, param: Variable, rule: Any) -> None:
        data = param.array
        size, grad_size = np.sqrt((data * data).sum()), np.sqrt((grad * grad).sum())
        rate = size / (self.eps + grad_size + self.weight_decay * size)
        grad += self.weight_decay * data
        grad *= np.where(size > self.threshold, rate, 1)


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
        else:
            deviation = (self.eta / (1 + rule._steps.operand()) ** 0.55) ** 0.5
            grad += deviation * lift(random.normal(grad.shape, grad.dtype, grad))
