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
    assert sorted(os.listdir(tmp_path)) == ["earlier1", "model"]
    assert (tmp_path / "model").read_text() == "previous"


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


def test_names_without_progress_are_ordered_by_the_iteration_inside(tmp_path):
    train(tmp_path, 2)
    for old, new in ("snapshot_iter_1", "after_8"), ("snapshot_iter_2", "after_7"):
        (tmp_path / old).rename(tmp_path / new)
    date_files(tmp_path, "after_7", "after_8")
    assert train(tmp_path, 3, filename="after_{.elapsed_time:.0f}", autoload=True) == [3]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("writer", ["SimpleWriter", "ThreadQueueWriter"])
def test_a_longer_run_leaves_the_files_of_a_shorter_one(tmp_path, writer):
    train(tmp_path, 4, n_retains=2)
    before = contents(tmp_path)
    train(tmp_path, 8, n_retains=2, writer=getattr(E.snapshot_writers, writer)())
    train(tmp_path, 10, n_retains=2, autoload=True)
    after = contents(tmp_path)
    assert after.keys() - before.keys() == {"snapshot_iter_9", "snapshot_iter_10"}
    assert before.items() < after.items()


def test_another_runs_file_is_aside_while_its_name_is_needed(tmp_path):
    train(tmp_path, 2, n_retains=1)
    (first,) = contents(tmp_path).values()
    train(tmp_path, 2, n_retains=1)
    assert contents(tmp_path)["snapshot_iter_2.earlier1"] == first
    train(tmp_path, 3, n_retains=1, autoload=True)
    assert sorted(os.listdir(tmp_path)) == ["snapshot_iter_2", "snapshot_iter_3"]
    assert contents(tmp_path)["snapshot_iter_2"] == first


def test_a_name_that_was_given_back_after_the_last_snapshot_is_not_taken_for_ones_own(tmp_path):
    train(tmp_path, 2, n_retains=1)
    before = contents(tmp_path)
    train(tmp_path, 3, n_retains=1)
    train(tmp_path, 5, n_retains=1, autoload=True)
    assert before.items() < contents(tmp_path).items() and len(os.listdir(tmp_path)) == 2


def test_a_failed_write_gives_another_runs_name_back(tmp_path):
    train(tmp_path, 1, n_retains=1)
    before = contents(tmp_path)
    with pytest.raises(OSError, match="no space"):
        train(tmp_path, 1, n_retains=1, savefun=fail_half_way)
    assert contents(tmp_path) == before


def test_a_run_resumed_into_another_folder_owns_nothing_there(tmp_path):
    for name in "ab":
        train(tmp_path / name, 2, n_retains=2)
    before = contents(tmp_path / "b")
    trainer = small_trainer(sg, tmp_path / "b", 5)[0]
    trainer.extend(E.snapshot(n_retains=2), trigger=(1, "iteration"))
    serializers.load_npz(tmp_path / "a" / "snapshot_iter_2", trainer)
    trainer.run()
    assert before.items() < contents(tmp_path / "b").items()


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
