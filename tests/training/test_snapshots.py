import functools
import os

import pytest

import staticgraph as sg
from staticgraph import serializers
from staticgraph.training import extensions as E
from tests.training.record import small_trainer

WRITERS = [
    "SimpleWriter",
    "ThreadWriter",
    "ThreadQueueWriter",
    "ProcessWriter",
    "ProcessQueueWriter",
]


@pytest.mark.parametrize("writer", WRITERS)
def test_retains_the_newest_and_resumes_from_them(tmp_path, writer):
    def run(iterations):
        trainer, optimizer = small_trainer(sg, tmp_path, iterations)
        trainer.extend(E.ExponentialShift("lr", 0.5))
        trainer.extend(lambda t: seen.append((t.updater.iteration, optimizer.lr)), priority=1000)
        options = {"writer": getattr(E.snapshot_writers, writer)(), "n_retains": 2}
        trainer.extend(E.snapshot(autoload=True, **options), trigger=(1, "iteration"))
        trainer.run()

    seen = []
    (tmp_path / "snapshot_iter_1.best").touch()
    run(10), run(11)
    assert seen == [(i, 0.5**i) for i in range(1, 12)]
    assert sorted(os.listdir(tmp_path)) == [f"snapshot_iter_{i}" for i in ("1.best", 10, 11)]


def fail_half_way(path, target):
    with open(path, "w") as file:
        file.write("half")
    raise OSError("no space left")


@pytest.mark.parametrize("writer", WRITERS)
def test_failed_snapshot_raises_and_leaves_the_previous_one(tmp_path, writer):
    trainer, optimizer = small_trainer(sg, tmp_path)
    (tmp_path / "model").write_text("previous")
    writer = getattr(E.snapshot_writers, writer)(fail_half_way)
    trainer.extend(E.snapshot_object(optimizer.target, "model", writer=writer))
    with pytest.raises(OSError, match="no space"):
        trainer.run()
    assert os.listdir(tmp_path) == ["model"] and (tmp_path / "model").read_text() == "previous"


def train(out, iterations, **options):
    """Take a snapshot at each iteration, and return the iterations that ran."""
    trainer, ran = small_trainer(sg, out, iterations)[0], []
    trainer.extend(lambda t: ran.append(t.updater.iteration))
    trainer.extend(E.snapshot(**options), trigger=(1, "iteration"))
    trainer.run()
    return ran


def date_files(folder, *names):
    for seconds, name in enumerate(names):
        os.utime(folder / name, (seconds, seconds))


def test_a_condition_chooses_which_snapshots_are_taken(tmp_path):
    train(tmp_path, 4, condition=iter([False, True, True, False]).__next__)
    assert sorted(os.listdir(tmp_path)) == ["snapshot_iter_2", "snapshot_iter_3"]


def test_a_copied_folder_resumes_from_the_last_iteration(tmp_path):
    train(tmp_path, 10, n_retains=2)
    date_files(tmp_path, "snapshot_iter_10", "snapshot_iter_9")
    assert train(tmp_path, 11, n_retains=2, autoload=True) == [11]
    assert sorted(os.listdir(tmp_path)) == ["snapshot_iter_10", "snapshot_iter_11"]


def test_a_new_run_keeps_its_newest_beside_those_of_a_longer_one(tmp_path):
    train(tmp_path, 9, n_retains=1)
    train(tmp_path, 3, n_retains=1)
    assert sorted(os.listdir(tmp_path)) == ["snapshot_iter_3", "snapshot_iter_9"]


def test_names_without_progress_are_ordered_by_time(tmp_path):
    for name in "after_7", "after_8":
        (tmp_path / name).touch()
    date_files(tmp_path, "after_8", "after_7")
    train(tmp_path, 1, filename="after_{.elapsed_time:.0f}", n_retains=2)
    assert "after_8" not in (names := os.listdir(tmp_path)) and "after_7" in names


@pytest.mark.parametrize("name", ["npz", "hdf5", "safetensors"])
def test_autoload_knows_a_format_by_its_file(tmp_path, name):
    train(tmp_path, 2, savefun=functools.partial(getattr(serializers, f"save_{name}")))
    assert train(tmp_path, 3, autoload=True) == [3]


def test_a_snapshot_reaches_the_disk_once_before_it_gets_its_name(tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        synced.append((os.fstat(descriptor).st_size, (tmp_path / "snapshot_iter_1").exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    train(tmp_path, 1)
    assert synced == [((tmp_path / "snapshot_iter_1").stat().st_size, False)]
