"""Writes the files in `stored`, which every later release must open. They are never written again.

It was run as a script, with a checkout of release 0.1 on `PYTHONPATH`.
"""

import gzip
import io
import json
import pickle
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import datasets, serializers, training
from staticgraph.training import extensions, triggers

STORED = Path(__file__).with_name("stored")
FORMATS = "npz", "hdf5", "safetensors"
SNAPSHOT = "snapshot_iter_7"  # In the second epoch, and between two entries of the log.
URL = "data:,kept"
X = np.random.RandomState(0).randn(20, 1, 4, 4).astype(np.float32)
T = np.arange(20, dtype=np.int32) % 3


def network(seed):
    np.random.seed(seed)
    sg.seed(seed)
    convolution = L.Convolution2D(1, 2, 3, nobias=True)
    return sg.Sequential(
        convolution, L.BatchNormalization(2), F.relu, L.Linear(None, 5), F.dropout, L.Linear(5, 3)
    )


def optimizer_of(seed):
    return sg.optimizers.Adam(0.01).setup(L.Classifier(network(seed)))


def train(optimizer, steps=3):
    sg.seed(1)
    for _ in range(steps):
        optimizer.update(optimizer.target, X, T)


def predict(model):
    with sg.using_config("train", False):
        return model(X[:2]).array


def trainer_of(seed, out, static=False):
    optimizer, data = optimizer_of(seed), datasets.TupleDataset(X, T)
    updater = training.StandardUpdater(
        sg.iterators.SerialIterator(data, 4), optimizer, static=static
    )
    trainer = training.Trainer(updater, (3, "epoch"), out=out)
    batches = sg.iterators.SerialIterator(data, 10, repeat=False, shuffle=False)
    trainer.extend(extensions.Evaluator(batches, optimizer.target))
    trainer.extend(extensions.ExponentialShift("alpha", 0.9))
    trainer.extend(extensions.LogReport(trigger=(3, "iteration")))
    for name, trigger in (
        ("best", triggers.MinValueTrigger("validation/main/loss")),
        ("once", triggers.OnceTrigger()),
        ("manual", triggers.ManualScheduleTrigger([2, 9], "iteration")),
        ("timed", triggers.TimeTrigger(1e6)),
    ):
        trainer.extend(lambda _: None, name=name, trigger=trigger)
    trainer.extend(extensions.snapshot(autoload=True), trigger=(7, "iteration"))
    return trainer


def weights(link):
    return np.concatenate([p.array.ravel() for _, p in sorted(link.namedparams())]).tolist()


def outcome(trainer):
    log = json.loads(Path(trainer.out, "log").read_text())
    losses = [entry["main/loss"] for entry in log]
    return losses + weights(trainer.updater.get_optimizer("main").target)


def cached_datasets():
    """Return a sum over each public dataset that the cache holds, weighted by position."""
    parts = [*datasets.get_mnist(), *datasets.get_cifar100()]
    arrays = [array for part in parts for array in sg.dataset.concat_examples(part[:])]
    arrays += datasets.get_ptb_words()
    return [float(np.ravel(array) @ np.arange(1.0, array.size + 1)) for array in arrays]


def _fill_cache(root):
    """Let 0.1 cache tiny sources, then remove those, so that only its own files can be read."""
    pixels, sources = (np.arange(2 * 3072) % 251).astype(np.uint8), {}
    for part in "train", "t10k":
        for kind, a in ("images", pixels[:1568].reshape(2, 28, 28)), ("labels", pixels[3:5]):
            header = bytes([0, 0, 8, a.ndim]) + np.array(a.shape, ">u4").tobytes()
            sources[f"mnist/{part}-{kind}-idx{a.ndim}-ubyte.gz"] = gzip.compress(header + a.data)
    batch = pickle.dumps({"data": pixels.reshape(2, 3072), "fine_labels": [7, 99]}, 3)
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for part in "train", "test":
            member = tarfile.TarInfo(part)
            member.size = len(batch)
            archive.addfile(member, io.BytesIO(batch))
    sources["cifar/cifar-100-python.tar.gz"] = file.getvalue()
    for part, text in ("train", b"a b c a\n"), ("valid", b"c b\n"), ("test", b"b a a\n"):
        sources[f"ptb/ptb.{part}.txt"] = text
    paths = {root / "pfnet/chainer" / name: contents for name, contents in sources.items()}
    for path, contents in paths.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
    sg.dataset.set_dataset_root(root)
    sg.dataset.cached_download(URL)
    sums = cached_datasets()
    for path in paths:
        path.unlink()
    return sums


def main():
    STORED.mkdir()
    expected = {"datasets": _fill_cache(STORED / "cache")}
    with datasets.open_pickle_dataset_writer(STORED / "examples.pickle") as writer:
        writer.write((X[0], "first"))
        writer.write((X[1], "second"))

    train(optimizer := optimizer_of(0))
    for form in FORMATS:
        getattr(serializers, f"save_{form}")(STORED / f"model.{form}", optimizer.target)
        getattr(serializers, f"save_{form}")(STORED / f"optimizer.{form}", optimizer)
    serializers.save_schedule(STORED / "model.schedule", optimizer.target.predictor, X[:2])
    expected["scores"] = predict(optimizer.target.predictor).tolist()
    train(optimizer)
    expected["trained"] = weights(optimizer.target)

    with tempfile.TemporaryDirectory() as folder:
        (trainer := trainer_of(0, folder)).run()
        shutil.copy(Path(folder, SNAPSHOT), STORED)
        expected["resumed"] = outcome(trainer)
    (STORED / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
