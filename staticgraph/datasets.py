"""Datasets: combinations of arrays, readers of files, and the classic public ones."""

from staticgraph.data.combining import *
from staticgraph.data.public.cifar import *
from staticgraph.data.public.mnist import *
from staticgraph.data.public.ptb import *
from staticgraph.data.public.svhn import *
from staticgraph.data.readers.folders import *
from staticgraph.data.readers.images import *
from staticgraph.data.readers.pickles import *
from staticgraph.data.readers.text import *
from staticgraph.data.splitting import *
from staticgraph.data.transforms import *
from staticgraph.support.submodules import submodule_getter as _submodule_getter

__all__ = sorted(name for name in globals() if not name.startswith("_"))
__path__: list[str] = []
__getattr__ = _submodule_getter(__name__)
