"""One module knows the operating system. Its other branches run here against stand-ins."""

import ast
import ctypes
import errno
import os
import re
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import staticgraph as sg
from staticgraph.support.files import atomic_write, write_text
from staticgraph_kernels import system

ROOT = Path(__file__).parents[2]
# Before adding a name, see that Python's manual gives it the same meaning on all three systems.
EVERYWHERE = {
    "os": """O_CREAT O_EXCL O_WRONLY PathLike SEEK_END _exit close cpu_count curdir environ fsdecode
        fsencode fspath fstat getcwd getpid getppid linesep listdir makedirs mkdir open pardir path
        pathsep remove rmdir scandir sep stat stat_result strerror unlink urandom utime walk""",
    "signal": "SIGINT SIG_IGN default_int_handler getsignal signal valid_signals",
    "time": "monotonic perf_counter perf_counter_ns process_time sleep strftime time time_ns",
}
MODULES = {
    "fcntl",
    "grp",
    "mmap",
    "msvcrt",
    "pty",
    "pwd",
    "resource",
    "select",
    "termios",
    "winreg",
}
QUESTIONS = {
    "sys.platform",
    "platform.machine",
    "platform.system",
    "ctypes.WinDLL",
    "ctypes.c_long",
}
TEXT = re.compile(r"^/?(proc|sys|dev|tmp)/|\.(so(\.\d+)*|dll|dylib)$|^(fork|libc)$")


def unportable(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(ast.Name(module), name):
                pairs = [(module, name)]
            case ast.ImportFrom(module, names):
                pairs = [(module, alias.name) for alias in names]
            case ast.Import(names):
                pairs = [(alias.name, "") for alias in names]
            case ast.Call(ast.Attribute(attr="CDLL"), [ast.Constant()]):
                pairs = []
                yield ast.unparse(node)
            case ast.Constant(str(text)) if TEXT.search(text):
                pairs = []
                yield text
            case _:
                continue
        for module, name in pairs:
            is_unknown = name and name not in EVERYWHERE.get(module, name).split()
            is_import = not isinstance(node, ast.Attribute)
            if is_unknown or f"{module}.{name}" in QUESTIONS or (is_import and module in MODULES):
                yield f"{module}.{name}"


def test_no_other_module_names_what_a_system_lacks():
    paths = {*ROOT.glob("staticgraph/**/*.py"), *ROOT.glob("kernels/**/*.py")}
    paths.remove(ROOT / "kernels/staticgraph_kernels/system.py")
    paths |= {*ROOT.glob("examples/*.py")}
    assert [(path, x) for path in paths for x in unportable(path.read_bytes())] == []


@pytest.mark.parametrize(
    "line",
    [
        "os.geteuid()",
        "os.kill(1, 0)",
        "os.replace(a, b)",
        "from os import fork",
        "import fcntl",
        "from resource import getrusage",
        "signal.SIGKILL",
        "time.CLOCK_MONOTONIC",
        "sys.platform",
        "open('/proc/cpuinfo')",
        "ctypes.CDLL(None)",
        "name = 'libm.so.6'",
    ],
)
def test_such_a_name_is_found(line):
    assert list(unportable(line))


def test_a_process_has_ended_only_once_it_has():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        assert not system.has_ended(child.pid)
        child.communicate(b"\n")
    assert system.has_ended(child.pid)


def test_the_c_library_is_found():
    assert system.is_c_function("expf") and not system.is_c_function("NRT_Allocate")
    assert ctypes.CFUNCTYPE(ctypes.c_int)(system.yield_function())() in (0, 1)


def pretend(monkeypatch, name, *lacking):
    monkeypatch.setattr(system, "IS_WINDOWS", name == "windows")
    monkeypatch.setattr(system, "IS_MACOS", name == "macos")
    for attribute in ("sched_getaffinity", *lacking):
        monkeypatch.delattr(os, attribute, raising=False)


@pytest.fixture
def windows(monkeypatch):
    """As there, an open file cannot be renamed, and one that is open to read cannot be flushed."""
    fcntl, fsync, replace = pytest.importorskip("fcntl"), os.fsync, os.replace
    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs a list of open files")
    lacking = "chown", "geteuid", "kill", "pwrite", "register_at_fork", "statvfs"
    pretend(monkeypatch, "windows", *lacking)

    def strict_fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        fsync(descriptor)

    def strict_replace(*paths):
        if {*map(Path, paths)} & {link.resolve() for link in Path("/proc/self/fd").iterdir()}:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(*paths)

    monkeypatch.setattr(os, "fsync", strict_fsync)
    monkeypatch.setattr(os, "replace", strict_replace)
    monkeypatch.setattr(system, "time", SimpleNamespace(sleep=lambda seconds: None))


def test_windows_replaces_a_file_once_its_reader_has_closed_it(windows, tmp_path):
    write_text(path := tmp_path / "log", "old")
    with open(path) as reader:
        with pytest.raises(PermissionError):
            write_text(path, "lost")
        assert os.listdir(tmp_path) == ["log"] and reader.read() == "old"
        system.time.sleep = lambda seconds: reader.close()
        with atomic_write(path) as draft:
            Path(draft).write_text("new")
    assert path.read_text() == "new"


def test_windows_goes_on_writing_a_dataset_after_a_flush(windows, tmp_path):
    with sg.datasets.open_pickle_dataset_writer(tmp_path / "data") as writer:
        writer.write(1)
        writer.flush()
        writer.write(2)
    with sg.datasets.open_pickle_dataset(tmp_path / "data") as dataset:
        assert dataset[:] == [1, 2]


def test_windows_trusts_only_the_users_profile(windows, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    inside, outside = tmp_path / "me/.cache", tmp_path / "me/../shared"
    assert [system.is_private(x, tmp_path.stat()) for x in (inside, outside)] == [True, False]


def test_windows_gives_the_size_of_the_second_cache(monkeypatch):
    def describe(buffer, size):
        records = [(0, 2, 0), (2, 1, 32 << 10), (2, 2, 1 << 20), (2, 3, 32 << 20)]
        raw = b"".join(struct.pack("QiQ8x", 1, kind, level | n << 32) for kind, level, n in records)
        ctypes.memmove(buffer, raw, len(raw))

    pretend(monkeypatch, "windows")
    kernel32 = SimpleNamespace(GetLogicalProcessorInformation=describe)
    monkeypatch.setattr(system, "_kernel32", lambda: kernel32)
    assert system.l2_bytes() == 1 << 20


@pytest.mark.parametrize(
    ("known", "cores", "l2_bytes"),
    [
        ({b"hw.perflevel0.logicalcpu": 6, b"hw.l2cachesize": 4 << 20}, 6, 2 << 20),
        ({b"hw.l2cachesize": 256 << 10}, 10, 256 << 10),
    ],
)
def test_macos_counts_its_fast_cores(monkeypatch, known, cores, l2_bytes):
    def sysctlbyname(name, value, *rest):
        if name in known:
            ctypes.memmove(value, struct.pack("i", known[name]), 4)

    pretend(monkeypatch, "macos")
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    monkeypatch.setattr(system, "_c_library", lambda: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert (len(system.allowed_cores()), system.l2_bytes()) == (cores, l2_bytes)


@pytest.mark.posix
def test_macos_asks_the_drive_to_write_and_may_be_refused(monkeypatch, tmp_path):
    def refuse(descriptor, command):
        commands.append(command)
        raise OSError(errno.ENOTSUP, "Operation not supported")

    commands = []
    pretend(monkeypatch, "macos")
    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=refuse, F_FULLFSYNC=51))
    with atomic_write(tmp_path / "model") as draft:
        Path(draft).write_text("whole")
    assert commands == [51] and (tmp_path / "model").read_text() == "whole"
