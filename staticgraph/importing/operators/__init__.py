"""ONNX's operators in terms of our functions. Importing the modules fills the table."""

from staticgraph.importing.operators import (
    attention,
    control,
    elementwise,
    indexing,
    layers,
    quantized,
    recurrent,
    reductions,
    resampling,
    sampling,
    shapes,
    signals,
    windows,
)
from staticgraph.importing.operators.table import OPERATORS

__all__ = ["OPERATORS"]
