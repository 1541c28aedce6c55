"""Export models to ONNX, with the arguments of onnx_chainer."""

from staticgraph.errors import ExportError
from staticgraph.export.onnx.exporting import (
    MAXIMUM_OPSET_VERSION,
    MINIMUM_OPSET_VERSION,
    export,
    export_testcase,
)
from staticgraph.onnx import replace_func

__all__ = [
    "MAXIMUM_OPSET_VERSION", "MINIMUM_OPSET_VERSION", "ExportError", "export", "export_testcase",
    "replace_func",
]  # fmt: skip
