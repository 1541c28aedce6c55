"""Train a small transformer to continue a text, byte by byte."""

import argparse
from pathlib import Path

import numpy as np
from tqdm import trange

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L

HEADS = 4


class Block(sg.Chain):
    def __init__(self, width):
        super().__init__()
        with self.init_scope():
            self.attention_gain = sg.Parameter(1, width)
            self.qkv = L.Linear(width, 3 * width, nobias=True)
            self.mix = L.Linear(width, width, nobias=True)
            self.mlp_gain = sg.Parameter(1, width)
            self.up = L.Linear(width, 4 * width)
            self.down = L.Linear(4 * width, width)

    def forward(self, h):
        batch, length, _ = h.shape
        qkv = self.qkv(F.rms_norm(h, self.attention_gain), n_batch_axes=2)
        q, k, v = F.separate(qkv.reshape(batch, length, 3, HEADS, -1).transpose(2, 0, 3, 1, 4))
        seen = F.scaled_dot_product_attention(q, k, v, causal=True)
        h = h + self.mix(seen.transpose(0, 2, 1, 3).reshape(h.shape), n_batch_axes=2)
        inner = F.gelu(self.up(F.rms_norm(h, self.mlp_gain), n_batch_axes=2))
        return h + self.down(inner, n_batch_axes=2)


class Transformer(sg.Chain):
    def __init__(self, width, depth, length):
        super().__init__()
        with self.init_scope():
            self.embed = L.EmbedID(256, width)
            self.position = sg.Parameter(sg.initializers.Normal(1), (length, width))
            self.blocks = Block(width).repeat(depth)
            self.out = L.Linear(width, 256)

    def forward(self, tokens):
        """Return a row of scores for the byte after each of the (batch, length) bytes."""
        h = F.rms_norm(self.blocks(self.embed(tokens) + self.position))
        return self.out(h.reshape(-1, h.shape[-1]))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=__file__, help="default: this program")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--width", type=int, default=64, help=f"a multiple of {HEADS}")
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--length", type=int, default=48)
    parser.add_argument("--no-static", dest="static", action="store_false", help="run eagerly")
    args = parser.parse_args(argv)

    np.random.seed(0)
    text = np.frombuffer(args.text.read_bytes(), np.uint8).astype(np.int32)
    if len(text) <= args.length:
        parser.error(f"{args.text} must be longer than --length, {args.length} bytes")
    model = Transformer(args.width, args.depth, args.length)
    optimizer = sg.optimizers.AdamW(weight_decay_rate=1e-4).setup(model)

    def step(window):
        model.cleargrads()
        loss = F.softmax_cross_entropy(model(window[:, :-1]), window[:, 1:].reshape(-1))
        loss.backward()
        optimizer.update()
        return loss

    if args.static:
        step = sg.static_graph(step)

    losses = []
    for i in trange(args.steps, leave=False, disable=None):
        optimizer.alpha = 0.01 * min((i + 1) / 20, 1 - i / args.steps)
        starts = np.random.randint(len(text) - args.length, size=(16, 1))
        losses.append(step(text[starts + np.arange(args.length + 1)]).item())

    sample = text[: args.length].tolist()
    with sg.no_backprop_mode():
        for _ in range(120):
            sample.append(int(model(np.int32([sample[-args.length :]])).array[-1].argmax()))
    print(bytes(sample).decode(errors="replace"))
    print(f"training loss {np.mean(losses[-10:]) / np.log(2):.2f} bits a byte")
    return step


if __name__ == "__main__":
    main()
