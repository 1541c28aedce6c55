"""Check `examples/gpt2.py` against Hugging Face's own GPT-2, and time a token of each.

RACE_PEERS_PYTHON names an interpreter that has torch and transformers.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PROMPT = "The quick brown fox jumps over the lazy dog, and then"
TOKENS, TOLERANCE = 40, 1e-4


def timed(generate):
    """Return the tokens, and the milliseconds for each in a second run."""
    generate()
    start = time.perf_counter()
    return generate(), (time.perf_counter() - start) / TOKENS * 1e3


def save_theirs(source, path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(source).eval()
    prompt = torch.tensor([AutoTokenizer.from_pretrained(source).encode(PROMPT)])
    options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
    with torch.no_grad():
        text, took = timed(lambda: model.generate(prompt, **options))
        single, double = (
            model.to(dtype)(text).logits[0] for dtype in (torch.float32, torch.float64)
        )
    np.savez(path, text=text[0], took=took, logits=single, exact=double)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder")
    parser.add_argument("--save-theirs", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.save_theirs:
        return save_theirs(args.model, args.save_theirs)

    import staticgraph as sg
    from examples import gpt2

    with tempfile.TemporaryDirectory() as folder:
        path, python = (
            Path(folder, "theirs.npz"),
            os.environ.get("RACE_PEERS_PYTHON", sys.executable),
        )
        command = [python, "-m", __spec__.name, "--model", args.model, "--save-theirs", path]
        subprocess.run(command, check=True)
        with np.load(path) as saved:
            theirs = dict(saved)
    (model, tokenizer), text = gpt2.load(args.model), theirs["text"]
    prompt, scale, agrees = tokenizer.encode(PROMPT).ids, abs(theirs["logits"]).max(), True
    rounding = abs(theirs["logits"] - theirs["exact"]).max()
    print(f"transformers: {theirs['took']:.1f} ms a token; logits of up to {scale:.0f}", end=", ")
    print(f"within {rounding:.1e} of its own in float64")
    for way, decorate in ("eager", lambda function: function), ("decorated", sg.static_graph):
        advance = decorate(gpt2.next_token)
        tokens, took = timed(lambda advance=advance: gpt2.generate(model, prompt, TOKENS, advance))
        agrees &= (is_same := prompt + tokens == text.tolist())
        print(f"{way}: {took:.1f} ms a token; {'the same' if is_same else 'OTHER'} tokens")
        forward, cache, positions = (
            decorate(model),
            model.new_cache(len(text)),
            np.arange(len(text)),
        )
        with sg.no_backprop_mode():
            cached = [forward(text[None, at], at, cache).array[0] for at in positions[:, None]]
            whole = decorate(model)(text[None], positions).array
        for how, logits in ("token by token", np.array(cached)), ("all at once", whole):
            gap, error = (abs(logits - theirs[key]).max() for key in ("logits", "exact"))
            agrees &= np.allclose(logits, theirs["logits"], TOLERANCE, TOLERANCE)
            print(f"  {how}: logits within {gap:.1e} of theirs, {error:.1e} of those in float64")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
