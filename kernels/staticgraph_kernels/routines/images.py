"""Reading images in regions and between pixels."""

from __future__ import annotations

import math

from numpy import ndarray

MAX_SAMPLES = 1024


def _add_scaled(into: ndarray, values: ndarray, weight: float) -> None:
    for c in range(min(len(into), len(values))):  # These bounds spare the checks of indices.
        into[c] += weight * values[c]


def _span(weights: ndarray) -> tuple[int, int]:
    """Return the stretch outside which all are 0."""
    first, end = 0, len(weights)
    while first < end and weights[first] == 0:
        first += 1
    while first < end and weights[end - 1] == 0:
        end -= 1
    return first, end


def region_sums(x: ndarray, images: ndarray, rows: ndarray, columns: ndarray, y: ndarray) -> None:
    """Weigh each bin's pixels by a row's weight times a column's. Channels are last."""
    for r in range(len(y)):
        for j in range(columns.shape[1]):
            left, right = _span(columns[r, j])
            for i in range(rows.shape[1]):
                top, bottom = _span(rows[r, i])
                for h in range(top, bottom):
                    for w in range(left, right):
                        weight = rows[r, i, h] * columns[r, j, w]
                        _add_scaled(y[r, i, j], x[images[r], h, w], weight)


def region_spread(
    gy: ndarray, images: ndarray, rows: ndarray, columns: ndarray, numbers: ndarray, gx: ndarray
) -> None:
    """The transpose of `region_sums`, for the images that have these `numbers`."""
    for r in range(len(gy) if len(gx) else 0):
        image = images[r] - numbers[0]
        for j in range(columns.shape[1] if 0 <= image < len(gx) else 0):
            left, right = _span(columns[r, j])
            for i in range(rows.shape[1]):
                top, bottom = _span(rows[r, i])
                for h in range(top, bottom):
                    for w in range(left, right):
                        weight = rows[r, i, h] * columns[r, j, w]
                        _add_scaled(gx[image, h, w], gy[r, i, j], weight)


def region_argmax(
    x: ndarray, images: ndarray, top: ndarray, bottom: ndarray, left: ndarray, right: ndarray,
    found: ndarray,
) -> None:  # fmt: skip
    """Find each bin's first maximum or NaN in flat `x`, which has channels first, or else -1."""
    _, channels, height, width = x.shape
    for r in range(len(found)):
        for c in range(channels):
            plane, start = x[images[r], c], (images[r] * channels + c) * height * width
            for i in range(top.shape[1]):
                for j in range(left.shape[1]):
                    place, best = -1, -math.inf
                    for h in range(max(top[r, i], 0), min(bottom[r, i], height)):
                        for w in range(max(left[r, j], 0), min(right[r, j], width)):
                            if place < 0 or (best == best and not plane[h, w] <= best):
                                place, best = start + h * width + w, plane[h, w]
                    found[r, c, i, j] = place


def _sampling(start: float, stop: float, bins: int, count: int) -> tuple[float, int]:
    """Return a bin's length, and how many points it gets: `count`, or about one for each pixel."""
    step = (1.0 if stop - start < 1 else stop - start) / bins
    if not (count or step <= MAX_SAMPLES):
        raise ValueError("a bin would need too many samples along an axis; the most is 1024")
    return step, count if count else math.ceil(step)


def _point(start: float, step: float, bin_: int, sample: int, count: int, size: int) -> float:
    """Return where a sample is read, or -1 if it lies too far outside."""
    point = start + bin_ * step + (sample + 0.5) * step / count
    return min(max(point, 0.0), size - 1.0) if -1 <= point <= size else -1.0


def align_weights(start: ndarray, stop: ndarray, weights: ndarray) -> None:
    """Give each pixel along one axis its weight in the mean of each bin's points."""
    _, bins, size = weights.shape
    for r in range(len(weights)):
        step, count = _sampling(start[r, 0], stop[r, 0], bins, 0)
        for i in range(bins):
            for sample in range(count):
                point = _point(start[r, 0], step, i, sample, count, size)
                if point >= 0:
                    low = int(point)
                    weights[r, i, low] += (low + 1 - point) / count
                    weights[r, i, min(low + 1, size - 1)] += (point - low) / count


def _interpolated(plane: ndarray, row: float, column: float) -> float:
    h, w = int(row), int(column)
    below, after = min(h + 1, plane.shape[0] - 1), min(w + 1, plane.shape[1] - 1)
    down, across = row - h, column - w
    upper = plane[h, w] * (1 - across) + plane[h, after] * across
    return (
        upper * (1 - down) + (plane[below, w] * (1 - across) + plane[below, after] * across) * down
    )


def best_points(
    x: ndarray, images: ndarray, corners: ndarray, down: int, across: int, points: ndarray
) -> None:
    """Find the row and column of each bin's largest interpolated point, or else -1."""
    _, channels, height, width = x.shape
    for r in range(len(points)):
        top, left = corners[r, 0], corners[r, 1]
        tall, rows = _sampling(top, corners[r, 2], points.shape[2], down)
        wide, columns = _sampling(left, corners[r, 3], points.shape[3], across)
        for c in range(channels):
            plane = x[images[r], c]
            for i in range(points.shape[2]):
                for j in range(points.shape[3]):
                    best, best_row, best_column = -math.inf, -1.0, -1.0
                    for a in range(rows):
                        row = _point(top, tall, i, a, rows, height)
                        for b in range(columns if row >= 0 else 0):
                            column = _point(left, wide, j, b, columns, width)
                            if column >= 0:
                                value = _interpolated(plane, row, column)
                                if best_row < 0 or (best == best and not value <= best):
                                    best, best_row, best_column = value, row, column
                    points[r, c, i, j, 0], points[r, c, i, j, 1] = best_row, best_column


def _neighbour(position: float, size: int) -> tuple[int, float]:
    """Return the pixel at or before a position, and how far past it that lies."""
    if position != position:
        return 0, position
    position = min(max(position, -1.0), size)
    return math.floor(position), position - math.floor(position)


def grid_sample(x: ndarray, rows: ndarray, columns: ndarray, y: ndarray) -> None:
    """Read each image, which has channels last and zeros around it, between its pixels."""
    _, height, width, channels = x.shape
    for n in range(len(y)):
        for p in range(y.shape[1]):
            (top, down), (left, across) = (
                _neighbour(rows[n, p], height),
                _neighbour(columns[n, p], width),
            )
            if down != down or across != across:
                y[n, p] = math.nan
            for h in range(max(top, 0), min(top + 2, height)):
                for w in range(max(left, 0), min(left + 2, width)):
                    weight = (down if h > top else 1 - down) * (across if w > left else 1 - across)
                    for c in range(channels):
                        y[n, p, c] += weight * x[n, h, w, c]


def grid_sample_backward(
    gy: ndarray, x: ndarray, rows: ndarray, columns: ndarray,
    gx: ndarray, g_rows: ndarray, g_columns: ndarray,
) -> None:  # fmt: skip
    _, height, width, channels = x.shape
    for n in range(len(gy)):
        for p in range(gy.shape[1]):
            (top, down), (left, across) = (
                _neighbour(rows[n, p], height),
                _neighbour(columns[n, p], width),
            )
            for h in range(max(top, 0), min(top + 2, height)):
                for w in range(max(left, 0), min(left + 2, width)):
                    a, b = down if h > top else 1 - down, across if w > left else 1 - across
                    total = 0.0
                    for c in range(channels):
                        gx[n, h, w, c] += a * b * gy[n, p, c]
                        total += gy[n, p, c] * x[n, h, w, c]
                    if rows[n, p] >= -1:
                        g_rows[n, p] += total * (b if h > top else -b)
                    if columns[n, p] >= -1:
                        g_columns[n, p] += total * (a if w > left else -a)
