"""The real CuPy wheel on a machine with no GPU, so that the `gpu` tests run there.

With this folder ahead of the wheel on PYTHONPATH, `import cupy` runs the wheel's own package over
a simulated lowest layer. Dispatch, type rules, views, the memory pool and the source of every
kernel are CuPy's. It says nothing of speed, and runs no PTX.

The modules beside this one join CuPy's package, so that staticgraph does not take them for a
user's code.
"""

import importlib.machinery as _machinery
import os as _os
import sys as _sys

_simulation = _os.path.dirname(__path__[0])
_wheel = _machinery.PathFinder.find_spec(
    "cupy", [folder for folder in _sys.path if _os.path.abspath(folder) != _simulation]
)
if _wheel is None:
    raise ImportError("the simulated GPU needs CuPy's wheel; make test-simulated-gpu installs it")
__path__[:0], __file__ = _wheel.submodule_search_locations, _wheel.origin
_os.environ["CUPY_ACCELERATORS"] = ""  # CUB comes as machine code for GPUs.

from cupy import _driver, _kernels, _libraries, _runtime  # noqa: E402

_runtime.install()  # First, since CuPy's extensions take these functions as they are imported.
exec(_wheel.loader.get_code("cupy"))
_kernels.install()
_libraries.install()
_driver.install()
