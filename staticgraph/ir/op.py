"""Operations, and `bind`, the one place where an operation meets its operands."""

from __future__ import annotations

import enum
import inspect
import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, TypeVar, dataclass_transform

import numpy as np

from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.spec import SCALAR_TYPES, Spec, Value
from staticgraph.support import unpatched
from staticgraph.support.arrays import Array, array_module, loaded_cupy


class Kind(enum.Enum):
    """What the compiler needs to know about an operation."""

    SOURCE = enum.auto()  # Made from nothing: inputs, constants, index ramps.
    ELEMENTWISE = enum.auto()
    REDUCTION = enum.auto()
    CONTRACTION = enum.auto()
    CUMULATIVE = enum.auto()  # Running results along an axis, taken in order.
    VIEW = enum.auto()  # Other strides over the same memory.
    ASSEMBLY = enum.auto()  # Operands placed side by side in one array.
    INDEXED = enum.auto()  # Addresses that depend on data.
    PUT = enum.auto()  # Its first operand with a part replaced, in place if that is safe.
    CHECK = enum.auto()  # Passes its operand on, or raises.
    COLLECTIVE = enum.auto()  # Involves other processes, so it runs exactly once, in its turn.
    LOOP = enum.auto()  # Runs a graph that it holds, and has several results.
    ROUTINE = enum.auto()  # A loop that is written by hand, with several results.
    RESULT = enum.auto()  # One result of either.
    COMPOSITE = enum.auto()
    OPAQUE = enum.auto()  # No kernel: its reference runs as a step of the schedule.

    __hash__ = object.__hash__  # Enum's own is slow, and passes call it for every node.


class Saves(enum.Flag):
    """Which values `vjp` reads. It is given a `Spec` in place of the others."""

    NOTHING = 0
    INPUTS = 1
    OUTPUT = 2
    BOTH = 3

    def __init__(self, bits: int) -> None:
        self.inputs, self.output = bool(bits & 1), bool(bits & 2)


_FLOATS = (float, np.floating)


class Op:
    """An operation with its settings: immutable, hashable, with one result."""

    kind: ClassVar[Kind]
    saves: ClassVar[Saves] = Saves.INPUTS
    differentiable: ClassVar[bool] = True
    name: ClassVar[str]
    may_fail: ClassVar[bool] = True
    """Whether an opaque operation's reference can raise for some values of the right type."""
    runs_users_code: ClassVar[bool] = False
    """Whether `vjp` does, though the class is ours."""
    is_recomputed: ClassVar[bool] = False
    """Whether a compiled backward pass computes it again, as its result outgrows its operands.

    Users must never get hold of that result.
    """
    has_floats: ClassVar[bool] = False
    sized: ClassVar[tuple[str, ...]] = ()
    """The settings whose numbers may change from call to call, and so may be symbolic."""

    def infer(self, *operands: Any) -> Spec:
        """Return the result's type, or raise `ShapeError`. Python scalars arrive as they are."""
        raise NotImplementedError

    def reference(self, *arrays: Any) -> Array:
        """Compute the result now, with NumPy or CuPy."""
        raise NotImplementedError

    def is_worth_saving(self, size: int, operands: int) -> bool:
        """Tell whether a decorated call saves a result of this size despite `is_recomputed`."""
        return False

    def vjp(self, wrt: int, gy: Any, y: Any, *operands: Any) -> Value | None:
        """Return the gradient of operand `wrt`, written with `bind` so that it has one too.

        The result may keep axes along which the operand was broadcast; the tape sums them.
        """
        raise NotImplementedError(f"{self.name} has no gradient")

    def vjp_repeats(self, *operands: Spec) -> bool:
        """Tell whether a `vjp` that `runs_users_code` may be recorded once, and then skipped."""
        return False

    def derived(self, setting: str) -> Any:
        """Return what a `sized` setting usually is, if it follows from those before it."""
        return None

    def scalar_dtype(self, operands: Sequence[Any]) -> np.dtype[Any]:
        """Return the dtype that Python scalars among `operands` take."""
        dtypes = [x.dtype for x in operands if type(x) not in SCALAR_TYPES]
        return next((dtype for dtype in dtypes if dtype.kind == "f"), dtypes[0])

    def __call__(self, *operands: Value) -> Value:
        return bind(self, *operands)

    def settings(self) -> Iterable[Any]:
        """Return the settings in a form whose equality tells the two zeros apart."""
        values = self.__dict__.values()
        return (
            [repr(x) if isinstance(x, _FLOATS) else x for x in values]
            if self.has_floats
            else values
        )

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and [*self.settings()] == [*other.settings()]  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((type(self), *self.settings()))


OPS: dict[str, type[Op]] = {}
"""Every operation by name, for files that store graphs."""

OpType = TypeVar("OpType", bound=type[Op])


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def operation(cls: OpType) -> OpType:
    """Declare an operation. Its annotated fields are its settings."""
    cls.name = vars(cls).get("name") or "".join(
        f"_{letter.lower()}" if letter.isupper() else letter for letter in cls.__name__
    ).lstrip("_")
    if OPS.setdefault(cls.name, cls).__module__ != cls.__module__:
        raise ValueError(f"two operations are named {cls.name}")
    if annotations := inspect.get_annotations(cls):
        cls.has_floats |= any(
            "float" in str(x) or "Any" in str(x).split("[")[0] for x in annotations.values()
        )
        return dataclass(frozen=True, repr=False, eq=False)(cls)  # type: ignore[return-value]
    # Making a dataclass costs 0.4 ms of import time, and this one adds no field.
    return cls


class Operand:
    """A value that takes over any `bind` it is part of: a Variable or a graph node."""

    __slots__ = ()

    def _bind(self, op: Op, operands: Sequence[Value]) -> Value:
        raise NotImplementedError


class ArrayRecorder(Protocol):
    """Receives array operations in place of NumPy while a decorated call runs."""

    plain: Any  # True once it has stopped tracing, and runs each operation at once.

    def record(self, op: Op, arrays: Sequence[Array]) -> Array:
        """Note an operation, and return a tracer for its result."""

    def assign(self, target: Array, value: Array) -> None:
        """Note that `target` is overwritten in place."""

    def lift(self, array: Array, shared: bool = True) -> Array:
        """Return a tracer for `array`. It is `shared` unless the framework never hands it out."""

    def number(self, array: Array) -> Array:
        """Lift an unshared 0-d array as a Python number, which takes the other operand's dtype."""

    def copy(self, array: Array, acts_as: type | None = None) -> Array:
        """Return a copy, which costs nothing until both are needed."""

    def unwatched(self) -> AbstractContextManager[None]:
        """Within this block, nothing is recorded or watched."""

    def concrete(self, array: Array) -> Array:
        """Run what is pending, and return the real array, which the caller may keep."""

    def strides_of(self, array: Array) -> tuple[int, ...]:
        """Return the strides that the array has in eager mode, without running anything."""

    def settle(self, tracer: Array, obstacle: Obstacle, keeps: bool) -> None:
        """Bring a tracer's real array up to date. With `keeps`, code may hold on to it."""

    def flush(self, graph_break: Obstacle | None) -> Any:
        """Run all that is pending. The reason is None if the call has ended."""

    def keep_python(self, obstacle: Obstacle, detail: str = "") -> None:
        """Note that the call does something which a replay would leave out."""


R = TypeVar("R")


class Slot(threading.local, Generic[R]):
    recorder: R | None = None


slot: Slot[ArrayRecorder] = Slot()
"""`slot.recorder` is this thread's recorder, or None in eager mode."""


class recording_with:
    """A block with another recorder. An interrupted generator would restore the old one late."""

    def __init__(self, recorder: ArrayRecorder | None) -> None:
        self._recorder = recorder

    def __enter__(self) -> None:
        self._outer, slot.recorder = slot.recorder, self._recorder

    def __exit__(self, *exception: object) -> None:
        slot.recorder = self._outer


def suspended() -> recording_with:
    """Within this block, operations run at once, on real arrays."""
    return recording_with(None)


def bind(op: Op, *operands: Value) -> Value:
    """Apply `op`: on the tape for Variables, in a graph for nodes, otherwise to arrays."""
    for operand in operands:
        if isinstance(operand, Operand):
            return operand._bind(op, operands)
    return evaluate(op, operands)


def evaluate(op: Op, arrays: Sequence[Array]) -> Array:
    """Apply `op` to arrays, now or on the record."""
    recorder = slot.recorder
    if recorder is not None:
        return recorder.record(op, arrays)
    if loaded_cupy() and array_module(*arrays) is not np:
        return _evaluate_on_gpu(op, arrays)
    result = op.reference(*arrays)
    return unpatched.asarray(result) if isinstance(result, np.generic) else result


def _evaluate_on_gpu(op: Op, arrays: Sequence[Array]) -> Array:
    """Counters and tables live on the host, and CuPy's kernels refuse even 0-d NumPy arrays."""
    cupy = loaded_cupy()
    with next(x for x in arrays if isinstance(x, cupy.ndarray)).device:
        on_host = (np.ndarray, np.generic)
        return op.reference(*[cupy.asarray(x) if isinstance(x, on_host) else x for x in arrays])


def in_c_order(op: Op, result: Array) -> Array:
    """Lay a function's result out as compiled code does, so that a reshape of it copies alike."""
    is_other = type(result) is np.ndarray and not result.flags.c_contiguous
    return result.copy() if is_other and op.kind is not Kind.VIEW else result


def lift(array: Array) -> Array:
    """Return `array` in a form whose operators go through the recorder, if there is one."""
    recorder = slot.recorder
    return array if recorder is None or recorder.plain else recorder.lift(array)


def assign(target: Array, value: Array) -> None:
    """Overwrite a state array in place with a value of the same shape and dtype."""
    recorder = slot.recorder
    if recorder is None:
        assign_now(target, value)
    else:
        recorder.assign(target, value)


def assign_now(target: Array, value: Array) -> None:
    if not loaded_cupy() or array_module(target, value) is np:
        target[...] = value
    elif isinstance(target, np.ndarray):
        target[...] = value.get()
    else:
        with target.device:
            target[...] = array_module(target).asarray(value)


def concrete(array: Array) -> Array:
    """Return a real array with the current contents. A recorded call then keeps its Python."""
    recorder = slot.recorder
    return array if recorder is None else recorder.concrete(array)


def strides_of(array: Array) -> tuple[int, ...]:
    """Return an array's strides. A recorded call then depends on them, but still replays."""
    recorder = slot.recorder
    return array.strides if recorder is None else recorder.strides_of(array)


def keep_python(obstacle: Obstacle, detail: str = "") -> None:
    """Tell a recorded call that it does something which a replay would leave out."""
    if slot.recorder is not None:
        slot.recorder.keep_python(obstacle, detail)
