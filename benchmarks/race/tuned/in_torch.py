"""The workloads in PyTorch, written functionally so that nn.Module costs nothing.

Variants are '+'-joined flags:
  fused, foreach  the torch.optim implementation
  cell            LSTM as a Python loop over lstm_cell instead of nn.LSTM's fused kernel
  nchw            contiguous images instead of channels_last
  module          torch.compile on the loss, with the fused optimizer
  whole           forward, backward and update as one Inductor graph, called without guards
  cpp             Inductor's C++ wrapper instead of its Python one
"""

import functools

import torch
import torch.nn.functional as F

from benchmarks.race.tuned import workloads as wl

ACTIVATIONS = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sin": torch.sin,
    "silu": F.silu,
    "gelu": functools.partial(F.gelu, approximate="tanh"),
    "leaky_relu": functools.partial(F.leaky_relu, negative_slope=wl.LEAKY_SLOPE),
}


def build(engine, w, variant):
    torch.set_flush_denormal(True)
    flags = set(variant.split("+"))
    params, stats = convert(w, w.weights(), flags)
    if w.family == "infer":
        step = inference_step(w, params, flags)
    elif "whole" in flags:
        step = whole_step(w, params, stats, flags)
    else:
        step = optimizer_step(w, params, stats, flags)
    return step, {"torch": torch.__version__}


def convert(w, weights, flags, device="cpu"):
    params, stats = {}, {}
    for name, array in weights.items():
        p = torch.tensor(array, device=device)
        if name.startswith("lstm/"):  # interleaved (g, i, f, o) to blocks (i, f, g, o)
            p = (
                p.unflatten(0, (w.hidden, 4))[:, [1, 2, 0, 3]]
                .transpose(0, 1)
                .flatten(0, 1)
                .contiguous()
            )
        if p.ndim == 4 and "nchw" not in flags:
            p = p.to(memory_format=torch.channels_last)
        if name.endswith("/bn/gamma"):
            layer = name.split("/")[0]
            stats[layer + "/mean"], stats[layer + "/var"] = torch.zeros_like(p), torch.ones_like(p)
        params[name] = p
    return params, stats


def make_loss(w, flags):
    """Returns f(params, running statistics, x, target)."""
    act = ACTIVATIONS.get(getattr(w, "act", None))

    def linear(p, key, x):
        return F.linear(x, p[key + "/W"], p[key + "/b"])

    def mlp(p, stats, x):
        last = len(w.dims) - 2
        for i in range(last):
            x = act(linear(p, f"l{i}", x))
        return linear(p, f"l{last}", x)

    def resnet(p, stats, x):
        def conv_bn(key, x, stride=1):
            kernel = p[key + "/conv/W"]
            x = F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
            return F.batch_norm(
                x,
                stats[key + "/mean"],
                stats[key + "/var"],
                p[key + "/bn/gamma"],
                p[key + "/bn/beta"],
                True,
                1 - wl.BN_DECAY,
                wl.BN_EPS,
            )

        if "nchw" not in flags:
            x = x.contiguous(memory_format=torch.channels_last)
        x = act(conv_bn("stem", x))
        for i, (_, _, stride) in enumerate(w.stages()):
            h = conv_bn(f"b{i}", act(conv_bn(f"a{i}", x, stride)))
            x = act(h + (conv_bn(f"skip{i}", x, stride) if stride > 1 else x))
        return linear(p, "head", x.mean((2, 3)))

    def lstm(p, stats, text):
        xs = F.embedding(text, p["embed/W"])
        # Chainer's LSTM has one bias, so torch's second stays zero.
        cell = [
            p["lstm/upward/W"],
            p["lstm/lateral/W"],
            p["lstm/upward/b"],
            xs.new_zeros(4 * w.hidden),
        ]
        h = c = xs.new_zeros(w.batch, w.hidden)
        if "cell" in flags:
            outputs = []
            for x in xs.unbind(0):
                h, c = torch.lstm_cell(x, (h, c), *cell)
                outputs.append(h)
            hs = torch.cat(outputs)
        else:  # the call that nn.LSTM.forward makes
            hs = torch.lstm(xs, (h[None], c[None]), cell, True, 1, 0.0, True, False, False)[
                0
            ].flatten(0, 1)
        return linear(p, "head", hs)

    def transformer(p, stats, text):
        def norm(key, x):
            return F.layer_norm(x, (w.width,), p[key + "/gamma"], p[key + "/beta"], wl.LN_EPS)

        x = (F.embedding(text, p["embed/W"]) + p["position"]).flatten(0, 1)
        for i in range(w.blocks):
            b = f"block{i}/"
            qkv = linear(p, b + "qkv", norm(b + "norm1", x)).view(w.batch, w.length, 3, w.heads, -1)
            q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(p, b + "proj", mixed.transpose(1, 2).reshape(-1, w.width))
            x = x + linear(p, b + "down", act(linear(p, b + "up", norm(b + "norm2", x))))
        return linear(p, "head", norm("norm", x))

    def burgers(p, stats, points, observed):
        points = points.detach().requires_grad_()
        u = mlp(p, stats, points)
        (du,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        u_x, u_t = du[:, :1], du[:, 1:]
        (du_x,) = torch.autograd.grad(u_x.sum(), points, create_graph=True)
        residual = u_t + u * u_x - wl.VISCOSITY * du_x[:, :1]
        return residual.square().mean() + F.mse_loss(u, observed)

    if w.family == "pinn":
        return burgers
    net = {"mlp": mlp, "resnet": resnet, "lstm": lstm, "transformer": transformer}[w.family]
    return lambda p, stats, x, t: F.cross_entropy(net(p, stats, x), t.long())


def make_update(w, params, stats, loss_of, flags):
    """Returns f(x, target) -> loss, which takes one step with torch.optim."""
    leaves = [p.requires_grad_() for p in params.values()]
    kind = {"foreach": True} if "foreach" in flags else {"fused": True}
    if w.family == "resnet":
        optimizer = torch.optim.SGD(
            leaves, wl.SGD_LR, wl.MOMENTUM, weight_decay=wl.WEIGHT_DECAY, **kind
        )
    else:
        # Torch adds epsilon after the bias correction, Chainer before: losses differ by 4e-4.
        optimizer = torch.optim.Adam(leaves, wl.ADAM_LR, capturable="graph" in flags, **kind)

    def update(x, t):
        for p in leaves:
            p.grad = None
        loss = loss_of(params, stats, x, t)
        loss.backward(inputs=leaves)
        if w.clip:
            torch.nn.utils.clip_grad_norm_(leaves, w.clip, foreach=True)
        optimizer.step()
        return loss

    return update


def optimizer_step(w, params, stats, flags):
    loss_of = make_loss(w, flags)
    if "module" in flags:
        loss_of = torch.compile(loss_of, dynamic=False, options={"cpp_wrapper": "cpp" in flags})
    update = make_update(w, params, stats, loss_of, flags)
    return lambda x, t: update(torch.from_numpy(x), torch.from_numpy(t)).item()


def inductor(function, args, flags):
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(function, tracing_mode="fake")(*args)
    options = {"cpp_wrapper": "cpp" in flags, "size_asserts": False}
    return torch._inductor.compile(graph, list(args), options)


def whole_function(w, params, stats, flags):
    """Returns f(x, target, *state) -> (loss,), which updates the state, and that state."""
    import torch._inductor.test_operators  # noqa: F401  (registers realize)

    loss_of, n = make_loss(w, flags), len(params)
    moments = [
        torch.zeros_like(p)
        for _ in range(1 if w.family == "resnet" else 2)
        for p in params.values()
    ]
    state = [moments[0].new_zeros(()), *params.values(), *moments, *stats.values()]

    def train(x, t, count, *rest):
        values, slots, running = rest[:n], rest[n : n + len(moments)], rest[n + len(moments) :]
        leaves = [p.detach().requires_grad_() for p in values]
        loss = loss_of(
            dict(zip(params, leaves, strict=False)), dict(zip(stats, running, strict=False)), x, t
        )
        grads = torch.autograd.grad(loss, leaves)
        with torch.no_grad():
            if w.clip:
                scale = (w.clip * sum(g.square().sum() for g in grads).rsqrt()).clamp(max=1)
                grads = [g * scale for g in grads]
            if w.family == "resnet":
                for p, g, v in zip(values, grads, slots, strict=False):
                    v.copy_(wl.MOMENTUM * v + g + wl.WEIGHT_DECAY * p)
                    p.sub_(wl.SGD_LR * v)
            else:
                count.add_(1)
                rate = wl.ADAM_LR * (1 - 0.999**count).sqrt() / (1 - 0.9**count)
                # Left as an expression, Inductor evaluates the powers inside every update loop.
                rate = torch.ops._inductor_test.realize(rate)
                for p, g, m, v in zip(values, grads, slots[:n], slots[n:], strict=False):
                    m.copy_(0.9 * m + 0.1 * g)
                    v.copy_(0.999 * v + 0.001 * g * g)
                    p.sub_(rate * m / (v.sqrt() + 1e-8))
        return (loss.detach(),)

    return train, state


def whole_step(w, params, stats, flags):
    train, state = whole_function(w, params, stats, flags)
    compiled = None

    def step(x, t):
        nonlocal compiled
        x, t = torch.from_numpy(x), torch.from_numpy(t)
        if compiled is None:
            compiled = inductor(train, [x, t, *state], flags)
        return compiled(x, t, *state)[0].item()

    return step


def inference_function(w, params):
    """Returns f(x, *arrays) -> (y,), and those arrays."""
    act = ACTIVATIONS[w.act]
    arrays = [params[f"l{i}/{part}"] for i in range(len(w.dims) - 1) for part in "Wb"]

    def net(x, *arrays):
        for i in range(0, len(arrays) - 2, 2):
            x = act(F.linear(x, arrays[i], arrays[i + 1]))
        return (F.linear(x, arrays[-2], arrays[-1]),)

    return net, arrays


def inference_step(w, params, flags):
    net, arrays = inference_function(w, params)
    torch.set_grad_enabled(False)
    if "module" in flags:
        net = torch.compile(net, dynamic=False, options={"cpp_wrapper": "cpp" in flags})
    compiled = None if "whole" in flags else net

    def step(x):
        nonlocal compiled
        x = torch.from_numpy(x)
        if compiled is None:
            compiled = inductor(net, [x, *arrays], flags)
        return compiled(x, *arrays)[0].numpy()

    return step
