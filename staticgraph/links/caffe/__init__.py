"""Networks read from Caffe's files."""

from staticgraph.links.caffe.caffe_function import CaffeFunction

__all__ = ["CaffeFunction"]
