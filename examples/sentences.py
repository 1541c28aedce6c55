"""Train a small transformer to predict the next word of sentences of uneven length.

A batch is as long as its longest sentence, so its shape changes from step to step. The default text
is the Python language reference, which Python ships as `pydoc_data.topics`. It is copyright the
Python Software Foundation, under the PSF License Version 2, and is read from your installation.
"""

import argparse
import collections
import re
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L

LONGEST, HEADS = 64, 4
PADDING, EDGE, RARE = -1, 0, 1  # The ids below those of words. EDGE starts and ends a sentence.


def read_sentences(text):
    """Return the distinct sentences of a text's prose, as tuples of words."""
    prose = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text))
    found = (part for paragraph in prose for part in re.split(r"(?<=[.!?]) ", paragraph))
    words = (re.findall(r"\w+|[,;?!]", part.lower()) for part in found if part.endswith((*".!?",)))
    return list(dict.fromkeys(tuple(each) for each in words if 2 < len(each) < LONGEST))


class Model(sg.Chain):
    def __init__(self, words, width):
        super().__init__()
        with self.init_scope():
            self.embed = L.EmbedID(words, width, ignore_label=PADDING)
            self.position = sg.Parameter(sg.initializers.Normal(0.5), (LONGEST, width))
            self.qkv = L.Linear(width, 3 * width)
            self.mlp = sg.Sequential(L.Linear(width, 2 * width), F.gelu, L.Linear(2 * width, width))
            self.out = L.Linear(width, words)

    def forward(self, text):
        """Return the mean loss of each word given those before it. Padding comes last, unseen."""
        words, successors = text[:, :-1], text[:, 1:]
        batch, length = words.shape
        h = (self.embed(words) + self.position[:length]).reshape(batch * length, -1)
        qkv = self.qkv(F.rms_norm(h)).reshape(batch, length, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(*F.separate(qkv), causal=True)
        h = h + seen.transpose(0, 2, 1, 3).reshape(h.shape)
        h = h + self.mlp(F.rms_norm(h))
        return F.softmax_cross_entropy(self.out(F.rms_norm(h)), successors.reshape(-1))


def stacked(sentences):
    return sg.dataset.concat_examples(sentences, padding=PADDING)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: Python's reference")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--width", type=int, default=64, help=f"a multiple of {HEADS}")
    parser.add_argument("--no-static", dest="static", action="store_false", help="run eagerly")
    args = parser.parse_args(argv)

    np.random.seed(0)
    text = args.text.read_text("utf-8-sig") if args.text else "\n\n".join(topics.values())
    sentences = read_sentences(text)
    if len(sentences) < 10:
        parser.error(f"{args.text} has {len(sentences)} distinct sentences; give at least 10")
    held_out, train = sentences[:2000:10], [s for i, s in enumerate(sentences) if i % 10]
    common = collections.Counter(word for words in train for word in words).most_common(1000)
    ids = {word: number for number, (word, _) in enumerate(common, RARE + 1)}
    held_out, train = (
        [np.int32([EDGE, *(ids.get(word, RARE) for word in words), EDGE]) for words in part]
        for part in (held_out, train)
    )
    model = Model(len(ids) + RARE + 1, args.width)
    optimizer = sg.optimizers.Adam(0.005).setup(model)

    def step(text):
        model.cleargrads()
        loss = model(text)
        loss.backward()
        optimizer.update()
        return loss

    if args.static:
        step = sg.static_graph(step)

    batches, shapes = sg.iterators.SerialIterator(train, args.batch), set()
    start = time.perf_counter()
    for _ in range(args.steps):
        step(batch := stacked(batches.next()))
        shapes.add(batch.shape)
    seconds = time.perf_counter() - start
    print(f"{args.steps} steps on {len(train)} sentences, in {len(shapes)} shapes: {seconds:.1f} s")

    counts = np.bincount(np.concatenate([s[1:] for s in train]), minlength=len(model.embed.W)) + 1
    baseline = -np.log(counts / counts.sum())[np.concatenate([s[1:] for s in held_out])].mean()
    with sg.no_backprop_mode():
        loss = model(stacked(held_out)).item()
    print(f"perplexity {np.exp(loss):.2f}, against {np.exp(baseline):.2f} from word counts alone")
    return step


if __name__ == "__main__":
    main()
