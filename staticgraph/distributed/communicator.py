"""The communicator: who this process is, and messages to the others."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self

from staticgraph.core.link import Link
from staticgraph.devices.device import CPU, overwrite
from staticgraph.distributed.gradients import Averager, require_same_models
from staticgraph.distributed.transport import Transport, free_with
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import Operand, concrete, slot, suspended
from staticgraph.support.arrays import Array, is_array


def run_pending() -> None:
    """Run what a decorated call has recorded, so that its sums come first, as in eager mode."""
    if slot.recorder is not None:
        slot.recorder.flush(Obstacle.MESSAGE)


def _real(value: Any) -> Any:
    """Return a traced array's values. Inside a container, pickling does that."""
    return concrete(value) if isinstance(value, Operand) and is_array(value) else value


def _refuse_closed(*_: Any) -> NoReturn:
    raise RuntimeError("this communicator has been finalized; split another")


class CommunicatorBase:
    """A group of processes, made by `create_communicator`.

    `rank` is this one's number among `size`, `intra_rank` among the `intra_size` on its host, and
    `inter_rank` its host's among `inter_size`. Except for sending and receiving, every rank must
    call the same methods in the same order. Messages are pickled, and have no size limit; a CuPy
    array arrives on the current GPU.
    """

    def __init__(
        self,
        mpi_comm: Any = None,
        *,
        uses_nccl: bool = False,
        averages: bool = True,
        config: dict[str, Any] | None = None,
    ) -> None:
        from mpi4py import MPI
        from mpi4py.util import pkl5

        self.mpi_comm = MPI.COMM_WORLD if mpi_comm is None else mpi_comm
        self.rank: int = self.mpi_comm.rank
        self.size: int = self.mpi_comm.size
        self._uses_nccl, self._averages = uses_nccl, averages
        self._config = {"allreduce_grad_dtype": None, **(config or {})}
        self._messages = pkl5.Intracomm(self.mpi_comm)
        on_host = self.mpi_comm.Split_type(MPI.COMM_TYPE_SHARED, self.rank)
        self.intra_rank: int = on_host.rank
        self.intra_size: int = on_host.size
        self._hosts = hosts = self._messages.allgather(on_host.bcast(self.rank))
        on_host.free()
        self.inter_rank = sorted(set(hosts)).index(hosts[self.rank])
        self.inter_size = len(set(hosts))
        self._transport: Any = Transport(self.mpi_comm, uses_nccl)
        self._allreduce: Any = self._transport.new_allreduce()
        self._freeing: Any = None
        self._averager = Averager()

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # A copy of a link talks to the same processes.

    def __reduce__(self) -> NoReturn:
        raise TypeError("a communicator cannot be pickled; save a model with a serializer")

    def split(self, color: int, key: int) -> CommunicatorBase:
        """Return a communicator of the ranks that give the same `color`, ordered by `key`."""
        self._turn()
        part = self.mpi_comm.Split(color, key)
        comm = CommunicatorBase(
            part, uses_nccl=self._uses_nccl, averages=self._averages, config=self._config
        )
        comm._freeing = free_with(part, part)
        return comm

    def finalize(self) -> None:
        """Release what NCCL holds on the GPU. A communicator that `split` made is closed."""
        run_pending()
        if self._transport is not None:
            self._transport.release_nccl()
        if self._freeing is not None and self._freeing.detach():
            self.mpi_comm.free()
            self._transport, self._allreduce = None, _refuse_closed

    def set_config(self, name: str, **kwargs: Any) -> None:
        """Change a setting, as in `set_config('allreduce_grad_dtype', value=numpy.float64)`."""
        if name not in self._config or len(kwargs) > 1:
            raise ValueError(f"give one of the settings {sorted(self._config)}, and one value")
        self._config[name] = next(iter(kwargs.values()), True)

    def config_scope(self) -> contextlib.AbstractContextManager[None]:
        """A setting may change at any time, so this block does nothing."""
        return contextlib.nullcontext()

    @property
    def batched_copy(self) -> bool:
        return bool(self._config.get("batched_copy"))

    def get_config(self, name: str | None = None) -> Any:
        """Return one setting, or a dictionary of all."""
        return dict(self._config) if name is None else self._config[name]

    def _turn(self, *ranks: int) -> Any:
        """Return the MPI communicator, once everything earlier has been sent."""
        if self._transport is None:
            _refuse_closed()
        for rank in ranks:
            if not 0 <= rank < self.size:
                raise ValueError(f"there is no rank {rank} among {self.size}; see mpiexec's -n")
        run_pending()
        return self._messages

    def _one_for_each(self, xs: Sequence[Any]) -> list[Any]:
        if len(xs) != self.size:
            raise ValueError(f"{self.size} ranks need as many values, not {len(xs)}")
        return list(xs)

    def send(self, data: Any, dest: int, tag: int) -> None:
        """Send an array or a tuple of arrays. It may wait until `dest` receives."""
        self._turn(dest).send(_real(data), dest, tag)

    def recv(self, source: int, tag: int = 0) -> Any:
        return self._turn(source).recv(source=source, tag=tag)

    def bcast(self, data: Any, max_buf_len: int | None = None, root: int = 0) -> Any:
        """Return the root's `data` on every rank."""
        received = self._turn(root).bcast(_real(data) if self.rank == root else None, root)
        return data if self.rank == root else received

    def gather(self, data: Any, root: int = 0) -> Any:
        """Return a tuple of every rank's `data` on the root, and None elsewhere."""
        gathered = self.gather_obj(data, root)
        return None if gathered is None else tuple(gathered)

    def scatter(self, xs: Any, root: int = 0) -> Any:
        """Return item `rank` of the root's `xs`."""
        return self._turn(root).scatter(self._one_for_each(xs) if self.rank == root else None, root)

    def allgather(self, x: Any) -> tuple[Any, ...]:
        """Return every rank's `x`. Their shapes may differ."""
        return tuple(self._turn().allgather(_real(x)))

    def alltoall(self, xs: Sequence[Any]) -> tuple[Any, ...]:
        """Send item r to rank r, and return what each rank sent here."""
        return tuple(self._turn().alltoall(self._one_for_each(xs)))

    def allreduce(self, data: Array) -> Array:
        """Return the sum of every rank's array, or Variable. It compiles under `static_graph`."""
        return self._allreduce(data)

    def send_obj(self, obj: Any, dest: int, tag: int = 0) -> None:
        self.send(obj, dest, tag)

    def recv_obj(self, source: int, tag: int = 0, *, status: Any = None) -> Any:
        """Return what `source` sent. An `MPI.Status` is filled in, if one is given."""
        return self._turn(source).recv(source=source, tag=tag, status=status)

    def bcast_obj(self, obj: Any, max_buf_len: int | None = None, root: int = 0) -> Any:
        return self.bcast(obj, max_buf_len, root)

    def gather_obj(self, obj: Any, root: int = 0) -> list[Any] | None:
        return self._turn(root).gather(_real(obj), root)

    def allreduce_obj(self, obj: Any) -> Any:
        """Return every rank's `obj`, joined with `+` in the order of the ranks."""
        return functools.reduce(operator.add, self.allgather(obj))  # Its messages have no limit.

    def bcast_data(self, model: Link) -> None:
        """Give every rank the parameters of rank 0. Those without values yet are left out."""
        require_same_models(self, model)
        with self._on_parameters(model) as arrays:
            for array in arrays:
                values = self.bcast(CPU.send(array) if self.rank == 0 else None)
                if self.rank:
                    overwrite(array, values)

    @contextlib.contextmanager
    def _on_parameters(self, model: Link) -> Iterator[list[Array]]:
        """Yield the parameters' real arrays, which a decorated call does not see leave."""
        run_pending()
        arrays = [_real(param.stored_array) for param in model.params(include_uninit=False)]
        with suspended():
            yield arrays

    def multi_node_mean_grad(self, model: Link, zero_fill: bool = False) -> None:
        """Replace each gradient by its mean over the ranks. With `zero_fill`, None counts as 0."""
        self._averager.average(self, model, zero_fill)

    allreduce_grad = multi_node_mean_grad
