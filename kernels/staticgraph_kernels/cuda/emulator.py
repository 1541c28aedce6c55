"""A GPU on the host, for tests: the same kernels, with each thread as a coroutine.

A thread runs until it reaches a barrier, so one that is missing gives a wrong result. Blocks run
last to first, threads in alternating order, and memory that nothing has written holds NaN.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from staticgraph_kernels.cache import DiskCache, key_for
from staticgraph_kernels.cpu.host import cpu_model
from staticgraph_kernels.cpu.jit import Compiled, Library, new_machine
from staticgraph_kernels.cpu.runtime import aligned_bytes
from staticgraph_kernels.cuda.blas import GemmCall, Matrix
from staticgraph_kernels.cuda.device import Command
from staticgraph_kernels.cuda.launch import Launch, Part, emit_launch, grid_size
from staticgraph_kernels.cuda.thread import THREADS, WARP, Gpu, Thread
from staticgraph_kernels.llvm import Function, Vector, module_text

_POISON = 0xFF
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)


class _HostThread(Thread):
    index, launch_block, shared_start = "%index", "%block", "%shared"

    def __init__(self, gpu: Gpu) -> None:
        parameters = "ptr %words, i64 %block, i64 %index, ptr %shared, ptr %board, ptr %faults"
        super().__init__(f"internal ptr @thread({parameters}) presplitcoroutine nounwind", gpu)
        token = self.call("token", "llvm.coro.id", "i32 64", *["ptr null"] * 3)
        # Windows has no `aligned_alloc`. The address to free lies just before the frame.
        size = self.affine([(self.call("i64", "llvm.coro.size.i64"), 1)], 64)
        memory = self.call("ptr", "malloc", f"i64 {size}")
        beyond = self.advance(memory, "u1", 64)
        frame = self.call("ptr", "llvm.ptrmask.p0.i64", f"ptr {beyond}", "i64 -64")
        self.do(f"store ptr {memory}, ptr {self.advance(frame, 'i8', -1)}")
        self.handle = self.call("ptr", "llvm.coro.begin", f"token {token}", f"ptr {frame}")

    def end(self) -> None:
        self._suspend(final=True)
        self.do("unreachable")
        self._start("suspended")
        result = "void" if llvm.llvm_version_info[0] >= 22 else "i1"
        self.call(result, "llvm.coro.end", f"ptr {self.handle}", "i1 false", "token none")
        self.do(f"ret ptr {self.handle}")

    def _suspend(self, final: bool = False) -> None:
        state = self.call("i8", "llvm.coro.suspend", "token none", f"i1 {int(final)}")
        resumed = self._fresh()
        self.do(f"switch i8 {state}, label %suspended [i8 0, label %{resumed}]")
        self._start(resumed)

    def word(self, number: int) -> str:
        return self.let(f"load i64, ptr {self.advance('%words', 'i8', number)}")

    def pointer(self, address: str) -> str:
        return self.let(f"inttoptr i64 {address} to ptr")

    def barrier(self) -> None:
        self._suspend()

    def _post(self, bits: str) -> None:
        self._suspend()  # Until everyone has read the last round.
        self.do(f"store i32 {bits}, ptr {self.advance('%board', 'i4', self.index)}")
        self._suspend()

    def exchange(self, bits: str, mask: int) -> str:
        self._post(bits)
        other = self.let(f"xor i64 {self.index}, {mask}")
        return self.let(f"load i32, ptr {self.advance('%board', 'i4', other)}")

    def ballot(self, condition: str) -> str:
        self._post(self.let(f"zext i1 {condition} to i32"))
        first = self.let(f"and i64 {self.index}, {-WARP}")
        votes = self.load(self.advance("%board", "i4", first), "i4", WARP)
        bits = self.let(f"trunc {votes} to <{WARP} x i1>")
        return self.let(f"bitcast <{WARP} x i1> {bits} to i32")

    def _check_alignment(self, pointer: str) -> None:
        """A GPU faults where the host would forgive."""
        if self.alignments.get(pointer, 1) > 1:
            address = self.let(f"ptrtoint ptr {pointer} to i64")
            excess = self.let(f"and i64 {address}, {self.alignments[pointer] - 1}")
            _note_fault(self, "%faults", excess)

    def load(self, pointer: str, dtype: str, lanes: int) -> Vector:
        if lanes > 1:
            self._check_alignment(pointer)
        return Function.load(self, pointer, dtype, lanes)

    def store(self, pointer: str, value: Vector) -> None:
        if value.lanes > 1:
            self._check_alignment(pointer)
        Function.store(self, pointer, value)


def _note_fault(function: Function, faults: str, bits: str) -> None:
    earlier = function.let(f"load i64, ptr {faults}")
    function.do(f"store i64 {function.let(f'or i64 {earlier}, {bits}')}, ptr {faults}")


def _grid(symbol: str, shared_bytes: int) -> Function:
    """`i64 (words, blocks)`, which returns 0 unless a kernel broke one of a GPU's rules."""
    grid = Function(f"i64 @{symbol}(ptr %words, i64 %blocks) nounwind")
    shared, board = grid.variable(f"[{shared_bytes} x i8]"), grid.variable(f"[{THREADS} x i32]")
    handles, ended, faults = map(grid.variable, (f"[{THREADS} x ptr]", "i64", "i64"))
    grid.do(f"store i64 0, ptr {faults}")

    def each_thread(backwards: str) -> Any:
        with grid.loop(0, THREADS) as turn:
            index = grid.let(f"xor i64 {turn}, {backwards}")
            yield index, grid.advance(handles, "i8", index)

    threads = contextlib.contextmanager(each_thread)
    with grid.loop(0, "%blocks") as turn:
        block = grid.affine([("%blocks", 1), (turn, -1)], -1)
        order = str(grid.affine([(grid.divide(block, 2)[1], THREADS - 1)]))
        fill = f"ptr {shared}", f"i8 {_POISON}", f"i64 {shared_bytes}", "i1 0"
        grid.call("void", "llvm.memset.p0.i64", *fill)
        with threads(order) as (index, slot):
            places = f"i64 {block}", f"i64 {index}", *(f"ptr {p}" for p in (shared, board, faults))
            grid.do(f"store ptr {grid.call('ptr', 'thread', 'ptr %words', *places)}, ptr {slot}")
        with grid.forever() as done:
            grid.do(f"store i64 0, ptr {ended}")
            with threads(order) as (_, slot):
                over = grid.call("i1", "llvm.coro.done", "ptr " + grid.let(f"load ptr, ptr {slot}"))
                ones = grid.let(f"zext i1 {over} to i64"), grid.let(f"load i64, ptr {ended}")
                grid.do(f"store i64 {grid.affine((one, 1) for one in ones)}, ptr {ended}")
            count = grid.let(f"load i64, ptr {ended}")
            _note_fault(grid, faults, str(grid.divide(count, THREADS)[1]))
            grid.leave_if(grid.compare("ne", count, 0), done)
            with threads(order) as (_, slot):
                grid.call("void", "llvm.coro.resume", "ptr " + grid.let(f"load ptr, ptr {slot}"))
        with threads(order) as (_, slot):
            before = grid.advance(grid.let(f"load ptr, ptr {slot}"), "i8", -1)
            grid.call("void", "free", "ptr " + grid.let(f"load ptr, ptr {before}"))
    grid.do(f"ret i64 {grid.let(f'load i64, ptr {faults}')}")
    return grid


_machine = functools.cache(lambda: new_machine(optimization=0))


def _compile(parts: tuple[Part, ...], gpu: Gpu, cache: DiskCache) -> Compiled:
    key = key_for("emulated", parts, gpu, llvm.get_process_triple(), cpu_model())
    symbol, code = f"launch_{key}", cache.read(key)
    if code is None:
        thread, machine = _HostThread(gpu), _machine()
        emit_launch(thread, parts, gpu)
        thread.end()
        module = llvm.parse_assembly(module_text(thread, _grid(symbol, thread.shared_bytes)))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The default pipeline is what turns coroutines into plain functions.
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0))
        builder.getModulePassManager().run(module, builder)
        code = machine.emit_object(module)
        cache.write(key, code)
    return Compiled(symbol, code, 1, 0)


def _multiply(call: GemmCall) -> None:
    """Do what cuBLAS's manual says that it does with these arguments."""
    gemm = call.gemm
    dtype = np.dtype("f8" if gemm.precision == "float64" else "f4")

    def matrices(address: int, kind: Any, matrix: Matrix, rows: int, columns: int) -> np.ndarray:
        steps, size = (matrix.pitch, 1) if matrix.transposed else (1, matrix.pitch), kind.itemsize
        first = np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), kind)
        strides = [size * step for step in (matrix.batch_stride, *steps)]
        return np.lib.stride_tricks.as_strided(first, (gemm.batch, rows, columns), strides)

    def factor(address: int, *layout: Any) -> np.ndarray:
        if gemm.precision != "bfloat16":
            return matrices(address, dtype, *layout)
        return (matrices(address, np.dtype("u2"), *layout).astype("u4") << 16).view(dtype)

    c, a, b = call.addresses
    with np.errstate(all="ignore"):
        product = factor(a, gemm.a, gemm.m, gemm.k) @ factor(b, gemm.b, gemm.k, gemm.n)
    matrices(c, dtype, Matrix(False, gemm.m, gemm.m * gemm.n), gemm.m, gemm.n)[...] = product


def _run(entry: Any, words: np.ndarray, blocks: int) -> None:
    if entry(words.ctypes.data, blocks):
        raise AssertionError(
            "a kernel used a misaligned vector, or some threads left a barrier out"
        )


class _Queue:
    def __init__(self, gpu: Gpu, arena_bytes: int, call_block: np.ndarray, checks: int) -> None:
        self._gpu, self._source = gpu, call_block
        self._memory = aligned_bytes(arena_bytes + call_block.size)
        self._memory[:] = _POISON
        self.arena, self._call = self._memory, self._memory[arena_bytes:]
        self.call_address = self._call.ctypes.data
        self.verdicts = np.zeros(checks, np.int64)
        self.verdict_address = self.verdicts.ctypes.data
        self.code_bytes = 0
        self._libraries: list[Library] = []

    def record(self, commands: Sequence[Command]) -> list[Callable[[], None]]:
        cache, launches = DiskCache(), [c for c in commands if isinstance(c, Launch)]
        code = {p: _compile(p, self._gpu, cache) for p in dict.fromkeys(c.parts for c in launches)}
        self._libraries.append(library := Library(code.values()))
        self.code_bytes += sum(len(piece.code) for piece in code.values())

        def action(command: Command) -> Callable[[], None]:
            if isinstance(command, GemmCall):
                return functools.partial(_multiply, command)
            entry = _Entry(library.address(code[command.parts].symbol))
            words = np.array(command.words, np.uint64)
            return functools.partial(_run, entry, words, grid_size(command.parts, self._gpu))

        return list(map(action, commands))

    def submit(self, recording: list[Callable[[], None]], upload: bool) -> None:
        if upload:
            self._call[:] = self._source
        with np.errstate(all="ignore"):
            for action in recording:
                action()

    def multiplier(self) -> Callable[[GemmCall], None]:
        return _multiply

    def replace_spare(self, size: int) -> np.ndarray:
        spare = aligned_bytes(size)
        spare[:] = _POISON
        return spare

    def is_idle(self) -> bool:
        return True


class Emulator:
    """NumPy arrays stand for the device's."""

    xp: ModuleType = np
    current = staticmethod(contextlib.nullcontext)
    to_host = staticmethod(np.asarray)

    def __init__(self, gpu: Gpu | None = None) -> None:
        self.gpu = gpu or Gpu(follows_cupy=False)

    def holds(self, array: Any) -> bool:
        return isinstance(array, np.ndarray)

    def address(self, array: Any) -> int:
        return array.ctypes.data

    def view(self, array: Any, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
        return np.ndarray(shape, dtype, array, offset, strides)

    def queue(self, arena_bytes: int, call_block: np.ndarray, checks: int) -> _Queue:
        return _Queue(self.gpu, arena_bytes, call_block, checks)
