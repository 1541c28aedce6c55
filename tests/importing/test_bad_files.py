import gzip
import os
import random
import warnings

import numpy as np
import onnx
import pytest

import staticgraph as sg
from tests.export.running import normal
from tests.importing.models import assert_agrees, encoder, parse, tokens

SCALING = "(float[100] x) => (float[100] y) { y = Mul(x, w) }"


def test_one_error_lists_all_that_is_lacking():
    text = """(float[4] x, bfloat16[4] z) => (float[4] y) {
        h = Relu(x)
        a = own.Mystery(h)
        b = own.Mystery(a)
        c = Invented(b)
        d = Tanh<speed = 2>(c)
        e = Pad<mode = "spiral">(d, pads)
        f = Cast<to = 1>(z)
        y = Add(e, f)
    }"""
    with pytest.raises(sg.onnx.UnsupportedModel, match="test_bad_files.py") as caught:
        sg.onnx.load(proto := parse(text, pads=[0, 0]))
    for lack in [
        "the operator own.Mystery (2 times)", "the operator Invented", "the dtype bfloat16",
        "the attribute speed of Tanh", "Pad with mode='spiral'",
    ]:  # fmt: skip
        assert lack in str(caught.value)
    proto.graph.input[1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert sg.onnx.load(proto, outputs="h")(-np.ones(4, np.float32), normal(4)).array.sum() == 0


def with_external_data(folder, dims=(100,), **where):
    model = parse(SCALING)
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=dims, data_location=1)
    for key, value in where.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_external_data_loads_and_so_does_a_hubs_cache(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    np.arange(101, dtype=np.float32).tofile(tmp_path / "blobs/w")
    path = with_external_data(tmp_path / "blobs", location="w", offset=4)
    for name in ("m.onnx", "w"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    for each in (path, tmp_path / "snapshot/m.onnx"):
        assert sg.onnx.load(each).w.array[0] == 1
    with pytest.raises(ValueError, match="loaded by its path"):
        sg.onnx.load(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"location": "../secret"}, "outside"),
        ({"location": "{root}/secret"}, "outside"),
        ({"location": "link"}, "outside"),
        ({"location": "up/secret"}, "outside"),
        ({"location": "pipe"}, "no ordinary file"),
        ({"location": "absent"}, "missing.*\n.*put it into .*model,"),
        ({}, "no ordinary file"),
        ({"location": "w", "offset": 4}, "needs 400 from 4"),
        ({"location": "w", "offset": -4}, "needs 400"),
        ({"location": "w", "length": 8}, "needs 400"),
        ({"location": "w", "dims": [2**40, 2**20]}, "has 400 bytes"),
    ],
)
def test_external_data_stays_in_the_folder_and_in_its_file(where, message, tmp_path):
    (folder := tmp_path / "model").mkdir()
    for path in (tmp_path / "secret", folder / "w"):
        normal(100).tofile(path)
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "up").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    where = {k: v.format(root=tmp_path) if k == "location" else v for k, v in where.items()}
    with pytest.raises(ValueError, match=message):
        sg.onnx.load(with_external_data(folder, **where))


@pytest.mark.parametrize("dims", [[2**40, 2**20], [-100], [99]])
def test_a_tensor_is_no_larger_than_its_bytes(dims):
    model = parse(SCALING, w=normal(100))
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ValueError, match="tensor 'w'|tensor name: w"):
        sg.onnx.load(model)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"<!DOCTYPE html>", "raw file"),
        (b'{"weight_map": {}}', "list of shards"),
        (gzip.compress(b"model"), "unpack"),
        (b"PK\3\4" + bytes(26) + b"model/data.pkl", "from_torch"),
    ],
)
def test_another_kind_of_file_is_told_with_its_fix(contents, message, tmp_path):
    (path := tmp_path / "model").write_bytes(contents)
    for load in sg.onnx.load, lambda path: sg.serializers.load_pretrained(path, sg.Chain()):
        with pytest.raises(ValueError, match=message):
            load(path)


def test_a_file_for_another_loader_names_it_and_a_folder_its_files(tmp_path):
    onnx.save(parse(SCALING, w=normal(100)), path := tmp_path / "m.onnx")
    model = sg.onnx.load(path)
    with pytest.raises(ValueError, match="use sg.onnx.load"):
        sg.serializers.load_npz(path, model)
    for form in ("npz", "hdf5", "safetensors"):
        getattr(sg.serializers, f"save_{form}")(tmp_path / form, model)
        with pytest.raises(ValueError, match=f"load_{form}"):
            sg.onnx.load(tmp_path / form)
    with pytest.raises(IsADirectoryError, match="it holds .*m.onnx"):
        sg.onnx.load(tmp_path)
    with pytest.raises(TypeError, match=r"model\(\*\*inputs\)"):
        model({"x": normal(100)})


def test_cycles_are_refused():
    with pytest.raises(ValueError, match="topologically sorted"):
        sg.onnx.load(parse("(float[1] x) => (float[1] y) { h = Add(x, y) y = Relu(h) }"))


@pytest.mark.parametrize(
    ("count", "last", "message"),
    [(1, "own.F0", "call themselves"), (40, "Relu", "nest over"), (30, "Relu", "200,000 nodes")],
)
def test_functions_cannot_grow_without_bound(count, last, message):
    text = "(float[1] x) => (float[1] y) { y = own.F0(x) }"
    for i in range(count):
        inner = f"own.F{i + 1}" if i + 1 < count else last
        text += f'<domain: "own", opset_import: ["": 18, "own": 1]> F{i}(a) => (c) '
        text += f"{{ b = {inner}(a) c = {inner}(b) }}"
    with pytest.raises(ValueError, match=message):
        sg.onnx.load(parse(text))


def doubling(count, last, call="own.F{}"):
    text = "(float[1] x) => (float[1] y) { y = own.F0(x) }"
    for i in range(count + 1):
        inner = call.format(i + 1)
        body = f"b = {inner}(a) c = {inner}(b)" if i < count else last
        text += f'<domain: "own", opset_import: ["": 18, "own": 1]> F{i}(a) => (c) {{ {body} }}'
    return parse(text)


def test_functions_cannot_multiply_a_tensor_until_it_fills_the_memory():
    proto = doubling(12, "c = Constant<value = float {0}>()")
    tensor = onnx.numpy_helper.from_array(np.zeros(2**17 + 1, np.float32))
    proto.functions[-1].node[0].attribute[0].t.CopyFrom(tensor)
    with pytest.raises(ValueError, match="2 GiB or more, with its functions inlined"):
        sg.onnx.load(proto)


def test_functions_cannot_multiply_a_graph_that_they_pass_on():
    last = "c = If<then_branch: graph = @g, else_branch: graph = @g>(a)"
    proto = doubling(10, last, "own.F{}<g: graph = @g>")
    graph = onnx.GraphProto(node=[onnx.NodeProto(op_type="Relu")] * 100)
    proto.graph.node[0].attribute.append(onnx.helper.make_attribute("g", graph))
    with pytest.raises(ValueError, match="200,000 nodes"):
        sg.onnx.load(proto)


def test_merged_weights_cannot_fill_the_memory():
    names = [f"w{i}" for i in range(1024)]
    copies = " ".join(f"{name} = Identity(w)" for name in names)
    text = f"() => (float[n] y) {{ {copies} y = Sum({', '.join(names)}) }}"
    proto = parse(text, w=np.zeros(2**19, np.float32))
    for i, node in enumerate(proto.graph.node):
        node.name = f"Identity_{i}"
    with pytest.raises(ValueError, match="merged weights would take 2 GiB"):
        sg.onnx.load(proto)


def test_deep_nesting_is_refused(tmp_path):
    def field(number, payload):
        size = len(payload)
        return (
            bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + payload
        )

    graph = b""
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))  # A node, its attribute, and that one's graph.
    (tmp_path / "m.onnx").write_bytes(field(7, graph))
    with pytest.raises(ValueError, match="damaged"):
        sg.onnx.load(tmp_path / "m.onnx")


def test_odd_names_stay_text_and_hide_no_method():
    names = [
        "forward",
        "params.w",
        "a",
        "a.b",
        "a/b",
        "__class__",
        "_program",
        "'''\n)x",
        "é",
        "x." * 99,
    ]
    model = parse("(float[2] x) => (float[2] y) { y = Sum(x) }", **dict.fromkeys(names, normal(2)))
    model.graph.node[0].input.extend(names)
    imported = sg.static_graph(sg.onnx.load(model), strict=True)
    for _ in range(7):
        assert_agrees(model, normal(2), model=imported)
    assert len(dict(imported.namedparams())) == len(names)


def test_a_damaged_file_loads_or_gives_one_clear_error(tmp_path):
    whole, path, rng = encoder().SerializeToString(), tmp_path / "m.onnx", random.Random(0)
    with pytest.raises(FileNotFoundError):
        sg.onnx.load(path)
    refused = 0
    for trial in range(int(os.environ.get("STATICGRAPH_TEST_MUTATIONS", 150))):
        damaged = bytearray(whole[: rng.randrange(len(whole))] if trial % 10 == 0 else whole)
        for _ in range(rng.randrange(1, 3) if len(damaged) > 1600 else 0):
            damaged[rng.randrange(1600)] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            with warnings.catch_warnings(action="ignore"):
                sg.onnx.load(path)
        except ValueError as error:
            assert "m.onnx" in str(error) and "fix:" in str(error)
            refused += 1
    assert refused > trial / 2
    path.write_bytes(whole)
    assert_agrees(encoder(), *tokens(1, 2), model=sg.onnx.load(path))
