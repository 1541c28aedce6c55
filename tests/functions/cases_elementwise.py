import operator

import numpy as np

import staticgraph.functions as F
from tests.functions.table import Case, booleans, constant, fixed, normal, positive, uniform

ANYWHERE = ["absolute", "cos", "cosh", "exp", "expm1", "sin", "sinh", "square"]
POSITIVE = ["log", "log1p", "log2", "log10", "sqrt"]
STEPS = ["ceil", "fix", "floor", "sign"]
OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv, operator.pow]
TIED = fixed([-1.0, 0.0, 1.0, 2.0])

CASES = [
    *(Case(getattr(F, name), normal(3, 7), expect=getattr(np, name)) for name in ANYWHERE),
    *(Case(getattr(F, name), positive(3, 7), expect=getattr(np, name)) for name in POSITIVE),
    *(Case(getattr(F, f), uniform(-4, 4, 9), expect=getattr(np, f), gradients=0) for f in STEPS),
    *(Case(op, positive(3, 4), positive(3, 4), expect=op) for op in OPERATORS),
    *(Case(op, positive(3, 4), 1.5, expect=op) for op in OPERATORS),
    *(Case(op, 1.5, positive(3, 4), expect=op) for op in OPERATORS),
    *(Case(op, positive(2, 1, 4), positive(3, 1), expect=op) for op in OPERATORS[:4]),
    Case(operator.neg, normal(3), expect=operator.neg),
    Case(F.absolute, TIED, expect=np.abs, smooth=False),
    Case(F.add, normal(3, 4), normal(3, 4), normal(4), expect=lambda a, b, c: a + b + c),
    Case(F.bias, normal(2, 3, 4), normal(3), expect=lambda x, y: x + y[:, None]),
    Case(F.scale, normal(2, 3, 4), normal(2, 3), 0, expect=lambda x, y, _: x * y[..., None]),
    Case(F.cast, normal(3, 4), "float64", expect=np.ndarray.astype),
    Case(F.cast, uniform(-9, 9, 3, 4), "int32", expect=np.ndarray.astype, gradients=0),
    Case(F.where, booleans(3, 4), normal(3, 4), normal(4), expect=np.where),
    Case(F.maximum, normal(3, 4), normal(4), expect=np.maximum),
    Case(F.minimum, normal(3, 4), constant(normal(3, 4)), expect=np.minimum),
    Case(F.maximum, TIED, TIED, expect=np.maximum, smooth=False),
    Case(F.minimum, TIED, TIED, expect=np.minimum, smooth=False),
    Case(F.clip, normal(3, 4), -0.5, 0.7, expect=np.clip),
    Case(F.clip, normal(3, 4), None, 0.2, expect=np.clip),
    Case(F.clip, TIED, 0.0, 1.0, expect=np.clip, smooth=False),
    Case(F.linear_interpolate, *[normal(5)] * 3, expect=lambda p, x, y: y + p * (x - y)),
    Case(F.fmod, uniform(-9, 9, 12), uniform(-3, 3, 12), expect=np.fmod),
    Case(F.rsqrt, positive(3, 4), expect=lambda x: x**-0.5),
    Case(F.tan, uniform(-1.3, 1.3, 3, 4), expect=np.tan),
]
