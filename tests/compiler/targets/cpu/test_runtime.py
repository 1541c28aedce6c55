"""What a compiled graph accepts, refuses and survives."""

import gc
import os
import pickle
import subprocess
import sys
import textwrap
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from staticgraph.compiler import Rejected, compile_graph
from staticgraph.ir import Graph, ops, trace
from staticgraph_kernels.cpu.native import ArrayFields
from staticgraph_kernels.cpu.runtime import checked_array_fields, runtime
from tests.compiler.running import compiled, run


def adding_in_place(size=5):
    """`total += table[indices]`, which also returns the rows."""
    arrays = [np.zeros(size, "f"), np.arange(size, dtype="f"), np.arange(size, dtype="i4")]

    def function(total, table, indices):
        rows = ops.take(table, ops.wrap_indices(indices, size))
        return rows, total + rows

    graph = trace(function, *arrays)
    writes = ((graph.inputs[0], graph.outputs[1]),)
    return compile_graph(Graph(graph.inputs, graph.outputs[:1], writes, graph.effects)), arrays


def test_a_bad_index_changes_nothing():
    executable, (total, table, indices) = adding_in_place()
    output = np.full(5, 7, "f")
    executable.run(total, table, indices, output.copy())
    indices[-1] = 5
    with pytest.raises(Rejected, match="out of range"):
        executable.run(total, table, indices, output)
    np.testing.assert_array_equal(total, table)
    np.testing.assert_array_equal(output, 7)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda total, table: (total, table[:4]),
        lambda total, table: (total, table.reshape(5, 1)),
        lambda total, table: (total, table.astype("i4")),
        lambda total, table: (total, table.astype(">f4")),
        lambda total, table: (total, table.tolist()),
        lambda total, table: (total, total),
        lambda total, table: (np.broadcast_to(total, 5), table),
    ],
)
def test_unfit_arrays_are_refused_after_fit_ones_ran(spoil):
    executable, (total, table, indices) = adding_in_place()
    executable([total, table, indices])
    with pytest.raises(Rejected):
        executable([*spoil(total, table), indices])
    np.testing.assert_array_equal(total, table)


def test_strided_unaligned_and_unpickled_arrays_are_taken():
    executable, (_, table, indices) = adding_in_place()
    wide = np.zeros(10, "f")
    unaligned = np.frombuffer(b"\0" + table.tobytes(), "f", offset=1)
    for other in (unaligned, pickle.loads(pickle.dumps(table))):
        executable([wide[::2], other, indices])
    np.testing.assert_array_equal(wide.reshape(5, 2).T, [2 * table, 0 * table])


def test_threads_run_one_schedule_at_once(monkeypatch):
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", "2")
    inputs = np.random.default_rng(0).normal(size=(4, 200, 200)).astype("f")
    executable = compiled(lambda x: ops.matmul(ops.tanh(ops.matmul(x, x)), x), inputs[0])
    alone = [executable([x])[0] for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda i: executable([inputs[i % 4]])[0], range(200)))
    for i, result in enumerate(together):
        np.testing.assert_array_equal(result, alone[i % 4])


def test_machine_code_is_freed_with_its_executable():
    executable = compiled(ops.exp, np.zeros(3, "f"))
    program = weakref.ref(executable._checked.program)
    gc.disable()
    try:
        del executable
        assert program() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["STATICGRAPH_NUM_THREADS", "STATICGRAPH_LANES"])
@pytest.mark.parametrize("value", ["0", "two", "100000"])
def test_a_bad_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=name):
        run(ops.exp, np.zeros(3, "f"))


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.posix), "spawn"])
def test_child_processes_run_schedules(method, tmp_path):
    script = tmp_path / "children.py"
    script.write_text(
        textwrap.dedent(f"""
        import multiprocessing
        import numpy as np
        from staticgraph.compiler import compile_graph
        from staticgraph.ir import ops, trace

        x = np.ones((300, 300), "f")
        square = compile_graph(trace(lambda x: ops.matmul(x, x), x))
        square([x])

        def work(n):
            scale = compile_graph(trace(lambda x: x * n, x))
            return float(scale(square([x]))[0][0, 0])

        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                print(pool.map(work, [2, 3]), work(4))
        """)
    )
    environment = os.environ | {"STATICGRAPH_NUM_THREADS": "4"}
    done = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, timeout=120
    )
    assert (done.returncode, done.stdout.strip()) == (0, b"[600.0, 900.0] 1200.0"), done.stderr


@pytest.mark.posix
def test_a_child_forked_during_a_compile_can_compile(tmp_path):
    script = tmp_path / "forking.py"
    script.write_text(
        textwrap.dedent("""
        import os, signal, threading, time
        import numpy as np
        import staticgraph as sg
        from staticgraph_kernels.cpu import jit
        from llvmlite.binding import ffi

        inside, optimized = threading.Event(), jit.optimized

        def slowly(*args):
            with ffi.lib._lock:
                inside.set()
                time.sleep(0.1)
            return optimized(*args)

        jit.optimized = slowly
        double = sg.static_graph(lambda x: x * 2)
        thread = threading.Thread(target=double, args=[np.ones(3)])
        thread.start()
        inside.wait()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(int(double(np.ones(4)).sum()))
        thread.join()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        """)
    )
    environment = os.environ | {"STATICGRAPH_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, timeout=120
    )
    assert done.stdout == b"8\n", done.stderr


def test_no_arena_is_lent_twice():
    def borrow(number):
        for _ in range(300):
            with runtime().arena(4096) as memory:
                memory[:4096] = number
                time.sleep(0)
                assert (memory[:4096] == number).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(borrow, range(4)))


@pytest.mark.parametrize("field", ArrayFields._fields)
def test_each_offset_into_an_array_is_probed(field, monkeypatch):
    fields = checked_array_fields()
    # One field further on, the shape's pointer is that of the strides, which is safe to follow.
    moved = fields._replace(**{field: getattr(fields, field) + 8})
    monkeypatch.setattr(ArrayFields, "of_this_interpreter", lambda: moved)
    with pytest.raises(RuntimeError, match="unknown way"):
        checked_array_fields()
