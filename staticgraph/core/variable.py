"""`Variable`: an array that remembers how it was computed."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from staticgraph.core import debugging
from staticgraph.core.array_like import ArrayLike
from staticgraph.core.coercion import coerced, dtype_beside_mask, dtype_for_mask, promoted
from staticgraph.core.hooks import evaluate_observed
from staticgraph.core.recording import slot
from staticgraph.core.row_gradients import RowGradient, held_gradient
from staticgraph.core.shallow_copies import SHARING_FIELDS, Sharer
from staticgraph.core.tape import Application, Creator, VariableNode, unchain_behind, walking_tape
from staticgraph.devices.device import (
    CPU,
    Device,
    DeviceResident,
    device_of,
    get_device,
    overwrite,
    require_one_device,
)
from staticgraph.errors import ShapeError, explained
from staticgraph.ir import indexing, ops
from staticgraph.ir.composite import Composite
from staticgraph.ir.movement import Reshape
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import Op, Operand, Saves, concrete, evaluate, in_c_order, keep_python
from staticgraph.ir.operators import Arithmetic
from staticgraph.ir.spec import SCALAR_TYPES, Value, describe
from staticgraph.support.arrays import (
    Array,
    Shape,
    is_array,
    is_gpu_array,
    loaded_cupy,
    one_sequence,
    working_on,
)
from staticgraph.support.configuration import config, matmul_precision_for

VariableLike: TypeAlias = Any
"""A Variable, or an array, which counts as a Variable that needs no gradient."""


class Variable(Operand, Arithmetic, ArrayLike, DeviceResident, Sharer):
    """An array with a gradient, and a link to the function that produced it."""

    # Every instance has these. A class default would keep Python from specializing their uses.
    _data: Array
    _requires_grad: bool
    _node: VariableNode | None
    _grad: Array
    _grad_var: Variable | None
    _loss_scale: float | None = None
    _name: str | None = None
    _made_in = 0  # The recorded call that made this Variable, if one did.
    __array_ufunc__ = None  # Makes `array + variable` reach `__radd__`.
    __array_priority__ = 200

    # For the framework's other packages: unlike `array` and `grad`, these tell no recorder.
    stored_array = property(operator.attrgetter("_data"))
    stored_grad = property(operator.attrgetter("_grad"))
    stored_grad_var = property(operator.attrgetter("_grad_var"))
    made_in = property(operator.attrgetter("_made_in"))

    def __init__(
        self,
        data: Array = None,
        *,
        name: str | None = None,
        grad: Array = None,
        requires_grad: bool = True,
    ) -> None:
        if data is not None and not is_array(data):
            raise TypeError(
                explained(
                    "a Variable holds a NumPy or CuPy array.",
                    cause=f"it was given a {type(data).__name__}.",
                    fix="convert it first, as in numpy.asarray(value, numpy.float32).",
                )
            )
        self._data = data
        self._requires_grad = requires_grad
        self._node = self._grad = self._grad_var = None
        if slot.recorder is not None:
            self._made_in = slot.recorder.serial
            slot.recorder.note_new(self)
        if name is not None:
            self._name = name
        if grad is not None:
            self.grad = grad

    @property
    def array(self) -> Array:
        recorder = slot.recorder
        return self._data if recorder is None else recorder.hand_out(recorder.data_of(self))

    @array.setter
    def array(self, array: Array) -> None:
        if self._is_shared and array is not self._data and not self._is_traced_by(array):
            for other in self._other_sharers():
                other._set_array(array)
        self._set_array(array)

    def _set_array(self, array: Array) -> None:
        if slot.recorder is not None:
            slot.recorder.note_new_array(self)
        node = self._node
        creator = None if node is None else node.creator_node
        if creator is not None and creator.bundled and array is not self._data:
            creator.expand()  # The steps in it that read this Variable have to see the new array.
        self._data = array
        if node is not None and array is not None:
            node.shape, node.dtype = array.shape, array.dtype
            if node.data is not None:
                node.data = array

    data = array

    def _is_traced_by(self, array: Array) -> bool:
        return slot.recorder is not None and slot.recorder.data_of(self) is array

    @property
    def is_initialized(self) -> bool:
        """Whether there is an array. Links ask it of any Variable that stands for a weight."""
        return self._data is not None

    @property
    def layout(self) -> None:
        """Arrays always have the standard order of axes."""

    @property
    def grad(self) -> Array:
        if type(self._grad) is RowGradient:
            self._set_grad(cast(RowGradient, held_gradient(self)).dense())
        if slot.recorder is not None:
            return slot.recorder.hand_out(slot.recorder.grad_of(self))
        return self._grad if self._grad_var is None else self._grad_var._data

    @grad.setter
    def grad(self, gradient: Array) -> None:
        self._check_grad(gradient)
        self._set_grad(gradient)

    @property
    def grad_var(self) -> Variable | None:
        """The gradient as a Variable, which has a creator after a double-backprop pass."""
        gradient = self.grad
        if self._grad_var is None and gradient is not None:
            self._set_grad(wrap(gradient, True))
        return self._grad_var

    @grad_var.setter
    def grad_var(self, gradient: Variable | None) -> None:
        self._check_grad(gradient)
        self._set_grad(gradient)

    def _set_grad(self, gradient: Value) -> None:
        if slot.recorder is not None:
            slot.recorder.note_new_grad(self)
        if isinstance(gradient, Variable):
            self._grad, self._grad_var = gradient._data, gradient
        else:
            self._grad, self._grad_var = gradient, None

    def _check_grad(self, gradient: Value) -> None:
        if gradient is None or self._data is None:
            return
        if not (is_array(gradient) or isinstance(gradient, Variable)):
            raise TypeError(f"a gradient must be an array, not a {type(gradient).__name__}")
        if loaded_cupy():
            require_one_device("grad", [self._data, getattr(gradient, "_data", gradient)])
        if gradient.dtype != self.dtype or gradient.shape != self.shape:
            raise (ValueError if gradient.dtype == self.dtype else TypeError)(
                explained(
                    "a gradient must have its Variable's shape and dtype.",
                    cause=f"the Variable is {describe(self)}, the gradient {describe(gradient)}.",
                    fix="reshape or convert the gradient.",
                )
            )

    @property
    def node(self) -> VariableNode:
        if slot.recorder is not None:
            slot.recorder.note_use(self)
        node = self._node
        if node is None:
            node = self._node = VariableNode(self, self._name)
        return node

    @property
    def name(self) -> str | None:
        return self._name

    @name.setter
    def name(self, name: str | None) -> None:
        self._name = name
        if self._node is not None:
            self._node.name = name

    @property
    def creator_node(self) -> Creator | None:
        return None if self._node is None else self._node.creator_node

    @creator_node.setter
    def creator_node(self, creator: Creator | None) -> None:
        if creator is None:
            self.unchain()
        else:
            self.node.set_creator_node(creator)

    @property
    def creator(self) -> Any:
        return None if self._node is None else self._node.creator

    @creator.setter
    def creator(self, creator: Any) -> None:
        self.creator_node = getattr(creator, "node", creator)

    def set_creator(self, gen_func: Any) -> None:
        self.creator = gen_func

    def set_creator_node(self, fnode: Creator) -> None:
        self.creator_node = fnode

    @property
    def rank(self) -> int:
        return 0 if self._node is None else self._node.rank

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @property
    def shape(self) -> Shape:
        return self._data.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._data.dtype

    @property
    def ndim(self) -> int:
        return len(self._data.shape)

    @property
    def size(self) -> int:
        return math.prod(self._data.shape)

    @property
    def label(self) -> str:
        return f"{self.shape}, {self.dtype}" if self.shape else str(self.dtype)

    @property
    def device(self) -> Device:
        return device_of(self._data)

    def to_device(self, device: Any) -> None:
        """Move the array and its gradient, in place."""
        target = get_device(device)
        if self._data is not None and not target.is_array_supported(self._data):
            gradient = self.grad
            self._stop_sharing()  # Its shallow copies stay where they are.
            self.array = target.send(self._data)
            self._set_grad(target.send(gradient))

    def backward(
        self,
        retain_grad: bool = False,
        enable_double_backprop: bool = False,
        loss_scale: float | None = None,
    ) -> None:
        """Add this Variable's gradient to the `.grad` of every leaf that it depends on.

        It starts from `.grad`, or from 1 if that is None and there is one element.
        """
        from staticgraph.core.backprop import backward_from

        backward_from(self, retain_grad, enable_double_backprop, loss_scale)

    def cleargrad(self) -> None:
        self._set_grad(None)

    def zerograd(self) -> None:
        if self._data is not None:
            self._set_grad(ops.zeros_like(self._data))

    def addgrad(self, var: Variable) -> None:
        """Add another Variable's gradient, from any device, to this one's."""
        if var.grad is not None:
            theirs = self.device.send(var.grad)
            with working_on(theirs):
                total = theirs.copy() if self.grad is None else self.grad + theirs
            self.grad = np.asarray(total) if isinstance(total, np.generic) else total

    def copydata(self, var: Variable) -> None:
        """Copy another Variable's contents, from any device, into this one's array."""
        if var.array is None:
            var.initialize(self.shape)  # type: ignore[attr-defined]
        overwrite(self.array, var.array)

    def retain_data(self) -> None:
        keep_python(Obstacle.TAPE)
        self.node.data = self._data
        if slot.recorder is not None:
            slot.recorder.note_retained(self.node, self._data)

    def unchain(self) -> None:
        """Forget the creator, so that backpropagation stops here."""
        walking_tape()
        self.node.unchain()

    def unchain_backward(self) -> None:
        """Cut every link of the tape behind this Variable, as truncated backprop needs."""
        walking_tape()
        unchain_behind(self.node)

    def item(self) -> Any:
        return concrete(self._data).item()

    def reshape(self, *shape: Any) -> Variable:
        return ops.reshape(self, one_sequence(shape))

    def transpose(self, *axes: Any) -> Variable:
        return distinct(ops.transpose(self, one_sequence(axes) if axes else None), self)

    @property
    def T(self) -> Variable:
        return distinct(ops.transpose(self), self)

    def detach(self) -> Variable:
        """Return a Variable with the same array, no history and no need of a gradient."""
        recorder = slot.recorder
        return wrap(self._data if recorder is None else recorder.data_of(self), False)

    def __getitem__(self, key: Any) -> Variable:
        return indexing.get_item(self, indexing.as_chainer_reads(key))

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Variable]:
        return (self[index] for index in range(len(self)))

    def __pos__(self) -> Variable:
        return self

    def __floordiv__(self, other: Any) -> Variable:
        if self._data.dtype.kind != "f":
            return super().__floordiv__(other)
        return ops.floor(self / other)  # NumPy's `1 // 0.1` is 9, and Chainer's 10.

    def __rfloordiv__(self, other: Any) -> Variable:
        if self._data.dtype.kind != "f":
            return super().__rfloordiv__(other)
        return ops.floor(self.__rtruediv__(other))

    def __matmul__(self, other: Any) -> Variable:
        a, b = promoted(self, self._coerce(other))
        return ops.matmul(a, b, precision=matmul_precision_for(a.dtype))

    def __rmatmul__(self, other: Any) -> Variable:
        return ops.matmul(self._coerce(other), self, precision=matmul_precision_for(self.dtype))

    def _coerce(self, other: Any) -> Value:
        if isinstance(other, Variable):
            return other
        dtype = self._data.dtype
        if dtype.kind == "b" and (kept := dtype_beside_mask(other)) is not None:
            # `apply` converts the mask.
            return as_variable_like(other, ops.full((), 0, self, kept))
        return coerced(other, dtype, self)

    def _bind(self, op: Op, operands: Sequence[Value]) -> Variable:
        return apply(op, operands)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle has the array and the gradient, and no history."""
        keep_python(Obstacle.COPIES_VARIABLE)
        state = vars(self) | {"_node": None, "_grad_var": None}
        for name in ("_made_in", *SHARING_FIELDS):
            state.pop(name, None)
        if slot.recorder is not None:
            state["_data"], state["_grad"] = concrete(self.array), concrete(self.grad)
        return state

    def __copy__(self) -> Variable:
        """Return a Variable that has this one's array, even after either is given another."""
        clone = object.__new__(type(self))
        clone.__dict__ = self.__getstate__()
        self._share_with(clone)
        return clone

    def debug_print(self) -> str:
        """Return a description with the mean and deviation of the array and of its gradient."""
        lines = [f"<variable {self.name}>" if self.name else "<variable>"]
        if self._data is not None:
            lines += [f"device: {self.device}", f"shape: {self.shape}", f"dtype: {self.dtype}"]
        for label, array in ("statistics", self.array), ("grad", self.grad):
            values = None if array is None else CPU.send(concrete(array))
            summary = (
                None if values is None else f"mean={values.mean():.8f}, std={values.std():.8f}"
            )
            lines.append(f"{label}: {summary}")
        return "\n- ".join(lines)

    def __repr__(self) -> str:
        return self._text(", ")

    def __str__(self) -> str:
        return self._text(" ")

    def _text(self, separator: str) -> str:
        prefix = f"variable {self.name}(" if self.name else "variable("
        if self._data is None:
            return f"{prefix}None)"
        array = CPU.send(concrete(self._data))
        return f"{prefix}{np.array2string(array, separator=separator, prefix=prefix)})"


def wrap(array: Array, requires_grad: bool) -> Variable:
    """Return a Variable for an array that needs no checking."""
    variable = object.__new__(Variable)
    variable._data = array
    variable._requires_grad = requires_grad
    variable._node = variable._grad = variable._grad_var = None
    if slot.recorder is not None:
        variable._made_in = slot.recorder.serial
        slot.recorder.note_new(variable)
    return variable


def as_variable(obj: VariableLike) -> Variable:
    """Return a Variable as it is, and an array as a Variable that needs no gradient."""
    return obj if isinstance(obj, Variable) else Variable(obj, requires_grad=False)


def as_array(obj: VariableLike) -> Array:
    """Return a Variable's array, and an array as it is."""
    return obj.array if isinstance(obj, Variable) else obj


def distinct(y: Variable, x: Variable) -> Variable:
    """Return `y`, or a new Variable if that is `x`, so that each has a gradient of its own."""
    return Reshape(x.shape)(x) if y is x else y


def as_variable_like(value: Any, like: Variable) -> Variable:
    """Return a number as a Variable of no axes, with the dtype and the device of `like`."""
    if not isinstance(value, int | float | np.generic):
        return as_variable(value)
    value = like._coerce(value)
    return ops.full((), value, like) if type(value) in SCALAR_TYPES else as_variable(value)


def apply(op: Op, operands: Sequence[Value]) -> Variable:
    """Run `op` on Variables, arrays and scalars, and put it on the tape."""
    recorder = slot.recorder
    taped = op.differentiable and config.enable_backprop
    expands = taped and type(op).vjp is Op.vjp and isinstance(op, Composite)
    if recorder is None:
        arrays = [x._data if isinstance(x, Variable) else x for x in operands]
    else:
        arrays = [recorder.data_of(x) if isinstance(x, Variable) else x for x in operands]
    if loaded_cupy():  # Users' data comes as Variables; a bare host array is a table.
        require_one_device(op.name, [x._data for x in operands if isinstance(x, Variable)])
        require_one_device(op.name, list(filter(is_gpu_array, arrays)))
    run = evaluate_observed if config.function_hooks else evaluate
    try:
        if recorder is None or expands:  # A recorder checks each combination of types only once.
            op.infer(*arrays)
        array = None if expands else run(op, arrays)
    except AttributeError:
        _reject_non_arrays(op, arrays)
        raise
    except ShapeError:
        if (dtype := dtype_for_mask(op, operands)) is not None:
            return apply(op, [ops.cast(as_variable(x), dtype) for x in operands])
        if config.type_check or all(map(operator.is_, widened := promoted(*operands), operands)):
            raise
        keep_python(Obstacle.UNGUARDED, "it mixes dtypes, with config.type_check off")
        return apply(op, widened)
    if recorder is None:
        array = in_c_order(op, array)
    if debug := config.debug:
        debugging.check_results(type(op).__name__, arrays, [array])
    if not taped:
        return wrap(array, op.differentiable and _any_needs_grad(operands))
    if expands:
        operands = [x if type(x) in SCALAR_TYPES else as_variable(x) for x in operands]
        return op.expand(*operands)  # type: ignore[attr-defined]
    needs_grad = _any_needs_grad(operands)
    saves = op.saves if needs_grad else Saves.NOTHING
    recorded, inputs = [], []
    for x in operands:
        if type(x) not in SCALAR_TYPES:
            if not isinstance(x, Variable):
                x = Variable(x, requires_grad=False)
            node = x._node or x.node
            if saves.inputs:
                node.data = x._data
            inputs.append(x := node)
        recorded.append(x)
    result = wrap(array, needs_grad)
    output = result._node = VariableNode(result, None)
    step = output.creator_node = Application(op, recorded, inputs, output)
    output.rank = step.rank + 1
    if saves.output:
        step.result = array
    if debug:
        step._applied_at = debugging.users_stack()
    if recorder is not None:
        recorder.note_step(step, array)
    return result


def _any_needs_grad(operands: Sequence[Value]) -> bool:
    for x in operands:  # noqa: SIM110  (A generator takes three times as long.)
        if isinstance(x, Variable) and x._requires_grad:
            return True
    return False


def _reject_non_arrays(op: Op, arrays: Sequence[Any]) -> None:
    for array in arrays:
        if type(array) not in SCALAR_TYPES and not is_array(array):
            raise TypeError(
                explained(
                    f"{op.name} takes Variables and arrays.",
                    cause=f"it received a {type(array).__name__}.",
                    fix="convert it with numpy.asarray, or initialize the parameter first.",
                )
            ) from None
