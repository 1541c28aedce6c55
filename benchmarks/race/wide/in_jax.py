"""The workloads in JAX: the whole step under one jit, with donated state and images channels last.

Variants are '+'-joined flags:
  plain   as below
  pad<n>  ragged_text padded to n shapes
  matmul  attention as two matmuls and a softmax, not jax.nn.dot_product_attention
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks.race.wide import workloads as wl

VERSIONS = {"jax": jax.__version__, "optax": optax.__version__}


@dataclasses.dataclass
class Scope:
    """A place in a model, as in Haiku. An array is made when it is first asked for."""

    params: dict
    averages: dict
    path: str = ""

    def __getitem__(self, name) -> "Scope":
        return Scope(self.params, self.averages, f"{self.path}{name}.")

    def param(self, leaf: str, shape: tuple, arrange: Callable = np.asarray):
        name = self.path + leaf
        if name not in self.params:
            self.params[name] = np.ascontiguousarray(arrange(wl.initial(name, shape)))
        return jnp.asarray(self.params[name])

    def average(self, leaf: str, shape: tuple):
        name = self.path + leaf
        if name not in self.averages:
            self.averages[name] = wl.initial(name, shape)
        return self.averages[name]


def initial_state(model: Callable, *inputs) -> tuple[dict, dict]:
    """Return the parameters and running averages of `model(scope, *inputs)`."""
    params = {}

    def averages_of(*inputs):
        scope = Scope(params, {})
        model(scope, *inputs)
        return scope.averages

    shapes = jax.eval_shape(averages_of, *inputs)
    return jax.device_put((params, {name: wl.initial(name, s.shape) for name, s in shapes.items()}))


# ---- layers


def linear(s, x, n_out):
    return x @ s.param("weight", (n_out, x.shape[-1]), np.transpose) + s.param("bias", (n_out,))


def _convolve(s, x, kernel, stride, pad, bias, **options):
    options["dimension_numbers"] = "NHWC", "HWIO", "NHWC"
    y = lax.conv_general_dilated(x, kernel, (stride, stride), [(pad, pad)] * 2, **options)
    return y + s.param("bias", y.shape[-1:]) if bias else y


def conv(s, x, n_out, ksize, stride=1, pad=None, bias=True):
    shape = (n_out, x.shape[-1], ksize, ksize)
    kernel = s.param("weight", shape, lambda a: a.transpose(2, 3, 1, 0))
    return _convolve(s, x, kernel, stride, (ksize - 1) // 2 if pad is None else pad, bias)


def deconv(s, x, n_out, ksize, stride, pad, bias=True):
    shape = (x.shape[-1], n_out, ksize, ksize)
    kernel = s.param("weight", shape, lambda a: a.transpose(2, 3, 0, 1)[::-1, ::-1])
    return _convolve(s, x, kernel, 1, ksize - 1 - pad, bias, lhs_dilation=(stride,) * 2)


def depthwise(s, x, stride):
    """Nine shifted products, to avoid XLA's gradient of a grouped convolution on a CPU."""
    _, height, width, channels = x.shape
    kernel = s.param("weight", (channels, 1, 3, 3), lambda a: a[:, 0].transpose(1, 2, 0))
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return sum(
        x[:, i : i + height : stride, j : j + width : stride] * kernel[i, j]
        for i, j in np.ndindex(3, 3)
    )


def affine(s, x):
    return x * s.param("weight", x.shape[-1:]) + s.param("bias", x.shape[-1:])


def batch_norm(s, x, train=True):
    mean, var = (s.average(leaf, x.shape[-1:]) for leaf in ("running_mean", "running_var"))
    if train:
        rows, old_mean, old_var = x.reshape(-1, x.shape[-1]), mean, var
        mean = rows.mean(0)
        var = jnp.square(rows).mean(0) - jnp.square(mean)
        s.averages[s.path + "running_mean"] = 0.9 * old_mean + 0.1 * mean
        s.averages[s.path + "running_var"] = 0.9 * old_var + 0.1 * len(rows) / (len(rows) - 1) * var
    return affine(s, (x - mean) * lax.rsqrt(var + wl.EPS))


def conv_bn(s, x, n_out, ksize, stride=1, train=True):
    return batch_norm(s["bn"], conv(s["conv"], x, n_out, ksize, stride, bias=False), train)


def layer_norm(s, x):
    return affine(s, jax.nn.standardize(x, -1, epsilon=wl.EPS))


def group_norm(s, x, groups):
    grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
    return affine(s, jax.nn.standardize(grouped, (1, 3), epsilon=wl.EPS).reshape(x.shape))


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def channels_last(x):
    return x.transpose(0, 2, 3, 1)


# ---- images


def mobilenet(w, s, x, labels):
    x = jax.nn.relu6(conv_bn(s["stem"], channels_last(x), w.stem, 3, 2))
    for i, (n_in, wide, n_out, stride) in enumerate(wl.inverted_residuals(w)):
        b = s["blocks"][i]
        h = x if wide == n_in else jax.nn.relu6(conv_bn(b["expand"], x, wide, 1))
        h = batch_norm(b["depthwise"]["bn"], depthwise(b["depthwise"]["conv"], h, stride))
        h = conv_bn(b["project"], jax.nn.relu6(h), n_out, 1)
        x = x + h if stride == 1 and n_in == n_out else h
    x = jax.nn.relu6(conv_bn(s["last"], x, w.last, 1)).mean((1, 2))
    return cross_entropy(linear(s["head"], x, w.classes), labels)


def resnet(w, s, x):
    unit = functools.partial(conv_bn, train=False)
    x = jax.nn.relu(unit(s["stem"], channels_last(x), w.width, 7, 2))
    pads = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), pads)
    for i, (n_in, inner, stride) in enumerate(wl.bottlenecks(w)):
        b = s["blocks"][i]
        h = jax.nn.relu(unit(b["b"], jax.nn.relu(unit(b["a"], x, inner, 1)), inner, 3, stride))
        skip = x if n_in == 4 * inner else unit(b["skip"], x, 4 * inner, 1, stride)
        x = jax.nn.relu(unit(b["c"], h, 4 * inner, 1) + skip)
    return linear(s["head"], x.mean((1, 2)), w.classes)


def unet(w, s, x, time, noise):
    def activate(s, x):
        return jax.nn.silu(group_norm(s, x, w.groups))

    def block(s, x, n_out):
        h = conv(s["conv1"], activate(s["norm1"], x), n_out, 3)
        h += linear(s["time"], time, n_out)[:, None, None]
        h = conv(s["conv2"], activate(s["norm2"], h), n_out, 3)
        return h + (x if x.shape[-1] == n_out else conv(s["skip"], x, n_out, 1))

    time, skips = jax.nn.silu(linear(s["time"], time, w.time)), []
    x = conv(s["stem"], channels_last(x), w.widths[0], 3)
    for i, width in enumerate(w.widths[1:]):
        skips.append(block(s["down"][i], x, x.shape[-1]))
        x = conv(s["shrink"][i], skips[-1], width, 3, 2)
    x = block(s["middle"], x, w.widths[-1])
    for i, width in enumerate(w.widths[-2::-1]):
        x = conv(s["grow"][i], x.repeat(2, 1).repeat(2, 2), width, 3)
        x = block(s["up"][i], jnp.concatenate([x, skips.pop()], -1), width)
    return jnp.square(conv(s["head"], activate(s["norm"], x), 3, 3) - channels_last(noise)).mean()


def generator(w, s, z):
    x = channels_last(z)
    for name, scale, *window in (("a", 4, w.side // 8, 1, 0), ("b", 2, 4, 2, 1), ("c", 1, 4, 2, 1)):
        x = deconv(s[name]["conv"], x, scale * w.width, *window, bias=False)
        x = jax.nn.relu(batch_norm(s[name]["bn"], x))
    return jnp.tanh(deconv(s["paint"], x, 3, 4, 2, 1))


def discriminator(w, s, x):
    x = jax.nn.leaky_relu(conv(s["stem"], x, w.width, 4, 2), wl.LEAKY_SLOPE)
    x = jax.nn.leaky_relu(conv_bn(s["second"], x, 2 * w.width, 4, 2), wl.LEAKY_SLOPE)
    x = jax.nn.leaky_relu(conv_bn(s["third"], x, 4 * w.width, 4, 2), wl.LEAKY_SLOPE)
    return conv(s["score"], x, 1, w.side // 8, pad=0)


# ---- transformers. Tokens are rows, which XLA multiplies faster than batches of them.


def matmul_attention(q, k, v, mask=None):
    """Take and return (..., heads, positions, depth)."""
    scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
    return jax.nn.softmax(scores if mask is None else jnp.where(mask, scores, -1e30)) @ v


def attend(w, s, x, batch, real=None, causal=False):
    qkv = linear(s["qkv"], x, 3 * w.width).reshape(batch, len(x) // batch, 3, w.heads, -1)
    if "matmul" in w.flags:
        mask = jnp.tri(qkv.shape[1], dtype=bool) if causal else real
        mixed = matmul_attention(*qkv.transpose(2, 0, 3, 1, 4), mask).swapaxes(1, 2)
    else:
        mask = None if real is None else real[None, None, None]
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), mask=mask, is_causal=causal)
    return linear(s["proj"], mixed.reshape(x.shape), w.width)


def mlp(w, s, x):
    return linear(s["down"], jax.nn.gelu(linear(s["up"], x, w.inner), approximate=False), w.width)


def tables(w, s):
    tokens = s["embed_token"].param("weight", (w.vocab, w.width))
    return tokens, s["embed_position"].param("weight", (wl.longest(w), w.width))


def embed(w, s, text):
    tokens, positions = tables(w, s)
    return (tokens[text] + positions[: text.shape[1]]).reshape(-1, w.width)


def encode(w, s, text, **masks):
    x = embed(w, s, text)
    for i in range(w.layers):
        b = s["blocks"][i]
        x += attend(w, b, layer_norm(b["norm1"], x), len(text), **masks)
        x += mlp(w, b, layer_norm(b["norm2"], x))
    return layer_norm(s["norm"], x)


def gpt(w, s, text, successors):
    return cross_entropy(linear(s["head"], encode(w, s, text, causal=True), w.vocab), successors)


def text_classifier(w, s, text, labels, real):
    x = encode(w, s, text, real=real).reshape(*text.shape, -1).mean(1, where=real[:, None])
    logits = linear(s["head"], x, w.classes)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(where=labels >= 0)


def bert(w, s, text):
    x = layer_norm(s["norm"], embed(w, s, text))
    for i in range(w.layers):
        b = s["blocks"][i]
        x = layer_norm(b["norm1"], x + attend(w, b, x, len(text)))
        x = layer_norm(b["norm2"], x + mlp(w, b, x))
    return x.reshape(*text.shape, -1).mean(1)


def generate(w, s, token):
    """The whole generation is one scan."""
    tokens, positions = tables(w, s)
    slots = jnp.arange(w.length)

    def advance(carry, position):
        token, _, caches = carry
        x, updated = tokens[token] + positions[position], []
        for i, (keys, values) in enumerate(caches):
            b = s["blocks"][i]
            qkv = linear(b["qkv"], layer_norm(b["norm1"], x), 3 * w.width)
            q, k, v = qkv.reshape(3, w.heads, 1, -1)
            keys = lax.dynamic_update_slice_in_dim(keys, k, position, 1)
            values = lax.dynamic_update_slice_in_dim(values, v, position, 1)
            updated.append((keys, values))
            mixed = matmul_attention(q, keys, values, slots <= position)
            x += linear(b["proj"], mixed.reshape(x.shape), w.width)
            x += mlp(w, b, layer_norm(b["norm2"], x))
        logits = linear(s["head"], layer_norm(s["norm"], x), w.vocab)
        token = logits.argmax(1)
        return (token, logits, updated), token[0]

    empty = jnp.zeros((w.heads, w.length, w.width // w.heads))
    start = token, jnp.zeros((1, w.vocab)), [(empty, empty)] * w.layers
    (_, logits, _), text = lax.scan(advance, start, slots)
    return text, logits


# ---- graphs, tables and long loops


def gnn(w, s, x, senders, receivers, inverse_degree, labels):
    x = linear(s["stem"], x, w.width)
    for i in range(w.layers):
        sent, received, kept = (
            linear(s["layers"][i][name], x, w.width) for name in ("send", "receive", "keep")
        )
        messages = jax.nn.relu(sent[senders] + received[receivers])
        x = jax.nn.relu(kept + jax.ops.segment_sum(messages, receivers, w.nodes) * inverse_degree)
    return cross_entropy(linear(s["head"], x, w.classes), labels)


def recommender(w, s, rows, x, clicked):
    x = jnp.concatenate([*rows, x], 1)
    for i, width in enumerate(w.hidden):
        x = jax.nn.relu(linear(s["layers"][i], x, width))
    return optax.sigmoid_binary_cross_entropy(linear(s["head"], x, 1)[:, 0], clicked).mean()


def neural_ode(w, s, y, end):
    def field(y):
        h = jnp.tanh(linear(s["a"], y, w.width))
        return linear(s["c"], jnp.tanh(linear(s["b"], h, w.width)), 2)

    def advance(y, _):
        dt = 1 / w.steps
        k1 = field(y)
        k2 = field(y + dt / 2 * k1)
        k3 = field(y + dt / 2 * k2)
        k4 = field(y + dt * k3)
        return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

    return jnp.square(lax.scan(advance, y, length=w.steps)[0] - end).mean()


def tagger(w, s, x, labels):
    def gates(source, x):
        weight = s["gru"].param(f"weight_{source}_l0", (3 * w.width, x.shape[-1]), np.transpose)
        return x @ weight + s["gru"].param(f"bias_{source}_l0", (3 * w.width,))

    def advance(h, from_x):
        x_reset, x_keep, x_new = jnp.split(from_x, 3, 1)
        h_reset, h_keep, h_new = jnp.split(gates("hh", h), 3, 1)
        keep = jax.nn.sigmoid(x_keep + h_keep)
        h = (1 - keep) * jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new) + keep * h
        return h, h

    inputs = gates("ih", x.swapaxes(0, 1).reshape(-1, w.features)).reshape(w.length, w.batch, -1)
    _, states = lax.scan(advance, jnp.zeros((w.batch, w.width)), inputs)
    logits = linear(s["head"], states.reshape(-1, w.width), w.classes)
    return cross_entropy(logits, labels.reshape(w.batch, w.length).T.ravel())


# ---- steps

MODELS = {
    "mobilenet": mobilenet,
    "unet": unet,
    "long_attention": gpt,
    "decode": generate,
    "ragged_text": text_classifier,
    "gnn": gnn,
    "neural_ode": neural_ode,
    "long_gru": tagger,
    "bert_infer": bert,
    "resnet50_infer": resnet,
    "gpt_bf16": gpt,
}


def stateful(train: Callable, state) -> Callable:
    """Turn `train(state, *batch) -> (state, result)` into a compiled `step(*batch)`."""
    train = jax.jit(train, donate_argnums=0)

    def step(*batch):
        nonlocal state
        state, result = jax.block_until_ready(train(state, *batch))
        return jax.device_get(result)

    return step


def with_averages(model: Callable, params: dict, averages: dict, *inputs):
    scope = Scope(params, dict(averages))
    return model(scope, *inputs), scope.averages


def descend(model: Callable, optimizer, state: tuple, *batch):
    params, averages, slots = state
    gradient = jax.value_and_grad(with_averages, argnums=1, has_aux=True)
    (loss, averages), grads = gradient(model, params, averages, *batch)
    updates, slots = optimizer.update(grads, slots)
    return (optax.apply_updates(params, updates), averages, slots), loss


def training(w: wl.Workload, example: wl.Batch) -> Callable:
    model = functools.partial(MODELS[w.name], w)
    if w.name == "mobilenet":
        optimizer = optax.sgd(wl.MOMENTUM_LR, wl.MOMENTUM)
    else:
        optimizer = optax.adam(wl.ADAM_LR)
    params, averages = initial_state(model, *example)
    state = params, averages, jax.jit(optimizer.init)(params)
    return stateful(functools.partial(descend, model, optimizer), state)


def adversarial(w: wl.Workload, example: wl.Batch) -> Callable:
    make, judge = functools.partial(generator, w), functools.partial(discriminator, w)
    optimizer = optax.adam(wl.GAN_LR, wl.GAN_BETA1)

    def judging_loss(s, real, fake):
        return (jax.nn.softplus(-judge(s, real)) + jax.nn.softplus(judge(s, fake))).mean()

    def fooling_loss(s, fake):
        return jax.nn.softplus(-judge(s, fake)).mean()

    def train(state, real, z):
        (params, averages, slots), d_state = state
        forward = functools.partial(with_averages, make)
        fake, pullback, averages = jax.vjp(lambda p: forward(p, averages, z), params, has_aux=True)
        d_state, d_loss = descend(judging_loss, optimizer, d_state, channels_last(real), fake)
        gradient = jax.value_and_grad(with_averages, argnums=3, has_aux=True)
        (g_loss, d_averages), towards = gradient(fooling_loss, *d_state[:2], fake)
        updates, slots = optimizer.update(*pullback(towards), slots)
        g_state = optax.apply_updates(params, updates), averages, slots
        return (g_state, (d_state[0], d_averages, d_state[2])), (d_loss, g_loss)

    nets = initial_state(make, example[1]), initial_state(judge, channels_last(example[0]))
    return stateful(train, tuple((*net, jax.jit(optimizer.init)(net[0])) for net in nets))


def sparse_training(w: wl.Workload, example: wl.Batch) -> Callable:
    """Differentiate with respect to the rows that were read, and update only those."""

    def train(state, ids, *batch):
        def loss_of(params, rows):
            return recommender(w, Scope(params, {}), rows, *batch)

        params, tables = state
        rows = [table[ids[i]] for i, table in enumerate(tables)]
        loss, (grads, row_grads) = jax.value_and_grad(loss_of, (0, 1))(params, rows)
        params = jax.tree.map(lambda p, g: p - wl.SGD_LR * g, params, grads)
        tables = [t.at[ids[i]].add(-wl.TABLE_LR * row_grads[i]) for i, t in enumerate(tables)]
        return (params, tables), loss

    tables = [wl.initial(f"embed.{i}.weight", (w.rows, w.depth)) for i in range(w.tables)]
    rows = [table[: w.batch] for table in tables]
    params, _ = initial_state(functools.partial(recommender, w), rows, *example[1:])
    return stateful(train, (params, [jnp.array(table) for table in tables]))


def inference(w: wl.Workload, example: wl.Batch) -> Callable:
    model = functools.partial(MODELS[w.name], w)
    state = initial_state(model, *example)
    predict = jax.jit(lambda state, x: model(Scope(*state), x))
    return lambda x: jax.device_get(predict(state, x))


def build(engine: str, w: wl.Workload, variant: str) -> tuple[Callable, dict]:
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Every result is read at once.
    w.flags, example = variant.split("+"), w.batches()[0]
    if w.name == "ragged_text":
        pad = functools.partial(wl.padded, w, int(w.flags[0].removeprefix("pad")))
        step = training(w, pad(*example))
        return lambda *batch: step(*pad(*batch)), VERSIONS
    if w.name == "decode" or w.name.endswith("_infer"):
        return inference(w, example), VERSIONS
    make = {"dcgan": adversarial, "recsys": sparse_training}.get(w.name, training)
    return make(w, example), VERSIONS
