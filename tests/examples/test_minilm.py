from collections import Counter

import onnx
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import minilm
from tests.importing.models import encoder


def test_it_embeds_and_then_fine_tunes(tmp_path, capsys):
    counts = Counter(" ".join(minilm.read_topics()[0]).split())
    words = ["<unknown>", *dict(counts.most_common(199))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / minilm.TOKENIZER))
    (tmp_path / "onnx").mkdir()
    onnx.save(encoder(words=200), tmp_path / minilm.MODEL)
    options = ["--source", tmp_path, "--sentences", 100, "--epochs", 4, "--lr", 0.03]
    losses = minilm.main(list(map(str, options)))
    assert losses[-1] < 0.95 * losses[0]
    assert capsys.readouterr().out.count("held out") == 4
