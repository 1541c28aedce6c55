"""Writes the saved schedules that every later release must load, and what they have to give.

Run `python -m tests.export.saved.record` once for each new version of the format. The files of
earlier versions are never written again.
"""

from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.export.saved import vocabulary
from staticgraph.functions.math import linalg, special
from staticgraph.functions.normalization import whitening
from staticgraph.ir import elementwise, ops
from tests.export.models import of_every_size
from tests.export.running import eager, normal


class Everything(sg.Chain):
    """Uses each operation of the format."""

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.down = L.Convolution2D(1, 2, 2, dilate=2, pad=1)
            self.up = L.Deconvolution2D(2, 1, 3, 2)
            self.embed = L.EmbedID(5, 3)

    def forward(self, image, ids):
        rows = self.embed(ids)
        x = F.sigmoid(rows)
        square = F.matmul(x, x, transa=True)[None] + np.eye(3, dtype="f")
        results = [self.up(F.max_pooling_2d(self.down(image), 2))[..., ::-2], F.softmax(rows)]
        for word in vocabulary.WORDS.values():
            kind, is_plain = word.operation, not word.settings and word.operands < 3
            if issubclass(kind, linalg.MatrixFunction | whitening.Spectral):
                results.append(kind()(square))
            elif issubclass(kind, elementwise.Bitwise):
                results.append(kind()(*[ids, ids + 3][: word.operands]))
            elif kind is special.Polygamma:
                results.append(kind()(abs(ids)[:, None], x))
            elif issubclass(kind, elementwise.Elementwise | special.Special) and is_plain:
                results.append(kind()(*[x + 2, x][-word.operands :]))
        return {
            "each": results,
            "more": (
                F.prod(x, 0), F.min(x, 1), F.argmax(x, 1), F.broadcast_to(x, (2, 4, 3)),
                *F.fft((x, rows)), ops.scatter_add(x, ids, 5),
                elementwise.Uniform(np.dtype("f"))(ops.cast(abs(ids), np.uint64)),
            ),
        }  # fmt: skip


if __name__ == "__main__":
    np.random.seed(0)
    first, second = (Path(__file__).with_name(f"version_{number}.schedule") for number in (1, 2))
    if not first.exists():
        model, args = Everything(), (normal(1, 1, 5, 5), np.array([4, 0, -2, 0], np.int32))
        sg.serializers.save_schedule(first, model, args)
        np.savez_compressed(first.with_suffix(".npz"), *args, *eager(model, *args))
    if not second.exists():
        sg.serializers.save_schedule(second, of_every_size, normal(2, 9, 4), ("n", "t", 4))
