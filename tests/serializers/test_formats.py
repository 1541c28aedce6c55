import io
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import staticgraph as sg
from staticgraph import serializers


class Leaf(sg.Link):
    def __init__(self, fill, shape=(2, 3)):
        super().__init__()
        with self.init_scope():
            self.W = sg.Parameter(fill, shape)
            self.unsized = sg.Parameter(fill)
        self.add_persistent("count", int(fill))
        self.add_persistent("note", f"naïve {fill}")
        self.add_persistent("mean", np.arange(6, dtype="f").reshape(2, 3).T * fill)


def tree(fill, last=(2, 3)):
    return sg.Chain(a=Leaf(fill), b=sg.ChainList(Leaf(fill), Leaf(fill, last)))


def assert_holds(model, fill):
    for leaf in (model.a, *model.b):
        assert (leaf.W.array == fill).all() and leaf.unsized.array is None
        assert (type(leaf.count), leaf.count, leaf.note) == (int, fill, f"naïve {fill}")
        np.testing.assert_array_equal(leaf.mean, Leaf(fill).mean)


@pytest.fixture(params=["npz", "hdf5", "safetensors"])
def format_name(request):
    return request.param


@pytest.fixture
def save(format_name):
    return getattr(serializers, f"save_{format_name}")


@pytest.fixture
def load(format_name):
    return getattr(serializers, f"load_{format_name}")


@pytest.fixture
def saved(save, tmp_path):
    save(tmp_path / "model", tree(7))
    return tmp_path / "model"


def test_an_optimizer_resumes_although_a_parameter_was_never_sized(save, load, tmp_path):
    def stepped(optimizer):
        optimizer.update(lambda: sg.functions.sum(optimizer.target.W**2))
        return optimizer

    first, second = stepped(sg.optimizers.Adam().setup(Leaf(1))), sg.optimizers.Adam()
    save(tmp_path / "adam", first)
    load(tmp_path / "adam", second.setup(first.target.copy("copy")))
    np.testing.assert_array_equal(stepped(second).target.W.array, stepped(first).target.W.array)
    assert second.target.unsized.update_rule.state is None

    save(tmp_path / "sgd", stepped(sg.optimizers.SGD().setup(Leaf(1))))
    with pytest.raises(KeyError, match="W/m"):
        load(tmp_path / "sgd", sg.optimizers.Adam().setup(Leaf(1)))


def test_round_trip_fills_existing_arrays_and_sizes_empty_ones(saved, load):
    model = tree(1, last=None)
    weight = model.a.W.array
    load(saved, model)
    assert_holds(model, 7)
    assert model.a.W.array is weight
    assert os.listdir(saved.parent) == ["model"]


@pytest.mark.parametrize("shape", [(4, 3), (5, 2, 3)])
def test_wrong_shape_is_named_and_changes_nothing(saved, load, shape):
    model = tree(1, last=shape)
    with pytest.raises(ValueError, match=r"b/1/W in .*model does not fit(.|\n)*\(2, 3\)"):
        load(saved, model)
    assert_holds(model, 1)


def test_missing_key_changes_nothing(saved, load):
    model = sg.Chain(a=Leaf(1, None), c=Leaf(1))
    with pytest.raises(KeyError, match="has no c/W"):
        load(saved, model)
    assert model.a.W.array is None and model.a.count == 1
    load(saved, model, strict=False)
    assert (model.a.count, model.c.count) == (7, 1)


def test_missing_key_suggests_the_path(saved, load):
    children = sg.ChainList(Leaf(1), Leaf(1))
    with pytest.raises(KeyError, match="path='b/'"):
        load(saved, children)
    with pytest.raises(KeyError, match="path='b/'"):
        load(saved, children, path="a/")
    load(saved, children, path="b/")
    assert children[1].count == 7


@pytest.mark.parametrize("names", ["b/1/W", ["x", "b/1/W"], lambda key: key.endswith("1/W")])
def test_ignored_names_are_skipped(saved, load, names):
    model = tree(1, last=(9,))
    load(saved, model, ignore_names=names)
    assert model.b[1].W.array[0] == 1 and model.b[1].count == 7


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_truncated_file_is_named(saved, load, kept):
    data = saved.read_bytes()
    saved.write_bytes(data[: int(len(data) * kept)])
    model = tree(1)
    with pytest.raises(ValueError, match="model is truncated"):
        load(saved, model)
    assert_holds(model, 1)


def test_absent_file_and_folder(save, load, tmp_path):
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent", tree(1))
    with pytest.raises(FileNotFoundError, match="no folder"):
        save(tmp_path / "absent" / "model", tree(1))


def test_failure_that_only_loading_meets_is_undone(saved, load):
    class Fussy(sg.Chain):
        def serialize(self, serializer):
            super().serialize(serializer)
            if self.a.count == 7:
                raise RuntimeError("refused")

    model = Fussy(a=Leaf(1), b=sg.ChainList(Leaf(1), Leaf(1)))
    with pytest.raises(RuntimeError, match="refused"):
        load(saved, model)
    assert_holds(model, 1)


def test_objects_are_refused_when_saving(saved, save, load):
    model = tree(1)
    model.a.count = {"a": 1}
    with pytest.raises(TypeError, match="a/count cannot be saved"):
        save(saved, model)
    load(saved, model := tree(1))
    assert_holds(model, 7)


WRITE_PAST_THE_LIMIT = """
import resource, signal, sys
import numpy as np
from staticgraph import serializers
save = getattr(serializers, sys.argv[1])
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[3]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    save(sys.argv[2], {"W": np.random.rand(100_000)})
except OSError:
    sys.exit(42)
"""


@pytest.mark.parametrize("killed", [False, True], ids=["no-room", "killed"])
@pytest.mark.posix
def test_interrupted_write_leaves_the_previous_file(saved, save, load, killed):
    """A file size limit fails the write half way, or by default kills the process there."""
    action = "SIG_DFL" if killed else "SIG_IGN"
    command = [sys.executable, "-B", "-c", WRITE_PAST_THE_LIMIT, save.__name__, saved, action]
    code = subprocess.run(command, timeout=120).returncode
    assert code < 0 if killed else (code, os.listdir(saved.parent)) == (42, ["model"])
    load(saved, model := tree(1))
    assert_holds(model, 7)


@pytest.mark.posix
def test_saving_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    serializers.save_npz(link, tree(7))
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert "a/W" in np.load(target)


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_pickles_never_run(tmp_path):
    path, marker = tmp_path / "model.npz", tmp_path / "ran"
    np.savez(path, W=np.asarray(Trap(marker)))
    link = sg.Link(W=(2,))
    with pytest.raises(ValueError, match="pickled"):
        serializers.load_npz(path, link)
    with np.load(path, allow_pickle=True) as npz, pytest.raises(ValueError, match="pickled"):
        serializers.NpzDeserializer(npz).load(link)
    assert not marker.exists()


def npz_of(header, body):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive, archive.open("W.npy", "w") as entry:
        np.lib.format.write_array_header_1_0(entry, {"fortran_order": False, **header})
        entry.write(body)
    return file


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickled_none_is_recognised(protocol):
    file = npz_of({"descr": "|O", "shape": ()}, pickle.dumps(np.asarray(None), protocol))
    serializers.load_npz(file, link := sg.Link(W=None))
    assert link.W.array is None


def test_numpy_reads_our_none():
    serializers.save_npz(file := io.BytesIO(), Leaf(1))
    file.seek(0)
    assert np.load(file, allow_pickle=True)["unsized"][()] is None


def test_header_cannot_claim_more_than_the_entry_holds():
    file = npz_of({"descr": "<f4", "shape": (10**12,)}, b"1234")
    with pytest.raises(ValueError, match="declares"):
        serializers.load_npz(file, sg.Link(W=None))


def test_serializer_classes(tmp_path):
    import h5py

    serializer = serializers.DictionarySerializer()
    serializer.save(tree(7))
    serializers.NpzDeserializer(serializer.target).load(model := tree(1))
    assert_holds(model, 7)
    with h5py.File(tmp_path / "model.h5", "w") as file:
        serializers.HDF5Serializer(file.create_group("net")).save(tree(3))
        serializers.HDF5Deserializer(file["net"]).load(model)
    assert_holds(model, 3)


def test_missing_extra_names_its_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install ".\[hdf5\]"'):
        serializers.save_hdf5(tmp_path / "model.h5", tree(1))
