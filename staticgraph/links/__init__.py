"""Layers that own parameters. Each module's `__all__` is published here."""

import importlib as _importlib
import typing as _typing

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

__all__ = sorted(name for name, value in globals().items() if isinstance(value, type))


def __getattr__(name: str) -> _typing.Any:
    """Import the reader of Caffe's files on first use."""
    if name != "caffe":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f"{__name__}.caffe")
