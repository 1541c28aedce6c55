"""What a graph that is compiled for CUDA accepts, refuses and survives."""

import ctypes
import gc
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from staticgraph.compiler import Rejected, compile_graph
from staticgraph.ir import Graph, ops, trace
from staticgraph_kernels.cuda import emulator
from tests.compiler.random_graphs import RandomProgram
from tests.cuda.backends import IS_SIMULATED, to_host


def counting_update(backend, size=5):
    """`total += rate * count * table[indices]; count += 1`, with two numbers on the host."""
    arrays = [np.zeros(size, "f"), np.arange(size, dtype="f"), np.arange(size, dtype="i4")]
    arrays = [*map(backend.send, arrays), np.array(1.0), np.array(1)]

    def function(total, table, indices, rate, count):
        rows = ops.take(table, ops.wrap_indices(indices, size))
        return rows, total + ops.cast(rate * ops.cast(count, "f8"), "f4") * rows, count + 1

    graph = trace(function, *arrays)
    writes = (graph.inputs[0], graph.outputs[1]), (graph.inputs[4], graph.outputs[2])
    graph = Graph(graph.inputs, graph.outputs[:1], writes, graph.effects)
    return compile_graph(graph, arrays), arrays


def assert_equal(actual, expected):
    np.testing.assert_array_equal(to_host(actual), to_host(np.asarray(expected)))


def test_each_run_sees_its_own_arrays_and_host_numbers(backend):
    executable, (total, table, indices, rate, count) = counting_update(backend)
    outputs = []
    for step in range(1, 200):  # Nothing waits for a run, so many are in the queue at once.
        rate[...] = step % 3
        outputs += executable([total, table + step, indices, rate, count])
    assert count == 200
    assert_equal(total, sum(n % 3 * n * (np.arange(5) + n) for n in range(200)))
    assert_equal(backend.xp.stack(outputs), np.arange(5) + np.arange(1, 200)[:, None])


def test_runs_without_guards_keep_their_host_numbers(backend):
    x, number = backend.send(np.ones(1 << 16, "f")), np.array(0, "f")
    executable = compile_graph(trace(lambda x, n: ops.sum(x * n + 1), x, number), [x, number])
    outputs = []
    for number[...] in range(100):
        outputs += executable([x, number])
    assert [float(y) for y in outputs] == [(n + 1) << 16 for n in range(100)]


def test_a_bad_index_changes_nothing(backend):
    executable, arrays = counting_update(backend)
    total, _, indices, _, count = arrays
    output = backend.send(np.full(5, 7, "f"))
    executable(arrays)
    indices[-1] = 5
    with pytest.raises(Rejected, match="out of range"):
        executable.run(*arrays, output)
    assert_equal(total, range(5))
    assert_equal(output, 7)
    assert count == 2
    indices[-1] = 4
    executable(arrays)
    assert_equal(total, range(0, 15, 3))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda total, table: (total, table[:4]),
        lambda total, table: (total, table.reshape(5, 1)),
        lambda total, table: (total, table.astype("i4")),
        lambda total, table: (total, table.view(np.dtype("f", metadata={"unit": "m"}))),
        lambda total, table: (total, table.tolist()),
        lambda total, table: (total, total),
        lambda total, table: (total, total[::-1]),
        lambda total, table: (setattr(table, "shape", (1, 5)), total, table)[1:],
    ],
)
def test_unfit_arrays_are_refused_after_fit_ones_ran(backend, spoil):
    executable, (total, table, *rest) = counting_update(backend)
    executable([total, table, *rest])
    with pytest.raises(Rejected):
        executable([*spoil(total, table), *rest])
    assert_equal(total, range(5))
    assert rest[-1] == 2


def test_an_array_on_the_wrong_side_is_refused(gpu):
    executable, (total, table, indices, rate, count) = counting_update(gpu)
    for arrays in ([table.get(), indices, rate], [table, indices, gpu.xp.array(rate)]):
        with pytest.raises(Rejected):
            executable([total, *arrays, count])


def test_strided_and_unaligned_arrays_are_taken(backend):
    executable, (_, _, *rest) = counting_update(backend, 8)
    wide, table = backend.xp.zeros(16, "f"), backend.xp.arange(9, dtype="f")[1:]
    executable([wide[::2], table, *rest])
    assert_equal(wide.reshape(8, 2).T, [range(1, 9), [0] * 8])


def test_a_host_array_takes_a_value_from_the_device(backend):
    x, total = backend.send(np.arange(5.0)), np.array(1.0)
    graph = trace(lambda x, total: (total * 2, total + ops.sum(x)), x, total)
    graph = Graph(graph.inputs, graph.outputs[:1], ((graph.inputs[1], graph.outputs[1]),))
    (doubled,) = compile_graph(graph, [x, total])([x, total])
    assert (type(doubled), doubled, total) == (np.ndarray, 2, 11)


def test_host_tables_are_sent_with_every_run(gpu):
    x, mask = gpu.xp.ones((300, 300), "f"), np.ones((300, 300), "f")
    executable = compile_graph(trace(lambda x, m: ops.sum(x * (m + 1)), x, mask), [x, mask])
    outputs = []
    for mask[...] in range(20):
        outputs += executable([x, mask])
    assert [float(y) for y in outputs] == [90_000 * n for n in range(1, 21)]


def test_independent_steps_share_a_launch(backend):
    arrays = [np.ones((3, size), "f") for size in (2, 5, 7, 300)]
    executable = backend.compiled(lambda *xs: [ops.sum(x * x, 1) for x in xs], *arrays)
    assert [y[0] for y in executable(arrays)] == [2, 5, 7, 300]
    assert str(executable).startswith("4 kernels in 1 launches")


def test_threads_run_one_schedule_at_once(backend):
    executable, (_, table, indices, rate, _) = counting_update(backend)

    def work(scale):
        total, count = backend.xp.zeros(5, "f"), np.array(1)
        for _ in range(20):
            executable([total, table * scale, indices, rate, count])
        assert_equal(total, np.arange(5) * scale * 210)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_runs_are_ordered_with_the_callers_stream(gpu):
    cupy, x = gpu.xp, gpu.xp.zeros((2000, 20 if IS_SIMULATED else 2000), "f")
    executable = compile_graph(trace(lambda x: ops.sum(ops.max(x, 1) + 1), x), [x])
    for stream in (
        cupy.cuda.Stream(non_blocking=True),
        cupy.cuda.Stream.ptds,
        cupy.cuda.Stream.null,
    ):
        with stream:
            x, outputs = cupy.zeros_like(x), []
            for _ in range(30):
                x += 1
                outputs.append(executable([x])[0] * 2)
            assert [float(y) for y in outputs] == [4000 * n for n in range(2, 32)]


def doubling_update(gpu):
    """`total = 2 * total + n`, whose result shows the order of the runs."""
    total, n = gpu.xp.zeros(1 << 20, "f"), np.array(0, "f")
    graph = trace(lambda total, n: total * 2 + n, total, n)
    graph = Graph(graph.inputs, (), ((graph.inputs[0], graph.outputs[0]),))
    executable = compile_graph(graph, [total, n])
    gpu.xp.cuda.Device().synchronize()
    return lambda n: executable([total, np.array(n, "f")]), total


def test_a_run_on_another_stream_waits_for_the_last_one(gpu):
    run, total = doubling_update(gpu)
    streams = [gpu.xp.cuda.Stream(non_blocking=True) for _ in range(2)]
    for n in range(1, 5):
        with streams[n % 2]:
            run(n)
    with streams[0]:
        assert_equal(total, 26)


def test_threads_do_not_share_the_per_thread_stream(gpu):
    run, total = doubling_update(gpu)

    def work(n):
        with gpu.xp.cuda.Stream.ptds:
            run(n)
            return total.get() if n == 2 else None

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(work, 1).result()
        assert_equal(second.submit(work, 2).result(), 4)


def test_a_run_outlives_its_executable(gpu):
    """Its arena was taken on one stream, and is still in use on another when it is dropped."""
    cupy, x = gpu.xp, gpu.xp.ones((2000, 2000), "f")
    graph = trace(lambda x: x + ops.sum(ops.max(x, 1)), x)
    executable, stream = compile_graph(graph, [x]), cupy.cuda.Stream(non_blocking=True)
    with stream:
        (y,) = executable([x])
    del executable
    gc.collect()
    cupy.zeros(1 << 12, "f")
    compile_graph(graph, [x])
    with stream:
        assert_equal(y, 2001)


def test_memory_is_freed_with_its_executable(gpu):
    pool = gpu.xp.get_default_memory_pool()
    gc.collect()
    before = pool.used_bytes()
    for size in range(100, 110):
        executable, arrays = counting_update(gpu, size)
        executable(arrays)
    del executable, arrays
    gc.collect()
    assert pool.used_bytes() <= before


def test_kernels_are_launched_one_by_one_if_capture_fails(gpu, monkeypatch):
    from staticgraph_kernels.cuda import driver

    monkeypatch.setattr(driver, "_CAPTURE_RELAXED", 99)
    with pytest.warns(UserWarning, match="one by one"):
        executable, arrays = counting_update(gpu)
    executable(arrays)
    assert_equal(arrays[0], range(5))


def at_the_edge(shape, dtype, side):
    """Return an array that lies within 16 bytes of a page that nothing may touch."""
    size, page = int(np.prod(shape)) * dtype.itemsize, mmap.PAGESIZE
    usable = -(-(size + 1) // page) * page
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
    for start in (0, page + usable):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0)
    return np.ndarray(shape, dtype, memory, page + side * ((usable - size) // 16 * 16))


def test_kernels_stay_within_their_arguments(host):
    for seed in range(60):
        program = RandomProgram(seed)
        executable, nodes = compile_graph(program.graph), (*program.inputs, *program.graph.outputs)
        results = []
        for side in (0, 1):
            results.append([at_the_edge(*node.spec, side) for node in nodes])
            for array, values in zip(results[-1], program.arrays, strict=False):
                array[...] = values
            executable.run(*results[-1])
        np.testing.assert_equal(*results)


def test_the_emulator_notices_a_barrier_that_some_threads_skip(host, monkeypatch, tmp_path):
    def emit(thread, parts, gpu):
        with thread.when(thread.compare("slt", thread.index, 7)):
            thread.barrier()

    monkeypatch.setattr(emulator, "emit_launch", emit)
    monkeypatch.setenv("STATICGRAPH_CACHE_DIR", str(tmp_path))
    with pytest.raises(AssertionError, match="barrier"):
        host.run(lambda x: x + 1, np.ones(3))


@pytest.mark.parametrize("name", ["STATICGRAPH_BACKEND", "STATICGRAPH_TF32"])
def test_a_bad_setting_is_named(host, name, monkeypatch):
    monkeypatch.setenv(name, "gpu")
    with pytest.raises(ValueError, match=name):
        host.run(lambda x: x + 1, np.ones(3))
