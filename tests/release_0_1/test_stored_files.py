"""What release 0.1 wrote opens whole, and leads to the values that it reached itself.

`version_1.schedule`, among the tests of export, is also its work, and holds every operation.
"""

import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
from staticgraph import serializers
from tests.release_0_1 import record
from tests.release_0_1.record import STORED

EXPECTED = json.loads((STORED / "expected.json").read_text())


def assert_recorded(found, name):
    np.testing.assert_allclose(found, EXPECTED[name], rtol=1e-4, atol=1e-5)


def assert_holds_all_of(name, target, folder):
    serializers.save_npz(folder / "again.npz", target)
    with np.load(STORED / name) as old, np.load(folder / "again.npz") as new:
        for key in old:
            if not key.endswith("elapsed_time"):
                np.testing.assert_array_equal(new[key], old[key], err_msg=key)


@pytest.mark.parametrize("form", record.FORMATS)
def test_a_model_and_its_optimizer_train_on(form, tmp_path):
    optimizer, load = record.optimizer_of(seed=5), getattr(serializers, f"load_{form}")
    for name, target in ("model", optimizer.target), ("optimizer", optimizer):
        load(STORED / f"{name}.{form}", target)
        assert_holds_all_of(f"{name}.npz", target, tmp_path)
    assert_recorded(record.predict(optimizer.target.predictor), "scores")
    record.train(optimizer)
    assert_recorded(record.weights(optimizer.target), "trained")


def test_a_snapshot_opens_whole(tmp_path):
    trainer = record.trainer_of(5, tmp_path)
    serializers.load_npz(STORED / record.SNAPSHOT, trainer)
    assert_holds_all_of(record.SNAPSHOT, trainer, tmp_path)


@pytest.mark.parametrize("static", [False, True])
def test_a_run_resumes_from_its_folder(static, tmp_path):
    shutil.copy(STORED / record.SNAPSHOT, tmp_path)
    (trainer := record.trainer_of(5, tmp_path, static)).run()
    assert_recorded(record.outcome(trainer), "resumed")


def test_a_saved_schedule_predicts():
    predict = serializers.load_schedule(STORED / "model.schedule")
    assert_recorded(predict(record.X[:2]).array, "scores")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it downloads"))
    root = shutil.copytree(STORED / "cache", tmp_path / "cache")
    monkeypatch.setenv("CHAINER_DATASET_ROOT", str(root))
    return root


def test_the_dataset_cache_needs_no_download(cache):
    assert_recorded(record.cached_datasets(), "datasets")
    assert sg.datasets.get_ptb_words_vocabulary() == {"a": 0, "b": 1, "c": 2, "<eos>": 3}
    (kept,) = (cache / "_dl_cache").iterdir()
    assert Path(sg.dataset.cached_download(record.URL)) == kept
    assert kept.read_text() == "kept"


def test_a_pickle_dataset_reads():
    with sg.datasets.open_pickle_dataset(STORED / "examples.pickle") as examples:
        np.testing.assert_equal(examples[:], [(record.X[0], "first"), (record.X[1], "second")])
