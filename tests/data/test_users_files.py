"""Files as desktops, cameras and spreadsheets save them."""

import collections
import io
import os
import pickle
import types
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from staticgraph import datasets as D
from staticgraph import iterators
from staticgraph.data.readers import stores
from staticgraph.dataset import tabular

PIXELS = np.uint8([[(200, 40, 10)] * 3, [(10, 90, 250)] * 3])
PICTURE = Image.fromarray(PIXELS)
PICTURE.save(PNG := io.BytesIO(), "PNG")


def read(path, **options):
    return D.ImageDataset([path], **options)[0].transpose(1, 2, 0)


def test_images_are_read_as_they_look_or_as_stored(tmp_path):
    (palette := PICTURE.quantize(2)).save(tmp_path / "palette.png")
    PICTURE.convert("CMYK").save(tmp_path / "print.tif")
    (exif := Image.Exif())[274] = 6
    PICTURE.rotate(90, expand=True).save(tmp_path / "phone.png", exif=exif)
    PICTURE.rotate(90, expand=True).save(tmp_path / "scan.tif", exif=exif)
    for name in "palette.png", "print.tif", "phone.png", "scan.tif":
        np.testing.assert_array_equal(read(tmp_path / name), PIXELS.astype("f"), strict=True)
    np.testing.assert_array_equal(read(tmp_path / "palette.png", as_stored=True)[..., 0], palette)
    assert read(tmp_path / "phone.png", as_stored=True).shape == (3, 2, 3)
    palette.save(tmp_path / "clear.png", transparency=palette.getpixel((0, 0)))
    assert read(tmp_path / "clear.png")[:, 0, 3].tolist() == [0, 255]
    Image.fromarray(np.array([[False, True]])).save(tmp_path / "fax.png")
    assert read(tmp_path / "fax.png").ravel().tolist() == [0, 255]
    assert read(tmp_path / "fax.png", as_stored=True).ravel().tolist() == [0, 1]


def test_errors_name_the_image(tmp_path, monkeypatch):
    Image.fromarray(np.uint16([[65535]])).save(tmp_path / "deep.png")
    assert read(tmp_path / "deep.png").item() == 65535
    for dtype in np.uint8, np.float16:
        with pytest.raises(ValueError, match="deep.png(.|\n)*0 to 65535"):
            read(tmp_path / "deep.png", dtype=dtype)
    for contents in b"", PNG.getvalue()[:50]:
        (tmp_path / "cut.png").write_bytes(contents)
        with pytest.raises(OSError, match="cannot read the image .*cut.png"):
            read(tmp_path / "cut.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2)
    PICTURE.save(tmp_path / "large.png")
    with pytest.raises(OSError, match="large.png(.|\n)*exceeds limit"):
        read(tmp_path / "large.png")


NAME = "cats/é, 1.png"
LISTS = [
    f"{NAME} 3",
    f"{NAME}, 3\r\n",
    f'\ufeffpath,label\r\n"{NAME}",3\r\n,\r\n',
    f'sep=;\nMy cats;;\n;;\n"{NAME}";"3";\n',
    f"{NAME}\t3.0\t\t",
    f"{NAME} 3.00E+00".replace(" ", "\xa0"),
    ".\\CATS\\É, 1.PNG 3",
    unicodedata.normalize("NFD", NAME) + " 3",
]


@pytest.mark.parametrize("text", LISTS)
def test_a_list_reads_alike_however_it_was_saved(text, tmp_path):
    (tmp_path / "cats").mkdir()
    PICTURE.save(tmp_path / NAME)
    with zipfile.ZipFile(tmp_path / "cats.zip", "w") as archive:
        archive.write(tmp_path / NAME, NAME)
    (pairs := tmp_path / "list").write_bytes(text.encode())
    zipped = D.LabeledZippedImageDataset(tmp_path / "cats.zip", pairs)
    for dataset in D.LabeledImageDataset(pairs, tmp_path), pickle.loads(pickle.dumps(zipped)):
        np.testing.assert_equal(dataset[:], [(PIXELS.transpose(2, 0, 1), 3)])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"a.png 1.000", "line 1"),
        (b"a.png 1.5", "line 1"),
        (b"a.png\nb.png 1", "line 1"),
        (b"a cat\nb 1", "line 1"),
        (b"a.png 1\npath label", "line 2"),
        (b"a" * 9000, "too long"),
        *[("é.png 1".encode(codec), "not UTF-8") for codec in ("utf-16", "utf-16-le", "cp1252")],
        ("a.png 1".encode("utf-16-be"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_doubtful_list_is_refused(contents, message, tmp_path):
    (tmp_path / "list").write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        D.LabeledImageDataset(tmp_path / "list")


def test_utf_16_without_a_mark_is_not_read_as_utf_8(tmp_path):
    (tmp_path / "text").write_bytes("\nab".encode("utf-16-le"))
    with pytest.raises(ValueError, match="text is not UTF-8"):
        D.TextDataset(tmp_path / "text")
    assert D.TextDataset(tmp_path / "text", "utf-16-le")[:] == ["\n", "ab"]


def test_a_zip_made_on_a_desktop(tmp_path, monkeypatch):
    clutter = "__MACOSX/x/._a.png", "x/.DS_Store", "x/Thumbs.db", "desktop.ini", "A.txt", "x\\"
    with zipfile.ZipFile(path := tmp_path / "cats.zip", "w") as archive:
        for name in clutter:
            archive.writestr(name, b"")
        for name in "x\\a.png", "./x/b.png", "x/B.png", "e??.png":
            archive.writestr(name, PNG.getvalue())
        archive.writestr("cut.png", PNG.getvalue()[:50])
    path.write_bytes(path.read_bytes().replace(b"e??.png", "e\u0301.png".encode()))
    dataset = D.ZippedImageDataset(path)
    assert len(dataset) == 5
    for key in 0, 1, "x/a.png", "x/B.png", "é.png":
        assert dataset[key].shape == (3, 2, 3)
    with pytest.raises(ValueError, match="ambiguous"):
        dataset["x/b.PNG"]
    with pytest.raises(KeyError, match="no image 'c.png' in .*cats.zip"):
        dataset["c.png"]
    with pytest.raises(OSError, match="cut.png in .*cats.zip"):
        dataset[4]
    monkeypatch.setattr(stores, "MAX_MEMBER_BYTES", 10)
    with pytest.raises(ValueError, match="the limit is 10"):
        dataset[0]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="cats.zip is truncated"):
        D.ZippedImageDataset(path)


FRAME = pd.DataFrame({"x": [2, 3, 1], "y": [20, 30, 10]}).sort_values("x")
READERS_OF_Y = [
    lambda: [y for (y,) in D.TupleDataset(FRAME.y)],
    lambda: [row[1] for (row,) in D.TupleDataset(FRAME)],
    lambda: [row["y"] for row in D.DictDataset(y=FRAME.y)[:]],
    lambda: D.TransformDataset(FRAME.y, int)[:],
    lambda: D.ConcatenatedDataset(FRAME.y)[:],
    lambda: D.split_dataset(FRAME.y, 3)[0][:],
    lambda: next(iterators.SerialIterator(FRAME.y, 3, shuffle=False)),
    lambda: tabular.from_data(FRAME.y)[:],
    lambda: tabular.from_data(FRAME).slice[:, "y"][:],
    lambda: tabular.from_data([10, 20, 30]).transform_batch("y", lambda y: pd.Series(y, y))[:],
]


@pytest.mark.parametrize("reader", READERS_OF_Y)
def test_pandas_is_read_by_position(reader):
    assert reader() == [10, 20, 30]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was run",)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_opening_a_pickle_dataset_runs_nothing(protocol, tmp_path):
    examples = [np.arange(20_000), collections.OrderedDict(a={1}), collections.deque([b"."]), 2j]
    with D.open_pickle_dataset_writer(path := tmp_path / "data", protocol) as writer:
        for example in *examples, Trap():
            writer.write(example)
    with D.open_pickle_dataset(path) as dataset:
        assert len(dataset) == 5
        np.testing.assert_equal(dataset[:4], examples)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="data is truncated"):
        D.open_pickle_dataset(path)


@pytest.mark.parametrize("protocol", [2, 5])
def test_opening_a_pickle_dataset_does_not_read_item_by_item(protocol):
    file = io.BufferedReader(io.BytesIO(pickle.dumps(list(range(1000)), protocol) * 5))
    reads = []
    names = "peek", "readinto", "readline", "seek", "tell"
    counting = types.SimpleNamespace(
        read=lambda size: reads.append(size) or file.read(size),
        close=file.close,
        **{name: getattr(file, name) for name in names},
    )
    assert len(D.PickleDataset(counting)) == 5 and len(reads) < 50


def test_a_pickle_dataset_is_written_whole_or_as_last_flushed(tmp_path):
    def stored():
        assert os.listdir(tmp_path) == ["data"]
        with D.open_pickle_dataset(tmp_path / "data") as dataset:
            return dataset[:]

    D.open_pickle_dataset_writer(tmp_path / "data").write("never closed")
    assert stored() == ["never closed"]
    for flushes, expected in (False, ["never closed"]), (True, [1]):
        with pytest.raises(KeyError), D.open_pickle_dataset_writer(tmp_path / "data") as writer:
            writer.write(1)
            if flushes:
                writer.flush()
            writer.write(2)
            raise KeyError
        assert stored() == expected
    resource = pytest.importorskip("resource")
    writer = D.open_pickle_dataset_writer(tmp_path / "data")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError):
            writer.write(bytes(2000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer.close()
    assert stored() == [1]
