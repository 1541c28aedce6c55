"""`config.matmul_precision`: eager mode and compiled code round the same operands."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.compiler import compile_graph
from staticgraph.compiler.passes.internal_ops import RoundToBfloat16
from staticgraph.ir import bfloat16, trace


def in_bfloat16():
    return sg.using_config("matmul_precision", "bfloat16")


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def test_rounding_is_to_nearest_even_and_flushes_subnormals():
    top, ulp = np.finfo("f").max, 2.0**-7
    given = [1 + ulp / 2, 1 + 3 * ulp / 2, 1 + ulp / 2 + 2.0**-23, -1e-39, top, -np.inf, 2.0**-126]
    wanted = [1, 1 + 2 * ulp, 1 + ulp, -0.0, np.inf, -np.inf, 2.0**-126]
    assert bfloat16.rounded(np.float32(given)).tobytes() == np.float32(wanted).tobytes()
    nans = np.uint32([0x7F800001, 0xFFFFFFFF]).view(np.float32)
    assert np.isnan(bfloat16.rounded(nans)).all()


def test_kernels_round_as_eager_mode_does():
    bits = np.random.default_rng(0).integers(0, 2**32, 50_001, np.uint32)
    x = np.concatenate([bits, bits & 0xFFFF8000]).view(np.float32)
    (y,) = compile_graph(trace(RoundToBfloat16(), x))([x])
    assert y.tobytes() == bfloat16.rounded(x).tobytes()


PRODUCTS = {
    "linear": (F.linear, (9, 21), (19, 21)),
    "one row": (F.linear, (1, 21), (19, 21)),
    "operator": (lambda a, b: a @ b, (2, 9, 21), (21, 19)),
    "einsum": (lambda a, b: F.einsum("bik,bjk->bij", a, b), (2, 9, 7), (2, 5, 7)),
    "convolution": (lambda x, W: F.convolution_2d(x, W, None, 2, 1), (2, 3, 7, 7), (5, 3, 3, 3)),
    "depthwise": (lambda x, W: F.convolution_2d(x, W, groups=4), (2, 4, 6, 6), (4, 1, 3, 3)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_and_its_gradients_are_those_of_rounded_operands(name):
    product, *shapes = PRODUCTS[name]
    a, b = normal(*shapes)
    (gy,) = normal(product(sg.Variable(a), b).shape)

    def with_gradients(precision, a, b, gy):
        a, b = sg.Variable(a), sg.Variable(b)
        with sg.using_config("matmul_precision", precision):
            y = product(a, b)
        return y, *sg.grad([y], [a, b], [sg.Variable(gy)])  # They follow the forward pass.

    wanted = with_gradients("float32", *map(bfloat16.rounded, (a, b, gy)))
    for function in with_gradients, sg.static_graph(with_gradients):
        for _ in range(3):
            for ours, theirs in zip(function("bfloat16", a, b, gy), wanted, strict=True):
                np.testing.assert_allclose(ours.array, theirs.array, atol=2e-5)


def test_a_replay_notices_the_setting():
    x, W = normal((4, 32), (8, 32))
    predict = sg.static_graph(lambda x, W: F.linear(x, W))
    for precision in ["float32"] * 4 + ["bfloat16"] * 4 + ["float32"]:
        with sg.using_config("matmul_precision", precision):
            np.testing.assert_allclose(predict(x, W).array, F.linear(x, W).array, atol=1e-5)
    assert sg.stats(predict).replays >= 3


def test_other_dtypes_and_numpys_own_products_are_left_alone():
    x, W = normal((4, 32), (32, 8))
    plain = sg.static_graph(lambda x, W: F.identity(x @ W))
    half, double = (F.matmul(x.astype(t), W.astype(t)).array for t in "ed")
    with in_bfloat16():
        np.testing.assert_allclose(plain(x, W).array, x @ W, atol=1e-5)
        np.testing.assert_array_equal(F.matmul(x.astype("e"), W.astype("e")).array, half)
        np.testing.assert_array_equal(F.matmul(x.astype("d"), W.astype("d")).array, double)


def test_forget_recomputes_at_the_first_precision():
    x, W = map(sg.Variable, normal((4, 32), (8, 32)))
    with in_bfloat16():
        kept, forgotten = F.linear(x, W), F.forget(F.linear, x, W)
    gradients = []
    for y in kept, forgotten:
        x.cleargrad()
        F.sum(y).backward()
        gradients.append(x.grad)
    np.testing.assert_array_equal(*gradients)


def test_an_unknown_precision_is_refused():
    with sg.using_config("matmul_precision", "bf16"), pytest.raises(ValueError, match="bfloat16"):
        F.matmul(*normal((2, 2), (2, 2)))


def test_a_file_does_not_drop_the_precision_in_silence(tmp_path):
    with in_bfloat16(), pytest.raises(sg.ExportError, match="bfloat16"):
        sg.serializers.save_schedule(tmp_path / "model", L.Linear(3, 2), normal((1, 3)))


def normalized_convolution(x, W):
    ones = np.ones(32, np.float32)
    return F.batch_normalization(F.convolution_2d(x, W, pad=1), ones, ones)


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (F.scaled_dot_product_attention, [(2, 4, 128, 16)] * 3),
        (normalized_convolution, [(2, 32, 16, 16), (32, 32, 3, 3)]),
    ],
)
def test_fused_attention_and_winograd_do_not_lose_the_rounding(layer, shapes):
    arrays = normal(*shapes)
    exact = layer(*arrays).array
    with in_bfloat16():
        eager, compiled = layer(*arrays).array, sg.static_graph(lambda *x: layer(*x))(*arrays).array
    assert np.median(abs(compiled - eager)) < np.median(abs(exact - eager)) / 100
