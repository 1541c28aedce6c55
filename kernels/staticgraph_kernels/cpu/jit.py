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
from staticgraph_kernels.cpu.packing import Transposition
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
    itemsize,
)

_HEADER = struct.Struct("<qq")
_MAX_THREADS = 8  # Parsing holds llvmlite's lock, so more would only wait.


class Compiled(NamedTuple):
    symbol: str
    code: bytes
    parts: int
    scratch_bytes: int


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
    keys = [key_for(identity, llvm.get_process_triple(), cpu_model()) for identity in emitters]
    symbols = {key: f"kernel_{key}" for key in keys}
    entries = {key: entry for key in keys if (entry := cache.read(key)) is not None}
    pairs = zip(keys, emitters.values(), strict=True)
    if sources := {key: emit() for key, emit in pairs if key not in entries}:
        texts = [source.text.replace(SYMBOL, symbols[key]) for key, source in sources.items()]
        codes = _object_codes(texts, min(threads, _MAX_THREADS))
        for (key, source), code in zip(sources.items(), codes, strict=True):
            entries[key] = _HEADER.pack(source.parts, source.scratch_bytes) + code
            cache.write(key, entries[key])
    return [
        Compiled(symbols[key], entries[key][_HEADER.size :], *_HEADER.unpack_from(entries[key]))
        for key in keys
    ]


def compiled(identity: Hashable, emit: Callable[[], KernelText], cache: DiskCache) -> Compiled:
    return compiled_all({identity: emit}, cache)[0]


def compile_kernels(kernels: Iterable[Kernel], cpu: Cpu) -> dict[Any, Compiled]:
    """Return the code of each kernel, and of the routines that they call."""
    cache, distinct = DiskCache(), dict.fromkeys(kernels)
    emitters = {(kernel, cpu): functools.partial(text_of, kernel, cpu) for kernel in distinct}
    code: dict[Any, Compiled] = dict(
        zip(distinct, compiled_all(emitters, cache, cpu.threads), strict=True)
    )
    for dtype in ("f4", "f8"):
        routine = Transposition(dtype, cpu.lanes(itemsize(dtype)))
        if any(routine.symbol.encode() in piece.code for piece in code.values()):
            code[routine] = compiled(routine, routine.emit, cache)._replace(symbol=routine.symbol)
    return code


class Library:
    """Object code in executable memory, which is freed with this object."""

    def __init__(self, objects: Iterable[Compiled]) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), new_machine())
        for piece in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(piece.code))
        self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        return self._engine.get_function_address(symbol)
