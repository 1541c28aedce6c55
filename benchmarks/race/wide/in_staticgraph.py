"""The workloads in staticgraph, as one would first write them. Nothing is padded."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from benchmarks.race.wide import workloads as wl

VERSIONS = {"staticgraph": sg.__version__}

# ---- images


class ConvBN(sg.Chain):
    def __init__(self, n_in, n_out, ksize, stride=1, groups=1):
        super().__init__(
            conv=L.Convolution2D(n_in, n_out, ksize, stride, (ksize - 1) // 2, True, groups=groups),
            bn=L.BatchNormalization(n_out, eps=wl.EPS),
        )

    def forward(self, x):
        return self.bn(self.conv(x))


class InvertedResidual(sg.Chain):
    def __init__(self, n_in, wide, n_out, stride):
        super().__init__()
        self.adds = stride == 1 and n_in == n_out
        with self.init_scope():
            self.expand = ConvBN(n_in, wide, 1) if wide != n_in else None
            self.depthwise = ConvBN(wide, wide, 3, stride, groups=wide)
            self.project = ConvBN(wide, n_out, 1)

    def forward(self, x):
        h = x if self.expand is None else F.relu6(self.expand(x))
        h = self.project(F.relu6(self.depthwise(h)))
        return x + h if self.adds else h


class MobileNet(sg.Chain):
    def __init__(self, w):
        super().__init__(
            stem=ConvBN(3, w.stem, 3, 2),
            blocks=sg.ChainList(*(InvertedResidual(*s) for s in wl.inverted_residuals(w))),
            last=ConvBN(w.stages[-1][1], w.last, 1),
            head=L.Linear(w.last, w.classes),
        )

    def forward(self, x, labels):
        x = F.relu6(self.stem(x))
        for block in self.blocks:
            x = block(x)
        x = F.mean(F.relu6(self.last(x)), axis=(2, 3))
        return F.softmax_cross_entropy(self.head(x), labels)


class Bottleneck(sg.Chain):
    def __init__(self, n_in, inner, stride):
        super().__init__()
        with self.init_scope():
            self.a = ConvBN(n_in, inner, 1)
            self.b = ConvBN(inner, inner, 3, stride)
            self.c = ConvBN(inner, 4 * inner, 1)
            self.skip = ConvBN(n_in, 4 * inner, 1, stride) if n_in != 4 * inner else None

    def forward(self, x):
        h = self.c(F.relu(self.b(F.relu(self.a(x)))))
        return F.relu(h + (x if self.skip is None else self.skip(x)))


class ResNet(sg.Chain):
    def __init__(self, w):
        super().__init__(
            stem=ConvBN(3, w.width, 7, 2),
            blocks=sg.ChainList(*(Bottleneck(*s) for s in wl.bottlenecks(w))),
            head=L.Linear(w.width << len(w.depths) + 1, w.classes),
        )

    def forward(self, x):
        x = F.max_pooling_2d(F.relu(self.stem(x)), 3, 2, 1, cover_all=False)
        for block in self.blocks:
            x = block(x)
        return self.head(F.mean(x, axis=(2, 3)))


class TimedResidual(sg.Chain):
    def __init__(self, w, n_in, n_out):
        super().__init__()
        with self.init_scope():
            self.norm1 = L.GroupNormalization(w.groups, n_in, wl.EPS)
            self.conv1 = L.Convolution2D(n_in, n_out, 3, pad=1)
            self.time = L.Linear(w.time, n_out)
            self.norm2 = L.GroupNormalization(w.groups, n_out, wl.EPS)
            self.conv2 = L.Convolution2D(n_out, n_out, 3, pad=1)
            self.skip = L.Convolution2D(n_in, n_out, 1) if n_in != n_out else None

    def forward(self, x, time):
        h = self.conv1(F.silu(self.norm1(x))) + self.time(time)[:, :, None, None]
        h = self.conv2(F.silu(self.norm2(h)))
        return h + (x if self.skip is None else self.skip(x))


class UNet(sg.Chain):
    def __init__(self, w):
        levels, top, bottom = list(itertools.pairwise(w.widths)), w.widths[0], w.widths[-1]
        super().__init__(
            time=L.Linear(w.time, w.time),
            stem=L.Convolution2D(3, top, 3, pad=1),
            down=sg.ChainList(*(TimedResidual(w, a, a) for a, _ in levels)),
            shrink=sg.ChainList(*(L.Convolution2D(a, b, 3, 2, 1) for a, b in levels)),
            middle=TimedResidual(w, bottom, bottom),
            grow=sg.ChainList(*(L.Convolution2D(b, a, 3, pad=1) for a, b in levels[::-1])),
            up=sg.ChainList(*(TimedResidual(w, 2 * a, a) for a, _ in levels[::-1])),
            norm=L.GroupNormalization(w.groups, top, wl.EPS),
            head=L.Convolution2D(top, 3, 3, pad=1),
        )

    def forward(self, x, time, noise):
        x, time, skips = self.stem(x), F.silu(self.time(time)), []
        for block, shrink in zip(self.down, self.shrink, strict=True):
            skips.append(block(x, time))
            x = shrink(skips[-1])
        x = self.middle(x, time)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = grow(F.unpooling_2d(x, 2, cover_all=False))
            x = block(F.concat([x, skips.pop()]), time)
        return F.mean_squared_error(self.head(F.silu(self.norm(x))), noise)


class DeconvBN(sg.Chain):
    def __init__(self, n_in, n_out, ksize, stride, pad):
        super().__init__(
            conv=L.Deconvolution2D(n_in, n_out, ksize, stride, pad, nobias=True),
            bn=L.BatchNormalization(n_out, eps=wl.EPS),
        )

    def forward(self, x):
        return self.bn(self.conv(x))


class Generator(sg.Chain):
    def __init__(self, w):
        super().__init__(
            a=DeconvBN(w.latent, 4 * w.width, w.side // 8, 1, 0),
            b=DeconvBN(4 * w.width, 2 * w.width, 4, 2, 1),
            c=DeconvBN(2 * w.width, w.width, 4, 2, 1),
            paint=L.Deconvolution2D(w.width, 3, 4, 2, 1),
        )

    def forward(self, z):
        return F.tanh(self.paint(F.relu(self.c(F.relu(self.b(F.relu(self.a(z))))))))


class Discriminator(sg.Chain):
    def __init__(self, w):
        super().__init__(
            stem=L.Convolution2D(3, w.width, 4, 2, 1),
            second=ConvBN(w.width, 2 * w.width, 4, 2),
            third=ConvBN(2 * w.width, 4 * w.width, 4, 2),
            score=L.Convolution2D(4 * w.width, 1, w.side // 8),
        )

    def forward(self, x):
        for layer in (self.stem, self.second, self.third):
            x = F.leaky_relu(layer(x), wl.LEAKY_SLOPE)
        return self.score(x)


# ---- transformers. Layer normalization takes only matrices, so tokens are rows throughout.


class Block(sg.Chain):
    def __init__(self, w):
        super().__init__(
            norm1=L.LayerNormalization(w.width, wl.EPS),
            qkv=L.Linear(w.width, 3 * w.width),
            proj=L.Linear(w.width, w.width),
            norm2=L.LayerNormalization(w.width, wl.EPS),
            up=L.Linear(w.width, w.inner),
            down=L.Linear(w.inner, w.width),
        )
        self.heads = w.heads

    def split_heads(self, x, batch):
        qkv = F.reshape(self.qkv(x), (batch, len(x) // batch, 3, self.heads, -1))
        return F.separate(F.transpose(qkv, (2, 0, 3, 1, 4)))

    def attend(self, x, batch, causal=False):
        mixed = F.scaled_dot_product_attention(*self.split_heads(x, batch), causal=causal)
        return self.proj(F.reshape(F.swapaxes(mixed, 1, 2), x.shape))

    def mlp(self, x):
        return self.down(F.gelu(self.up(x)))

    def forward(self, x, *args, **kwargs):
        x = x + self.attend(self.norm1(x), *args, **kwargs)
        return x + self.mlp(self.norm2(x))


class PostNormBlock(Block):
    def forward(self, x, batch):
        x = self.norm1(x + self.attend(x, batch))
        return self.norm2(x + self.mlp(x))


class CachedBlock(Block):
    """Takes one token. Its cache has a fixed size."""

    def __init__(self, w):
        super().__init__(w)
        shape = (1, w.heads, w.length, w.width // w.heads)
        self.add_persistent("keys", np.zeros(shape, np.float32))
        self.add_persistent("values", np.zeros(shape, np.float32))

    def attend(self, x, position, seen):
        q, k, v = self.split_heads(x, 1)
        self.keys[:, :, position] = k.array
        self.values[:, :, position] = v.array
        mixed = F.scaled_dot_product_attention(q, self.keys, self.values, seen)
        return self.proj(F.reshape(mixed, x.shape))


class Transformer(sg.Chain):
    def __init__(self, w, block, outputs=None):
        super().__init__()
        with self.init_scope():
            self.embed_token = L.EmbedID(w.vocab, w.width)
            self.embed_position = L.EmbedID(wl.longest(w), w.width)
            self.blocks = sg.ChainList(*(block(w) for _ in range(w.layers)))
            self.norm = L.LayerNormalization(w.width, wl.EPS)
            self.head = L.Linear(w.width, outputs) if outputs else None

    def embed(self, text):
        x = self.embed_token(text) + self.embed_position.W[: text.shape[1]]
        return F.reshape(x, (text.size, -1))


class GPT(Transformer):
    def __init__(self, w):
        super().__init__(w, Block, w.vocab)

    def forward(self, text, successors):
        x = self.embed(text)
        for block in self.blocks:
            x = block(x, len(text), causal=True)
        return F.softmax_cross_entropy(self.head(self.norm(x)), successors)


class TextClassifier(Transformer):
    def __init__(self, w):
        super().__init__(w, Block, w.classes)

    def forward(self, text, labels):
        x = self.embed(text)
        for block in self.blocks:
            x = block(x, len(text))
        x = F.reshape(self.norm(x), (*text.shape, -1))
        x = F.mean(x, axis=1)
        return F.softmax_cross_entropy(self.head(x), labels)


class Bert(Transformer):
    def __init__(self, w):
        super().__init__(w, PostNormBlock)

    def forward(self, text):
        x = self.norm(self.embed(text))
        for block in self.blocks:
            x = block(x, len(text))
        return F.mean(F.reshape(x, (*text.shape, -1)), axis=1)


class Decoder(Transformer):
    def __init__(self, w):
        super().__init__(w, CachedBlock, w.vocab)
        self.slots = np.arange(w.length, dtype=np.int32)

    def forward(self, token, position):
        x = self.embed_token(token) + self.embed_position(position)
        seen = self.slots <= position
        for block in self.blocks:
            x = block(x, position, seen)
        logits = self.head(self.norm(x))
        return F.argmax(logits, axis=1), logits


# ---- graphs, tables and long loops


class MessagePassing(sg.Chain):
    def __init__(self, width):
        super().__init__(
            send=L.Linear(width, width), receive=L.Linear(width, width), keep=L.Linear(width, width)
        )

    def forward(self, x, senders, receivers, inverse_degree):
        messages = F.relu(self.send(x)[senders] + self.receive(x)[receivers])
        inbox = F.scatter_add(np.zeros(x.shape, np.float32), receivers, messages)
        return F.relu(self.keep(x) + inbox * inverse_degree)


class GNN(sg.Chain):
    def __init__(self, w):
        super().__init__(
            stem=L.Linear(w.features, w.width),
            layers=sg.ChainList(*(MessagePassing(w.width) for _ in range(w.layers))),
            head=L.Linear(w.width, w.classes),
        )

    def forward(self, x, senders, receivers, inverse_degree, labels):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x, senders, receivers, inverse_degree)
        return F.softmax_cross_entropy(self.head(x), labels)


class Recommender(sg.Chain):
    def __init__(self, w):
        dims = [w.tables * w.depth + w.features, *w.hidden]
        super().__init__(
            embed=sg.ChainList(*(L.EmbedID(w.rows, w.depth) for _ in range(w.tables))),
            layers=sg.ChainList(*(L.Linear(a, b) for a, b in itertools.pairwise(dims))),
            head=L.Linear(dims[-1], 1),
        )

    def forward(self, ids, x, clicked):
        x = F.concat([*(table(ids[i]) for i, table in enumerate(self.embed)), x])
        for layer in self.layers:
            x = F.relu(layer(x))
        return F.sigmoid_cross_entropy(self.head(x)[:, 0], clicked)


class NeuralODE(sg.Chain):
    def __init__(self, w):
        super().__init__(
            a=L.Linear(2, w.width), b=L.Linear(w.width, w.width), c=L.Linear(w.width, 2)
        )
        self.steps = w.steps

    def field(self, y):
        return self.c(F.tanh(self.b(F.tanh(self.a(y)))))

    def forward(self, y, end):
        dt = 1 / self.steps
        for _ in range(self.steps):
            k1 = self.field(y)
            k2 = self.field(y + dt / 2 * k1)
            k3 = self.field(y + dt / 2 * k2)
            k4 = self.field(y + dt * k3)
            y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return F.mean_squared_error(y, end)


class Tagger(sg.Chain):
    def __init__(self, w):
        super().__init__(
            gru=L.NStepGRU(1, w.features, w.width, 0.0), head=L.Linear(w.width, w.classes)
        )

    def forward(self, x, labels):
        _, states = self.gru(None, F.separate(x))
        return F.softmax_cross_entropy(self.head(F.concat(states, axis=0)), labels)


# ---- steps

MODELS = {
    "mobilenet": MobileNet,
    "unet": UNet,
    "long_attention": GPT,
    "decode": Decoder,
    "ragged_text": TextClassifier,
    "gnn": GNN,
    "recsys": Recommender,
    "neural_ode": NeuralODE,
    "long_gru": Tagger,
    "bert_infer": Bert,
    "resnet50_infer": ResNet,
    "gpt_bf16": GPT,
}
_TORCH_NAMES = {"W": "weight", "gamma": "weight", "b": "bias", "beta": "bias"}


def initialized(model: sg.Link) -> sg.Link:
    for path, link in model.namedlinks():
        prefix = path[1:].replace("/", ".")
        if isinstance(link, L.BatchNormalization):
            link.avg_mean[...] = wl.initial(f"{prefix}.running_mean", link.avg_mean.shape)
            link.avg_var[...] = wl.initial(f"{prefix}.running_var", link.avg_var.shape)
    for path, p in model.namedparams():
        if gate := re.fullmatch(r"/gru/0/([wb])(\d)", path):  # PyTorch stacks the three gates.
            source, index = divmod(int(gate[2]), 3)
            name = f"gru.{'weight' if gate[1] == 'w' else 'bias'}_{'ih'[source]}h_l0"
            p.array[...] = np.split(wl.initial(name, (3 * len(p), *p.shape[1:])), 3)[index]
        else:
            *links, leaf = path[1:].split("/")
            p.array[...] = wl.initial(".".join([*links, _TORCH_NAMES[leaf]]), p.shape)
    return model


def training(w: wl.Workload, decorate: Callable) -> tuple[Callable, Callable]:
    model = initialized(MODELS[w.name](w))
    if w.name == "mobilenet":
        optimizer = sg.optimizers.MomentumSGD(wl.MOMENTUM_LR, wl.MOMENTUM)
    elif w.name == "recsys":
        optimizer = sg.optimizers.SGD(wl.SGD_LR)
    else:
        optimizer = sg.optimizers.Adam(wl.ADAM_LR)
    optimizer.setup(model)
    if w.name == "recsys":
        for table in model.embed:
            table.W.update_rule.hyperparam.lr = wl.TABLE_LR

    @decorate
    def train(*batch):
        model.cleargrads()
        loss = model(*batch)
        loss.backward()
        optimizer.update()
        return loss

    return lambda *batch: float(train(*batch).array), train


def adversarial(w: wl.Workload, decorate: Callable) -> tuple[Callable, Callable]:
    generator, discriminator = initialized(Generator(w)), initialized(Discriminator(w))
    g_optimizer = sg.optimizers.Adam(wl.GAN_LR, wl.GAN_BETA1).setup(generator)
    d_optimizer = sg.optimizers.Adam(wl.GAN_LR, wl.GAN_BETA1).setup(discriminator)

    @decorate
    def train(real, z):
        fake = generator(z)
        d_loss = F.mean(F.softplus(-discriminator(real)) + F.softplus(discriminator(fake.array)))
        d_loss.backward()
        d_optimizer.update()
        g_loss = F.mean(F.softplus(-discriminator(fake)))
        g_loss.backward()
        g_optimizer.update()
        # Clearing last lets the compiler drop the discriminator's second, unused gradients.
        generator.cleargrads()
        discriminator.cleargrads()
        return d_loss, g_loss

    generator.cleargrads()
    discriminator.cleargrads()
    return lambda *batch: tuple(float(loss.array) for loss in train(*batch)), train


def inference(w: wl.Workload, decorate: Callable) -> tuple[Callable, Callable]:
    model = initialized(MODELS[w.name](w))
    sg.config.train = sg.config.enable_backprop = False

    @decorate
    def predict(*inputs):
        return model(*inputs)

    def generate(token):
        tokens = []
        for position in model.slots[:, None]:  # An array, so that one schedule serves them all.
            token, logits = predict(token, position)
            token = token.array
            tokens.append(token)
        return np.concatenate(tokens), logits.array

    return generate if w.name == "decode" else lambda x: predict(x).array, predict


def frozen(weights: str, function: Callable) -> Callable:
    """Freeze on the first call, so that the first step's time includes it."""
    model = None

    def call(*inputs):
        nonlocal model
        model = model or sg.freeze_model(function, inputs, weights=weights)
        return model(*inputs)

    return call


def build(engine: str, w: wl.Workload, variant: str) -> tuple[Callable, dict]:
    sg.config.matmul_precision = "bfloat16" if variant == "bf16" else "float32"
    infers = w.name == "decode" or w.name.endswith("_infer")
    make = adversarial if w.name == "dcgan" else inference if infers else training
    if engine == "staticgraph-eager":
        return make(w, lambda function: function)[0], VERSIONS
    if variant.startswith("frozen"):  # It owns its weights, as ONNX Runtime does.
        return make(w, functools.partial(frozen, variant.partition("+")[2] or "float32"))[
            0
        ], VERSIONS
    step, decorated = make(w, sg.static_graph)
    step.stats = lambda: dataclasses.asdict(sg.stats(decorated))
    return step, VERSIONS
