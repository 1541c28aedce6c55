"""The recorder: it notes array operations instead of running them, and runs them when it must."""

from __future__ import annotations

import contextlib
import operator
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from staticgraph.capture.tracing.aliasing import reshaping_copies
from staticgraph.capture.tracing.gpus import GpuWork
from staticgraph.capture.tracing.trace import (
    Entry,
    Program,
    Signature,
    input_entry,
    needed_by,
    new_signature,
    signatures,
    type_token,
    used_inputs,
)
from staticgraph.capture.tracing.tracer import Duck, array_of, read, root_of
from staticgraph.devices.device import device_of
from staticgraph.errors import Site, explained, user_site
from staticgraph.ir.interpreter import interpret
from staticgraph.ir.movement import Reshape
from staticgraph.ir.op import Kind, Op, evaluate, slot
from staticgraph.ir.spec import SCALAR_TYPES
from staticgraph.support.arrays import Array, is_gpu_array

MAX_NODES = 200_000
"""A call that records more operations than this is not compiled."""

_ALWAYS_COMPARED_BYTES = 1 << 18
_COMPARISONS_OF_LARGE_ARRAYS = 8


class Source:
    """A real array as an input of the trace.

    If code can write to it behind the recorder's back, this keeps what it held when it was used.
    """

    def __init__(self, duck: Duck, index: int) -> None:
        self.duck, self.index = duck, index
        self.content = duck._real.tobytes() if duck._shared else None
        self.uses = 0
        self.changed = False

    def is_current(self) -> bool:
        """Tell whether one more use of the array would see the contents that were kept."""
        self.uses += 1
        if self.content is not None and not self._goes_uncompared():
            self.changed = self.duck._real.tobytes() != self.content
        return not self.changed

    def _goes_uncompared(self) -> bool:
        large = self.duck._real.nbytes > _ALWAYS_COMPARED_BYTES
        return large and self.uses > _COMPARISONS_OF_LARGE_ARRAYS

    def array(self) -> Array:
        """Return an array with the contents that the recorded operations saw."""
        real = self.duck._real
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


class Recorder:
    """Records one call. A subclass says how the pending operations are run."""

    closed = True  # What remains when a finished call has dropped all its attributes.

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.arguments: dict[int, str] = {}  # Labels, by the id of the array.
        self.lifted: dict[int, Duck] = {}  # By the id of the real array.
        self.trusted: set[int] = set()  # Arrays that the call is known to reach only as ducks.
        self.reshaped: set[int] = set()  # Arrays whose strides decided between a view and a copy.
        self.initializing = False  # Whether the call has given an empty parameter its array.
        self.obstacle: tuple[str, Site | None] | None = None  # Why it cannot be replayed.
        self.locating = False  # Whether to note the user's line for each operation.
        self.site: Site | None = None  # That line, until the watcher sees the user's code move.
        self.watched = False  # Whether this thread's trace function is ours.
        self.max_nodes: float = MAX_NODES
        self.overflowed = False
        self.closed = False
        self._restart()

    def _restart(self) -> None:
        self.entries: list[Entry] = []
        self.scalars: list[Any] = []
        self.sites: list[Site | None] = []
        self.sources: list[Source] = []
        self.pending: list[weakref.ref[Duck]] = []
        self.written: dict[int, Duck] = {}
        self.peeked: dict[int, Array] = {}
        self.has_effects = False
        # Reshapes that copy in eager mode, by their source's id. They pass for views until it may
        # change, so that a backward pass need not save them.
        self.copies_to_make: dict[int, list[weakref.ref[Duck]]] = {}
        self.on_gpu: dict[int, Array] = {}  # For entries whose values are: an array on that GPU.
        self.gpu: GpuWork | None = None

    def _run(self, program: Program, inputs: list[Array], cut: str | None) -> list[Array]:
        """Compute the outputs and apply the writes. `cut` is why, if the call has not ended."""
        raise NotImplementedError

    def keep_python(self, reason: str) -> None:
        if self.obstacle is None:
            self.obstacle = (reason, user_site())

    def turn_to_gpu_of(self, arrays: Sequence[Array]) -> None:
        """Call this before recording on `arrays`: a schedule has one GPU, so another ends it."""
        for array in filter(is_gpu_array, arrays):
            if self.gpu is not None and array.device.id != self.gpu.device.id:
                self.flush("it uses several GPUs")
            self.gpu = self.gpu or GpuWork(array)
            self.gpu.note_stream()
            return

    def _on_its_gpu(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.gpu is None else self.gpu.running()

    def lift(self, array: Array, shared: bool = True) -> Duck:
        if type(array) is Duck:
            if array._recorder is self:
                return array
            array, shared = np.asarray(read(array)) if not array.shape else read(array), True
        duck = self.lifted.get(id(array))
        if duck is None:
            if isinstance(array, np.generic):
                array = np.asarray(array)
            duck = self._duck(array.shape, array.dtype, type_token(array.shape, array.dtype))
            duck._real, duck._shared = array, shared
            if not isinstance(array, np.ndarray):
                duck._acts_as = type(array)
            self.lifted[id(array)] = duck
        return duck

    def private(self, array: Array) -> Duck:
        """Lift an array that the framework never hands out."""
        return self.lift(array, shared=False)

    def number(self, array: Array) -> Duck:
        """Lift a private 0-d array as a Python number, which takes the other operand's dtype."""
        duck = self.lifted.get(id(array))
        if duck is None:
            duck = self.private(array)
            duck._acts_as = float if array.dtype.kind == "f" else int
        return duck

    def _duck(self, shape: Any, dtype: Any, token: str) -> Duck:
        duck = Duck()
        duck.shape, duck.dtype, duck._type, duck._recorder = shape, dtype, token, self
        return duck

    def pending_duck(self, index: int) -> Duck:
        """Return a new array that holds the value of an entry."""
        signature = self.entries[index][0]
        duck = Duck()
        duck.shape, duck.dtype, duck._type = signature.shape, signature.dtype, signature.type
        duck._recorder, duck._signature, duck._index = self, signature, index
        if index in self.on_gpu:
            duck._acts_as = type(self.on_gpu[index])
        self.pending.append(weakref.ref(duck))
        return duck

    def copy(self, array: Array, acts_as: type | None = None) -> Duck:
        """Return a copy, which costs nothing until both are needed."""
        if "cupy" in sys.modules:
            self.turn_to_gpu_of([array])
        duck = self.pending_duck(self.index_of(array))
        if acts_as is not None and duck._index not in self.on_gpu:
            duck._acts_as = acts_as
        return duck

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
        duck = array if type(array) is Duck and array._recorder is self else self.lift(array)
        if duck._index >= 0:
            return duck._index
        if duck._base is not None:
            # A view follows whatever has been written to its base.
            entry = (duck._signature, self.index_of(duck._base))
            if not 0 <= duck._slot < len(self.entries) or self.entries[duck._slot] != entry:
                duck._slot = self.append(entry)
        elif duck._entry is None or not duck._entry.is_current():
            duck._slot = self.append(input_entry(duck.shape, duck.dtype, duck._type))
            duck._entry = Source(duck, duck._slot)
            self.sources.append(duck._entry)
            if not isinstance(duck._real, np.ndarray):
                self.on_gpu[duck._slot] = duck._real
            if not duck._shared:
                duck._index = duck._slot
        return duck._slot

    def record(self, op: Op, arrays: Sequence[Array]) -> Duck:
        if len(self.entries) >= self.max_nodes:
            self.overflowed = True
            self.flush(f"it records more than {MAX_NODES} operations")
        if "cupy" in sys.modules:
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
            if type(x) is not Duck or x._recorder is not self:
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
            return self.pending_duck(index)
        view = self._duck(signature.shape, signature.dtype, signature.type)
        view._signature, view._base, view._slot = signature, self.lift(arrays[0]), index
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
        """Give the reshapes of the duck with this id the value that they had when made."""
        for reference in self.copies_to_make.pop(source, ()):
            if (view := reference()) is not None:
                view._base, view._index = None, view._slot
                self.pending.append(reference)

    def _check(self, signature: Signature, operands: list[int]) -> None:
        """Check indices now, so that an error rises where it would in eager mode."""
        if signature.checks is None:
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
            self.keep_python("an index is out of range")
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
        recorder, slot.recorder = slot.recorder, None
        watcher = sys.gettrace() if self.watched else None
        try:
            if watcher:
                sys.settrace(None)
            yield
        finally:
            slot.recorder = recorder
            if watcher:
                sys.settrace(watcher)

    def assign(self, target: Array, value: Array) -> None:
        if "cupy" in sys.modules:
            self.turn_to_gpu_of([target, value])
        duck = self.lift(target)
        if self.copies_to_make:
            self.make_copies(id(root_of(duck)))
        real = duck._real
        if (value.shape, value.dtype) != (duck.shape, duck.dtype):
            raise ValueError(f"cannot overwrite {duck.dtype}{duck.shape} with another type")
        if duck._base is not None or not _is_writable(real) or self._initializes(duck, value):
            self._write_through(duck, value)
            return
        index = self.index_of(value)
        if real is not None:
            self.index_of(duck)
            self.written[id(duck)] = duck
        duck._slot = index
        if not duck._shared:
            duck._index = index
        elif id(real) not in self.trusted:
            self.flush(SHARED_WRITE)

    def _initializes(self, duck: Duck, value: Array) -> bool:
        """Tell whether this is part of a link's lazy set-up, which later calls will not repeat."""
        is_real = type(value) is not Duck or (value._real is not None and value._entry is None)
        return self.initializing and duck._real is not None and duck._entry is None and is_real

    def _write_through(self, duck: Duck, value: Array) -> None:
        root = root_of(duck)
        reason = "it writes to part of an array, or fills a new one"
        if type(value) is Duck:
            value._recorder.settle(value, reason, keeps=False)
        if root._entry is not None or root._real is None:
            self.flush(reason)
        self.keep_python(reason)
        array_of(duck)[...] = array_of(value) if type(value) is Duck else value

    def distrust(self) -> None:
        """Go back to assuming that any holder of an array may look at it."""
        self.trusted = set()
        if any(duck._shared for duck in self.written.values()):
            self.flush(SHARED_WRITE)

    def settle(self, duck: Duck, reason: str, keeps: bool) -> None:
        """Bring a duck's real array up to date. With `keeps`, code may hold on to it."""
        root = root_of(duck)
        if self.closed or self._is_another_threads_business(root):
            return
        self.keep_python(reason)
        self.distrust()
        if self.copies_to_make:
            self.make_copies(id(root))
            root = root_of(duck)
        unguarded = keeps and root._entry is not None and not root._shared
        if root._real is None or id(root) in self.written or unguarded:
            self.flush(reason)
        if keeps:
            root._shared = True
            self.lifted[id(root._real)] = root

    def _is_another_threads_business(self, root: Duck) -> bool:
        """A thread that meets a duck in a model which it shares must not disturb the recording."""
        state = vars(self).copy()  # The call may end at any moment.
        if state.get("thread") == threading.get_ident() or root._real is None:
            return False
        return id(root._real) not in state.get("arguments", ())

    def concrete(self, array: Array) -> Array:
        if array is None:
            return None
        duck = self.lift(array)
        self.settle(duck, "it reads the contents of an array", keeps=True)
        return array_of(duck)

    def read(self, array: Array, reason: str) -> None:
        """Bring a private array up to date, for a look at it."""
        self.settle(self.number(array), reason, keeps=False)

    def program(self, outputs: Sequence[Duck]) -> Program:
        writes = [(duck._entry.index, duck._slot) for duck in self.written.values()]
        indices = tuple([duck._index for duck in outputs])
        return Program(tuple(self.entries), indices, tuple(sorted(writes)))

    def flush(self, cut: str | None) -> list[Duck]:
        """Run what is pending. Return the ducks that had been waiting for a value."""
        if cut is not None:
            self.keep_python(cut)
            for key in list(self.copies_to_make):
                self.make_copies(key)
        outputs = [duck for reference in self.pending if (duck := reference()) is not None]
        if outputs or self.written or self.has_effects:
            with self._suspended(), self._on_its_gpu():
                inputs = [source.array() for source in self.sources]
                results = self._run(self.program(outputs), inputs, cut)
                if self.gpu is not None:
                    results = self._placed(self.gpu, results, outputs)
            for duck, result in zip(outputs, results, strict=True):
                duck._real, duck._index = result, -1
                if not isinstance(result, np.ndarray):
                    duck._acts_as = type(result)
        for source in self.sources:
            source.duck._entry, source.duck._index = None, -1
        self._restart()
        return outputs

    def _placed(self, gpu: GpuWork, results: list[Array], ducks: list[Duck]) -> list[Array]:
        placed = list(map(gpu.placed, results, map(is_gpu_array, ducks)))
        if any(map(operator.is_not, placed, results)):
            self.keep_python("it returns arrays both on the host and on a GPU")
        return placed


SHARED_WRITE = "it updates an array that other code can reach, not as an argument or a persistent"


def _is_writable(array: Array) -> bool:
    return array is None or getattr(array.flags, "writeable", True)
