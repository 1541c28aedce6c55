"""What `static_graph` tells its user, its options, its bounds and its faults."""

import gc
import io
import signal
import sys
import weakref

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import compiler
from staticgraph.capture import cpython, dispatch, is_decorated
from staticgraph.capture.tracing import array_recorder
from staticgraph.capture.verification import VerificationError
from staticgraph.core import optimizer as optimizers
from tests.capture.kit import batches, decorated_mlp, labels, mlp, probes, train, training_step

X = batches(1)[0]
replaying = pytest.mark.skipif(sys.gettrace() is not None, reason="a tracer keeps Python running")


def explanation(target):
    text = io.StringIO()
    sg.explain(target, file=text)
    return text.getvalue()


@replaying
def test_python_stops_running_from_the_third_call():
    model = decorated_mlp(sg, sg.static_graph)()
    probes(sg, model)
    assert sg.stats(model) == sg.stats(model.forward) == dispatch.Stats(1, 3, 1, 0)


@replaying
def test_a_schedule_of_learning_rates_replays():
    model, optimizer = mlp(sg)(), sg.optimizers.Adam()
    step = training_step(sg, sg.static_graph, model, optimizer)
    for _ in range(10):
        optimizer.alpha *= 0.9
        train(step, model, 1)
    assert sg.stats(step) == dispatch.Stats(1, 9, 1, 0)


@replaying
def test_the_update_of_a_decorated_chain_is_compiled():
    model, optimizer = decorated_mlp(sg, sg.static_graph)(), sg.optimizers.Adam()
    train(training_step(sg, lambda f: f, model, optimizer), model, 6)
    assert optimizers._updates[optimizer._steps].stats == dispatch.Stats(1, 5, 1, 0)


def test_is_decorated_looks_through_a_tree():
    assert is_decorated(L.Classifier(decorated_mlp(sg, sg.static_graph)()))
    assert not is_decorated(L.Classifier(mlp(sg)()))
    with pytest.raises(TypeError, match="without @static_graph"):
        sg.stats(mlp(sg)())


def test_explain_names_inputs_lines_and_recompiles():
    model = decorated_mlp(sg, sg.static_graph)()
    probes(sg, model)
    model(X[:2])
    text = explanation(model)
    assert "l1/W" in text and "kit.py:" in text and "backward:" in text
    assert "recompiled: x: f32[6,4] -> f32[2,4]" in text


@replaying
def test_explain_names_the_line_that_keeps_python_running():
    @sg.static_graph
    def f(x):
        y = x * 2
        return y + np.random.rand()

    for _ in range(4):
        f(X)
    assert "return y + np.random.rand()" in explanation(f)


@replaying
def test_strict_refuses_only_a_function_that_keeps_its_python():
    pure = sg.static_graph(strict=True)(lambda x: x * 2)
    reading = sg.static_graph(strict=True)(lambda x: x * float(x.sum()))
    for _ in range(10):
        pure(X)
    with pytest.raises(sg.StaticGraphError, match="reads the contents"):
        for _ in range(10):
            reading(X)


def test_it_can_be_switched_off():
    f = sg.static_graph(force_test_define_by_run=True)(lambda x: x * 2)
    for name in ["use_static_graph", "train"]:
        with sg.using_config(name, False):
            f(X)
    assert sg.stats(f) == dispatch.Stats()
    f(X)
    assert sg.stats(f).traces == 1


def test_a_second_backward_is_refused_unless_the_graph_is_kept():
    def step(model, x):
        loss = F.sum(model(x))
        loss.backward()
        return loss

    model, dropping = mlp(sg)(), sg.static_graph(step)
    keeping = sg.static_graph(keep_graph=True)(step)
    for _ in range(4):
        with pytest.raises(RuntimeError, match="keep_graph=True"):
            dropping(model, X).backward()
        with pytest.raises(RuntimeError, match="keep_graph=True"):
            sg.grad([dropping(model, X) * 2], [model.l1.W])
        model.cleargrads()
        keeping(model, X).backward()
        np.testing.assert_allclose(model.l2.b.grad, 2 * len(X))


@replaying
def test_gradient_arrays_are_reused_unless_somebody_holds_them():
    model = mlp(sg)()
    step = training_step(sg, sg.static_graph, model, sg.optimizers.SGD())
    train(step, model)
    address = model.l1.W.grad.ctypes.data
    step(X, labels(1)[0])
    held = model.l1.W.grad
    assert held.ctypes.data == address or not cpython.can_reuse_arrays()
    step(X, labels(1)[0])
    assert model.l1.W.grad is not held


def test_cheap_values_are_recomputed_rather_than_saved():
    f = sg.static_graph(lambda x: (h := F.exp(x)) * (h * 2 + 1) * (h * h))
    assert len(f(sg.Variable(X)).creator.saved) == 2  # h, and the first product.


def test_a_dropped_model_is_freed():
    Net = decorated_mlp(sg, sg.static_graph)
    model = Net()
    probes(sg, model)
    references = [weakref.ref(x) for x in (model, model.l1.W, model.l1.W.array)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_graph_past_the_node_limit_falls_back(monkeypatch):
    monkeypatch.setattr(array_recorder, "MAX_NODES", 10)
    x = sg.Variable(X)
    with pytest.warns(sg.FallbackWarning, match="more operations than can be compiled"):
        y = sg.static_graph(lambda x: sum(x * k for k in range(20)))(x)
    F.sum(y).backward()
    np.testing.assert_allclose(y.array, X * 190, rtol=1e-5)
    np.testing.assert_allclose(x.grad, 190)


def test_a_failure_of_the_compiler_falls_back(monkeypatch):
    def fail(graph, inputs):
        raise MemoryError("on purpose")

    monkeypatch.setattr(compiler, "compile_graph", fail)
    with pytest.warns(sg.FallbackWarning, match="on purpose"):
        np.testing.assert_array_equal(sg.static_graph(lambda x: x * 2)(X), X * 2)


def test_a_large_argument_that_is_overwritten_unseen_is_noticed():
    data = np.zeros((100, 1000), np.float32)

    @sg.static_graph
    def f(x):
        total = sum(x[row] for row in range(20))
        data[...] = 1
        return total + x[0]

    np.testing.assert_array_equal(f(data), np.ones(1000))


def test_verify_names_the_first_node_that_differs(monkeypatch):
    class Faulty(compiler.Interpreted):
        def run(self, x, *outputs):
            super().run(x, *outputs)
            for node, output in zip(self.graph.outputs, outputs, strict=True):
                output += node.op.name != "exp"

    monkeypatch.setenv("STATICGRAPH_DEBUG", "verify")
    np.testing.assert_allclose(sg.static_graph(lambda x: np.tanh(x))(X), np.tanh(X), atol=1e-6)
    monkeypatch.setattr(compiler, "compile_graph", lambda graph, inputs=(): Faulty(graph))
    with pytest.raises(VerificationError, match=r"= tanh, from test_decorator\.py"):
        sg.static_graph(lambda x: np.tanh(np.exp(x)) * 2)(X)


@replaying
@pytest.mark.posix
def test_ctrl_c_leaves_the_model_at_a_whole_step():
    def interrupt(*args):
        raise KeyboardInterrupt

    def trained(steps):
        np.random.seed(0)
        model, optimizer = mlp(sg)(), sg.optimizers.Adam()
        step = training_step(sg, sg.static_graph, model, optimizer)
        for _ in range(steps):
            step(X, t)
        return model, optimizer, step

    t = labels(1)[0]
    model, optimizer, step = trained(3)
    handler = signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(20):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while True:
                    step(X, t)
    finally:
        signal.signal(signal.SIGALRM, handler)
    for mine, theirs in zip(model.params(), trained(optimizer.t)[0].params(), strict=True):
        assert mine.update_rule.t == optimizer.t
        np.testing.assert_array_equal(mine.array, theirs.array)
        np.testing.assert_array_equal(mine.grad, theirs.grad)


def test_ctrl_c_while_recording_drops_the_half_update():
    model, optimizer = mlp(sg)(), sg.optimizers.SGD()
    step = training_step(sg, sg.static_graph, model, optimizer)
    before = model.l1.W.array.copy()

    def interrupt(rule, param):
        raise KeyboardInterrupt

    model.l2.W.update_rule.add_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        step(X, labels(1)[0])
    np.testing.assert_array_equal(model.l1.W.array, before)
    assert optimizer.t == 0 and type(model.l1.W.grad) is np.ndarray


def test_arrays_tied_after_a_proof_miss_on_the_interpreter_too(monkeypatch):
    monkeypatch.setattr(compiler, "compile_graph", lambda graph, _: compiler.Interpreted(graph))
    a, b = sg.Variable(np.zeros(2)), sg.Variable(np.zeros(2))

    @sg.static_graph
    def count():
        a.array += 1
        b.array += 1

    for _ in range(4):
        count()
    b.array = a.array
    count()
    assert a.array.tolist() == [6, 6]


def test_an_array_can_be_reshaped_in_place():
    def resizes(x):
        y = x * 2
        y.resize(4, 6, refcheck=False)
        return y + 1

    for _ in range(3):
        np.testing.assert_array_equal(sg.static_graph(resizes)(X), resizes(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum([x * scale for scale in [1, 2]]),
        lambda x: sum(x * index for index, _ in enumerate(zip("ab", "cd", strict=True))),
        lambda x: np.zeros_like(x) + np.ones_like(x) * x,
    ],
)
def test_the_first_call_of_ordinary_code_compiles_its_whole_graph(function):
    decorated = sg.static_graph(function)
    for _ in range(3):
        np.testing.assert_allclose(decorated(X), function(X), rtol=1e-6)
        assert sg.stats(decorated).traces == 1


def test_a_large_results_base_gives_no_array_that_a_later_call_would_overwrite():
    double = sg.static_graph(lambda x: x * 2)
    base = double(np.ones(1024, np.float32)).base
    with pytest.raises(TypeError, match="use the array itself"):
        np.asarray(base)


def test_an_empty_mask_that_numpy_would_misread_is_refused():
    def select(x, convert):
        zeros = np.zeros(x.shape)
        zeros[x > 0] = 1
        return zeros[convert(x > 0)]

    empty = np.ones((0, 2))
    with pytest.raises(IndexError, match=r"numpy\.asarray\(mask\)"):
        sg.static_graph(lambda x: select(x, lambda mask: mask))(empty)
    assert sg.static_graph(lambda x: select(x, np.asarray))(empty).shape == (0,)


@pytest.mark.parametrize("index", [lambda k: list(range(3))[k], lambda k: np.eye(3)[k, :k]])
def test_a_0d_index_that_might_give_a_view_is_refused(index):
    with pytest.raises(TypeError, match=r"int\(array\)"):
        sg.static_graph(lambda k: index(k.squeeze()))(np.array([1]))
