"""Attention's cache and masks, test mode for one part, and what a model shows of itself."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L

X = np.random.RandomState(0).randn(2, 9, 8).astype(np.float32)


@pytest.mark.parametrize("static", [False, True])
def test_a_cache_gives_what_the_whole_sequence_gives(static):
    attention, real = L.MultiHeadAttention(8, 2, rotary=True), np.ones((2, 9), bool)
    real[1, 1] = False
    cache = attention.new_cache(2, 9)

    def step(x, real):
        with sg.no_backprop_mode():
            return attention(x, causal=True, key_mask=real, cache=cache).array

    step = sg.static_graph(step) if static else step
    for x in X, -X:
        cache.reset_state()
        parts = [step(x[:, :2].copy(), real)] + [step(x[:, [i]].copy(), real) for i in range(2, 9)]
        expected = attention(x, causal=True, key_mask=real).array
        np.testing.assert_allclose(np.concatenate(parts, 1), expected, atol=1e-5)
    keys = cache.keys.copy()
    with pytest.raises(IndexError, match="position in the cache"):
        step(X[:, :1].copy(), real)
    assert cache.length == 9 and (cache.keys == keys).all()
    assert not static or sg.stats(step).replays - sg.stats(step).followed >= 8


def test_a_mask_of_three_axes_is_one_for_each_sample():
    attention, mask = L.MultiHeadAttention(8, 2), np.random.rand(2, 9, 9) < 0.5
    alone = attention(X[1:], mask=mask[1]).array
    np.testing.assert_allclose(attention(X, mask=mask).array[1:], alone, atol=1e-6)
    with pytest.raises(sg.ShapeError, match="key_mask"):
        attention(X, mask=mask[:, 0])


def test_a_transformer_block_trains_as_in_eager_mode():
    def losses(decorate):
        np.random.seed(0), sg.seed(0)
        attention = L.MultiHeadAttention(8, 2, dropout_ratio=0.1, rotary=True)
        model = sg.Sequential(L.RMSNormalization(), attention, L.LayerNormalization(), L.Dense(3))
        optimizer = sg.optimizers.SGD(0.1).setup(model)

        def step(x):
            loss = (model(x) ** 2).mean()
            optimizer.update(lambda: loss)
            return loss

        step = decorate(step)
        return [float(step(X)) for _ in range(7)], step

    actual, step = losses(sg.static_graph)
    np.testing.assert_allclose(actual, losses(lambda f: f)[0], 1e-4)
    assert sg.stats(step).replays > sg.stats(step).followed


def test_a_part_kept_in_test_mode():
    trunk = sg.Sequential(L.BatchNormalization(8), F.dropout)
    model, x = sg.Sequential(trunk, L.BatchNormalization(8)), X[0]
    step = sg.static_graph(lambda x: (model(x), trunk(x))[1])
    for keep in True, False, True:
        trunk.keep_in_test_mode(keep)
        before = [link.avg_mean.copy() for link in (trunk[0], model[1])]
        assert [bool(step(x).all()) for _ in range(5)] == [keep] * 5 and sg.config.train
        assert (trunk[0].avg_mean == before[0]).all() == keep
        assert (model[1].avg_mean != before[1]).any()
    assert sg.stats(step).replays - sg.stats(step).followed >= 6


def test_test_mode_is_refused_where_it_could_not_hold():
    class Old(sg.Link):
        def __call__(self, x):
            return F.dropout(x)

    with pytest.raises(TypeError, match="rename Old.__call__"):
        sg.Sequential(Old()).keep_in_test_mode()


def test_repr_shows_every_layer():
    text = repr(L.Classifier(sg.Sequential(L.Linear(4, 16), F.relu, L.EmbedID(5, 3))))
    assert "(1): relu" in text and "    (2): EmbedID(in_size=5, out_size=3)" in text


def test_summary_counts_tied_weights_once_and_changes_no_state():
    layers = L.Linear(8, 8), L.BatchNormalization(8), L.Linear(8, 8), L.LSTM(2)
    layers[2].W = layers[0].W
    layers[3].freeze()
    found = sg.summary(sg.static_graph(sg.Sequential(*layers)), X[0])
    assert [row.kind for row in found.rows[1:5]] == [type(x).__name__ for x in layers]
    assert found.rows[0].shapes == [(9, 2)] and found.rows[1].shapes == [(9, 8)]
    assert (found.parameters, found.trainable) == (96 + 88, 96)
    assert layers[3].h is None and not layers[1].avg_mean.any()


def test_a_repeated_lstm_has_new_weights():
    first, second = L.LSTM(3, 3).repeat(2)
    assert first.upward.W.all() and (first.lateral.W != second.lateral.W).all()
    assert first.upward.b.tolist() == L.LSTM(3, 3).upward.b.tolist()


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("decorate", [lambda f: f, sg.static_graph], ids=["eager", "static"])
def test_a_float_mask_gives_padding_to_no_query(decorate, is_cached):
    attention = L.MultiHeadAttention(8, 2)
    x = np.random.default_rng(0).standard_normal((2, 4, 8), np.float32)
    key_mask = np.arange(4) >= [[2], [0]]  # The first two queries are left with no key.

    def attend(x, mask):
        cache = attention.new_cache(2, 4) if is_cached else None
        x = sg.Variable(x)
        y = attention(x, mask=mask, key_mask=key_mask, causal=True, cache=cache)
        return y.array, sg.grad([(y * y).sum()], [x])[0].array

    expected, attend = attend(x, None), decorate(attend)
    for mask in np.zeros((4, 4)), np.ones((4, 4)), np.where(np.tri(4), 0, -np.inf):
        np.testing.assert_allclose(attend(x, mask.astype(np.float32)), expected, atol=1e-4)
