"""Joining the job: loading MPI and sharing out the host's cores."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.distributed.communicator import CommunicatorBase
from staticgraph.distributed.failure import end_job_on_failure
from staticgraph.errors import explained
from staticgraph.support.extras import require
from staticgraph_kernels import system
from staticgraph_kernels.cpu import host

_WITH_NCCL = ("pure_nccl", "hierarchical", "two_dimensional", "single_node")
_THROUGH_HOST = ("naive", "flat", "non_cuda_aware", "dummy")


def create_communicator(
    communicator_name: str = "pure_nccl",
    mpi_comm: Any = None,
    *,
    allreduce_grad_dtype: Any = None,
    batched_copy: bool = True,
) -> CommunicatorBase:
    """Join all processes of the job, or those of `mpi_comm`. Every one of them must call this.

    The name matters only for arrays on a GPU: 'naive', 'flat' and 'non_cuda_aware' add them in
    host memory, the others with NCCL. 'dummy' leaves gradients unaveraged, to time the rest.
    From now on, an uncaught exception, or an exit with a failure, ends every process.
    """
    if communicator_name not in (names := _WITH_NCCL + _THROUGH_HOST):
        raise ValueError(f"the communicators are {', '.join(names)}; not {communicator_name!r}")
    dtype = None if allreduce_grad_dtype is None else np.dtype(allreduce_grad_dtype)
    if dtype is not None and dtype.kind != "f":
        raise ValueError(f"allreduce_grad_dtype must be a floating-point type, not {dtype}")
    world = _load_mpi().COMM_WORLD
    if world.size > 1:
        end_job_on_failure()
    config = {"allreduce_grad_dtype": dtype, "batched_copy": batched_copy}
    comm = CommunicatorBase(
        world if mpi_comm is None else mpi_comm,
        uses_nccl=communicator_name in _WITH_NCCL,
        averages=communicator_name != "dummy",
        config=config,
    )
    everywhere = zip(comm._hosts, comm.allgather(system.allowed_cores()), strict=True)
    cores = [allowed for place, allowed in everywhere if place == comm._hosts[comm.rank]]
    host.share_cores(cores[: comm.intra_rank] + cores[comm.intra_rank + 1 :])
    return comm


def _load_mpi() -> Any:
    try:
        return require("mpi4py.MPI", "mpi")
    except ModuleNotFoundError as error:
        error.add_note("Unless the machine has an MPI library, also run: pip install mpich")
        raise
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            explained(
                "mpi4py finds no MPI library.",
                cause=f"{str(error).splitlines()[0]}.",
                fix="load your cluster's MPI module, or run: pip install mpich",
            )
        ) from error
