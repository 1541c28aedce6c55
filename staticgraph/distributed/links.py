"""Links whose work spans several ranks."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

from staticgraph.core.link import Chain, ChainList, Link
from staticgraph.core.variable import Variable
from staticgraph.distributed.communicator import CommunicatorBase
from staticgraph.distributed.functions import pseudo_connect, recv_after, send_after
from staticgraph.functions.normalization import standardizing
from staticgraph.ir import ops
from staticgraph.links.normalization import BatchNormalization

__all__ = [
    "MultiNodeBatchNormalization", "MultiNodeChainList", "create_mnbn_model",
    "create_multi_node_n_step_rnn",
]  # fmt: skip


def _ranks(ranks: Any) -> tuple[int, ...] | None:
    return None if ranks is None else tuple(ranks) if hasattr(ranks, "__iter__") else (ranks,)


class MultiNodeChainList(ChainList):
    """This rank's pieces of a network, which run in the order in which they were added."""

    def __init__(self, comm: CommunicatorBase) -> None:
        super().__init__()
        self._comm = comm
        self._routes: list[tuple[tuple[int, ...] | None, tuple[int, ...] | None]] = []

    def add_link(self, link: Link, rank_in: Any = None, rank_out: Any = None) -> None:
        """Add a piece that takes one argument from each of `rank_in`, and sends to `rank_out`.

        Each is a rank or a list of ranks. With `rank_in=None` the piece takes the arguments of
        the call; with `rank_out=None` it gives the result.
        """
        if rank_out is None and any(targets is None for _, targets in self._routes):
            raise ValueError("only one piece can give the result; give this one a rank_out")
        super().add_link(link)
        self._routes.append((_ranks(rank_in), _ranks(rank_out)))

    def forward(self, *inputs: Any) -> Any:
        """Return the result, or a delegate if it is made on another rank."""
        comm, result, last = self._comm, None, None
        own: deque[Any] = deque()  # What this rank has sent to itself.
        # Each message follows the last, so that backward meets them in the reverse order.
        for link, (sources, targets) in zip(self, self._routes, strict=True):
            xs = list(inputs) if sources is None else []
            for source in sources or ():
                if source != comm.rank:
                    received, last = recv_after(comm, source, 0, last)
                    xs.append(received[0] if len(received) == 1 else received)
                elif own:
                    xs.append(own.popleft())
                else:
                    raise ValueError(f"no earlier piece sends to rank {source}, which is this one")
            y = link(*xs)
            result = y if targets is None else result
            for target in targets or ():
                if target == comm.rank:
                    own.append(y)
                else:
                    last = send_after(y, comm, target, 0, last)
        if own:
            raise ValueError(f"no later piece takes what is sent to rank {comm.rank}, this one")
        if result is None:
            return last
        return (
            pseudo_connect(last, *result) if type(result) is tuple else pseudo_connect(last, result)
        )


class MultiNodeBatchNormalization(BatchNormalization):
    """Batch normalization over the batches of all ranks, each counting by its size."""

    def __init__(
        self,
        size: Any,
        comm: CommunicatorBase,
        decay: float = 0.9,
        eps: float = 2e-5,
        dtype: Any = None,
        use_gamma: bool = True,
        use_beta: bool = True,
        initial_gamma: Any = None,
        initial_beta: Any = None,
        communication_backend: str = "auto",
    ) -> None:
        super().__init__(size, decay, eps, dtype, use_gamma, use_beta, initial_gamma, initial_beta)
        _check_backend(communication_backend)
        self.comm = comm

    def _train(self, x: Variable, gamma: Any, beta: Any, decay: float) -> Variable:
        wide, gamma, beta = standardizing.in_working_dtype("batch_normalization", x, gamma, beta)
        axes = standardizing.batch_axes(wide, self.axis, gamma, beta, self.avg_mean)
        sums = ops.sum(wide, axes, keepdims=True)
        # The count of elements travels in the same message.
        count = ops.full((1,), 1, wide) * math.prod([wide.shape[axis] for axis in axes])
        totals = self.comm.allreduce(ops.concat([ops.reshape(sums, (sums.size,)), count], 0))
        count = ops.stop_gradient(totals[sums.size])
        mean = ops.reshape(totals[: sums.size], sums.shape) / count
        centered = wide - mean
        var = self.comm.allreduce(ops.sum(centered * centered, axes, keepdims=True)) / count
        standardizing.move_average(self.avg_mean, mean, decay)
        standardizing.move_average(self.avg_var, var * (count / ops.maximum(count - 1, 1)), decay)
        scale = ops.reshape(gamma, mean.shape) * standardizing.inverse_deviation(var, self.eps)
        return ops.cast(centered * scale + ops.reshape(beta, mean.shape), x.dtype)


def _check_backend(name: str) -> None:
    """The communicator decides; the names are accepted for ChainerMN's programs."""
    if name not in ("auto", "mpi", "nccl"):
        raise ValueError(f"communication_backend must be 'auto', 'mpi' or 'nccl', not {name!r}")


def create_mnbn_model(
    link: Link, comm: CommunicatorBase, communication_backend: str = "auto"
) -> Any:
    """Return a copy of `link` in which every `BatchNormalization` spans all ranks."""
    _check_backend(communication_backend)
    model = link.copy("copy")
    for part in model.links():
        if type(part) is BatchNormalization:
            part.__class__ = MultiNodeBatchNormalization
            part.comm = comm  # type: ignore[attr-defined]
    return model


def create_multi_node_n_step_rnn(
    actual_link: Any,
    communicator: CommunicatorBase,
    rank_in: int | None = None,
    rank_out: int | None = None,
) -> Chain:
    """Return an n-step RNN whose first state comes from `rank_in`, its last going to `rank_out`.

    Call it without states. It returns what `actual_link` does, then a delegate or None.
    """
    if not hasattr(actual_link, "n_cells"):
        raise ValueError(f"a {type(actual_link).__name__} is not an n-step RNN")
    return _MultiNodeNStep(actual_link, communicator, rank_in, rank_out)


class _MultiNodeNStep(Chain):
    def __init__(self, link: Any, comm: Any, rank_in: int | None, rank_out: int | None) -> None:
        super().__init__()
        self.communicator, self.rank_in, self.rank_out = comm, rank_in, rank_out
        with self.init_scope():
            self.actual_rnn = link

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        states: Any = [None] * self.actual_rnn.n_cells
        delegate = None
        if self.rank_in is not None:
            states, _ = recv_after(self.communicator, self.rank_in, 0, None)
        outputs = self.actual_rnn(*states, *inputs)
        if self.rank_out is not None:
            delegate = send_after(outputs[:-1], self.communicator, self.rank_out, 0, None)
        return *outputs, delegate
