"""A run keeps what another has left in its folder."""

import json

import numpy as np
import pytest

import staticgraph as sg
from staticgraph import training
from staticgraph.training import extensions


def train(folder, epochs, filename, **options):
    model = sg.links.Linear(1, 1)
    batches = sg.iterators.SerialIterator(np.ones((1, 1), np.float32), 1)
    updater = training.StandardUpdater(batches, sg.optimizers.SGD().setup(model))
    trainer = training.Trainer(updater, (epochs, "epoch"), folder, [extensions.LogReport()])
    trainer.extend(extensions.snapshot(filename=filename, **options))
    trainer.run()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


NAMES = ["iter_{.updater.iteration}", "latest"]


@pytest.mark.parametrize("filename", [*NAMES, lambda trainer: "latest"])
def test_replaced_snapshots_and_logs_are_kept(tmp_path, filename):
    runs = []
    for _ in range(3):
        train(tmp_path, 2, filename)
        runs.append(contents(tmp_path))
    assert runs[0] != runs[1] != runs[2]
    assert [contents(folder) for folder in sorted(tmp_path.glob("earlier*"))] == runs[:2]


@pytest.mark.parametrize("filename", NAMES)
def test_a_resumed_run_copies_nothing(tmp_path, filename):
    for epochs in 2, 4:
        train(tmp_path, epochs, filename, autoload=True)
    assert len(json.loads((tmp_path / "log").read_text())) == 4
    assert not list(tmp_path.glob("earlier*"))


@pytest.mark.posix
def test_the_copy_of_a_private_snapshot_is_private(tmp_path):
    train(tmp_path, 1, "latest")
    (tmp_path / "latest").chmod(0o600)
    train(tmp_path, 1, "latest")
    assert (tmp_path / "earlier1/latest").stat().st_mode & 0o777 == 0o600
