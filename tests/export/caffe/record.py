"""Write a small network in both of Caffe's formats, and record what Chainer computes with it.

Run it from the repository's root, in an environment with Chainer 7.8.1 and NumPy 1.23:

    PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION=python python -m tests.export.caffe.record
"""

from pathlib import Path

import chainer
import numpy as np
from chainer.links.caffe import CaffeFunction
from chainer.links.caffe.protobuf3 import caffe_pb2

FOLDER = Path(__file__).parent
OLD_NAMES = {"InnerProduct": "INNER_PRODUCT", "SoftmaxWithLoss": "SOFTMAX_LOSS"}
# Type, inputs, outputs, the shapes of the weights, and the settings.
LAYERS = [
    (
        "Convolution",
        "x",
        "a",
        [(6, 2, 3, 3), (6,)],
        {"convolution_param": {"num_output": 6, "kernel_size": [3], "pad": [1], "group": 2}},
    ),
    ("ReLU", "a", "a", [], {"relu_param": {"negative_slope": 0.1}}),
    ("LRN", "a", "b", [], {"lrn_param": {"local_size": 3, "alpha": 0.5}}),
    ("Split", "b", "c d", [], {}),
    ("Pooling", "c", "e", [], {"pooling_param": {"kernel_size": 3, "stride": 2}}),
    ("Pooling", "d", "f", [], {"pooling_param": {"pool": 1, "kernel_size": 2, "stride": 2}}),
    ("Eltwise", "e f", "g", [], {"eltwise_param": {"coeff": [1, -0.5]}}),
    ("Slice", "g", "h i", [], {"slice_param": {"slice_point": [2]}}),
    ("Concat", "i h", "j", [], {}),
    ("Dropout", "j", "j", [], {}),
    ("InnerProduct", "j", "k", [(3, 54), (3,)], {"inner_product_param": {"num_output": 3}}),
    ("Softmax", "k", "y", [], {}),
    ("SoftmaxWithLoss", "k t", "loss", [], {}),
]
NEWER_LAYERS = [
    (
        "Deconvolution",
        "j",
        "l",
        [(6, 2, 2, 2), (2,)],
        {"convolution_param": {"num_output": 2, "kernel_size": [2], "stride": [2]}},
    ),
    ("BatchNorm", "l", "l", [(2,), (2,), (1,)], {"batch_norm_param": {"eps": 0.1}}),
    ("Scale", "l", "l", [(2,), (2,)], {"scale_param": {"bias_term": True}}),
    ("Sigmoid", "l", "l", [], {}),
    ("Reshape", "l", "z", [], {"reshape_param": {"shape": {"dim": [2, -1]}}}),
]


def network(old):
    net = caffe_pb2.NetParameter()
    for index, (kind, inputs, outputs, shapes, settings) in enumerate(
        LAYERS if old else LAYERS + NEWER_LAYERS
    ):
        layer = (net.layers if old else net.layer).add(
            name=f"{kind}/{index}",
            type=OLD_NAMES.get(kind, kind.upper()) if old else kind,
            bottom=inputs.split(),
            top=outputs.split(),
            **settings,
        )
        for shape in shapes:
            values = np.random.uniform(0.1 if kind == "BatchNorm" else -0.5, 0.5, shape)
            sizes = dict(
                zip(("num", "channels", "height", "width"), (1, 1, 1, *shape)[-4:], strict=True)
            )
            layer.blobs.add(data=values.ravel(), **(sizes if old else {"shape": {"dim": shape}}))
    return net


def main():
    np.random.seed(0)
    arrays = {"x": np.random.normal(size=(2, 4, 6, 6)).astype("f"), "t": np.array([2, 0], "i")}
    inputs = {name: chainer.as_variable(array) for name, array in arrays.items()}
    for form, outputs in (("old", ["y", "loss"]), ("new", ["y", "loss", "z"])):
        path = FOLDER / f"{form}.caffemodel"
        path.write_bytes(network(form == "old").SerializeToString())
        with chainer.using_config("train", False):
            results = CaffeFunction(str(path))(inputs, outputs)
        arrays |= {f"{form}:{name}": y.array for name, y in zip(outputs, results, strict=True)}
    np.savez_compressed(FOLDER / "caffe.npz", **arrays)


if __name__ == "__main__":
    main()
