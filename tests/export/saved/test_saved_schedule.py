import copy
import itertools
import json
import os
import random
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import ir
from staticgraph.capture.export import Foreign
from staticgraph.export.saved import schedule, vocabulary
from staticgraph.exporters import ExportError
from staticgraph.ir.collective import Allreduce
from staticgraph.ir.movement import Assemble
from staticgraph.serializers import load_schedule, save_schedule
from staticgraph.support.tree import leaves
from tests.export.models import Cube, Residual, branching, of_every_size
from tests.export.running import assert_same, eager, normal

VERSION_1 = Path(__file__).with_name("version_1.schedule")
VERSION_2 = Path(__file__).with_name("version_2.schedule")
LATER_WORDS = {"cumsum": [1, 3, 6, 10], "cumprod": [1, 2, 6, 24]}
MUTATIONS = int(os.environ.get("STATICGRAPH_TEST_MUTATIONS", 1500))


def split(contents):
    (length,) = struct.unpack_from("<I", contents, 12)
    return json.loads(contents[20 : 20 + length]), contents[20 + length :]


def sealed(header, weights=b"", version=1):
    """Write a file as docs/export.md describes it."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    prelude = struct.pack("<III", version, len(text), zlib.crc32(text))
    return b"\x89SGRAPH\n" + prelude + text + weights


def graph_of(*nodes, shape=(4,), name="x", stored=False, **changes):
    inputs = [{"name": name, "dtype": "float32", "shape": list(shape), "stored": stored}]
    header = {"inputs": inputs, "nodes": nodes, "outputs": [len(nodes)], "writes": [], "results": 0}
    return sealed(header | changes)


def python(*arguments, cwd):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.schedule"


def test_another_process_runs_it_without_the_model(path):
    class Local(Residual):  # No other process can import this.
        def forward(self, x):
            return super().forward(x * 2)

    model, x = Local(), normal(2, 3, 12, 12)
    save_schedule(path, model, np.zeros_like(x))
    np.save(path.with_name("x.npy"), x)
    program = (
        "import numpy, staticgraph; f = staticgraph.serializers.load_schedule('model.schedule');"
        "numpy.save('y.npy', f(numpy.load('x.npy')).array); print(f)"
    )
    done = python("-c", program, cwd=path.parent)
    assert "kernels" in done.stdout, done.stderr
    assert_same([np.load(path.with_name("y.npy"))], eager(model, x))


def test_the_version_1_file_loads_and_holds_every_operation():
    with np.load(VERSION_1.with_suffix(".npz")) as stored:
        image, ids, *expected = stored.values()
    results = load_schedule(VERSION_1)(image, ids)
    assert [type(results[key]) for key in ("each", "more")] == [list, tuple]
    assert_same([y.array for y in leaves(results)], expected)
    header, _ = split(VERSION_1.read_bytes())
    assert {name for name, _, _ in header["nodes"]} == vocabulary.WORDS.keys() - {
        *LATER_WORDS,
        "scalar",
        "top_indices",
    }


@pytest.mark.parametrize("word", LATER_WORDS)
def test_operations_added_since_that_file_load(word, path):
    path.write_bytes(graph_of([word, [0], {"axis": 0}]))
    assert load_schedule(path)(np.float32([1, 2, 3, 4])).array.tolist() == LATER_WORDS[word]


def test_bad_arguments_raise_as_in_eager_mode(path):
    ids = np.array([0, 3], np.int32)
    save_schedule(path, L.EmbedID(4, 2), ids)
    loaded = load_schedule(path)
    with pytest.raises(IndexError, match="id 4 is out of range"):
        loaded(ids + 1)
    for wrong in ([ids[:1]], [ids.astype("f")], [ids, ids], [], ["text"]):
        with pytest.raises(sg.ShapeError, match=r"takes \(i32\[2\]\)"):
            loaded(*wrong)
    assert_same([loaded(ids[::-1]).array], [loaded(sg.Variable(ids)).array[::-1]])


@pytest.mark.parametrize("shapes", [None, [("n", 2), ("n", 2)]])
def test_a_model_that_samples_keeps_sampling(shapes, path):
    x = normal(3, 2)
    sg.seed(3)
    save_schedule(path, F.gaussian, [x, x], shapes)
    loaded = load_schedule(path)
    for rows in (3, 8, 1) if shapes else (3, 3, 3):
        x = normal(rows, 2)
        assert_same([loaded(x, x).array], eager(F.gaussian, x, x))


@pytest.mark.parametrize("model", [branching, lambda x: Cube().apply([x])])
def test_a_refusal_keeps_the_earlier_file(model, path):
    path.write_text("earlier")
    with pytest.raises(ExportError, match=r"\.py:\d+"):
        save_schedule(path, model, normal(3))
    assert [file.read_text() for file in path.parent.iterdir()] == ["earlier"]


WINDOWS_AS_A_TABLE = [
    ["window", [0], {"window": [2**19], "strides": [1], "dilations": [1]}],
    ["iota", [], {"size": 1, "dtype": "int32"}],
    ["take", [1, 2], {}],
]


def assembled(size, *boxes):
    return ["assemble", [0] * len(boxes), {"shape": [size], "boxes": boxes, "fill": "0.0"}]


N = {"size": 0}


def dynamic(*nodes, sizes=(), shape=(N,), stored=False, **changes):
    axes = [{"name": "n", "example": 4, "low": 1, "high": 2**31 - 1}]
    inputs = [{"name": "x", "dtype": "float32", "shape": shape, "stored": stored}]
    header = {"inputs": inputs, "nodes": nodes, "outputs": [len(nodes)], "writes": [], "results": 0}
    return sealed(header | {"axes": axes, "sizes": sizes, "conditions": []} | changes, version=2)


def axis(**changes):
    return {"name": "n", "example": 4, "low": 1, "high": 9} | changes


def scalar(value, dtype="float32"):
    return ["scalar", [], {"value": value, "dtype": dtype}]


def nested(depth):
    return ["add", nested(depth - 1), 1] if depth else N


SQUARINGS = [["sum", [1, i, i]] for i in range(40)]
DOUBLINGS = [
    entry
    for i in range(0, 400, 4)
    for entry in (
        ["quotient", {"size": i}, 3], ["quotient", {"size": i}, 5],
        ["sum", [1, i + 1], [1, i + 2]], ["quotient", {"size": i + 3}, 2],
    )
]  # fmt: skip
QUOTIENTS = [["quotient", N, divisor] for divisor in range(2, 12)]
LONG_SUM = [*QUOTIENTS, ["sum", *[[1, i] for i in range(11)]]]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "signature"),
        (b"\x80\x04" + bytes(40), "signature"),
        (sealed({}, version=4), "newer staticgraph"),
        (b"\x89SGRAPH\n" + struct.pack("<III", 1, 2**31, 0), "over 32 MiB"),
        (sealed(b"[" * 100_000), "damaged"),
        (graph_of() + b"x", "goes on after"),
        (graph_of(["exec", [0], {}]), "no operation named 'exec'"),
        (graph_of(["allreduce", [0, 0], {}]), "no operation named"),
        (graph_of(["linear", [0, 0], {}]), "no operation named"),
        (graph_of(["exp", [1], {}]), "value 1 is invalid"),
        (graph_of(["exp", [-1], {}]), "value 1 is invalid"),
        (graph_of(["add", [0], {}]), "2 to 2 items"),
        (graph_of(["cast", [0], {"dtype": "object"}]), "expected one of"),
        (graph_of(["reshape", [0], {"shape": [4.0]}]), "expected an integer"),
        (graph_of(["slice", [0], {"box": [[1, 4, 1]]}]), "reaches outside"),
        (graph_of(["uniform", [0], {"dtype": "float32"}]), "uint64"),
        (graph_of(["constant", [], {"bits": "00", "dtype": "int32", "shape": []}]), "bits"),
        (graph_of(["window", [0], {"window": [2], "strides": [], "dilations": [1]}]), "ranks"),
        (graph_of(assembled(12, [[0, 4, 2]], [[9, 4, -3]])), "overlap"),
        (graph_of(assembled(4000, *([[i, 4, 1001]] for i in range(-4, 997)))), "an integer"),
        (graph_of(assembled(5000, *([[i, 4, 1100]] for i in range(1100)))), "comparisons"),
        (graph_of(["broadcast", [0], {"shape": [2**30, 4]}]), "more memory than is allowed"),
        (graph_of(*WINDOWS_AS_A_TABLE, shape=[2**20]), "more memory than is allowed"),
        (graph_of(shape=(0, 2**30, 2**30)), "elements"),
        (graph_of(shape=(1,) * 33), "32 items"),
        (graph_of(["sum", [0], {"axes": [0]}], writes=[[0, 1]]), "changes an input's type"),
        (graph_of(results={"tuple": [1]}), "expected an integer"),
        (graph_of(name="\x1b[2J"), "printable"),
        (graph_of(shape=[2**28], stored=True), "ends inside"),
        (graph_of(shape=[N]), "expected an integer"),
        (graph_of(scalar(1)), "follows from a dynamic axis"),
        (sealed(split(graph_of())[0], version=2), "expected the keys"),
        (dynamic(axes=[]), "1 to 32 items"),
        (dynamic(axes=None), "expected a list"),
        (dynamic(axes=[axis(), axis()]), "share a name"),
        (dynamic(axes=[axis(name="n);exit(")]), "short variable"),
        (dynamic(axes=[axis(example=10)]), "expected an integer"),
        (dynamic(axes=[axis(low=0)]), "expected an integer"),
        (dynamic(axes=[axis(), axis(name="m")]), "other axes than it lists"),
        (dynamic(shape=[{"size": 1}]), "expected an integer"),
        (dynamic(shape=[{"size": 1}], sizes=[["sum", [2, 0]]]), "other axes than it lists"),
        (dynamic(stored=True), "fixed sizes"),
        (dynamic(sizes=[["sum", [1, 1]]]), "expected an integer"),
        (dynamic(sizes=[["eval", N]]), "a sum, a quotient or a positive part"),
        (dynamic(sizes=[["quotient", N, 0]]), "expected an integer"),
        (dynamic(sizes=[["sum", [1, 0], [-4]], ["quotient", N, {"size": 1}]]), "is no size"),
        (dynamic(sizes=[["sum", [2**62, 0, 0]]]), "too large"),
        (dynamic(sizes=SQUARINGS), "over 8 factors"),
        (dynamic(sizes=DOUBLINGS), "too long"),
        (dynamic(sizes=[*LONG_SUM, ["sum", [1, 11, 11]]]), "over 64 terms"),
        (dynamic(["reshape", [0], {"shape": [{"size": 11}] * 8}], sizes=LONG_SUM), "4096 terms"),
        (dynamic(sizes=[["sum", [-1, 0]]], conditions=[{"size": 1}]), "at least 0"),
        (dynamic(["iota", [], {"size": {"size": 1}, "dtype": "int32"}], sizes=[["sum", [-1, 0]]]),
         "at least 0"),
        (dynamic(["transpose", [0], {"axes": [N]}]), "expected an integer"),
        (dynamic(["slice", [0], {"box": [[1, N, 1]]}]), "reaches outside"),
        (dynamic(scalar(["system", N])), "no function named"),
        (dynamic(scalar(["power", N, N])), "exponent"),
        (dynamic(scalar(["power", N, "1e9"])), "undefined"),
        (dynamic(scalar(["multiply", N, 100], "int8")), "undefined"),
        (dynamic(scalar(nested(7))), "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_bad_file_is_refused_before_anything_is_compiled(contents, message, path, monkeypatch):
    monkeypatch.delattr(schedule, "compile_graph")
    monkeypatch.delattr(schedule, "compile_family")
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=message) as caught:
        load_schedule(path)
    assert "model.schedule" in str(caught.value)


@pytest.mark.parametrize(
    ("node", "size", "message"),
    [
        (["slice", [0], {"box": [[1, 3, 1]]}], 3, "at least 0"),
        (["reshape", [0], {"shape": [2, 2]}], 5, "at least 0"),
        (["window", [0], {"window": [4], "strides": [1], "dilations": [1]}], 3, "at least 0"),
        (assembled(6, [[1, N, 1]]), 6, "at least 0"),
        (assembled(20, [[0, N, 1]], [[4, N, 1]]), 5, "overlap"),
        (["broadcast", [0], {"shape": [N, N]}], 1000, "max_bytes"),
        (["broadcast", [0], {"shape": [N] * 7}], 1000, "elements"),
        (scalar(["divide", 1, ["subtract", N, 3]]), 3, "undefined"),
    ],
)
def test_a_graph_that_is_sound_only_for_its_example_is_checked_at_each_size(
    node, size, message, path
):
    path.write_bytes(dynamic(node))
    loaded = load_schedule(path, max_bytes=1 << 20)
    loaded(normal(4))
    with pytest.raises(sg.ShapeError, match=message):
        loaded(normal(size))


def test_only_a_file_with_dynamic_axes_needs_version_2(path):
    for shape, version in ((None, 1), ((2, 3), 1), (("rows of a batch", 3), 2)):
        save_schedule(path, F.tanh, normal(2, 3), shape)
        assert struct.unpack_from("<I", path.read_bytes(), 8) == (version,)


def test_the_version_2_file_loads():
    loaded = load_schedule(VERSION_2)
    for x in (normal(1, 2, 4), normal(5, 37, 4)):
        assert_same([y.array for y in loaded(x)], eager(of_every_size, x))
    header, _ = split(VERSION_2.read_bytes())
    assert {entry[0] for entry in header["sizes"]} == {"sum", "quotient", "positive_part"}


def test_a_new_size_generates_no_code(path, monkeypatch):
    save_schedule(path, model := Residual(), normal(2, 3, 12, 12), ("n", 3, "h", "w"))
    loaded = load_schedule(path)
    for name in ("compile_graph", "compile_family", "Interpreted", "interpret"):
        monkeypatch.delattr(schedule, name)
    monkeypatch.setattr(sg.compiler, "_compile", None)
    for x in (normal(1, 3, 5, 40), normal(7, 3, 33, 9)):
        assert_same([loaded(x).array], eager(model, x))


def test_a_file_cannot_name_an_operation_that_calls_addresses_or_python():
    operations = {word.operation for word in vocabulary.WORDS.values()}
    assert Assemble in operations and operations.isdisjoint({Allreduce, Foreign})


def test_the_memory_limit_can_be_set(path):
    path.write_bytes(graph_of(["exp", [0], {}]))
    assert_same([load_schedule(path, max_bytes=48)(normal(4)).array], [np.exp(normal(4))])
    with pytest.raises(ValueError, match="take 48 B at once, and max_bytes is 47 B"):
        load_schedule(path, max_bytes=47)


def test_overlap_is_decided_exactly():
    ranges = [range(a, a + n * s, s) for a in range(5) for n in (1, 2, 4) for s in (1, 2, 3, 4, 6)]
    for a, b in itertools.product(ranges, repeat=2):
        assert vocabulary._meet(a, b) == bool(set(a) & set(b))


def test_any_flipped_or_missing_byte_is_noticed(path):
    save_schedule(path, L.Linear(2, 2), normal(1, 2))
    good = path.read_bytes()
    for at in range(len(good)):
        for damaged in (good[:at], good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="damaged|newer"):
                load_schedule(path)


ODD_VALUES = [
    -1, 0, 1, 2, 3, 5, 2**31 - 1, 2**31, 2**64, 1.5, True, None, "", "nan", "é", [], [0], [[]], {},
    *vocabulary.DTYPES,
]  # fmt: skip


def places(tree):
    if isinstance(tree, list | dict):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from places(tree[key])


def mutate(header, rng):
    parent, key = rng.choice(list(places(header)))
    value = parent[key]
    if rng.random() < 0.1:
        del parent[key]
    elif type(value) is int and rng.random() < 0.8:
        parent[key] = rng.choice([value - 1, value + 1, -value, value * 2, rng.randrange(8)])
    elif type(value) is str and value in vocabulary.WORDS:
        parent[key] = rng.choice(list(vocabulary.WORDS))
    elif type(value) is list and value and rng.random() < 0.7:
        parent[key] = rng.choice([value[::-1], value + value[-1:]])
    else:
        parent[key] = copy.deepcopy(rng.choice(ODD_VALUES))


def single_operations():
    """Return each operation of the version 1 file as a graph of its own, so that damage to it
    is not always caught by the operations after it.
    """
    header, _ = split(VERSION_1.read_bytes())
    values = schedule.read_schedule(VERSION_1).graph.nodes
    graphs = {}
    for name, operands, settings in header["nodes"]:
        inputs = [
            {"name": "", "dtype": x.dtype.name, "shape": list(x.shape), "stored": False}
            for x in (values[number] for number in operands)
        ]
        nodes, outputs = [[name, list(range(len(inputs))), settings]], [len(inputs)]
        graph = {"inputs": inputs, "nodes": nodes, "outputs": outputs, "writes": [], "results": 0}
        graphs[json.dumps(graph)] = 8 if settings else 1
    return graphs


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_mutated_graph_is_refused_or_runs_as_its_references_do(path, monkeypatch):
    """`STATICGRAPH_TEST_MUTATIONS=100000` is the long mode."""
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")
    rng, graphs, ran = random.Random(0), single_operations(), 0
    for original in rng.choices(list(graphs), list(graphs.values()), k=MUTATIONS):
        header = json.loads(original)
        for _ in range(rng.randint(1, 2)):
            mutate(header, rng)
        path.write_bytes(sealed(header))
        try:
            frozen = schedule.read_schedule(path, max_bytes=1 << 20)
        except ValueError as error:
            assert "model.schedule" in str(error)
            continue
        args = [np.asarray(abs(normal(*x.shape)) + 1).astype(x.dtype) for x in frozen.arguments]
        try:
            expected = ir.interpret(frozen.graph, args)
        except (IndexError, np.linalg.LinAlgError):
            continue
        if ran < MUTATIONS // 15:
            loaded = load_schedule(path)
            loaded(*args)
            assert_same(loaded._executable(())(args), expected, 2e-3)
            ran += 1
    assert ran > MUTATIONS // 50


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_mutated_sizes_are_refused_or_run_as_the_references_do(path, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")
    rng, (original, weights), ran = random.Random(0), split(VERSION_2.read_bytes()), 0
    for _ in range(MUTATIONS // 5):
        header = copy.deepcopy(original)
        mutate(rng.choice([header, header["sizes"], header["sizes"]]), rng)
        path.write_bytes(sealed(header, weights, version=2))
        try:
            frozen = schedule.read_schedule(path, max_bytes=1 << 20)
        except ValueError as error:
            assert "model.schedule" in str(error)
            continue
        if ran >= MUTATIONS // 100:
            continue
        loaded = load_schedule(path, max_bytes=1 << 20)
        for x in (normal(1, 1, 4), normal(2, 3, 4), normal(3, 19, 4)):
            try:
                actual = [y.array for y in leaves(loaded(x))]
            except sg.ShapeError:
                continue
            outputs = frozen.at(frozen.sizes_of([x])).evaluate([x])
            assert_same(actual, [outputs[index] for index in leaves(frozen.results)], 2e-3)
            ran += 1
    assert ran >= MUTATIONS // 100


def test_show_prints_or_draws_a_file(path):
    save_schedule(path, sg.Sequential(L.Linear(3, 2), F.tanh), normal(4, 3))
    show = ("-m", "staticgraph", "show", path.name)
    text = python(*show, cwd=path.parent).stdout
    assert text.startswith("(f32[4,3]) -> (f32[4,2]), 2 stored arrays, 32 B\n")
    assert "0/W: f32[2,3]" in text and "= tanh(v1)" in text
    drawing = python(*show, "--dot", cwd=path.parent).stdout
    assert drawing.startswith("digraph") and drawing.count("->") == 5
    path.write_bytes(b"text")
    failed = python(*show, cwd=path.parent)
    assert failed.returncode == 1 and "not a schedule file" in failed.stderr
    assert "Traceback" not in failed.stderr
