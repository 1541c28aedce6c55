"""Another name for `staticgraph.backends.cuda`."""

import sys

from staticgraph.backends import cuda

sys.modules[__name__] = cuda
