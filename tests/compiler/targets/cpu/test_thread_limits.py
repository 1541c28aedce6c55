"""How many threads compiled code takes by default."""

import math

import pytest

from staticgraph_kernels import system
from staticgraph_kernels.cpu import host

V1 = "sys/fs/cgroup/cpu/a/cpu.cfs_"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"sys/fs/cgroup/a/b/cpu.max": "150 100"}, 1.5),
        ("0::/a/b", {"sys/fs/cgroup/a/b/cpu.max": "max 1", "sys/fs/cgroup/a/cpu.max": "3 1"}, 3),
        ("0::/a", {"sys/fs/cgroup/other/cpu.max": "1 1"}, math.inf),
        ("0::/not/mounted", {"sys/fs/cgroup/cpu.max": "2 1"}, 2),
        ("2:memory:/x\n1:cpu,cpuacct:/a", {f"{V1}quota_us": "4\n", f"{V1}period_us": "1\n"}, 4),
        ("1:cpu:/a", {f"{V1}quota_us": "-1\n", f"{V1}period_us": "1\n"}, math.inf),
    ],
)
def test_the_tightest_quota_above_the_process_counts(tmp_path, groups, files, cores):
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(
    ("openmp", "ours", "threads"),
    [("1", "", 1), (" 3,2", "", 3), ("99", "", 8), ("0", "", 8), ("many", "", 8), ("1", "5", 5)],
)
def test_openmps_limit_holds_unless_ours_is_set(monkeypatch, openmp, ours, threads):
    monkeypatch.setattr(system, "allowed_cores", lambda: set(range(8)))
    monkeypatch.setattr(system, "cpu_quota", lambda: math.inf)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", ours)
    assert host.current_cpu().threads == threads
