"""From a file to a chain."""

from __future__ import annotations

import difflib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from staticgraph.errors import UnsupportedModel, explained
from staticgraph.importing import preparing
from staticgraph.importing.graph import Port
from staticgraph.importing.growth import require_bounded
from staticgraph.importing.model import ImportedModel, is_reserved
from staticgraph.importing.program import Program
from staticgraph.importing.reading import TensorReader, read_model
from staticgraph.importing.simplifying import Simplifier
from staticgraph.importing.translating import Translation, shown
from staticgraph.importing.weights import find_weights, untie_merged
from staticgraph.ir import Array
from staticgraph.serializers.entries import reading
from staticgraph.serializers.mistakes import require_file

_KIND = "an ONNX"


def load_model(source: Any, outputs: str | Sequence[str] | None) -> ImportedModel:
    if isinstance(source, onnx.ModelProto):
        path, name, model = None, "the model", onnx.ModelProto()
        model.CopyFrom(source)
    else:
        path, name = Path(source).absolute(), os.fspath(source)
        require_file(name, ".onnx")
        with reading(name, _KIND):
            model = read_model(path)
    with reading(name, _KIND):
        tensors = preparing.take_tensors(model, TensorReader(path))
    return import_model(model, tensors, name, outputs)


def import_model(
    model: onnx.ModelProto,
    tensors: dict[str, Array],
    name: str,
    outputs: str | Sequence[str] | None = None,
    parameters: Mapping[str, bool] | None = None,
    ranges: Mapping[tuple[str, int], range] | None = None,
) -> ImportedModel:
    """Import a model whose large `tensors` have been taken out. It is changed meanwhile.

    `parameters` has their names, if those are known, and whether each needs a gradient.
    `ranges` has the sizes that an axis of an input may have, where the graph holds only for those.
    """
    with reading(name, _KIND):
        require_bounded(model)
        preparing.check(model)
        model = preparing.flattened(model)
    wanted = _chosen_outputs(model.graph, outputs, name)
    with reading(name, _KIND):
        found = Translation(model, tensors, wanted)
    if lacks := found.lacks():
        raise UnsupportedModel(_refusal(name, lacks))
    with reading(name, _KIND):
        graph, tensors = found.graph.pruned(), found.tensors
        graph = untie_merged(graph, tensors, found.initializers)
        weights = find_weights(graph, tensors, found.initializers, is_reserved, parameters)
        paths = {weight.name: weight.path for weight in weights}
        constants = {key: array for key, array in tensors.items() if key not in paths}
        graph = Simplifier(constants, found.ports).simplify(graph).pruned()
        ports = [_confined(found.ports[key], ranges or {}) for key in graph.inputs]
        program = Program(graph, ports, paths, constants)
    imported = ImportedModel(program, weights, tensors)
    frozen = {"/".join(("", *paths[key])) for key in paths if not (parameters or {}).get(key, True)}
    for path, parameter in imported.namedparams():
        parameter.requires_grad = path not in frozen
    return imported


def _confined(port: Port, ranges: Mapping[tuple[str, int], range]) -> Port:
    sizes = [ranges.get((port.name, axis), size) for axis, size in enumerate(port.shape or ())]
    return port._replace(shape=tuple(sizes)) if sizes else port


def _chosen_outputs(graph: onnx.GraphProto, outputs: Any, name: str) -> list[str]:
    if outputs is None:
        return [port.name for port in graph.output]
    wanted = [outputs] if isinstance(outputs, str) else list(outputs)
    values = {port.name for port in graph.input}.union(*[node.output for node in graph.node]) - {""}
    for value in wanted or [""]:
        if value not in values:
            nearest = difflib.get_close_matches(value, values, cutoff=0)
            cause = f"its nearest names are {', '.join(map(shown, nearest))}."
            fix = "choose from the `value_names` of the whole model."
            raise ValueError(explained(f"{name} has no value named {value!r}.", cause, fix))
    return wanted


def _refusal(name: str, lacks: Counter[str]) -> str:
    lines = [lack + f" ({count} times)" * (count > 1) for lack, count in sorted(lacks.items())]
    cause = "staticgraph lacks" + "".join(f"\n           {line}" for line in lines)
    fix = "export it without these, or name `outputs` that come before them."
    return explained(f"{name} cannot be imported.", cause, fix)
