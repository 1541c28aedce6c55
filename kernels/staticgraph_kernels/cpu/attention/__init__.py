"""Attention and its gradient, each as one kernel."""

from staticgraph_kernels.cpu.attention.kernel import emit_attention
from staticgraph_kernels.cpu.attention.matrices import panel_width

__all__ = ["emit_attention", "panel_width"]
