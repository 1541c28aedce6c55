"""What a row of the op table cannot show: randomness, modes, extremes and state."""

import functools
import weakref

import numpy as np
import pytest
from scipy import special, stats

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.ir.movement import Assemble

ONES = np.ones((200, 100), np.float32)


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)
    sg.seed(0)


def test_dropout_keeps_the_mean_and_only_acts_in_training():
    y, mask = F.dropout(ONES, 0.25, return_mask=True)
    assert np.unique(y.array).tolist() == [0, np.float32(1 / 0.75)]
    assert y.array.mean() == pytest.approx(1, abs=0.02)
    assert (F.dropout(ONES, mask=mask).array == y.array).all()
    assert (F.dropout(ONES, 0.25).array != y.array).any()
    with sg.using_config("train", False):
        assert F.dropout(ONES).array is ONES


def test_noise_has_the_stated_distributions():
    normal = F.gaussian(ONES, ONES * np.float32(np.log(4))).array.ravel()
    assert stats.kstest(normal, stats.norm(1, 2).cdf).pvalue > 0.001
    slopes = -F.rrelu(-ONES, 0.1, 0.3).array.ravel()
    assert stats.kstest(slopes, stats.uniform(0.1, 0.2).cdf).pvalue > 0.001
    with sg.using_config("train", False):
        np.testing.assert_allclose(F.rrelu(-ONES, 0.1, 0.3).array, -0.2)
    logits = np.log(np.tile(np.float32([0.2, 0.8]), (20_000, 1)))
    assert F.gumbel_softmax(logits).array.argmax(1).mean() == pytest.approx(0.8, abs=0.01)
    outputs = F.simplified_dropconnect(ONES, ONES, ratio=0.2).array
    assert (outputs.mean(), outputs.var(0).mean()) == pytest.approx((100, 25), rel=0.05)


def test_samplers_follow_their_counts():
    counts = np.array([5, 0, 1, 10, 4])
    drawn = sg.utils.WalkerAlias(counts).sample((100, 400))
    assert drawn.dtype == np.int32 and 1 not in drawn
    np.testing.assert_allclose(np.bincount(drawn.ravel()) / drawn.size, counts / 20, atol=0.01)
    link, t = L.NegativeSampling(100, counts, 200, power=0.5), np.full(200, 1, np.int32)
    loss, samples = link(ONES, t, return_samples=True)
    assert loss.item() == pytest.approx(200 * 201 * np.log(2), rel=1e-5)
    shares = np.bincount(samples[:, 1:].ravel()) / 200**2
    np.testing.assert_allclose(shares, counts**0.5 / (counts**0.5).sum(), atol=0.01)
    assert [path for path, _ in link.namedlinks()] == ["/"]
    assert L.BlackOut(100, counts, 3)(ONES, t).item() == pytest.approx(-np.log(0.25 * 0.75**3))


@pytest.mark.filterwarnings("error")
def test_extreme_scores_give_exact_losses():
    x = np.float32([[30, -30, 1e4, -1e4]])
    losses = F.sigmoid_cross_entropy(x, np.int32([[1, 0, 0, 1]]), reduce="no").array
    np.testing.assert_allclose(losses, [[np.exp(-30), np.exp(-30), 1e4, 1e4]], rtol=1e-6)
    np.testing.assert_allclose(F.sigmoid(x).array, special.expit(x), rtol=1e-6)
    masked = sg.Variable(np.float32([[0, -np.inf, 0]]))
    loss = F.softmax_cross_entropy(masked, np.int32([0]))
    loss.backward()
    assert (loss.item(), masked.grad.tolist()) == (pytest.approx(np.log(2)), [[-0.5, 0, 0.5]])
    assert F.logsumexp(np.float32([np.inf, 0])).item() == np.inf


def test_float16_losses_survive_large_batches():
    x, t = np.zeros((70_000, 4), np.float16), np.zeros(70_000, np.uint8)
    loss = F.softmax_cross_entropy(x, t)
    assert (loss.dtype, loss.item()) == (np.float16, pytest.approx(np.log(4), rel=1e-3))
    assert F.accuracy(x, t).item() == 1
    assert F.rms_norm(x[:1] + 300).array.tolist() == [[1] * 4]


def test_copies_share_no_memory():
    x = np.ones((1, 3), np.float32)
    for y in F.copy(x, -1), F.tile(x, (4, 1)), F.repeat(x, 1):
        y.array[...] = 0
    assert x.all()


def test_sparse_matrices_round_trip():
    dense = np.float32([[[0, 1], [2, 0]], [[0, 0], [3, 0]]])
    sparse = sg.utils.to_coo(dense, ldnz=3)
    assert sparse.row.tolist() == [[0, 1, -1], [1, -1, -1]]
    assert (sparse.to_dense() == dense).all()
    assert (sg.utils.to_coo(dense[0]).to_dense() == dense[0]).all()


def test_forget_frees_values_and_gives_the_same_gradients():
    link, hidden = L.Linear(100, 5), []

    def block(x):
        h = F.tanh(link(x))
        hidden.append(weakref.ref(h.array))
        return F.dropout(h * h)

    def gradient(run):
        sg.seed(1)
        link.cleargrads()
        loss = F.sum(F.dropout(run(ONES)))
        kept = hidden[-1]() is not None
        loss.backward()
        return kept, link.W.grad.tolist(), F.dropout(ONES[0]).array.tolist()

    direct, recomputed = gradient(block), gradient(functools.partial(F.forget, block))
    assert (direct[0], recomputed[0]) == (True, False)
    assert direct[1:] == recomputed[1:]


def test_forget_updates_running_statistics_once():
    link = L.BatchNormalization(100)
    F.sum(F.forget(link, ONES)).backward()
    np.testing.assert_allclose(link.avg_mean, 0.1, rtol=1e-6)


def test_classifier_reports_and_finds_labels_by_keyword():
    model = L.Classifier(lambda x, scale: x * scale, label_key="labels")
    x, t = np.float32([[0, 1], [0, 1]]), np.int32([1, 0])
    reporter, seen = sg.Reporter(), {}
    reporter.add_observer("main", model)
    with reporter.scope(seen):
        loss = model(x, labels=t, scale=2)
    assert loss is model.loss and model.y.tolist() == [[0, 2], [0, 2]]
    values = {key: value.item() for key, value in seen.items()}
    assert values == {"main/loss": loss.item(), "main/accuracy": 0.5}


def test_crf_answers_in_the_order_of_its_sequences():
    link, xs = L.CRF1d(2), [np.float32([[0, 1]] * n) for n in (2, 1, 3)]
    scores, paths = link.argmax(xs, transpose=True)
    assert scores.array.tolist() == [2, 1, 3]
    assert [path.tolist() for path in paths] == [[1, 1], [1], [1, 1, 1]]
    losses = link(xs, paths, reduce="no", transpose=True).array
    np.testing.assert_allclose(losses, -np.log(special.expit(1)) * scores.array, rtol=1e-5)


def test_links_start_from_given_parameters():
    W = np.float32([[1, 2], [3, 4]])
    assert L.Linear.from_params(W, W[0])(W[:1]).array.tolist() == [[6, 13]]
    assert L.EmbedID.from_params(W)(np.int32([1])).array.tolist() == [[3, 4]]


def test_sequential_numbers_only_its_links():
    first, last = L.Linear(2, 3), L.Linear(3, 1)
    model = sg.Sequential(F.relu, last)
    model.insert(0, first)
    assert (len(model), model.index(last), F.relu in model) == (3, 2, True)
    assert dict(model.namedlinks(skipself=True)) == {"/0": first, "/1": last}
    shared = model.copy()
    assert shared[0] is not first and shared[0].W.array is first.W.array
    assert list(shared.children()) == [shared[0], shared[2]]
    assert model.pop(0) is first and last.name == "0"
    model += sg.Sequential(functools.partial(F.relu), sg.Sequential(F.tanh))
    assert model.count_by_layer_type("relu") == 2
    model.remove_by_layer_type("relu")
    assert list(model.flatten()) == [last, F.tanh]
    with pytest.raises(ValueError, match="callable"):
        model[0] = 3
    assert model[0] is last


def test_sequential_unpacks_tuples():
    model = sg.Sequential(F.separate, F.maximum)
    assert model(np.float32([[1, 4], [3, 2]])).array.tolist() == [3, 4]
    with pytest.raises(RuntimeError, match="no layers"):
        sg.Sequential()(ONES)


@pytest.mark.parametrize("wrap", [lambda function: function, sg.static_graph])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_linear_takes_weights_of_another_precision(dtype, wrap):
    W = sg.Variable(np.array([[1, 2]], np.float32))
    y = wrap(lambda x, W: F.linear(x, W))(np.array([[3, 4]], dtype), W)
    y.backward()
    assert (y.dtype, y.item()) == (dtype, 11)
    assert (W.grad.dtype, W.grad.tolist()) == (np.float32, [[3, 4]])


@pytest.mark.parametrize(("outsize", "shape"), [((None, None), (4, 4)), ((5, None), (5, 4))])
def test_an_output_size_of_none_is_inferred(outsize, shape):
    layer = L.Deconvolution2D(1, 1, 2, stride=2, outsize=outsize)
    assert layer(np.ones((1, 1, 2, 2), np.float32)).shape[2:] == shape


def test_pieces_of_a_split_share_one_gradient_array(monkeypatch):
    made, reference = [], Assemble.reference
    monkeypatch.setattr(Assemble, "reference", lambda *args: made.append(1) or reference(*args))
    x = sg.Variable(np.ones((20, 2)))
    sum(F.sum(row) * index for index, row in enumerate(F.separate(x))).backward()
    np.testing.assert_array_equal(x.grad.T, [np.arange(20)] * 2)
    assert len(made) == 1


def test_slice_gradients_overlap_and_write_to_no_other_array():
    x = sg.Variable(np.ones(4))
    slices = F.concat([x[:2], x[::-2]], axis=0)
    y = x + slices + F.tile(x[1:3], 2)
    seed = y.grad = np.array([1.0, 2, 4, 8])
    y.backward()
    np.testing.assert_array_equal(x.grad, [1 + 1, 2 + 2 + 8 + 5, 4 + 10, 8 + 4])
    np.testing.assert_array_equal(seed, [1, 2, 4, 8])


def test_slices_of_one_value_in_a_compiled_backward():
    x = sg.Variable(np.arange(4.0))
    sg.static_graph(lambda x: F.sum(x[:2] * x[2:]))(x).backward()
    np.testing.assert_array_equal(x.grad, [2, 3, 0, 1])


def test_mask_broadcast_by_numpy_replays():
    @sg.static_graph
    def masked(x, keep):
        return F.where(np.broadcast_to((keep > 0)[:, None], x.shape), x, -x)

    for sign in [1, -1] * 3:
        y = masked(np.ones((2, 3)), np.array([sign, -sign]))
        np.testing.assert_array_equal(y.array, [[sign] * 3, [-sign] * 3])
    assert sg.stats(masked).replays > sg.stats(masked).followed


@pytest.mark.parametrize("wrap", [lambda f: f, sg.static_graph])
def test_masks_are_scattered(wrap):
    rows, mask = np.array([0, 0, 1]), np.array([[1, 1], [0, 1], [0, 1]], bool)
    add = wrap(lambda a, b: F.scatter_add(a, rows, b))
    np.testing.assert_array_equal(add(np.zeros((2, 2)), mask).array, [[1, 2], [0, 1]])
    np.testing.assert_array_equal(add(np.zeros((2, 2), bool), mask).array, [[1, 1], [0, 1]])
    moved = wrap(lambda x: F.permutate(x, np.array([2, 0, 1]), inv=True))(mask)
    np.testing.assert_array_equal(moved.array, mask[[1, 2, 0]], strict=True)


@pytest.mark.parametrize("wrap", [lambda f: f, sg.static_graph])
def test_fmod_takes_unsigned_integers(wrap):
    t = np.array([1, 255, 7], np.uint8)
    np.testing.assert_array_equal(wrap(lambda t: F.fmod(t, 4))(t).array, t % 4, strict=True)


@pytest.mark.parametrize("wrap", [lambda f: f, sg.static_graph])
@pytest.mark.parametrize("count", [np.int64(3), np.uint8(3), np.array(3)])
def test_numpy_can_count_the_classes(wrap, count):
    t = np.arange(90, dtype=np.int32) % 3
    recall, _ = wrap(lambda t: F.recall(F.one_hot(t, count), t, count))(t)
    np.testing.assert_array_equal(recall.array, [1, 1, 1])
