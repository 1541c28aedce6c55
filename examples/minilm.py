"""Import MiniLM from ONNX, embed sentences with it, and then fine-tune it to sort them by topic.

The model is all-MiniLM-L6-v2 from Sentence Transformers, under the Apache License 2.0, and is
downloaded once (90 MB). The sentences are those of the Python language reference, which Python
ships as `pydoc_data.topics`, under the PSF License Version 2.

It needs `pip install ".[onnx,pretrained]"`.
"""

import argparse
import re
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L

SOURCE, MODEL, TOKENIZER = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "tokenizer.json"
TOPICS = ("debugger", "formatstrings", "execmodel", "string-methods")
QUESTION = "How do I stop my program at a given line?"
BATCH = 16


def find(name, source=SOURCE):
    """Return the path of a file in a folder, or in a repository on the hub."""
    from huggingface_hub import hf_hub_download

    return str(Path(source, name)) if Path(source).is_dir() else hf_hub_download(source, name)


def load_tokenizer(source=SOURCE):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(find(TOKENIZER, source))
    tokenizer.padding = None  # The file asks for 128 tokens, whatever the length.
    return tokenizer.compile()


def encode(tokenizer, sentences):
    """Return token ids, padded to the longest sentence, and ones where they are no padding."""
    rows = [tokenizer.encode(sentence).ids for sentence in sentences]
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask.astype(np.int64)


def pooled(trunk, ids, mask):
    """Return the mean of each sentence's token vectors."""
    states = trunk(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    weights = F.cast(mask, np.float32)[..., None]
    return F.sum(states * weights, axis=1) / F.sum(weights, axis=1)


def read_topics():
    """Return shuffled sentences, and the number of the topic that each comes from."""
    labels = {}
    for label, topic in enumerate(TOPICS):
        for paragraph in re.split(r"\n\s*\n", topics[topic]):
            for sentence in re.split(r"(?<=[.?]) ", " ".join(paragraph.split())):
                if re.fullmatch(r"[A-Z].{40,200}\.", sentence):
                    labels[sentence] = label
    order = np.random.default_rng(0).permutation(len(labels))
    return np.array(list(labels))[order].tolist(), np.array(list(labels.values()))[order]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--source", default=SOURCE, help="a repository on the hub, or a folder")
    parser.add_argument("--sentences", type=int, default=400, help="a fifth is held out")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args(arguments)

    np.random.seed(0)
    trunk, tokenizer = sg.onnx.load(find(MODEL, args.source)), load_tokenizer(args.source)
    sentences, labels = (each[: args.sentences] for each in read_topics())
    embed = sg.static_graph(pooled)

    def vectors(texts):
        batches = [encode(tokenizer, texts[i : i + BATCH]) for i in range(0, len(texts), BATCH)]
        with sg.no_backprop_mode():
            return F.concat([embed(trunk, *batch) for batch in batches], axis=0)

    found = F.normalize(vectors([QUESTION, *sentences])).array
    similarities = found[1:] @ found[0]
    print(QUESTION)
    for place in np.argsort(-similarities)[:3]:
        print(f"  {similarities[place]:.2f}  {sentences[place]}")

    model = sg.Chain(trunk=trunk, head=L.Linear(found.shape[1], len(TOPICS)))
    optimizer = sg.optimizers.AdamW(lr=args.lr, weight_decay=0.01).setup(model)

    @sg.static_graph
    def step(ids, mask, t):
        model.cleargrads()
        loss = F.softmax_cross_entropy(model.head(pooled(model.trunk, ids, mask)), t)
        loss.backward()
        optimizer.update()
        return loss

    held_out, history = len(sentences) // 5, []
    for epoch in range(1, args.epochs + 1):
        start, losses = time.perf_counter(), []
        for i in range(held_out, len(sentences) - BATCH + 1, BATCH):
            batch = encode(tokenizer, sentences[i : i + BATCH])
            losses.append(float(step(*batch, labels[i : i + BATCH])))
        accuracy = F.accuracy(model.head(vectors(sentences[:held_out])), labels[:held_out])
        history.append(np.mean(losses))
        seconds = time.perf_counter() - start
        print(f"epoch {epoch}: loss {history[-1]:.3f}, held out {accuracy:.0%}, {seconds:.1f} s")
    return history


if __name__ == "__main__":
    main()
