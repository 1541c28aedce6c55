"""Train an LSTM language model on the Penn Treebank with truncated backpropagation."""

import argparse
import math

import numpy as np
from tqdm import tqdm

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L


class LanguageModel(sg.Chain):
    def __init__(self, vocabulary, width):
        super().__init__()
        with self.init_scope():
            self.embed = L.EmbedID(vocabulary, width)
            self.lstm = L.LSTM(width, width)
            self.out = L.Linear(width, vocabulary)

    def forward(self, words, next_words):
        """Return the mean loss over a window of shape (time, batch). The LSTM keeps its state."""
        states = [self.lstm(x) for x in F.separate(self.embed(words))]
        scores = self.out(F.dropout(F.concat(states, axis=0), 0.1))
        return F.softmax_cross_entropy(scores, next_words.reshape(-1))


def windows(text, batch, length):
    """Cut the text into `batch` streams, and those into consecutive windows with their targets."""
    streams = np.ascontiguousarray(text[: len(text) // batch * batch].reshape(batch, -1).T)
    starts = range(0, len(streams) - length, length)
    return [(streams[i : i + length], streams[i + 1 : i + 1 + length]) for i in starts]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="folder with ptb.*.txt; default: download them")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=10, help="steps to backpropagate through")
    parser.add_argument("--no-static", dest="static", action="store_false", help="run eagerly")
    args = parser.parse_args(argv)

    np.random.seed(0)
    train, valid, _ = sg.datasets.get_ptb_words(folder=args.data)
    model = LanguageModel(int(train.max()) + 1, args.width)
    optimizer = sg.optimizers.Adam(0.005).setup(model)
    optimizer.add_hook(sg.optimizer_hooks.GradientClipping(1.0))

    def step(words, next_words):
        model.cleargrads()
        loss = model(words, next_words)
        loss.backward()
        loss.unchain_backward()  # The next window starts from this state, but not its history.
        optimizer.update()
        return loss

    def validate(words, next_words):
        with sg.using_config("train", False), sg.no_backprop_mode():
            return model(words, next_words)

    if args.static:
        step, validate = sg.static_graph(step), sg.static_graph(validate)

    def perplexity(function, text):
        model.lstm.reset_state()
        bar = tqdm(windows(text, args.batch, args.length), leave=False, disable=None)
        return math.exp(np.mean([function(*window).item() for window in bar]))

    for epoch in range(1, args.epochs + 1):
        trained, validated = perplexity(step, train), perplexity(validate, valid)
        print(f"epoch {epoch}: training perplexity {trained:.1f}, validation {validated:.1f}")
        optimizer.alpha *= 0.5
    return step


if __name__ == "__main__":
    main()
