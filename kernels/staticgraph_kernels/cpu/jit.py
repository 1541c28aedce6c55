"""From descriptions to object code, and from object code to addresses."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from staticgraph_kernels.cache import DiskCache, key_for
from staticgraph_kernels.cpu.contract import emit_contract
from staticgraph_kernels.cpu.frame import SYMBOL, KernelText
from staticgraph_kernels.cpu.host import Cpu, cpu_model, is_x86
from staticgraph_kernels.cpu.library import emit_check, emit_cumulative, emit_scatter_add
from staticgraph_kernels.cpu.loops import emit_loops
from staticgraph_kernels.cpu.mpi import emit_allreduce
from staticgraph_kernels.cpu.packing import Transposition
from staticgraph_kernels.description import (
    Allreduce,
    Check,
    Contract,
    Cumulative,
    Kernel,
    ScatterAdd,
    itemsize,
)

_HEADER = struct.Struct("<qq")


class Compiled(NamedTuple):
    symbol: str
    code: bytes
    parts: int
    scratch_bytes: int


def text_of(kernel: Kernel | Allreduce, cpu: Cpu) -> KernelText:
    if isinstance(kernel, Contract):
        return emit_contract(kernel, cpu)
    if isinstance(kernel, Cumulative):
        return emit_cumulative(kernel, cpu)
    if isinstance(kernel, ScatterAdd):
        return emit_scatter_add(kernel, cpu)
    if isinstance(kernel, Allreduce):
        return emit_allreduce(kernel)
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


_machine = functools.cache(new_machine)


def optimized(text: str) -> Any:
    """Parse and tidy a module. The text is already vectorised, so few passes have work to do."""
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = _machine().triple, str(_machine().target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options(0)))
    return module


def compiled(identity: object, emit: Callable[[], KernelText], cache: DiskCache) -> Compiled:
    """Return the object code for `identity`, calling `emit` only if it is not on disk."""
    key = key_for(identity, llvm.get_process_triple(), cpu_model())
    symbol, entry = f"kernel_{key}", cache.read(key)
    if entry is None:
        source = emit()
        code = _machine().emit_object(optimized(source.text.replace(SYMBOL, symbol)))
        entry = _HEADER.pack(source.parts, source.scratch_bytes) + code
        cache.write(key, entry)
    return Compiled(symbol, entry[_HEADER.size :], *_HEADER.unpack_from(entry))


def compile_kernels(kernels: Iterable[Kernel], cpu: Cpu) -> dict[Any, Compiled]:
    """Return the code of each kernel, and of the routines that they call."""
    cache = DiskCache()
    code: dict[Any, Compiled] = {
        kernel: compiled((kernel, cpu), functools.partial(text_of, kernel, cpu), cache)
        for kernel in dict.fromkeys(kernels)
    }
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
