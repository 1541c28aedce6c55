"""Sampling from a large discrete distribution in constant time."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.core import random
from staticgraph.core.link import Link
from staticgraph.ir import Array, ops
from staticgraph.support.arrays import working_on


class WalkerAlias(Link):  # Being a link gives its tables `to_device`.
    """Draws integers in proportion to `probs`, by Walker's alias method.

    Each of the equally likely slots holds its own number up to a threshold, and another beyond.
    """

    threshold: Array
    alias: Array

    def __init__(self, probs: Any) -> None:
        super().__init__()
        weights = np.asarray(probs, np.float64)
        if weights.ndim != 1 or not (weights >= 0).all() or not 0 < weights.sum() < np.inf:
            raise ValueError("probs must be a list of finite weights from 0 up, not all of them 0")
        threshold = (weights * (len(weights) / weights.sum())).tolist()
        alias = list(range(len(weights)))
        spare = [slot for slot, share in enumerate(threshold) if share >= 1]
        short = [slot for slot, share in enumerate(threshold) if share < 1]
        while short and spare:
            slot, donor = short.pop(), spare[-1]
            alias[slot] = donor
            threshold[donor] -= 1 - threshold[slot]
            if threshold[donor] < 1:
                short.append(spare.pop())
        self.add_persistent("threshold", np.array(threshold))
        self.add_persistent("alias", np.array(alias, np.int32))

    def sample(self, shape: Any) -> Array:
        """Return an int32 array of independent draws."""
        shape = tuple(shape) if np.iterable(shape) else (shape,)
        with working_on(self.threshold):
            position = random.uniform(shape, np.float64, self.threshold) * len(self.threshold)
            slot = ops.cast(position, np.int32)
            keeps_own = ops.less(position - ops.floor(position), ops.take(self.threshold, slot))
        return ops.where(keeps_own, slot, ops.take(self.alias, slot))
