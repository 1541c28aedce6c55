import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L


class Residual(sg.Chain):
    """A small network with the layers that every format has."""

    def __init__(self):
        super().__init__()
        np.random.seed(0)
        with self.init_scope():
            self.stem = L.Convolution2D(3, 4, 3, pad=1, initial_bias=0.1)
            self.norm = L.BatchNormalization(4, initial_gamma=1.5, initial_beta=-0.2)
            self.body = L.Convolution2D(4, 4, 3, pad=1, nobias=True)
            self.head = L.Linear(4, 5, initial_bias=0.3)
        self.norm.avg_mean[...] = np.random.normal(size=4)
        self.norm.avg_var[...] = np.random.uniform(0.5, 2, 4)

    def features(self, x):
        h = F.max_pooling_2d(F.relu(self.norm(self.stem(x))), 3, 2, 1, cover_all=False)
        h = F.max_pooling_2d(F.leaky_relu(h + self.body(h)), 2)
        return F.average_pooling_2d(F.dropout(h), 3, 2, 1)

    def forward(self, x):
        return F.softmax(self.head(F.mean(self.features(x), axis=(2, 3))))


class Cube(sg.FunctionNode):
    def __init__(self, scale=1.0):
        self.scale = scale

    def forward(self, inputs):
        self.retain_inputs([0])
        return (inputs[0] ** 3 * np.float32(self.scale),)

    def backward(self, indexes, gradients):
        return (gradients[0] * self.get_retained_inputs()[0] ** 2 * (3 * self.scale),)


def branching(x):
    h = F.relu(x)
    if h.array.max() > 1:
        return h * 2
    return h


def of_every_size(x):
    """Takes (n, t, 4), and needs each kind of expression that a file has for a size."""
    n, t, _ = x.shape
    joined = F.concat([x[:, -5:], x[:, ::2] * t**-0.5], 1)
    return joined, F.mean(F.reshape(x, (n * t, 4)), 0), F.max_pooling_1d(F.swapaxes(x, 1, 2), 2)
