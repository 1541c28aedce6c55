"""Networks read from Caffe's files."""

from staticgraph.export.caffe.reader import CaffeFunction

__all__ = ["CaffeFunction"]
