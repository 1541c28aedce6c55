"""Small files in the formats of the public datasets."""

import gzip
import io
import pickle
import tarfile

import numpy as np


def pixels(*shape):
    return np.random.RandomState(0).randint(0, 256, shape).astype(np.uint8)


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return gzip.compress(header + array.tobytes())


def mnist_files():
    files = {}
    for part, count in ("train", 6), ("t10k", 3):
        files[f"{part}-images-idx3-ubyte.gz"] = idx(pixels(count, 28, 28))
        files[f"{part}-labels-idx1-ubyte.gz"] = idx(np.arange(count, dtype=np.uint8))
    return files


def tarball(batches):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        for name, batch in batches.items():
            member = tarfile.TarInfo(f"cifar/{name}")
            member.size = len(data := pickle.dumps(batch, 3))
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def cifar_files():
    names = ["test_batch", *(f"data_batch_{i}" for i in (5, 4, 3, 2, 1))]
    ten = {name: {"data": pixels(4, 3072), "labels": [5 - i] * 4} for i, name in enumerate(names)}
    hundred = {"data": pixels(2, 3072), "fine_labels": [99, 1], "coarse_labels": [0, 0]}
    ten["test_batch"]["labels"] = [9] * 4
    return {
        "cifar-10-python.tar.gz": tarball(ten),
        "cifar-100-python.tar.gz": tarball({"train": hundred, "test": hundred}),
    }
