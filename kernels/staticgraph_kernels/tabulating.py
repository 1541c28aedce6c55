"""Moves a kernel's open numbers into the table that its launch reads."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from staticgraph_kernels.description import (
    Allreduce,
    Attention,
    Callback,
    Kernel,
    Routine,
    ScatterMap,
)

AnyKernel = TypeVar(
    "AnyKernel", bound=Kernel | ScatterMap | Attention | Routine | Callback | Allreduce
)


def with_numbers(kernel: AnyKernel, change: Callable[[Any], Any]) -> AnyKernel:
    """Return a kernel with each of its open numbers changed."""

    def changed(field: Any) -> Any:
        if isinstance(field, tuple):
            return getattr(field, "_make", tuple)(map(changed, field))
        return field if isinstance(field, int | bytes | None) or _is_name(field) else change(field)

    return changed(kernel)


def open_numbers(
    kernel: Kernel | ScatterMap | Attention | Routine | Callback | Allreduce,
) -> list[Any]:
    found: list[Any] = []
    with_numbers(kernel, found.append)
    return list(dict.fromkeys(found))


def _is_name(field: Any) -> bool:
    return isinstance(field, str) and not field.startswith("%")


def tabulated(kernel: AnyKernel) -> tuple[AnyKernel, list[Any]]:
    """Return a kernel whose open numbers are the words `%size0`, `%size1`..., and those numbers."""
    if isinstance(kernel, Routine):  # It is slow to compile, so all its sizes count as open.
        names = map("%size{}".format, itertools.count())
        forms = [x._replace(shape=tuple([next(names) for _ in x.shape])) for x in kernel.operands]
        sizes = [size for operand in kernel.operands for size in operand.shape]
        return kernel._replace(operands=tuple(forms)), sizes
    words = {number: f"%size{i}" for i, number in enumerate(open_numbers(kernel))}
    return with_numbers(kernel, words.get) if words else kernel, list(words)
