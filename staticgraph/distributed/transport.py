"""Adding arrays across ranks, with MPI or NCCL."""

from __future__ import annotations

import os
import weakref
from typing import Any

import numpy as np

from staticgraph.devices.device import CPU, device_of
from staticgraph.errors import explained
from staticgraph.ir.collective import Allreduce, Sums
from staticgraph.support.arrays import Array
from staticgraph_kernels import system
from staticgraph_kernels.cpu.mpi import MPI_HANDLES


def free_with(owner: Any, mpi_comm: Any) -> weakref.finalize[Any, Any]:
    """Free a communicator once `owner` is gone, since a library has only about two thousand."""
    alias, process = type(mpi_comm)(mpi_comm), os.getpid()
    finalizer = weakref.finalize(owner, lambda: os.getpid() == process and alias.free())
    finalizer.atexit = False
    return finalizer


class Transport:
    """Owns a copy of the communicator, which lasts as long as any schedule has its handle."""

    def __init__(self, mpi_comm: Any, uses_nccl: bool) -> None:
        from mpi4py import MPI

        self._comm, self._uses_nccl = mpi_comm.Dup(), uses_nccl
        self._nccl: Any = None
        self._types = {"f4": MPI.FLOAT, "f8": MPI.DOUBLE, "i4": MPI.INT32_T, "i8": MPI.INT64_T}
        self._sum = MPI.SUM
        objects = {"comm": self._comm, "sum": self._sum, **self._types}
        handles = {name: each.handle for name, each in objects.items()}
        for name in set(MPI_HANDLES) - set(objects):  # The rest are the library's functions.
            handles[name] = system.mpi_function(MPI.__file__, name)
        words = [handles[name] for name in MPI_HANDLES]
        self._handles = np.array(words, np.uint64)
        free_with(self._handles, self._comm)

    def new_allreduce(self) -> Allreduce:
        return Allreduce(Sums(self._add, self._handles))

    def _add(self, array: Array) -> Array:
        device = device_of(array)
        if device != CPU and self._uses_nccl:
            return self._add_with_nccl(array, device.xp)
        mine = np.require(CPU.send(array), requirements=["C", "A"])
        total, datatype = np.empty_like(mine), self._types[mine.dtype.str[1:]]
        # Schedules use the non-blocking call, and MPI matches it only with itself.
        self._comm.Iallreduce([mine, datatype], [total, datatype], self._sum).Wait()
        return device.send(total)

    def _add_with_nccl(self, array: Array, cupy: Any) -> Array:
        from cupy.cuda import nccl

        if self._nccl is None:
            if not nccl.available:
                raise RuntimeError(
                    explained(
                        "this communicator adds GPU arrays with NCCL.",
                        cause="CuPy finds no NCCL library.",
                        fix="pip install nvidia-nccl-cu13 (or cu12), or use 'non_cuda_aware'.",
                    )
                )
            key = self._comm.bcast(nccl.get_unique_id() if self._comm.rank == 0 else None)
            self._nccl = nccl.NcclCommunicator(self._comm.size, key, self._comm.rank)
        mine = array if array.flags.c_contiguous else array.copy("C")
        total = cupy.empty(mine.shape, mine.dtype)
        datatype = getattr(nccl, f"NCCL_{mine.dtype.name.upper()}")
        stream = cupy.cuda.get_current_stream().ptr
        self._nccl.allReduce(
            mine.data.ptr, total.data.ptr, mine.size, datatype, nccl.NCCL_SUM, stream
        )
        return total

    def release_nccl(self) -> None:
        if self._nccl is not None:
            self._nccl.destroy()
            self._nccl = None
