"""Gives every `Put` memory that it may overwrite, and the order in which that is safe.

A *version* is an input or a put, with its views. Its *heir* is the put that takes its memory. What
reads the version before the heir becomes the heir's operand, and what reads it later gets a copy of
the part that it reads. Any other put starts from a copy of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from staticgraph.compiler.passes.internal_ops import Contiguous, PutInPlace
from staticgraph.compiler.passes.rewriting import rewrite
from staticgraph.compiler.schedule.materialize import Role, may_stop, role_of
from staticgraph.ir import ops
from staticgraph.ir.boxes import box_shape
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.movement import Reshape
from staticgraph.ir.op import Kind
from staticgraph.ir.puts import Put, last_equal
from staticgraph.ir.sizes import typical


def with_equal_repeats(graph: Graph) -> Graph:
    """Give all writes to one row the last one's values, so that they may be made in any order."""
    replacements = {}
    for node in graph.nodes:
        if isinstance(node.op, Put) and node.op.axes and not node.op.repeats_agree:
            x, values, rows = node.inputs
            if rows.size != 1 and _unviewed(values).size != 1:
                extents, _ = node.op.split(box_shape(node.op.box))
                rows = ops.minimum(ops.maximum(rows, 0), math.prod(extents) - 1)
                replacements[node] = node.op(x, ops.take(values, last_equal(rows)), rows)
    return rewrite(graph, {}, replacements) if replacements else graph


def with_puts_in_place(graph: Graph) -> Graph:
    """Take a graph whose writes are staged. Those that puts have made already are left out."""
    if not any([node.op.kind is Kind.PUT for node in graph.nodes]):
        return graph
    return _Inheritance(graph).graph()


def _unviewed(node: Node) -> Node:
    while node.op.kind is Kind.VIEW:
        node = node.inputs[0]
    return node


def _unshaped(node: Node) -> Node:
    while isinstance(node.op, Reshape):
        node = node.inputs[0]
    return node


class _Inheritance:
    def __init__(self, graph: Graph) -> None:
        self.old, self.roots = graph, set(graph.roots)
        self.heirs: dict[Node, Node] = {}
        self.readers: dict[Node, list[Node]] = {}  # By heir.
        self.late_views: dict[Node, list[Node]] = {}  # By heir: those that are read after it.
        self.new = {node: node for node in graph.inputs}
        self.kept: dict[Node, Node] = {}  # Copies of the late views.
        self.homes = {node: node for node in graph.inputs}  # The input that a version lies in.
        self._choose_heirs()

    def _choose_heirs(self) -> None:
        """An input is lost only if it is written anyway, and only once all checks have passed."""
        written = {target for target, _ in self.old.writes}
        early: set[Node] = set()
        for node in reversed(self.old.nodes):
            is_early = node in early or may_stop(node)
            if node.op.kind is Kind.PUT:
                version = _unshaped(node.inputs[0])
                may_be_lost = version.op.kind is Kind.PUT or (version in written and not is_early)
                if may_be_lost and self.heirs.setdefault(version, node) is node:
                    self._find_readers(version, node)
            if is_early:
                early.update(node.inputs, self.readers.get(node, ()))

    def _find_readers(self, version: Node, heir: Node) -> None:
        users, earlier = self.old.users, list[Node]()
        views, late = [version], self.late_views.setdefault(heir, [])
        for view in views:  # It grows meanwhile.
            views += [user for user in users[view] if user.op.kind is Kind.VIEW]
            readers = [user for user in users[view] if user.op.kind is not Kind.VIEW]
            if view is heir.inputs[0]:
                readers.remove(heir)
            earlier += [user for user in readers if user.serial < heir.serial]
            if view in self.roots or any([user.serial >= heir.serial for user in readers]):
                late.append(view)
        self.readers[heir] = list(self._finishing(earlier, heir))

    def _finishing(self, readers: list[Node], heir: Node) -> Iterator[Node]:
        """Yield values that, once stored, leave nothing of `readers` to compute."""
        readers = list(dict.fromkeys(readers))
        seen = set(readers)
        for node in readers:  # It grows meanwhile.
            users = self.old.users[node]
            is_inlined = role_of(node) in (Role.TERM, Role.AXIS_VIEW) and node not in self.roots
            if is_inlined and all([user.serial < heir.serial for user in users]):
                readers += [user for user in dict.fromkeys(users) if user not in seen]
                seen.update(users)
            else:
                yield node

    def graph(self) -> Graph:
        old = self.old
        for node in old.nodes:
            if node.op.kind is Kind.PUT:
                self.new[node] = self._put(node)
            elif node.op.kind is not Kind.VIEW and node not in self.new:
                self.new[node] = Node(
                    node.op, [*map(self._operand, node.inputs)], node.site, node.spec
                )
            else:
                self._view(node)
        writes, effects = [], list(map(self._operand, old.effects))
        for target, staged in old.writes:
            last = _unshaped(staged.inputs[0])
            if self.homes.get(last) is target and last not in self.heirs:
                effects.append(self.new[last])
            else:
                writes.append((target, self.new[staged]))
        outputs = tuple(map(self._operand, old.outputs))
        return Graph(old.inputs, outputs, tuple(writes), tuple(effects))

    def _operand(self, node: Node) -> Node:
        return self.kept.get(node) or self.new[node]

    def _view(self, node: Node) -> Node:
        if node not in self.new:
            self.new[node] = Node(node.op, [self._view(node.inputs[0])], node.site, node.spec)
        return self.new[node]

    def _keep(self, view: Node, copies: list[Node]) -> Node:
        """Return a view's value apart from its version. A broadcast is not written out."""
        if view.op.kind is Kind.VIEW and typical(view.size) > typical(view.inputs[0].size):
            return Node(view.op, [self._keep(view.inputs[0], copies)], view.site, view.spec)
        copies.append(Node(Contiguous(), [self._view(view)], view.site))
        return copies[-1]

    def _put(self, node: Node) -> Node:
        assert isinstance(node.op, Put)
        version, before = _unshaped(node.inputs[0]), list[Node]()
        if self.heirs.get(version) is node:
            memory = self.new[version]
            before += [self.new[reader] for reader in self.readers[node]]
            self.kept |= {view: self._keep(view, before) for view in self.late_views[node]}
            if version in self.homes:
                self.homes[node] = self.homes[version]
        else:
            memory = Node(Contiguous(), [self._operand(node.inputs[0])], node.site)
        operands = [memory, *map(self._operand, node.inputs[1:]), *before]
        return Node(PutInPlace(node.op, node.shape), operands, node.site)
