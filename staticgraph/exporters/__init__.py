"""Models in other frameworks' formats. ONNX has its own package, `staticgraph.onnx`."""

from staticgraph.exporters import caffe
from staticgraph.exporters.frozen import ExportError

__all__ = ["ExportError", "caffe"]
