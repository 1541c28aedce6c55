"""The recorder: it notes array operations instead of running them, and runs them when it must."""

from __future__ import annotations

import contextlib
import operator
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.capture.tracing.aliasing import reshaping_copies
from staticgraph.capture.tracing.gpus import GpuWork
from staticgraph.capture.tracing.trace import (
    Entry,
    Signature,
    Trace,
    input_entry,
    needed_by,
    new_signature,
    signatures,
    type_token,
    used_inputs,
)
from staticgraph.capture.tracing.tracer import State, Tracer, array_of, read, root_of, state_of
from staticgraph.devices.device import device_of
from staticgraph.errors import Site, explained, user_site
from staticgraph.ir.interpreter import interpret
from staticgraph.ir.movement import Reshape
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import Kind, Op, evaluate, suspended
from staticgraph.ir.spec import SCALAR_TYPES
from staticgraph.support.arrays import Array, is_gpu_array, loaded_cupy

MAX_NODES = 200_000
"""A call that records more operations than this is not compiled."""

_ALWAYS_COMPARED_BYTES = 1 << 18
_COMPARISONS_OF_LARGE_ARRAYS = 8


class Finding(NamedTuple):
    """An obstacle, as it was met."""

    obstacle: Obstacle
    detail: str
    site: Site | None

    @classmethod
    def of(cls, cause: str, site: Site | None = None) -> Finding:
        return cls(Obstacle.UNGUARDED, cause, site)

    def __str__(self) -> str:
        return self.obstacle.value.format(self.detail)


class TraceInput:
    """A real array as an input of the trace.

    If code can write to it behind the recorder's back, this keeps what it held when it was used.
    """

    def __init__(self, tracer: Tracer, index: int) -> None:
        self.tracer, self.index = tracer, index
        self.content = tracer._real.tobytes() if tracer._shared else None
        self.uses = 0
        self.changed = False

    def is_current(self) -> bool:
        """Tell whether one more use of the array would see the contents that were kept."""
        self.uses += 1
        if self.content is not None and not self._goes_uncompared():
            self.changed = self.tracer._real.tobytes() != self.content
        return not self.changed

    def _goes_uncompared(self) -> bool:
        large = self.tracer._real.nbytes > _ALWAYS_COMPARED_BYTES
        return large and self.uses > _COMPARISONS_OF_LARGE_ARRAYS

    def array(self) -> Array:
        """Return an array with the contents that the recorded operations saw."""
        real = self.tracer._real
        if self.content is None:
            return real
        if not self.changed and real.tobytes() != self.content:
            if self._goes_uncompared():
                raise RuntimeError(
                    explained(
                        "a large array was overwritten while a static_graph call was using it.",
                        cause="it was used many times, and written through another name.",
                        fix="write to a copy, or move the write out of the decorated function.",
                    )
                )
            self.changed = True
        if not self.changed:
            return real
        kept = np.frombuffer(self.content, real.dtype).reshape(real.shape).copy()
        return device_of(real).send_array(kept)


class ArrayRecording:
    """Records one call. A subclass says how the pending operations are run."""

    closed = True  # What remains when a finished call has dropped all its attributes.

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.arguments: dict[int, str] = {}  # Labels, by the id of the array.
        self.lifted: dict[int, Tracer] = {}  # By the id of the real array.
        self.trusted: set[int] = set()  # Arrays that the call is known to reach only as tracers.
        self.reshaped: set[int] = set()  # Arrays whose strides decided between a view and a copy.
        self.initializing = False  # Whether the call has given an empty parameter its array.
        self.finding: Finding | None = None  # Why it cannot be replayed.
        self.locating = False  # Whether to note the user's line for each operation.
        self.site: Site | None = None  # That line, until the watcher sees the user's code move.
        self.watched = False  # Whether this thread's trace function is ours.
        self.max_nodes: float = MAX_NODES
        self.overflowed = False
        self.checks_now = True
        self.closed = False
        self._restart()

    def _restart(self) -> None:
        self.entries: list[Entry] = []
        self.scalars: list[Any] = []
        self.sites: list[Site | None] = []
        self.sources: list[TraceInput] = []
        self.pending: list[weakref.ref[Tracer]] = []
        self.written: dict[int, Tracer] = {}
        self.peeked: dict[int, Array] = {}
        self.has_effects = False
        # Reshapes that copy in eager mode, by their source's id. They pass for views until it may
        # change, so that a backward pass need not save them.
        self.copies_to_make: dict[int, list[weakref.ref[Tracer]]] = {}
        self.on_gpu: dict[int, Array] = {}  # For entries whose values are: an array on that GPU.
        self.gpu: GpuWork | None = None

    def _run(self, trace: Trace, inputs: list[Array], graph_break: Obstacle | None) -> list[Array]:
        """Compute the outputs and apply the writes. There is no break at the call's end."""
        raise NotImplementedError

    def keep_python(self, obstacle: Obstacle, detail: str = "") -> None:
        if self.finding is None:
            self.finding = Finding(obstacle, detail, user_site())

    def turn_to_gpu_of(self, arrays: Sequence[Array]) -> None:
        """Call this before recording on `arrays`: a schedule has one GPU, so another ends it."""
        for array in filter(is_gpu_array, arrays):
            if self.gpu is not None and array.device.id != self.gpu.device.id:
                self.flush(Obstacle.SEVERAL_DEVICES)
            self.gpu = self.gpu or GpuWork(array)
            self.gpu.note_stream()
            return

    def _on_its_gpu(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.gpu is None else self.gpu.running()

    def lift(self, array: Array, shared: bool = True) -> Tracer:
        if type(array) is Tracer:
            if array._recorder is self:
                return array
            array, shared = np.asarray(read(array)) if not array.shape else read(array), True
        tracer = self.lifted.get(id(array))
        if tracer is None:
            if isinstance(array, np.generic):
                array = np.asarray(array)
            tracer = self._tracer(array.shape, array.dtype, type_token(array.shape, array.dtype))
            tracer._real, tracer._shared = array, shared
            if not isinstance(array, np.ndarray):
                tracer._acts_as = type(array)
            self.lifted[id(array)] = tracer
        return tracer

    def number(self, array: Array) -> Tracer:
        tracer = self.lifted.get(id(array))
        if tracer is None:
            tracer = self.lift(array, shared=False)
            tracer._acts_as = float if array.dtype.kind == "f" else int
        return tracer

    def _tracer(self, shape: Any, dtype: Any, token: str) -> Tracer:
        tracer = Tracer()
        tracer.shape, tracer.dtype, tracer._type, tracer._recorder = shape, dtype, token, self
        return tracer

    def pending_tracer(self, index: int) -> Tracer:
        """Return a new array that holds the value of an entry."""
        signature = self.entries[index][0]
        tracer = Tracer()
        tracer.shape, tracer.dtype, tracer._type = signature.shape, signature.dtype, signature.type
        tracer._recorder, tracer._signature, tracer._index = self, signature, index
        if index in self.on_gpu:
            tracer._acts_as = type(self.on_gpu[index])
        self.pending.append(weakref.ref(tracer))
        return tracer

    def copy(self, array: Array, acts_as: type | None = None) -> Tracer:
        if loaded_cupy():
            self.turn_to_gpu_of([array])
        tracer = self.pending_tracer(self.index_of(array))
        if acts_as is not None and tracer._index not in self.on_gpu:
            tracer._acts_as = acts_as
        return tracer

    def append(self, entry: Entry) -> int:
        for operand in entry[1:] if self.on_gpu else ():
            if operand in self.on_gpu:
                self.on_gpu[len(self.entries)] = self.on_gpu[operand]
        self.entries.append(entry)
        if self.locating:
            if self.site is None or not self.watched:
                self.site = user_site()
            self.sites.append(self.site)
        return len(self.entries) - 1

    def index_of(self, array: Array) -> int:
        """Return the entry that holds an array's present value, adding one if need be."""
        tracer = array if type(array) is Tracer and array._recorder is self else self.lift(array)
        if tracer._index >= 0:
            return tracer._index
        if tracer._base is not None:
            # A view follows whatever has been written to its base.
            entry = (tracer._signature, self.index_of(tracer._base))
            if (
                not 0 <= tracer._last_index < len(self.entries)
                or self.entries[tracer._last_index] != entry
            ):
                tracer._last_index = self.append(entry)
        elif tracer._input is None or not tracer._input.is_current():
            self.enter(tracer, self.append(input_entry(tracer.shape, tracer.dtype, tracer._type)))
        return tracer._last_index

    def enter(self, tracer: Tracer, index: int) -> None:
        """Make a real array the input that this entry stands for."""
        tracer._last_index, tracer._input = index, TraceInput(tracer, index)
        self.sources.append(tracer._input)
        if not isinstance(tracer._real, np.ndarray):
            self.on_gpu[index] = tracer._real
        if not tracer._shared:
            tracer._index = index

    def overwrite(self, tracer: Tracer, index: int) -> None:
        """Give an array, which is in the trace already, the value of an entry."""
        tracer._last_index = index
        if not tracer._shared:
            tracer._index = index
        if tracer._real is not None:
            self.written[id(tracer)] = tracer

    def record(self, op: Op, arrays: Sequence[Array]) -> Tracer:
        if len(self.entries) >= self.max_nodes:
            self.overflowed = True
            self.flush(Obstacle.TOO_LONG)
        if loaded_cupy():
            self.turn_to_gpu_of(arrays)
        if op.kind is Kind.SOURCE:
            if arrays and is_gpu_array(arrays[0]):  # As an input, it takes the schedule there.
                like = self.index_of(arrays[0])
                self.on_gpu[len(self.entries)] = self.on_gpu[like]
            arrays = ()
        key: list[Any] = [type(op), *op.__dict__.values()]
        entry: list[Any] = [None]
        scalars: list[Any] = []
        for x in arrays:
            if type(x) in SCALAR_TYPES:
                key.append(type(x))
                entry.append(~(len(self.scalars) + len(scalars)))
                scalars.append(x)
                continue
            if type(x) is not Tracer or x._recorder is not self:
                x = self.lift(x)
            key.append(x._type)
            entry.append(x._index if x._index >= 0 else self.index_of(x))
        signature = signatures.get(tuple(key))
        if signature is None:
            with self._suspended():
                signature = new_signature(tuple(key), op, arrays)
        entry[0] = signature
        self.scalars += scalars
        if signature.is_effect:
            self._check(signature, entry[1:])
            self.has_effects = True
        index = self.append(tuple(entry))
        if not signature.is_view:
            return self.pending_tracer(index)
        view = self._tracer(signature.shape, signature.dtype, signature.type)
        view._signature, view._base, view._last_index = signature, self.lift(arrays[0]), index
        if index in self.on_gpu:
            view._acts_as = type(self.on_gpu[index])
        if type(op) is Reshape and reshaping_copies(view._base, view.shape):
            root = root_of(view)
            self.copies_to_make.setdefault(id(root), []).append(weakref.ref(view))
            real = id(root._real)
            if real in self.arguments or (root._shared and real not in self.trusted):
                self.make_copies(id(root))  # It may be written to without our seeing it.
        return view

    def make_copies(self, source: int) -> None:
        """Give the reshapes of the tracer with this id the value that they had when made."""
        for reference in self.copies_to_make.pop(source, ()):
            if (view := reference()) is not None:
                view._base, view._index = None, view._last_index
                self.pending.append(reference)

    def _check(self, signature: Signature, operands: list[int]) -> None:
        """Check indices now, so that an error rises where it would in eager mode."""
        if signature.checks is None or not self.checks_now:
            return
        pairs = list(zip(operands, used_inputs(signature.checks), strict=True))
        behind = needed_by(self.entries, [operand for operand, used in pairs if used], self.peeked)
        if any([self.entries[index][0].op.kind is Kind.COLLECTIVE for index in behind]):
            return  # A collective must run only once, so the check is left to the schedule.
        arrays = [self._peek(operand) if used else np.empty(0) for operand, used in pairs]
        try:
            with self._suspended():
                interpret(signature.checks, arrays)
        except IndexError:
            self.keep_python(Obstacle.BAD_INDEX)
            raise

    def _peek(self, operand: int) -> Array:
        """Compute one value on the side, leaving it pending."""
        if operand < 0:
            return np.asarray(self.scalars[~operand])
        values = self.peeked
        missing = needed_by(self.entries, [operand], values)
        sources = {source.index: source for source in self.sources} if missing else {}
        with self._suspended(), self._on_its_gpu(), np.errstate(all="ignore"):
            for index in missing:
                signature, *operands = self.entries[index]
                if index in sources:
                    values[index] = sources[index].array().copy()
                else:
                    arrays = [values[i] if i >= 0 else self.scalars[~i] for i in operands]
                    values[index] = evaluate(signature.op, arrays)
        return values[operand]

    @contextlib.contextmanager
    def _suspended(self) -> Iterator[None]:
        """Within this block, nothing is recorded or watched."""
        watcher = sys.gettrace() if self.watched else None
        try:
            if watcher:
                sys.settrace(None)
            with suspended():
                yield
        finally:
            if watcher:
                sys.settrace(watcher)

    def assign(self, target: Array, value: Array) -> None:
        if loaded_cupy():
            self.turn_to_gpu_of([target, value])
        tracer = self.lift(target)
        if self.copies_to_make:
            self.make_copies(id(root_of(tracer)))
        real = tracer._real
        if (value.shape, value.dtype) != (tracer.shape, tracer.dtype):
            raise ValueError(f"cannot overwrite {tracer.dtype}{tracer.shape} with another type")
        if tracer._base is not None or not _is_writable(real) or self._initializes(tracer, value):
            self._write_through(tracer, value)
            return
        index = self.index_of(value)
        if real is not None:
            self.index_of(tracer)
        self.overwrite(tracer, index)
        if tracer._shared and id(real) not in self.trusted:
            self.flush(Obstacle.SHARED_WRITE)

    def _initializes(self, tracer: Tracer, value: Array) -> bool:
        """Tell whether this is part of a link's lazy set-up, which later calls will not repeat."""
        is_real = type(value) is not Tracer or state_of(value) is State.CONCRETE
        return self.initializing and state_of(tracer) is State.CONCRETE and is_real

    def _write_through(self, tracer: Tracer, value: Array) -> None:
        root = root_of(tracer)
        obstacle = Obstacle.PARTIAL_WRITE
        if type(value) is Tracer:
            value._recorder.settle(value, obstacle, keeps=False)
        if state_of(root) is not State.CONCRETE:
            self.flush(obstacle)
        self.keep_python(obstacle)
        array_of(tracer)[...] = array_of(value) if type(value) is Tracer else value

    def distrust(self) -> None:
        """Go back to assuming that any holder of an array may look at it."""
        self.trusted = set()
        if any(tracer._shared for tracer in self.written.values()):
            self.flush(Obstacle.SHARED_WRITE)

    def settle(self, tracer: Tracer, obstacle: Obstacle, keeps: bool) -> None:
        root = root_of(tracer)
        if self.closed or self._is_another_threads_business(root):
            return
        self.keep_python(obstacle)
        self.distrust()
        if self.copies_to_make:
            self.make_copies(id(root))
            root = root_of(tracer)
        unguarded = keeps and state_of(root) is State.INPUT and not root._shared
        if state_of(root) is State.PENDING or id(root) in self.written or unguarded:
            self.flush(obstacle)
        if keeps:
            root._shared = True
            self.lifted[id(root._real)] = root

    def _is_another_threads_business(self, root: Tracer) -> bool:
        """A thread that meets a tracer in a shared model must not disturb the recording."""
        state = vars(self).copy()  # The call may end at any moment.
        if state.get("thread") == threading.get_ident() or root._real is None:
            return False
        return id(root._real) not in state.get("arguments", ())

    def concrete(self, array: Array) -> Array:
        if array is None:
            return None
        tracer = self.lift(array)
        self.settle(tracer, Obstacle.READ, keeps=True)
        return array_of(tracer)

    def trace(self, outputs: Sequence[Tracer]) -> Trace:
        writes = [(tracer._input.index, tracer._last_index) for tracer in self.written.values()]
        indices = tuple([tracer._index for tracer in outputs])
        return Trace(tuple(self.entries), indices, tuple(sorted(writes)))

    def flush(self, graph_break: Obstacle | None) -> list[Tracer]:
        """Run what is pending. Return the tracers that were waiting for a value."""
        if graph_break is not None:
            self.keep_python(graph_break)
            for key in list(self.copies_to_make):
                self.make_copies(key)
        outputs = [tracer for reference in self.pending if (tracer := reference()) is not None]
        if outputs or self.written or self.has_effects:
            with self._suspended(), self._on_its_gpu():
                inputs = [source.array() for source in self.sources]
                results = self._run(self.trace(outputs), inputs, graph_break)
                if self.gpu is not None:
                    results = self._placed(self.gpu, results, outputs)
            for tracer, result in zip(outputs, results, strict=True):
                tracer._real, tracer._index = result, -1
                if not isinstance(result, np.ndarray):
                    tracer._acts_as = type(result)
        for source in self.sources:
            source.tracer._input, source.tracer._index = None, -1
        self._restart()
        return outputs

    def forget(self) -> None:
        """End the recording. Its cycles, or a tracer that survives, would keep its arrays held."""
        for source in self.sources:
            source.tracer._input = None
        vars(self).clear()

    def _placed(self, gpu: GpuWork, results: list[Array], tracers: list[Tracer]) -> list[Array]:
        placed = list(map(gpu.placed, results, map(is_gpu_array, tracers)))
        if any(map(operator.is_not, placed, results)):
            self.keep_python(Obstacle.SEVERAL_DEVICES)
        return placed


def _is_writable(array: Array) -> bool:
    return array is None or getattr(array.flags, "writeable", True)
