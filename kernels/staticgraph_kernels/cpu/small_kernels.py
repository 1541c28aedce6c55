"""Compiles once the small kernels that differ only in their numbers.

A network's layers repeat the same borders, statistics and updates at many widths. Those are most
of its distinct kernels and almost none of its time, so they can read their sizes from the table.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from staticgraph_kernels.description import Access, Body, Map, Reduce

_FEWEST_ALIKE = 3  # Open code takes up to twice as long to compile.
_SHARE_OF_CYCLES = 0.01

Loops = Map | Reduce


def shared_forms(cycles: Mapping[Any, int]) -> dict[Loops, tuple[Loops, list[int]]]:
    """Return an open form and its numbers for the cheapest kernels, given what each costs a run."""
    groups: dict[Loops, dict[Loops, list[Any]]] = defaultdict(dict)
    budget = _SHARE_OF_CYCLES * sum(cycles.values())
    for kernel in sorted(cycles, key=cycles.__getitem__):
        if isinstance(kernel, Loops) and (budget := budget - cycles[kernel]) >= 0:
            numbers: list[Any] = []
            groups[_changed(kernel, numbers.append)][kernel] = numbers
    forms = {}
    for group in groups.values():
        if len(group) < _FEWEST_ALIKE:
            continue
        columns = list(zip(*group.values(), strict=True))
        varying = [column for column in dict.fromkeys(columns) if len(set(column)) > 1]
        names = [f"%size{varying.index(x)}" if x in varying else x[0] for x in reversed(columns)]
        form = _changed(next(iter(group)), lambda _, names=names: names.pop())  # type: ignore[misc]
        for member, kernel in enumerate(group):
            forms[kernel] = form, [_word(column[member]) for column in varying]
    return forms


def _word(number: int | bytes) -> int:
    return number if isinstance(number, int) else int.from_bytes(number, "little", signed=True)


def _changed(kernel: Loops, change: Callable[[Any], Any]) -> Loops:
    """Change the numbers that do not shape the code: not the lanes' strides, nor those of 0."""

    def moved(access: Access) -> Access:
        outer = [change(stride) if stride else 0 for stride in access.strides[:-1]]
        return access._replace(strides=(*outer, *access.strides[-1:]), offset=change(access.offset))

    terms, stores = kernel.body.with_accesses(moved)
    terms = tuple(
        term._replace(detail=change(term.detail))
        if term.op == "constant" and term.dtype[0] == "f"
        else term
        for term in terms
    )
    return kernel._replace(shape=tuple(map(change, kernel.shape)), body=Body(terms, stores))
