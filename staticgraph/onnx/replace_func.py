"""Make a function one node of the exported graph."""

from staticgraph.export.onnx.replace_func import *
from staticgraph.export.onnx.replace_func import __all__
