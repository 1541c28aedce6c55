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
from staticgraph.ir import Array
from staticgraph.support.configuration import no_backprop_mode
from staticgraph.support.tree import leaves, map_leaves

_ROUNDING = 1e-5
_MISTRANSLATION = 1e-2
"""Of the largest magnitude in a result. Rounding stays below it, even in deep models."""


def import_module(module: Any, examples: Sequence[Any], named: Mapping[str, Any]) -> ImportedModel:
    for package in ("torch", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            message = f"from_torch needs {package}, which is missing. Run: pip install {package}"
            raise ModuleNotFoundError(message, name=package)
    import torch

    from staticgraph.importing.torch_rewriting import TRANSLATED
    from staticgraph.importing.torch_watching import conditions_of, watching

    name = type(module).__name__
    if not isinstance(module, torch.nn.Module) or not (examples or named):
        cause = f"it received a {name} and {len(examples) + len(named)} examples."
        summary = "from_torch takes a torch.nn.Module, and an example of each argument."
        raise TypeError(explained(summary, cause, "call it as sg.from_torch(module, x)."))
    if isinstance(module, torch.jit.ScriptModule):
        fix = "give the original module, or use torch.onnx.export(dynamo=False) and sg.onnx.load."
        raise UnsupportedModel(explained(f"{name} cannot be traced.", "it is TorchScript.", fix))

    def as_tensor(x: Any) -> Any:
        """It is a copy, since the exporter takes one tensor that comes twice for one input."""
        x = as_array(x)
        if isinstance(x, np.ndarray):
            return torch.tensor(x.copy())
        return x.detach().clone() if isinstance(x, torch.Tensor) else x

    args, kwargs = map_leaves(as_tensor, (tuple(examples), dict(named)))
    shapes = torch.export.ShapesCollection()
    for x in leaves((args, kwargs)):
        if isinstance(x, torch.Tensor):
            shapes[x] = dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO)
    try:
        with _evaluating(module), watching(module) as notes:
            program = torch.onnx.export(
                module,
                args,
                kwargs=kwargs,
                dynamic_shapes=shapes.dynamic_shapes(module, args, kwargs),
                dynamo=True,
                custom_translation_table=TRANSLATED,
                optimize=False,  # It would merge weights, and lose their names.
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        _require_running(module, args, kwargs)
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        fix = "change the module until torch.onnx.export takes it; its report is above."
        raise UnsupportedModel(explained(f"PyTorch cannot export {name}.", cause, fix)) from error
    exported = program.exported_program
    changed = exported.graph_signature.buffers_to_mutate.values()
    notes.losses.update(
        [f"the update of the buffer {key}: make it an argument and a result" for key in changed]
    )
    if notes.losses:
        cause = "PyTorch's exporter drops" + "".join(
            f"\n           {x}" for x in sorted(notes.losses)
        )
        fix = "change the module as each line says."
        raise UnsupportedModel(explained(f"{name} cannot be imported.", cause, fix))
    proto, weights = program.model_proto, dict(module.named_parameters(remove_duplicate=False))
    tensors = take_tensors(proto, TensorReader(None))
    trained = {key: weight.requires_grad for key, weight in weights.items()}
    model = import_model(proto, tensors, name, parameters=trained, ranges=_ranges(exported))
    _require_agreement(module, model, args, kwargs)

    @functools.cache
    def agrees_at_one(axes: frozenset[Axis]) -> bool:
        ports = (port.name for port in model.input_ports)

        def cut(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            port = next(ports)
            return x[tuple([slice(1 if (port, i) in axes else None) for i in range(x.ndim)])]

        smaller = map_leaves(cut, (args, kwargs))
        try:
            return not _difference(model, smaller, _results(module, *smaller), _ROUNDING)
        except Exception:  # The module may refuse such sizes.
            return False

    model._program = model._program.under(conditions_of(notes.facts, exported, agrees_at_one))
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


def _results(module: Any, args: Any, kwargs: Any) -> list[Array]:
    """Return what the module gives, in the exporter's order."""
    import torch

    args, kwargs = map_leaves(lambda x: x.clone() if torch.is_tensor(x) else x, (args, kwargs))
    # With gradients, as it was traced: without, some layers take a path that gives other padding.
    with _evaluating(module), torch.enable_grad(), torch.random.fork_rng([]):
        found = torch.utils._pytree.tree_leaves(module(*args, **kwargs))
    return [torch.as_tensor(y).numpy(force=True) for y in found if y is not None]


def _difference(model: ImportedModel, examples: Any, wanted: list[Array], tolerance: float) -> str:
    """Say how the model fails to give the `wanted` results, if it does."""
    inputs = [x.numpy(force=True) for x in leaves(examples) if hasattr(x, "numpy")]
    try:
        with no_backprop_mode(), np.errstate(all="ignore"):
            results = [y.array for y in leaves(model(*inputs))]
    except Exception as error:
        return " ".join([str(error).partition("\n")[0], *getattr(error, "__notes__", ())])
    for place, (a, b) in enumerate(zip(results, wanted, strict=True)):
        if a.shape != b.shape:
            return f"result {place} has the shape {a.shape}, and the module's {b.shape}."
        margin = tolerance * abs(b[np.isfinite(b)] * 1.0).max(initial=0)
        if not np.allclose(a, b, 0, margin, equal_nan=True):
            return f"result {place} differs by {abs(a * 1.0 - b).max():.2g}."
    return ""


def _require_running(module: Any, args: Any, kwargs: Any) -> None:
    try:
        _results(module, args, kwargs)
    except Exception as error:
        summary, cause = f"{type(module).__name__} fails on the examples.", str(error).strip()
        raise ValueError(
            explained(summary, cause, "give them as the module takes them.")
        ) from error


def _require_agreement(module: Any, model: ImportedModel, args: Any, kwargs: Any) -> None:
    """The exporter ignores some arguments, such as an LSTM's `proj_size`, without a word."""
    import torch

    def varied(x: Any) -> Any:
        """Examples are often of one value, where ties and rounding would decide the results."""
        if torch.is_tensor(x) and x.is_floating_point():
            return x + torch.tensor(rng.random(x.shape)).to(x)
        return x

    rng = np.random.default_rng(0)
    examples = map_leaves(varied, (args, kwargs))
    try:
        wanted = _results(module, *examples)
    except Exception:  # It may take only some values.
        return _require_running(module, args, kwargs)
    nodes = model._program.graph.all_nodes()
    is_random = any(node.kind.startswith(("Random", "Dropout")) for node in nodes)
    if not is_random and (cause := _difference(model, examples, wanted, _MISTRANSLATION)):
        summary = f"the exported {type(module).__name__} does not give the module's results."
        fix = "import its parts to find the call that differs, and write that another way."
        raise UnsupportedModel(explained(summary, cause, fix))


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
