"""The two layers of SSD detectors that work on boxes. Neither has a gradient."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staticgraph.core.variable import Variable
from staticgraph.devices.device import CPU
from staticgraph.ir import Array


class PriorBox:
    """The default boxes around each cell of a feature map: their corners, then their variances."""

    def __init__(self, settings: Any) -> None:
        small, large = list(settings.min_size), list(settings.max_size)
        if (
            not small
            or len(large) not in (0, len(small))
            or len(settings.variance) not in (0, 1, 4)
        ):
            raise ValueError("it needs min_size, as many max_size or none, and 1 or 4 variances")
        ratios = [1.0]
        for ratio in settings.aspect_ratio:
            if all(abs(ratio - known) >= 1e-6 for known in ratios):
                ratios += [ratio, 1 / ratio] if settings.flip else [ratio]
        self.sizes: list[tuple[float, float]] = []
        for index, side in enumerate(small):
            squares = [side, math.sqrt(side * large[index])] if large else [side]
            self.sizes += [(square, square) for square in squares]
            self.sizes += [(side * math.sqrt(r), side / math.sqrt(r)) for r in ratios[1:]]
        self.variance = list(settings.variance) or [0.1]
        self.image = settings.img_w or settings.img_size, settings.img_h or settings.img_size
        self.step = settings.step_w or settings.step, settings.step_h or settings.step
        self.offset, self.clip = settings.offset, settings.clip

    def __call__(self, features: Variable, image: Variable) -> Variable:
        cells = features.shape[:1:-1]
        extent = np.array(self.image if all(self.image) else image.shape[:1:-1])
        step = self.step if all(self.step) else extent / cells
        grid = np.stack(np.meshgrid(*map(np.arange, cells)), -1)
        centres, halves = ((grid + self.offset) * step)[:, :, None], np.array(self.sizes) / 2
        corners = np.concatenate([(centres - halves) / extent, (centres + halves) / extent], -1)
        corners = (corners.clip(0, 1) if self.clip else corners).ravel()
        boxes = np.stack([corners, np.resize(self.variance, corners.size)])[None]
        return Variable(features.device.send(boxes.astype(features.dtype)), requires_grad=False)


class DetectionOutput:
    """Rows of image, class, score and corners, for the boxes that non-maximum suppression keeps."""

    def __init__(self, settings: Any) -> None:
        self.classes, self.background = settings.num_classes, settings.background_label_id
        self.coding = settings.Choice.Name(settings.code_type)
        self.scales = not settings.variance_encoded_in_target
        has_threshold = settings.HasField("confidence_threshold")
        self.threshold = settings.confidence_threshold if has_threshold else -math.inf
        nms = settings.nms_param
        self.overlap, self.eta = nms.nms_threshold, nms.eta
        self.candidates = nms.top_k if nms.HasField("top_k") and nms.top_k >= 0 else None
        self.kept = settings.keep_top_k if settings.keep_top_k >= 0 else None

    def __call__(self, offsets: Variable, scores: Variable, priors: Variable) -> Variable:
        corners, variance = CPU.send(priors.array)[0].reshape(2, -1, 1, 4)
        shape = len(scores), len(corners)
        moves = CPU.send(offsets.array).reshape(*shape, -1, 4) * (variance if self.scales else 1)
        boxes = np.broadcast_to(self._decoded(corners, moves), (*shape, self.classes, 4))
        table = CPU.send(scores.array).reshape(*shape, self.classes)
        rows = [(i, *row) for i in range(len(table)) for row in self._detect(boxes[i], table[i])]
        rows = rows or [(i, *[-1] * 6) for i in range(len(table))]
        result = np.array(rows, scores.dtype)[None, None]
        return Variable(scores.device.send(result), requires_grad=False)

    def _decoded(self, corners: Array, moves: Array) -> Array:
        sizes = corners[..., 2:] - corners[..., :2]
        if self.coding != "CENTER_SIZE":
            return corners + moves * (np.tile(sizes, 2) if self.coding == "CORNER_SIZE" else 1)
        centres = corners[..., :2] + sizes * (0.5 + moves[..., :2])
        halves = sizes * np.exp(moves[..., 2:]) / 2
        return np.concatenate([centres - halves, centres + halves], -1)

    def _detect(self, boxes: Array, scores: Array) -> list[tuple[Any, ...]]:
        rows = [
            (label, scores[index, label], *boxes[index, label])
            for label in range(self.classes)
            if label != self.background
            for index in self._survivors(boxes[:, label], scores[:, label])
        ]
        return sorted(sorted(rows, key=lambda row: -row[1])[: self.kept], key=lambda row: row[0])

    def _survivors(self, boxes: Array, scores: Array) -> list[int]:
        order, limit = np.argsort(-scores, kind="stable"), self.overlap
        kept: list[int] = []
        areas = (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1)
        for index in order[scores[order] > self.threshold][: self.candidates]:
            box, others = boxes[index], boxes[kept]
            sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
            shared = sides.clip(0).prod(1)
            if (shared <= limit * (areas[index] + areas[kept] - shared)).all():
                kept.append(index)
                limit *= self.eta if self.eta < 1 and limit > 0.5 else 1
        return kept
