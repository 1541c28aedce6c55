"""A cache in any state costs at most a recompile."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from staticgraph.ir import ops
from staticgraph_kernels import cache
from staticgraph_kernels.cpu import jit
from staticgraph_kernels.cpu.runtime import runtime
from tests.compiler.running import run


@pytest.fixture
def folder(tmp_path, monkeypatch):
    runtime()
    monkeypatch.setenv("STATICGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Returns a function that runs one kernel correctly, and tells whether that took LLVM."""
    calls, optimized = [], jit.optimized
    monkeypatch.setattr(jit, "optimized", lambda *args: calls.append(args[0]) or optimized(*args))

    def check():
        calls.clear()
        np.testing.assert_array_equal(run(ops.sqrt, np.array([4, 9], "f")), [2, 3])
        return bool(calls)

    return check


def test_the_second_compile_is_a_read(folder, compiles):
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b"!" + b[100:]]
)
def test_a_damaged_entry_is_replaced(damage, folder, compiles):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_an_entry_under_another_name_is_not_run(folder, compiles):
    run(ops.exp, np.array([4, 9], "f"))
    (other,) = folder.iterdir()
    compiles()
    (entry,) = set(folder.iterdir()) - {other}
    entry.write_bytes(other.read_bytes())
    assert compiles()


def test_code_for_another_processor_is_not_run(folder, compiles, monkeypatch):
    compiles()
    monkeypatch.setattr(
        jit, "cpu_model", lambda real=jit.cpu_model: (real()[0], real()[1].partition(",")[2])
    )
    assert compiles()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_leaves_nothing(code, folder, compiles, monkeypatch):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", fail)
    assert [compiles(), compiles()] == [True, True]
    assert list(folder.iterdir()) == []


def test_a_folder_that_cannot_be_made_is_done_without(folder, compiles):
    folder.write_text("a file")
    assert [compiles(), compiles()] == [True, True]


@pytest.mark.posix
def test_a_folder_that_others_can_write_is_not_trusted(folder, compiles):
    compiles()
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="another user"):
        assert compiles()


def test_readers_never_see_half_an_entry(folder):
    disk, key, contents = cache.DiskCache(), "1" * 40, [bytes([n]) * 200_000 for n in range(4)]

    def write_and_read(n):
        disk.write(key, contents[n % 4])
        return disk.read(key)

    with ThreadPoolExecutor(4) as pool:
        found = set(pool.map(write_and_read, range(80)))
    found -= {None} if os.name == "nt" else set()  # Windows opens no file that is being replaced.
    assert found and found <= set(contents)


def test_trimming_keeps_the_newest(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    disk, keys = cache.DiskCache(), [str(n) * 40 for n in range(1, 5)]
    for age, key in enumerate(keys):
        disk.write(key, bytes(1000))
        os.utime(folder / f"{key}.kernel", (0, 1000 - age))
    disk.trim()
    assert [disk.read(key) is not None for key in keys] == [True, True, False, False]


def test_a_kernel_whose_subroutine_is_gone_gets_it_again(folder):
    a = np.ones((9, 33), "f")
    for _ in range(2):
        np.testing.assert_array_equal(run(lambda a: ops.matmul(a, a, transb=True), a), 33)
        entries = sorted(
            folder.iterdir(),
            key=lambda entry: b"kernel_" in entry.read_bytes().replace(b"microkernel_", b""),
        )
        assert len(entries) > 1
        entries[0].unlink()
