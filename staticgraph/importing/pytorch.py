"""Imports a PyTorch module by way of PyTorch's own ONNX exporter."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.core.variable import as_array
from staticgraph.errors import UnsupportedModel, explained
from staticgraph.importing.conditions import Axis
from staticgraph.importing.loading import import_model
from staticgraph.importing.model import ImportedModel
from staticgraph.importing.preparing import take_tensors
from staticgraph.importing.reading import TensorReader
from staticgraph.support.tree import leaves, map_leaves

_ROUNDING = 1e-5


def import_module(module: Any, examples: Sequence[Any], named: Mapping[str, Any]) -> ImportedModel:
    for package in ("torch", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            message = f"from_torch needs {package}, which is missing. Run: pip install {package}"
            raise ModuleNotFoundError(message, name=package)
    import torch

    from staticgraph.importing.torch_watching import conditions_of, watching

    name = type(module).__name__
    if not isinstance(module, torch.nn.Module) or not (examples or named):
        cause = f"it received a {name} and {len(examples) + len(named)} examples."
        summary = "from_torch takes a torch.nn.Module, and an example of each argument."
        raise TypeError(explained(summary, cause, "call it as sg.from_torch(module, x)."))

    def as_tensor(x: Any) -> Any:
        """It is a copy, since the exporter takes one tensor that comes twice for one input."""
        x = as_array(x)
        if isinstance(x, np.ndarray):
            return torch.tensor(x.copy())
        return x.detach().clone() if isinstance(x, torch.Tensor) else x

    args, kwargs = tuple(map(as_tensor, examples)), {k: as_tensor(x) for k, x in named.items()}
    shapes = torch.export.ShapesCollection()
    for x in (*args, *kwargs.values()):
        if isinstance(x, torch.Tensor):
            shapes[x] = dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO)
    try:
        with _evaluating(module), watching(module) as facts:
            program = torch.onnx.export(
                module,
                args,
                kwargs=kwargs,
                dynamic_shapes=shapes.dynamic_shapes(module, args, kwargs),
                dynamo=True,
                optimize=False,  # It would merge weights, and lose their names.
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        fix = "change the module until torch.onnx.export takes it; its report is above."
        raise UnsupportedModel(explained(f"PyTorch cannot export {name}.", cause, fix)) from error
    proto, weights = program.model_proto, dict(module.named_parameters(remove_duplicate=False))
    tensors = take_tensors(proto, TensorReader(None))
    trained = {key: weight.requires_grad for key, weight in weights.items()}
    exported = program.exported_program
    model = import_model(proto, tensors, name, parameters=trained, ranges=_ranges(exported))

    @functools.cache
    def agrees_at_one(axes: frozenset[Axis]) -> bool:
        ports = (port.name for port in model.input_ports)

        def cut(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            port = next(ports)
            return x[tuple([slice(1 if (port, i) in axes else None) for i in range(x.ndim)])]

        return _agree(module, model, *map_leaves(cut, (args, kwargs)))

    model._program = model._program.under(conditions_of(facts, exported, agrees_at_one))
    return model


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    try:
        module.eval()
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for each, is_training in modes.items():
            each.training = is_training


def _agree(module: Any, model: ImportedModel, args: Any, kwargs: Any) -> bool:
    import torch

    def arrays_in(tree: Any) -> list[Any]:
        return [x.numpy(force=True).copy() for x in leaves(tree) if isinstance(x, torch.Tensor)]

    try:
        ours = [y.array for y in leaves(model(*arrays_in((args, kwargs))))]
        with _evaluating(module):
            theirs = arrays_in(module(*args, **kwargs))
        return all(
            a.shape == b.shape and np.allclose(a, b, 0, _ROUNDING * abs(b * 1.0).max(initial=0))
            for a, b in zip(ours, theirs, strict=True)
        )
    except Exception:  # Either may refuse such sizes.
        return False


def _ranges(exported: Any) -> dict[tuple[str, int], range]:
    """Return the bounds that the module's comparisons put on sizes. ONNX has no place for them."""
    found = {}
    for node in exported.graph.find_nodes(op="placeholder"):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            bounds = None if type(size) is int else exported.range_constraints.get(size.node.expr)
            if bounds is not None:
                low = int(bounds.lower) if bounds.lower > 2 else 0  # It takes 2 for granted.
                stop = int(bounds.upper) + 1 if bounds.upper < sys.maxsize - 1 else sys.maxsize
                if low or stop < sys.maxsize:
                    found[node.name, axis] = range(low, stop)
    return found
