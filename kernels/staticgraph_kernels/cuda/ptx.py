"""From a launch to PTX, which needs neither a GPU nor a driver."""

from __future__ import annotations

import functools
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from staticgraph_kernels.cache import DiskCache, key_for
from staticgraph_kernels.cuda.launch import Part, emit_launch, word_count
from staticgraph_kernels.cuda.thread import ALIGNMENT, THREADS, Gpu, Thread
from staticgraph_kernels.llvm import Vector, element_type, module_text

ENTRY = "staticgraph_launch"
_TRIPLE = "nvptx64-nvidia-cuda"
_KNOWN_CAPABILITIES = (60, 70, 75, 80, 90)  # A driver compiles PTX for any later GPU too.
_MATHS = "__nv_"
# CuPy builds all its kernels with -ftz=true. The flag says the same to libdevice.
_FLUSHING = '"denormal-fp-math-f32"="preserve-sign,preserve-sign"'
_FLAGS = '!llvm.module.flags = !{!0}\n!0 = !{i32 4, !"nvvm-reflect-ftz", i32 1}'
_WHOLE_TYPES = {"i4": "i", "u4": "ui", "i8": "ll", "u8": "ull"}


class _GpuThread(Thread):
    def __init__(self, words: int, gpu: Gpu) -> None:
        parameters = ", ".join(f"i64 %word{number}" for number in range(words))
        options = f'"nvvm.maxntid"="{THREADS}" "nvvm.minctasm"="2" {_FLUSHING}'
        super().__init__(
            f"ptx_kernel void @{ENTRY}({parameters}) convergent nounwind {options}", gpu
        )
        index, block = (
            self.call("i32", f"llvm.nvvm.read.ptx.sreg.{x}.x") for x in ("tid", "ctaid")
        )
        self.index = self.let(f"zext i32 {self.let(f'and i32 {index}, {THREADS - 1}')} to i64")
        self.launch_block = self.let(f"zext i32 {block} to i64")
        self.shared_start = self.let("addrspacecast ptr addrspace(3) @shared to ptr")

    def word(self, number: int) -> str:
        return f"%word{number}"

    def pointer(self, address: str) -> str:
        in_global = self.let(f"inttoptr i64 {address} to ptr addrspace(1)")
        return self.let(f"addrspacecast ptr addrspace(1) {in_global} to ptr")

    def await_earlier_launches(self) -> None:
        if self.gpu.overlaps_launches:
            for action in ("wait", "launch_dependents"):
                self.do(f'call void asm sideeffect "griddepcontrol.{action};", "~{{memory}}"()')

    def barrier(self) -> None:
        self.call("void", "llvm.nvvm.barrier0")

    def exchange(self, bits: str, mask: int) -> str:
        arguments = "i32 -1", f"i32 {bits}", f"i32 {mask}", "i32 31"
        return self.call("i32", "llvm.nvvm.shfl.sync.bfly.i32", *arguments)

    def ballot(self, condition: str) -> str:
        return self.call("i32", "llvm.nvvm.vote.ballot.sync", "i32 -1", f"i1 {condition}")

    def saturate(self, x: Vector, dtype: str) -> Vector:
        """With the instruction that NVRTC uses, so that NaN too gives what it does in CuPy."""
        name = f"llvm.nvvm.{'f' if x.dtype == 'f4' else 'd'}2{_WHOLE_TYPES[dtype]}.rz"
        lanes = [f"{element_type(x.dtype)} {self.lane(x, lane)}" for lane in range(x.lanes)]
        wholes = [self.call(element_type(dtype), name, lane) for lane in lanes]
        return self.join([self.from_scalar(whole, dtype) for whole in wholes])

    def library_call(self, name: str, *operands: Vector) -> Vector:
        dtype, lanes = operands[0].dtype, operands[0].lanes
        element, symbol = element_type(dtype), _MATHS + name + "f" * (dtype == "f4")
        calls = [[f"{element} {self.lane(x, lane)}" for x in operands] for lane in range(lanes)]
        return self.join([self.from_scalar(self.call(element, symbol, *c), dtype) for c in calls])


@functools.cache
def _machine(capability: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    known = max([_KNOWN_CAPABILITIES[0], *(c for c in _KNOWN_CAPABILITIES if c <= capability)])
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(f"sm_{known}", "+ptx80", 2)


def _toolkit_roots() -> Iterator[Path]:
    for folder in sys.path:
        yield from (Path(folder, "nvidia", wheel) for wheel in ("cu13", "cuda_nvcc"))
    yield from map(Path, filter(None, map(os.environ.get, ("CUDA_PATH", "CUDA_HOME"))))
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parent.parent
    yield from (Path(sys.prefix), *sorted(Path("/usr/local").glob("cuda*")))


def find_libdevice() -> Path | None:
    """Return NVIDIA's library of maths functions, from a wheel or a CUDA toolkit."""
    files = (root / "nvvm/libdevice/libdevice.10.bc" for root in _toolkit_roots())
    return next(filter(os.path.isfile, files), None)


@functools.cache
def _maths() -> bytes:
    """Return the few functions of libdevice that kernels call: linking all of it is slow."""
    file = find_libdevice()
    if file is None:
        raise RuntimeError(
            "powers, float remainders, sin, cos and erf need NVIDIA's libdevice on a GPU; install "
            'it with pip install ".[cuda13]" or ".[cuda12]", or set CUDA_PATH to a CUDA toolkit'
        )
    module = llvm.parse_bitcode(file.read_bytes())
    names = ("pow", "fmod", "sin", "cos", "erf")
    wanted = {_MATHS + name + suffix for name in names for suffix in ("", "f")}
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and not value.name.startswith("llvm."):
            value.linkage = "external" if value.name in wanted else "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(
        module, llvm.create_pass_builder(_machine(0), llvm.create_pipeline_tuning_options(0))
    )
    return module.as_bitcode()


def _emit(parts: tuple[Part, ...], gpu: Gpu) -> str:
    thread, machine = _GpuThread(word_count(parts), gpu), _machine(gpu.capability)
    emit_launch(thread, parts, gpu)
    thread.do("ret void")
    shared = f"[{max(thread.shared_bytes, 1)} x i8] undef, align {ALIGNMENT}"
    module = llvm.parse_assembly(
        f"@shared = internal addrspace(3) global {shared}\n{module_text(thread)}\n{_FLAGS}"
    )
    module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
    if any(name.startswith(_MATHS) for name in thread.declarations):
        maths = llvm.parse_bitcode(_maths())
        maths.triple, maths.data_layout = module.triple, module.data_layout
        module.link_in(maths)
        for function in module.functions:
            if function.name.startswith(_MATHS) and not function.is_declaration:
                function.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_assembly(module)


def ptx_of(parts: tuple[Part, ...], gpu: Gpu, cache: DiskCache | None = None) -> bytes:
    key = key_for(_TRIPLE, parts, gpu)
    ptx = cache and cache.read(key)
    if not ptx:
        ptx = _emit(parts, gpu).encode()
        if cache:
            cache.write(key, ptx)
    return ptx
