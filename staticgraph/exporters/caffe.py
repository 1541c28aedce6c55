"""Export a model as Caffe's prototxt and caffemodel."""

from staticgraph.export.caffe.writer import *
from staticgraph.export.caffe.writer import __all__
