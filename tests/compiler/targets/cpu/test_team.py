"""The thread team, at sizes that this machine may lack the cores for."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest

from staticgraph_kernels.cache import DiskCache
from staticgraph_kernels.cpu import jit, native
from staticgraph_kernels.cpu.frame import Frame, KernelText
from staticgraph_kernels.cpu.host import MAX_THREADS, current_cpu
from staticgraph_kernels.cpu.native import Header, Mailbox, Shared
from staticgraph_kernels.cpu.program import ARENA, CpuProgram, Generator, Launch
from staticgraph_kernels.cpu.runtime import aligned_bytes, runtime
from staticgraph_kernels.llvm import module_text


def summing():
    """Part p adds `sum(source)` to `result[p]`, so it shows any part that runs late or twice."""
    frame = Frame()
    result, source = frame.operand(0), frame.operand(1)
    total = frame.advance(result, "i8", frame.part)
    with frame.loop(0, MAX_THREADS) as number:
        words = [
            frame.let(f"load i64, ptr {p}") for p in (total, frame.advance(source, "i8", number))
        ]
        frame.do(f"store i64 {frame.let(f'add i64 {words[0]}, {words[1]}')}, ptr {total}")
    frame.finish()
    return KernelText(module_text(frame))


class Sums(Generator):
    """A kernel is described by its number of parts."""

    def tabulated(self, kernel):
        return kernel, []

    def compile(self, forms, cpu):
        code = jit.compiled(summing().text, summing, DiskCache())
        return {parts: code._replace(parts=parts) for parts in forms}


def check(counts, rounds=1):
    """Run a step for each count of parts. Each reads all that the one before has written."""
    rows = [(ARENA, 0, 8 * MAX_THREADS * row) for row in (0, 1)]
    launches = [Launch(parts, [rows[n % 2], rows[1 - n % 2]]) for n, parts in enumerate(counts)]
    table = CpuProgram(launches, [], 0, current_cpu(), 0, Sums()).table([])
    actual, expected = np.empty((2, 2, MAX_THREADS), np.int64)
    actual[:] = expected[:] = np.random.default_rng(0).integers(1, 1 << 60, actual.shape)
    for _ in range(rounds):
        assert table.walk([actual], 0, len(counts))
        for n, parts in enumerate(counts):
            expected[n % 2, :parts] += expected[1 - n % 2].sum()
    np.testing.assert_array_equal(actual, expected)


def test_every_part_runs_once_and_after_the_step_before():
    check([*range(1, 67), *np.random.default_rng(0).integers(1, 65, 100).tolist()], rounds=5)


def test_callers_take_turns_with_the_team():
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda parts: check([parts, 2, 17], rounds=50), [3, 10, 64]))


@pytest.fixture
def unserved(monkeypatch):
    """Mailboxes with no workers, as after a fork."""
    boxes = aligned_bytes(8 * MAX_THREADS * Mailbox.WORDS).view(np.int64).reshape(MAX_THREADS, -1)
    boxes[:] = 0
    shared = runtime().shared
    real, shared[Shared.MAILBOXES] = shared[Shared.MAILBOXES], boxes.ctypes.data
    monkeypatch.setattr(runtime(), "grow_team", lambda size=1: None)
    yield boxes
    shared[Shared.MAILBOXES] = real


@pytest.mark.parametrize("parts", [2, 9, 10, 64, 74, MAX_THREADS])
def test_parts_without_workers_are_taken_back(unserved, parts):
    check([parts, parts])
    expected = [4 * (0 < part < parts) for part in range(MAX_THREADS)]  # Two for each step.
    assert unserved[:, Mailbox.TICKET].tolist() == unserved[:, Mailbox.CLAIM].tolist() == expected


@pytest.mark.parametrize(("pause", "has_team"), [(0.003, False), (0, True)])
def test_a_short_run_after_a_pause_leaves_the_team_asleep(unserved, pause, has_team):
    launch = Launch(2, [(ARENA, 0, 0), (ARENA, 0, 8 * MAX_THREADS)])
    table = CpuProgram([launch], [], 16 * MAX_THREADS, current_cpu(), 0, Sums()).table([])
    with runtime().arena(table.arena_bytes):
        run = table.builtin(pytest.fail)
    for _ in range(5):
        table._words[Header.WORK] = 150_000  # As if the last run had taken 150 µs.
        time.sleep(pause)
        if not pause:  # As if another run had only just ended.
            runtime().shared[Shared.LAST_END] = 1 << 62
        run()
    assert unserved[1, Mailbox.TICKET] == 10 * has_team


def test_idle_workers_sleep_and_are_woken():
    def wait_until_asleep():
        deadline = time.monotonic() + 60
        while not boxes[:, Mailbox.ASLEEP].all():
            assert time.monotonic() < deadline
            time.sleep(0.001)

    runtime().grow_team(20)
    boxes = runtime()._mailboxes[1:20]
    for _ in range(3):  # A post clears the mark, and only a worker that has woken sets it again.
        wait_until_asleep()
        check([20])


def test_hand_overs_are_ordered_on_arm(monkeypatch):
    """An emulator on x86 orders every access, so only the instructions can show this."""
    monkeypatch.setattr(native, "is_x86", lambda: False)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine("neoverse-n1")
    text = native.emit_runtime(native.ArrayFields.of_this_interpreter()).text
    assembly = machine.emit_assembly(jit.optimized(text, machine))

    def instructions(name):
        body = assembly.partition(f"\n{name}:")[2].partition(".Lfunc_end")[0]
        return " ".join(re.findall(r"\t(ldap?r|stlr|casal|isb|blr?)\b", body))

    # See the ticket, claim it, refetch code, run, and hand it back.
    assert re.search(r"ldap?r casal isb bl stlr", instructions("staticgraph_worker"))
    assert re.fullmatch(r"stlr bl blr( ldap?r| isb| bl| casal| stlr)+", instructions("share"))
    assert len(re.findall(r"ldap?r", instructions("share"))) >= 2
