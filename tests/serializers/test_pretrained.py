import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.serializers import load_pretrained


def build():
    body = sg.Sequential(L.Linear(None, 4), F.relu, L.Linear(4, 4), L.BatchNormalization(4))
    return sg.Chain(body=body, heads=sg.ChainList(L.Linear(4, 2, nobias=True)))


@pytest.fixture
def tensors():
    shapes = {"body.0.weight": (4, 3), "body.2.weight": (4, 4), "heads.0.weight": (2, 4)}
    vectors = "0.bias 2.bias 3.weight 3.bias 3.running_mean 3.running_var".split()  # noqa: SIM905
    shapes |= {f"body.{name}": (4,) for name in vectors}
    rng = np.random.default_rng(0)
    found = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return found | {"body.3.num_batches_tracked": np.array(7)}


def test_pytorchs_names_and_numbering_in_bfloat16_shards(tensors, tmp_path):
    halves = {name: x.astype(ml_dtypes.bfloat16) for name, x in tensors.items()}
    files = [tmp_path / "a", tmp_path / "b"]
    for start, file in enumerate(files):
        save_file(dict(list(halves.items())[start::2]), file)
    report = load_pretrained(files, model := build())
    assert str(report) == "9 matched, 0 missing, 0 misfit, 0 unused"
    for ours, name in [
        (model.body[0].W.array, "body.0.weight"),
        (model.body[2].W.array, "body.2.weight"),
        (model.body[3].beta.array, "body.3.bias"),
        (model.body[3].avg_var, "body.3.running_var"),
    ]:
        np.testing.assert_array_equal(ours, halves[name].astype(np.float32), strict=True)


def test_a_mismatch_changes_nothing_unless_it_is_allowed(tensors, tmp_path):
    del tensors["body.2.bias"]
    tensors |= {"heads.0.weight": np.ones((4, 2), np.float32), "pooler": np.ones(1)}
    save_file(tensors, path := tmp_path / "w")
    model = build()
    before = model.body[2].W.array.copy()
    with pytest.raises(
        ValueError, match=r"(?s)as body.2.bias.*transpose would fit.*unused  pooler"
    ):
        load_pretrained(path, model)
    assert model.body[0].W.array is None and (model.body[2].W.array == before).all()
    report = load_pretrained(path, model, strict=False)
    assert [len(part) for part in report] == [7, 1, 1, 1]
    np.testing.assert_array_equal(model.body[2].W.array, tensors["body.2.weight"])


@pytest.mark.parametrize("rename", [{r"^net\.": ""}, lambda name: name.removeprefix("net.")])
def test_renaming_transposing_and_ignoring(rename, tensors, tmp_path):
    save_file({f"net.{k}": x for k, x in tensors.items()} | {"extra": np.ones(1)}, tmp_path / "w")
    with pytest.raises(ValueError, match="0 matched"):
        load_pretrained(tmp_path / "w", model := build(), strict=False)
    load_pretrained(tmp_path / "w", model, rename=rename, transpose="*.2.weight", ignore=["ex*"])
    np.testing.assert_array_equal(model.body[2].W.array, tensors["body.2.weight"].T)
    with pytest.raises(ValueError, match="comes twice"):
        load_pretrained(tmp_path / "w", model, rename={"bias": "weight"})


def test_a_tied_weight_is_stored_once(tmp_path):
    model = sg.Chain(embed=L.EmbedID(3, 2), out=L.Linear(2, 3, nobias=True))
    model.out.W = model.embed.W
    save_file({"embed.weight": np.ones((3, 2), np.float16)}, tmp_path / "w")
    assert load_pretrained(tmp_path / "w", model).loaded["/out/W"] == "embed.weight"
    assert (model.out.W.array == 1).all() and model.out.W.dtype == np.float32


def test_shards_and_patterns_may_come_from_generators(tmp_path):
    W = np.float32([[1, 2], [3, 4]])
    save_file({"bias": np.ones(2, np.float32), "weight": W}, tmp_path / "a")
    save_file({"extra": W, "more": W}, tmp_path / "b")
    patterns = {"transpose": iter(["extra", "weight"]), "ignore": iter(["extra", "more"])}
    load_pretrained(tmp_path.iterdir(), link := L.Linear(2, 2), **patterns)
    np.testing.assert_array_equal(link.W.array, W.T)


@pytest.mark.parametrize("other", ["W", "weight"])
def test_one_tensor_does_not_fill_two_parameters_of_a_link(other, tmp_path):
    link, ones = sg.Link(), np.ones(2, np.float32)
    with link.init_scope():
        link.gamma = sg.Parameter(0, 2)
        setattr(link, other, sg.Parameter(0, 2))
    save_file({"weight": ones}, tmp_path / "a")
    with pytest.raises(ValueError, match=r"missing /gamma \(as gamma\)"):
        load_pretrained(tmp_path / "a", link)
    save_file({"weight": ones, "gamma": ones * 2}, tmp_path / "b")
    load_pretrained(tmp_path / "b", link)
    assert (getattr(link, other).array[0], link.gamma.array[0]) == (1, 2)


def test_a_tied_weight_cannot_take_two_values(tmp_path):
    model = sg.Chain(a=L.Linear(2, 2, nobias=True), b=L.Linear(2, 2, nobias=True))
    model.b.W, ones = model.a.W, np.ones((2, 2), np.float32)
    save_file({"a.weight": ones, "b.weight": ones * 2}, tmp_path / "untied")
    with pytest.raises(ValueError, match="tied to /a/W"):
        load_pretrained(tmp_path / "untied", model)
    save_file({"a.weight": ones, "b.weight": ones.copy()}, tmp_path / "tied")
    assert len(load_pretrained(tmp_path / "tied", model).loaded) == 2


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("pattern", "cause"), [("2.weight", "nearest names are body.2.weight"), ("*.bias", "1 axes")]
)
def test_a_pattern_that_turns_no_matrix_is_refused(pattern, cause, strict, tensors, tmp_path):
    save_file(tensors, path := tmp_path / "w")
    with pytest.raises(ValueError, match=f"(?s)matches no matrix.*{cause}"):
        load_pretrained(path, model := build(), transpose=["*.2.weight", pattern], strict=strict)
    assert model.body[0].W.array is None
