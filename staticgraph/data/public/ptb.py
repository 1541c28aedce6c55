"""The Penn Treebank, as Mikolov prepared it for language models."""

from __future__ import annotations

import contextlib
import functools
import os

import numpy as np

from staticgraph.data.public.origin import Origin, Source
from staticgraph.data.readers.files import numbered_lines
from staticgraph.support.arrays import Array
from staticgraph.support.files import PathLike, write_text

__all__ = ["get_ptb_words", "get_ptb_words_vocabulary"]

_OWNERS = "wojzaremba", "tomsercu"
PTB = Source(
    "ptb",
    [f"https://raw.githubusercontent.com/{owner}/lstm/master/data/" for owner in _OWNERS],
    {
        "ptb.train.txt": "f26c4b92c5fdc7b3f8c7cdcb991d8420",
        "ptb.valid.txt": "aa0affc06ff7c36e977d7cd49e3839bf",
        "ptb.test.txt": "8b80168b89c18661a38ef683c0dc3721",
    },
)


def _words(origin: Origin, part: str) -> list[str]:
    lines = numbered_lines(origin.file(f"ptb.{part}.txt"))
    return [word for _, line in lines for word in (*line.split(), "<eos>")]


def get_ptb_words_vocabulary(*, folder: PathLike | None = None) -> dict[str, int]:
    """Return each word's number, in the order of first appearance in the training text."""
    origin = Origin(PTB, folder)
    path = os.path.join(origin.folder, "vocab.txt")
    if origin.is_cache and os.path.exists(path):
        words = [word for _, word in numbered_lines(path)]
    else:
        words = list(dict.fromkeys(_words(origin, "train")))
        if origin.is_cache:
            with contextlib.suppress(OSError):  # A cache may be read-only, or full.
                write_text(path, "".join(f"{word}\n" for word in words))
    return {word: number for number, word in enumerate(words)}


def get_ptb_words(*, folder: PathLike | None = None) -> tuple[Array, ...]:
    """Return the training, validation and test texts as word numbers, with `<eos>` after each line.

    With `folder`, `ptb.train.txt`, `ptb.valid.txt` and `ptb.test.txt` are read from there.
    """
    origin = Origin(PTB, folder)
    vocabulary = functools.cache(lambda: get_ptb_words_vocabulary(folder=folder))

    def read(part: str) -> dict[str, Array]:
        numbers = vocabulary()
        try:
            return {"x": np.array([numbers[w] for w in _words(origin, part)], np.int32)}
        except KeyError as error:
            raise ValueError(
                f"ptb.{part}.txt has the word {error}; ptb.train.txt lacks it"
            ) from None

    return tuple(
        origin.arrays(f"{part}.npz", "x|words", functools.partial(read, part))["x"]
        for part in ("train", "valid", "test")
    )
