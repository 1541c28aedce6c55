"""The tape behind some Variables, drawn in Graphviz's DOT language."""

from staticgraph.tools.computational_graph import *
from staticgraph.tools.computational_graph import __all__
