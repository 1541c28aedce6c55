"""A file with dynamic axes is right for each size that it takes, in both formats."""

import itertools
import math
import re
import warnings

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.support.tree import leaves
from tests.compiler import changing_models
from tests.export.models import Residual, of_every_size
from tests.export.running import assert_same, eager, normal, run, session_of

SEQUENCES = ("n", "t", 4)
IMAGES = ("n", 3, "h", "w")


@pytest.fixture(params=["onnx", "saved"])
def exported(request, tmp_path):
    """Export a model, and return a function that runs the file."""

    def through_onnx(model, args, shapes, **options):
        session = session_of(sg.onnx.export(model, args, input_shapes=shapes, **options))
        return lambda *arrays: run(session, *arrays)

    def through_a_file(model, args, shapes, **options):
        sg.serializers.save_schedule(tmp_path / "saved", model, args, shapes, **options)
        loaded = sg.serializers.load_schedule(tmp_path / "saved")
        return lambda *arrays: [y.array for y in leaves(loaded(*arrays))]

    return through_onnx if request.param == "onnx" else through_a_file


def assert_fails(function, *arrays, match="not verified|this schedule takes"):
    with pytest.raises(Exception, match=match):
        function(*arrays)


SIZED = {
    "axes merged": lambda x: (F.reshape(x, (-1, 4)), F.reshape(x, (*x.shape[:2], 2, 2))),
    "counts": lambda x: (F.sum(x, (0, 1)) / (x.shape[0] * x.shape[1] + 1), x * (2 * len(x))),
    "reals": lambda x: (x * x.shape[1] ** -0.5, x / math.sqrt(2 * len(x)), x * (0.3 / len(x))),
    "slices": lambda x: (x[:, 1:] - x[:, :-1] + x[:, -1:] + x[:, :0:-1], x[::-2]),
    "first": lambda x: (F.sum(x[:, :64], 1), x[:1000]),
    "last": lambda x: (F.sum(x[:, -4:], 1), x[:, -90:]),
    "middle": lambda x: (x[:, 3:50], x[:, 40:], x[:, :70:3]),
    "halves": lambda x: F.split_axis(x, [x.shape[1] // 2], 1),
    "zeros": lambda x: F.concat([np.zeros((len(x), 1, 4), "f"), x[:, :-1]]),
    "ramp": lambda x: x * np.arange(x.shape[1], dtype="f")[:, None],
    "pad": lambda x: F.pad(x, [(0, 0), (1, 2), (0, 0)], "constant"),
    "pad to a multiple": lambda x: F.pad(x, [(0, 0), (0, -x.shape[1] % 8), (0, 0)], "constant"),
    "attention": lambda x: F.matmul(F.softmax(F.matmul(x, x, transb=True), 2), x),
    "shared matrix": lambda x: F.matmul(x, normal(4, 2)),
    "batch statistics": lambda x: F.batch_normalization(x, *np.ones((2, 4), "f"), axis=(0, 1)),
    "running": lambda x: (F.cumsum(x, 1), F.cumprod(F.tanh(x), 1)),
    "every expression": of_every_size,
}


@pytest.mark.parametrize("name", SIZED)
def test_numbers_that_follow_a_size_are_computed_from_it(name, exported):
    function = exported(SIZED[name], normal(1, 16, 4), SEQUENCES)
    for n, t in ((1, 16), (1, 1), (3, 3), (2, 64), (41, 97), (1001, 2)):
        x = normal(n, t, 4)
        if t > 1 or name != "every expression":
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*one value for each channel")
                expected = eager(SIZED[name], x)
            assert_same(function(x), expected)


DOWN, UP = L.Convolution2D(3, 3, 3, 2, 1), L.Deconvolution2D(3, 3, 4, 2, 1)
ON_IMAGES = {
    "layers": Residual().features,
    "global pooling": lambda x: [
        f(x, x.shape[2:]) for f in (F.average_pooling_2d, F.max_pooling_2d)
    ],
    "pooled rows": lambda x: F.average_pooling_2d(x, (1, x.shape[3])),
    "crop": lambda x: UP(DOWN(x))[:, :, : x.shape[2], : x.shape[3]] + x,
    "outsize": lambda x: F.deconvolution_2d(DOWN(x), UP.W[..., :3, :3], None, 2, 1, x.shape[2:]),
    "resize": lambda x: F.resize_images(DOWN(x), x.shape[2:]),
}


@pytest.mark.parametrize("name", ON_IMAGES)
def test_images_of_any_size_whatever_its_remainders(name, exported):
    function = exported(ON_IMAGES[name], normal(1, 3, 16, 16), IMAGES)
    for side in range(5, 14):
        x = normal(side % 3 + 1, 3, side, side + 40)
        assert_same(function(x), eager(ON_IMAGES[name], x))


def test_a_model_that_needs_round_sizes_takes_only_those(exported):
    def model(x):
        coarse = F.unpooling_2d(F.max_pooling_2d(x, 8), 8, cover_all=False)
        return F.max_pooling_2d(F.concat([x, coarse]), 16)

    function = exported(model, normal(1, 3, 32, 32), IMAGES)
    for x in (normal(2, 3, 24, 40), normal(1, 3, 16, 200)):
        assert_same(function(x), eager(model, x))
    assert_fails(function, normal(1, 3, 20, 32), match="not verified|takes|Concat")


def test_a_graph_of_any_size_and_axes_that_must_be_equal(exported):
    model = changing_models.MessagePassing()
    batches = [model.batch(np.random.default_rng(seed)) for seed in range(3)]
    function = exported(model, batches[0], [("nodes", 9), ("edges",), ("edges",), ("nodes",)])
    for batch in batches:
        assert_same(function(*batch), eager(model, *batch))
    add = exported(F.add, [normal(3), normal(3)], [("n",), ("n",)])
    assert_fails(add, normal(5), normal(1))


def test_a_table_of_positions_limits_the_length(exported):
    table = L.EmbedID(80, 4)

    def model(x):
        return x + table.W[: x.shape[1]]

    function = exported(model, normal(2, 16, 4), SEQUENCES)
    for x in (normal(1, 80, 4), normal(300, 1, 4)):
        assert_same(function(x), eager(model, x))
    assert_fails(function, normal(1, 81, 4), match="not verified|takes|broadcast")


def asserting(holds):
    def model(x):
        assert holds(*x.shape)
        return F.tanh(x)

    return model


@pytest.mark.parametrize(
    "holds",
    [lambda n, t: 3 <= t <= 37, lambda n, t: t % 6 == 0, lambda n, t: n <= t],
    ids=["range", "multiple", "order"],
)
def test_the_file_fails_where_the_model_asserts(holds, exported):
    function = exported(asserting(holds), normal(4, 12), ("n", "t"))
    for n, t in itertools.product((1, 4, 20), (2, 3, 6, 13, 37, 38, 600)):
        if holds(n, t):
            assert_same(function(normal(n, t)), [np.tanh(normal(n, t))])
        else:
            assert_fails(function, normal(n, t))


def test_a_size_at_which_a_result_loses_an_axis_fails(exported):
    function = exported(F.squeeze, normal(3, 1), ("n", 1))
    assert function(normal(2, 1))[0].shape == (2,)
    assert_fails(function, normal(1, 1))
    assert_fails(function, normal(0, 1))
    with pytest.raises(sg.ExportError, match="With n=1:\na result has another shape"):
        exported(F.squeeze, normal(1, 1), ("n", 1))


class Limited(sg.Link):
    special = 4321

    def forward(self, x):
        return F.tanh(x) if len(x) == self.special else F.relu(x)


WEIGHTS = normal(2, 4)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: F.add(*F.separate(x)), "takes other steps"),
        (lambda x: F.tanh(x) if len(x) == 3 else F.relu(x), "takes other steps"),
        (lambda x: F.tanh(x) if len(x) == 1 else F.relu(x), "takes other steps with n=1 "),
        (lambda x: F.tanh(x) if len(x) > 10**6 else F.relu(x), "takes other steps"),
        (lambda x: F.tanh(x) if 700 < len(x) < 705 else F.relu(x), "other steps with n=70"),
        (lambda x: F.tanh(x) if len(x) % 100 == 37 else F.relu(x), "takes other steps"),
        (lambda x: F.tanh(x) if x.size == 1996 else F.relu(x), "other steps with n=499 "),
        (lambda x: F.tanh(x) if len(x) in (555, 666) else F.relu(x), "other steps with n=555 "),
        (Limited(), "other steps with n=4321 "),
        (lambda x: F.relu(x) * (2 if len(x) > 5000 else 1), "no simple rule"),
        (lambda x: F.relu(x) * WEIGHTS[int(len(x) > 5000)], "makes anew"),
        (
            lambda x: F.relu(x) if len(x) < 5000 else F.relu(x) * float(x.max()),
            "reads the contents",
        ),
        (lambda x: F.concat([F.relu(x[i : i + 999]) for i in range(0, len(x), 999)], 0), "steps"),
        (lambda x: F.reshape(x, (3, 2, 2)), "runs at too few"),
        (lambda x: F.relu(x) * (len(x) % 3), "no simple rule"),
        (lambda x: F.relu(x)[: len(x) % 5], "no simple rule"),
        (lambda x: F.matmul(np.tri(len(x), dtype="f"), x), "makes anew"),
        (asserting(lambda n, _: n != 9), "could not refuse"),
    ],
)
def test_what_follows_a_size_in_other_ways_is_refused(model, message, exported):
    assert_same(exported(model, normal(3, 4), None)(normal(3, 4)), eager(model, normal(3, 4)))
    with pytest.raises(sg.ExportError, match=message) as caught:
        exported(model, normal(3, 4), ("n", 4))
    (line,) = re.findall(r"\Atest_dynamic_axes.py:\d+: .*\n(.*)", str(caught.value))
    assert "exported(" not in line


@pytest.mark.parametrize(
    "model",
    [
        lambda x: F.tanh(x)[-64:5:-1][-2:9],
        lambda x: F.tanh(x)[-20 : len(x) - 300 : 2],
        lambda x: F.tile(x, 2)[2 * len(x) - 150 : -20 : -2],
        lambda x: F.tanh(x) * min(max(len(x) - 17 * 17, 1), 2),
    ],
)
def test_what_shows_only_at_a_few_sizes_is_not_missed(model, exported):
    try:
        function = exported(model, normal(16), ("n",))
    except sg.ExportError as error:
        assert re.match(r"test_dynamic_axes.py:\d+: .*\n +lambda x", str(error))
        return
    for size in (*range(66, 84), *range(278, 303)):
        assert_same(function(normal(size)), eager(model, normal(size)))


def test_a_range_keeps_a_model_to_one_branch(exported):
    def model(x):
        return F.relu(x) if 1 < len(x) <= 100 else F.tanh(x)

    function = exported(model, normal(3), ("n",), size_ranges={"n": (2, 100)})
    for x in (normal(2), normal(100)):
        assert_same(function(x), eager(model, x))
    for x in (normal(1), normal(101)):
        assert_fails(function, x, match="n from 2 to 100")


def test_arrays_that_the_model_makes_limit_the_sizes_unless_a_range_insists(exported):
    def model(x):
        return F.sum(F.expand_dims(x, 1) + np.ones((len(x), 1024), "f"))

    x = np.zeros(12_000, "f")
    assert_fails(exported(model, normal(3), ("n",)), x)
    (y,) = exported(model, normal(3), ("n",), size_ranges={"n": (1, len(x))})(x)
    assert y == len(x) * 1024


def test_a_loaded_schedule_keeps_its_dynamic_axes(exported, tmp_path):
    sg.serializers.save_schedule(tmp_path / "first", of_every_size, normal(2, 9, 4), SEQUENCES)
    loaded, x = sg.serializers.load_schedule(tmp_path / "first"), normal(5, 30, 4)
    assert_same(exported(loaded, normal(3, 4, 4), ("a", "b", 4))(x), eager(of_every_size, x))
    assert_same(exported(loaded, x, None)(x), eager(of_every_size, x))
    with pytest.raises(sg.ExportError, match="other dynamic axes"):
        exported(loaded, x, (5, "b", 4))
