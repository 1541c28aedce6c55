"""Convolution and its two gradients, which are each other's gradients in turn.

An expansion contracts a view of the windows, so compiled code copies none, and its result has the
channels last, where kernels vectorise. A reference copies the windows and calls BLAS once.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staticgraph.functions.conv.phases import Phases, part
from staticgraph.functions.conv.sliding import Fold, Sliding
from staticgraph.ir import Array, Spec, Value, operation, ops
from staticgraph.ir.bfloat16 import at_precision
from staticgraph.ir.boxes import spaced
from staticgraph.ir.composite import Blending
from staticgraph.ir.movement import Assemble
from staticgraph.ir.sizes import typical
from staticgraph.support import unpatched
from staticgraph.support.arrays import array_module

MAX_RANK = 8
_POSITION_LETTERS, _TAP_LETTERS = "stuvzdhw", "abeflkij"


@operation
class Grouped(Sliding):
    """Weights are (out channels, in channels / groups, *window)."""

    groups: int
    precision: str = "float32"

    def contract(self, subscripts: str, a: Value, b: Value) -> Value:
        """Contract, with `P` for the positions, `K` for the taps and `g` for the groups, if any."""
        rank = len(self.size)
        letters = {"P": _POSITION_LETTERS[-rank:], "K": _TAP_LETTERS[-rank:]}
        letters["g"] = "g" if self.groups > 1 else ""
        return ops.contract(subscripts.translate(str.maketrans(letters)), a, b, self.precision)  # type: ignore[arg-type]

    def split(self, x: Value, axis: int) -> Value:
        """Split an axis of channels into groups, if there are any."""
        if self.groups == 1:
            return x
        grouped = (self.groups, x.shape[axis] // self.groups)
        return ops.reshape(x, (*x.shape[:axis], *grouped, *x.shape[axis + 1 :]))

    def grouped_windows(self, x: Value) -> Value:
        padded = self.split(ops.pad(x, self.pads), 1)
        return ops.windows(padded, self.window, self.strides, self.dilations)

    def merge(self, y: Value) -> Value:
        """Undo `split` on the last axes."""
        if self.groups == 1:
            return y
        return ops.reshape(y, (*y.shape[:-2], math.prod(y.shape[-2:])))

    def channels_first(self, y: Value, bias: tuple[Value, ...]) -> Value:
        rank = len(self.size)
        return ops.transpose(y + bias[0] if bias else y, (0, rank + 1, *range(1, rank + 1)))

    def matrices(self, x: Array, channel_axes: int = 1) -> Array:
        """Return one matrix for each group, with the leading axes as rows; BLAS has no float16."""
        rows, columns = math.prod(x.shape[:channel_axes]), math.prod(x.shape[channel_axes:])
        x = x.astype(np.float32) if x.dtype == np.float16 else at_precision(x, self.precision)
        return x.reshape(self.groups, rows // self.groups, columns)

    def columns(self, x: Array) -> Array:
        """Return the windows as (groups, channels * taps, batch * positions)."""
        padded = self.padded_array(x.swapaxes(0, 1))
        shape = (x.shape[1], *self.window, len(x), *self.positions)
        columns = array_module(x).empty(shape, x.dtype)
        for tap, met in self.taps():
            columns[(slice(None), *tap)] = padded[met]
        return self.matrices(columns, 1 + len(self.window))

    def finish(self, y: Array, bias: tuple[Array, ...], dtype: Any) -> Array:
        """Turn a new array of (channels, batch, ...) into the result."""
        if bias:
            y += bias[0].reshape(-1, *[1] * (y.ndim - 1))
        return y.swapaxes(0, 1).astype(dtype, copy=False)


def _bias_gradient(gy: Value) -> Value:
    return ops.sum(gy, (0, *range(2, len(gy.shape))))


@operation
class Convolution(Grouped, Blending):
    """(x, W[, b]) -> y."""

    def infer(self, x: Any, W: Any, *b: Any) -> Spec:
        return Spec((x.shape[0], W.shape[0], *self.positions), x.dtype)

    def expand(self, x: Any, W: Any, *b: Any) -> Value:
        y = self.contract("ngcPK,gocK->nPgo", self.grouped_windows(x), self.split(W, 0))
        return self.channels_first(self.merge(y), b)

    def reference(self, x: Any, W: Any, *b: Any) -> Array:
        y = self.matrices(W) @ self.columns(x)
        return self.finish(y.reshape(len(W), len(x), *self.positions), b, x.dtype)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any, W: Any, *b: Any) -> Value:
        if wrt == 0:
            return self.sibling(Deconvolution)(gy, W)
        return self.sibling(ConvolutionWeightGradient)(x, gy) if wrt == 1 else _bias_gradient(gy)


@operation
class Deconvolution(Grouped, Blending):
    """(y, W[, b]) -> x: the transpose of `Convolution`, and so its gradient for `x`."""

    def infer(self, y: Any, W: Any, *b: Any) -> Spec:
        return Spec((y.shape[0], W.shape[1] * self.groups, *self.size), y.dtype)

    def expand(self, y: Any, W: Any, *b: Any) -> Value:
        if {*self.positions, *self.strides, *self.dilations} == {1}:
            return self.channels_first(self._of_one_position(y, W), b)
        # Each phase is a correlation with stride 1, so no inserted zero is ever multiplied.
        rank, batch, channels = len(self.size), y.shape[0], W.shape[1] * self.groups
        shape = (batch, *self.size, channels)
        phases = Phases(self)
        if not all(phases.axes):
            return self.channels_first(ops.full(shape, 0, y), b)
        padded, W = self.split(ops.pad(y, phases.widths), 1), self.split(W, 0)
        parts, boxes = [], []
        for pixels, taps, reads, spacing in phases:
            windows = ops.windows(part(padded, reads), tuple(map(len, taps)), (1,) * rank, spacing)
            parts.append(self.merge(self.contract("ngoPK,gocK->nPgc", windows, part(W, taps))))
            boxes.append((spaced(0, batch), *pixels, spaced(0, channels)))
        x = parts[0] if parts[0].shape == shape else Assemble(shape, tuple(boxes))(*parts)
        return self.channels_first(x, b)

    def _of_one_position(self, y: Value, W: Value) -> Value:
        """Each pixel is one tap's product. The others would meet only the zeros beyond the edge."""
        rank, W = len(self.size), self.split(W, 0)
        x = self.merge(
            self.contract("ngo,gocK->nKgc", self.split(ops.reshape(y, y.shape[:2]), 1), W)
        )
        # Those zeros make NaN of a weight that is not finite, as they do at any other size.
        faults = ops.sum(ops.cast(ops.not_equal(W * 0, 0), np.int32), -rank - 2)
        faults = ops.reshape(faults, (x.shape[-1], *self.window))
        others = ops.sum(faults, range(1, rank + 1), keepdims=True) - faults
        x = ops.where(ops.transpose(ops.equal(others, 0), (*range(1, rank + 1), 0)), x, math.nan)
        return ops.pad(x, [*[(-before, -after) for before, after in self.pads], (0, 0)])

    def reference(self, y: Any, W: Any, *b: Any) -> Array:
        if not unpatched.isfinite(
            W
        ).all():  # As in a convolution, the zeros beyond the edge give NaN.
            return self.expand(y, W, *b)
        rank = len(self.size)
        columns = self.matrices(W).swapaxes(1, 2) @ self.matrices(y.swapaxes(0, 1))
        columns = columns.reshape(W.shape[1] * self.groups, *self.window, len(y), *self.positions)
        windows = columns.transpose(0, *range(rank + 1, 2 * rank + 2), *range(1, rank + 1))
        return self.finish(self.sibling(Fold).accumulate(windows), b, y.dtype)

    def vjp(self, wrt: int, gx: Any, x: Any, y: Any, W: Any, *b: Any) -> Value:
        if wrt == 0:
            return self.sibling(Convolution)(gx, W)
        return self.sibling(ConvolutionWeightGradient)(gx, y) if wrt == 1 else _bias_gradient(gx)


@operation
class ConvolutionWeightGradient(Grouped):
    """(x, gy) -> gW."""

    def infer(self, x: Any, gy: Any) -> Spec:
        return Spec((gy.shape[1], x.shape[1] // self.groups, *self.window), x.dtype)

    def expand(self, x: Any, gy: Any) -> Value:
        rank = len(self.size)
        gy = ops.reshape(gy, gy.shape[:2] + self.positions)  # Symbols may spell these otherwise.
        windows, rows = self.grouped_windows(x), math.prod((gy.shape[0], *self.positions))
        if self.groups == 1 and typical(rows) < typical(gy.shape[1]):
            # A copy of the windows is less to move than a result in another order than the weights.
            positions, taps = range(2, rank + 2), range(rank + 2, 2 * rank + 2)
            columns = ops.transpose(windows, (0, *positions, 1, *taps))
            shape = (gy.shape[0], *self.positions, math.prod((x.shape[1], *self.window)))
            gW = self.contract("noP,nPc->oc", gy, ops.reshape(columns, shape))
            return ops.reshape(gW, self.infer(x, gy).shape)
        gW = self.contract("ngcPK,ngoP->Kcgo", windows, self.split(gy, 1))
        return ops.transpose(self.merge(gW), (rank + 1, rank, *range(rank)))

    def reference(self, x: Any, gy: Any) -> Array:
        gW = self.matrices(gy.swapaxes(0, 1)) @ self.columns(x).swapaxes(1, 2)
        return gW.reshape(self.infer(x, gy).shape).astype(x.dtype, copy=False)

    def vjp(self, wrt: int, ggW: Any, gW: Any, x: Any, gy: Any) -> Value:
        if wrt == 0:
            return self.sibling(Deconvolution)(gy, ggW)
        return self.sibling(Convolution)(x, ggW)
