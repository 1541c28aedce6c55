"""Helpers for functions and links that users write."""

from staticgraph.utils import argument, conv, type_check
from staticgraph.utils.conv import get_conv_outsize, get_deconv_outsize
from staticgraph.utils.misc import experimental, force_array
from staticgraph.utils.sparse import CooMatrix, to_coo
from staticgraph.utils.walker_alias import WalkerAlias

__all__ = [
    "CooMatrix", "WalkerAlias", "argument", "conv", "experimental", "force_array",
    "get_conv_outsize", "get_deconv_outsize", "to_coo", "type_check",
]  # fmt: skip
