"""`export` and `export_testcase`."""

from __future__ import annotations

import contextlib
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from staticgraph.core.variable import Variable, as_array
from staticgraph.export.dynamic.axes import with_dynamic_axes
from staticgraph.export.freezing import Example, listed, require_stateless
from staticgraph.export.frozen import Frozen
from staticgraph.export.names import Names
from staticgraph.export.onnx import composites, loops, primitives, routines  # noqa: F401 (they register)
from staticgraph.export.onnx.builder import Builder, parameter_name
from staticgraph.export.onnx.converters import Converters
from staticgraph.export.onnx.protos import Model, Port, tensor
from staticgraph.ir import Array, Node
from staticgraph.ir.sizes import is_symbolic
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
    size_ranges: Mapping[str, tuple[int, int]] | None = None,
) -> Any:
    """Return the ModelProto of what `model` does to `args`, and write it to `filename` if given.

    `model` is a link, a function or a schedule. `args` is one example input, a list or tuple of
    positional arguments, or a dictionary of keyword arguments. `input_names`, `output_names` and
    `input_shapes` each take one entry, a list, or a dictionary with the keys of the arguments or
    results. A string in a shape names a dynamic axis, and `size_ranges` may give such a name its
    least and greatest size. With `return_named_inout`, the result is the model, and its inputs and
    outputs as Variables by name. `no_testcase` has no effect.
    """
    translation = _translate(
        model, args, export_params, graph_name, opset_version, input_names, output_names, train,
        external_converters, external_opset_imports, input_shapes, size_ranges,
    )  # fmt: skip
    named = translation.named_values() if return_named_inout else None
    with contextlib.ExitStack() as drafts:
        proto = translation.model.finish(filename, save_text, drafts)
    return proto if named is None else (proto, *named)


class _Translation(NamedTuple):
    model: Model
    builder: Builder
    frozen: Frozen
    inputs: dict[str, Array]
    outputs: list[str]

    def named_values(self) -> tuple[dict[str, Variable], dict[str, Variable]]:
        """Return the example's inputs and outputs."""
        results = map(Variable, self.frozen.evaluate(self.inputs.values()))
        inputs = {name: Variable(x) for name, x in self.inputs.items()}
        return inputs, dict(zip(self.outputs, results, strict=True))

    def parameter(self, path: str) -> str:
        """Return a parameter's name in the file, or a new one if no result depends on it."""
        return self.builder.parameters.get(path) or self.builder.names.like(parameter_name(path))


def _translate(
    model: Any,
    args: Any,
    export_params: bool = True,
    graph_name: str = "Graph",
    opset_version: int | None = None,
    input_names: Any = None,
    output_names: Any = None,
    train: bool = False,
    external_converters: Mapping[str, Callable[..., Any]] | None = None,
    external_opset_imports: Mapping[str, int] | None = None,
    input_shapes: Any = None,
    size_ranges: Mapping[str, tuple[int, int]] | None = None,
) -> _Translation:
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

    inputs = listed("input_names", input_names, example.structure)
    outputs = listed("output_names", output_names, frozen.results)
    given = [name for name in inputs + outputs if name is not None]
    if len(set(given)) < len(given) or not all(isinstance(x, str) and x for x in given):
        raise ValueError(f"inputs and outputs need distinct strings for names, not {given}")
    names = Names(given)
    inputs = [name or names.numbered("Input") for name in inputs]
    outputs = [name or names.numbered("Output") for name in outputs]
    converters = Converters(external_converters or {}, opset)
    general = with_dynamic_axes(example, frozen, input_shapes, size_ranges, converters.identify)
    builder = Builder(opset, inputs + outputs, converters)
    builder.translate(general, inputs)
    ports = _ports(general, inputs + outputs, [*general.arguments, *general.graph.outputs])
    starts, ends = ports[: len(inputs)], ports[len(inputs) :]
    draft = Model(builder, starts, ends, graph_name, external_opset_imports, export_params)
    draft.check()
    arrays = dict(zip(inputs, example.arrays, strict=True))
    return _Translation(draft, builder, frozen, arrays, outputs)


def _ports(model: Frozen, names: Sequence[str], nodes: Sequence[Node]) -> list[Port]:
    dimensions: dict[Any, str] = {axis.symbol: axis.name for axis in model.axes}
    others = Names(dimensions.values())
    for size in (size for node in nodes for size in node.shape):
        if is_symbolic(size) and size not in dimensions:
            dimensions[size] = others.numbered("size")
    shapes = [[dimensions.get(size, size) for size in node.shape] for node in nodes]
    return list(map(Port, names, [node.dtype for node in nodes], shapes))


def export_testcase(
    model: Any, args: Any, out_dir: PathLike, output_grad: Any = False, **kwargs: Any
) -> None:
    """Write `model.onnx`, and the example's inputs and outputs in `test_data_set_0`.

    With `output_grad`, also write each parameter's gradient: from ones if it is True, and
    otherwise from the array given for each output. The other keywords are those of `export`.
    """
    save_text = kwargs.pop("save_text", False)
    kwargs.pop("no_testcase", None)
    translation = _translate(model, args, **kwargs)
    inputs, outputs = translation.named_values()
    groups: dict[str, dict[str, Any]] = {"input": inputs, "output": outputs}
    if output_grad is not False and output_grad is not None:
        seeds = None if output_grad is True else leaves(output_grad)
        gradients = Example(model, args, kwargs.get("train", False)).gradients(seeds)
        groups["gradient"] = {translation.parameter(path[1:]): x for path, x in gradients.items()}
    data = os.path.join(out_dir, "test_data_set_0")
    with folder_for(data), contextlib.ExitStack() as drafts:
        translation.model.finish(os.path.join(out_dir, "model.onnx"), save_text, drafts)
        stale = set(filter(_DATA_FILE.fullmatch, os.listdir(data)))
        for kind, named in groups.items():
            for index, (name, array) in enumerate(named.items()):
                stale.discard(f"{kind}_{index}.pb")
                draft = drafts.enter_context(atomic_write(os.path.join(data, f"{kind}_{index}.pb")))
                with open(draft, "wb") as file:
                    file.write(tensor(as_array(array), name).SerializeToString())
    for name in stale:  # A reader would take an earlier case's files for part of this one.
        os.remove(os.path.join(data, name))
