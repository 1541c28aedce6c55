"""`capture_graph` gives a pure graph, and leaves the model as it was."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.capture import CaptureError, capture_graph
from staticgraph.ir import interpret, verify
from tests.capture.kit import batches, decorated_mlp

X, OTHER = batches(2)


def test_the_graph_computes_the_model_on_other_inputs():
    model = decorated_mlp(sg, sg.static_graph)()
    captured = capture_graph(model, X)
    verify(captured.graph)
    assert captured.labels == ["l1/W", "l1/b", "l2/W", "l2/b"]
    assert captured.arrays[0] is model.l1.W.array
    assert [node.op.name for node in captured.graph.nodes].count("linear") == 2
    (y,) = interpret(captured.graph, [OTHER, *captured.arrays])
    np.testing.assert_allclose(y, model.body(OTHER).array, rtol=1e-6)


def test_arguments_and_results_keep_their_structure():
    captured = capture_graph(lambda a, b: {"sum": a[0] + b, "rest": (b, 3)}, [X], b=sg.Variable(X))
    assert captured.structure == {"sum": 0, "rest": (1, 3)}
    np.testing.assert_array_equal(interpret(captured.graph, [X, OTHER])[0], X + OTHER)


def test_nothing_changes_but_lazy_parameters():
    model = sg.Sequential(L.BatchNormalization(4), F.dropout, L.LSTM(None, 3))
    sg.seed(0)
    captured = capture_graph(model, X)
    assert type(model[0].avg_mean) is np.ndarray and not model[0].avg_mean.any()
    assert model[2].h is None and model[2].upward.W.array.any()
    (y,) = interpret(captured.graph, [X, *map(np.copy, captured.arrays)])
    np.testing.assert_allclose(y, model(X).array, atol=1e-6)


def test_a_real_read_is_refused_at_its_line():
    with pytest.raises(CaptureError, match=r"x\.sum\(\) > 0"):
        capture_graph(lambda x: x if x.sum() > 0 else -x, X)


@pytest.mark.parametrize("is_of_a_link", [False, True])
def test_a_write_that_numpy_could_miss_is_refused(is_of_a_link):
    link, total = sg.Link(), np.zeros(3, np.float32)
    link.add_persistent("total", total)

    def accumulate(x):
        target = link.total if is_of_a_link else total[...]
        target += F.relu(x).array
        return F.identity(total * 1)

    link.forward = accumulate
    with pytest.raises(CaptureError, match="cannot be captured"):
        capture_graph(link, np.ones(3, np.float32))
    assert not total.any()
