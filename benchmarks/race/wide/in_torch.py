"""The workloads in PyTorch: channels last, fused optimizers, batch norm folded for inference.

torch-compile compiles each model with its loss, and leaves the optimizer to its fused kernel.

Variants:
  plain  float32
  bf16   the forward pass under bfloat16 autocast
"""

import itertools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.race.wide import workloads as wl

VERSIONS = {"torch": torch.__version__}

# ---- images


class ConvBN(nn.Module):
    def __init__(self, n_in, n_out, ksize, stride=1, groups=1):
        super().__init__()
        self.conv = nn.Conv2d(n_in, n_out, ksize, stride, (ksize - 1) // 2, 1, groups, bias=False)
        self.bn = nn.BatchNorm2d(n_out, wl.EPS)

    def forward(self, x):
        return self.bn(self.conv(x))

    def fold(self):
        self.conv, self.bn = nn.utils.fuse_conv_bn_eval(self.conv, self.bn), nn.Identity()


class InvertedResidual(nn.Module):
    def __init__(self, n_in, wide, n_out, stride):
        super().__init__()
        self.adds = stride == 1 and n_in == n_out
        self.expand = ConvBN(n_in, wide, 1) if wide != n_in else None
        self.depthwise = ConvBN(wide, wide, 3, stride, groups=wide)
        self.project = ConvBN(wide, n_out, 1)

    def forward(self, x):
        h = x if self.expand is None else F.relu6(self.expand(x))
        h = self.project(F.relu6(self.depthwise(h)))
        return x + h if self.adds else h


class MobileNet(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.stem = ConvBN(3, w.stem, 3, 2)
        self.blocks = nn.Sequential(*(InvertedResidual(*s) for s in wl.inverted_residuals(w)))
        self.last = ConvBN(w.stages[-1][1], w.last, 1)
        self.head = nn.Linear(w.last, w.classes)

    def forward(self, x, labels):
        x = F.relu6(self.last(self.blocks(F.relu6(self.stem(x)))))
        return F.cross_entropy(self.head(x.mean((2, 3))), labels)


class Bottleneck(nn.Module):
    def __init__(self, n_in, inner, stride):
        super().__init__()
        self.a = ConvBN(n_in, inner, 1)
        self.b = ConvBN(inner, inner, 3, stride)
        self.c = ConvBN(inner, 4 * inner, 1)
        self.skip = ConvBN(n_in, 4 * inner, 1, stride) if n_in != 4 * inner else nn.Identity()

    def forward(self, x):
        return self.c(self.b(self.a(x).relu_()).relu_()).add_(self.skip(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.stem = ConvBN(3, w.width, 7, 2)
        self.blocks = nn.Sequential(*(Bottleneck(*s) for s in wl.bottlenecks(w)))
        self.head = nn.Linear(w.width << len(w.depths) + 1, w.classes)

    def forward(self, x):
        x = self.blocks(F.max_pool2d(self.stem(x).relu_(), 3, 2, 1))
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


class TimedResidual(nn.Module):
    def __init__(self, w, n_in, n_out):
        super().__init__()
        self.norm1 = nn.GroupNorm(w.groups, n_in, wl.EPS)
        self.conv1 = nn.Conv2d(n_in, n_out, 3, padding=1)
        self.time = nn.Linear(w.time, n_out)
        self.norm2 = nn.GroupNorm(w.groups, n_out, wl.EPS)
        self.conv2 = nn.Conv2d(n_out, n_out, 3, padding=1)
        self.skip = nn.Conv2d(n_in, n_out, 1) if n_in != n_out else nn.Identity()

    def forward(self, x, time):
        h = self.conv1(F.silu(self.norm1(x))) + self.time(time)[:, :, None, None]
        return self.conv2(F.silu(self.norm2(h))) + self.skip(x)


class UNet(nn.Module):
    def __init__(self, w):
        super().__init__()
        levels, top, bottom = list(itertools.pairwise(w.widths)), w.widths[0], w.widths[-1]
        self.time = nn.Linear(w.time, w.time)
        self.stem = nn.Conv2d(3, top, 3, padding=1)
        self.down = nn.ModuleList(TimedResidual(w, a, a) for a, _ in levels)
        self.shrink = nn.ModuleList(nn.Conv2d(a, b, 3, 2, 1) for a, b in levels)
        self.middle = TimedResidual(w, bottom, bottom)
        self.grow = nn.ModuleList(nn.Conv2d(b, a, 3, padding=1) for a, b in levels[::-1])
        self.up = nn.ModuleList(TimedResidual(w, 2 * a, a) for a, _ in levels[::-1])
        self.norm = nn.GroupNorm(w.groups, top, wl.EPS)
        self.head = nn.Conv2d(top, 3, 3, padding=1)

    def forward(self, x, time, noise):
        x, time, skips = self.stem(x), F.silu(self.time(time)), []
        for block, shrink in zip(self.down, self.shrink, strict=True):
            skips.append(block(x, time))
            x = shrink(skips[-1])
        x = self.middle(x, time)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = grow(F.interpolate(x, scale_factor=2))
            x = block(torch.cat([x, skips.pop()], 1), time)
        return F.mse_loss(self.head(F.silu(self.norm(x))), noise)


class DeconvBN(nn.Module):
    def __init__(self, n_in, n_out, ksize, stride, pad):
        super().__init__()
        self.conv = nn.ConvTranspose2d(n_in, n_out, ksize, stride, pad, bias=False)
        self.bn = nn.BatchNorm2d(n_out, wl.EPS)

    def forward(self, x):
        return self.bn(self.conv(x))


class Generator(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.a = DeconvBN(w.latent, 4 * w.width, w.side // 8, 1, 0)
        self.b = DeconvBN(4 * w.width, 2 * w.width, 4, 2, 1)
        self.c = DeconvBN(2 * w.width, w.width, 4, 2, 1)
        self.paint = nn.ConvTranspose2d(w.width, 3, 4, 2, 1)

    def forward(self, z):
        return self.paint(self.c(self.b(self.a(z).relu_()).relu_()).relu_()).tanh()


class Discriminator(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.stem = nn.Conv2d(3, w.width, 4, 2, 1)
        self.second = ConvBN(w.width, 2 * w.width, 4, 2)
        self.third = ConvBN(2 * w.width, 4 * w.width, 4, 2)
        self.score = nn.Conv2d(4 * w.width, 1, w.side // 8)

    def forward(self, x):
        for layer in (self.stem, self.second, self.third):
            x = F.leaky_relu(layer(x), wl.LEAKY_SLOPE, inplace=True)
        return self.score(x)


# ---- transformers


class Block(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.heads = w.heads
        self.norm1 = nn.LayerNorm(w.width, wl.EPS)
        self.qkv = nn.Linear(w.width, 3 * w.width)
        self.proj = nn.Linear(w.width, w.width)
        self.norm2 = nn.LayerNorm(w.width, wl.EPS)
        self.up = nn.Linear(w.width, w.inner)
        self.down = nn.Linear(w.inner, w.width)

    def split_heads(self, x):
        qkv = self.qkv(x).view(x.shape[0], x.shape[1], 3, self.heads, -1)
        return [part.transpose(1, 2) for part in qkv.unbind(2)]

    def attend(self, x, causal=False):
        mixed = F.scaled_dot_product_attention(*self.split_heads(x), is_causal=causal)
        return self.proj(mixed.transpose(1, 2).reshape(x.shape))

    def mlp(self, x):
        return self.down(F.gelu(self.up(x)))

    def forward(self, x, *args, **kwargs):
        x = x + self.attend(self.norm1(x), *args, **kwargs)
        return x + self.mlp(self.norm2(x))


class PostNormBlock(Block):
    def forward(self, x):
        x = self.norm1(x + self.attend(x))
        return self.norm2(x + self.mlp(x))


class CachedBlock(Block):
    """Takes one token. Eager mode reads the cache so far; compiled code masks all of it."""

    def __init__(self, w):
        super().__init__(w)
        shape = (1, w.heads, w.length, w.width // w.heads)
        self.register_buffer("keys", torch.zeros(shape), persistent=False)
        self.register_buffer("values", torch.zeros(shape), persistent=False)

    def attend(self, x, position, end, seen):
        q, k, v = self.split_heads(x)
        keys = self.keys.index_copy_(2, position, k)[:, :, :end]
        values = self.values.index_copy_(2, position, v)[:, :, :end]
        return self.proj(F.scaled_dot_product_attention(q, keys, values, seen).reshape(x.shape))


class Transformer(nn.Module):
    def __init__(self, w, block, outputs=None):
        super().__init__()
        self.embed_token = nn.Embedding(w.vocab, w.width)
        self.embed_position = nn.Embedding(wl.longest(w), w.width)
        self.blocks = nn.ModuleList(block(w) for _ in range(w.layers))
        self.norm = nn.LayerNorm(w.width, wl.EPS)
        self.head = nn.Linear(w.width, outputs) if outputs else None

    def embed(self, text):
        return self.embed_token(text) + self.embed_position.weight[: text.shape[1]]


class GPT(Transformer):
    def __init__(self, w):
        super().__init__(w, Block, w.vocab)

    def forward(self, text, successors):
        x = self.embed(text)
        for block in self.blocks:
            x = block(x, causal=True)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), successors)


class TextClassifier(Transformer):
    def __init__(self, w):
        super().__init__(w, Block, w.classes)

    def forward(self, text, labels):
        x = self.embed(text)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(self.norm(x).mean(1)), labels)


class Bert(Transformer):
    def __init__(self, w):
        super().__init__(w, PostNormBlock)

    def forward(self, text):
        x = self.norm(self.embed(text))
        for block in self.blocks:
            x = block(x)
        return x.mean(1)


class Decoder(Transformer):
    def __init__(self, w):
        super().__init__(w, CachedBlock, w.vocab)
        self.register_buffer("slots", torch.arange(w.length), persistent=False)

    def forward(self, token, position):
        x = (self.embed_token(token) + self.embed_position(position))[None]
        if torch.compiler.is_compiling():
            end, seen = None, self.slots[None] <= position
        else:
            end, seen = int(position) + 1, None
        for block in self.blocks:
            x = block(x, position, end, seen)
        logits = self.head(self.norm(x[0]))
        return logits.argmax(1), logits


# ---- graphs, tables and long loops


class MessagePassing(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.send, self.receive, self.keep = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x, senders, receivers, inverse_degree):
        sent, received = self.send(x), self.receive(x)
        messages = (sent.index_select(0, senders) + received.index_select(0, receivers)).relu_()
        inbox = torch.zeros_like(x).index_add_(0, receivers, messages)
        return (self.keep(x) + inbox * inverse_degree).relu_()


class GNN(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.stem = nn.Linear(w.features, w.width)
        self.layers = nn.ModuleList(MessagePassing(w.width) for _ in range(w.layers))
        self.head = nn.Linear(w.width, w.classes)

    def forward(self, x, senders, receivers, inverse_degree, labels):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x, senders, receivers, inverse_degree)
        return F.cross_entropy(self.head(x), labels)


class Recommender(nn.Module):
    def __init__(self, w):
        super().__init__()
        dims = [w.tables * w.depth + w.features, *w.hidden]
        tables = (nn.Embedding(w.rows, w.depth, sparse=True) for _ in range(w.tables))
        self.embed = nn.ModuleList(tables)
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in itertools.pairwise(dims))
        self.head = nn.Linear(dims[-1], 1)

    def forward(self, ids, x, clicked):
        return self.dense([table(ids[i]) for i, table in enumerate(self.embed)], x, clicked)

    def dense(self, rows, x, clicked):
        x = torch.cat([*rows, x], 1)
        for layer in self.layers:
            x = layer(x).relu_()
        return F.binary_cross_entropy_with_logits(self.head(x)[:, 0], clicked.float())


class NeuralODE(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.a, self.b = nn.Linear(2, w.width), nn.Linear(w.width, w.width)
        self.c = nn.Linear(w.width, 2)
        self.steps = w.steps

    def field(self, y):
        return self.c(self.b(self.a(y).tanh()).tanh())

    def advance(self, y):
        dt = 1 / self.steps
        k1 = self.field(y)
        k2 = self.field(y + dt / 2 * k1)
        k3 = self.field(y + dt / 2 * k2)
        k4 = self.field(y + dt * k3)
        return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    def forward(self, y, end):
        for _ in range(self.steps):
            y = self.advance(y)
        return F.mse_loss(y, end)


class Tagger(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.gru = nn.GRU(w.features, w.width, batch_first=True)
        self.head = nn.Linear(w.width, w.classes)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.gru(x)[0]).flatten(0, 1), labels)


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


def initialized(model: nn.Module) -> nn.Module:
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.from_numpy(wl.initial(name, tuple(tensor.shape))))
    return model.to(memory_format=torch.channels_last)


def as_tensor(array: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if tensor.ndim == 4:
        return tensor.contiguous(memory_format=torch.channels_last)
    return tensor if tensor.is_floating_point() else tensor.long()


def training(w: wl.Workload, prepare: Callable, variant: str) -> Callable:
    model = initialized(MODELS[w.name](w))
    if w.name == "mobilenet":
        optimizer = torch.optim.SGD(model.parameters(), wl.MOMENTUM_LR, wl.MOMENTUM, fused=True)
    elif w.name == "recsys":  # The fused form takes no sparse gradients.
        dense = {"params": [*model.layers.parameters(), *model.head.parameters()], "lr": wl.SGD_LR}
        optimizer = torch.optim.SGD([{"params": model.embed.parameters()}, dense], wl.TABLE_LR)
    else:
        optimizer = torch.optim.Adam(model.parameters(), wl.ADAM_LR, fused=True)
    if w.name == "neural_ode":  # Unrolled whole, the loop would compile for far too long.
        model.advance = prepare(model.advance)
    elif w.name == "recsys":  # Inductor cannot compile a sparse gradient.
        model.dense = prepare(model.dense)
    else:
        model = prepare(model)

    def step(*batch):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=variant == "bf16"):
            loss = model(*map(as_tensor, batch))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def adversarial(w: wl.Workload, prepare: Callable) -> Callable:
    generator, discriminator = (prepare(initialized(net(w))) for net in (Generator, Discriminator))
    g_optimizer, d_optimizer = (
        torch.optim.Adam(net.parameters(), wl.GAN_LR, (wl.GAN_BETA1, 0.999), fused=True)
        for net in (generator, discriminator)
    )

    def step(real, z):
        real, fake = as_tensor(real), generator(as_tensor(z))
        discriminator.requires_grad_(True)
        d_loss = F.softplus(-discriminator(real)) + F.softplus(discriminator(fake.detach()))
        d_loss = d_loss.mean()
        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()
        discriminator.requires_grad_(False)
        g_loss = F.softplus(-discriminator(fake)).mean()
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()
        return d_loss.item(), g_loss.item()

    return step


def inference_model(w: wl.Workload) -> nn.Module:
    model = initialized(MODELS[w.name](w)).eval().requires_grad_(False)
    for module in list(model.modules()):
        if isinstance(module, ConvBN):
            module.fold()
    return model


def inference(w: wl.Workload, prepare: Callable) -> Callable:
    model = prepare(inference_model(w))

    @torch.inference_mode()
    def predict(x):
        return model(as_tensor(x)).numpy()

    @torch.inference_mode()
    def generate(token):
        token, tokens = as_tensor(token), []
        for position in torch.arange(w.length)[:, None]:
            token, logits = model(token, position)
            tokens.append(token)
        return torch.cat(tokens).numpy(), logits.numpy()

    return generate if w.name == "decode" else predict


def build(engine: str, w: wl.Workload, variant: str) -> tuple[Callable, dict]:
    torch.set_flush_denormal(True)
    infers = w.name == "decode" or w.name.endswith("_infer")
    if engine == "torch-compile" and infers:
        from torch._inductor import config

        config.freezing = True  # Weights are constants, and are packed once.

    def prepare(model):
        if engine == "torch-eager":
            return model
        return torch.compile(model, dynamic=w.name == "ragged_text")

    if w.name == "dcgan":
        return adversarial(w, prepare), VERSIONS
    return inference(w, prepare) if infers else training(w, prepare, variant), VERSIONS
