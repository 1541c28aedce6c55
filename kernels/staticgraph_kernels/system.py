"""All that differs between Linux, macOS and Windows. No other module names what one of them lacks.

It imports only the standard library, so that eager mode can use it too.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import math
import os
import platform
import stat
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

IS_WINDOWS, IS_MACOS = sys.platform == "win32", sys.platform == "darwin"

# Libraries

CUDA_DRIVER = "nvcuda.dll" if IS_WINDOWS else "libcuda.so.1"


@functools.cache
def _kernel32() -> Any:
    library = ctypes.WinDLL("kernel32", use_last_error=True)  # type: ignore[attr-defined]
    library.OpenProcess.restype = library.GetModuleHandleW.restype = ctypes.c_void_p
    return library


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if IS_WINDOWS else None)


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def is_c_function(name: str) -> bool:
    """Tell whether every process has a function of this name."""
    return hasattr(_c_library(), name)


def yield_function() -> int:
    """Return the address of `int f(void)`, which offers the core to another thread."""
    if IS_WINDOWS:
        return _address(_kernel32(), "SwitchToThread")
    return _address(_c_library(), "sched_yield")


def mpi_function(extension: str, name: str) -> int:
    """Return the address of a function of the MPI library that an extension module has loaded."""
    if IS_WINDOWS:  # There a module does not answer for the libraries that it uses.
        extension = next(filter(_kernel32().GetModuleHandleW, ("msmpi.dll", "impi.dll")), extension)
    return _address(ctypes.CDLL(extension), name)


# Cores


def _sysctl(name: str) -> int:
    """Return 0 if macOS has no such number."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    places = ctypes.byref(value), ctypes.byref(size)
    _c_library().sysctlbyname(name.encode(), *places, None, ctypes.c_size_t(0))
    return value.value


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    # A kernel's parts are equal, so the others would wait for Apple's efficiency cores.
    fastest = _sysctl("hw.perflevel0.logicalcpu") if IS_MACOS else 0
    return set(range(fastest or os.cpu_count() or 1))


def l2_bytes() -> int:
    """Return how much L2 cache a core can count on, or 0 if the system does not say."""
    if IS_MACOS:  # Cores share theirs.
        return min(_sysctl("hw.l2cachesize"), 2 << 20)
    if IS_WINDOWS:
        record, cache = struct.Struct("8xi4xB3xI8x"), 2  # SYSTEM_LOGICAL_PROCESSOR_INFORMATION
        buffer = ctypes.create_string_buffer(1024 * record.size)
        size = ctypes.c_uint32(len(buffer))
        _kernel32().GetLogicalProcessorInformation(buffer, ctypes.byref(size))
        records = record.iter_unpack(buffer.raw)
        return next((size for kind, level, size in records if (kind, level) == (cache, 2)), 0)
    with contextlib.suppress(OSError, ValueError):
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip()
        return int(text[:-1]) << {"K": 10, "M": 20}.get(text[-1], 0)
    return 0


def _quota_in(folder: Path, *files: str) -> float:
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
        if quota > 0:
            return quota / period
    return math.inf


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float:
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


# Processes


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there are forks."""
    if not IS_WINDOWS:
        os.register_at_fork(**hooks)


def process_space() -> str:
    """Name the processes whose numbers mean what ours does: a machine's, or a container's."""
    numbering = "" if IS_WINDOWS else os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    return f"{platform.node()} {numbering}"


def has_ended(process: int) -> bool:
    """Tell whether it is certain that no process has this number."""
    if IS_WINDOWS:  # There signal 0 is Ctrl-C.
        synchronize, invalid_parameter = 0x100000, 87
        if not (handle := ctypes.c_void_p(_kernel32().OpenProcess(synchronize, False, process))):
            return ctypes.get_last_error() == invalid_parameter  # type: ignore[attr-defined]
        is_signalled = _kernel32().WaitForSingleObject(handle, 0) == 0
        _kernel32().CloseHandle(handle)
        return is_signalled
    try:
        os.kill(process, 0)  # Signal 0 only asks.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


# Files


def is_private(path: Path, status: os.stat_result) -> bool:
    """Tell whether only this user can write to a file or folder."""
    if IS_WINDOWS:  # Modes mean nothing there, and a profile is closed to other users.
        return path.resolve().is_relative_to(Path.home().resolve())
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def is_writable(path: str | os.PathLike[str]) -> bool:
    return os.access(path, os.W_OK, effective_ids=not IS_WINDOWS)


def refusal_in(folder: str) -> int:
    """Return the `errno` that explains why a file in this folder is not writable."""
    is_read_only = not IS_WINDOWS and os.statvfs(folder).f_flag & os.ST_RDONLY
    return errno.EROFS if is_read_only else errno.EACCES


def copy_owner(status: os.stat_result, path: str) -> None:
    """Shares and mounted buckets refuse this, and only root can give a file away."""
    for owner, group in () if IS_WINDOWS else ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(path, owner, group)


def wait_for_disk(path: str) -> None:
    descriptor = os.open(path, os.O_RDWR if IS_WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if IS_MACOS:  # There `fsync` leaves the data in the drive's cache.
            import fcntl

            with contextlib.suppress(OSError):  # Not every file system can.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined]
    finally:
        os.close(descriptor)


def replace(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """`os.replace`. Windows refuses while either file is open, as in a virus scanner, so wait."""
    for pause in (0.01 * 2**n for n in range(8 * IS_WINDOWS)):
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(pause)
    os.replace(source, target)
