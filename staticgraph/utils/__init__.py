"""Helpers for functions and links that users write."""

from staticgraph.utils import conv
from staticgraph.utils.conv import get_conv_outsize, get_deconv_outsize
