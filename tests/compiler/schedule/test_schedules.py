"""What the passes make of typical graphs: kernel counts, layouts and arena sizes."""

import json

import numpy as np

import staticgraph as sg
from staticgraph.compiler.schedule import build
from staticgraph.compiler.targets.cpu.executable import CpuTarget
from staticgraph.functions.conv.convolution_ops import (
    Convolution,
)
from staticgraph.ir import Graph, Spec, ops, trace
from tests.compiler.running import compiled


def f32(*shape):
    return Spec(shape, np.dtype("f4"))


def make_schedule(graph):
    return build.make_schedule(graph, CpuTarget(threads=1))


def summaries(function, *specs):
    return [step.summary for step in make_schedule(trace(function, *specs)).steps]


def dense(x, W, b):
    return ops.maximum(ops.contract("mk,nk->mn", x, W) + b, 0)


def test_a_stack_of_layers_is_one_kernel_each_and_reuses_memory():
    def network(x, W, b):
        for _ in range(4):
            x = dense(x, W, b) * 2
        return x

    schedule = make_schedule(
        trace(lambda x, W, b: dense(dense(x, W, b), W, b), f32(64, 32), f32(32, 32), f32(32))
    )
    assert [line.split("    ")[0] for line in str(schedule).splitlines()] == [
        "2 kernels, arena 8 KiB (8 KiB without reuse)",
        "  h0: f32[64,32] @0 = contract 64x32 over 32 | add | maximum (in2, in0, in1)",
        "  out0: f32[64,32] = contract 64x32 over 32 | add | maximum (in2, h0, in1)",
    ]
    deep = make_schedule(trace(network, f32(64, 32), f32(32, 32), f32(32)))
    assert (
        deep.arena.plan.total == deep.arena.plan.live < sum(b.spec.nbytes for b in deep.arena.spans)
    )


def test_softmax_is_one_kernel():
    def softmax(x):
        e = ops.exp(x - ops.max(x, 1, keepdims=True))
        return e / ops.sum(e, 1, keepdims=True)

    assert summaries(softmax, f32(50, 70)) == ["reduce 50x70 | max | subtract | exp | sum | divide"]


def test_an_update_in_place_joins_its_gradients_kernel_after_the_last_read():
    def step(W, x, gy):
        return W - ops.contract("mn,mk->nk", gy, x) * 0.1, ops.contract("mn,nk->mk", gy, W)

    graph = trace(step, f32(30, 20), f32(9, 20), f32(9, 30))
    schedule = make_schedule(
        Graph(graph.inputs, graph.outputs[1:], ((graph.inputs[0], graph.outputs[0]),))
    )
    assert [s.summary for s in schedule.steps] == [
        "contract 9x20 over 30",
        "contract 30x20 over 9 | multiply | subtract",
    ]
    assert schedule.arena.plan.total == 0


def test_parts_are_computed_straight_into_a_concatenation():
    def joined(x, W, b):
        return ops.concat([dense(x, W, b), ops.exp(x)], 1)

    assert summaries(joined, f32(8, 32), f32(16, 32), f32(16)) == [
        "contract 8x16 over 32 | add | maximum",
        "map 8x32 | exp",
    ]


def test_an_unrolled_loop_projects_its_inputs_at_once():
    def rnn(xs, U, W):
        h = None
        for t in range(9):
            projected = ops.contract(
                "mk,nk->mn", ops.reshape(ops.slice_axis(xs, 0, t, t + 1), (4, 16)), U
            )
            h = ops.tanh(projected if h is None else projected + ops.contract("mk,nk->mn", h, W))
        return h

    kernels = summaries(rnn, f32(9, 4, 16), f32(32, 16), f32(32, 32))
    assert kernels.count("contract 36x32 over 16") == 1
    assert kernels.count("contract 4x32 over 32 | add | tanh") == 8
    assert len(kernels) == 11  # With the first tanh, and one transposition of W.


def convolution(size, kind=Convolution):
    return Convolution.over(size, (3, 3), 1, 1, False, 1, groups=1).sibling(kind)


def test_activations_stay_channels_last_between_convolutions():
    conv = convolution((8, 8))
    kernels = summaries(
        lambda x, W: ops.sum(conv(ops.tanh(conv(x, W)), W)), f32(2, 16, 8, 8), f32(16, 16, 3, 3)
    )
    assert sum("copy" in kernel for kernel in kernels) == 1  # The padding of the input.
    assert any(kernel.startswith("contract 2x8x8x16") and "tanh" in kernel for kernel in kernels)


def test_profile_times_each_kernel(tmp_path):
    arrays = [np.ones(shape, "f") for shape in ((64, 32), (16, 32), (16,))]
    executable = compiled(lambda x, W, b: (y := dense(x, W, b), ops.sum(y * y, 1)), *arrays)
    with sg.profile() as profile:
        for _ in range(3):
            _, total = executable(arrays)
    executable(arrays)
    np.testing.assert_array_equal(total, 16 * 33**2)
    product, rows = profile.kernels
    assert (product.runs, product.flops, rows.bytes) == (3, 64 * 16 * (2 * 32 + 2), 4 * 64 * 17)
    assert "contract 64x16 over 32 | add | maximum" in str(profile)
    profile.save_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [product.name, rows.name] * 3
