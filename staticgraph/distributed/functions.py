"""Messages that carry gradients back, for model-parallel networks.

Where a rank gets no result it gets a *delegate*: a zero that stands for the rest of the network.
`backward` must reach every message on every rank, so call it on the delegate, or tie that into
the loss with `pseudo_connect`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staticgraph.core.function_node import FunctionNode
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.devices.device import device_of
from staticgraph.distributed.communicator import CommunicatorBase, run_pending
from staticgraph.ir.spec import Spec
from staticgraph.support.arrays import Array
from staticgraph.support.configuration import config

__all__ = ["allgather", "alltoall", "bcast", "gather", "pseudo_connect", "recv", "scatter", "send"]

Exchange = Callable[[tuple[Array, ...]], Sequence[Array] | None]


class _Message(FunctionNode):
    """Its last input and its last output are delegates, which only order the backward pass."""

    def __init__(self, there: Exchange, back: Exchange) -> None:
        self._there, self._back = there, back

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        results = tuple(self._there(inputs[:-1]) or ())
        self._results = [(Spec(y.shape, y.dtype), device_of(y)) for y in results]
        self._earlier = Spec(inputs[-1].shape, inputs[-1].dtype), device_of(inputs[-1])
        return *results, np.zeros((), np.float32)

    def backward(self, wanted: tuple[int, ...], gys: tuple[Any, ...]) -> list[Any]:
        if config.enable_backprop:
            raise NotImplementedError("double backprop does not pass through messages")
        pairs = zip(gys[:-1], self._results, strict=True)
        arrays = tuple([_zeros(*place) if gy is None else gy.array for gy, place in pairs])
        return [*(self._back(arrays) or ()), _zeros(*self._earlier)]


def _zeros(spec: Spec, device: Any) -> Array:
    return device.send(np.zeros(*spec))


def _exchange(
    xs: Sequence[VariableLike], there: Exchange, back: Exchange, after: Variable | None = None
) -> tuple[tuple[Variable, ...], Variable]:
    """Return the results and a delegate. Going back, this comes before what made `after`."""
    # It needs a gradient whether or not the data does, since the other rank will be waiting.
    anchor = Variable(np.zeros((), np.float32))
    run_pending()
    after = anchor if after is None else _Tie().apply([after, anchor])[0]
    *results, delegate = _Message(there, back).apply([*xs, after])
    return tuple(results), delegate


def _total(arrays: Sequence[Array]) -> Array:
    return sum(arrays[1:], arrays[0])


def _require_other(comm: CommunicatorBase, rank: int) -> None:
    if rank == comm.rank:
        raise ValueError(f"rank {rank} cannot exchange a Variable with itself; just pass it on")


def send_after(x: Any, comm: CommunicatorBase, rank: int, tag: int, after: Any) -> Variable:
    _require_other(comm, rank)
    xs = x if isinstance(x, list | tuple) else (x,)
    return _exchange(
        xs, lambda xs: comm.send(xs, rank, tag), lambda _: comm.recv(rank, tag), after
    )[1]


def recv_after(
    comm: CommunicatorBase, rank: int, tag: int, after: Any
) -> tuple[tuple[Variable, ...], Variable]:
    _require_other(comm, rank)
    return _exchange((), lambda _: comm.recv(rank, tag), lambda gs: comm.send(gs, rank, tag), after)


def send(x: Any, communicator: CommunicatorBase, rank: int, tag: int = 0) -> Variable:
    """Send a Variable, or a tuple of them, and return a delegate."""
    return send_after(x, communicator, rank, tag, None)


def recv(
    communicator: CommunicatorBase,
    rank: int,
    delegate_variable: Variable | None = None,
    tag: int = 0,
    force_tuple: bool = False,
) -> Any:
    """Return what `rank` sends. Backward goes on from there into `delegate_variable`."""
    results, _ = recv_after(communicator, rank, tag, delegate_variable)
    return results if force_tuple or len(results) != 1 else results[0]


class _Tie(FunctionNode):
    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        self._device = device_of(inputs[0])
        return inputs[1:]

    def backward(self, wanted: tuple[int, ...], gys: tuple[Any, ...]) -> list[Any]:
        delegate = self.inputs[0]
        return [_zeros(Spec(delegate.shape, delegate.dtype), self._device), *gys]


def pseudo_connect(delegate_variable: Variable | None, *actual_variables: VariableLike) -> Any:
    """Return the actual Variables, such that backward from them also reaches the delegate."""
    if not actual_variables:
        return delegate_variable
    results = tuple(map(as_variable, actual_variables))
    if delegate_variable is not None:
        results = _Tie().apply([delegate_variable, *results])
    return results if len(results) > 1 else results[0]


def pseudo_connect_all(delegate_variable: Variable | None, *actual_variables: VariableLike) -> Any:
    """`chainermn`'s `pseudo_connect`, whose result is a tuple even for one Variable."""
    result = pseudo_connect(delegate_variable, *actual_variables)
    return (result,) if len(actual_variables) == 1 else result


def allgather(comm: CommunicatorBase, x: VariableLike) -> tuple[Variable, ...]:
    """Return every rank's `x`."""
    return _exchange([x], lambda xs: comm.allgather(*xs), lambda gs: [_total(comm.alltoall(gs))])[0]


def alltoall(comm: CommunicatorBase, xs: Sequence[VariableLike]) -> tuple[Variable, ...]:
    """Send item r to rank r, and return what each rank sent here."""
    return _exchange(xs, comm.alltoall, comm.alltoall)[0]


def bcast(comm: CommunicatorBase, x: VariableLike | None, root: int = 0) -> Variable:
    """Return the root's `x` on every rank. Elsewhere `x` is None or a delegate."""

    def there(xs: tuple[Array, ...]) -> list[Array]:
        return [comm.bcast(xs[0] if xs else None, root=root)]

    def back(gradients: tuple[Array, ...]) -> list[Array] | None:
        gathered = comm.gather(gradients[0], root)
        return gathered and [_total(gathered)]

    xs, after = ([x], None) if comm.rank == root else ([], x)
    return _exchange(xs, there, back, after)[0][0]


def gather(comm: CommunicatorBase, x: VariableLike, root: int = 0) -> Any:
    """Return every rank's `x` on the root, and a delegate elsewhere."""
    results, delegate = _exchange(
        [x], lambda xs: comm.gather(xs[0], root), lambda gs: [comm.scatter(gs, root)]
    )
    return results or delegate


def scatter(comm: CommunicatorBase, xs: Any, root: int = 0) -> Variable:
    """Return item `rank` of the root's `xs`. Elsewhere `xs` is None or a delegate."""
    xs, after = (xs, None) if comm.rank == root else ([], xs)
    return _exchange(
        xs, lambda xs: [comm.scatter(xs, root)], lambda gs: comm.gather(gs[0], root), after
    )[0][0]
