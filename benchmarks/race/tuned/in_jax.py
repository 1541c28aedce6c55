"""The workloads in JAX: the whole step under one jit, with donated state.

Variants are '+'-joined flags:
  tree     parameters as a dict of arrays
  flat     parameters and optimizer state as single vectors (cheaper dispatch)
  patches  convolutions as shifted slices and one matrix product
  unroll   lax.scan fully unrolled
  reverse  the PINN's derivatives by reverse mode instead of forward mode
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree

from benchmarks.race.tuned import workloads as wl

ACTIVATIONS = {
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "sin": jnp.sin,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "leaky_relu": lambda x: jax.nn.leaky_relu(x, wl.LEAKY_SLOPE),
}


def build(engine, w, variant, reads=True):
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # every result is read at once
    flags = set(variant.split("+"))
    versions = {"jax": jax.__version__, "optax": optax.__version__}
    params, stats = convert(w, w.weights())
    function = make_function(w, flags)
    if w.family == "infer":
        predict = jax.jit(lambda x: function(params, x))
        return (lambda x: np.asarray(predict(x))) if reads else predict, versions

    unpack = dict
    if "flat" in flags:
        params, unpack = ravel_pytree(params)
    if w.family == "resnet":
        optimizer = optax.chain(
            optax.add_decayed_weights(wl.WEIGHT_DECAY), optax.sgd(wl.SGD_LR, wl.MOMENTUM)
        )
    else:
        # Optax adds epsilon after the bias correction, Chainer before: losses differ by 4e-4.
        optimizer = optax.adam(wl.ADAM_LR)
    if w.clip:
        optimizer = optax.chain(optax.clip_by_global_norm(w.clip), optimizer)
    state, structure = jax.tree.flatten((params, optimizer.init(params), stats))

    def train(state, x, t):
        params, slots, stats = structure.unflatten(state)
        gradient = jax.value_and_grad(lambda p: function(unpack(p), stats, x, t), has_aux=True)
        (loss, stats), grads = gradient(params)
        updates, slots = optimizer.update(grads, slots, params)
        return jax.tree.leaves((optax.apply_updates(params, updates), slots, stats)), loss

    train = jax.jit(train, donate_argnums=0)

    def step(x, t):
        nonlocal state
        state, loss = train(state, x, t)
        return float(np.asarray(loss)) if reads else loss

    return step, versions


def convert(w, weights):
    params, stats = {}, {}
    for name, p in weights.items():
        if name.startswith("lstm/"):  # interleaved gates to blocks, in the same order
            p = p.reshape(w.hidden, 4, *p.shape[1:]).swapaxes(0, 1).reshape(p.shape)
        if p.ndim == 4:
            p = p.transpose(2, 3, 1, 0)
        elif name.endswith("/W") and name != "embed/W":
            p = p.T
        if name.endswith("/bn/gamma"):
            stats[name.split("/")[0]] = jnp.asarray(np.zeros_like(p)), jnp.asarray(np.ones_like(p))
        params[name] = jnp.asarray(np.ascontiguousarray(p))
    return params, stats


def make_function(w, flags):
    """Returns f(params, statistics, x, target) -> (loss, statistics), or f(params, x)."""
    act = ACTIVATIONS.get(getattr(w, "act", None))

    def linear(p, key, x):
        return x @ p[key + "/W"] + p[key + "/b"]

    def mlp(p, x, stats=None):
        last = len(w.dims) - 2
        for i in range(last):
            x = act(linear(p, f"l{i}", x))
        return linear(p, f"l{last}", x)

    def conv(x, kernel, stride):
        k = kernel.shape[0]
        pad = (k // 2, k // 2)
        if "patches" not in flags:
            return lax.conv_general_dilated(
                x, kernel, (stride, stride), (pad, pad), dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
        n, side, _, channels = x.shape
        x = jnp.pad(x, ((0, 0), pad, pad, (0, 0)))
        patches = jnp.concatenate(
            [
                lax.slice(
                    x, (0, i, j, 0), (n, i + side, j + side, channels), (1, stride, stride, 1)
                )
                for i in range(k)
                for j in range(k)
            ],
            axis=-1,
        )
        y = patches.reshape(-1, k * k * channels) @ kernel.reshape(k * k * channels, -1)
        return y.reshape(*patches.shape[:3], -1)

    def resnet(p, x, stats):
        def conv_bn(key, x, stride=1):
            x = conv(x, p[key + "/conv/W"], stride)
            rows = x.reshape(-1, x.shape[-1])
            mean = rows.mean(0)
            var = jnp.square(rows).mean(0) - jnp.square(mean)
            unbiased = var * (len(rows) / (len(rows) - 1))
            stats[key] = tuple(
                wl.BN_DECAY * old + (1 - wl.BN_DECAY) * new
                for old, new in zip(stats[key], (mean, unbiased), strict=False)
            )
            return (x - mean) * (lax.rsqrt(var + wl.BN_EPS) * p[key + "/bn/gamma"]) + p[
                key + "/bn/beta"
            ]

        x = act(conv_bn("stem", x.transpose(0, 2, 3, 1)))
        for i, (_, _, stride) in enumerate(w.stages()):
            h = conv_bn(f"b{i}", act(conv_bn(f"a{i}", x, stride)))
            x = act(h + (conv_bn(f"skip{i}", x, stride) if stride > 1 else x))
        return linear(p, "head", x.mean((1, 2)))

    def lstm(p, text, stats):
        def cell(carry, projected):
            c, h = carry
            g, i, f, o = jnp.split(projected + h @ p["lstm/lateral/W"], 4, axis=1)
            c = jnp.tanh(g) * jax.nn.sigmoid(i) + jax.nn.sigmoid(f) * c
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (c, h), h

        projected = linear(p, "lstm/upward", p["embed/W"][text.reshape(-1)]).reshape(
            w.length, w.batch, -1
        )
        zeros = jnp.zeros((w.batch, w.hidden))
        _, hs = lax.scan(cell, (zeros, zeros), projected, unroll="unroll" in flags)
        return linear(p, "head", hs.reshape(-1, w.hidden))

    def transformer(p, text, stats):
        def norm(key, x):
            x = x - x.mean(-1, keepdims=True)
            scale = lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + wl.LN_EPS)
            return x * scale * p[key + "/gamma"] + p[key + "/beta"]

        depth = w.width // w.heads
        mask = np.triu(np.full((w.length, w.length), -1e9, np.float32), 1)
        x = (p["embed/W"][text] + p["position"]).reshape(-1, w.width)
        for i in range(w.blocks):
            b = f"block{i}/"
            qkv = linear(p, b + "qkv", norm(b + "norm1", x)).reshape(
                w.batch, w.length, 3, w.heads, depth
            )
            q, k, v = jnp.unstack(qkv.transpose(2, 0, 3, 1, 4))
            mixed = jax.nn.softmax(q @ k.swapaxes(2, 3) * depth**-0.5 + mask) @ v
            x = x + linear(p, b + "proj", mixed.swapaxes(1, 2).reshape(-1, w.width))
            x = x + linear(p, b + "down", act(linear(p, b + "up", norm(b + "norm2", x))))
        return linear(p, "head", norm("norm", x))

    def burgers(p, stats, points, observed):
        if "reverse" in flags:

            def first(z):
                u, pullback = jax.vjp(lambda z: mlp(p, z), z)
                (du,) = pullback(jnp.ones_like(u))
                return du[:, :1].sum(), (u, du[:, :1], du[:, 1:])

            du_x, (u, u_x, u_t) = jax.grad(first, has_aux=True)(points)
            u_xx = du_x[:, :1]
        else:
            along_x, along_t = (
                jnp.broadcast_to(e, points.shape) for e in np.eye(2, dtype=np.float32)
            )

            def first(z):
                u, derivative = jax.linearize(lambda z: mlp(p, z), z)
                return derivative(along_x), (u, derivative(along_t))

            u_x, u_xx, (u, u_t) = jax.jvp(first, (points,), (along_x,), has_aux=True)
        residual = u_t + u * u_x - wl.VISCOSITY * u_xx
        return jnp.square(residual).mean() + jnp.square(u - observed).mean(), stats

    def classification(p, stats, x, t):
        net = {"mlp": mlp, "resnet": resnet, "lstm": lstm, "transformer": transformer}[w.family]
        stats = dict(stats)
        logits = net(p, x, stats)
        return optax.softmax_cross_entropy_with_integer_labels(logits, t).mean(), stats

    return {"infer": mlp, "pinn": burgers}.get(w.family, classification)
