import numpy as np
from scipy import special

import staticgraph.functions as F
from tests.functions.table import Case, Input, constant, fixed, integers, normal, positive, uniform


def well_conditioned(*shape):
    return Input(shape, lambda rng, shape: rng.uniform(-1, 1, shape) + 3 * np.eye(shape[-1]))


def cholesky(a):
    return F.cholesky(F.matmul(a, a, transb=True))


def in_parts(transform):
    def expect(x):
        z = transform(x[0] + 1j * x[1])
        return z.real, z.imag

    return expect


UNIT = uniform(0.05, 0.95, 7)

CASES = [
    *(
        Case(getattr(F, name), uniform(-0.9, 0.9, 7), expect=getattr(np, name))
        for name in ["arcsin", "arccos", "arctan", "arctanh"]
    ),
    *(
        Case(getattr(F, name), normal(7), expect=getattr(special, name))
        for name in ["erf", "erfc", "erfcx", "ndtr", "log_ndtr"]
    ),
    *(
        Case(getattr(F, name), UNIT, expect=getattr(special, name))
        for name in ["erfinv", "erfcinv", "ndtri", "digamma"]
    ),
    Case(F.log_ndtr, fixed([-40.0, 10.0]), expect=special.log_ndtr, chainer=False),
    Case(F.arctan2, normal(7), normal(7), expect=np.arctan2),
    Case(F.lgamma, positive(7), expect=special.gammaln),
    Case(F.polygamma, integers(0, 3, 7), positive(7), expect=special.polygamma),
    Case(F.zeta, constant(uniform(2, 4, 7)), positive(7), expect=special.zeta),
    Case(F.zeta, 3.0, positive(7), expect=special.zeta),
    Case(F.inv, well_conditioned(3, 3), expect=np.linalg.inv),
    Case(F.batch_inv, well_conditioned(2, 3, 3), expect=np.linalg.inv),
    Case(F.det, well_conditioned(3, 3), expect=np.linalg.det),
    Case(F.batch_det, well_conditioned(2, 3, 3), expect=np.linalg.det),
    Case(cholesky, well_conditioned(4, 4), expect=lambda a: np.linalg.cholesky(a @ a.T)),
    Case(F.fft, (normal(2, 5), normal(2, 5)), expect=in_parts(np.fft.fft)),
    Case(F.ifft, (normal(2, 5), normal(2, 5)), expect=in_parts(np.fft.ifft)),
]
