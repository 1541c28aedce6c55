"""Every address here is a temporary file, or a server that the test starts on the loopback."""

import errno
import hashlib
import http.server
import io
import os
import re
import socket
import threading

import numpy as np
import pytest
import scipy.io

from staticgraph import dataset, datasets
from staticgraph.data.public import cifar, mnist, origin, ptb, svhn
from staticgraph.support import transfers
from tests.data import samples

SOURCES = mnist.MNIST, mnist.FASHION, mnist.KUZUSHIJI, cifar.CIFAR, svhn.SVHN, ptb.PTB


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(name := self.path[1:])
        if name not in self.server.files:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", len(self.server.files[name]) + self.server.shortfall)
        self.end_headers()
        self.wfile.write(self.server.files[name])

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("CHAINER_DATASET_ROOT", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(transfers, "PAUSES_SECONDS", (0, 0, 0))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.shortfall = {}, [], 0
        server.url = f"http://127.0.0.1:{server.server_port}/"
        for source in SOURCES:
            monkeypatch.setattr(source, "mirrors", [server.url])

        def publish(source, files):
            server.files.update(files)
            checksums = {name: hashlib.md5(data).hexdigest() for name, data in files.items()}
            monkeypatch.setattr(source, "files", checksums)

        server.publish = publish
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("source", "get"),
    [
        (mnist.MNIST, datasets.get_mnist),
        (mnist.FASHION, datasets.get_fashion_mnist),
        (mnist.KUZUSHIJI, datasets.get_kuzushiji_mnist),
    ],
)
def test_mnist_is_downloaded_once(server, source, get):
    server.publish(source, samples.mnist_files())
    train, test = get()
    image, label = train[4]
    assert (len(train), len(test), label, label.dtype, image.dtype) == (6, 3, 4, "i", "f")
    np.testing.assert_allclose(image * 255, samples.pixels(6, 784)[4], rtol=1e-6)
    images = get(False, 3, 255, np.float64, rgb_format=True)[0]
    np.testing.assert_array_equal(images, samples.pixels(6, 1, 28, 28).repeat(3, 1))
    assert len(server.requests) == 4


def test_chainers_cache_is_reused(server, tmp_path):
    (folder := tmp_path / "pfnet/chainer/mnist").mkdir(parents=True)
    for name in "train.npz", "test.npz":
        np.savez_compressed(folder / name, x=samples.pixels(2, 784), y=np.uint8([7, 8]))
    assert datasets.get_mnist()[1][1][1] == 8 and not server.requests
    (folder / "test.npz").write_bytes((folder / "test.npz").read_bytes()[:99])
    with pytest.raises(ValueError, match="test.npz is damaged"):
        datasets.get_mnist()


@pytest.mark.parametrize("key", ["x", "words"], ids=["Chainer's", "release 0.1's"])
def test_the_treebank_is_read_under_either_key(key, tmp_path):
    (folder := tmp_path / "pfnet/chainer/ptb").mkdir(parents=True)
    for part in "train", "valid", "test":
        np.savez_compressed(folder / f"{part}.npz", **{key: np.int32([2, 0])})
    assert [part.tolist() for part in datasets.get_ptb_words()] == [[2, 0]] * 3


def test_failure_says_where_the_file_goes_and_that_works(server, tmp_path):
    folder = tmp_path / "pfnet/chainer/mnist"
    with pytest.raises(
        OSError, match=re.escape(f"put it at {folder / 'train-images-idx3-ubyte.gz'}")
    ):
        datasets.get_mnist()
    for name, data in samples.mnist_files().items():
        (folder / name).write_bytes(data)
    with pytest.warns(UserWarning, match="not the published file"):
        assert len(datasets.get_mnist()[0]) == 6


def test_wrong_checksum_and_cut_transfer_keep_nothing(server, tmp_path):
    server.files.update(samples.mnist_files())
    with pytest.raises(OSError, match="MD5"):
        datasets.get_mnist()
    server.shortfall = 5
    with pytest.raises(OSError, match=r"ended after \d+ of \d+ bytes"):
        dataset.cached_download(server.url + "t10k-labels-idx1-ubyte.gz")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_folder_never_downloads_and_names_bad_files(server, tmp_path):
    with pytest.raises(FileNotFoundError, match="train-images"):
        datasets.get_mnist(folder=tmp_path)
    files = samples.mnist_files()
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert len(datasets.get_mnist(folder=tmp_path)[1]) == 3
    name = "t10k-images-idx3-ubyte.gz"
    for data in files[name][:-20], files["t10k-labels-idx1-ubyte.gz"], b"":
        (tmp_path / name).write_bytes(data)
        with pytest.raises(ValueError, match=f"{name} is truncated"):
            datasets.get_mnist(folder=tmp_path)
    assert not server.requests and sorted(os.listdir(tmp_path)) == sorted(files)


def test_cifar(server, tmp_path):
    server.publish(cifar.CIFAR, samples.cifar_files())
    train, test = datasets.get_cifar10(scale=255)
    assert [label for _, label in train[::4] + test[:1]] == [0, 1, 2, 3, 4, 9]
    np.testing.assert_array_equal(train[1][0], samples.pixels(4, 3, 32, 32)[1])
    image, label = datasets.get_cifar100(ndim=1)[1][0]
    assert (image.shape, label) == ((3072,), 99)
    with np.load(tmp_path / "pfnet/chainer/cifar/cifar-10.npz") as cached:
        assert sorted(cached) == ["test_x", "test_y", "train_x", "train_y"]


def test_cifar_pickles_can_call_nothing(tmp_path):
    (tmp_path / "cifar-100-python.tar.gz").write_bytes(samples.tarball({"train": os.getcwd}))
    with pytest.raises(ValueError, match="asks for .*getcwd"):
        datasets.get_cifar100(folder=tmp_path)


def test_svhn(server):
    images = samples.pixels(32, 32, 3, 2)
    scipy.io.savemat(file := io.BytesIO(), {"X": images, "y": np.uint8([[10], [3]])})
    server.publish(svhn.SVHN, dict.fromkeys(svhn.SVHN.files, file.getvalue()))
    extra = datasets.get_svhn(scale=255, add_extra=True)[2]
    assert [label for _, label in extra] == [0, 3]
    np.testing.assert_array_equal(extra[1][0], images[..., 1].transpose(2, 0, 1))


def test_ptb(server):
    texts = {"train": " a b \n b ç \n", "valid": "\ufeffç\ta\r\n\r\n", "test": "b"}
    server.publish(ptb.PTB, {f"ptb.{part}.txt": text.encode() for part, text in texts.items()})
    for _ in range(2):
        words = datasets.get_ptb_words()
        assert [part.tolist() for part in words] == [[0, 1, 2, 1, 3, 2], [3, 0, 2], [1, 2]]
        assert datasets.get_ptb_words_vocabulary() == {"a": 0, "b": 1, "<eos>": 2, "ç": 3}
    assert words[0].dtype == np.int32 and len(server.requests) == 3


def test_cached_download_copies_a_file_address(tmp_path):
    source = tmp_path / "my file"
    with pytest.raises(OSError, match="could not download file:"):
        dataset.cached_download(source.as_uri())
    assert not os.listdir(tmp_path / "_dl_cache")
    source.write_bytes(b"contents")
    path = dataset.cached_download(source.as_uri())
    source.unlink()
    assert dataset.cached_download(source.as_uri()) == path
    with open(path, "rb") as copy:
        assert copy.read() == b"contents"


def test_a_root_that_is_a_file_is_named(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("CHAINER_DATASET_ROOT", str(file))
    with pytest.raises(RuntimeError, match="is a file"):
        dataset.cache_or_load_file(tmp_path / "a", os.mkdir, os.listdir)


def test_a_folder_that_fails_to_be_made_leaves_nothing(tmp_path):
    def unpack(path):
        os.makedirs(os.path.join(path, "inner"))
        raise EOFError

    with pytest.raises(EOFError):
        dataset.cache_or_load_file(tmp_path / "unpacked", unpack, os.listdir)
    assert os.listdir(tmp_path) == []


def test_cached_download_and_cache_or_load_file(server, tmp_path):
    server.files["file"] = b"contents"
    path = dataset.cached_download(url := server.url + "file")
    assert path == str(tmp_path / "_dl_cache" / hashlib.md5(url.encode()).hexdigest())
    assert dataset.cached_download(url) == path and server.requests == ["file"]
    (tmp_path / "plain").touch()
    assert os.stat(path).st_mode == (tmp_path / "plain").stat().st_mode  # Others may share it.

    def create(name):
        np.savez(name, a=3)
        return "created"

    results = [
        dataset.cache_or_load_file(tmp_path / "a.npz", create, os.path.basename) for _ in "12"
    ]
    assert results == ["created", "a.npz"]


def test_mirrors_are_tried_in_turn(server, monkeypatch):
    server.publish(mnist.MNIST, files := samples.mnist_files())
    server.files.update({f"wrong/{name}": b"a login page" for name in files})
    mirrors = [f"{server.url}absent/", f"{server.url}wrong/", server.url]
    monkeypatch.setattr(mnist.MNIST, "mirrors", mirrors[:2])
    with pytest.raises(OSError, match="absent/.*404.*wrong/.*MD5"):
        datasets.get_mnist()
    monkeypatch.setattr(mnist.MNIST, "mirrors", mirrors)
    assert len(datasets.get_mnist()[0]) == 6


def test_a_read_only_cache_is_read(server, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    server.publish(ptb.PTB, dict.fromkeys(ptb.PTB.files, b"a b"))
    monkeypatch.setattr(origin, "save_npz", refuse)
    monkeypatch.setattr(ptb, "write_text", refuse)
    assert datasets.get_ptb_words()[2].tolist() == [0, 1, 2]


def test_in_a_folder_the_published_files_come_before_arrays(tmp_path):
    for name in "train.npz", "test.npz":
        np.savez(tmp_path / name, x=samples.pixels(2, 784), y=np.uint8([7, 8]))
    assert len(datasets.get_mnist(folder=tmp_path)[0]) == 2
    np.savez(tmp_path / "test.npz", x=np.ones((2, 784)), y=np.uint8([7, 8]))
    with pytest.raises(ValueError, match="test.npz is damaged, or is not this dataset"):
        datasets.get_mnist(folder=tmp_path)
    for name, data in samples.mnist_files().items():
        (tmp_path / name).write_bytes(data)
    assert len(datasets.get_mnist(folder=tmp_path)[0]) == 6


OLD, NEW = bytes(range(100)), bytes(range(100, 190))


class Unreliable(Handler):
    """Each request gets the next answer: its tag, contents, last byte, and what the server does."""

    def do_GET(self):
        tag, data, stop, habit = self.server.answers.pop(0)
        self.server.requests.append(start := int(self.headers.get("Range", "bytes=0-")[6:-1]))
        if habit == "busy":
            return self.send_error(503)
        if habit == "no ranges" or (self.headers["If-Range"] != tag and habit != "no If-Range"):
            start = 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(data) - start)
        self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        if tag:
            self.send_header("ETag", tag)
        self.end_headers()
        self.wfile.write(data[start:stop])
        if habit == "pauses":
            self.rfile.read()  # Until the client hangs up.


DROPPED = "a", OLD, 30, ""


@pytest.mark.parametrize(
    ("answers", "starts"),
    [
        ([("a", OLD, stop, "") for stop in range(20, 101, 20)], [0, 20, 40, 60, 80]),
        ([("a", OLD, 30, "pauses"), ("a", OLD, None, "")], [0, 30]),
        ([DROPPED, ("a", OLD, 0, "busy"), ("a", OLD, None, "")], [0, 30, 30]),
        ([DROPPED, ("a", OLD, None, "no ranges")], [0, 30]),
        ([DROPPED, ("b", NEW, None, "")], [0, 30]),
        ([DROPPED, *[("b", NEW, None, "no If-Range")] * 2], [0, 30, 0]),
        ([(None, OLD, 95, ""), (None, NEW, None, "")], [0, 0]),
    ],
)
def test_a_download_resumes_only_the_same_file(server, monkeypatch, answers, starts):
    if answers[0][3] == "pauses":
        monkeypatch.setattr(transfers, "PATIENCE_SECONDS", 0.5)
    server.RequestHandlerClass, server.answers = Unreliable, list(answers)
    with open(dataset.cached_download(server.url + "file"), "rb") as file:
        assert (file.read(), server.requests) == (answers[-1][1], starts)


def test_a_download_that_gets_no_further_is_given_up(server):
    server.RequestHandlerClass, server.answers = Unreliable, [DROPPED] * 9
    with pytest.raises(OSError, match="ended after 30 of 100 bytes"):
        dataset.cached_download(server.url + "file")
    assert len(server.requests) == 4


@pytest.mark.parametrize("scheme", ["http", "ftp"])
def test_a_silent_server_is_given_up(scheme, monkeypatch):
    monkeypatch.setattr(transfers, "PATIENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(OSError, match="silent"):
        dataset.cached_download(f"{scheme}://127.0.0.1:{silent.getsockname()[1]}/file")
