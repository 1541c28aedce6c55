"""Layers that own parameters. Each module's `__all__` is published here."""

import typing as _typing

from staticgraph.links.attention import *
from staticgraph.links.blocks import *
from staticgraph.links.classifier import *
from staticgraph.links.convolution import *
from staticgraph.links.convolution_variants import *
from staticgraph.links.dense import *
from staticgraph.links.elementwise import *
from staticgraph.links.gru import *
from staticgraph.links.losses import *
from staticgraph.links.lstm import *
from staticgraph.links.model.vision.googlenet import GoogLeNet
from staticgraph.links.model.vision.resnet import ResNet50Layers, ResNet101Layers, ResNet152Layers
from staticgraph.links.model.vision.vgg import VGG16Layers, VGG19Layers
from staticgraph.links.n_step import *
from staticgraph.links.normalization import *
from staticgraph.support.submodules import submodule_getter as _submodule_getter

__all__ = sorted(name for name, value in globals().items() if isinstance(value, type))
if not _typing.TYPE_CHECKING:  # A type checker would take any name for good.
    __getattr__ = _submodule_getter(__name__)  # The reader of Caffe's files loads on first use.
