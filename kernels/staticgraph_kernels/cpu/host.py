"""The machine that kernels are made for."""

from __future__ import annotations

import functools
import math
import os
from typing import NamedTuple

from staticgraph_kernels import system

MAX_THREADS = 256
PAIRS_ON_X86 = "llvm.x86.avx512bf16.dpbf16ps.512"
PAIRS_ON_ARM = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"


class Cpu(NamedTuple):
    """All that shapes a kernel's code, besides its description."""

    vector_bytes: int
    registers: int
    l2_bytes: int
    threads: int
    pair_instruction: str = ""
    """The intrinsic, if any, that adds to each float32 lane the products of two bfloat16 pairs."""

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize

    @property
    def has_free_masks(self) -> bool:
        """Tell whether a masked load or store is as quick as a whole one, as with AVX-512."""
        return self.vector_bytes == 64


@functools.cache
def architecture() -> str:
    """Return the process's, which under an emulator is not the machine's."""
    import llvmlite.binding as llvm

    return llvm.get_process_triple().partition("-")[0]


def is_x86() -> bool:
    return architecture() == "x86_64"


def is_arm() -> bool:
    return architecture() in ("aarch64", "arm64")


@functools.cache
def cpu_model() -> tuple[str, str]:
    """Return LLVM's name for the processor, and its features."""
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return llvm.get_host_cpu_name(), features


def has_feature(name: str) -> bool:
    return f"+{name}" in cpu_model()[1].split(",")


def converts_float16() -> bool:
    return has_feature("f16c") or not is_x86()


@functools.cache
def _l2_bytes() -> int:
    return min(max(system.l2_bytes() or 512 << 10, 256 << 10), 4 << 20)


def _openmp_limit() -> float:
    """Launchers set this for each worker. It may list nested levels, and others judge its form."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(outermost) if outermost.isdecimal() and int(outermost) else math.inf


_sharers: list[set[int]] = []


def share_cores(others: list[set[int]]) -> None:
    """Leave their part to this host's other processes, given the cores allowed to each."""
    _sharers[:] = others


def usable_cores() -> int:
    mine = system.allowed_cores()
    cores = len(mine) / (1 + sum(not mine.isdisjoint(theirs) for theirs in _sharers))
    quota = system.cpu_quota() / (1 + len(_sharers))
    return max(1, int(min(cores, quota, _openmp_limit(), MAX_THREADS)))


def _setting(name: str, allowed: range | tuple[int, ...], advice: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not text.isdecimal() or int(text) not in allowed:
        raise ValueError(f"{name} is {text!r}; set it to {advice}, or unset it")
    return int(text)


def _pair_instruction(lanes: int) -> str:
    if is_x86():
        return PAIRS_ON_X86 if lanes == 16 and has_feature("avx512bf16") else ""
    return PAIRS_ON_ARM if lanes == 4 and has_feature("bf16") else ""


def current_cpu() -> Cpu:
    """Describe the host, as `STATICGRAPH_LANES` and `STATICGRAPH_NUM_THREADS` amend it."""
    native = 16 if has_feature("avx512f") else 8 if has_feature("avx") else 4
    lanes = _setting("STATICGRAPH_LANES", (4, 8, 16), "4, 8 or 16") or native
    threads = _setting(
        "STATICGRAPH_NUM_THREADS", range(1, MAX_THREADS + 1), f"a number from 1 to {MAX_THREADS}"
    )
    registers = 32 if lanes == 16 or not is_x86() else 16
    return Cpu(
        4 * lanes, registers, _l2_bytes(), threads or usable_cores(), _pair_instruction(lanes)
    )
