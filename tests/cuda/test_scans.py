"""Loops in one recording, and loops that the host drives."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.compiler.targets.cuda import program
from tests.cuda.backends import to_host
from tests.functions import test_scan as programs


@pytest.mark.parametrize(
    ("case", "is_driven"),
    [
        (programs.nested_values, False),
        (programs.holds_a_scan, False),
        (programs.holds_a_scan, True),
    ],
)
def test_a_scan_is_the_plain_loop(host, case, is_driven, monkeypatch):
    monkeypatch.setattr(program, "_MOST_LAUNCHES", 0 if is_driven else 10**6)
    programs.compare(case, "inside", [(5, 2)] * 3)


def test_one_recording_serves_all_lengths(host):
    shapes = [(6, 2), (9, 3), (4, 7), (15, 5)]
    assert sg.stats(programs.compare(programs.draws_random_numbers, "inside", shapes)).traces <= 3


@pytest.mark.parametrize("is_inside", [False, True])
def test_training_on_the_device_is_eager_modes(gpu, is_inside):
    def train(jit):
        np.random.seed(0)
        sg.seed(0)
        model = sg.Chain(rnn=L.NStepBiRNNTanh(1, 3, 4, 0.0), cell=L.Linear(8, 8))
        model.to_device(gpu.device)
        optimizer = sg.optimizers.SGD(0.003).setup(model)

        def forward(xs):
            rows = F.concat(model.rnn(None, xs)[1], 0)[:, None]
            return F.sum(
                F.scan(lambda h, x: (F.dropout(model.cell(h)) + x, h), rows[0], rows)[1] ** 2
            )

        def step(xs):
            model.cleargrads()
            loss = forward(xs)
            loss.backward()
            optimizer.update()

        step, forward = (jit(step), forward) if is_inside else (step, jit(forward))
        for _ in range(3):
            step([gpu.send(np.random.rand(n, 3).astype("f") / 4) for n in (2, 3, 1)])
        return np.concatenate([to_host(p.array).ravel() for _, p in sorted(model.namedparams())])

    np.testing.assert_allclose(train(sg.static_graph), train(lambda f: f), 1e-3, 1e-4)


def test_a_scan_with_changing_lengths_is_the_cpus(gpu):
    """The host queues more passes than its ring of uploads holds."""

    def last(xs):
        return F.scan(lambda h, x: (F.tanh(h) + x, h), xs[0], xs)[0].array

    decorated = sg.static_graph(last)
    for length in 5, 9, 7, 150, 3:
        xs = np.random.default_rng(length).standard_normal((length, 4), "f")
        np.testing.assert_allclose(decorated(gpu.send(xs)).get(), last(xs), 1e-4, 1e-5)
    assert sg.stats(decorated).traces <= 3
