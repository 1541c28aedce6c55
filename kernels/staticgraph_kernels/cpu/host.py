"""The machine that kernels are made for."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import platform
import subprocess
from pathlib import Path
from typing import NamedTuple

MAX_THREADS = 256


class Cpu(NamedTuple):
    """All that shapes a kernel's code, besides its description."""

    vector_bytes: int
    registers: int
    l2_bytes: int
    threads: int

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize

    @property
    def has_free_masks(self) -> bool:
        """Tell whether a masked load or store is as quick as a whole one, as with AVX-512."""
        return self.vector_bytes == 64


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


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
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        if platform.system() == "Darwin":  # Cores share theirs, so one may count on a part.
            reply = subprocess.run(["sysctl", "-n", "hw.l2cachesize"], capture_output=True)
            return min(int(reply.stdout), 2 << 20)
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip()
        return min(max(int(size[:-1]) << {"K": 10, "M": 20}.get(size[-1], 0), 256 << 10), 4 << 20)
    return 512 << 10


def _quota_in(folder: Path, *files: str) -> float:
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
        if quota > 0:
            return quota / period
    return math.inf


@functools.cache
def _cpu_quota(root: Path = Path("/")) -> float:
    """Return how many cores' worth of time the process's cgroup and those above it allow."""
    groups = {Path()}
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    top = root / "sys/fs/cgroup"
    unified = [_quota_in(top / group, "cpu.max") for group in groups]
    older = [_quota_in(top / "cpu" / x, "cpu.cfs_quota_us", "cpu.cfs_period_us") for x in groups]
    return min(*unified, *older)


def _openmp_limit() -> float:
    """Launchers set this for each worker. It may list nested levels, and others judge its form."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(outermost) if outermost.isdecimal() and int(outermost) else math.inf


def allowed_cores() -> set[int]:
    affinity = getattr(os, "sched_getaffinity", None)
    return affinity(0) if affinity else set(range(os.cpu_count() or 1))


_sharers: list[set[int]] = []


def share_cores(others: list[set[int]]) -> None:
    """Leave their part to this host's other processes, given the cores allowed to each."""
    _sharers[:] = others


def usable_cores() -> int:
    mine = allowed_cores()
    cores = len(mine) / (1 + sum(not mine.isdisjoint(theirs) for theirs in _sharers))
    return max(1, int(min(cores, _cpu_quota() / (1 + len(_sharers)), _openmp_limit(), MAX_THREADS)))


def _setting(name: str, allowed: range | tuple[int, ...], advice: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not text.isdecimal() or int(text) not in allowed:
        raise ValueError(f"{name} is {text!r}; set it to {advice}, or unset it")
    return int(text)


def current_cpu() -> Cpu:
    """Describe the host, as `STATICGRAPH_LANES` and `STATICGRAPH_NUM_THREADS` amend it."""
    native = 16 if has_feature("avx512f") else 8 if has_feature("avx") else 4
    lanes = _setting("STATICGRAPH_LANES", (4, 8, 16), "4, 8 or 16") or native
    threads = _setting(
        "STATICGRAPH_NUM_THREADS", range(1, MAX_THREADS + 1), f"a number from 1 to {MAX_THREADS}"
    )
    registers = 32 if lanes == 16 or not is_x86() else 16
    return Cpu(4 * lanes, registers, _l2_bytes(), threads or usable_cores())
