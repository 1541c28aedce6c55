"""The intermediate representation that eager mode, the compiler and the exporters share."""

from staticgraph.ir.composite import Composite
from staticgraph.ir.graph import Graph, Node, trace
from staticgraph.ir.interpreter import interpret
from staticgraph.ir.op import Kind, Op, Saves, assign, bind, concrete, lift, operation, slot
from staticgraph.ir.spec import Spec, Value, describe
from staticgraph.ir.verifier import verify
from staticgraph.support.arrays import Array, Shape

__all__ = [
    "Array", "Composite", "Graph", "Kind", "Node", "Op", "Saves", "Shape",
    "Spec", "Value", "assign", "bind", "concrete", "describe", "interpret",
    "lift", "operation", "slot", "trace", "verify",
]  # fmt: skip
