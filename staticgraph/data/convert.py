"""Converters, which turn a list of examples into arrays on a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from staticgraph.data.gather import Batch
from staticgraph.devices.device import Device, get_device
from staticgraph.errors import explained
from staticgraph.ir import ops
from staticgraph.ir.op import Operand
from staticgraph.support.arrays import Array, is_array, is_gpu_array, loaded_cupy, working_on
from staticgraph.support.tree import leaves, map_leaves


@dataclass(frozen=True)
class Collated:
    """A batch that needs no stacking: an array, or a tuple or dictionary of them."""

    arrays: Any

    def __len__(self) -> int:
        return next((len(x) for x in leaves(self.arrays) if getattr(x, "shape", ())), 1)


class Converter:
    """A converter that is given a `Device`, where a plain function is given a device number."""

    def __call__(self, batch: Any, device: Device | None) -> Any:
        raise NotImplementedError


class _FunctionConverter(Converter):
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = vars(self).pop("__wrapped__")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._function.__qualname__


def converter() -> Callable[[Callable[..., Any]], Any]:
    """Decorate a function of `(batch, device)` that wants a `Device` or None."""
    return _FunctionConverter


def call_converter(converter: Any, batch: Any, device: Device | None) -> Any:
    """Call a converter with the device in the form that it expects."""
    if device is None or isinstance(converter, Converter):
        return converter(batch, device)
    return converter(batch, -1 if device.xp is np else int(device.name.rpartition(":")[2]))


def call_with(function: Callable[..., Any], arrays: Any) -> Any:
    """Call `function` with what a converter returned: a tuple, a dictionary or one array."""
    if isinstance(arrays, tuple):
        return function(*arrays)
    return function(**arrays) if isinstance(arrays, dict) else function(arrays)


def to_device(device: Any, x: Any) -> Any:
    """Return an array, or a tuple or dictionary of them, on `device`. None leaves it as it is."""
    return x if device is None else map_leaves(get_device(device).send, x)


@converter()
def concat_examples(batch: Sequence[Any], device: Any = None, padding: Any = None) -> Any:
    """Stack examples into an array, or into a tuple or dictionary of arrays.

    With `padding`, a value or one for each field, examples of different shapes are filled up to
    the largest.
    """
    if isinstance(batch, Collated):
        return to_device(device, batch.arrays)
    if len(batch) == 0:
        raise ValueError("the batch is empty")
    first = batch[0]
    if type(batch) is Batch and (arrays := batch.gathered()) is not None:
        return to_device(device, arrays)
    if isinstance(first, tuple):
        fills = padding if isinstance(padding, tuple) else (padding,) * len(first)
        arrays = tuple([stack_values([e[i] for e in batch], fills[i]) for i in range(len(first))])
    elif isinstance(first, dict):
        fill = padding if isinstance(padding, dict) else dict.fromkeys(first, padding)
        arrays = {key: stack_values([e[key] for e in batch], fill[key]) for key in first}
    else:
        arrays = stack_values(batch, padding)
    return to_device(device, arrays)


class ConcatWithAsyncTransfer:
    """A converter that gives what `concat_examples` gives.

    Despite the name the transfer is synchronous, and neither stream is used.
    """

    def __init__(self, stream: Any = None, compute_stream: Any = None) -> None:
        self.compute_stream = compute_stream

    def __call__(self, batch: Sequence[Any], device: Any = None, padding: Any = None) -> Any:
        return concat_examples(batch, device, padding)


def _padded_dtype(arrays: Sequence[Array]) -> np.dtype[Any]:
    """An empty example has no say, since `np.array([])` is float64 whatever it stands for."""
    return np.result_type(*{x.dtype for x in arrays if x.size} or {arrays[0].dtype})


def _padded_tracers(values: Sequence[Array], padding: Any) -> Array:
    """Filling in an array row by row would keep a decorated call from replaying."""
    shape = tuple(map(max, zip(*[x.shape for x in values], strict=True)))
    dtype = _padded_dtype(values)
    fill, rows = np.full((), padding, dtype).item(), []
    for x in values:
        widths = [(0, wanted - size) for size, wanted in zip(x.shape, shape, strict=True)]
        rows.append(ops.reshape(ops.pad(ops.cast(x, dtype), widths, fill), (1, *shape)))
    return ops.concat(rows, 0)


def stack_values(values: Sequence[Any], padding: Any) -> Array:
    xp = loaded_cupy() if is_gpu_array(values[0]) else np
    with working_on(values[0]):
        if padding is not None and all([isinstance(x, Operand) and is_array(x) for x in values]):
            return _padded_tracers(values, padding)
        if padding is not None:
            arrays = [xp.asarray(value) for value in values]
            shape = tuple(map(max, zip(*[array.shape for array in arrays], strict=True)))
            dtype = _padded_dtype(arrays)
            result = xp.full((len(arrays), *shape), padding, dtype)
            for row, array in enumerate(arrays):
                result[(row, *map(slice, array.shape))] = array
            return result
        try:
            return np.array(values) if xp is np else xp.stack(values)
        except ValueError:
            shapes = list(dict.fromkeys(np.shape(value) for value in values))
            if len(shapes) == 1:
                raise
            raise ValueError(
                explained(
                    "the examples of a batch cannot be stacked.",
                    cause=f"one has the shape {shapes[0]}, another {shapes[1]}.",
                    fix="pass padding= to concat_examples, or use a converter that returns lists.",
                )
            ) from None
