"""The intermediate representation that eager mode, the compiler and the exporters share."""

from staticgraph.ir.composite import Composite
from staticgraph.ir.errors import InvalidType, ShapeError, Site
from staticgraph.ir.graph import Graph, Node, trace
from staticgraph.ir.interpreter import interpret
from staticgraph.ir.op import Kind, Op, Saves, assign, bind, concrete, lift, operation, slot
from staticgraph.ir.spec import Array, Shape, Spec, Value, describe
from staticgraph.ir.verifier import verify

__all__ = [
    "Array", "Composite", "Graph", "InvalidType", "Kind", "Node", "Op", "Saves", "Shape",
    "ShapeError", "Site", "Spec", "Value", "assign", "bind", "concrete", "describe", "interpret",
    "lift", "operation", "slot", "trace", "verify",
]  # fmt: skip
