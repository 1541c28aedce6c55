"""Averaging gradients in flat buckets, and making sure that all ranks cut the same ones."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np

from staticgraph.core.link import ChainList, Link
from staticgraph.core.parameter import Parameter
from staticgraph.errors import explained
from staticgraph.ir import elementwise, ops
from staticgraph.ir.spec import Spec, describe
from staticgraph.support.arrays import Shape

BUCKET_BYTES = 1 << 20
"""Large enough to hide a message's latency, and small enough to start while backward goes on."""

Layout = tuple[tuple[Shape, np.dtype[Any]] | None, ...]
"""For each parameter, its type, or None if it takes no part."""
Bucket = tuple[np.dtype[Any], tuple[int, ...]]
"""The dtype that is sent, and positions among the parameters."""


def _different_models(cause: str) -> ValueError:
    return ValueError(
        explained(
            "the ranks' models differ.",
            cause=cause,
            fix="build the same model on every rank, and give sizes to layers that only some run.",
        )
    )


def _as_declared(link: Link) -> Iterator[Parameter]:
    """Yield parameters in the order of their declaration, which tends to be that of their use."""
    children = list(link.children())
    members = link if isinstance(link, ChainList) else vars(link).values()
    positions = {id(value): position for position, value in enumerate(members)}
    yield from (param for path, param in link.namedparams() if path.count("/") == 1)
    for child in sorted(children, key=lambda child: positions.get(id(child), 0)):
        yield from _as_declared(child)


def require_same_models(comm: Any, model: Link, layout: Layout | None = None) -> None:
    """Raise on every rank unless all have the same parameters, and the same take part."""
    mine = []
    for index, (path, param) in enumerate(model.namedparams()):
        state = describe(param) if param.is_initialized else "not initialized"
        idle = layout is not None and param.is_initialized and layout[index] is None
        mine.append(f"{path} ({state}{', without a gradient' * idle})")
    first = comm.bcast(mine)
    pairs = zip_longest(first, mine, fillvalue="no further parameter")
    found = next(
        (f"rank 0 has {a} where rank {comm.rank} has {b}." for a, b in pairs if a != b), ""
    )
    if cause := next(filter(None, comm.allgather(found)), ""):
        raise _different_models(cause)


class Averager:
    """Remembers the layouts that the ranks have agreed on, and the buckets of each."""

    def __init__(self) -> None:
        self._buckets: dict[Layout, tuple[Bucket, ...]] = {}
        self._first_sent: Spec | None = None

    def agree(self, comm: Any, model: Link, zero_fill: bool) -> bool:
        """Check the model against the other ranks', if it is new. Return whether it was."""
        layout = _layout(list(model.params()), zero_fill)
        if layout in self._buckets:
            return False
        self._announce_change(comm, model)
        require_same_models(comm, model, layout)
        buckets = self._buckets[layout] = comm.bcast(_cut(model, layout, comm))
        for dtype, members in buckets[:1]:
            sizes = [math.prod(layout[index][0]) for index in members]  # type: ignore[index]
            self._first_sent = Spec((sum(sizes) + 1,), dtype)
        return True

    def _announce_change(self, comm: Any, model: Link) -> None:
        """A rank whose model has not changed is sending its first bucket, so meet it there."""
        if self._first_sent is None:
            return
        message = np.zeros(*self._first_sent)
        message[-1] = 1
        changed = int(comm.allreduce(model.device.send(message))[-1])
        if changed != comm.size:
            raise _different_models(
                f"on only {changed} of {comm.size} ranks, this one ({comm.rank}) among them, the "
                "parameters that have values or gradients are no longer the same."
            )

    def average(self, comm: Any, model: Link, zero_fill: bool) -> None:
        if not comm._averages:
            return
        self.agree(comm, model, zero_fill)
        params = list(model.params())
        buckets = self._buckets[_layout(params, zero_fill)]
        totals: list[Any] = []
        for dtype, members in buckets:
            parts = [ops.cast(_flat_gradient(params[index]), dtype) for index in members]
            if not totals:  # The place in which a rank says that its model has changed.
                parts.append(ops.full((1,), 0, parts[0]))
            totals.append(comm.allreduce(ops.concat(parts, 0)))
        for (_, members), total in zip(buckets, totals, strict=True):
            end = 0
            for index in members:
                param = params[index]
                part = ops.slice_axis(total, 0, end, end := end + param.size)
                mean = elementwise.multiply(ops.reshape(part, param.shape), 1 / comm.size)
                param.grad = ops.cast(mean, param.dtype)


def _layout(params: list[Parameter], zero_fill: bool) -> Layout:
    takes_part = [
        p.is_initialized and p.requires_grad and (zero_fill or p.grad is not None) for p in params
    ]
    return tuple(
        [(p.shape, p.dtype) if x else None for p, x in zip(params, takes_part, strict=True)]
    )


def _flat_gradient(param: Parameter) -> Any:
    gradient = param.grad
    return ops.reshape(ops.zeros_like(param.array) if gradient is None else gradient, (param.size,))


def _cut(model: Link, layout: Layout, comm: Any) -> tuple[Bucket, ...]:
    """Fill buckets from the last layer to the first, as backward does."""
    positions = {id(param): index for index, param in enumerate(model.params())}
    chosen = comm.get_config("allreduce_grad_dtype")
    buckets: list[tuple[np.dtype[Any], list[int]]] = []
    filled = 0
    for index in dict.fromkeys(positions[id(p)] for p in reversed(list(_as_declared(model)))):
        if (entry := layout[index]) is None:
            continue
        # MPI has no float16.
        dtype = np.promote_types(entry[1] if chosen is None else chosen, np.float32)
        if not buckets or buckets[-1][0] != dtype or filled >= BUCKET_BYTES:
            buckets.append((dtype, []))
            filled = 0
        buckets[-1][1].append(index)
        filled += Spec(entry[0], dtype).nbytes
    return tuple([(dtype, tuple(members)) for dtype, members in buckets])
