"""Takes a dataset, lambdas included, to a process that is not a fork of this one."""

from __future__ import annotations

import pickle
import sys
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, SimpleNamespace
from typing import Any


class _Pickler(ForkingPickler):
    """Sends by value only what a worker cannot import, so its examples keep our classes."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FunctionType | type):
            has_file = obj.__module__ != "__main__" or hasattr(sys.modules["__main__"], "__file__")
            if "<" in obj.__qualname__ or not has_file:  # A lambda, a local, or a notebook's.
                import cloudpickle

                return pickle.loads, (cloudpickle.dumps(obj),)
        return NotImplemented


@dataclass
class Parcel:
    """An argument for a new process. A fork inherits it, and then nothing is pickled."""

    contents: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (bytes(_Pickler.dumps(SimpleNamespace(contents=self.contents))),)
