import numpy as np
from scipy import special

import staticgraph.functions as F
from tests.functions.table import Case, fixed, normal, uniform


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


def leaky_relu(x, slope=0.2):
    return np.where(x > 0, x, slope * x)


def tanh_gelu(x, approximate):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


CORNERS = fixed([-2.5, -1.0, 0.0, 1.0, 2.5, 6.0])
LARGE = fixed([[-1e4, -100.0, 0.5, 100.0, 1e4]])

CASES = [
    Case(F.relu, normal(4, 19), expect=lambda x: np.maximum(x, 0)),
    Case(F.relu, CORNERS, expect=lambda x: np.maximum(x, 0), smooth=False),
    Case(F.leaky_relu, normal(4, 3), expect=leaky_relu),
    Case(F.leaky_relu, normal(4, 3), slope=-0.5, expect=leaky_relu),
    Case(F.leaky_relu, CORNERS, expect=leaky_relu, smooth=False),
    Case(F.sigmoid, normal(4, 19), expect=special.expit),
    Case(F.sigmoid, normal(), expect=special.expit),
    Case(F.sigmoid, LARGE, expect=special.expit),
    Case(F.tanh, normal(4, 19), expect=np.tanh),
    Case(F.softmax, normal(4, 10), expect=lambda x: special.softmax(x, 1)),
    Case(F.softmax, normal(3, 4, 5), axis=-1, expect=special.softmax),
    Case(F.softmax, normal(3, 4, 5), axis=1, expect=special.softmax),
    Case(F.softmax, LARGE, axis=1, expect=special.softmax),
    Case(F.log_softmax, normal(4, 10), axis=1, expect=special.log_softmax),
    Case(F.log_softmax, normal(4, 3, 2), axis=0, expect=special.log_softmax),
    Case(F.softplus, normal(4, 3), beta=2.0, expect=lambda x, beta: np.logaddexp(0, 2 * x) / 2),
    Case(F.softplus, fixed([-200.0, 0.0, 200.0]), expect=lambda x: np.logaddexp(0, x)),
    Case(F.elu, normal(4, 3), alpha=0.7, expect=elu),
    Case(F.elu, CORNERS, alpha=0.7, expect=elu, smooth=False),
    Case(F.selu, normal(4, 3), expect=lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772)),
    Case(F.clipped_relu, normal(4, 3), z=0.5, expect=lambda x, z: x.clip(0, z)),
    Case(F.relu6, uniform(-3, 9, 4, 3), expect=lambda x: x.clip(0, 6)),
    Case(F.relu6, CORNERS, expect=lambda x: x.clip(0, 6), smooth=False),
    Case(F.hard_sigmoid, uniform(-4, 4, 4, 3), expect=lambda x: (x / 5 + 0.5).clip(0, 1)),
    Case(F.crelu, normal(4, 3), expect=lambda x: np.hstack([x, -x]).clip(0)),
    Case(F.prelu, normal(2, 3, 4), normal(3), expect=lambda x, W: leaky_relu(x, W[:, None])),
    Case(F.prelu, CORNERS, normal(), expect=leaky_relu, smooth=False),
    Case(F.swish, normal(4, 3), normal(3), expect=lambda x, beta: x * special.expit(beta * x)),
    Case(F.maxout, normal(2, 6, 2), 3, expect=lambda x, _: x.reshape(2, 2, 3, 2).max(2)),
    Case(F.silu, normal(4, 3), expect=lambda x: x * special.expit(x), chainer=False),
    Case(F.gelu, normal(4, 3), expect=lambda x: x * special.ndtr(x), chainer=False),
    Case(F.gelu, normal(4, 3), approximate=True, expect=tanh_gelu, chainer=False),
]
