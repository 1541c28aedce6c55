"""The GPT-2 example, on small random weights in the hub's format."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import staticgraph as sg
from examples import gpt2

WORDS = [f"w{number}" for number in range(30)]
WIDTH, HEADS, LAYERS, POSITIONS = 12, 3, 2, 16


@pytest.fixture(scope="module")
def weights():
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    layers = {"ln_f": (WIDTH,)}
    for block in range(LAYERS):
        layers |= {f"h.{block}.ln_{number}": (WIDTH,) for number in (1, 2)}
        sizes = {
            "attn.c_attn": (1, 3),
            "attn.c_proj": (1, 1),
            "mlp.c_fc": (1, 4),
            "mlp.c_proj": (4, 1),
        }
        layers |= {f"h.{block}.{name}": (a * WIDTH, b * WIDTH) for name, (a, b) in sizes.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    scales = {name: 0.1 if name.endswith("bias") else 0.7 for name in shapes}
    return {key: rng.normal(0, scales[key], x).astype(np.float32) for key, x in shapes.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("gpt2")
    config = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_positions": POSITIONS}
    config |= {"vocab_size": len(WORDS), "layer_norm_epsilon": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({f"transformer.{key}": x for key, x in weights.items()}, folder / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text.txt").write_text("w3 w7 w9 " * 10)
    return folder


def in_numpy(weights, tokens):
    """Return GPT-2's logits, from the weights as they are stored."""

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens].astype(float) + weights["wpe.weight"][: len(tokens)]
    for block in (f"h.{number}" for number in range(LAYERS)):
        parts = np.split(dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)), 3 * HEADS, 1)
        heads = []
        for q, k, v in (parts[head::HEADS] for head in range(HEADS)):
            scores = np.tril(np.exp(q @ k.T / np.sqrt(q.shape[1])))
            heads.append(scores / scores.sum(1, keepdims=True) @ v)
        x = x + dense(f"{block}.attn.c_proj", np.hstack(heads))
        h = dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + dense(f"{block}.mlp.c_proj", h)
    return norm("ln_f", x) @ weights["wte.weight"].T


def test_generating_with_a_cache_replays_and_is_gpt2(folder, weights):
    model, _ = gpt2.load(folder)
    text, advance = [4, 11, 2], sg.static_graph(gpt2.next_token)
    text += gpt2.generate(model, text, 12, advance)
    expected = in_numpy(weights, text)
    assert text[3:] == expected[2:-1].argmax(1).tolist() and len(set(text[3:])) > 1
    logits = model(np.array([text]), np.arange(len(text))).array
    np.testing.assert_allclose(logits, expected, 1e-4, 1e-4)
    assert sg.stats(advance).replays - sg.stats(advance).followed == 9


def test_fine_tuning_changes_only_the_last_block(folder, capsys):
    options = [
        "w3 w7",
        "--model",
        folder,
        "--text",
        folder / "text.txt",
        "--tokens=6",
        "--length=6",
    ]
    figures = []
    for extra in ["--no-static"], []:
        tuned, step, _ = gpt2.main([*map(str, options), *extra])
        printed = capsys.readouterr().out
        figures.append(list(map(float, re.search(r"loss (\S+) .*, (\S+) at", printed).groups())))
    assert figures[1] == pytest.approx(figures[0], abs=2e-3) and figures[0][1] < figures[0][0]
    assert sg.stats(step).replays - sg.stats(step).followed == 28
    before = dict(gpt2.load(folder)[0].namedparams())
    for path, param in tuned.namedparams():
        is_tuned = path.startswith("/h/1/")
        assert (param.array != before[path].array).any() == (param.grad is not None) == is_tuned
