"""A load is right or refused, and reads no more than it needs."""

import io
import pickle
import zipfile

import h5py
import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import serializers
from staticgraph.core.serializer import optional
from staticgraph.serializers import entries, table

FORMATS = ["npz", "hdf5", "safetensors"]


def functions_of(form):
    return getattr(serializers, f"save_{form}"), getattr(serializers, f"load_{form}")


def holding(**values):
    link = sg.Link()
    for name, value in values.items():
        link.add_persistent(name, value)
    return link


def load_from(saved, obj, **options):
    serializers.save_npz(file := io.BytesIO(), saved)
    serializers.load_npz(file, obj, **options)
    return obj


def mixed(fill):
    arrays = {"one": np.float32([fill]), "many": np.full(5, fill, "f"), "count": fill}
    return sg.Chain(part=holding(**arrays, note=f"é{fill}", absent=None if fill == 7 else fill))


@pytest.mark.parametrize("form", FORMATS)
def test_a_flipped_bit_is_refused_or_changes_no_value(form, tmp_path):
    (save, load), path = functions_of(form), tmp_path / "model"
    save(path, mixed(7), **({} if form == "safetensors" else {"compression": None}))
    good, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    in_use = np.flatnonzero(np.convolve(np.frombuffer(good, np.uint8), np.ones(3), "same"))
    for position in rng.choice(in_use, 250, replace=False):
        damaged = bytearray(good)
        damaged[position] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        fill = 7
        try:
            load(path, model := mixed(1), strict=False)
        except ValueError as error:
            assert str(path) in str(error)
            fill, refused = 1, refused + 1
        np.testing.assert_equal(table.collect(model), table.collect(mixed(fill)))
    assert refused > 100


@pytest.mark.parametrize("form", FORMATS)
def test_only_the_keys_that_are_needed_are_read(form, tmp_path):
    (save, load), path = functions_of(form), tmp_path / "model"
    other = np.random.default_rng(0).random(2000)
    options = {} if form == "safetensors" else {"compression": None}
    save(path, {"a": np.float32([3]), "b": other}, **options)
    path.write_bytes(path.read_bytes().replace(other[1500].tobytes(), bytes(8)))
    load(path, link := holding(a=np.float32([0])))
    assert link.a == 3
    with pytest.raises(ValueError, match="model is truncated, damaged"):
        load(path, holding(b=other))


@pytest.mark.parametrize(
    ("stored", "own"),
    [
        (np.int64([2**32 + 5]), np.int32([0])),
        (np.uint64([2**63]), np.int64([0])),
        (np.uint8([200]), np.int8([0])),
        (np.int64([2**24 + 1]), np.float32([0])),
        (np.int32([10**5]), np.float16([0])),
        (np.float32([np.inf, 1e5]), np.float16([0, 0])),
        (np.float32([0.5]), np.int32([0])),
        (np.array(["long"]), np.array(["a"])),
        (3, "text"),
        ("text", 3),
        (3, [1]),
    ],
)
def test_a_value_that_does_not_fit_is_refused(stored, own):
    link = holding(a=1, b=own)
    with pytest.raises(ValueError, match="b in the file does not fit"):
        load_from(holding(a=2, b=stored), link)
    assert link.a == 1


@pytest.mark.parametrize(
    ("stored", "own", "expected"),
    [
        (np.int64([-5]), np.int8([0]), np.int8([-5])),
        (np.array([0.1, np.nan, -np.inf]), np.zeros(3, "e"), np.float16([0.1, np.nan, -np.inf])),
        (0.75, 0, 0.75),
        (np.inf, 0, np.inf),
        (3.0, 0, 3),
        (3, 0.5, 3.0),
        (5, False, 5),
        (2**40, np.int32(0), np.int64(2**40)),
        (0.1, np.float32(0), np.float32(0.1)),
        (np.array("é".encode()), "", "é"),
    ],
)
def test_a_value_is_kept(stored, own, expected):
    found = load_from(holding(a=stored), holding(a=own)).a
    assert type(found) is type(expected)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_a_parameter_without_a_size_is_held_to_its_dtype():
    saved = L.Linear(1, 1, initialW=1e5)
    with sg.using_config("dtype", np.float16):
        layer = L.Linear(None, 1)
        with pytest.raises(ValueError, match="100000.0, which the object's float16 cannot hold"):
            load_from(saved, layer)
    assert layer.W.array is None


@pytest.mark.parametrize("form", FORMATS)
def test_a_file_of_which_no_key_matches_is_refused(form, tmp_path):
    save, load = functions_of(form)
    save(tmp_path / "model", L.Classifier(L.Linear(2, 2)))
    with pytest.raises(KeyError, match="model has none of(.|\n)*path='predictor/'") as raised:
        load(tmp_path / "model", L.Linear(2, 2), strict=False)
    assert pickle.loads(pickle.dumps(raised.value)).args == (str(raised.value),)


def layers(count):
    links = [L.Linear(1, 1, initialW=float(n)) for n in range(count)]
    return sg.Chain(body=sg.Sequential(*[layer for link in links for layer in (link, F.relu)]))


@pytest.mark.parametrize(
    ("stored", "own", "strict"), [(5, 3, True), (2, 1, True), (5, 3, False), (3, 4, False)]
)
def test_a_sequential_of_another_length_is_refused(stored, own, strict):
    with pytest.raises(ValueError, match="Sequential of another length at 'body/'"):
        load_from(layers(stored), model := layers(own), strict=strict)
    np.testing.assert_equal(table.collect(model), table.collect(layers(own)))


@pytest.mark.parametrize("ignored", ["body/1/", "body/3/"])
def test_a_sequential_loads_without_one_layer(ignored):
    model = layers(4)
    for link in model.body.children():
        link.W.array[...] = -1
    load_from(layers(4), model, ignore_names=lambda key: key.startswith(ignored))
    weights = [link.W.array.item() for link in model.body[::2]]
    assert weights == ([0, 1, 2, -1] if ignored == "body/1/" else [0, -1, 2, 3])


class History(sg.Chain):
    def __init__(self, values, width=1):
        super().__init__(a=L.Linear(None, 1), z=L.Linear(1, width))
        self.values = np.array(values, float)

    def serialize(self, serializer):
        if (count := serializer("count", len(self.values))) != len(self.values):
            self.values = np.zeros(count)
        serializer("values", self.values)
        super().serialize(serializer)


def test_a_serialize_method_may_make_room_and_is_undone_on_failure():
    (saved := History([1, 2, 3])).a(np.ones((1, 2), "f"))
    assert load_from(saved, History([])).values.tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="z/W in the file does not fit"):
        load_from(saved, wider := History([9], width=2))
    assert wider.values.tolist() == [9] and wider.a.W.array is None


def test_a_fresh_optimizer_under_a_users_serialize_is_undone():
    class Run:
        def __init__(self, size):
            self.optimizer, self.scores = sg.optimizers.Adam().setup(L.Linear(1, 1)), np.zeros(size)

        def serialize(self, serializer):
            self.optimizer.serialize(serializer["optimizer"])
            serializer("scores", self.scores)

    saved, fresh = Run(1), Run(2)
    saved.optimizer.update(saved.optimizer.target, np.ones((1, 1), "f"))
    with pytest.raises(ValueError, match="scores in the file does not fit"):
        load_from(saved, fresh)
    assert fresh.optimizer.t == 0 and fresh.optimizer.target.W.update_rule.state is None


def test_absent_optional_keys_do_not_search_the_file():
    class Counting(dict):
        walks = 0

        def __iter__(self):
            self.walks += 1
            return super().__iter__()

    class Optional(sg.Link):
        def serialize(self, serializer):
            self.values = [optional(serializer, f"key{i}", 0) for i in range(50)]

    stored = Counting(key1=np.array(4))
    serializers.NpzDeserializer(stored).load(link := Optional())
    assert link.values[:3] == [0, 4, 0] and stored.walks == 0


@pytest.mark.parametrize("link", ["dataset", "group", "soft"])
def test_hdf5_links_are_followed(link, tmp_path):
    with h5py.File(tmp_path / "tied", "w") as file:
        file["a/W"] = np.float32([3])
        file["a/loop"], file["nowhere"] = file["a"], h5py.SoftLink("/absent")
        targets = {"dataset": file["a/W"], "group": file["a"], "soft": h5py.SoftLink("/a")}
        file["b/W" if link == "dataset" else "b"] = targets[link]
    serializers.load_hdf5(tmp_path / "tied", model := sg.Chain(a=sg.Link(W=1), b=sg.Link(W=1)))
    assert model.a.W.array == model.b.W.array == 3


def test_hdf5_data_of_another_file_is_refused(tmp_path):
    with h5py.File(tmp_path / "model", "w") as file:
        file["W"] = h5py.ExternalLink("other", "W")
    with pytest.raises(ValueError, match="not in this file"):
        serializers.load_hdf5(tmp_path / "model", sg.Link(W=1))


def test_size_limits(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "model", "w") as file:
        file.create_dataset("W", (2**20, 2**20), "f", chunks=(1, 8))
    with pytest.raises(ValueError, match="W declares 4,398,046,511,104 bytes"):
        serializers.load_hdf5(tmp_path / "model", sg.Link(W=None))
    monkeypatch.setattr(entries, "MAX_KEYS", 2)
    for save, load in map(functions_of, FORMATS):
        save(tmp_path / "model", holding(a=1, b=2, c=3))
        with pytest.raises(ValueError, match="more than 2 keys"):
            load(tmp_path / "model", holding(a=0))


def test_a_record_that_hides_the_next_is_damage():
    serializers.save_npz(file := io.BytesIO(), holding(a=1, b=2))
    damaged = bytearray(file.getvalue())
    damaged[damaged.index(b"PK\1\2") + 33] = 1  # The length of its comment.
    assert zipfile.ZipFile(io.BytesIO(damaged)).namelist() == ["a.npy"]
    with pytest.raises(ValueError, match="runs into the next"):
        serializers.load_npz(io.BytesIO(damaged), holding(a=0, b=0), strict=False)


def test_bfloat16_loads_exactly(tmp_path):
    header = b'{"W":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]}}'
    (tmp_path / "model").write_bytes(len(header).to_bytes(8, "little") + header + b"\x81\x3f\0\xc0")
    serializers.load_safetensors(tmp_path / "model", link := sg.Link(W=2))
    assert link.W.tolist() == [1 + 2**-7, -2]


def test_a_safetensors_dtype_that_numpy_lacks_is_named(tmp_path):
    header = b'{"W":{"dtype":"F8_E4M3","shape":[2],"data_offsets":[0,2]}}'
    (tmp_path / "model").write_bytes(len(header).to_bytes(8, "little") + header + b"\x80\x3f")
    with pytest.raises(ValueError, match="W in .*model cannot be loaded(.|\n)*F8_E4M3"):
        serializers.load_safetensors(tmp_path / "model", sg.Link(W=1))
