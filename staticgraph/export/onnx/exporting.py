"""`export` and `export_testcase`."""

from __future__ import annotations

import contextlib
import operator
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from staticgraph.core.variable import Variable, as_array
from staticgraph.errors import refusal
from staticgraph.export.freezing import Example, require_stateless
from staticgraph.export.frozen import Frozen
from staticgraph.export.names import Names
from staticgraph.export.onnx import composites, primitives, routines  # noqa: F401 (they register)
from staticgraph.export.onnx.builder import Builder, parameter_name
from staticgraph.export.onnx.converters import Converters
from staticgraph.export.onnx.probing import generalize, symbols_of
from staticgraph.export.onnx.protos import Model, Port, tensor
from staticgraph.support.extras import require
from staticgraph.support.files import PathLike, atomic_write, folder_for
from staticgraph.support.tree import leaves

MINIMUM_OPSET_VERSION = 17
MAXIMUM_OPSET_VERSION = 23
_DEFAULT_OPSET_VERSION = 21
_DATA_FILE = re.compile(r"(input|output|gradient)_\d+\.pb")


def export(
    model: Any,
    args: Any,
    filename: Any = None,
    export_params: bool = True,
    graph_name: str = "Graph",
    save_text: bool = False,
    opset_version: int | None = None,
    input_names: Any = None,
    output_names: Any = None,
    train: bool = False,
    return_named_inout: bool = False,
    external_converters: Mapping[str, Callable[..., Any]] | None = None,
    external_opset_imports: Mapping[str, int] | None = None,
    input_shapes: Any = None,
    no_testcase: bool = False,
) -> Any:
    """Return the ModelProto of what `model` does to `args`, and write it to `filename` if given.

    `model` is a link, a function or a schedule. `args` is one example input, a list or tuple of
    positional arguments, or a dictionary of keyword arguments. `input_names`, `output_names` and
    `input_shapes` each take one entry, a list, or a dictionary with the keys of the arguments or
    results. A string in a shape is a symbolic size. With `return_named_inout`, the result is the
    model, and its inputs and outputs as Variables by name. `no_testcase` has no effect.
    """
    require("onnx", "onnx")
    opset = _DEFAULT_OPSET_VERSION if opset_version is None else operator.index(opset_version)
    if not MINIMUM_OPSET_VERSION <= opset <= MAXIMUM_OPSET_VERSION:
        raise ValueError(
            f"opset_version must be from {MINIMUM_OPSET_VERSION} to {MAXIMUM_OPSET_VERSION}, "
            f"not {opset}. Leave it out to get {_DEFAULT_OPSET_VERSION}"
        )
    example = Example(model, args, train)
    frozen = example.freeze()
    if not train:
        require_stateless(frozen, "ONNX")
    arrays, results = example.arrays, frozen.graph.outputs

    inputs = _listed("input_names", input_names, example.structure)
    outputs = _listed("output_names", output_names, frozen.results)
    given = [name for name in inputs + outputs if name is not None]
    if len(set(given)) < len(given) or not all(isinstance(x, str) and x for x in given):
        raise ValueError(f"inputs and outputs need distinct strings for names, not {given}")
    names = Names(given)
    inputs = [name or names.numbered("Input") for name in inputs]
    outputs = [name or names.numbered("Output") for name in outputs]
    shapes = _listed("input_shapes", input_shapes, example.structure)
    ports = [
        Port(name, x.dtype, x.shape if shape is None else list(map(_size, shape)))
        for name, x, shape in zip(inputs, arrays, shapes, strict=True)
    ]

    def translate(frozen: Frozen, pads: Any) -> Builder:
        builder = Builder(opset, inputs + outputs, Converters(external_converters or {}), pads)
        builder.translate(frozen, inputs)
        return builder

    if not symbols_of(ports, arrays):
        builder, shapes = translate(frozen, {}), [node.shape for node in results]
    elif example.schedule is not None:
        raise refusal(
            "a schedule cannot be exported with symbolic sizes.",
            cause="its shapes were fixed when it was recorded.",
            fix="export the model that it was made from.",
        )
    else:
        builder, shapes = generalize(frozen, example.record, translate, ports, arrays)
    ends = list(map(Port, outputs, [node.dtype for node in results], shapes))
    draft = Model(builder, ports, ends, graph_name, external_opset_imports, export_params)
    draft.check()
    if not return_named_inout:
        return draft.finish(filename, save_text)
    named_inputs = dict(zip(inputs, map(Variable, arrays), strict=True))
    named_outputs = dict(zip(outputs, map(Variable, frozen.evaluate(arrays)), strict=True))
    return draft.finish(filename, save_text), named_inputs, named_outputs


def _size(size: Any) -> int | str:
    return size if isinstance(size, str) else operator.index(size)


def _listed(option: str, value: Any, structure: Any) -> list[Any]:
    """Return an option's entry, or None, for each index in `structure`."""
    count = sum(index is not None for index in leaves(structure))
    if value is None:
        return [None] * count
    if isinstance(value, Mapping):
        if not isinstance(structure, dict) or value.keys() - structure.keys():
            keys = list(structure) if isinstance(structure, dict) else "none"
            raise ValueError(f"{option} has the keys {list(value)}, but the model's are {keys}")
        parts = [_listed(option, value.get(key), part) for key, part in structure.items()]
        return [entry for part in parts for entry in part]
    if option == "input_shapes":
        is_single = not any(size is None or isinstance(size, list | tuple) for size in value)
    else:
        is_single = isinstance(value, str)
    entries = [value] if is_single else list(value)
    if len(entries) != count:
        raise ValueError(f"{option} has {len(entries)} entries, but the model has {count} arrays")
    return entries


def export_testcase(
    model: Any, args: Any, out_dir: PathLike, output_grad: Any = False, **kwargs: Any
) -> None:
    """Write `model.onnx`, and the example's inputs and outputs in `test_data_set_0`.

    With `output_grad`, also write each parameter's gradient: from ones if it is True, and
    otherwise from the array given for each output. The other keywords are those of `export`.
    """
    groups: dict[str, dict[str, Any]] = {}
    if output_grad is not False and output_grad is not None:
        seeds = None if output_grad is True else leaves(output_grad)
        gradients = Example(model, args, kwargs.get("train", False)).gradients(seeds)
        groups["gradient"] = {parameter_name(path[1:]): x for path, x in gradients.items()}
    data = os.path.join(out_dir, "test_data_set_0")
    with folder_for(data), contextlib.ExitStack() as drafts:
        path = os.path.join(out_dir, "model.onnx")
        _, inputs, outputs = export(model, args, path, return_named_inout=True, **kwargs)
        groups |= {"input": inputs, "output": outputs}
        stale = set(filter(_DATA_FILE.fullmatch, os.listdir(data)))
        for kind, named in groups.items():
            for index, (name, array) in enumerate(named.items()):
                stale.discard(f"{kind}_{index}.pb")
                draft = drafts.enter_context(atomic_write(os.path.join(data, f"{kind}_{index}.pb")))
                with open(draft, "wb") as file:
                    file.write(tensor(as_array(array), name).SerializeToString())
    for name in stale:  # A reader would take an earlier case's files for part of this one.
        os.remove(os.path.join(data, name))
