"""Write `model.pickle`: a model after one update, an input and its result. It needs Chainer."""

import pickle
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

np.random.seed(0)
model = chainer.Sequential(
    L.Convolution2D(1, 2, 2), L.BatchNormalization(axis=(0, 2, 3)), F.relu,
    L.Deconvolution2D(2, 2, 2), L.DilatedConvolution2D(2, 2, 2, dilate=2), L.GroupNormalization(1),
    L.Linear(None, 3), L.LayerNormalization(), L.Highway(3),
    L.Linear(3, 2, initialW=chainer.initializers.One()),
)  # fmt: skip
x = np.random.rand(2, 1, 4, 4).astype(np.float32)
chainer.optimizers.Adam().setup(model).update(lambda: F.sum(model(x)))
with chainer.using_config("train", False):
    Path(__file__).with_name("model.pickle").write_bytes(pickle.dumps((model, x, model(x)), 4))
