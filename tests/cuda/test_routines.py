"""What a GPU does in place of numba's kernels."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F


def running_sums():
    @sg.kernel(out=lambda x, scale: [(x.shape, x.dtype)] * 2)
    def running(x, scale, total, twice):
        for i in range(len(x)):
            total[i], twice[i] = total[i - 1] + scale * x[i], 2 * x[i]

    running.defvjp(lambda gys, ys, x, k: (running(gys[0][::-1], k)[0][::-1] + 2 * gys[1], None))
    return running


def test_a_kernels_second_body(backend):
    running = running_sums()

    @running.defgpu
    def on_gpu(x, scale, total, twice):
        total[...], twice[...] = (x * scale).cumsum(), 2 * x

    def step(x):
        total, twice = running(F.tanh(x := sg.Variable(x)), 3.0)
        F.sum(total * twice).backward()
        return x.grad

    decorated = sg.static_graph(step, strict=True)
    for x in np.random.default_rng(0).standard_normal((4, 5)):
        for function in (step, decorated):
            np.testing.assert_allclose(function(backend.xp.asarray(x)).tolist(), step(x))


def test_a_kernel_says_that_it_has_none(gpu):
    running = running_sums()
    for function in (running, sg.static_graph(lambda x, scale: running(x, scale))):
        with pytest.raises(TypeError, match="running has no body for a GPU"):
            function(gpu.xp.ones(3), 1.0)


def test_irregular_functions_give_what_the_host_does(backend):
    def step(x, labels, regions):
        x = sg.Variable(x)
        steps, images = F.separate(x[0]), labels[0] - 1
        ys = [
            F.topk(x, 2)[0],
            F.connectionist_temporal_classification(steps, labels[:, :1], 0),
            F.crf1d(x[1, 0], steps, [labels[0]] * 3),
            F.argmax_crf1d(x[1, 0], steps)[0],
            F.roi_average_align_2d(x, regions, images, 2, 1.0),
            F.roi_max_pooling_2d(x, regions, images, 1, 1.0),
        ]
        F.add(*[F.sum(y * y) for y in ys]).backward()
        return x.grad

    arrays = (
        np.random.default_rng(0).standard_normal((2, 3, 2, 2), np.float32),
        np.ones((2, 2), "i4"),
        np.array([[0, 0, 2, 2], [0.5, 0, 1.5, 2]], "f4"),
    )
    got = sg.static_graph(step, strict=True)(*map(backend.xp.asarray, arrays))
    np.testing.assert_allclose(got.tolist(), step(*arrays), 1e-3, 1e-4)
