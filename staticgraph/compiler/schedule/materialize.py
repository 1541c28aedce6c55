"""How each node takes part in kernels, and which values are worth a place in memory."""

from __future__ import annotations

import enum
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from staticgraph.compiler.passes.internal_ops import Contiguous, PutInPlace
from staticgraph.compiler.passes.legalize import has_kernel
from staticgraph.compiler.passes.simplify import squeezed
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.indexed import ScatterAdd, Take
from staticgraph.ir.movement import Broadcast, Reshape, Transpose
from staticgraph.ir.op import Kind
from staticgraph.ir.scan import Scan
from staticgraph.ir.sizes import typical
from staticgraph.ir.sources import Input, Iota

_MOST_OPERATIONS = 48
_MOST_ARRAYS = 8
_SHORTEST_ROW, _LARGE_GATHER = 8, 1 << 19


class Role(enum.Enum):
    INPUT = enum.auto()
    FORMULA = enum.auto()  # Constants and ramps: written out wherever they are used.
    TERM = enum.auto()  # Elementwise work and lookups: inlined, unless stored.
    AXIS_VIEW = enum.auto()  # Only renames axes, so terms can be inlined through it.
    MEMORY_VIEW = enum.auto()  # Needs its source in memory.
    ASSEMBLY = enum.auto()
    KERNEL = enum.auto()  # Reductions, contractions, scatters, puts and checks.
    REFERENCE = enum.auto()


def code(dtype: np.dtype[Any]) -> str:
    """Return the kernels' name for a dtype."""
    return dtype.str[1:] if dtype.isnative else dtype.str


def role_of(node: Node) -> Role:
    op = node.op
    if isinstance(op, Input):
        return Role.INPUT
    if op.kind is Kind.SOURCE or (isinstance(op, Reshape) and isinstance(node.inputs[0].op, Iota)):
        return Role.FORMULA
    if op.kind is Kind.VIEW:
        renames = isinstance(op, Reshape) and squeezed(node.shape) == squeezed(node.inputs[0].shape)
        return (
            Role.AXIS_VIEW if renames or isinstance(op, Transpose | Broadcast) else Role.MEMORY_VIEW
        )
    if op.kind is Kind.ASSEMBLY:
        return Role.ASSEMBLY
    if not has_kernel(node):
        return Role.REFERENCE
    return Role.TERM if op.kind is Kind.ELEMENTWISE or isinstance(op, Take) else Role.KERNEL


def may_stop(node: Node) -> bool:
    """Tell whether a run can be refused here, so that nothing may have been written yet."""
    return node.op.kind is Kind.CHECK or role_of(node) is Role.REFERENCE


def _scatters_rows(node: Node) -> bool:
    if not isinstance(node.op, ScatterAdd) or node.dtype.kind != "f":
        return False
    return bool(squeezed(node.inputs[1].shape)) and bool(squeezed(node.shape[1:]))


class _Cost(NamedTuple):
    """Of computing a term where it is used."""

    operations: int
    costly: bool
    arrays: frozenset[Node]


class Roles:
    def __init__(self, graph: Graph, fuses_scatters: bool) -> None:
        self.fused_scatters = set(filter(_scatters_rows, graph.nodes if fuses_scatters else ()))
        """Those that compute their operands as a map does."""
        self.of = {node: role_of(node) for node in graph.nodes}
        self.size = {node: typical(node.size) for node in graph.nodes}
        self.base: dict[Node, Node] = {}
        """Each node without its axis views."""
        for node, role in self.of.items():
            self.base[node] = self.base[node.inputs[0]] if role is Role.AXIS_VIEW else node
        always = (Role.KERNEL, Role.REFERENCE, Role.ASSEMBLY)
        self.stored = {node for node, role in self.of.items() if role in always}
        self._store_terms(graph)

    def needs_memory(self, node: Node, position: int) -> bool:
        """Tell whether a node reads an operand by address, so that it cannot be inlined."""
        role = self.of[node]
        if isinstance(node.op, PutInPlace):
            return position != 1 or bool(node.op.put.axes)
        if role is Role.KERNEL and node not in self.fused_scatters:
            is_copied = isinstance(node.op, Scan) and position < node.op.carries
            return node.op.kind is not Kind.REDUCTION and not is_copied
        if role is Role.TERM:
            return isinstance(node.op, Take) and position == 0
        return role in (Role.MEMORY_VIEW, Role.REFERENCE)

    def _store_terms(self, graph: Graph) -> None:
        users: dict[Node, set[object]] = defaultdict(set)
        repeated: set[Node] = set()
        written = {self.base[root] for root in graph.roots}  # These reach memory in any case.
        for number, root in enumerate(graph.roots):
            users[self.base[root]].add(number)
            if self.size[root] > self.size[self.base[root]]:
                repeated.add(self.base[root])
        for node in graph.nodes:
            for position, source in enumerate(node.inputs * (self.of[node] is not Role.AXIS_VIEW)):
                base = self.base[source]
                users[base].add(node)
                if self.of[node] is Role.ASSEMBLY:
                    written.add(base)
                if self.needs_memory(node, position) and self.of[base] in (Role.TERM, Role.FORMULA):
                    self.stored.add(base)
                if self.size[node if self.of[node] is Role.TERM else source] > self.size[base]:
                    repeated.add(base)

        costs: dict[Node, _Cost] = {}
        for node in graph.nodes:
            if self.of[node] is not Role.TERM or node in self.stored:
                continue
            cost = self._cost(node, costs)
            # Reading two arrays again costs more than writing one and reading it.
            dear = cost.costly or len(cost.arrays) > 1 or cost.operations > 12
            spares_one = node in written and any(len(users[x]) == 1 for x in cost.arrays)
            if (
                isinstance(node.op, Contiguous)
                or cost.operations > _MOST_OPERATIONS
                or len(cost.arrays) > _MOST_ARRAYS
                or ((dear or spares_one) and len(users[node]) > 1)
                or (node in repeated and (cost.costly or node.size != 1))
            ):
                self.stored.add(node)
            else:
                costs[node] = cost

    def _is_cheap_lookup(self, node: Node) -> bool:
        """Rows that a gather repeats many times are nearer in their table than in its result."""
        if not self.fused_scatters or not isinstance(node.op, Take):
            return False
        size, (table, indices) = self.size[node], node.inputs
        is_wide = size >= _SHORTEST_ROW * self.size[indices]
        return is_wide and size >= max(4 * self.size[table], _LARGE_GATHER)

    def _cost(self, node: Node, costs: dict[Node, _Cost]) -> _Cost:
        operations, costly = 1, getattr(node.op, "costly", True)
        costly = costly and not self._is_cheap_lookup(node)
        arrays: set[Node] = set()
        for base in {self.base[source] for source in node.inputs}:
            if base in costs:
                operations += costs[base].operations
                costly |= costs[base].costly
                arrays |= costs[base].arrays
            elif self.of[base] is not Role.FORMULA:
                arrays.add(base)
        large = frozenset([x for x in arrays if 4 * self.size[x] > self.size[node] > 1])
        return _Cost(operations, costly, large)
