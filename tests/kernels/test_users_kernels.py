"""`sg.kernel`, eager and decorated."""

import copy
import os
import pickle
import subprocess
import sys
import types

import numba
import numpy as np
import pytest
from numba.extending import register_jitable
from scipy.signal import lfilter

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from tests.export.running import run, session_of

rng = np.random.default_rng(0)
both_modes = pytest.mark.parametrize("mode", [lambda f: f, sg.static_graph(strict=True)])


def like(x, *others):
    return x.shape, x.dtype


@sg.kernel(out=like, parallel=True)
def smooth(x, decay, y):
    for i in range(x.shape[0]):
        total = 0.0
        for j in range(x.shape[1]):
            y[i, j] = total = decay * total + x[i, j]


smooth.defvjp(lambda gy, y, x, decay: (smooth(gy[:, ::-1], decay)[:, ::-1], None))


def smoothed(x, decay):
    return lfilter([1], [1, -decay], x)


@sg.kernel(out=lambda a, b: [like(a), like(a), ((), "i8")])
def polar(a, b, radius, product, positive):
    for i in range(len(a)):
        radius[i], product[i] = np.hypot(a[i], b[i]), a[i] * b[i]
        positive[()] += a[i] > 0


@polar.defvjp
def polar_gradient(gys, ys, a, b):
    return gys[0] * a / ys[0] + gys[1] * b, gys[0] * b / ys[0] + gys[1] * a


@sg.kernel(out=lambda table, at: (at.shape, table.dtype), parallel=["at"])
def pick(table, at, y):
    for i in range(len(at)):
        y[i] = table[at[i]]


def assert_replayed(function):
    stats = sg.stats(function)
    assert stats.fallbacks == 0 and stats.replays > stats.followed


@both_modes
def test_any_strides_and_empty_arrays(mode):
    wide, function = rng.standard_normal((6, 10)), mode(lambda x: smooth(x.T[::-2], 0.5).array)
    for x in (wide, wide[::2, 1:], np.broadcast_to(wide[0], (4, 10)), wide[:0], wide[:, :0]):
        np.testing.assert_allclose(
            function(x), x.T[::-2] if not x.size else smoothed(x.T[::-2], 0.5)
        )


def test_sizes_and_numbers_that_change_share_a_schedule():
    function = sg.static_graph(lambda x, decay: smooth(F.tanh(x), decay) * 2)
    for n in range(2, 14):
        x = rng.standard_normal((n, 20 - n))
        np.testing.assert_allclose(function(x, 1 / n).array, smoothed(np.tanh(x), 1 / n) * 2)
    assert sg.stats(function).traces <= 3 and sg.stats(function).fallbacks == 0


@both_modes
def test_threads_share_rows_and_report_a_bad_index(mode, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", "3")
    table, at = rng.standard_normal(9), rng.integers(0, 9, 50_001)
    function = mode(lambda table, at: pick(table, at))
    for _ in range(4):
        np.testing.assert_array_equal(function(table, at).array, table[at])
    at[-1] = 9
    with pytest.raises(IndexError, match=r"test_users_kernels.py:\d+: .* in the kernel pick"):
        function(table, at)


def test_each_thread_gets_a_block(monkeypatch):
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", "3")

    @sg.kernel(out=like, parallel=True)
    def block_size(x, y):
        y[:] = len(x)

    for function in (block_size, sg.static_graph(lambda x: block_size(x))):
        assert set(function(np.zeros(30_000, "i8")).array) == {10_000}


@pytest.mark.parametrize("decorated", [False, True])
def test_gradients_of_any_order(decorated):
    def function(a, b):
        radius, product, _ = polar(a, b)
        return smooth((radius * product)[None], 0.7)[0] * polar(b, a)[0]

    function = sg.static_graph(function) if decorated else function
    a, b, gy, *seconds = rng.standard_normal((5, 4))
    sg.gradient_check.check_backward(function, (a, b), gy)
    sg.gradient_check.check_double_backward(function, (a, b), gy, tuple(seconds))
    assert polar(a, b)[2].array == (a > 0).sum()


def training(decorate, forward):
    sg.seed(0)
    link = L.Linear(4, 4, initialW=np.eye(4) + 0.1)
    optimizer = sg.optimizers.Adam(0.1).setup(link)

    @decorate
    def step(x, at):
        link.cleargrads()
        loss = F.sum(forward(link, x) ** 2) + F.sum(pick(x[0], at))
        loss.backward()
        optimizer.update()
        return loss

    return link, step


def in_a_scan(link, x):
    def cell(h, row):
        return F.tanh(smooth(link(h), 0.5)) + row, None

    return F.scan(cell, np.zeros((1, 4), "f4"), x[:, None])[0]


@pytest.mark.parametrize("forward", [lambda link, x: smooth(link(x), 0.5), in_a_scan])
def test_a_training_step_is_one_native_call_that_fails_before_it_writes(forward, capsys):
    x, at = rng.standard_normal((9, 4)).astype("f4"), np.array([0, 3])
    (plain, plain_step), (link, step) = (
        training(decorate, forward) for decorate in (lambda f: f, sg.static_graph(strict=True))
    )
    for _ in range(5):
        np.testing.assert_allclose(step(x, at).array, plain_step(x, at).array, 1e-4)
    assert_replayed(step)
    sg.explain(step)
    schedule = capsys.readouterr().out
    assert "smooth by numba" in schedule and "reference" not in schedule
    assert ("loop of 9" in schedule) == (forward is in_a_scan)
    with pytest.raises(IndexError):
        step(x, at + 1)
    np.testing.assert_allclose(link.W.array, plain.W.array, 1e-3)


def test_a_bad_index_in_a_scan_stops_it():
    function = sg.static_graph(lambda x, ats: F.scan(lambda h, at: (pick(h, at), None), x, ats)[0])
    x, ats = np.arange(3.0), np.array([[1, 2, 0]] * 7)
    for _ in range(4):
        np.testing.assert_array_equal(function(x, ats).array, [1, 2, 0])
    ats[5, 1] = 3
    with pytest.raises(IndexError):
        function(x, ats)


SCALE, TABLE, SLOPE = 2.0, np.array([1.0]), 1.0
helpers = types.ModuleType("helpers")


@numba.njit
def scaled(x, i):
    return SCALE * x[i]


helpers.scaled = scaled


@both_modes
def test_edits_are_noticed(mode, monkeypatch):
    shift = 0.0

    @sg.kernel(out=like)
    def affine(x, y):
        y[0] = helpers.scaled(x, 0) + TABLE[0] + shift

    def overrunning(x, y):
        y[0] = helpers.scaled(x, 1) + shift

    function = mode(lambda x: affine(x))

    def results():
        return {function(np.ones(1)).item() for _ in range(3)}

    assert results() == {3}
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert results() == {6}
    monkeypatch.setitem(globals(), "TABLE", np.array([1.0]))
    assert results() == {6}
    TABLE[0] = 2
    assert results() == {7}
    shift = 1.0
    assert results() == {8}
    affine.parts.body.__code__ = overrunning.__code__
    with pytest.raises(IndexError):  # Though the helper itself was declared without checks.
        results()


@pytest.mark.parametrize("inside", [False, True])
def test_edits_to_a_gradient_are_noticed(inside, monkeypatch):
    double, options = sg.kernel(out=like)(smooth.parts.body), {"slope": 1.0}

    def gradient(x):
        x = sg.Variable(x)
        F.sum(forward(x)).backward()
        return x.grad

    def forward(x):
        return double(x, 0.0)

    gradient, forward = (
        (sg.static_graph(gradient), forward) if inside else (gradient, sg.static_graph(forward))
    )

    def results():
        return {gradient(np.ones((1, 1))).item() for _ in range(4)}

    with pytest.raises(NotImplementedError, match="smooth has no gradient"):
        results()
    double.defvjp(lambda gy, y, x, decay: (gy * SLOPE, None))
    assert results() == {1}
    monkeypatch.setitem(globals(), "SLOPE", 3.0)
    assert results() == {3}
    double.defvjp(lambda gy, y, x, decay: (gy * options["slope"], None))
    assert results() == {1}
    options["slope"] = 4.0
    assert results() == {4}
    double.defvjp(lambda gy, y, x, decay: (gy * float(x.array.sum() + 4), None))
    assert results() == {5}


def test_a_backward_pass_after_the_call_is_compiled():
    forward, runs = sg.static_graph(lambda x: smooth(x * 2, 0.5)), []
    for _ in range(4):
        x = sg.Variable(np.ones((1, 3)))
        y = forward(x)
        F.sum(y).backward()
        runs.append(y.creator_node.bundled)
    assert all(runs)
    np.testing.assert_allclose(x.grad, [[3.5, 3, 2]])


@register_jitable
def element(x, i):
    return SCALE * x[i]


@sg.kernel(out=like)
def reaching(x, way, n, y):
    if way == 0:
        y += x[:n]
    elif way == 1:
        y[0] = x.flat[n]
    elif way == 2:
        y.flat[np.int8(n)] = 1
    else:
        y[0] = element(x, n)


@both_modes
def test_what_numba_leaves_unchecked_is_checked(mode):
    function, x = mode(lambda x, way, n: reaching(x, way, n).array), np.arange(1.0, 201)

    def result(way, n, x=x):
        return function(x, np.array(way), np.array(n))

    np.testing.assert_array_equal(result(0, 200), x)
    np.testing.assert_array_equal(result(0, 1), np.ones(200))
    assert result(1, -1)[0] == 200 and result(2, -1)[199] == 1 and result(3, 1)[0] == 4
    for n in (0, 2):
        with pytest.raises(ValueError, match="does not broadcast"):
            result(0, n)
    for way in (1, 2, 3):
        for n in (3, -4):
            with pytest.raises(IndexError):
                result(way, n, x[:3])


def test_edits_to_mapped_arrays_records_and_registered_helpers_are_noticed(tmp_path, monkeypatch):
    mapped, records = np.memmap(tmp_path / "table", "f8", "w+", shape=1), np.zeros(1, [("a", "f8")])
    record = records[0]

    @sg.kernel(out=like)
    def total(x, y):
        y[0] = mapped[0] + record["a"] + element(x, 0)

    function, x = sg.static_graph(lambda x: total(x)), np.ones(1)

    def results():
        return {f(x).item() for f in (function, function, function, total)}

    assert results() == {2}
    mapped[0] = 10
    assert results() == {12}
    records["a"] = 100
    assert results() == {112}
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert results() == {113}


def test_a_contiguous_form_of_an_input_is_a_copy():
    @sg.kernel(out=like)
    def scribbling(x, y):
        rows, columns = np.ascontiguousarray(x), np.asfortranarray(x.T)
        rows[0, 0] = columns[1, 0] = 9
        y[0, 0], y[0, 1] = rows[0, 0] + rows[0, 1], columns[0, 0] + columns[1, 0]

    x = np.array([[1.0, 2.0]])
    assert scribbling(x).array.tolist() == [[11, 10]] and x.tolist() == [[1, 2]]


def adds_to_its_input(x, y):
    x += 1


def writes_through_flat(x, y):
    x.flat[0] = 1


def writes_through_nditer(x, y):
    next(np.nditer(x))[()] = 1


def writes_through_dot(x, y):
    np.dot(np.empty((2, 2)), y, x)


def misspelt(x, y):
    y[0] = x.no_such_field


def writes_its_input(x, y):
    x[0] = 1


def returns(x, y):
    return x


def draws(x, y):
    y[0] = np.random.rand()


@pytest.mark.parametrize(
    ("body", "cause", "has_line"),
    [
        (misspelt, "no_such_field", True),
        (writes_its_input, "writes to an input", True),
        (adds_to_its_input, "writes to an input", True),
        (writes_through_flat, "writes to an input", True),
        (writes_through_nditer, "writes to an input", True),
        (writes_through_dot, "writes to an input", True),
        (returns, "returns a value", False),
        (draws, "random numbers", False),
    ],
)
def test_what_does_not_compile_is_explained(body, cause, has_line):
    kernel = sg.kernel(out=like)(body)
    with pytest.raises(TypeError, match=cause) as caught:
        sg.static_graph(lambda x: kernel(x))(np.ones(2))
    line = body.__code__.co_firstlineno + 1
    assert str(caught.value).startswith(f"test_users_kernels.py:{line if has_line else ''}")


def test_bad_arguments_are_explained():
    x = np.ones((2, 2))
    for call, error, message in [
        (lambda: smooth(x), TypeError, "has 3 parameters"),
        (lambda: smooth(x, 1.0, x), TypeError, "no parameter left"),
        (lambda: smooth([1.0], 1.0), TypeError, "received a list"),
        (lambda: smooth(x.astype("f2"), 1.0), TypeError, "float16"),
        (lambda: smooth(x, np.ones(3)), sg.ShapeError, "equally many"),
        (lambda: sg.kernel(out=lambda x: x.shape)(returns)(x), TypeError, "needs `out`"),
        (lambda: sg.kernel(out=like, parallel=["z"])(returns), ValueError, "no parameter 'z'"),
        (lambda: sg.kernel(out=like)(lambda *xs: None), TypeError, "positional parameters"),
    ]:
        with pytest.raises(error, match=message):
            call()
    wrong = sg.kernel(out=like)(smooth.parts.body)
    wrong.defvjp(lambda gy, y, x, decay: (gy[:1], None))
    with pytest.raises(sg.ShapeError, match="its input's type"):
        F.sum(wrong(sg.Variable(x), 1.0)).backward()


@both_modes
def test_a_kernel_may_print_and_raise(mode, capfd):
    @sg.kernel(out=like)
    def talkative(x, y):
        if x[0] < 0:
            raise ValueError("negative")
        print(len(x))
        y[0] = y[1] = 1

    function = mode(lambda x: talkative(x))
    for _ in range(3):
        assert function(np.zeros(2)).array.tolist() == [1, 1]
    assert "2\n" in capfd.readouterr().out
    with pytest.raises(ValueError, match="negative"):
        function(-np.ones(2))


def test_hooks_debug_mode_and_copies():
    x = sg.Variable(np.ones((1, 2)))
    with sg.function_hooks.TimerHook(), sg.using_config("debug", True):
        F.sum(smooth(x, 1.0)).backward()
    assert x.grad.tolist() == [[2, 1]]
    assert copy.deepcopy(smooth) is pickle.loads(pickle.dumps(smooth)) is smooth


def test_exporters_name_it_or_take_a_converter(tmp_path):
    from onnx.helper import make_node

    def model(a, b):
        return polar(a, b)[1] + 1

    a, b = rng.standard_normal((2, 3))
    for export in (
        lambda: sg.onnx.export(model, [a, b]),
        lambda: sg.serializers.save_schedule(tmp_path / "saved", model, [a, b]),
        lambda: sg.exporters.caffe.export(lambda x: smooth(x, 0.5), [a[None]], tmp_path),
    ):
        with pytest.raises(sg.ExportError, match="polar|smooth"):
            export()

    def convert(params):
        return [make_node("Mul", params.input_names, [name]) for name in params.output_names]

    exported = sg.onnx.export(model, [a, b], external_converters={"polar": convert})
    np.testing.assert_allclose(run(session_of(exported), b, b)[0], b * b + 1)


def test_a_users_njit_function_is_a_graph_break():
    @numba.njit
    def total(x):
        x[0] += 1
        return x[0] + x[1]

    def step(x):
        before = F.sum(x * 2)
        return before + total(x) + total(F.exp(x).array) + F.sum(x)

    decorated, ours, theirs = sg.static_graph(step), np.ones(3), np.ones(3)
    for _ in range(5):
        np.testing.assert_allclose(decorated(ours).array, step(theirs).array)
    np.testing.assert_array_equal(ours, theirs)
    assert sg.stats(decorated).fallbacks == 0


PROGRAM = """
import sys, numpy as np, staticgraph as sg, staticgraph.functions as F
x = np.array([3.0, 1.0, 2.0])
sg.static_graph(lambda x: F.arctan(x) ** 2.2)(x)
assert "numba" not in sys.modules
@sg.kernel(out=lambda x: (x.shape, x.dtype))
def shifted(x, y):
    for i in range(len(x)):
        y[i] = np.exp(0 * x[i]) * x[i] + 1
print(sg.static_graph(lambda x: F.topk(shifted(x), 2)[0])(x).array, "numba" in sys.modules)
@sg.kernel(out=lambda x: (x.shape, x.dtype))
def allocating(x, y):
    spare = np.empty(len(x))
    spare[0] = 1
    y[0] = spare[0]
print(allocating(x).array)
"""


def test_a_second_process_loads_kernels_without_numba(tmp_path):
    def output():
        environment = os.environ | {"STATICGRAPH_CACHE_DIR": str(tmp_path)}
        environment.pop("STATICGRAPH_BACKEND", None)
        command = [sys.executable, "-c", PROGRAM]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    assert output().stdout.startswith("[4. 3.] True\n[1. 0. 0.]")
    assert output().stdout.startswith("[4. 3.] False\n[1. 0. 0.]")
