"""Each row builds a link from NumPy's seed, so Chainer's results check the initial values too."""

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.initializers as init
import staticgraph.links as L
from tests.functions.table import Case, booleans, fixed, integers, leaves, normal


def layer(label, build, *args, method="__call__", **kwargs):
    """Return a row whose results are a link's outputs and then its parameters."""
    links = {}

    def link(*args, **kwargs):
        dtype = next((x.dtype for x in leaves(args) if x.dtype.kind == "f"), np.dtype("f"))
        device = sg.backend.get_device_from_array(*map(sg.as_array, leaves(args)))
        with sg.using_config("dtype", dtype):
            if (dtype, device.name) not in links:
                np.random.seed(0)
                links[dtype, device.name] = build().to_device(device)
            chosen = links[dtype, device.name]
            outputs = getattr(chosen, method)(*args, **kwargs)
        return outputs, [param * 1 for _, param in sorted(chosen.namedparams())]

    return Case(link, *args, **kwargs, expect=None, label=label)


def initializer(name, *shape, **options):
    def filled(name, shape, options):
        np.random.seed(0)
        return init.generate_array(getattr(init, name)(**options), shape, np)

    return Case(filled, name, shape, options, expect=None, gradients=0, replays=False)


def crf():
    return L.CRF1d(3, init.Normal(1.0))


X = normal(4, 3)
RANDOM = ["Normal", "Uniform", "GlorotNormal", "GlorotUniform", "HeNormal", "HeUniform"]
SEQUENCES = [normal(2, 3), normal(1, 3), normal(3, 3)]
LABELS = [integers(0, 3, *x.shape[:1]) for x in SEQUENCES]
HUFFMAN = L.BinaryHierarchicalSoftmax.create_huffman_tree({0: 1, 1: 1, 2: 1, 3: 1, 4: 2, 5: 6})

CASES = [
    layer("Linear", lambda: L.Linear(3, 5, initial_bias=0.5), X),
    layer("lazy-Linear", lambda: L.Linear(5, nobias=True), normal(4, 2, 3), n_batch_axes=2),
    layer("EmbedID", lambda: L.EmbedID(5, 3, ignore_label=-1), fixed([4, -1, 0]), gradients=0),
    layer("Classifier", lambda: L.Classifier(L.Linear(3, 5)), X, integers(0, 5, 4)),
    layer("Sequential", lambda: sg.Sequential(L.Linear(3, 3), F.tanh).repeat(4), X),
    layer("flat", lambda: sg.Sequential(F.tanh, L.Linear(3, 3)).repeat(4).flatten(), X),
    layer("Bilinear", lambda: L.Bilinear(3, 2, 5), X, normal(4, 2)),
    layer("Maxout", lambda: L.Maxout(3, 2, 4), X),
    layer("Highway", lambda: L.Highway(3), X),
    layer("Dropconnect", lambda: L.SimplifiedDropconnect(3, 2), X, mask=booleans(4, 2, 3)),
    layer("PReLU", lambda: L.PReLU((3,)), X),
    layer("Swish", lambda: L.Swish(None, 0.5), X),
    layer("Bias", lambda: L.Bias(0), X, normal(4)),
    layer("Scale", lambda: L.Scale(W_shape=(3,), bias_term=True), X),
    layer("Scale", lambda: L.Scale(bias_term=True, bias_shape=(3,)), X, normal(3)),
    layer("Huffman", lambda: L.BinaryHierarchicalSoftmax(3, HUFFMAN), X, integers(0, 6, 4)),
    layer("CRF1d", crf, SEQUENCES, LABELS, transpose=True),
    # Longest first, because Chainer leaves the scores in that order.
    layer("CRF1d-argmax", crf, [normal(3, 3), normal(1, 3)], transpose=True, method="argmax"),
    *(initializer(name, 4, 3, 2) for name in [*RANDOM, "LeCunNormal", "LeCunUniform"]),
    initializer("HeNormal", 4, 3, 2, scale=2.0, fan_option="fan_out"),
    *(initializer("Orthogonal", *shape) for shape in [(), (3,), (3, 3), (2, 2, 3), (4, 2)]),
    initializer("Identity", 3, 3, scale=2.0),
    initializer("NaN", 2, dtype="float64"),
    initializer("UpsamplingDeconvFilter", 2, 2, 4, 4),
    initializer("DownsamplingConvFilter", 2, 1, 5),
]
