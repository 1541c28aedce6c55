"""`static_graph`: records a call, has it compiled, and replays it when that is provably safe."""

from staticgraph.capture.decorator import (
    compiled_for_training,
    compiled_if_it_pays,
    explain,
    is_decorated,
    static_code,
    static_graph,
    stats,
)
from staticgraph.capture.dispatch import FallbackWarning, StaticGraphError
from staticgraph.capture.export import Captured, CaptureError, capture_graph

__all__ = [
    "CaptureError", "Captured", "FallbackWarning", "StaticGraphError", "capture_graph",
    "compiled_for_training", "compiled_if_it_pays", "explain", "is_decorated", "static_code",
    "static_graph", "stats",
]  # fmt: skip
