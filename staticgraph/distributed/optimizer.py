"""The optimizer for data-parallel training."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any, Self

from staticgraph.core.link import Link
from staticgraph.devices.device import CPU
from staticgraph.distributed.communicator import CommunicatorBase
from staticgraph.distributed.gradients import Averager


def create_multi_node_optimizer(
    actual_optimizer: Any,
    communicator: CommunicatorBase,
    double_buffering: bool = False,
    zero_fill: bool = True,
) -> Any:
    """Return an optimizer that averages gradients over the ranks before its hooks and rules run.

    If the ranks' weights differ at the first update, that update takes no step, and gives all of
    them rank 0's weights. `double_buffering` has no effect: gradients are never a step old.
    """
    return _MultiNodeOptimizer(actual_optimizer, communicator, zero_fill)


class _MultiNodeOptimizer:
    """Every other attribute is the actual optimizer's."""

    __slots__ = ("_averager", "_zero_fill", "actual_optimizer", "communicator")

    def __init__(self, optimizer: Any, communicator: CommunicatorBase, zero_fill: bool) -> None:
        self.actual_optimizer, self.communicator = optimizer, communicator
        self._zero_fill, self._averager = zero_fill, Averager()

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:  # Not set yet, while being copied.
            raise AttributeError(name)
        return getattr(self.actual_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            super().__setattr__(name, value)
        else:
            setattr(self.actual_optimizer, name, value)

    def setup(self, link: Link) -> Self:
        self.actual_optimizer.setup(link)
        self._averager = Averager()
        return self

    def update(self, lossfun: Callable[..., Any] | None = None, *args: Any, **kwds: Any) -> None:
        actual, differed = self.actual_optimizer, False
        actual.require_target()
        model = actual.target
        if lossfun is not None:
            # If possible, the first comparison comes before a forward pass that may communicate.
            is_first = self._zero_fill and not self._averager._buckets
            if is_first and all([param.is_initialized for param in model.params()]):
                differed = self._weights_differed()
            actual.backpropagate(lossfun(*args, **kwds))
        if self._weights_differed() or differed:
            return
        self._averager.average(self.communicator, model, self._zero_fill)
        actual.update()

    def _weights_differed(self) -> bool:
        """When the set of parameters is new, make all ranks' weights those of rank 0."""
        comm, model = self.communicator, self.actual_optimizer.target
        if not self._averager.agree(comm, model, self._zero_fill):
            return False
        digest = hashlib.blake2b()
        with comm._on_parameters(model) as arrays:
            for array in arrays:
                digest.update(CPU.send(array).tobytes())
        if len(set(comm.allgather(digest.digest()))) == 1:
            return False
        comm.bcast_data(model)
        return True
