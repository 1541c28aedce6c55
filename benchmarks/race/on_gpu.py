"""The workloads on a GPU, in float32 with TF32 off.

Each builder returns three functions: a step whose result stays on the device, one that sends an
array there, and one that reads a result back.

Variants are '+'-joined flags, besides those of in_torch.py and in_jax.py:
  module    torch.compile(mode="reduce-overhead") on the loss, with the fused optimizer
  whole     the same on forward, backward and update, traced into one function
  graph     the step captured by hand as one CUDA graph, which leaves torch no Python to run
  commands  XLA's command buffers for every kind of call
"""

import functools
import os

import numpy as np


def build_staticgraph(w, flags):
    import cupy

    import staticgraph
    from benchmarks.race.tuned import in_chainer

    (mode,) = flags
    step = in_chainer.make_step(staticgraph, w, w.weights(), mode, 0, lambda loss: loss)
    return step, cupy.asarray, cupy.ndarray.get


def build_jax(w, flags):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if "commands" in flags:
        os.environ["XLA_FLAGS"] = (
            "--xla_gpu_enable_command_buffer=FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL"
            " --xla_gpu_graph_min_graph_size=1"
        )
    import jax

    from benchmarks.race.tuned import in_jax

    assert jax.default_backend() == "gpu"
    jax.config.update("jax_default_matmul_precision", "highest")
    return (
        in_jax.build("jax-jit", w, "+".join(flags), False)[0],
        jax.device_put,
        np.asarray,
    )


def build_torch(w, flags):
    import torch
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    from benchmarks.race.tuned import in_torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    params, stats = in_torch.convert(w, w.weights(), flags, "cuda")
    for tensor in (*params.values(), *stats.values()):
        torch._dynamo.mark_static_address(tensor)
    reduce_overhead = functools.partial(torch.compile, mode="reduce-overhead", dynamic=False)

    def prepare(*batch):
        if w.family == "infer":
            torch.set_grad_enabled(False)
            function, state = in_torch.inference_function(w, params)
        elif "whole" in flags:
            function, state = in_torch.whole_function(w, params, stats, flags)
            function = make_fx(function, tracing_mode="fake")(*batch, *state)
        else:
            loss_of = in_torch.make_loss(w, flags)
            loss_of = reduce_overhead(loss_of) if "module" in flags else loss_of
            update = in_torch.make_update(w, params, stats, loss_of, flags)
            return lambda *batch: update(*batch).detach()
        if "graph" not in flags:
            for tensor in state:
                torch._dynamo.mark_static_address(tensor)
            function = reduce_overhead(function)
        elif "whole" in flags:
            traced = make_fx(function)(*batch, *state) if w.family == "infer" else function
            function = torch._inductor.compile(traced, [*batch, *state])
        return lambda *batch: function(*batch, *state)[0]

    run = None

    def step(*batch):
        nonlocal run
        if run is None:
            run = captured(prepare(*batch)) if "graph" in flags else prepare(*batch)
        return run(*batch)

    read = (lambda y: y.cpu().numpy()) if w.family == "infer" else torch.Tensor.item
    return step, lambda array: torch.from_numpy(array).cuda(), read


def captured(function, warm_ups=3):
    """Runs `function` a few times as it is, and from then on as a CUDA graph."""
    import torch

    stream, graph, calls, inputs, result = torch.cuda.Stream(), torch.cuda.CUDAGraph(), 0, [], None

    def run(*batch):
        nonlocal calls, result
        calls += 1
        if calls <= warm_ups:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                result = function(*batch)
            torch.cuda.synchronize()
            return result
        if not inputs:
            inputs.extend(tensor.clone() for tensor in batch)
            with torch.cuda.graph(graph, stream=stream):
                result = function(*inputs)
        for fixed, tensor in zip(inputs, batch, strict=True):
            fixed.copy_(tensor)
        graph.replay()
        return result

    return run


BUILDERS = {
    "staticgraph": build_staticgraph,
    "torch-compile": build_torch,
    "torch-graph": build_torch,
    "jax-jit": build_jax,
}


def variants(engine, w):
    cell = "+cell" * (w.family == "lstm")
    layouts = ["", "+nchw"] if w.family == "resnet" else [""]
    if engine == "torch-compile":
        # torch.compile cannot differentiate its own backward, so the PINN has only the traced form.
        names = {"pinn": ["whole"], "lstm": ["whole+cell"], "infer": ["module"]}
        names = names.get(w.family, ["whole", "module"])
        return names + ["whole+nchw"] * (w.family == "resnet")
    if engine == "torch-graph":
        return [f"graph+whole{cell}", *(f"graph{layout}" for layout in layouts)]
    if engine == "jax-jit":
        extra = {"lstm": "+unroll"}.get(w.family, "")
        names = [f"tree{extra}", f"tree{extra}+commands"]
        return names + [f"flat{extra}+commands"] * (w.family != "infer")
    return ["step"]
