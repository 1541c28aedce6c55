import numpy as np
import pytest
from PIL import Image

from staticgraph import datasets

IMAGE = np.random.RandomState(0).rand(3, 12, 20).astype(np.float32)


def test_every_kind_of_file_gives_rgb_from_0_to_1(tmp_path):
    files = {
        "b/x.png": ("RGBA", (255, 0, 51, 9)),
        "a/deep/y.PNG": ("L", 51),
        "a/z.png": ("I;16", 13107),
    }
    for name, (mode, colour) in (files | {".hidden/w.png": ("L", 0)}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new(mode, (5, 4), colour).save(tmp_path / name)
    (tmp_path / "a/notes.txt").touch(), (tmp_path / "a/._z.png").touch()
    folder = datasets.ImageFolder(tmp_path)
    assert folder.classes == ["a", "b"] and [int(t) for _, t in folder] == [0, 0, 1]
    np.testing.assert_allclose(
        [x[:, 3, 4] for x, _ in folder], [[0.2] * 3, [0.2] * 3, [1, 0, 0.2]], 1e-6
    )
    x, t = datasets.ImageFolder(tmp_path, datasets.CenterCrop(2), classes="bca")[0]
    assert (x.shape, x.dtype, t) == ((3, 2, 2), np.float32, 2)
    with pytest.raises(ValueError, match="b is not among"):
        datasets.ImageFolder(tmp_path, classes=["a"])
    with pytest.raises(ValueError, match="no labelled images"):
        datasets.ImageFolder(tmp_path / "b")


def test_fixed_transforms():
    assert datasets.Resize(6)(IMAGE).shape == (3, 6, 10)
    np.testing.assert_allclose(datasets.Resize((3, 5))(IMAGE).mean(), IMAGE.mean(), 0.02)
    assert (datasets.CenterCrop((2, 4))(IMAGE) == IMAGE[:, 5:7, 8:12]).all()
    np.testing.assert_allclose(datasets.Normalize()(IMAGE)[1], (IMAGE[1] - 0.456) / 0.224, 1e-5)
    with pytest.raises(ValueError, match="Resize"):
        datasets.CenterCrop(13)(IMAGE)


def test_random_transforms_reach_every_outcome():
    np.random.seed(0)
    corners = {datasets.RandomCrop((11, 19))(IMAGE)[0, 0, 0] for _ in range(50)}
    assert corners == set(IMAGE[0, :2, :2].flat)
    corners = {datasets.RandomHorizontalFlip()(IMAGE)[0, 0, 0] for _ in range(50)}
    assert corners == {IMAGE[0, 0, 0], IMAGE[0, 0, -1]}
    for image in IMAGE, IMAGE[:, :1]:
        crops = [datasets.RandomResizedCrop(8, (0.5, 1))(image) for _ in range(20)]
        assert {x.shape for x in crops} == {(3, 8, 8)}
        assert len({x.sum() for x in crops}) > 1 or image is not IMAGE
