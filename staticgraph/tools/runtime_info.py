"""What staticgraph runs on, for bug reports."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Iterator

import numpy as np

from staticgraph._version import __version__
from staticgraph.devices.device import find_gpus
from staticgraph.support import settings
from staticgraph.support.arrays import loaded_cupy


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def facts() -> Iterator[tuple[str, str]]:
    yield "Platform", platform.platform()
    yield "Python", platform.python_version()
    yield "staticgraph", __version__
    yield "NumPy", np.__version__
    yield "llvmlite", _version("llvmlite")
    yield "numba", _version("numba")
    yield "mpi4py", _version("mpi4py")
    for part in (_cpu_facts(), _gpu_facts(), _backend_facts()):
        try:
            yield from part
        except ValueError as error:  # A mistyped setting is what a report is there to show.
            yield "Error", str(error)
    yield from settings.in_force()


def _cpu_facts() -> Iterator[tuple[str, str]]:
    from staticgraph_kernels.cpu import host

    target = host.current_cpu()
    yield "CPU", f"{host.cpu_model()[0]}, {8 * target.vector_bytes}-bit vectors"
    yield "Threads", str(target.threads)


def _backend_facts() -> Iterator[tuple[str, str]]:
    from staticgraph_kernels.cpu.runtime import obstacle

    if settings.emulates_cuda():
        yield "Backend", "cuda-host (CUDA kernels compiled for the CPU; slow, and for testing)"
    elif settings.backend() == "numba" or obstacle():
        yield "Backend", f"numba ({obstacle() or 'as STATICGRAPH_BACKEND asks'})"


def _gpu_facts() -> Iterator[tuple[str, str]]:
    count, obstacle = find_gpus()
    if not count:
        yield "GPU", f"none ({obstacle})"
        return
    cupy = loaded_cupy()
    yield "CuPy", cupy.__version__
    driver = cupy.cuda.runtime.driverGetVersion()
    yield "CUDA driver", f"{driver // 1000}.{driver % 1000 // 10}"
    for index in range(count):
        gpu = cupy.cuda.runtime.getDeviceProperties(index)
        memory = f"{gpu['totalGlobalMem'] / 2**30:.0f} GiB"
        yield f"GPU {index}", f"{gpu['name'].decode()}, sm_{gpu['major']}{gpu['minor']}, {memory}"
