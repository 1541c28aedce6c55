"""The functions of `numpy` and `numpy.linalg`, as they were when staticgraph was imported.

Operations compute with these. Compiled code cannot see a patch to NumPy, so eager mode must not.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

globals().update(
    (name, member)
    for module in (np.linalg, np)
    for name, member in vars(module).items()
    if callable(member) and not name.startswith("_")
)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
