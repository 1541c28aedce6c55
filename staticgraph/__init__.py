"""Chainer's define-by-run API, with a compiler behind `@static_graph`."""

from typing import TYPE_CHECKING, Any

from staticgraph import compat, functions, initializers, links, utils
from staticgraph._version import __version__
from staticgraph.capture import (
    FallbackWarning,
    StaticGraphError,
    explain,
    static_code,
    static_graph,
    stats,
)
from staticgraph.compiler.targets.cpu.profiling import profile
from staticgraph.core.backprop import backward, grad
from staticgraph.core.distribution import Distribution, cross_entropy, kl_divergence, register_kl
from staticgraph.core.function import Function, FunctionAdapter
from staticgraph.core.function_node import FunctionNode
from staticgraph.core.hooks import FunctionHook, LinkHook
from staticgraph.core.kernel import kernel
from staticgraph.core.link import Chain, ChainList, Link
from staticgraph.core.optimizer import GradientMethod, Optimizer, UpdateRule
from staticgraph.core.parameter import Parameter
from staticgraph.core.random import seed
from staticgraph.core.reporter import Reporter, get_current_reporter, report, report_scope
from staticgraph.core.sequential import Sequential
from staticgraph.core.serializer import AbstractSerializer, Deserializer, Serializer
from staticgraph.core.summary import DictSummary, Summary
from staticgraph.core.variable import Variable, as_array, as_variable
from staticgraph.devices.device import DeviceResident, get_device, using_device
from staticgraph.errors import ExportError, InvalidType, MissingKey, ShapeError
from staticgraph.importing.entry import from_torch
from staticgraph.initializers import Initializer
from staticgraph.support.configuration import (
    config,
    force_backprop_mode,
    get_dtype,
    global_config,
    is_debug,
    mixed16,
    no_backprop_mode,
    set_debug,
    using_config,
)
from staticgraph.support.patches import watch as _watch_for_patches
from staticgraph.support.submodules import submodule_getter as _submodule_getter
from staticgraph.tools.summary import summary

__all__ = [
    "AbstractSerializer", "Chain", "ChainList", "Deserializer", "DeviceResident", "DictSummary",
    "Distribution", "ExportError", "FallbackWarning", "Function", "FunctionAdapter", "FunctionHook",
    "FunctionNode", "GradientMethod", "Initializer", "InvalidType", "Link", "LinkHook",
    "MissingKey", "Optimizer", "Parameter", "Reporter", "Sequential", "Serializer", "ShapeError",
    "StaticGraphError", "Summary", "UpdateRule", "Variable", "as_array", "as_variable", "backward",
    "compat", "config", "cross_entropy", "explain", "force_backprop_mode", "freeze_model",
    "from_torch", "functions", "get_current_reporter", "get_device", "get_dtype", "global_config",
    "grad", "initializers", "is_debug", "kernel", "kl_divergence", "links", "mixed16",
    "no_backprop_mode", "print_runtime_info", "profile", "register_kl", "report", "report_scope",
    "seed", "set_debug", "static_code", "static_graph", "stats", "summary", "using_config",
    "using_device", "utils",
]  # fmt: skip

disable_experimental_feature_warning = False
"""Set it to silence `utils.experimental`."""


def print_runtime_info(out: Any = None) -> None:
    """Print versions, the processor, the GPUs and the settings that are in force."""
    from staticgraph.tools.runtime_info import facts

    for label, value in facts():
        print(f"{label}: {value}", file=out, flush=True)


_watch_for_patches()
if TYPE_CHECKING:
    from staticgraph import backend as backend
    from staticgraph import backends as backends
    from staticgraph import computational_graph as computational_graph
    from staticgraph import cuda as cuda
    from staticgraph import dataset as dataset
    from staticgraph import datasets as datasets
    from staticgraph import distributed as distributed
    from staticgraph import distributions as distributions
    from staticgraph import exporters as exporters
    from staticgraph import function_hooks as function_hooks
    from staticgraph import gradient_check as gradient_check
    from staticgraph import iterators as iterators
    from staticgraph import link_hooks as link_hooks
    from staticgraph import onnx as onnx
    from staticgraph import optimizer_hooks as optimizer_hooks
    from staticgraph import optimizers as optimizers
    from staticgraph import serializers as serializers
    from staticgraph import testing as testing
    from staticgraph import training as training
    from staticgraph import x as x
    from staticgraph.export.inference import freeze_model
else:

    def __getattr__(name):
        """The rest loads on first use, to keep import quick."""
        if name != "freeze_model":
            return _submodule_getter(__name__)(name)
        from staticgraph.export.inference import freeze_model

        return freeze_model
