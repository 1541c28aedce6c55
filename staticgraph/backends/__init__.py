"""What is particular to one kind of hardware."""

from staticgraph.backends import cuda, intel64

__all__ = ["cuda", "intel64"]
