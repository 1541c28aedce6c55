"""Files that Chainer wrote load here, and training goes on with the numbers that it got."""

import functools
import io
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
from staticgraph import serializers
from tests.serializers import record_checkpoints as recipe

FOLDER = Path(__file__).with_name("chainer")
assert_close = functools.partial(np.testing.assert_allclose, rtol=5e-4, atol=5e-5)


def arrays_in(file):
    with np.load(file) as npz:
        return dict(npz)


EXPECTED = arrays_in(FOLDER / "expected.npz")


def loaded(name, obj, **options):
    load = serializers.load_hdf5 if name.endswith(".h5") else serializers.load_npz
    load(FOLDER / name, obj, **options)
    return obj


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_model_and_optimizer(suffix):
    model = loaded("model" + suffix, recipe.make_model(sg))
    assert_close(recipe.predict(sg, model), EXPECTED["output"])
    optimizer = loaded("adam" + suffix, recipe.make_optimizer(sg, model))
    for name, obj in ("model.npz", model), ("adam.npz", optimizer):
        serializers.save_npz(file := io.BytesIO(), obj)
        file.seek(0)
        np.testing.assert_equal(arrays_in(file), arrays_in(FOLDER / name))
    assert_close(recipe.fixed_batch_losses(optimizer), EXPECTED["adam_losses"])


def test_model_inside_a_snapshot():
    path, model = "updater/model:main/predictor/", recipe.make_model(sg)
    with pytest.raises(KeyError, match=f"path='{path}'"):
        loaded(recipe.SNAPSHOT, model)
    loaded(recipe.SNAPSHOT, model, path=path)
    assert_close(recipe.predict(sg, model), EXPECTED["output"])


def test_resumed_training(tmp_path):
    trainer, losses = recipe.make_trainer(sg, model := recipe.make_model(sg), tmp_path)
    loaded(recipe.SNAPSHOT, trainer).run()
    assert_close(losses, EXPECTED["losses"])
    assert_close(recipe.log_table(trainer), EXPECTED["log"])
    assert_close(recipe.predict(sg, model), EXPECTED["final"])


def test_our_snapshot_has_every_key_of_chainers(tmp_path):
    recipe.make_trainer(sg, recipe.make_model(sg), tmp_path)[0].run()
    ours, theirs = arrays_in(tmp_path / recipe.SNAPSHOT), arrays_in(FOLDER / recipe.SNAPSHOT)
    for key, array in theirs.items():
        assert (ours[key].shape, ours[key].dtype.kind) == (array.shape, array.dtype.kind), key


@pytest.mark.parametrize("fault", ["shape", "key"])
def test_fresh_optimizer_is_untouched_by_a_file_that_does_not_fit(fault):
    table = arrays_in(FOLDER / "adam.npz")
    last = "predictor/reader/0/w7/v"
    table[last if fault == "shape" else "renamed"] = table.pop(last)[:1]
    optimizer = recipe.make_optimizer(sg, recipe.make_model(sg))
    with pytest.raises((KeyError, ValueError), match=last):
        serializers.NpzDeserializer(table).load(optimizer)
    assert optimizer.t == 0
    assert all(param.update_rule.state is None for param in optimizer.target.params())
