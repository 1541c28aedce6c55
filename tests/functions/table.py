"""The op table: how a row is written, and where rows are found.

A row is a call, with an `Input` wherever an array goes, and NumPy's way to the same result:

    Case(F.concat, [normal(2, 3), normal(2, 4)], axis=1, expect=np.concatenate)

Each `cases_<topic>.py` beside this file lists rows in `CASES`. `record.py` also imports those
modules under Chainer, so they take nothing from the package that Chainer lacks, except from
`functions` and `links`.
"""

import importlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import staticgraph as sg

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Input:
    """An array to draw: `draw(rng, shape)`. Floats take the dtype under test, integers int32."""

    shape: tuple
    draw: Callable
    differentiable: bool = True

    def __repr__(self):
        return "x".join(map(str, self.shape)) or "0d"


def normal(*shape):
    return Input(shape, lambda rng, shape: rng.standard_normal(shape))


def uniform(low, high, *shape):
    return Input(shape, lambda rng, shape: rng.uniform(low, high, shape))


def positive(*shape):
    return uniform(0.5, 2.0, *shape)


def integers(low, high, *shape):
    return Input(shape, lambda rng, shape: rng.randint(low, high, shape))


def booleans(*shape):
    return Input(shape, lambda rng, shape: rng.uniform(size=shape) < 0.5)


def fixed(values):
    """The same values at every draw."""
    return Input(np.shape(values), lambda rng, shape: np.array(values))


def constant(source):
    """An input that is passed as a plain array, and gets no gradient."""
    return replace(source, differentiable=False)


def leaves(tree):
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [tree]


def _filled(tree, values):
    if isinstance(tree, dict):
        return {key: _filled(branch, values) for key, branch in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_filled(branch, values) for branch in tree)
    return next(values) if isinstance(tree, Input) else tree


def _text(value):
    if type(value) in (list, tuple):
        return f"({','.join(map(_text, value))})"
    return value.__name__ if callable(value) else repr(value).replace(" ", "")


class Case:
    """One row. Keywords other than those below go to `function`, and to `expect` too.

    expect     takes the same arguments as float64 arrays; None if NumPy and SciPy have no way
    chainer    False if Chainer lacks the function or differs; "value" if only gradients do
    gradients  the highest order of derivative to check: 2, 1 or 0
    smooth     False at corners and ties, where only Chainer can say what the gradient is
    tolerance  for float32 results, relative to the largest element expected
    replays    False if the function has to read an array, so that Python keeps running
    label      tells apart rows that would print alike
    """

    def __init__(
        self, function, *args, expect, chainer=True, gradients=2, tolerance=1e-5, replays=True,
        smooth=True, label="", **kwargs,
    ):  # fmt: skip
        self.function, self.args, self.kwargs, self.expect = function, args, kwargs, expect
        self.chainer, self.gradients, self.tolerance = chainer, gradients, tolerance
        self.replays, self.smooth = replays, smooth
        self.inputs = [leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, Input)]
        self._words = [*map(_text, args), *(f"{k}={_text(v)}" for k, v in kwargs.items()), label]
        self.topic = None

    @property
    def key(self):
        """The row's name. It seeds the inputs and finds Chainer's results."""
        name = {"average": "mean"}.get(self.function.__name__, self.function.__name__)
        return "-".join(filter(None, [name, *self._words]))

    def __str__(self):
        return self.key

    def rng(self, seed):
        # Unlike `default_rng`, this stream is the same in every version of NumPy.
        return np.random.RandomState([zlib.crc32(self.key.encode()), seed])

    def draw(self, seed=0, dtype=np.float32):
        """Return one array for each of `inputs`."""
        rng = self.rng(seed)
        drawn = [np.asarray(source.draw(rng, source.shape)) for source in self.inputs]
        return [x.astype({"f": dtype, "i": np.int32}.get(x.dtype.kind, x.dtype)) for x in drawn]

    def variables(self, arrays):
        """Return the arrays, with a Variable for each that takes a gradient."""
        return [
            sg.Variable(x) if source.differentiable and x.dtype.kind == "f" else x
            for source, x in zip(self.inputs, arrays, strict=True)
        ]

    def _call(self, function, values):
        args, kwargs = _filled([self.args, self.kwargs], iter(values))
        return leaves(function(*args, **kwargs))

    def run(self, *values):
        """Call the function on one value for each of `inputs`; return a list of Variables."""
        return [sg.as_variable(y) for y in self._call(self.function, values)]

    def expected(self, arrays):
        arrays = [x.astype(np.float64 if x.dtype.kind == "f" else x.dtype) for x in arrays]
        return [np.asarray(y) for y in self._call(self.expect, arrays)]

    def weights(self, ys, seed=100):
        """Return a random array like each of `ys`, to start backpropagation from."""
        rng = self.rng(seed)
        return [np.asarray(rng.standard_normal(y.shape)).astype(y.dtype) for y in ys]

    def differentiate(self, values, weights=None, **options):
        """Return the results, and the gradients of their weighted sum for the Variables given."""
        ys = self.run(*values)
        xs = [x for x in values if isinstance(x, sg.Variable)]
        pairs = zip(ys, weights or self.weights(ys), strict=True)
        terms = [sg.functions.sum(y * weight) for y, weight in pairs if y.dtype.kind == "f"]
        return ys, sg.grad(terms, xs, **options) if self.gradients else []


def topics():
    return sorted(path.stem.removeprefix("cases_") for path in FOLDER.glob("cases_*.py"))


def cases_of(topic):
    cases = importlib.import_module(f"tests.functions.cases_{topic}").CASES
    for case in cases:
        case.topic = topic
    return cases


def all_cases():
    return [case for topic in topics() for case in cases_of(topic)]


def recording_of(topic):
    return FOLDER / "recorded" / f"{topic}.npz"


def outcome(case):
    """Return the arrays that are compared with Chainer: results, then gradients."""
    values = case.variables(case.draw())
    if case.chainer == "value":
        ys, gxs = case.run(*values), []
    else:
        ys, gxs = case.differentiate(values)
    xs = [x for x in values if isinstance(x, sg.Variable)]
    gxs = [0 * x.array if gx is None else gx.array for x, gx in zip(xs, gxs, strict=False)]
    return [y.array for y in ys] + gxs
