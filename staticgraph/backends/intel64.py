"""Chainer's question about iDeep. On Intel's processors too, speed comes from `static_graph`."""

__all__ = ["is_ideep_available"]


def is_ideep_available() -> bool:
    """Return False: iDeep is never used."""
    return False
