"""What has a counterpart in PyTorch gives its values, and what has another name says so."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import training
from tests.pytorch import pairs
from tests.pytorch.first_attempts import ATTEMPTS, PRELUDE

with np.load(pairs.RECORD) as file:
    RECORDED = dict(file)

# The start of each attempt that fails, and what its error has to name.
OUR_SPELLINGS = {
    "(logits.argmax(dim": "axis=", "x.mean(dim": "axis=", "x.clamp": "x.clip",
    "x.view": "x.reshape",
    "seq.permute": "x.transpose", "seq.transpose": "x.swapaxes", "x.unsqueeze": "F.expand_dims",
    "x.to(": "x.to_device", "x.half": "x.astype", "x.clone": "F.identity", "F.cat": "F.concat",
    "x.masked_fill": "F.where", "F.softmax": "axis=", "F.cross_entropy": "F.softmax_cross_entropy",
    "F.mse_loss": "F.mean_squared_error", "F.adaptive_avg": "F.adaptive_average_pooling_2d",
    "F.dropout": "ratio=", "sg.randn": "numpy.random.randn", "sg.manual_seed": "sg.seed",
    "with sg.no_grad": "sg.no_backprop_mode", "class Net(sg.nn": "sg.Chain",
    "class Net(sg.Chain": "init_scope", "assert L.Linear": "L.Dense", "L.Conv2d": "L.Convolution2D",
    "L.Embedding": "L.EmbedID", "sum(p.numel": "link.params()", "model.eval": "using_config",
    "model.zero_grad": "cleargrads", "model.load_state": "load_npz",
    "sg.optimizers.Adam(": ".setup(model)", "opt = sg.optimizers.SGD": "optimizer.update()",
    "sg.optimizers.SGD": "MomentumSGD",
}  # fmt: skip
UNHELPED = "x.size(0)"  # `size` is NumPy's plain int, whose error is Python's own.


@pytest.mark.parametrize("attempt", [x for x in ATTEMPTS if x != UNHELPED])
def test_a_first_attempt_works_or_is_told_our_spelling(attempt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(PRELUDE, names := {})
    ours = next((x for start, x in OUR_SPELLINGS.items() if attempt.startswith(start)), None)
    if ours is None:
        exec(attempt, names)
        return
    with pytest.raises((AttributeError, TypeError, ValueError, sg.ShapeError)) as caught:
        exec(attempt, names)
    assert ours in str(caught.value).partition("fix:")[2]


def holding(link, **variables):
    vars(link).update(variables)
    return link


def attention(parameters):
    link = L.MultiHeadAttention(8, 2, memory_width=parameters[2].shape[1])
    for i, layer in enumerate([link.query, link.key, link.value, link.out]):
        holding(layer, W=parameters[2 * i], b=parameters[2 * i + 1])
    return link


@pytest.mark.parametrize("name", pairs.PAIRS)
def test_values_and_gradients_are_pytorchs(name):
    shapes, ours, _ = pairs.PAIRS[name]
    xs = list(map(sg.Variable, pairs.draw(name, shapes)))
    names = {"F": F, "L": L, "holding": holding, "attention": attention}
    y, total = pairs.evaluate(ours, xs, names, np.asarray)
    gradients = [0 * x if g is None else g for x, g in zip(xs, sg.grad([total], xs), strict=True)]
    for index, actual in enumerate([y, *gradients]):
        expected = RECORDED[f"{name}#{index}"]
        tolerance = 2e-5 * max(abs(expected).max(), 1)
        np.testing.assert_allclose(actual.array, expected, 0, tolerance, strict=True)


@pytest.mark.parametrize("static", [False, True])
def test_adamw_with_groups_and_a_cosine_is_pytorchs(static, tmp_path):
    model = sg.Link()
    with model.init_scope():
        model.a, model.b = map(sg.Parameter, pairs.draw("AdamW", [(3,), (3,)]))
    optimizer = sg.optimizers.AdamW(**pairs.ADAMW).setup(model)
    optimizer.add_group([model.b], lr=0.02, weight_decay=0)
    updater = training.StandardUpdater(
        [np.ones(3, np.float32)],
        optimizer,
        loss_func=lambda x: (model.a * model.a * model.b * x).sum(),
        static=static,
    )
    schedule = training.extensions.CosineShift("lr", pairs.STEPS)
    training.Trainer(updater, (pairs.STEPS, "iteration"), tmp_path, [schedule]).run()
    np.testing.assert_allclose([model.a.array, model.b.array], RECORDED["AdamW"], 1e-5)
    assert not static or sg.stats(updater.step).replays > sg.stats(updater.step).followed
