"""Clipping by the norm of all gradients together."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.core.optimizer import Optimizer
from staticgraph.devices.device import sent_beside
from staticgraph.support.arrays import working_on


class GradientClipping:
    """Scales all gradients down so that together their L2 norm is at most `threshold`."""

    name = "GradientClipping"
    timing = "pre"

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def __call__(self, opt: Optimizer) -> None:
        grads = [param.grad for param in opt.target.params(False)]
        grads = [grad for grad in grads if grad is not None]
        if not grads:
            return
        with working_on(grads[0]):
            norm = np.sqrt(sum([sent_beside(grads[0], _sum_of_squares(grad)) for grad in grads]))
            # A NaN norm compares false, and so leaves the gradients as they are.
            rate = np.where(norm > self.threshold, self.threshold / np.maximum(norm, 1e-30), 1)
        for grad in grads:
            with working_on(grad):
                grad *= sent_beside(grad, rate)


def _sum_of_squares(grad: Any) -> Any:
    with working_on(grad):
        flat = grad.reshape(-1)
        if flat.dtype == np.float16:
            flat = flat.astype(np.float32)
        return flat.dot(flat)
