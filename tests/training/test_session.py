import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.training import Session, TrainingConfig, TrainingListener

X, T = np.random.RandomState(0).randn(10, 3).astype("f"), np.int32(np.arange(10) % 2)
DATA = sg.datasets.TupleDataset(X, T)


def network():
    np.random.seed(0), sg.seed(0)
    return sg.Sequential(L.Linear(None, 4), L.BatchNormalization(4), F.dropout, L.Linear(None, 2))


def session_of(model, **options):
    optimizer = sg.optimizers.MomentumSGD(0.1)
    return Session(
        model, TrainingConfig(F.softmax_cross_entropy, optimizer, [F.accuracy], **options)
    )


def by_fit(session):
    session.fit(DATA, 2, 4, validation=DATA)


def by_hand(session):
    for _ in range(2):
        for x, t in session.iterate_dataset(DATA, 4):
            with session.gradient_collector() as collector:
                collector.backward(session.loss(session.forward(x), t))
            session.step()
        session.validate_batch(X, T)
        session.end_epoch()


@pytest.mark.parametrize("static", [False, True], ids=["eager", "static"])
@pytest.mark.parametrize("drive", [by_fit, by_hand])
def test_equals_a_plain_loop(drive, static):
    plain = network()
    optimizer = sg.optimizers.MomentumSGD(0.1).setup(plain)
    for _ in range(2):
        total = 0
        for batch in sg.iterators.SerialIterator(DATA, 4, repeat=False):
            x, t = sg.dataset.concat_examples(batch)
            loss = F.softmax_cross_entropy(plain(x), t)
            optimizer.update(lambda loss=loss: loss)
            total += loss.item() * len(t)
    with sg.using_config("train", False):
        y = plain(X)

    with session_of(network(), static=static) as session:
        drive(session)
        np.testing.assert_allclose(session.evaluate(X).array, y.array, atol=1e-5)
        assert all(param.grad is None for param in session.model.params())
    epoch, iteration, means = session.training_result
    assert (epoch, iteration, len(session.metrics["validate_loss"])) == (2, 6, 2)
    assert means["train_loss"] == pytest.approx(total / 10, 1e-4)
    assert means["validate_accuracy"] == pytest.approx(F.accuracy(y, T).item())


def test_gradients_add_up_until_the_step():
    with session_of(model := L.Linear(3, 2)) as session, session.gradient_collector() as collector:
        with pytest.raises(RuntimeError, match="no gradients"):
            session.step()
        collector.backward(session.loss(session.forward(X), T))
        once = model.W.grad.copy()
        collector.backward(session.loss(session.forward(X), T))
        np.testing.assert_allclose(model.W.grad, 2 * once)
    with pytest.raises(RuntimeError, match="closed"):
        session.forward(X)


def test_initialize_sizes_and_fills_weights_and_touches_no_state():
    model = sg.Sequential(L.EmbedID(5, 3), L.LSTM(None, 4), L.BatchNormalization(4), L.Linear(2))
    session = session_of(model, initializer=0.5)
    with pytest.raises(RuntimeError, match="initialize"):
        session.forward(T)
    session.initialize(((2,), np.int32))
    assert model[3].W.array.tolist() == [[0.5] * 4] * 2 and not model[3].b.array.any()
    assert model[1].h is None and (model[2].avg_var == 1).all()


def test_listeners_and_metrics():
    class Listener(TrainingListener):
        def __getattribute__(self, name):
            return lambda session: events.append(name.removeprefix("on_"))

    events = []
    with session_of(network(), listeners=[Listener()], static=False) as session:
        session.fit(DATA, 1, 10, DATA)
        session.notify_listeners(lambda listener: listener.on_custom(session))
    session.close()
    batches = ["training_batch", "validation_batch"]
    assert events == ["training_begin", *batches, "epoch", "custom", "training_end"]
    for value in range(11):
        session.add_metric("size", value)
    assert (session.metrics.percentile("size", 90), session.metrics.mean("size")) == (9, 5)
    assert len(session.metrics["train_batch"]) == 1


def test_several_inputs_and_bad_examples():
    with session_of(L.Bilinear(3, 3, 2), static=False) as session:
        assert session.fit(sg.datasets.TupleDataset(X, X, T), 1, 5).iteration == 2
        with pytest.raises(TypeError, match="tuple"):
            session.fit(X, 1, 5)
