"""Most of these functions are defined by their conventions, so Chainer says what to expect."""

import functools

import numpy as np

import staticgraph.functions as F
from tests.functions.table import Case, constant, fixed, normal, uniform


def resize(x, output_shape, align_corners=True):
    for axis, new in enumerate(output_shape, 2):
        old = x.shape[axis]
        centres = (np.arange(new) + 0.5) * old / new - 0.5
        points = np.linspace(0, old - 1, new) if align_corners else centres
        x = np.apply_along_axis(lambda v, at: np.interp(at, range(len(v)), v), axis, x, points)
    return x


def finite(function):
    """Empty bins give -inf, which cannot be weighted and summed."""
    return functools.wraps(function)(lambda *args: F.clip(function(*args), -9.0, 9.0))


IMAGES = normal(2, 3, 7, 6)
# Inside, across the edge, under one pixel, and outside.
BOXES = np.array(
    [[1.2, 0.6, 9.4, 8.1], [-5.3, 4.9, 17.6, 14.3], [5.1, 3.3, 5.3, 3.4], [21, 1, 26, 7]]
)
REGIONS = constant(fixed(BOXES)), fixed([1, 0, 1, 0])
NUMBERED = constant(fixed(np.c_[[1, 0, 1, 0], BOXES]))
INSIDE = constant(fixed(BOXES[[0, 2]])), fixed([1, 0])

CASES = [
    Case(F.resize_images, IMAGES, (10, 4), expect=resize),
    Case(F.resize_images, IMAGES, (1, 6), expect=resize),
    Case(F.resize_images, IMAGES, (15, 4), align_corners=False, expect=resize),
    Case(F.resize_images, IMAGES, (16, 4), mode="nearest", expect=None),
    Case(F.spatial_transformer_grid, normal(2, 2, 3), (3, 4), expect=None),
    Case(F.spatial_transformer_sampler, IMAGES, uniform(-1.6, 1.6, 2, 2, 4, 5), expect=None),
    Case(
        F.deformable_convolution_2d_sampler,
        IMAGES,
        normal(2, 12, 4, 3),
        normal(2, 3, 3, 2),
        normal(2),
        (2, 3),
        1,
        expect=None,
    ),
    Case(F.shift, normal(1, 20, 4, 3), expect=None),
    Case(F.shift, normal(2, 4, 3, 5), (1, 3), 2, expect=None),
    Case(F.roi_pooling_2d, IMAGES, NUMBERED, 2, 3, 0.5, expect=None),
    Case(F.roi_max_pooling_2d, IMAGES, *INSIDE, (2, 3), 0.5, expect=None),
    Case(finite(F.roi_max_pooling_2d), IMAGES, *REGIONS, 3, 0.5, expect=None),
    Case(F.roi_average_pooling_2d, IMAGES, *REGIONS, (2, 3), 0.5, expect=None),
    Case(F.roi_average_align_2d, IMAGES, *REGIONS, (2, 3), 0.5, 2, expect=None),
    Case(F.roi_average_align_2d, IMAGES, *REGIONS, 2, 0.5, expect=None),
    Case(F.roi_max_align_2d, IMAGES, *INSIDE, (2, 3), 0.5, (2, 3), expect=None),
    Case(finite(F.roi_max_align_2d), IMAGES, *REGIONS, 2, 0.5, expect=None),
]
