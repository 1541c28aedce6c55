"""Networks read from Caffe's files."""

from staticgraph.export.caffe.reader import CaffeFunction

__all__ = ["CaffeFunction"]
__path__: list[str] = []  # Lets Chainer's modules below this one be imported.
