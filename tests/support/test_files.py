import errno
import os
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.support.files import atomic_write, write_text

WRITER = """if True:
    import sys
    from staticgraph.support.files import atomic_write
    with atomic_write(sys.argv[1]) as draft:
        open(draft, "w").close()
        print(flush=True)
        input()
"""


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_a_draft_is_deleted_once_its_writer_is_dead(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "theirs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write_text(tmp_path / "ours", "")
        assert len(os.listdir(tmp_path)) == 2
        writer.kill()
    write_text(tmp_path / "ours", "")
    assert os.listdir(tmp_path) == ["ours"]


@pytest.mark.parametrize("name", [".draft-0123abcd-00000000.999999999-a", ".draft-0123abcd-a"])
def test_a_draft_from_elsewhere_is_deleted_when_it_is_old(tmp_path, name):
    (draft := tmp_path / name).touch()
    (notes := tmp_path / ".draft-notes").touch()
    write_text(tmp_path / "ours", "")
    assert draft.exists()
    os.utime(draft, (0, 0)), os.utime(notes, (0, 0))
    write_text(tmp_path / "ours", "")
    assert sorted(os.listdir(tmp_path)) == [".draft-notes", "ours"]


def test_a_large_folder_is_not_read_for_each_write(tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(os, "listdir", lambda path: reads.append(path) or ["a"] * 2560)
    for _ in range(22):
        write_text(tmp_path / "ours", "")
    assert len(reads) == 2


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
@pytest.mark.posix
def test_a_draft_has_the_permissions_of_its_file_from_the_start(tmp_path, mode):
    (path := tmp_path / "model").touch()
    path.chmod(mode)
    with atomic_write(path) as draft:
        assert mode_of(draft) == mode
    assert mode_of(path) == mode


@pytest.mark.posix
def test_a_folder_may_refuse_to_change_permissions(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    (path := tmp_path / "log").touch(0o600)
    for name in "chmod", "chown", "utime":
        monkeypatch.setattr(os, name, refuse)
    write_text(path, "new")
    assert path.read_text() == "new" and mode_of(path) == 0o600


@pytest.mark.posix
def test_a_write_protected_file_stays():
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        (path := Path(folder, "best")).touch(0o444)
        os.seteuid(user or 65534)  # No mode protects a file from root.
        try:
            with pytest.raises(PermissionError, match="best"):
                write_text(path, "new")
        finally:
            os.seteuid(user)
        assert os.listdir(folder) == ["best"] and path.read_text() == ""


def test_a_failed_trace_leaves_the_earlier_one(tmp_path, monkeypatch):
    with sg.profile() as profile:
        sg.static_graph(lambda x: x * 2)(np.ones(3, np.float32))
    (path := tmp_path / "trace.json").write_text("earlier")
    monkeypatch.setattr(os, "replace", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        profile.save_chrome_trace(path)
    assert os.listdir(tmp_path) == ["trace.json"] and path.read_text() == "earlier"


BUSY_WORKERS = """if True:
    import os, time
    import staticgraph as sg

    def work(*_):
        os.write(1, b".")
        time.sleep(600)

    writer = sg.training.extensions.snapshot_writers.ProcessWriter(work)
    writer("snapshot", ".", {})
    dataset = sg.datasets.TransformDataset([0], work)
    next(sg.iterators.MultiprocessIterator(dataset, 1, n_processes=1))
"""


@pytest.mark.posix
def test_busy_workers_end_with_a_killed_job(tmp_path):
    program = f"import multiprocessing\nmultiprocessing.set_start_method('fork')\n{BUSY_WORKERS}"
    job = subprocess.Popen(
        [sys.executable, "-c", program], cwd=tmp_path, stdout=subprocess.PIPE, process_group=0
    )
    assert job.stdout.read(2) == b".."
    job.kill()
    try:
        job.communicate(timeout=30)  # It returns once no process holds the pipe.
    except subprocess.TimeoutExpired:
        os.killpg(job.pid, signal.SIGKILL)
        raise
