"""Attention and its gradients, a tile of scores at a time."""

from staticgraph_kernels.cuda.attention.kernel import WIDEST, block_count, emit_attention

__all__ = ["WIDEST", "block_count", "emit_attention"]
