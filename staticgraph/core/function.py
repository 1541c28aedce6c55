"""`Function`: the older way to write a function, with `backward` on arrays too."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from staticgraph.core.function_node import ArrayFunction, FunctionNode, on_real_arrays
from staticgraph.core.hooks import FunctionHook
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.support.arrays import Array, array_module
from staticgraph.support.configuration import config, force_backprop_mode, no_backprop_mode

__all__ = ["Function", "FunctionAdapter", "force_backprop_mode", "no_backprop_mode"]


class Function(ArrayFunction):
    """A function whose `forward` and `backward` both work on arrays: first order only."""

    _unapplied: FunctionAdapter | None = None
    _applied: Any = None  # A weak reference, since the node holds this function.

    def __call__(self, *inputs: VariableLike) -> Any:
        """Return the one result, or a tuple of several."""
        node = self._unapplied or FunctionAdapter(self)
        self._unapplied, self._applied = None, weakref.ref(node)
        ys = node.apply(inputs)
        return ys[0] if len(ys) == 1 else ys

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_applied"}

    @property
    def node(self) -> FunctionAdapter:
        """The node that stands for this function on the tape."""
        node = self._unapplied or (self._applied and self._applied())
        if node is None:
            node = self._unapplied = FunctionAdapter(self)
        return node

    @property
    def label(self) -> str:
        return type(self).__name__

    @property
    def inputs(self) -> Any:
        return self.node.inputs

    @property
    def outputs(self) -> Any:
        return self.node.outputs

    @property
    def rank(self) -> int:
        return self.node.rank

    @property
    def output_data(self) -> tuple[Array, ...]:
        return self.node.output_data

    def backward(self, inputs: tuple[Array, ...], grad_outputs: tuple[Array, ...]) -> Any:
        """Return an array, or None, for each input. An unused output's gradient is None."""
        on_cpu = array_module(*inputs, *grad_outputs) is np
        return (self.backward_cpu if on_cpu else self.backward_gpu)(inputs, grad_outputs)

    def backward_cpu(self, inputs: tuple[Array, ...], grad_outputs: tuple[Array, ...]) -> Any:
        return (None,) * len(inputs)

    def backward_gpu(self, inputs: tuple[Array, ...], grad_outputs: tuple[Array, ...]) -> Any:
        return (None,) * len(inputs)

    def retain_inputs(self, indexes: Iterable[int]) -> None:
        """From `forward`, keep only these inputs; `backward` gets None for the others."""
        self.node.retain_inputs(indexes)

    def retain_outputs(self, indexes: Iterable[int], retain_after_backward: bool = False) -> None:
        """From `forward`, keep these outputs in `output_data`."""
        self.node.retain_outputs(indexes)

    def unchain(self) -> None:
        self.node.unchain()

    def add_hook(self, hook: FunctionHook, name: str | None = None) -> None:
        self.node.add_hook(hook, name)

    def delete_hook(self, name: str) -> None:
        self.node.delete_hook(name)


class FunctionAdapter(FunctionNode):
    """The `FunctionNode` that stands for a `Function`."""

    def __init__(self, function: Function) -> None:
        self.function = function

    @property
    def label(self) -> str:
        return self.function.label

    def check_type_forward(self, in_types: Any) -> None:
        self.function.check_type_forward(in_types)

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        self.function._unapplied, self.function._applied = None, weakref.ref(self)
        self.retain_inputs(range(len(inputs)))
        return self.function.forward(inputs)

    def backward(self, target_input_indexes: tuple[int, ...], grad_outputs: Any) -> Any:
        self.function._applied = weakref.ref(self)
        self._restore_inputs()
        kept = [
            node.data if i in self._input_indexes_to_retain else None
            for i, node in enumerate(self.inputs)
        ]
        gys = [None if gy is None else gy._data for gy in grad_outputs]
        with on_real_arrays(self.label, kept, gys) as arrays:
            gxs = self.function.backward(*arrays)
        if not isinstance(gxs, tuple | list) or len(gxs) != len(kept):
            raise ValueError(f"{self.label}.backward must return a tuple of {len(kept)} gradients")
        if not config.enable_backprop:
            return gxs
        sources = [node.get_variable() for node in self.inputs]
        guard = _FirstOrderGradient(self.label, gxs)
        return guard.apply([*sources, *(gy for gy in grad_outputs if gy is not None)])


class _FirstOrderGradient(FunctionNode):
    """Ties gradients to what they depend on, so that differentiating them cannot pass silently."""

    def __init__(self, of: str, gradients: Sequence[Array]) -> None:
        self.of, self.gradients = of, gradients

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple([np.asarray(g) if isinstance(g, np.generic) else g for g in self.gradients])

    def backward(
        self, indexes: tuple[int, ...], grad_outputs: tuple[Variable | None, ...]
    ) -> NoReturn:
        raise RuntimeError(
            f"the Function {self.of} has no second derivative; make it a FunctionNode"
        )
