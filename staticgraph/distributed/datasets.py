"""Each rank's share of a dataset."""

from __future__ import annotations

import pickle
import zlib
from typing import Any

import numpy as np

from staticgraph.data.splitting import SubDataset, UnseededOrder
from staticgraph.distributed.communicator import CommunicatorBase

__all__ = ["create_empty_dataset", "scatter_dataset", "scatter_index"]


def scatter_index(
    n_total_samples: int, comm: CommunicatorBase, root: int = 0, *, force_equal_length: bool = True
) -> tuple[int, int]:
    """Return the start and end of this rank's share of the root's `n_total_samples`.

    Shares of equal length keep the ranks' epochs in step, and overlap where they must.
    """
    total = comm.bcast_obj(n_total_samples, root=root)
    start = total * comm.rank // comm.size
    if force_equal_length:
        return start, start - (-total // comm.size)
    return start, total * (comm.rank + 1) // comm.size


def scatter_dataset(
    dataset: Any,
    comm: CommunicatorBase,
    root: int = 0,
    shuffle: bool = False,
    seed: int | None = None,
    max_buf_len: int = 256 << 20,
    *,
    force_equal_length: bool = True,
) -> SubDataset:
    """Send the root's dataset to every rank, and return this rank's share of it."""
    order = None
    if comm.rank == root and shuffle:
        # NumPy's state is not advanced, so ranks with one seed still draw the same weights.
        derived = zlib.crc32(pickle.dumps(np.random.get_state(legacy=False)))
        order = np.random.RandomState(derived if seed is None else seed).permutation(len(dataset))
        order = order.view(UnseededOrder) if seed is None else order
    dataset, order = comm.bcast_obj((dataset, order), root=root)
    share = scatter_index(len(dataset), comm, root, force_equal_length=force_equal_length)
    return SubDataset(dataset, *share, order)


def create_empty_dataset(dataset: Any) -> list[tuple[()]]:
    """Return as many empty examples, for a rank whose inputs all come from other ranks."""
    return [()] * len(dataset)
