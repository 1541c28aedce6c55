"""Spells out the rounding of a bfloat16 product, so that no later pass can lose it."""

from __future__ import annotations

from staticgraph.compiler.passes.internal_ops import RoundedContract, RoundToBfloat16
from staticgraph.ir.graph import Node
from staticgraph.ir.movement import Assemble, Broadcast, Reshape, Transpose, Window
from staticgraph.ir.reductions import Contract


def round_operands(node: Node) -> Node | None:
    match node.op:
        case Contract(left, right, result, "bfloat16"):
            return Node(RoundedContract(left, right, result), list(map(_rounded, node.inputs)))
    return None


def _rounded(x: Node) -> Node:
    """Round beneath views and padding: each element once, in the kernel that makes it."""
    match x.op:
        case Reshape() | Transpose() | Broadcast() | Window() | Assemble(fill=0):
            return Node(x.op, list(map(_rounded, x.inputs)))
    return Node(RoundToBfloat16(), [x])
