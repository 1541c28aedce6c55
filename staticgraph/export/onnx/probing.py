"""Runs a model at other sizes than its example's, to learn how its graph depends on them."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import ExportError, InvalidType, refusal
from staticgraph.export.frozen import Frozen
from staticgraph.export.onnx.builder import Builder
from staticgraph.export.onnx.protos import Model, Port
from staticgraph.export.onnx.symbolic import (
    Generalization,
    depends_on_size,
    first_difference,
    general_pads,
)
from staticgraph.ir import Array
from staticgraph.support.extras import require

Sizes = dict[str, int]

_ATTEMPTS = 48
_FEWEST_RUNS = 4


def symbols_of(ports: Sequence[Port], arrays: Sequence[Array]) -> Sizes:
    """Return the size that each symbol has in the examples."""
    sizes: Sizes = {}
    for port, array in zip(ports, arrays, strict=True):
        wanted = [
            sizes.setdefault(size, actual) if isinstance(size, str) else size
            for size, actual in zip(port.shape, array.shape, strict=False)
        ]
        fits = len(port.shape) == array.ndim and tuple(wanted) == array.shape
        if not fits or (sizes and not array.size):
            raise ValueError(
                f"input_shapes gives {port.name} the shape {tuple(port.shape)}, but the example "
                f"has {array.shape}. A symbol stands for one size, which is not 0, in all inputs"
            )
    return sizes


def _other_sizes(example: Sizes) -> Iterator[Sizes]:
    """Yield sizes near the example's and, for models that need round ones, its multiples."""
    rng = random.Random(0)
    for attempt in range(_ATTEMPTS):
        if attempt < _ATTEMPTS // 2:
            yield {s: rng.randint(max(n // 2, 2), n * 3 // 2 + 12) for s, n in example.items()}
        else:
            yield {s: n * rng.randint(1, 6) for s, n in example.items()}


def _resized(port: Port, array: Array, sizes: Sizes) -> Array:
    for axis, size in enumerate(port.shape):
        if isinstance(size, str):
            array = array.take(np.arange(sizes[size]), axis, mode="wrap")
    return array


def _runs(
    freeze: Callable[[Sequence[Array]], Frozen], ports: Sequence[Port], arrays: Sequence[Array]
) -> Iterator[tuple[Sizes, list[Array], Frozen]]:
    example = symbols_of(ports, arrays)
    tried, worked, failure = [example], [example], None
    wanted = 6 + 3 * len(example)
    for sizes in _other_sizes(example):
        if sizes in tried or len(worked) >= wanted:
            continue
        tried.append(sizes)
        resized = [_resized(port, x, sizes) for port, x in zip(ports, arrays, strict=True)]
        try:
            model = freeze(resized)
        except ExportError:
            raise
        except (InvalidType, ValueError, IndexError, AssertionError) as error:
            failure = failure or (sizes, error)
        else:
            worked.append(sizes)
            yield sizes, resized, model
    if failure and any(len({sizes[s] for sizes in worked}) < _FEWEST_RUNS for s in example):
        raise refusal(
            "the model cannot be exported with symbolic sizes.",
            cause=f"it runs at too few of them. With {failure[0]}:\n{failure[1]}",
            fix="take sizes from x.shape or use -1, or give that axis a fixed size.",
        ) from failure[1]


def generalize(
    model: Frozen,
    freeze: Callable[[Sequence[Array]], Frozen],
    translate: Callable[[Frozen, Any], Builder],
    ports: Sequence[Port],
    arrays: Sequence[Array],
) -> tuple[Builder, list[list[int | str]]]:
    """Return a translation that suits any size, and the shapes of its outputs."""
    runs = [(symbols_of(ports, arrays), list(arrays), model), *_runs(freeze, ports, arrays)]
    pads = general_pads([frozen for _, _, frozen in runs])
    builders = [translate(frozen, pads) for _, _, frozen in runs]
    forms = [(b.steps, b.outputs, list(b.weights)) for b in builders]
    usual = max(forms, key=forms.count)
    alike = [index for index, form in enumerate(forms) if form == usual]
    odd = [index for index in range(len(runs)) if index not in alike]
    first = builders[alike[0]]

    def difference(index: int) -> ExportError:
        cause = f"it takes other steps with {runs[index][0]} than with {runs[alike[0]][0]}."
        return depends_on_size(cause, sites[index])

    sites = {index: first_difference(first, builders[index]) for index in odd}
    if odd and any(len({runs[i][0][s] for i in alike}) < _FEWEST_RUNS for s in runs[0][0]):
        raise difference(odd[0])
    Generalization([builders[index] for index in alike], [port.name for port in ports])

    shapes = []
    symbols = {tuple(runs[i][0][symbol] for i in alike): symbol for symbol in runs[0][0]}
    for nodes in zip(*[runs[index][2].graph.outputs for index in alike], strict=True):
        shape: list[int | str] = []
        for series in zip(*[node.shape for node in nodes], strict=True):
            is_fixed = len(set(series)) == 1
            shape.append(series[0] if is_fixed else symbols.setdefault(series, f"d{len(symbols)}"))
        shapes.append(shape)
    # Where two sizes happen to be equal, or one is 1, a needless reshape or slice is left out.
    for index in odd:
        if not _agrees(first, ports, *runs[index][1:]):
            raise difference(index)
    return first, shapes


def _agrees(b: Builder, ports: Sequence[Port], arrays: Sequence[Array], model: Frozen) -> bool:
    """Tell whether ONNX's own evaluator gets the model's results from a translation."""
    evaluator = require("onnx.reference", "onnx").ReferenceEvaluator
    outputs = [Port(f"{i}:", y.dtype, y.shape) for i, y in enumerate(model.graph.outputs)]
    # Zeros, the usual example, would hide most differences.
    noise = np.random.default_rng(0).uniform
    arrays = [
        (x + noise(size=x.shape)).astype(x.dtype) if x.dtype.kind == "f" else x for x in arrays
    ]
    try:
        with np.errstate(all="ignore"):
            expected = model.evaluate(arrays)
            feed = {port.name: x for port, x in zip(ports, arrays, strict=True)}
            actual = evaluator(Model(b, ports, outputs).finish(None, False)).run(None, feed)
    except Exception:  # Whatever the evaluator raises, the translation is not shown to be right.
        return False
    return all(map(_is_close, actual, expected))


def _is_close(actual: Array, expected: Array) -> bool:
    scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    tolerance = scale * np.finfo(expected.dtype).eps ** 0.5 if expected.dtype.kind == "f" else 0
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, tolerance, True)
