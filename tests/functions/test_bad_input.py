"""Mistakes are refused at the user's line, with their cause."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.distributions as D
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.errors import InvalidType


def f(*shape):
    return np.ones(shape, np.float32)


def i(*values):
    return np.array(values, np.int32)


WRONG_TYPES = [
    ("floating-point", lambda: F.relu(i(1))),
    ("axis 1 does not exist", lambda: F.softmax(f(3))),
    ("one column for each feature", lambda: F.linear(f(2, 3), f(4, 5))),
    ("one bias for each output", lambda: F.linear(f(2, 3), f(4, 3), f(1))),
    ("one dtype", lambda: F.linear(f(2, 3).astype("d"), f(4, 3), f(4))),
    ("x\\[None\\]", lambda: L.Linear(3, 2)(f(3))),
    ("x\\[None\\]", lambda: L.Linear(2)(f(3))),
    ("takes float32 but received float64", lambda: L.Linear(3, 2)(np.ones((1, 3)))),
    ("integer labels", lambda: F.embed_id(f(2), f(4, 3))),
    ("integer labels", lambda: F.softmax_cross_entropy(f(2, 3), f(2))),
    ("a label for each", lambda: F.softmax_cross_entropy(f(2, 3), i([0], [1]))),
    ("integer labels", lambda: F.sigmoid_cross_entropy(f(2), f(2))),
    ("one label for each sample", lambda: F.accuracy(f(2, 3), i(0))),
    ("does not broadcast", lambda: F.mean_squared_error(f(3, 1), f(3))),
    ("at least one array", lambda: F.concat([])),
    ("cannot concatenate", lambda: F.stack([f(2), f(3)])),
    ("equal pieces", lambda: F.split_axis(f(5), 2, 0)),
    ("one weight for each element", lambda: F.mean(f(2, 3), 1, f(2))),
    ("cannot sum to", lambda: F.sum_to(f(2, 3), (2,))),
    ("follow the batch axis", lambda: F.prelu(f(2, 3), f(2))),
    ("from axis 1 on", lambda: F.bias(f(2, 3), f(2))),
    ("two sizes", lambda: F.einsum("ij,jk", f(2, 3), f(4, 2))),
    ("square", lambda: F.inv(f(2, 3))),
    ("longest sequence first", lambda: F.transpose_sequence([f(1), f(2)])),
    ("longer than", lambda: F.pad_sequence([f(3)], 2)),
    ("never grow", lambda: F.argmax_crf1d(f(2, 2), [f(1, 2), f(2, 2)])),
    ("one depth", lambda: F.scaled_dot_product_attention(f(2, 3), f(2, 4), f(2, 4))),
    ("one gain", lambda: F.rms_norm(f(2, 3), f(2))),
    ("cannot broadcast", lambda: D.Normal(f(2), f(3))),
]
OUT_OF_RANGE = [
    ("label 3", lambda: F.softmax_cross_entropy(f(2, 3), i(0, 3))),
    ("label -2", lambda: F.softmax_cross_entropy(f(2, 3), i(0, -2))),
    ("label -1", lambda: F.softmax_cross_entropy(f(2, 3), i(0, -1), ignore_label=9)),
    ("id 4", lambda: F.embed_id(i(4), f(4, 3))),
    ("index 3", lambda: F.select_item(f(2, 3), i(3, 0))),
    ("index 2", lambda: F.scatter_add(f(2), i(2), f(1))),
    ("label 2", lambda: L.NegativeSampling(3, [1, 1], 2)(f(1, 3), i(2))),
    ("label 2", lambda: L.BinaryHierarchicalSoftmax(3, (0, 1))(f(1, 3), i(2))),
    ("input_length 2", lambda: F.connectionist_temporal_classification([f(1, 2)], i([1]), 0, i(2))),
    ("coordinate 2", lambda: sg.utils.CooMatrix(f(1), i(0), i(2), (2, 2)).to_dense()),
]
WRONG_SETTINGS = [
    ("'mean', 'no'", lambda: F.softmax_cross_entropy(f(1, 3), i(0), reduce="sum")),
    ("class_weight", lambda: F.softmax_cross_entropy(f(1, 3), i(0), class_weight=f(2))),
    ("ratio", lambda: F.dropout(f(2), 1.0)),
    ("x_min", lambda: F.clip(f(2), 1, 0)),
    ("must not decrease", lambda: F.split_axis(f(5), [3, 1], 0)),
    ("mode cannot be 'middle'", lambda: F.pad(f(2), 1, "middle")),
    ("pad_width", lambda: F.pad(f(2), -1, "constant")),
    ("reach outside", lambda: F.as_strided(f(4), (2, 2), (3, 1))),
    ("not subscripts", lambda: F.einsum("i,j", f(2))),
    ("Singular", lambda: F.inv(f(2, 2))),
    ("label_key", lambda: L.Classifier(F.relu, label_key="t")(f(1, 2))),
    ("distinct labels", lambda: L.BinaryHierarchicalSoftmax(3, (0, (0, 1)))),
    ("weights", lambda: sg.utils.WalkerAlias([0, 0])),
    ("exactly one", lambda: D.Normal(f(1))),
    ("mode 'basis'", lambda: sg.initializers.Orthogonal(mode="basis")(f(2, 3))),
]


@pytest.mark.parametrize(
    ("error", "message", "mistake"),
    [(InvalidType, *row) for row in WRONG_TYPES] + [(IndexError, *row) for row in OUT_OF_RANGE],
)
def test_wrong_arrays(error, message, mistake):
    with pytest.raises(error, match=message) as raised:
        mistake()
    assert str(raised.value).startswith(f"test_bad_input.py:{mistake.__code__.co_firstlineno}: ")


@pytest.mark.parametrize(("message", "mistake"), WRONG_SETTINGS)
def test_wrong_settings(message, mistake):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_a_link_explains_a_wrong_size_in_its_own_terms():
    model = sg.Chain(fc1=L.Linear(784, 100))
    with pytest.raises(InvalidType) as raised:
        model.fc1(f(64, 3, 32, 32))
    assert str(raised.value).partition(" ")[2].splitlines() == [
        "fc1 takes 784 features per sample but received 3072.",
        "    model.fc1(f(64, 3, 32, 32))",
        "  cause: x is f32[64,3,32,32] and fc1.W is f32[100,784].",
        "  fix:   declare L.Linear(3072, 100), or L.Linear(None, 100) to infer the size on first"
        " use.",
    ]
