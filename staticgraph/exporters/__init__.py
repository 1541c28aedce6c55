"""Models in other frameworks' formats. ONNX has its own package, `staticgraph.onnx`."""

from staticgraph.errors import ExportError
from staticgraph.exporters import caffe

__all__ = ["ExportError", "caffe"]
