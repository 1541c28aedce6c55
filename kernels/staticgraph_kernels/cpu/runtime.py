"""What a process has one of: the native routines, the worker team and the pool of arenas."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from staticgraph_kernels import system
from staticgraph_kernels.cache import DiskCache
from staticgraph_kernels.cpu.host import MAX_THREADS, architecture, is_arm, is_x86
from staticgraph_kernels.cpu.jit import Library, compiled
from staticgraph_kernels.cpu.native import (
    CONTIGUOUS_AND_ALIGNED,
    PYTHON_SYMBOLS,
    WRITEABLE,
    YIELD,
    Arena,
    ArrayFields,
    Mailbox,
    Shared,
    emit_runtime,
)

_POINTER, _WORD = ctypes.c_void_p, ctypes.c_int64
_METH_FASTCALL = 0x80
_PAGE = 4096


@functools.cache
def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _immortal(value: Any) -> Any:
    """Workers outlive the interpreter's own clean-up, so what they touch must too."""
    _python_function("Py_IncRef", None, ctypes.py_object)(value)
    return value


def aligned_bytes(size: int) -> np.ndarray:
    raw = np.empty(size + _PAGE, np.uint8)
    start = -raw.ctypes.data % _PAGE
    return raw[start : start + size]


def _words(count: int) -> np.ndarray:
    words = aligned_bytes(8 * count).view(np.int64)
    words[:] = 0
    return _immortal(words)


def _reads_truly(fields: ArrayFields, array: np.ndarray) -> bool:
    def read(type_: Any, owner: Any, offset: int) -> Any:
        return type_.from_address(id(owner) + offset).value

    dtype, flags = array.dtype, read(ctypes.c_int, array, fields.flags)
    is_dense, sizes = array.flags.c_contiguous and array.flags.aligned, _WORD * array.ndim
    return (
        read(_WORD, array, fields.type) == id(np.ndarray)
        and read(_WORD, array, fields.data) == array.ctypes.data
        and read(ctypes.c_int, array, fields.rank) == array.ndim
        and read(_WORD, array, fields.dtype) == id(dtype)
        and flags == array.flags.num
        and bool(flags & WRITEABLE) == array.flags.writeable
        and (flags & CONTIGUOUS_AND_ALIGNED == CONTIGUOUS_AND_ALIGNED) == is_dense
        and read(ctypes.c_char, dtype, fields.char) == dtype.char.encode()
        and bool(read(_WORD, dtype, fields.metadata)) == (dtype.metadata is not None)
        and (read(ctypes.c_char, dtype, fields.byte_order) != b">") == dtype.isnative
        and read(_WORD, dtype, fields.itemsize) == dtype.itemsize
        # This pointer is followed last, once the fields on both sides of it have been found.
        and tuple(sizes.from_address(read(_WORD, array, fields.shape))) == array.shape
    )


def checked_array_fields() -> ArrayFields:
    """Return the offsets that native code reads, once each has been tried on arrays."""
    fields = ArrayFields.of_this_interpreter()
    probes = (
        np.zeros((3, 5), np.float32),
        np.zeros(2, np.dtype(np.int64, metadata={"probe": True})),
        np.zeros((2, 7, 4), ">i2").T,
        np.frombuffer(bytes(48), np.complex128),
        np.zeros(49, np.uint8)[1:].view(np.uint32),
    )
    if not all(_reads_truly(fields, probe) for probe in probes):
        raise RuntimeError(
            f"NumPy {np.__version__} on Python {platform.python_version()} lays arrays out in an "
            "unknown way"
        )
    return fields


@functools.cache
def obstacle() -> str | None:
    """Say why the vector code and the native routines cannot run here, if they cannot."""
    if not is_x86() and not is_arm():
        return f"there is no vector code for {architecture()}"
    try:
        checked_array_fields()
    except RuntimeError as error:
        return str(error)
    return None


class Runtime:
    def __init__(self) -> None:
        fields = checked_array_fields()
        code = compiled((fields, PYTHON_SYMBOLS), lambda: emit_runtime(fields), DiskCache())
        self._library = _immortal(Library([code]))
        signature = ctypes.CFUNCTYPE(
            ctypes.c_int, _POINTER, _POINTER, _WORD, _WORD, _POINTER, ctypes.c_bool
        )
        self.walk = signature(self._library.address("staticgraph_walk"))
        self._claim = ctypes.PYFUNCTYPE(_WORD, _POINTER)(self._library.address("staticgraph_claim"))
        self._release = ctypes.PYFUNCTYPE(None, _POINTER)(
            self._library.address("staticgraph_release")
        )
        self._name = _immortal(ctypes.create_string_buffer(b"run"))
        self._method = _words(4)
        entry = self._library.address("staticgraph_entry")
        self._method[:3] = ctypes.addressof(self._name), entry, _METH_FASTCALL

        self._mailboxes = _words(MAX_THREADS * Mailbox.WORDS).reshape(MAX_THREADS, -1)
        self.shared = _words(Shared.WORDS)
        self.shared[Shared.MAILBOXES] = self._mailboxes.ctypes.data
        self.shared[Shared.NDARRAY] = id(np.ndarray)
        self._arenas = self.shared[Shared.ARENAS :].reshape(Shared.ARENA_COUNT, Arena.WORDS)
        self._busy = [arena[Arena.BUSY :].ctypes.data for arena in self._arenas]
        self._memory: dict[int, np.ndarray] = {}
        self.needs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """The arena bytes of each live program."""
        self._lock = threading.RLock()
        self._team_size = self._wanted_size = 1
        system.at_fork(after_in_child=self._forget_threads)

    def builtin(self, header: np.ndarray, otherwise: Callable[..., None], *kept: Any) -> Any:
        """Return a Python builtin that runs the program that `header` describes."""
        py_object = ctypes.py_object
        new = _python_function("PyCFunction_NewEx", py_object, _POINTER, py_object, _POINTER)
        return new(self._method.ctypes.data, (header, otherwise, None, *kept), None)

    @contextlib.contextmanager
    def diverted(self) -> Iterator[None]:
        """Within this block, every builtin hands its calls to its `otherwise`."""
        with self._lock:
            self.shared[Shared.DIVERTED] += 1
        try:
            yield
        finally:
            with self._lock:
                self.shared[Shared.DIVERTED] -= 1

    def grow_team(self, size: int = 1) -> None:
        """Start workers until there are `size` threads, the caller included."""
        with self._lock:
            self._wanted_size = max(self._wanted_size, size)
            while self._team_size < self._wanted_size:
                lock = _python_function("PyThread_allocate_lock", _POINTER)()
                _python_function("PyThread_acquire_lock", ctypes.c_int, _POINTER, ctypes.c_int)(
                    lock, 1
                )
                mailbox = self._mailboxes[self._team_size]
                mailbox[Mailbox.LOCK], mailbox[Mailbox.PART] = lock, self._team_size
                # If the thread cannot start, the caller runs its parts.
                start = _python_function("PyThread_start_new_thread", _WORD, _POINTER, _POINTER)
                start(self._library.address("staticgraph_worker"), mailbox.ctypes.data)
                self._team_size += 1

    def _forget_threads(self) -> None:
        """After a fork. With no arena, the next call comes through Python and regrows the team."""
        self._lock = threading.RLock()
        self._mailboxes[:] = self._arenas[:] = self.shared[Shared.TEAM_BUSY] = 0
        self._memory.clear()
        self._team_size = 1

    @contextlib.contextmanager
    def arena(self, size: int) -> Iterator[np.ndarray]:
        """Lend an arena, and leave it in the pool for native calls to find.

        Schedules share arenas, one for each call in progress, so memory follows the largest.
        """
        self.grow_team()
        number = next((n for n, busy in enumerate(self._busy) if self._claim(busy)), None)
        if number is None:
            yield aligned_bytes(size)
            return
        try:
            held = self._arenas[number, Arena.BYTES]
            if held < size or number not in self._memory:
                self._empty(number)
                memory = self._memory[number] = aligned_bytes(size)
                self._arenas[number, Arena.ADDRESS :] = memory.ctypes.data, size
            yield self._memory[number]
        finally:
            self._release(self._busy[number])

    def _empty(self, number: int) -> None:
        self._arenas[number, Arena.BYTES] = 0
        self._memory.pop(number, None)

    def release_oversized_arenas(self) -> None:
        """Free idle arenas that are far larger than any live program needs."""
        with self._lock:
            largest = max(self.needs.values(), default=0)
            for number, memory in self._memory.copy().items():
                oversized = memory.size > 2 * largest + (1 << 20)
                if oversized and self._claim(self._busy[number]):
                    self._empty(number)
                    self._release(self._busy[number])


_runtime: Runtime | None = None
_creating = threading.Lock()


def _portable() -> Any:
    from staticgraph_kernels.cpu.portable import PortableRuntime

    return PortableRuntime(aligned_bytes)


def runtime() -> Runtime:
    global _runtime
    if _runtime is not None:  # Then a lock that a fork left taken does no harm.
        return _runtime
    with _creating:
        if _runtime is None:
            for name in PYTHON_SYMBOLS:
                llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), _POINTER).value)
            llvm.add_symbol(YIELD, system.yield_function())
            _runtime = Runtime() if obstacle() is None else _portable()
        return _runtime
