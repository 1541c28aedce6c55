"""The recorder: it notes array operations instead of running them, and runs them when it must."""

from __future__ import annotations

import contextlib
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staticgraph.capture import cpython
from staticgraph.capture.tracing import partial_writes, parts
from staticgraph.capture.tracing.aliasing import reshaping_copies
from staticgraph.capture.tracing.gpus import GpuWork
from staticgraph.capture.tracing.inputs import TraceInput, fits
from staticgraph.capture.tracing.memory_order import laid_out
from staticgraph.capture.tracing.trace import (
    Entry,
    Signature,
    Trace,
    dtype_words,
    input_entry,
    is_traced_dtype,
    needed_by,
    new_signature,
    signatures,
    type_token,
    used_inputs,
)
from staticgraph.capture.tracing.tracer import (
    State,
    Tracer,
    array_of,
    read,
    root_of,
    state_of,
    view_of,
)
from staticgraph.capture.tracing.unmade_views import UnmadeViews, has_shared_base
from staticgraph.errors import Site, user_site
from staticgraph.ir.interpreter import interpret
from staticgraph.ir.movement import Reshape, Transpose, inverse_axes
from staticgraph.ir.obstacles import Finding, Obstacle
from staticgraph.ir.op import Kind, Op, assign_now, evaluate, in_c_order, recording_with, suspended
from staticgraph.ir.spec import SCALAR_TYPES
from staticgraph.support.arrays import Array, duplicate, is_array, is_gpu_array, loaded_cupy

MAX_NODES = 200_000
"""A call that records more operations than this is not compiled."""


_FLOAT32 = np.dtype(np.float32)


class _Unwatched(recording_with):
    def __enter__(self) -> None:
        self._watcher = sys.gettrace()
        sys.settrace(None)
        super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        sys.settrace(self._watcher)


class ArrayRecording:
    """Records one call. A subclass says how the pending operations are run."""

    is_export = False
    fold: Callable[..., Tracer | None] | None = None  # It gets first refusal of NumPy's calls.
    keeps_state = False
    """Whether an export is for a frozen model, which can write to part of an array."""
    closed = True  # What remains when a finished call has dropped all its attributes.
    is_hollow = False  # Whether the arguments have only a type, and may be too large to exist.

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.arguments: dict[int, str] = {}  # Labels, by the id of the array.
        self.lifted: dict[int, Tracer] = {}  # By the id of the real array.
        self.trusted: set[int] = set()  # Arrays that the call is known to reach only as tracers.
        self.reshaped: set[int] = set()  # Arrays whose strides decided between a view and a copy.
        self._unmade_views = UnmadeViews()
        self.initializing = False  # Whether the call has given an empty parameter its array.
        self.finding: Finding | None = None  # Why it cannot be replayed.
        self.locating = False  # Whether to note the user's line for each operation.
        self.site: Site | None = None  # That line, until the watcher sees the user's code move.
        self.watched = False  # Whether this thread's trace function is ours.
        self.is_unseen = False  # Whether that has been put aside, while our own code runs.
        self.max_nodes: float = MAX_NODES
        self.plain: Finding | None = None  # Why operations have come to run at once, untraced.
        self.has_large = False
        self.is_proving = False  # Whether a replay may be made of it.
        self.keeps_layouts = False  # Whether its lines are known to assign no array's shape.
        self.partly_used: set[int] = set()  # Large arrays of which it takes a small part.
        self.began_exposed = False
        self.exposed = False  # Whether the user's code gets real arrays, and never tracers.
        self.touched = False  # Whether that code has computed with a tracer, or asked for one.
        self.breaks = 0  # Graph breaks and reads, with or without anything pending.
        # Set by a graph break that a proof would remove, so the pieces are not compiled yet.
        self.provisional = False
        self.version = 0  # Advances whenever the entry that holds an array's value may change.
        self.running = threading.RLock()
        self._error_state = cpython.error_state()
        self.checks_now = True
        self.closed = False
        self._restart()

    def _restart(self) -> None:
        self.version += 1
        self.waiting: list[Tracer] = []  # The outputs of the trace that is being run.
        self.entries: list[Entry] = []
        self.scalars: list[Any] = []
        self.sites: list[Site | None] = []
        self.sources: list[TraceInput] = []
        self.pending: list[weakref.ref[Tracer]] = []
        self.written: dict[int, Tracer] = {}
        self.peeked: dict[int, Array] = {}
        self._passed: set[Entry] = set()  # Those whose checks have.
        self.has_effects = False
        # Reshapes that copy in eager mode, by their source's id. They pass for views until it may
        # change, so that a backward pass need not save them.
        self.copies_to_make: dict[int, list[weakref.ref[Tracer]]] = {}
        self.copying_entries: set[int] = set()  # Those of such reshapes, whether made or not.
        self.on_gpu: dict[int, Array] = {}  # For entries whose values are: an array on that GPU.
        self.gpu: GpuWork | None = None

    def _run(self, trace: Trace, inputs: list[Array], graph_break: Obstacle | None) -> list[Array]:
        """Compute the outputs and apply the writes. There is no break at the call's end."""
        raise NotImplementedError

    def keep_python(self, obstacle: Obstacle, detail: str = "") -> None:
        if self.finding is None:
            self.finding = Finding(obstacle, detail, user_site())

    def stop_tracing(self, obstacle: Obstacle, detail: str = "") -> None:
        """From here on, run each operation as eager mode does. What is pending runs before it."""
        self.keep_python(obstacle, detail)
        self.plain, self.exposed = self.plain or Finding(obstacle, detail, user_site()), True

    def _run_now(self, op: Op, arrays: Sequence[Array]) -> Array:
        self.catch_up()
        operands = [array_of(x) if type(x) is Tracer else x for x in arrays]
        with self.unwatched():
            op.infer(*operands)
            result = evaluate(op, operands)
            return in_c_order(op, result)

    def catch_up(self) -> None:
        if self.entries:
            with np.errstate(all="ignore"):  # It was recorded under another error state.
                self.flush(self.plain and self.plain.obstacle)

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
        if tracer is None or (tracer._shared and not fits(tracer)):
            if isinstance(array, np.generic):
                array = np.asarray(array)
            is_usual = type(array) is np.ndarray and array.dtype is _FLOAT32
            if not is_usual and not is_liftable(array) and is_array(array):
                is_plain = type(array) is np.ndarray or is_gpu_array(array)
                what = dtype_words(array.dtype) if is_plain else f"a {type(array).__name__}"
                self.stop_tracing(Obstacle.SPECIAL_ARRAY, what)
            tracer = self.of_real(array, shared)
            self.has_large |= shared and array.nbytes > parts.LARGE
            if not self.plain:
                self.lifted[id(array)] = tracer
        return tracer

    def of_real(self, array: Array, shared: bool) -> Tracer:
        tracer = self._tracer(array.shape, array.dtype, type_token(array.shape, array.dtype))
        tracer._real, tracer._shared = array, shared
        if type(array) is not np.ndarray:
            tracer._acts_as = type(array)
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
        if self.plain:
            self.catch_up()
            tracer = self.of_real(duplicate(array_of(self.lift(array))), shared=True)
        else:
            tracer = self.pending_tracer(self.index_of(array))
        if acts_as is not None and not is_gpu_array(tracer):
            tracer._acts_as = acts_as
        return tracer

    def append(self, entry: Entry, site: Site | None = None) -> int:
        for operand in entry[1:] if self.on_gpu else ():
            if operand in self.on_gpu:
                self.on_gpu[len(self.entries)] = self.on_gpu[operand]
        self.entries.append(entry)
        if self.locating:
            self.sites.append(site or self._users_line())
        return len(self.entries) - 1

    def _users_line(self) -> Site | None:
        if self.site is None or not (self.watched or self.is_unseen):
            self.site = user_site()
        return self.site

    def index_of(self, array: Array) -> int:
        """Return the entry that holds an array's present value, adding one if need be."""
        tracer = array if type(array) is Tracer and array._recorder is self else self.lift(array)
        if tracer._index >= 0:
            return tracer._index
        if tracer._base is not None:
            return self._index_of_view(tracer)
        if tracer._input is None or not tracer._input.is_current():
            self.enter(tracer, self.append(input_entry(tracer.shape, tracer.dtype, tracer._type)))
        return tracer._last_index

    def _index_of_view(self, view: Tracer) -> int:
        """A view follows whatever has been written to its base."""
        stale, top, version = [], view, self.version
        while top._base is not None and top._version != version:
            stale.append(top)
            top = top._base
        root = top if top._base is None else top._root
        index = self.index_of(root)
        if self.version != version:
            return self._index_of_view(view)
        index = index if top is root else top._last_index
        for each in reversed(stale):
            entry, last = (each._signature, index), each._last_index
            is_entered = self.entries[last : last + 1] == [entry]
            index = last if is_entered else self.append(entry, each._site)
            each._last_index, each._version, each._root = index, version, root
        return index

    def enter(self, tracer: Tracer, index: int) -> None:
        """Make a real array the input that this entry stands for."""
        self.version += tracer._input is not None
        tracer._last_index, tracer._input = index, TraceInput(tracer, index)
        self.sources.append(tracer._input)
        if not isinstance(tracer._real, np.ndarray):
            self.on_gpu[index] = tracer._real
        if not tracer._shared:
            tracer._index = index
        elif id(tracer._real) not in self.trusted:  # Otherwise any write goes through the tracer.
            tracer._input.keep_content()

    def unshare(self, tracer: Tracer) -> None:
        """Note that whoever else held an array has let go of it."""
        if tracer._input is None:
            tracer._shared = False
        elif tracer._input.is_current():
            tracer._shared, tracer._index, tracer._input.content = False, tracer._last_index, None

    def overwrite(self, tracer: Tracer, index: int) -> None:
        """Give an array, which is in the trace already, the value of an entry."""
        self.version += 1
        tracer._last_index = index
        if not tracer._shared:
            tracer._index = index
        if tracer._real is not None:
            self.written[id(tracer)] = tracer

    def check_error_state(self) -> None:
        """Stop tracing if NumPy has been asked to raise, which no schedule does."""
        if cpython.error_state() is not self._error_state:
            self._error_state = cpython.error_state()
            if cpython.numpy_may_raise():
                self.stop_tracing(Obstacle.ERROR_STATE)

    def record(self, op: Op, arrays: Sequence[Array]) -> Array:
        if len(self.entries) >= self.max_nodes:
            self.stop_tracing(Obstacle.TOO_LONG)
        if cpython.error_state() is not self._error_state:  # It seldom is, so this spares a call.
            self.check_error_state()
        if self.plain:
            return self._run_now(op, arrays)
        given = arrays
        if loaded_cupy():
            self.turn_to_gpu_of(arrays)
        if op.kind is Kind.SOURCE:
            if arrays and is_gpu_array(arrays[0]):  # As an input, it takes the schedule there.
                like = self.index_of(arrays[0])
                self.on_gpu[len(self.entries)] = self.on_gpu[like]
            arrays = ()
        key: list[Any] = [type(op), *op.settings()]
        entry: list[Any] = [None]
        scalars: list[Any] = []
        is_entered = True
        for x in arrays:
            if type(x) in SCALAR_TYPES:
                key.append(x.__class__)
                entry.append(~(len(self.scalars) + len(scalars)))
                scalars.append(x)
                continue
            if type(x) is not Tracer or x._recorder is not self:
                x = self.lift(x)
            key.append(x._type)
            if x._index >= 0:
                entry.append(x._index)
            else:
                entry.append(x)
                is_entered = False
        signature = signatures.get(tuple(key))
        if signature is None:
            with self.unwatched():
                signature = new_signature(tuple(key), op, arrays)
        if not signature.is_traced:
            self.stop_tracing(Obstacle.SPECIAL_ARRAY, dtype_words(signature.dtype))
        if self.plain:
            return self._run_now(op, given)
        if signature.is_view:
            return self._view(signature, self.lift(arrays[0]))
        entry[0] = signature
        self.scalars += scalars
        if not is_entered:
            if self.has_large and (taken := parts.spare_large(self, entry)) is not None:
                return taken
            entry = [self.index_of(x) if type(x) is Tracer else x for x in entry]
        if signature.is_effect:
            self._check(signature, entry[1:])
            self.has_effects = True
        return self.pending_tracer(self.append(tuple(entry)))

    def _view(self, signature: Signature, base: Tracer) -> Tracer:
        """Return a view. It enters the trace when it is used, with what its base then holds."""
        view = self._tracer(signature.shape, signature.dtype, signature.type)
        view._signature, view._base = signature, base
        view._site = self._users_line() if self.locating else None
        if base._acts_as is not np.ndarray and is_gpu_array(base):
            view._acts_as = base._acts_as
        if type(signature.op) is Reshape and reshaping_copies(base, view.shape):
            root = root_of(view)
            self.copying_entries.add(self.index_of(view))
            self.copies_to_make.setdefault(id(root), []).append(weakref.ref(view))
            real = id(root._real)
            if real in self.arguments or (root._shared and real not in self.trusted):
                self.make_copies(id(root))  # It may be written to without our seeing it.
        elif has_shared_base(view) and not self.keeps_layouts:
            array_of(view)
        else:
            self._unmade_views.add(view)
        return view

    def stop_proving(self) -> None:
        """Take the views of shared arrays, which could wait while all lines were foreseen."""
        have_waited, self.keeps_layouts, self.is_proving = self.keeps_layouts, False, False
        if have_waited:
            self._unmade_views.make_shared()

    def make_copies(self, source: int) -> None:
        """Give the reshapes of the tracer with this id the value that they had when made."""
        for reference in self.copies_to_make.pop(source, ()):
            if (view := reference()) is not None:
                view._base, view._index = None, view._last_index
                self.version += 1
                self.pending.append(reference)

    def _check(self, signature: Signature, operands: list[int]) -> None:
        """Check indices and the like now, so that an error rises where it would in eager mode."""
        key = signature, *operands
        if signature.checks is None or not self.checks_now or key in self._passed:
            return
        pairs = list(zip(operands, used_inputs(signature.checks), strict=True))
        behind = needed_by(self.entries, [operand for operand, used in pairs if used], self.peeked)
        if any([self.entries[index][0].op.kind is Kind.COLLECTIVE for index in behind]):
            return  # A collective must run only once, so the check is left to the schedule.
        arrays = [self.peek(operand) if used else np.empty(0) for operand, used in pairs]
        try:
            with self.unwatched():
                interpret(signature.checks, arrays)
        except Exception:
            self.keep_python(Obstacle.FAILS)
            raise
        self._passed.add(key)

    def peek(self, operand: int, values: dict[int, Array] | None = None) -> Array:
        """Compute one value on the side, leaving it pending."""
        if operand < 0:
            return np.asarray(self.scalars[~operand])
        values = self.peeked if values is None else values
        missing = needed_by(self.entries, [operand], values)
        sources = {source.index: source for source in self.sources} if missing else {}
        with self.unwatched(), self._on_its_gpu(), np.errstate(all="ignore"):
            for index in missing:
                signature, *operands = self.entries[index]
                if index in sources:
                    values[index] = sources[index].array().copy()
                else:
                    arrays = [values[i] if i >= 0 else self.scalars[~i] for i in operands]
                    values[index] = evaluate(signature.op, arrays)
        return values[operand]

    def unwatched(self) -> contextlib.AbstractContextManager[None]:
        """Within this block, nothing is recorded or watched."""
        return _Unwatched(None) if self.watched else suspended()

    def assign(self, target: Array, value: Array) -> None:
        if loaded_cupy():
            self.turn_to_gpu_of([target, value])
        tracer = self.lift(target)
        if self.plain:
            self.catch_up()
            assign_now(array_of(tracer), array_of(value) if type(value) is Tracer else value)
            return
        if self.copies_to_make:
            self.make_copies(id(root_of(tracer)))
        real, base = tracer._real, tracer._base
        # A view and its base are locked apart from each other.
        is_open = base is not None and _is_writable(real) and _is_writable(base._real)
        if is_open and type(view := tracer._signature.op) is Transpose:
            self.assign(base, Transpose(inverse_axes(view.axes))(self.lift(value)))
            return
        if (value.shape, value.dtype) != (tracer.shape, tracer.dtype):
            raise ValueError(f"cannot overwrite {tracer.dtype}{tracer.shape} with another type")
        if tracer._base is not None and partial_writes.write_to_view(self, tracer, value):
            return
        if tracer._base is not None or not _is_writable(real) or self._initializes(tracer, value):
            self._write_through(tracer, value)
            return
        index = self.index_of(value)
        if real is not None:
            self.index_of(tracer)
        self.overwrite(tracer, index)
        if tracer._shared and id(real) not in self.trusted:
            self.flush(Obstacle.SHARED_WRITE)

    def set_item(self, array: Tracer, key: Any, value: Any) -> None:
        partial_writes.set_item(self, self.lift(array), key, value)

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
        trusted, self.trusted = self.trusted, set()
        for source in self.sources if trusted else ():
            source.keep_content()
        if any(tracer._shared for tracer in self.written.values()):
            self.flush(Obstacle.SHARED_WRITE)

    def settle(self, tracer: Tracer, obstacle: Obstacle, keeps: bool) -> None:
        root = root_of(tracer)
        if self.closed or self.thread != threading.get_ident():
            return
        if self.plain:
            self.catch_up()
            self._unmade_views.make_those_of(tracer)
            return
        self.keep_python(obstacle)
        self.breaks += 1
        if self.copies_to_make:
            self.make_copies(id(root))
            root = root_of(tracer)
        unguarded = keeps and state_of(root) is State.INPUT and not root._shared
        if state_of(root) is State.PENDING or id(root) in self.written or unguarded:
            self.flush(obstacle)
        self.distrust()  # After the run, which leaves it nothing to keep copies of.
        if keeps:
            root._shared = True
            self.lifted[id(root._real)] = root
            self._unmade_views.make_those_of(tracer)

    def for_other_thread(self, tracer: Tracer) -> Tracer | None:
        """Compute a value on the side, if a thread other than the call's own has met its tracer."""
        state = vars(self).copy()  # The call may end at any moment.
        if not state or state["thread"] == threading.get_ident():
            return None
        with state["running"]:
            root, views = tracer, []
            while root._base is not None:
                views.append(root._signature.op)
                root = root._base
            if self.closed or (root._real is not None and id(root) not in self.written):
                return None
            array = self.peek(max(root._index, root._last_index), {})
            for view in reversed(views):
                array = view_of(view, array)
            aside = self.of_real(array, shared=True)
            aside._acts_as = tracer._acts_as
            if root._real is None:  # That thread may put it on the tape. State is merely shared.
                self.stop_tracing(Obstacle.THREADS)
            return aside

    def strides_of(self, array: Array) -> tuple[int, ...]:
        return (laid_out(array) if type(array) is Tracer else array).strides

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
            self.breaks += 1
            for key in list(self.copies_to_make):
                self.make_copies(key)
        outputs = [tracer for reference in self.pending if (tracer := reference()) is not None]
        results: list[Array] = []
        with self.running:
            self.waiting = outputs
            if outputs or self.written or self.has_effects:
                with self.unwatched(), self._on_its_gpu():
                    inputs = [source.array() for source in self.sources]
                    results = self._run(self.trace(outputs), inputs, graph_break)
                    if self.gpu is not None:
                        given, results = results, self.gpu.placed(results, outputs)
                        if any(map(operator.is_not, given, results)):
                            self.keep_python(Obstacle.SEVERAL_DEVICES)
            self.deliver(results)
        return outputs

    def deliver(self, results: list[Array]) -> None:
        """Give the waiting tracers their values, and start a new trace."""
        for tracer, result in zip(self.waiting, results, strict=True):
            tracer._real, tracer._index = result, -1
            if not isinstance(result, np.ndarray):
                tracer._acts_as = type(result)
        for source in self.sources:
            source.tracer._input, source.tracer._index = None, -1
        self._restart()

    def forget(self) -> None:
        """End the recording. Its cycles, or a tracer that survives, would keep its arrays held."""
        with vars(self).get("running") or threading.RLock():  # Another thread may be reading.
            for source in vars(self).get("sources", ()):
                source.tracer._input = None
            vars(self).clear()


def is_liftable(value: Any) -> bool:
    """Tell whether this is an array of an exact type and a dtype that kernels take."""
    is_exact = type(value) is np.ndarray or (type(value) is not Tracer and is_gpu_array(value))
    return is_exact and is_traced_dtype(value.dtype)


def _is_writable(array: Array) -> bool:
    return array is None or getattr(array.flags, "writeable", True)
