"""Layers inside decorated chains, and the compiled convolution over many geometries."""

import io

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from tests.links.programs_single import SPECTRAL, drawn, state_of
from tests.links.programs_training import LogCosh, ScaledSoftsign


class Masked(sg.FunctionNode):
    """Is handed an array that is still pending in a decorated call."""

    def __init__(self, mask):
        self.mask = mask

    def forward(self, inputs):
        return (inputs[0] * self.mask,)

    def backward(self, indexes, grad_outputs):
        return Masked(self.mask).apply(grad_outputs)


def with_user_functions(link, x):
    (h,) = ScaledSoftsign().apply((link(x), link.b))
    return LogCosh()(Masked(h.array > 0).apply((h,))[0], x)


MODELS = {
    "lazy LSTM": (lambda: L.LSTM(4), sg.Link.__call__, True),
    "lazy batch normalization": (lambda: L.BatchNormalization(axis=0), sg.Link.__call__, True),
    "batch normalization": (lambda: L.BatchNormalization(4), sg.Link.__call__, True),
    "spectral": (lambda: L.Linear(4).add_hook(SPECTRAL(use_gamma=True)), sg.Link.__call__, True),
    "user functions": (lambda: L.Linear(4, 4), with_user_functions, False),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_decorated_chain_trains_as_an_undecorated_one(name):
    build, call, replays = MODELS[name]

    def train(decorate):
        class Net(sg.Chain):
            @decorate
            def forward(self, x):
                return call(self.link, x)

        np.random.seed(0)
        net = Net(link=build())
        optimizer = sg.optimizers.SGD(0.1).setup(net)
        for _ in range(16):
            loss = F.sum(F.sin(net(drawn((3, 4), np.random))))
            optimizer.update(F.identity, loss)
            loss.unchain_backward()
        return net

    eager, static = train(lambda forward: forward), train(sg.static_graph)
    for ours, theirs in zip(state_of(static).values(), state_of(eager).values(), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)
    stats = sg.stats(static)
    assert stats.fallbacks == 0
    sg.explain(static, text := io.StringIO())
    assert (stats.replays > stats.followed) == replays, text.getvalue()
    assert "contextlib" not in text.getvalue()


@pytest.mark.parametrize("count", [1, 5000])
def test_positions_to_split_at_are_read_afresh(count):
    positions = np.full(count, 1)
    first = sg.static_graph(
        lambda x: F.split_axis(x, positions[:1] if count > 1 else positions, 0)[0]
    )
    for size in (1, 1, 1, 1, 3):
        positions[0] = size
        assert len(first(np.ones(4, np.float32))) == size


def test_compiled_convolutions_are_eager():
    rng = np.random.RandomState(0)
    for _ in range(5):
        rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 9])
        ksize, stride, dilate = (tuple(rng.randint(1, 4, rank)) for _ in range(3))
        pad, size = tuple(rng.randint(3, size=rank)), tuple(rng.randint(7, 11, rank))
        inputs, outputs, batch = *rng.choice([1, 3, 8, 17], 2), rng.randint(1, 4)
        settings = stride, pad, bool(rng.randint(2)), dilate, groups

        def step(*arrays, settings=settings):
            operands = list(map(sg.Variable, arrays))
            y = F.convolution_nd(*operands, *settings)
            pooled = F.max_pooling_nd(y, 3, 2, 1), F.average_pooling_nd(y, 2, 1, 1)
            return [y, *sg.grad([F.sum(h * h) for h in pooled], operands)]

        shapes = [
            (batch, inputs * groups, *size),
            (outputs * groups, inputs, *ksize),
            (outputs * groups,),
        ]
        arrays = drawn(shapes, rng)
        for ours, theirs in zip(sg.static_graph(step)(*arrays), step(*arrays), strict=True):
            tolerance = 1e-4 * abs(theirs.array).max()
            np.testing.assert_allclose(
                ours.array, theirs.array, 0, tolerance, err_msg=f"{shapes} {settings}"
            )
