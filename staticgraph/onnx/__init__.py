"""Import ONNX models, and export models with the arguments of onnx_chainer."""

from staticgraph.errors import ExportError, UnsupportedModel
from staticgraph.export.onnx.exporting import (
    MAXIMUM_OPSET_VERSION,
    MINIMUM_OPSET_VERSION,
    export,
    export_testcase,
)
from staticgraph.importing.entry import load
from staticgraph.importing.model import ImportedModel
from staticgraph.onnx import replace_func

__all__ = [
    "MAXIMUM_OPSET_VERSION", "MINIMUM_OPSET_VERSION", "ExportError", "ImportedModel",
    "UnsupportedModel", "export", "export_testcase", "load", "replace_func",
]  # fmt: skip
