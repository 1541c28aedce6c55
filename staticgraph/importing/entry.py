"""The public functions. They import `onnx` and `torch` only when they are called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from staticgraph.support.extras import require

if TYPE_CHECKING:
    from staticgraph.importing.model import ImportedModel


def load(path: Any, outputs: str | Sequence[str] | None = None) -> ImportedModel:
    """Return an ONNX model as a chain that can be run, compiled, trained, saved and exported.

    Args:
        path: A file's path, or an `onnx.ModelProto`.
        outputs: The names of the values to return, in place of the graph's own outputs. Nodes and
            weights that these do not need are left out.

    Raises:
        UnsupportedModel: It lists every operator, attribute and dtype that staticgraph lacks.
        ValueError: The file is damaged, or reaches outside its folder.
    """
    require("onnx", "onnx")
    from staticgraph.importing.loading import load_model

    return load_model(path, outputs)


def from_torch(module: Any, /, *examples: Any, **named_examples: Any) -> ImportedModel:
    """Return a PyTorch module as a chain, with a copy of its weights under their own names.

    PyTorch's ONNX exporter, which needs `onnxscript`, traces it in eval mode. Every axis may change
    from call to call, unless the module fixes it or its example has the size 1.

    Args:
        module: A `torch.nn.Module`.
        examples: Tensors or NumPy arrays for its arguments.
        named_examples: Those that go by keyword. The chain takes them after the others.
    """
    require("onnx", "onnx")
    from staticgraph.importing.pytorch import import_module

    return import_module(module, examples, named_examples)
