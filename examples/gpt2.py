"""Continue a text with a pretrained GPT-2, fine-tune its last block, and continue the text again.

Needs `pip install ".[pretrained]"`. The weights and the tokenizer come from the Hugging Face hub
(350 MB; distilbert/distilgpt2, Apache-2.0).
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import trange

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L


class Attention(sg.Chain):
    def __init__(self, width, heads):
        super().__init__(c_attn=linear(width, 3 * width), c_proj=linear(width, width))
        self.heads = heads

    def forward(self, x, positions, cache):
        """Each row of `x` is a token. `cache` has the keys and values of all positions so far."""
        qkv = self.c_attn(x).reshape(-1, len(positions), 3, self.heads, x.shape[1] // self.heads)
        q, k, v = F.separate(qkv.transpose(2, 0, 3, 1, 4))
        if cache is None:
            mixed = F.scaled_dot_product_attention(q, k, v, causal=True)
        else:
            keys, values = cache
            keys[:, :, positions], values[:, :, positions] = k.array, v.array
            is_earlier = np.arange(keys.shape[2]) <= positions[:, None]
            mixed = F.scaled_dot_product_attention(q, keys, values, is_earlier)
        return self.c_proj(mixed.transpose(0, 2, 1, 3).reshape(x.shape))


class Block(sg.Chain):
    def __init__(self, width, heads, eps):
        super().__init__(
            ln_1=L.LayerNormalization(width, eps),
            attn=Attention(width, heads),
            ln_2=L.LayerNormalization(width, eps),
            mlp=sg.Chain(c_fc=linear(width, 4 * width), c_proj=linear(4 * width, width)),
        )

    def forward(self, x, positions, cache):
        x = x + self.attn(self.ln_1(x), positions, cache)
        return x + self.mlp.c_proj(F.gelu(self.mlp.c_fc(self.ln_2(x)), approximate=True))


class GPT2(sg.Chain):
    """Its links have the names that the hub's files use."""

    def __init__(self, config):
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        super().__init__(
            wte=L.EmbedID(config["vocab_size"], width, initialW=0),
            wpe=L.EmbedID(config["n_positions"], width, initialW=0),
            h=sg.ChainList(
                *(Block(width, config["n_head"], eps) for _ in range(config["n_layer"]))
            ),
            ln_f=L.LayerNormalization(width, eps),
        )

    def forward(self, tokens, positions, cache=None):
        """Return a row of scores for what follows each of the (batch, length) tokens."""
        x = self.wte(tokens) + self.wpe(positions)
        x = x.reshape(tokens.size, -1)
        for layer, block in enumerate(self.h):
            x = block(x, positions, None if cache is None else cache[layer])
        return F.linear(self.ln_f(x), self.wte.W)

    def new_cache(self, length):
        heads, width = self.h[0].attn.heads, self.wte.W.shape[1]
        return np.zeros((len(self.h), 2, 1, heads, length, width // heads), np.float32)


def linear(n_in, n_out):
    return L.Linear(n_in, n_out, initialW=0)  # Drawing weights would take longer than loading them.


def load(source):
    """Return the model and the tokenizer in a folder, or in a repository on the hub."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open
    from tokenizers import Tokenizer

    def file(name):
        return str(Path(source, name)) if Path(source).is_dir() else hf_hub_download(source, name)

    model = GPT2(json.loads(Path(file("config.json")).read_text()))
    names = {"W": "weight", "b": "bias", "gamma": "weight", "beta": "bias"}
    with safe_open(file("model.safetensors"), "numpy") as stored:
        keys = {key.removeprefix("transformer."): key for key in stored.keys()}  # noqa: SIM118
        for path, parameter in model.namedparams():
            *links, name = path[1:].split("/")
            tensor = stored.get_tensor(keys[".".join([*links, names[name]])])
            parameter.array[...] = tensor.T if links[-1].startswith("c_") else tensor
    return model, Tokenizer.from_file(file("tokenizer.json")).compile()


def next_token(model, tokens, positions, cache):
    return model(tokens, positions, cache).array[-1:].argmax(1)


def generate(model, prompt, count, advance=next_token):
    """Return the `count` likeliest tokens, one after another. `advance` takes all but the first."""
    cache = model.new_cache(len(prompt) + count)
    with sg.no_backprop_mode():
        tokens = [next_token(model, np.array([prompt]), np.arange(len(prompt)), cache)]
        for position in range(len(prompt), len(prompt) + count - 1):
            # As an array, the position is an input of the schedule, and the call replays.
            tokens.append(advance(model, tokens[-1][None], np.array([position]), cache))
    return np.concatenate(tokens).tolist()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The value of an object")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder")
    parser.add_argument("--tokens", type=int, default=30, help="how many to generate")
    parser.add_argument("--text", type=Path, help="default: a page of Python's language reference")
    parser.add_argument("--steps", type=int, default=30, help="of fine-tuning")
    parser.add_argument("--length", type=int, default=32, help="of each of a step's 4 sequences")
    parser.add_argument("--no-static", dest="static", action="store_false", help="run eagerly")
    args = parser.parse_args(argv)

    model, tokenizer = load(args.model)
    prompt = tokenizer.encode(args.prompt).ids
    prose = args.text.read_text("utf-8") if args.text else " ".join(topics["objects"].split())
    text = np.array(tokenizer.encode(prose).ids)
    if not prompt or min(args.tokens, args.steps, args.length) < 1:
        parser.error("the prompt cannot be empty, nor can a count be below 1")
    if max(len(prompt) + args.tokens, args.length) > len(model.wpe.W):
        parser.error(f"the model takes at most {len(model.wpe.W)} tokens")
    if len(text) <= args.length:
        parser.error(f"the text must be longer than --length, {args.length} tokens")

    model.freeze()
    model.h[-1].unfreeze()
    optimizer = sg.optimizers.Adam(5e-4).setup(model)

    def step(window):
        model.cleargrads()
        logits = model(window[:, :-1], np.arange(window.shape[1] - 1))
        loss = F.softmax_cross_entropy(logits, window[:, 1:].reshape(-1))
        loss.backward()
        optimizer.update()
        return loss

    step, advance = map(sg.static_graph, (step, next_token)) if args.static else (step, next_token)
    print("before:", tokenizer.decode(prompt + generate(model, prompt, args.tokens, advance)))
    random, losses = np.random.RandomState(0), []
    for _ in trange(args.steps, leave=False, disable=None):
        starts = random.randint(len(text) - args.length, size=(4, 1))
        losses.append(step(text[starts + np.arange(args.length + 1)]).item())
    print(f"loss {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
    print("after:", tokenizer.decode(prompt + generate(model, prompt, args.tokens, advance)))
    return model, step, advance


if __name__ == "__main__":
    main()
