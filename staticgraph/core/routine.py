"""The way from eager mode to numba kernels, which loads their package only when one is used."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from staticgraph.errors import Site, explained
from staticgraph.ir.spec import Spec, describe
from staticgraph.support.arrays import Array, array_module
from staticgraph.support.forking import compiling


def _kernels(module: str) -> Any:
    """This is eager mode's one use of that package."""
    return importlib.import_module(f"staticgraph_kernels.{module}")


def snapshot(function: Callable[..., Any]) -> Any:
    """Return a function together with all that it reads now."""
    return _kernels("snapshot").Snapshot(function)


@dataclass(frozen=True, repr=False)
class NumbaRoutine:
    source: Any
    """The function's snapshot."""
    name: str
    split: tuple[bool, ...] = ()
    """For each input, whether threads share its rows, as they then do those of all results."""
    cost: int = 1
    """About how many cycles it takes for each element of its arrays."""
    on_gpu: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return self.name

    def describe(self, operands: Sequence[Any], results: Sequence[Spec]) -> Any:
        description, is_split = _kernels("description"), any(self.split)
        splits = [*(self.split or [False] * len(operands)), *[is_split] * len(results)]
        arrays = [
            description.Operand(x.dtype.str[1:], tuple(x.shape), i >= len(operands), split)
            for i, (x, split) in enumerate(zip([*operands, *results], splits, strict=True))
        ]
        return description.Routine(self.source, tuple(arrays), self.cost)

    def run(self, arrays: Sequence[Array], results: Sequence[Spec]) -> list[Array]:
        if (xp := array_module(*arrays)) is not np:
            return self._run_on_gpu(xp, arrays, results)
        dense = list(map(_dense, arrays))
        outputs = [np.empty(shape, dtype.char) for shape, dtype in results]
        launch = _launcher(self, tuple([Spec(x.shape, x.dtype) for x in dense]), tuple(results))
        try:
            launch(dense + outputs)
        except IndexError as error:
            types = ", ".join(map(describe, dense + outputs))
            summary = f"an index is out of range in the kernel {self.name}."
            cause = f"it was given {types}, inputs first."
            fix = "correct its indices, or the shapes that `out` gives."
            raise IndexError(explained(summary, cause, fix)) from error
        return [y.astype(x.dtype, copy=False) for x, y in zip(results, outputs, strict=True)]

    def _run_on_gpu(self, xp: Any, arrays: Sequence[Array], results: Sequence[Spec]) -> list[Array]:
        if self.on_gpu is None:
            summary = f"the kernel {self.name} has no body for a GPU."
            fix = f"give it one that uses CuPy, with @{self.name}.defgpu, or use it on the CPU."
            raise TypeError(explained(summary, "its arguments are on one.", fix))
        outputs = [xp.zeros(*spec) for spec in results]
        self.on_gpu(*[x if x.flags.c_contiguous else x.copy() for x in arrays], *outputs)
        return outputs


def _dense(array: Array) -> Array:
    """Return a plain array that is aligned, in C order and in the host's byte order."""
    array = np.asarray(array)
    fits = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
    return array if fits else np.array(array, array.dtype.char, order="C")


def _launcher(routine: NumbaRoutine, operands: tuple[Spec, ...], results: tuple[Spec, ...]) -> Any:
    key = routine, operands, results
    if (known := _launchers.get(key)) is not None:
        return known
    with compiling:
        eager = _kernels("numba.eager")
        try:
            launch = eager.Launcher(routine.describe(operands, results))
        except eager.DoesNotCompile as error:
            summary = f"numba cannot compile the kernel {routine.name}."
            types = ", ".join(map(describe, operands + results))
            fix = f"keep to what numba's nopython mode can do with {types}."
            site = error.file and Site(error.file, error.line)
            raise TypeError(explained(summary, f"{error.cause}.", fix, site)) from error.__cause__
    if len(_launchers) >= _MOST_LAUNCHERS:
        _launchers.clear()
    return _launchers.setdefault(key, launch)


_MOST_LAUNCHERS = 1024
_launchers: dict[Any, Any] = {}


@functools.cache
def library(path: str, split: str = "", cost: int = 1) -> NumbaRoutine:
    """Return one of `staticgraph_kernels.routines`. `split` has r for rows and w for whole."""
    module, name = path.split(".")
    source = snapshot(getattr(_kernels(f"routines.{module}"), name))
    return NumbaRoutine(source, name, tuple([letter == "r" for letter in split]), cost)
