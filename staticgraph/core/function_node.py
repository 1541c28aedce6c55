"""`FunctionNode`: a differentiable function that the user writes on arrays."""

from __future__ import annotations

import abc
import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.core import debugging, type_check
from staticgraph.core.hooks import FunctionHook, Hookable, observed
from staticgraph.core.recording import slot
from staticgraph.core.tape import Application, Creator
from staticgraph.core.variable import Variable, VariableLike, as_variable, wrap
from staticgraph.errors import explained
from staticgraph.ir import ops
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import concrete, keep_python, suspended
from staticgraph.ir.spec import Value, describe
from staticgraph.support.arrays import Array, array_module, is_array, working_on
from staticgraph.support.configuration import config


@contextlib.contextmanager
def on_real_arrays(label: str, *groups: Iterable[Array]) -> Iterator[list[tuple[Array, ...]]]:
    """Yield the arrays' current contents, and record nothing until the block ends."""
    keep_python(Obstacle.REAL_ARRAYS, label)
    real = [tuple([None if x is None else concrete(x) for x in group]) for group in groups]
    with suspended(), working_on(next((x for group in real for x in group if x is not None), None)):
        yield real


class ArrayFunction:
    """The forward half, which `FunctionNode` and `Function` have in common."""

    def check_type_forward(self, in_types: Any) -> None:
        """Check the inputs' shapes and dtypes with `utils.type_check.expect`."""

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        """Return a tuple of arrays. Override this, or `forward_cpu` and `forward_gpu`."""
        return self.forward_cpu(inputs) if array_module(*inputs) is np else self.forward_gpu(inputs)

    def forward_cpu(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        raise NotImplementedError(f"{type(self).__name__} defines no forward or forward_cpu")

    def forward_gpu(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        raise NotImplementedError(f"{type(self).__name__} defines no forward or forward_gpu")


class FunctionNode(ArrayFunction, Hookable, Creator, metaclass=abc.ABCMeta):
    """One application of a function: `forward` works on arrays, and `backward` on Variables.

    Inside a decorated call, `forward` runs as Python between compiled segments.
    """

    inputs: Any = None
    outputs: Any = None
    rank = 0
    _hook_type = FunctionHook
    _input_indexes_to_retain: Sequence[int] = ()
    _output_indexes_to_retain: Sequence[int] | None = None
    _retained_input_data: Mapping[int, Array] = {}
    _retained_output_data: tuple[Array, ...] = ()

    def apply(self, inputs: Sequence[VariableLike]) -> tuple[Variable, ...]:
        """Run `forward`, and make this node the creator of the results."""
        xs = list(map(as_variable, inputs))
        if hasattr(self, "forward_chainerx") and all([hasattr(x, "require_grad") for x in inputs]):
            results = self.forward_chainerx(tuple(inputs))
            if isinstance(results, tuple):  # Such arrays carry their own gradients.
                return results
        if slot.recorder is not None and slot.recorder.is_export:  # The user may translate this.
            function = getattr(self, "function", self)
            return slot.recorder.foreign(type(function).__name__, function, xs, self.apply)
        with on_real_arrays(self.label, [x.array for x in xs]) as (arrays,):
            if config.type_check:
                type_check.run(self.check_type_forward, arrays, self.label)
            with observed(self._active_hooks(), "forward", self, arrays):
                results = self.forward(arrays)
            self._check_results(results)
            if config.debug:
                self._applied_at = debugging.users_stack()
                debugging.check_results(self.label, arrays, results)
        requires_grad = any([x.requires_grad for x in xs])
        ys = tuple([wrap(y, requires_grad) for y in results])
        if config.enable_backprop:
            self.inputs = tuple([x.node for x in xs])
            self.outputs = tuple([weakref.ref(y.node) for y in ys])
            self.rank = max([node.rank for node in self.inputs], default=0)
            for y in ys:
                y.creator_node = self
            for index in self._input_indexes_to_retain:
                xs[index].retain_data()
            self._retained_input_data = {i: arrays[i] for i in self._input_indexes_to_retain}
            for index in self._output_indexes_to_retain or ():
                ys[index].retain_data()
            kept = self._output_indexes_to_retain or ()
            self._retained_output_data = tuple([results[i] for i in kept])
        return ys

    def _check_results(self, results: Any) -> None:
        if not isinstance(results, tuple) or not all(y is None or is_array(y) for y in results):
            found = [type(y).__name__ for y in results] if isinstance(results, tuple) else None
            raise TypeError(
                explained(
                    f"{self.label}.forward must return a tuple of arrays.",
                    cause=f"it returned {found or f'a {type(results).__name__}'}.",
                    fix="write `return y,` and pass a NumPy scalar through utils.force_array.",
                )
            )

    def backward(
        self, target_input_indexes: tuple[int, ...], grad_outputs: tuple[Variable | None, ...]
    ) -> Sequence[Variable | None]:
        """Return a gradient, or None, for each listed input or else for every input."""
        return (None,) * len(target_input_indexes)

    def backward_accumulate(
        self, target_input_indexes: tuple[int, ...], grad_outputs: Any, grad_inputs: Any
    ) -> Sequence[Variable | None]:
        """Add `backward`'s gradients to those so far. A subclass may define this in its place."""
        gxs = self._listed(self.backward(target_input_indexes, grad_outputs), target_input_indexes)
        pairs = zip(gxs, grad_inputs, strict=True)
        return tuple([a if b is None else b if a is None else a + b for a, b in pairs])

    def _listed(self, gxs: Any, wanted: Sequence[int]) -> Sequence[Any]:
        if not isinstance(gxs, tuple | list) or len(gxs) not in (len(self.inputs), len(wanted)):
            raise ValueError(
                f"{self.label}.backward must return a tuple with one gradient for each of its "
                f"{len(self.inputs)} inputs, or for each one asked for"
            )
        return [gxs[index] for index in wanted] if len(gxs) == len(self.inputs) else gxs

    def input_gradients(self, wanted: list[int], gys: list[Any], taped: bool) -> list[Value | None]:
        keep_python(Obstacle.REAL_ARRAYS, self.label)
        given = [gy if taped or gy is None else wrap(_as_array(gy), True) for gy in gys]
        none_yet = (None,) * len(wanted)  # The tape does the adding.
        gxs = self._listed(self.backward_accumulate(tuple(wanted), tuple(given), none_yet), wanted)
        checked = map(self._checked_gradient, wanted, gxs)
        return [gx if taped or gx is None else gx.array for gx in checked]

    def _checked_gradient(self, index: int, gx: Any) -> Variable | None:
        node = self.inputs[index]
        if gx is None or node.dtype is None or (gx := as_variable(_as_array(gx)))._data is None:
            return None
        is_convertible = gx.dtype.kind == node.dtype.kind and not config.debug
        if gx.shape != node.shape or not (gx.dtype == node.dtype or is_convertible):
            raise (ValueError if gx.shape != node.shape else TypeError)(
                f"{self.label}.backward returned {describe(gx)} as the gradient of input {index}, "
                f"which is {describe(node)}"
            )
        return ops.cast(gx, node.dtype)

    def retain_inputs(self, indexes: Iterable[int]) -> None:
        """From `forward`, keep these inputs for `get_retained_inputs`."""
        self._input_indexes_to_retain = tuple(indexes)

    def retain_outputs(self, indexes: Iterable[int]) -> None:
        """From `forward`, keep these outputs for `get_retained_outputs`."""
        self._output_indexes_to_retain = tuple(indexes)

    def _restore_inputs(self) -> None:
        """Give the retained inputs their arrays again: a decorated call strips its own nodes."""
        for index, array in self._retained_input_data.items():
            if self.inputs[index].data is None:
                self.inputs[index].data = array

    def unchain(self) -> None:
        super().unchain()
        self.inputs, self._retained_input_data = None, {}

    def get_retained_inputs(self) -> tuple[Variable | None, ...]:
        self._restore_inputs()
        nodes = [self.inputs[index] for index in self._input_indexes_to_retain if self.inputs]
        return tuple([None if node.data is None else node.get_variable() for node in nodes])

    def _retained_outputs(self) -> dict[int, Array]:
        indexes = self._output_indexes_to_retain or ()
        return dict(zip(indexes, self._retained_output_data, strict=False))

    def get_retained_outputs(self) -> tuple[Variable | None, ...]:
        ys = []
        indexes = self._output_indexes_to_retain or ()
        for index, data in zip(indexes, self._retained_output_data, strict=False):
            node = self.outputs[index]()
            if node is None:  # Nothing used this output, but the gradient's gradient may.
                node = Variable(data).node
                node.set_creator_node(self)
                outputs = list(self.outputs)
                outputs[index] = weakref.ref(node)
                self.outputs = tuple(outputs)
            node.data = data
            ys.append(None if data is None else node.get_variable())
        return tuple(ys)

    @property
    def output_data(self) -> tuple[Array, ...]:
        """The arrays of the retained outputs, with None for the others."""
        if self._output_indexes_to_retain is None:
            raise RuntimeError(f"{self.label} retains no output; call retain_outputs in forward")
        retained = self._retained_outputs()
        return tuple(map(retained.get, range(len(self.outputs))))


FunctionNode.register(Application)  # Code that walks the tape expects no other kind of creator.


def _as_array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, np.generic) else value
