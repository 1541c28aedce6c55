import pickle
import zipfile

import numpy as np
import pytest
from PIL import Image

from staticgraph import datasets as D
from staticgraph import iterators
from staticgraph.dataset import tabular


def listed(parts):
    return [listed(part) if isinstance(part, tuple) else list(part) for part in parts]


def test_combinations():
    assert D.TupleDataset([1, 2], [3, 4])[:] == [(1, 3), (2, 4)]
    assert D.DictDataset(a=[1, 2])[::-1] == [{"a": 2}, {"a": 1}]
    assert D.TransformDataset([1, 2, 3], str)[[2, 0]] == ["3", "1"]
    assert list(D.ConcatenatedDataset([1], [], [2, 3])) == [1, 2, 3]
    with pytest.raises(ValueError, match=r"\[2, 1\]"):
        D.TupleDataset([1, 2], [3])
    for dataset, index in [(D.ConcatenatedDataset([1]), -1), (D.SubDataset([1, 2], 0, 1), 1)]:
        with pytest.raises(IndexError):
            dataset[index]


def test_splits_are_chainers():
    assert listed(D.split_dataset_random(range(8), 3, 1)) == [[7, 2, 1], [6, 0, 4, 3, 5]]
    assert listed(D.split_dataset_n(range(8), 3)) == [[0, 1], [2, 3], [4, 5]]
    assert listed(D.split_dataset_n_random(range(8), 3, 1)) == [[7, 2], [1, 6], [0, 4]]
    assert listed(D.get_cross_validation_datasets_random(range(7), 3, 1)) == [
        [[6, 2, 1, 0], [4, 3, 5]],
        [[4, 3, 5, 6, 2], [1, 0]],
        [[1, 0, 4, 3, 5], [6, 2]],
    ]
    with pytest.raises(ValueError, match="not a part"):
        D.split_dataset([1], 2)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_text_reads_alike_however_it_was_saved(tmp_path, ending, mark):
    lines, path = ["déjà vu\n", "\n", "a\tb"], tmp_path / "été 1.txt"
    path.write_bytes((mark + "".join(lines).replace("\n", ending)).encode())
    assert D.TextDataset(path)[::-1] == lines[::-1]
    pairs = D.TextDataset([path, path], "utf-8", filter_func=lambda a, b: a.strip())
    assert list(pickle.loads(pickle.dumps(pairs))) == [(lines[0],) * 2, (lines[2],) * 2]


def test_text_errors_name_the_file(tmp_path):
    long, short = tmp_path / "long", tmp_path / "short"
    long.write_text("a\nb\n"), short.write_bytes("é\n".encode("latin1"))
    with pytest.raises(ValueError, match="short is not UTF-8"):
        D.TextDataset(short)
    with pytest.raises(ValueError, match="short has fewer lines"):
        D.TextDataset([long, short], "latin1")


def test_workers_do_not_share_a_file_position(tmp_path):
    lines = [f"{i} {'x' * 3000}\n" for i in range(200)]
    (tmp_path / "text").write_text("".join(lines))
    with D.open_pickle_dataset_writer(tmp_path / "pickles") as writer:
        for line in lines:
            writer.write(line)
    with D.open_pickle_dataset(tmp_path / "pickles") as pickles:
        both = D.TupleDataset(D.TextDataset(tmp_path / "text"), pickles)
        assert both[5] == (lines[5], lines[5])
        with iterators.MultiprocessIterator(both, 200, False, False, n_processes=2) as iterator:
            assert iterator.next() == list(zip(lines, lines, strict=True))


COLOUR = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
NAMES = ["café 1.png", "grey.png"]


@pytest.fixture
def pictures(tmp_path):
    Image.fromarray(COLOUR).save(tmp_path / NAMES[0])
    Image.fromarray(COLOUR[..., 0]).save(tmp_path / NAMES[1])
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.mkdir("folder")
        for name in NAMES:
            archive.write(tmp_path / name, name)
    return tmp_path


def assert_are_the_pictures(images):
    colour, grey = images
    np.testing.assert_array_equal(colour, COLOUR.transpose(2, 0, 1).astype("f"), strict=True)
    np.testing.assert_array_equal(grey, colour[:1], strict=True)


@pytest.mark.parametrize("text", ["{} 3\n{} 4", "\ufeff{}\t3 \r\n\r\n {}  4\r\n\r\n"])
def test_image_lists(pictures, text):
    (pictures / "pairs").write_bytes(text.format(*NAMES).encode())
    (pictures / "names").write_bytes(text.replace("3", "").replace("4", "").format(*NAMES).encode())
    assert_are_the_pictures(D.ImageDataset(pictures / "names", pictures))
    for dataset in (
        D.LabeledImageDataset(pictures / "pairs", pictures),
        D.LabeledZippedImageDataset(pictures / "all.zip", pictures / "pairs"),
    ):
        images, labels = zip(*dataset, strict=True)
        assert_are_the_pictures(images)
        assert labels == (3, 4) and labels[0].dtype == np.int32


def test_zipped_images(pictures):
    assert_are_the_pictures(D.MultiZippedImageDataset([pictures / "all.zip"] * 2)[2:])


def test_bad_list_names_its_line(tmp_path):
    (tmp_path / "pairs").write_text("a.png 1\n\nb.png cat\n")
    with pytest.raises(ValueError, match="line 3 of .*pairs(.|\n)*b.png cat"):
        D.LabeledImageDataset(tmp_path / "pairs")


A = np.arange(4)
TABLE = tabular.from_data((("a", A), ("b", [5, 6, 7, 8])))
# Each view with the keys and the second example that Chainer gives it.
VIEWS = [
    (tabular.from_data(("a", A)), "a", 1),
    (tabular.from_data(("a", lambda i: i + 3), size=4), "a", 4),
    (tabular.from_data((("a", "b"), lambda i: (i, -i)), size=4), "ab", (1, -1)),
    (tabular.from_data({("a",): lambda i: {"a": -i}, "c": A}), "ac", {"a": -1, "c": 1}),
    (TABLE.slice[1:3], "ab", (2, 7)),
    (TABLE.slice[[3, 0], "b"], "b", 5),
    (TABLE.slice[[True, False, True, False], ("b", 0)], "ba", (7, 2)),
    (TABLE.slice[:, ("b",)], "b", (6,)),
    (TABLE.slice[[-1, 0], -1].asdict(), "b", {"b": 5}),
    (TABLE.concat(TABLE.asdict()).slice[3:6], "ab", (0, 5)),
    (TABLE.slice[:, "a"].join(TABLE.slice[:, "b"]), "ab", (1, 6)),
    (TABLE.transform(("x", "y"), lambda a, b: (a + b, a)), "xy", (7, 1)),
    (TABLE.asdict().transform("x", lambda b, a: b - a), "x", 5),
    (TABLE.transform_batch(("x",), lambda a, b: {"x": a + b}), "x", {"x": 7}),
    (tabular.DelegateDataset(TABLE.asdict().astuple()), "ab", (1, 6)),
]


@pytest.mark.parametrize(("view", "keys", "second"), VIEWS)
def test_tabular_views(view, keys, second):
    from staticgraph.dataset import concat_examples

    assert (view.keys, view[1]) == (tuple(keys), second)
    np.testing.assert_equal(view.convert(view.fetch()), concat_examples(view[:]))


def test_tabular_views_reach_other_processes_as_pickles():
    squares = tabular.from_data(("c", np.square), size=4)
    view = TABLE.join(squares).concat(TABLE.join(squares)).slice[2:7, ("a", "c")]
    view = view.transform_batch(("q", "r"), np.divmod).slice[:, "r"].transform("s", abs).asdict()
    view = tabular.DelegateDataset(view.slice[[0, 1]].with_converter(dict))
    clone = pickle.loads(pickle.dumps(view))
    assert clone[:] == [{"s": 2}, {"s": 3}] and clone.convert(clone.fetch()) == {"s": [2, 3]}


def test_tabular_converter_and_errors():
    view = TABLE.with_converter(lambda a, b: sum(b)).slice[1:]
    assert view.convert(view.fetch()) == 21
    assert tabular.from_data((A, A))[2] == (2, 2)
    with pytest.raises(KeyError, match="zz"):
        TABLE.slice[:, "zz"]
    with pytest.raises(IndexError):
        TABLE.slice[[9]]
    with pytest.raises(ValueError, match="no key in common"):
        TABLE.join(TABLE)
    with pytest.raises(ValueError, match="as many rows"):
        TABLE.transform_batch("x", lambda a, b: a[:1]).fetch()
