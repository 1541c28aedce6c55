"""Saved schedules: a graph with its weights, which runs without the model's source.

docs/export.md describes the file.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import struct
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from staticgraph.compiler import (
    Compiled,
    Executable,
    Interpreted,
    Rejected,
    compile_family,
    compile_graph,
)
from staticgraph.core.function_node import on_real_arrays
from staticgraph.core.variable import Variable, VariableLike, as_array
from staticgraph.devices.device import CPU
from staticgraph.errors import explained, refusal
from staticgraph.export.dynamic.axes import with_dynamic_axes
from staticgraph.export.freezing import Example
from staticgraph.export.frozen import Frozen
from staticgraph.export.saved import graph_json
from staticgraph.export.saved.fields import Malformed, check
from staticgraph.export.saved.limits import Limits, TooLarge
from staticgraph.ir import Array, Spec, interpret
from staticgraph.ir.families import Unsupported
from staticgraph.ir.printing import format_bytes
from staticgraph.serializers.entries import reading
from staticgraph.support.aligned import aligned_empty
from staticgraph.support.files import PathLike, atomic_write
from staticgraph.support.tree import leaves, map_leaves

MAGIC = b"\x89SGRAPH\n"
VERSION = 3
MAX_HEADER_BYTES = 32 << 20
DEFAULT_MAX_BYTES = 8 << 30
_BOUND_SIZES = 64
_PRELUDE = struct.Struct("<8sIII")  # Magic, version, the header's length and its CRC-32.
_CHECKSUM = struct.Struct("<I")


def save_schedule(
    filename: PathLike,
    model: Any,
    args: Any,
    input_shapes: Any = None,
    size_ranges: Mapping[str, tuple[int, int]] | None = None,
) -> None:
    """Save what `model` does in test mode to inputs shaped like `args`, with its weights.

    `model` is a link, a function or a schedule. `args` is one example input, a list or tuple of
    positional arguments, or a dictionary of keyword arguments. `input_shapes` takes one shape, a
    list, or a dictionary with the keys of the arguments. A string in a shape names a dynamic axis,
    and `size_ranges` may give such a name its least and greatest size.
    """
    example = Example(model, args)
    frozen = with_dynamic_axes(example, example.freeze(), input_shapes, size_ranges)
    version = graph_json.version_for(frozen)
    described = graph_json.encode(frozen)
    try:
        graph_json.decode(described, version, lambda spec: None, math.inf)
        header = json.dumps(described, separators=(",", ":")).encode()
        check(len(header) <= MAX_HEADER_BYTES, f"it is over {format_bytes(MAX_HEADER_BYTES)}")
    except Malformed as error:
        fix = "keep within the limits that docs/export.md lists."
        raise refusal("the file format cannot hold this graph.", f"{error}.", fix) from None
    with atomic_write(filename) as draft, open(draft, "wb") as file:
        file.write(_PRELUDE.pack(MAGIC, version, len(header), zlib.crc32(header)) + header)
        for node in frozen.graph.inputs:
            if node in frozen.weights:
                array = np.ascontiguousarray(frozen.weights[node], node.dtype.newbyteorder("<"))
                contents = array.reshape(-1).view(np.uint8).data
                file.write(contents)
                file.write(_CHECKSUM.pack(zlib.crc32(contents)))


class _Newer(Exception):
    pass


def read_schedule(filename: PathLike, max_bytes: float = DEFAULT_MAX_BYTES) -> Frozen:
    """Read and verify a file, without compiling anything."""
    name = os.fspath(filename)
    with open(name, "rb") as file, reading(name, "a schedule", ValueError, RecursionError):
        try:
            return _read(file, max_bytes)
        except _Newer as error:
            summary = f"{name} was written by a newer staticgraph."
            cause = f"its format is version {error}, and this release reads up to {VERSION}."
            fix = "upgrade staticgraph, or save the model again with this release."
        except TooLarge as error:
            summary = f"{name} needs more memory than is allowed."
            cause = f"{error}, and max_bytes is {format_bytes(int(max_bytes))}."
            fix = "if you trust the file, give load_schedule a larger max_bytes."
    raise ValueError(explained(summary, cause, fix))


def _read(file: BinaryIO, max_bytes: float) -> Frozen:
    prelude, end = file.read(_PRELUDE.size), os.fstat(file.fileno()).st_size
    check(len(prelude) == _PRELUDE.size and prelude.startswith(MAGIC), "its signature is missing")
    _, version, length, checksum = _PRELUDE.unpack(prelude)
    if version > VERSION:
        raise _Newer(version)
    check(version, "there is no version 0")
    check(length <= MAX_HEADER_BYTES, f"its graph is over {format_bytes(MAX_HEADER_BYTES)}")
    header = file.read(length)
    check(len(header) == length and zlib.crc32(header) == checksum, "its graph fails the checksum")

    def stored(spec: Spec) -> Array:
        check(file.tell() + spec.nbytes + _CHECKSUM.size <= end, "it ends inside its weights")
        array = aligned_empty(spec.shape, spec.dtype.newbyteorder("<"))
        contents = array.reshape(-1).view(np.uint8)
        file.readinto(contents)  # type: ignore[attr-defined]
        intact = file.read(_CHECKSUM.size) == _CHECKSUM.pack(zlib.crc32(contents))
        check(intact, "its weights fail the checksum")
        check(spec.dtype.kind != "b" or contents.max(initial=0) < 2, "a boolean is 0 or 1")
        return array.astype(spec.dtype, copy=False)

    frozen = graph_json.decode(json.loads(header.decode()), version, stored, max_bytes)
    check(file.tell() == end, "it goes on after its weights")
    return frozen


class LoadedSchedule:
    """Takes arrays of the saved types in order, and returns Variables nested as the model's."""

    def __init__(self, frozen: Frozen, max_bytes: float) -> None:
        self._frozen = frozen
        self._code: Compiled | None = None
        if frozen.axes:
            with contextlib.suppress(Unsupported):  # Then each operation's reference runs.
                self._code = compile_family(frozen)
        bind = functools.partial(_bind, frozen, Limits(frozen, max_bytes), self._code)
        self._executable = functools.lru_cache(_BOUND_SIZES)(bind)
        self._executable(tuple([axis.example for axis in frozen.axes]))

    def __call__(self, *args: VariableLike) -> Any:
        frozen = self._frozen
        with on_real_arrays("a loaded schedule", map(as_array, leaves(args))) as (given,):
            sizes = frozen.sizes_of(given)
            try:
                executable = self._executable(sizes)
            except Malformed as error:
                limit = ", which is over max_bytes" * isinstance(error, TooLarge)
                raise frozen.wrong_arguments(given, f", and {error}{limit}") from None
            inputs = frozen.inputs([np.asarray(CPU.send(x)) for x in given])
            try:
                outputs = executable(inputs)
            except Rejected:  # The references raise the error that eager mode would.
                outputs = interpret(frozen.at(sizes).graph, inputs)
        results = [Variable(output, requires_grad=False) for output in outputs]
        return map_leaves(lambda index: None if index is None else results[index], frozen.results)

    def __str__(self) -> str:
        return str(self._executable(tuple([axis.example for axis in self._frozen.axes])))


def _bind(frozen: Frozen, limits: Limits, code: Compiled | None, sizes: Any) -> Executable:
    if not frozen.axes:
        return compile_graph(frozen.graph)
    limits.check(sizes)
    if code is not None:
        with contextlib.suppress(Unsupported):  # The kernels' bounds are not proved at these sizes.
            return code.bind(sizes)
    return Interpreted(frozen.at(sizes).graph)


def load_schedule(filename: PathLike, max_bytes: float = DEFAULT_MAX_BYTES) -> LoadedSchedule:
    """Return a saved schedule as a function, compiled for this machine's CPU.

    A file that is damaged, newer than this release, or needs over `max_bytes` for its weights and
    values raises `ValueError` before anything is compiled.
    """
    return LoadedSchedule(read_schedule(filename, max_bytes), max_bytes)
