"""From descriptions to object code, and from object code to addresses."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from staticgraph_kernels.cache import DiskCache, key_for
from staticgraph_kernels.cpu.attention import emit_attention
from staticgraph_kernels.cpu.contract import emit_contract
from staticgraph_kernels.cpu.frame import SYMBOL, KernelText
from staticgraph_kernels.cpu.host import Cpu, cpu_model, is_x86
from staticgraph_kernels.cpu.library import (
    emit_callback,
    emit_check,
    emit_cumulative,
    emit_hash,
    emit_put,
    emit_scatter_add,
)
from staticgraph_kernels.cpu.loops import emit_loops
from staticgraph_kernels.cpu.mpi import emit_allreduce
from staticgraph_kernels.cpu.scatter import emit_scatter_map
from staticgraph_kernels.description import (
    Allreduce,
    Attention,
    Callback,
    Check,
    Contract,
    Cumulative,
    Hash,
    Kernel,
    Put,
    ScatterAdd,
    ScatterMap,
)

_HEADER = struct.Struct("<qqq")
_MAX_THREADS = 8  # Parsing holds llvmlite's lock, so more would only wait.


class Compiled(NamedTuple):
    symbol: str
    code: bytes
    parts: int
    scratch_bytes: int
    subroutines: tuple[Compiled, ...] = ()


class _Entry(NamedTuple):
    """What the cache holds for a symbol."""

    parts: int
    scratch_bytes: int
    calls: list[str]
    code: bytes

    def encode(self) -> bytes:
        calls = " ".join(self.calls).encode()
        return _HEADER.pack(self.parts, self.scratch_bytes, len(calls)) + calls + self.code

    @staticmethod
    def decode(stored: bytes | None) -> _Entry | None:
        if stored is None:
            return None
        (parts, scratch_bytes, length), rest = _HEADER.unpack_from(stored), stored[_HEADER.size :]
        return _Entry(parts, scratch_bytes, rest[:length].decode().split(), rest[length:])


def text_of(kernel: Kernel | ScatterMap | Attention | Callback | Allreduce, cpu: Cpu) -> KernelText:
    if isinstance(kernel, Contract):
        return emit_contract(kernel, cpu)
    if isinstance(kernel, Attention):
        return emit_attention(kernel, cpu)
    if isinstance(kernel, Cumulative):
        return emit_cumulative(kernel, cpu)
    if isinstance(kernel, ScatterAdd):
        return emit_scatter_add(kernel, cpu)
    if isinstance(kernel, ScatterMap):
        return emit_scatter_map(kernel, cpu)
    if isinstance(kernel, Put):
        return emit_put(kernel, cpu)
    if isinstance(kernel, Hash):
        return emit_hash(kernel)
    if isinstance(kernel, Allreduce):
        return emit_allreduce(kernel)
    if isinstance(kernel, Callback):
        return emit_callback(kernel)
    if isinstance(kernel, Check):
        return emit_check()
    return emit_loops(kernel, cpu)


def new_machine(optimization: int = 2) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = cpu_model()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if is_x86() else "default"
    return target.create_target_machine(
        name, features, optimization, relocation, "jitdefault", jit=True
    )


def optimized(text: str, machine: Any, context: Any = None) -> Any:
    """Parse and tidy a module. The text is already vectorised, so few passes have work to do."""
    module = llvm.parse_assembly(text, context)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
    return module


def _object_code(text: str, machine: Any) -> bytes:
    """Generate code outside llvmlite's lock, as LLVM allows with one's own context and machine."""
    emit, context = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn, llvm.create_context()
    try:
        with optimized(text, machine, context) as module, ffi.OutputString() as error:
            if not (buffer := emit(machine, module, 1, error)):
                raise RuntimeError(str(error))
    except BaseException:
        context.detach()  # The traceback may hold the module, which must not outlive it.
        raise
    context.close()
    start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
    code = ctypes.string_at(start, size)
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def _object_codes(texts: list[str], threads: int) -> list[bytes]:
    """Share out the modules, longest first. The caller works too, so that one needs no thread."""
    waiting: list[str | None] = [None] * threads + [*sorted(texts, key=len)]
    codes: dict[str, bytes] = {}

    def work() -> None:
        machine = new_machine()
        for text in iter(waiting.pop, None):
            codes[text] = _object_code(text, machine)

    helpers = [threading.Thread(target=work) for _ in range(min(threads, len(texts)) - 1)]
    try:
        for helper in helpers:
            helper.start()
        work()
    finally:
        del waiting[threads:]
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    return [codes[text] for text in texts]


def compiled_all(
    emitters: Mapping[Any, Callable[[], KernelText]], cache: DiskCache, threads: int = 1
) -> list[Compiled]:
    """Return the object code for each identity, calling its emitter only if it is not on disk."""
    triple, model = llvm.get_process_triple(), cpu_model()
    entries: dict[str, _Entry | None] = {}

    def is_stored(symbol: str) -> bool:
        if symbol not in entries:
            entries[symbol] = _Entry.decode(cache.read(key_for(symbol, triple, model)))
        return (entry := entries[symbol]) is not None and all(map(is_stored, entry.calls))

    symbols = [f"kernel_{key_for(identity)}" for identity in emitters]
    sources: dict[str, KernelText] = {}
    for symbol, emit in zip(symbols, emitters.values(), strict=True):
        if not is_stored(symbol):
            source = sources[symbol] = emit()
            called = source.subroutines.items()
            sources |= {name: KernelText(text) for name, text in called if not is_stored(name)}
    if sources:
        texts = [source.text.replace(SYMBOL, symbol) for symbol, source in sources.items()]
        codes = _object_codes(texts, min(threads, _MAX_THREADS))
        for (symbol, source), code in zip(sources.items(), codes, strict=True):
            entry = _Entry(source.parts, source.scratch_bytes, list(source.subroutines), code)
            entries[symbol] = entry
            cache.write(key_for(symbol, triple, model), entry.encode())

    def linked(symbol: str) -> Compiled:
        entry = entries[symbol]
        assert entry is not None
        calls = tuple(map(linked, entry.calls))
        return Compiled(symbol, entry.code, entry.parts, entry.scratch_bytes, calls)

    return list(map(linked, symbols))


def compiled(identity: Hashable, emit: Callable[[], KernelText], cache: DiskCache) -> Compiled:
    return compiled_all({identity: emit}, cache)[0]


def compile_kernels(kernels: Iterable[Kernel], cpu: Cpu) -> dict[Any, Compiled]:
    """Return the code of each kernel."""
    cache, distinct = DiskCache(), dict.fromkeys(kernels)
    emitters = {(kernel, cpu): functools.partial(text_of, kernel, cpu) for kernel in distinct}
    return dict(zip(distinct, compiled_all(emitters, cache, cpu.threads), strict=True))


class Library:
    """Object code in executable memory, which is freed with this object."""

    def __init__(self, objects: Iterable[Compiled]) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), new_machine())
        pieces = {x.symbol: x for piece in objects for x in (piece, *piece.subroutines)}
        self.code_bytes = sum(len(piece.code) for piece in pieces.values())
        for piece in pieces.values():
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(piece.code))
        self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        return self._engine.get_function_address(symbol)
